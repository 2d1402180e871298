"""`load_model(...).predict` against `btseg predict`, and its errors."""

from dataclasses import replace
from itertools import permutations

import nibabel as nib
import numpy as np
import pytest
from clinical_files import generate_head
from helpers import read_voxels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage
from stub_runs import make_band_network, make_stub_run

import btseg
from btseg.core.schema import BINARY_SLICE_SCHEMA, BRATS_SCHEMA, COLOR_CHANNELS
from btseg.data.dataset import find_cases, load_scan
from btseg.data.phantoms import generate_phantom_slice, write_phantom_volumes
from btseg.preprocessing.resampling import Volume
from btseg.webapp.examples import SLICE_EXAMPLES
from btseg.webapp.viewer import segment_upload

PHANTOM = generate_phantom_slice(SLICE_EXAMPLES["Phantom slice 1"].patient, size=256)[0]
VOLUME = np.random.default_rng(0).random((4, 5, 6, 7))


@pytest.fixture(scope="module")
def stub_volume_model():
    return btseg.load_model(make_stub_run(BRATS_SCHEMA, "volume", make_band_network((0.3, 2), (0.5, 2), (0.7, 2))))


@pytest.mark.parametrize(
    "pixels",
    [
        PHANTOM,
        np.pad(PHANTOM, ((0, 0), (50, 10))).astype(np.uint16) * 200,
        np.dstack([PHANTOM, PHANTOM // 2, PHANTOM]),
        np.dstack([PHANTOM, PHANTOM, PHANTOM, np.full_like(PHANTOM, 255)]),
        np.pad(255 - PHANTOM, 20, constant_values=255),
    ],
    ids=["gray", "16-bit", "rgb", "rgba", "inverted"],
)
def test_slice_gets_the_result_of_its_file(tmp_path, pixels):
    Image.fromarray(pixels).save(tmp_path / "scan.png")
    (row,) = btseg.predict(tmp_path / "scan.png", tmp_path / "out")
    prediction = btseg.load_model("slice").predict(pixels)
    assert prediction.mask.any()
    assert np.array_equal(prediction.file_mask, Image.open(tmp_path / "out/scan.png"))
    assert prediction.probabilities.shape == (1, *pixels.shape[:2])
    assert prediction.tumor_type == row["tumor_type"]
    assert prediction.confidence == row["confidence"]


@pytest.mark.parametrize("modalities", ["red+green+blue", "blue"])
def test_color_slice_gets_the_mask_of_its_file(tmp_path, modalities):
    schema = replace(BINARY_SLICE_SCHEMA, channels=COLOR_CHANNELS)
    run = make_stub_run(schema, "slice", make_band_network((0.5, 2), channel_index=-1), modalities=modalities)
    pixels = np.random.default_rng(0).integers(0, 256, (40, 50, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "scan.png")
    btseg.predict(tmp_path / "scan.png", tmp_path / "out", run)
    for array in (pixels, np.moveaxis(pixels, -1, 0)):
        assert np.array_equal(btseg.load_model(run).predict(array).file_mask, Image.open(tmp_path / "out/scan.png"))


@pytest.mark.slow
def test_volume_gets_the_mask_of_its_files(tmp_path):
    data_directory = write_phantom_volumes(tmp_path / "data", patient_count=1, size=48)
    (case,) = find_cases(data_directory)
    btseg.predict(data_directory, tmp_path / "out")
    mask_path = tmp_path / f"out/{case.name}.nii.gz"
    model = btseg.load_model("volume")
    volumes = {channel: read_voxels(source.path) for channel, source in case.images.items()}
    prediction = model.predict(volumes, affine=nib.load(case.source.path).affine)
    assert prediction.mask.any()
    assert np.array_equal(prediction.file_mask, read_voxels(mask_path))

    scan = load_scan(replace(case, mask=replace(case.mask, path=mask_path)))
    assert np.array_equal(model.predict(scan.image, scan.spacing).mask, scan.mask)


@pytest.mark.slow
def test_skull_is_removed_from_an_array_as_from_its_file(tmp_path, monkeypatch):
    def erode_head(volumes):
        head_mask = ndimage.binary_fill_holes(volumes[0].voxels > 0)
        return Volume(ndimage.binary_erosion(head_mask, iterations=5) - np.float32(0.5), volumes[0].affine)

    monkeypatch.setattr("btseg.preprocessing.clinical.extract_brain", erode_head)
    _, heads, _, affine = generate_head()
    network = make_band_network((0.5, 2), (0.7, 2), (0.9, 2))
    run = make_stub_run(BRATS_SCHEMA, "volume", network, skull_stripped=True, modalities="flair")
    nib.save(nib.Nifti1Image(heads[-1].T, affine), tmp_path / "head_flair.nii")
    btseg.predict(tmp_path / "head_flair.nii", tmp_path / "out", run)
    assert (tmp_path / "out/alignment/head.png").exists()
    prediction = btseg.load_model(run).predict(heads[-1].T, affine=affine)
    assert prediction.mask.any()
    assert np.array_equal(prediction.file_mask, read_voxels(tmp_path / "out/head.nii.gz"))
    view = segment_upload([tmp_path / "head_flair.nii"], None, tmp_path, btseg.load_model(run))
    assert view.alignment_path.read_bytes() == (tmp_path / "out/alignment/head.png").read_bytes()


@given(st.sampled_from(list(permutations(range(3)))), st.tuples(*[st.sampled_from([-1, 1])] * 3))
def test_result_is_in_the_axis_order_of_the_array(stub_volume_model, axes, directions):
    orientation = np.column_stack([axes, directions])
    images = [nib.Nifti1Image(volume, np.diag([1, 2, 3, 1])) for volume in VOLUME]
    expected = stub_volume_model.predict(VOLUME, affine=images[0].affine)
    reoriented_images = [image.as_reoriented(orientation) for image in images]
    volumes = [image.get_fdata() for image in reoriented_images]
    prediction = stub_volume_model.predict(volumes, affine=reoriented_images[0].affine)
    assert np.array_equal(prediction.mask, nib.apply_orientation(expected.mask, orientation))
    for probabilities, expected_probabilities in zip(prediction.probabilities, expected.probabilities, strict=True):
        np.testing.assert_allclose(probabilities, nib.apply_orientation(expected_probabilities, orientation), atol=1e-6)


def test_channels_may_be_last_and_the_array_is_not_modified(stub_volume_model):
    array = VOLUME.astype(np.float32)
    array.flags.writeable = False
    expected_mask = stub_volume_model.predict(array).mask
    assert np.array_equal(stub_volume_model.predict(np.moveaxis(array, 0, -1)).mask, expected_mask)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        ("scan.png", "type str.*btseg.predict for files"),
        (None, "type NoneType"),
        ([[1, 2], [3, 4]], "type list"),
        (Image.fromarray(PHANTOM), "type Image.*numpy.asarray"),
        (PHANTOM > 0, "data type bool"),
        (np.full((8, 8), np.nan), "NaN"),
        (np.zeros(8), r"shape \(8,\); expected one slice"),
        (np.zeros((8, 8, 8)), "expected one slice"),
        (np.zeros((0, 8)), "limits for a slice"),
        (np.broadcast_to(np.uint8(0), (10**5, 10**5)), "limits for a slice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_slice_is_refused(array, message):
    with pytest.raises(btseg.BtsegError, match=f"^array: .*{message}"):
        btseg.load_model("slice").predict(array)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"array": VOLUME[0]}, r"\(4, slices, rows, columns\), with the channels t1, t1ce, t2, flair"),
        ({"array": {"t1": VOLUME[0], "t2": VOLUME[1]}}, "no key t1ce or flair"),
        ({"array": [*VOLUME[:3], VOLUME[3, 1:]]}, "expected one shape"),
        ({"array": [*VOLUME[:3], 0 * VOLUME[3]]}, "flair image is constant"),
        ({"spacing": 1}, "expected 3 positive numbers"),
        ({"spacing": (1, 0, 1)}, "expected 3 positive numbers"),
        ({"spacing": "1 1 1"}, "expected 3 positive numbers"),
        ({"affine": np.eye(3)}, r"affine: has the shape \(3, 3\)"),
        ({"affine": np.zeros((4, 4))}, "^affine: "),
        ({"affine": np.eye(4), "spacing": (1, 1, 1)}, "either affine or spacing"),
    ],
)
def test_invalid_volume_is_refused(stub_volume_model, arguments, message):
    with pytest.raises(btseg.BtsegError, match=message):
        stub_volume_model.predict(**{"array": VOLUME} | arguments)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"inputs": PHANTOM}, "array of pixels.*load_model"),
        ({"inputs": None}, "got NoneType"),
        ({"inputs": []}, "inputs is empty"),
        ({"out": None}, "out has the type NoneType"),
        ({"model": 5}, "model has the type int"),
    ],
)
def test_predict_refuses_wrong_argument_types(tmp_path, arguments, message):
    with pytest.raises(btseg.BtsegError, match=message):
        btseg.predict(**{"inputs": tmp_path / "scan.png", "out": tmp_path / "out"} | arguments)


def test_predict_accepts_a_loaded_model(tmp_path):
    Image.fromarray(PHANTOM).save(tmp_path / "scan.png")
    (row,) = btseg.predict(tmp_path / "scan.png", tmp_path / "out", btseg.load_model("slice"))
    assert row["pixels"] > 0
