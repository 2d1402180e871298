"""The channels, classes and patients of data sets of slices."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

import btseg
from btseg import BtsegError
from btseg.core.schema import (
    BINARY_SLICE_SCHEMA,
    BRATS_SCHEMA,
    COLOR_CHANNELS,
    LGG_CHANNELS,
    Label,
    Schema,
    build_schema,
)
from btseg.data.dataset import find_cases, load_scan
from btseg.data.discovery import discover_cases, discover_masks
from btseg.data.patients import infer_directory_patients
from btseg.data.phantom_organs import generate_organ_slice
from btseg.data.phantoms import generate_phantom_slice
from btseg.io.mask_classes import assign_label_indices, find_mask_classes, summarize_mask
from btseg.io.raster import write_slice_mask

COLOR_PIXELS, LABELS = generate_organ_slice(size=96)
GRAY_PIXELS, TUMOR_MASK = generate_phantom_slice(size=96)
WHITE_MASK = TUMOR_MASK * np.uint8(255)
BLACK = (0, 0, 0)
RED = (255, 0, 0)
GREEN = (0, 255, 0)


def write_files(root, images_by_name):
    for name, image in images_by_name.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(root / name, quality=90)
    return root


def write_masks(root, masks, suffix=".png"):
    """Write a data set with the given masks, and return its cases."""
    for index, mask in enumerate(masks):
        image = cv2.resize(GRAY_PIXELS, np.shape(mask)[1::-1])
        write_files(root, {f"images/{index}.png": image, f"masks/{index}{suffix}": mask})
    return find_cases(root)


def encode(values, labels=LABELS, dtype=np.uint8):
    return np.array(values, dtype)[labels]


def build_palette_image(colors, indices=LABELS):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def get_values(case):
    return [label.value for label in case.schema.labels]


@st.composite
def draw_schemas(draw):
    """Draw a schema whose labels all differ in their regions."""
    memberships = draw(st.lists(st.frozensets(st.integers(0, 3), min_size=1), min_size=1, max_size=5, unique=True))
    labels = [Label(draw(st.text(max_size=5)), value) for value in range(len(memberships) + 1)]
    regions = {
        f"Region {number}": [index for index, numbers in enumerate(memberships, start=1) if number in numbers]
        for number in sorted(frozenset().union(*memberships))
    }
    return build_schema(["image"], labels, regions)


@settings(derandomize=True, max_examples=60, deadline=None)
@given(draw_schemas())
def test_regions_and_json_round_trip(schema):
    labels = np.arange(len(schema.labels), dtype=np.uint8)
    regions = schema.encode_regions(labels)
    assert np.array_equal(regions, schema.membership.T)
    assert np.array_equal(schema.decode_regions(np.where(regions, 3.0, -3.0)), labels)
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


def test_inner_region_requires_its_outer_region():
    assert BRATS_SCHEMA.decode_regions(np.array([[-1, 1], [9, -1], [9, 9]])).tolist() == [0, 1]


@pytest.mark.parametrize(
    "name, expected",
    [("Left kidney", True), ("lungRight", True), ("femur_L", True), ("vertebra L4", False), ("cleft", False)],
)
def test_sided_labels_are_recognized(name, expected):
    assert build_schema(["ct"], [Label("background", 0), Label(name, 1)]).has_sided_labels == expected


def test_region_names_are_distinct_identifiers():
    labels = [Label(name, value) for value, name in enumerate(["background", "=A b", "a-b", "noisy", "!"])]
    assert build_schema(["ct"], labels).column_suffixes == ("_a_b", "_a_b_2", "_noisy_2", "_unnamed")


MULTICLASS_MASKS = {  # the mask, and the values of its labels
    "indices": (LABELS, [0, 1, 2]),
    "sparse indices": (encode([0, 20, 21]), [0, 20, 21]),
    "gray": (encode([0, 85, 255]), [0, 85, 255]),
    "half gray": (encode([0, 128, 255]), [0, 128, 255]),
    "gray as RGB": (np.dstack([encode([0, 85, 170])] * 3), [0, 85, 170]),
    "16-bit": (encode([0, 300, 65535], dtype=np.uint16), [0, 300, 65535]),
    "colors": (encode([BLACK, GREEN, RED]), [0, GREEN, RED]),
    "white and red": (encode([BLACK, (255, 255, 255), RED]), [0, 255, RED]),
    "transparent": (encode([(9, 9, 9, 0), (*GREEN, 255), (*RED, 255)]), [0, GREEN, RED]),
    "palette": (build_palette_image([BLACK, RED, GREEN]), [0, 1, 2]),
    "palette on white": (build_palette_image([(255, 255, 255), BLACK, RED]), [0, 1, 2]),
    "gray palette": (build_palette_image([BLACK, (100,) * 3, (200,) * 3]), [0, 100, 200]),
}


@pytest.mark.parametrize("name", MULTICLASS_MASKS)
def test_classes_are_read_and_written_in_their_own_values(tmp_path, name):
    mask, expected_values = MULTICLASS_MASKS[name]
    (case,) = write_masks(tmp_path, [mask])
    assert get_values(case) == expected_values
    assert np.array_equal(load_scan(case).mask[0], LABELS)
    write_slice_mask(case.mask.path, LABELS[None], case.schema)
    assert np.array_equal(load_scan(case).mask[0], LABELS)
    assert find_cases(tmp_path)[0].schema == case.schema


@pytest.mark.parametrize("values", [[0, 85, 255], [BLACK, GREEN, RED]])
def test_jpeg_masks_keep_their_classes(tmp_path, values):
    (case,) = write_masks(tmp_path, [encode(values)], ".jpg")
    assert len(case.schema.labels) == 3
    assert np.mean(load_scan(case).mask[0] == LABELS) > 0.99


def test_renumbered_palettes_are_read_by_color(tmp_path):
    masks = [build_palette_image([BLACK, GREEN, RED]), build_palette_image([RED, BLACK, GREEN], encode([1, 2, 0]))]
    for case in write_masks(tmp_path, masks):
        assert np.array_equal(load_scan(case).mask[0], LABELS)


@pytest.mark.parametrize("values", [[1, 2], [85, 255], [GREEN, RED]])
def test_classes_that_never_occur_together_are_distinct(tmp_path, values):
    masks = [encode([np.zeros_like(value), value], TUMOR_MASK.astype(int)) for value in values]
    assert [load_scan(case).mask.max() for case in write_masks(tmp_path, masks)] == [1, 2]


def test_one_class_in_several_encodings_is_binary(tmp_path):
    indices = TUMOR_MASK.astype(np.uint8)
    palette_image = build_palette_image([BLACK, (128, 0, 0)], indices)
    for case in write_masks(tmp_path, [indices, WHITE_MASK, TUMOR_MASK, encode([BLACK, RED], indices), palette_image]):
        assert case.schema == BINARY_SLICE_SCHEMA
        assert np.array_equal(load_scan(case).mask[0], TUMOR_MASK)


@pytest.mark.parametrize("value", [85, 128])
def test_thin_class_is_not_a_soft_edge(tmp_path, value):
    mask = WHITE_MASK.copy()
    mask[3, 10:80] = value
    _, case = write_masks(tmp_path, [WHITE_MASK, mask])
    assert np.count_nonzero(load_scan(case).mask == 1) == 70


@settings(derandomize=True, max_examples=80, deadline=None)
@given(
    seed=st.integers(0, 50),
    values=st.sampled_from([[0, 255, 255], [0, 85, 255], [0, 255, 170], [BLACK, RED, RED], [BLACK, RED, GREEN]]),
    scale=st.sampled_from([1 / 3, 0.5, 0.75, 1.5, 2]),
    interpolation=st.sampled_from([cv2.INTER_AREA, cv2.INTER_LINEAR, cv2.INTER_CUBIC, cv2.INTER_LANCZOS4]),
)
def test_resizing_adds_no_class(seed, values, scale, interpolation):
    _, labels = generate_organ_slice(seed, size=96)
    pixels = np.atleast_3d(cv2.resize(encode(values, labels), None, fx=scale, fy=scale, interpolation=interpolation))
    assert set(find_mask_classes([summarize_mask(pixels)])) == set(values[1:])


def test_soft_edge_does_not_take_the_value_of_another_class():
    pixels = cv2.GaussianBlur(WHITE_MASK, (0, 0), 1)
    assert np.array_equal(assign_label_indices(pixels[..., None], [0, 85, 170, 255]), np.where(pixels >= 128, 3, 0))


def test_scan_among_masks_adds_no_class_and_is_reported(tmp_path):
    cases = write_masks(tmp_path, [encode([0, 85, 255]), GRAY_PIXELS])
    assert get_values(cases[0]) == [0, 85, 255]
    (problem,) = btseg.check(tmp_path).problems
    assert "1.png: does not look like a mask" in problem


def test_class_outside_the_schema_is_refused(tmp_path):
    (case,) = write_masks(tmp_path, [encode([0, 85, 255])])
    write_files(tmp_path, {"masks/0.png": encode([0, 85, 170])})
    with pytest.raises(BtsegError, match=r"0.png: has unknown labels \[170\]"):
        load_scan(case)


def test_numbered_masks_are_merged(tmp_path):
    masks = {"x (1)_mask.png": LABELS == 1, "x (1)_mask_1.png": LABELS == 2}
    (case,) = find_cases(write_files(tmp_path, {"x (1).png": GRAY_PIXELS, **masks}))
    assert np.array_equal(load_scan(case).mask[0], LABELS > 0)
    assert case.digest != replace(case, extra_masks=()).digest


def test_overlapping_masks_with_different_labels_are_refused(tmp_path):
    write_files(tmp_path, {"x.png": GRAY_PIXELS, "x_mask.png": LABELS, "x_mask_1.png": encode([0, 2, 0])})
    (problem,) = btseg.check(tmp_path).problems
    assert "x_mask_1.png: overlaps another mask" in problem


@pytest.mark.parametrize(
    "image_name, mask_name",
    [
        ("liver_{}.png", "liver_mask_{}.png"),
        ("ISIC_{}.jpg", "ISIC_{}_segmentation.png"),
        ("image_{}.png", "mask_{}.png"),
        ("images/img{}.png", "masks/mask{}.png"),
        ("{}_image.png", "{}_mask.png"),
        ("train_images/{}.png", "train_masks/{}.png"),
        ("case{}/image.png", "case{}/mask.png"),
        ("case{}/scan.png", "case{}/scan_mask.png"),
        ("case{}/images/1.png", "case{}/masks/1.png"),
    ],
)
def test_each_mask_is_paired_with_its_image(tmp_path, image_name, mask_name):
    for number in (1, 2):
        write_files(tmp_path, {image_name.format(number): GRAY_PIXELS, mask_name.format(number): number == LABELS})
    masks = [load_scan(case).mask[0] for case in find_cases(tmp_path)]
    assert np.array_equal(masks, [LABELS == 1, LABELS == 2])


def test_color_channels_are_in_rgb_order(tmp_path):
    write_files(tmp_path, {"1.png": COLOR_PIXELS, "1_mask.png": WHITE_MASK, "2_mask.png": WHITE_MASK})
    cv2.imwrite(str(tmp_path / "2.png"), COLOR_PIXELS[..., ::-1].astype(np.uint16) * 200)
    expected = np.moveaxis(COLOR_PIXELS - COLOR_PIXELS.min(), -1, 0) / np.ptp(COLOR_PIXELS)
    for case in find_cases(tmp_path):
        assert case.schema.channels == COLOR_CHANNELS
        assert np.allclose(load_scan(case).image[:, 0], expected)
        assert np.allclose(load_scan(case, ("blue",)).image[0, 0], expected[2])


def test_gray_saved_as_rgb_is_gray(tmp_path):
    pixels = np.dstack([GRAY_PIXELS] * 3)
    pixels[2:8, 2:20] = RED  # a caption
    (case,) = find_cases(write_files(tmp_path, {"1.jpg": pixels, "1_mask.png": WHITE_MASK}))
    assert case.schema == BINARY_SLICE_SCHEMA


def test_gray_model_reads_color_as_gray(tmp_path):
    (case,), _ = discover_cases([write_files(tmp_path, {"1.png": COLOR_PIXELS})], False, BINARY_SLICE_SCHEMA)
    assert load_scan(case).image.shape == (1, 1, 96, 96)


@pytest.mark.parametrize(
    "images", [[COLOR_PIXELS], list(np.moveaxis(COLOR_PIXELS, -1, 0))], ids=["stacked", "numbered"]
)
def test_nnunet_slices_are_read_as_declared(tmp_path, images):
    write_files(tmp_path, {f"imagesTr/a_{index:04}.png": image for index, image in enumerate(images)})
    write_files(tmp_path, {"labelsTr/a.png": LABELS})
    labels = {"background": 0, "organ": 1, "cyst": 2}
    (tmp_path / "dataset.json").write_text(json.dumps({"channel_names": dict(enumerate("RGB")), "labels": labels}))
    (case,) = find_cases(tmp_path)
    scan = load_scan(case)
    assert (case.name, case.schema.column_suffixes, scan.image.shape[0]) == ("a", ("_organ", "_cyst"), 3)
    assert np.array_equal(scan.mask[0], LABELS)


def test_sequences_in_separate_files_are_channels(tmp_path):
    write_files(tmp_path, {"a_flair.png": GRAY_PIXELS, "a_t1.png": 255 - GRAY_PIXELS, "a_seg.png": WHITE_MASK})
    (case,) = find_cases(tmp_path)
    assert case.schema.channels == ("t1", "flair")
    (input_case,), _ = discover_cases([tmp_path / "a_flair.png", tmp_path / "a_t1.png"], False, case.schema)
    assert np.array_equal(load_scan(input_case).image, load_scan(case).image)


def test_lgg_archive_is_read_once_with_its_patients(tmp_path):
    for directory in ("kaggle_3m", "lgg-mri-segmentation/kaggle_3m"):
        for index in (2, 10):
            stem = f"{directory}/TCGA_DU_5849_19950405/TCGA_DU_5849_19950405_{index}"
            write_files(tmp_path, {f"{stem}.png": COLOR_PIXELS, f"{stem}_mask.png": WHITE_MASK})
    cases = find_cases(tmp_path)
    assert [(case.patient, case.slice_index) for case in cases] == [("TCGA_DU_5849", 2), ("TCGA_DU_5849", 10)]
    assert cases[0].schema.channels == LGG_CHANNELS


@pytest.mark.parametrize(
    "directories, expected",
    [
        ("p1 p2", "p1 p2"),
        ("train/007 test/012", "007 012"),
        ("data/glioma/A12 data/meningioma/B7", "A12 B7"),
        ("p1/visit1 p1/visit2 p2/visit1", "p1 p1 p2"),
        ("2019/p1 2020/p1 2020/p2", "p1 p1 p2"),
        ("anna ben cleo dev_patient eve", "anna ben cleo dev_patient eve"),
        ("train val test", None),
        ("fold1 fold2 fold3", None),
        ("0 1 2", None),
        ("grade_2 grade_3", None),
        ("t1 t2", None),
        ("cats dogs", None),
        ("glioma meningioma pituitary no_tumor astrocytoma", None),
    ],
)
def test_only_directories_that_look_like_ids_are_patients(directories, expected):
    paths = [tuple(directory.split("/")) for directory in directories.split()]
    assert infer_directory_patients(paths * 2) == (expected.split() if expected else [None] * len(paths)) * 2


def write_patient_directories(root):
    names = [f"{patient}/{index}" for patient in ("p1", "p2") for index in (1, 2)]
    for name in names:
        write_files(root, {f"{name}.png": GRAY_PIXELS, f"{name}_mask.png": WHITE_MASK})
    return root


def test_repeated_names_are_qualified_by_their_patients(tmp_path):
    report = btseg.check(write_patient_directories(tmp_path))
    facts = [(case.name, case.patient, case.slice_index) for case in report.cases]
    assert facts == [("p1_1", "p1", 1), ("p1_2", "p1", 2), ("p2_1", "p2", 1), ("p2_2", "p2", 2)]
    assert "patients identified by: the directories' names" in str(report)


def test_table_replaces_directory_patients_and_must_be_complete(tmp_path):
    (write_patient_directories(tmp_path) / "slices.csv").write_text("image,patient\np1/1.png,a\np1/2,a\np2_1,a\n")
    report = btseg.check(tmp_path)
    assert [case.patient for case in report.cases] == ["a", "a", "a", None]
    assert "has no row for p2_2" in report.problems[0]


def test_combined_data_sets_have_one_schema(tmp_path):
    write_files(tmp_path / "color", {"1.png": COLOR_PIXELS, "1_mask.png": LABELS})
    write_files(tmp_path / "healthy", {"1.png": GRAY_PIXELS})
    write_files(tmp_path / "other", {"1.png": GRAY_PIXELS, "1_mask.png": encode([0, 85, 255])})
    color_case, healthy_case = find_cases([tmp_path / "color", tmp_path / "healthy"])
    assert healthy_case.schema == color_case.schema
    assert load_scan(healthy_case).image.shape == (3, 1, 96, 96)
    with pytest.raises(BtsegError, match="same channels and labels"):
        find_cases([tmp_path / "color", tmp_path / "other"])


def test_plain_directory_of_masks_has_a_schema(tmp_path):
    (case,), errors = discover_masks([write_files(tmp_path, {"a.png": encode([BLACK, GREEN, RED])})])
    assert (case.name, get_values(case), errors) == ("a", [0, GREEN, RED], [])
    assert np.array_equal(load_scan(case).mask[0], LABELS)
