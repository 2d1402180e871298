"""Inverted slices, borders, figures and screenshots give the plain slice's result; other images give no tumour."""

import cv2
import numpy as np
import pytest
from helpers import compute_dice, read_voxels
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib import cbook
from matplotlib.figure import Figure
from PIL import Image

import btseg
from btseg.data.phantoms import generate_phantom_slice
from btseg.inference.head_detection import DETECTOR_PATH, locate_head
from btseg.inference.head_layout import Box, find_foreground_box
from btseg.inference.predictor import NOT_A_HEAD_NOTE
from btseg.io.raster import min_max_normalize, read_image

MAX_DETECTOR_BYTES = 2_400_000
MAX_REJECTION_RATE = 0.002


def make_phantom(size=192, patient=0):
    return generate_phantom_slice(patient, size=size)[0]


def add_border(image, widths, level):
    """Return the padded image, and the row and column at which `image` starts in it."""
    return np.pad(image, widths, constant_values=level), (widths[0][0], widths[1][0])


def add_nested_borders(image):
    for level in (0, 255, 90):
        image = np.pad(image, 7, constant_values=level)
    return image, (21, 21)


def render_screenshot(image):
    """Return a viewer window with a toolbar, a thumbnail, corner text and a ruler, and the offset of `image` in it."""
    window, offset = add_border(image, ((110, 70), (260, 150)), 0)
    window[:, :120] = 60
    window[:30] = 220
    window[50:114, 20:84] = cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA)
    window[100:-60:10, -16:-8] = 255
    cv2.putText(window, "File  View  Tools", (8, 20), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 0)
    for baseline in (50, 66, len(window) - 10):
        cv2.putText(window, "Series 4  TR 500  TE 14", (126, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.4, 255)
    return window, offset


LAYOUTS = {
    "inverted": lambda image: (255 - image, (0, 0)),
    "white_border": lambda image: add_border(image, ((40, 40), (40, 40)), 255),
    "one_pixel_border": lambda image: add_border(image, ((1, 1), (1, 1)), 255),
    "dark_gray_border": lambda image: add_border(image, ((30, 9), (12, 70)), 40),
    "one_sided_border": lambda image: add_border(image, ((0, 0), (50, 0)), 128),
    "nested_borders": add_nested_borders,
    "inverted_with_black_border": lambda image: add_border(255 - image, ((25, 25), (25, 25)), 0),
    "screenshot": render_screenshot,
}


def crop_at(image, offset, shape):
    return image[offset[0] : offset[0] + shape[0], offset[1] : offset[1] + shape[1]]


def compute_head_box(view):
    """Return the bounding box of the foreground that the model will see, in the file's pixels."""
    return find_foreground_box(view.image).translate(view.box.top, view.box.left)


def render_text():
    page = np.full((256, 256), 255, np.uint8)
    for baseline in range(20, 256, 18):
        cv2.putText(page, "The quick brown fox jumps", (6, baseline), cv2.FONT_HERSHEY_SIMPLEX, 0.5, 0)
    return page


def read_photograph():
    return np.asarray(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).convert("L"))


OTHER_IMAGES = {
    "blank": lambda: np.zeros((256, 256), np.uint8),
    "noise": lambda: np.random.default_rng(0).integers(0, 256, (256, 256), dtype=np.uint8),
    "gradient": lambda: np.tile(np.arange(256, dtype=np.uint8), (256, 1)),
    "disk": lambda: cv2.circle(np.zeros((256, 256), np.uint8), (128, 128), 90, 200, cv2.FILLED),
    "text": render_text,
    "photograph": read_photograph,
    "photograph_on_black": lambda: np.pad(read_photograph(), 150),
    "photograph_in_screenshot": lambda: render_screenshot(read_photograph())[0],
}


def predict_images(images, directory):
    """Return the row of predictions.csv and the boolean mask for each of the named `images`."""
    for name, pixels in images.items():
        Image.fromarray(pixels).save(directory / f"{name}.png")
    output_directory = directory / "predictions"
    rows = btseg.predict([directory / f"{name}.png" for name in images], output_directory)
    return {row["case"]: (row, read_image(output_directory / f"{row['case']}.png") > 0) for row in rows}


def test_detector_is_within_its_size_limit():
    assert DETECTOR_PATH.stat().st_size <= MAX_DETECTOR_BYTES


@pytest.mark.parametrize("has_tumor", [True, False])
@pytest.mark.parametrize("size", [48, 64, 128, 512])
def test_plain_phantom_is_unchanged(size, has_tumor):
    for patient in range(6):
        image = min_max_normalize(generate_phantom_slice(patient, size=size, has_tumor=has_tumor)[0])
        assert locate_head(image).image is image


@pytest.mark.parametrize("name", LAYOUTS)
def test_view_has_the_plain_head_at_its_position_in_the_file(name):
    phantom = make_phantom()
    pixels, offset = LAYOUTS[name](phantom)
    view = locate_head(min_max_normalize(pixels))
    restored = crop_at(view.restore(view.image, 0), offset, phantom.shape)
    is_head = phantom > 50
    assert view.is_inverted == name.startswith("inverted")
    np.testing.assert_allclose(restored[is_head], min_max_normalize(phantom)[is_head], atol=0.01)
    assert np.count_nonzero(view.image > 0.3) == np.count_nonzero(restored > 0.3)


@pytest.mark.parametrize("level", [0, 70, 140, 255])
def test_border_that_touches_the_head_is_removed(level):
    head = make_phantom()[20:150, 35:-35]
    pixels, offset = add_border(head, ((20, 20), (20, 20)), level)
    view = locate_head(min_max_normalize(pixels))
    assert compute_head_box(view) == find_foreground_box(min_max_normalize(head)).translate(*offset)


def test_intensities_are_rescaled_after_cropping():
    dim_phantom = make_phantom() // 4 + 30
    pixels, _ = add_border(dim_phantom, ((20, 20), (20, 20)), 255)
    pixels[0] = 0
    np.testing.assert_allclose(locate_head(min_max_normalize(pixels)).image, min_max_normalize(dim_phantom), atol=1e-5)


def test_jpeg_color_border_is_removed(tmp_path):
    image = Image.new("RGB", (300, 280), (200, 220, 90))
    image.paste(Image.fromarray(make_phantom()), (51, 43))
    image.save(tmp_path / "slice.jpg", quality=75)
    box = locate_head(read_image(tmp_path / "slice.jpg")).box
    assert box.intersect(Box(43, 235, 51, 243)) == box


def test_figure_is_cropped_to_its_axes(tmp_path):
    figure = Figure(figsize=(6, 5), dpi=100)
    axes = figure.add_axes((0.2, 0.2, 0.5, 0.6), title="Slice 40")
    figure.colorbar(axes.imshow(make_phantom(), cmap="gray"), figure.add_axes((0.75, 0.2, 0.04, 0.6)))
    figure.savefig(tmp_path / "figure.png")
    box = locate_head(read_image(tmp_path / "figure.png")).box
    np.testing.assert_allclose([box.top, box.bottom, box.left, box.right], [100, 400, 120, 420], atol=3)


def test_restore_keeps_leading_axes_and_dtype():
    view = locate_head(min_max_normalize(np.pad(make_phantom(), 10, constant_values=255)))
    restored = view.restore(np.ones((3, 1, *view.image.shape), np.uint8), 7)
    expected = np.pad(np.ones((3, 1, 192, 192), np.uint8), ((0, 0), (0, 0), (10, 10), (10, 10)), constant_values=7)
    np.testing.assert_array_equal(restored, expected, strict=True)


@settings(max_examples=60, deadline=None)
@given(st.integers(2, 900), st.integers(2, 900), st.integers(0, 2**32 - 1))
def test_rectangles_of_any_shape_are_rejected_without_error(height, width, seed):
    rng = np.random.default_rng(seed)
    image = np.zeros((height, width), np.float32)
    for _ in range(rng.integers(1, 4)):
        top, left = rng.integers((height, width))
        image[top : top + rng.integers(1, height), left : left + rng.integers(1, width)] = rng.random()
    assert locate_head(min_max_normalize(image)) is None


@pytest.fixture(scope="module")
def other_image_predictions(tmp_path_factory):
    return predict_images({name: make() for name, make in OTHER_IMAGES.items()}, tmp_path_factory.mktemp("other"))


@pytest.mark.parametrize("name", OTHER_IMAGES)
def test_other_image_gets_no_tumor(other_image_predictions, name):
    row, mask = other_image_predictions[name]
    assert row["note"] == NOT_A_HEAD_NOTE
    assert row["tumor_type"] is None
    assert row["confidence"] is None
    assert not mask.any()


@pytest.fixture(scope="module")
def real_slice(real_data_directory):
    return np.asarray(Image.open(real_data_directory / "figshare/images/132.png"))


@pytest.fixture(scope="module")
def layout_predictions(real_slice, tmp_path_factory):
    images = {name: apply_layout(real_slice)[0] for name, apply_layout in LAYOUTS.items()}
    return predict_images({"plain": real_slice, **images}, tmp_path_factory.mktemp("layouts"))


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout_gives_the_plain_prediction(real_slice, layout_predictions, name):
    plain_row, plain_mask = layout_predictions["plain"]
    row, mask = layout_predictions[name]
    pixels, offset = LAYOUTS[name](real_slice)
    expected = np.zeros(pixels.shape, bool)
    crop_at(expected, offset, plain_mask.shape)[:] = plain_mask
    assert plain_mask.any()
    assert compute_dice(mask, expected) >= 0.95
    assert row["tumor_type"] == plain_row["tumor_type"]


def test_real_slices_are_accepted_unchanged(real_data_directory):
    images = [read_image(path) for path in sorted(real_data_directory.glob("figshare/images/*.png"))[::6]]
    views = map(locate_head, images)
    failure_count = sum(view is None or view.image is not image for view, image in zip(views, images))
    assert failure_count <= MAX_REJECTION_RATE * len(images)


@pytest.mark.parametrize("modality", ["t1", "t1ce", "t2", "flair"])
def test_skull_stripped_slices_are_accepted(real_data_directory, modality):
    voxels = read_voxels(next(real_data_directory.glob(f"brats2018-original/HGG/*/*_{modality}.nii.gz")))
    for index in range(40, 121, 20):
        assert locate_head(min_max_normalize(voxels[..., index].T.copy())) is not None
