"""Registration and brain extraction recover known movements and outlines, and refuse what they cannot handle."""

import nibabel as nib
import numpy as np
import pytest
from clinical_files import DESCRIPTIONS, build_movement, generate_head, write_series
from helpers import compute_dice, read_voxels
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import btseg
from btseg.config.presets import make_recipe
from btseg.core.case import MODALITIES, Source
from btseg.data.dataset import find_cases
from btseg.errors import BtsegError
from btseg.io.nifti import load_nifti_as_lps
from btseg.preprocessing import clinical
from btseg.preprocessing.brain_extraction import extract_brain
from btseg.preprocessing.cache import get_or_create_cache_entry
from btseg.preprocessing.clinical import load_registered_scan, prepare_scan
from btseg.preprocessing.registration import estimate_movement, register_rigid
from btseg.preprocessing.resampling import Volume, build_centered_grid, compute_coverage, resample_volume

BRAINS, HEADS, LABELS, AFFINE = generate_head()
MOVEMENTS = [
    build_movement((6, -5, 6), (6, -6, 5)),
    np.eye(4),
    build_movement((-10, 0, 0), (0, 0, -10)),
    build_movement((0, 7, -7), (-7, 7, 0)),
]
FILE_VALUES = np.array([0, 2, 1, 4], np.uint8)


def thicken_slices(voxels, affine, factor):
    slab_count = len(voxels) // factor
    slabs = voxels[: slab_count * factor].reshape(slab_count, factor, *voxels.shape[1:]).mean(axis=1)
    return Volume(slabs, affine @ nib.affines.from_matvec(np.diag([1.0, 1.0, factor]), [0, 0, (factor - 1) / 2]))


def measure_error_mm(registered, expected):
    """Return the largest displacement of a voxel of the foreground."""
    indices = np.argwhere(expected.voxels > 0)
    return np.linalg.norm(registered.grid.get_points(indices) - expected.grid.get_points(indices), axis=1).max()


def write_case(directory, images, movements, mask_movement=None):
    for modality, voxels, movement in zip(MODALITIES, images, movements):
        nib.save(nib.Nifti1Image(voxels.T, movement @ AFFINE), directory / f"case_{modality}.nii")
    mask_affine = AFFINE if mask_movement is None else mask_movement @ AFFINE
    nib.save(nib.Nifti1Image(FILE_VALUES[LABELS.T], mask_affine), directory / "case_seg.nii")
    (case,) = find_cases(directory)
    return case


@given(st.tuples(*[st.floats(-40, 40)] * 3), st.tuples(*[st.floats(-5, 5)] * 3))
def test_resampling_preserves_a_linear_function_of_position(angles, center):
    source_grid = build_centered_grid(np.zeros(3), np.diag([-1, -1, 1]), (9, 10, 11), 4)
    grid = build_centered_grid(np.array(center), build_movement(angles, (0, 0, 0))[:3, :3], (3, 4, 5), 2)
    source_values, expected = (
        item.get_points(np.moveaxis(np.indices(item.shape), 0, -1)) @ [1, 2, 3] for item in (source_grid, grid)
    )
    np.testing.assert_allclose(resample_volume(Volume(source_values, source_grid.affine), grid), expected, atol=1e-3)


def test_coverage_is_the_field_of_view():
    grid = Volume(LABELS, AFFINE).grid
    expected = np.zeros(grid.shape, bool)
    expected[:10, :20, :30] = True
    np.testing.assert_array_equal(compute_coverage(Volume(LABELS[:10, :20, :30], AFFINE).grid, grid), expected)


@pytest.mark.parametrize("movement", [MOVEMENTS[0], build_movement((0, 0, 5), (300, -200, 150))])
def test_movement_is_recovered(movement):
    fixed = Volume(HEADS[1], AFFINE)
    tilted_grid = Volume(LABELS, MOVEMENTS[3] @ AFFINE).grid
    expected = thicken_slices(resample_volume(Volume(HEADS[2], AFFINE), tilted_grid), tilted_grid.affine, 2)
    moving = Volume(expected.voxels, movement @ expected.affine)
    registered = register_rigid(fixed, moving)
    assert measure_error_mm(registered, expected) < 0.7


def test_registration_is_deterministic():
    fixed, moving = (Volume(voxels[::2, ::2, ::2], AFFINE @ np.diag([2, 2, 2, 1])) for voxels in HEADS[:2])
    np.testing.assert_array_equal(estimate_movement(fixed, moving)[0], estimate_movement(fixed, moving)[0])


def test_registration_to_noise_is_refused():
    noise = np.random.default_rng(0).random(LABELS.shape)
    with pytest.raises(BtsegError, match="registration failed"):
        register_rigid(Volume(HEADS[1], AFFINE), Volume(noise, AFFINE))


@pytest.mark.parametrize("voxel_scale", [1, 0.3])
def test_brain_extraction_refuses_what_is_not_a_head(voxel_scale):
    voxels = np.random.default_rng(0).random(LABELS.shape) if voxel_scale == 1 else HEADS[0]
    with pytest.raises(BtsegError, match="brain extraction failed"):
        extract_brain([Volume(voxels, np.diag([voxel_scale] * 3 + [1]) @ AFFINE)])


def test_prepared_case_skips_both_steps(tmp_path):
    prepared = prepare_scan(write_case(tmp_path, BRAINS, [np.eye(4)] * 4), MODALITIES, skull_strip=True)
    assert prepared.steps == ()
    assert prepared.input_scan is prepared.scan
    assert prepared.alignment_image is None


def test_sequences_are_registered_to_the_grid_of_the_mask(tmp_path):
    case = write_case(tmp_path, BRAINS, MOVEMENTS, mask_movement=MOVEMENTS[3])
    scan = load_registered_scan(case, ("t1ce", "flair"))
    np.testing.assert_allclose(scan.affine, MOVEMENTS[3] @ AFFINE, atol=1e-4)
    np.testing.assert_array_equal(scan.mask, LABELS)
    np.testing.assert_array_equal(scan.image[1], BRAINS[3])
    assert np.corrcoef(scan.image[0].ravel(), BRAINS[1].ravel())[0, 1] > 0.99


def test_mask_on_no_sequences_grid_is_refused(tmp_path):
    case = write_case(tmp_path, BRAINS, [np.eye(4)] * 4, mask_movement=MOVEMENTS[0])
    with pytest.raises(BtsegError, match="case_seg.nii: is on another grid"):
        prepare_scan(case, MODALITIES)


def test_skull_is_removed_and_values_return_to_the_scans_grid(tmp_path):
    prepared = prepare_scan(write_case(tmp_path, HEADS, MOVEMENTS), ("t1ce", "flair"), skull_strip=True)
    assert prepared.steps == ("registered", "skull-stripped")
    assert prepared.input_scan.spacing == (1, 1, 1)
    masks = np.stack([prepared.input_scan.foreground_mask, prepared.input_scan.mask > 0])
    brain_mask, tumor_mask = prepared.restore(masks, 0) > 0.5
    assert compute_dice(brain_mask, BRAINS[0] > 0) > 0.93
    assert compute_dice(tumor_mask, LABELS > 0) > 0.99


def test_sequence_that_misses_most_of_the_brain_is_refused(tmp_path):
    case = write_case(tmp_path, [BRAINS[0], BRAINS[1], BRAINS[2], BRAINS[3, :29]], [np.eye(4)] * 4)
    with pytest.raises(BtsegError, match=r"the flair image covers \d+% of the brain"):
        prepare_scan(case, ("t1ce", "flair"))


@pytest.mark.slow
def test_training_cache_keeps_the_prepared_case(tmp_path, monkeypatch):
    case = write_case(tmp_path, HEADS, MOVEMENTS)
    recipe = make_recipe("fast", "volume", size=32, views=1, modalities="t1ce,flair", skull_strip=True)
    entry = get_or_create_cache_entry(case, recipe)
    assert not entry.has_skull
    assert any(entry.has_tumor)
    monkeypatch.delattr(clinical, "register_rigid")
    assert get_or_create_cache_entry(case, recipe).path == entry.path


@pytest.mark.slow
def test_raw_dicom_study_is_segmented_on_its_own_grid(tmp_path):
    for description, voxels, movement in zip(DESCRIPTIONS.values(), HEADS, MOVEMENTS):
        write_series(tmp_path / "visit", voxels, movement @ AFFINE, description)
    btseg.predict(tmp_path / "visit", tmp_path / "out")
    mask_path = tmp_path / "out" / "visit.nii.gz"
    np.testing.assert_allclose(nib.load(mask_path).affine, AFFINE, atol=1e-3)
    assert compute_dice(read_voxels(mask_path).T > 0, LABELS > 0) > 0.7
    assert Image.open(tmp_path / "out" / "alignment" / "visit.png").size == (768, 1024)


@pytest.mark.slow
def test_real_sequences_are_registered_and_another_patients_are_refused(real_data_directory):
    def read_thick_volume(path):
        voxels, affine, _ = load_nifti_as_lps(Source(path))
        return thicken_slices(voxels, affine, 5)

    case, other_case = find_cases(real_data_directory / "brats2018-original")
    fixed = read_thick_volume(case.images["t1ce"].path)
    expected = read_thick_volume(case.images["flair"].path)
    registered = register_rigid(fixed, Volume(expected.voxels, MOVEMENTS[0] @ expected.affine))
    assert measure_error_mm(registered, expected) < 1.5
    with pytest.raises(BtsegError, match="registration failed"):
        register_rigid(fixed, read_thick_volume(other_case.images["flair"].path))
