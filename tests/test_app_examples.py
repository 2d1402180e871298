"""The app without a browser: its examples, its text and its colours."""

import re
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

import nibabel as nib
import numpy as np
import pytest
from helpers import read_voxels
from PIL import Image

from btseg.data.phantoms import write_phantom_volumes
from btseg.errors import BtsegError
from btseg.webapp.examples import SLICE_EXAMPLES, SliceExample, write_examples, write_slice_example
from btseg.webapp.styles import LABEL_COLORS
from btseg.webapp.viewer import describe_prediction, segment_upload

MIN_EXAMPLE_DICE = 0.85
CANDIDATE_PATIENT_COUNT = 60


def compute_slice_example_dice(directory, example):
    example_directory = Path(mkdtemp(dir=directory))
    paths = write_slice_example(example_directory, example)
    return segment_upload(paths, None, example_directory).score.primary_region.dice


def describe_best_patients(directory, example):
    dice_by_patient = {
        patient: compute_slice_example_dice(directory, replace(example, patient=patient))
        for patient in range(CANDIDATE_PATIENT_COUNT)
    }
    best_patients = sorted(dice_by_patient, key=dice_by_patient.get, reverse=True)[:12]
    ranking = ", ".join(f"{patient} ({dice_by_patient[patient]:.2f})" for patient in best_patients)
    return f"choose another patient in SLICE_EXAMPLES; those with the highest Dice are {ranking}"


@pytest.fixture(scope="module")
def volume_view(tmp_path_factory):
    (paths,) = write_examples(tmp_path_factory.mktemp("example"), "volume").values()
    return segment_upload(paths, None, tmp_path_factory.mktemp("result"))


@pytest.mark.parametrize("example", SLICE_EXAMPLES.values(), ids=list(SLICE_EXAMPLES))
def test_shipped_model_segments_slice_example(tmp_path, example):
    assert compute_slice_example_dice(tmp_path, example) >= MIN_EXAMPLE_DICE, describe_best_patients(tmp_path, example)


@pytest.mark.parametrize("column", ["dice_wt", "dice_tc", "dice_et"])
def test_shipped_model_segments_volume_example(volume_view, column):
    assert volume_view.score.to_row()[column] >= MIN_EXAMPLE_DICE


@pytest.mark.parametrize("region_name", ["Whole tumour", "Tumour core", "Enhancing tumour"])
def test_region_size_equals_size_of_the_colors_that_it_names(volume_view, region_name):
    match = re.search(rf"{region_name} \((.+)\): ([\d.]+) ml", describe_prediction(volume_view))
    labels_by_color = {color.name: label for label, color in enumerate(LABEL_COLORS, start=1)}
    named_labels = [labels_by_color[color_name] for color_name in match[1].split(" + ")]
    expected_ml = np.isin(volume_view.labels, named_labels).sum() * np.prod(volume_view.spacing) / 1000
    assert float(match[2]) == pytest.approx(expected_ml, abs=0.05)


def test_empty_mask_is_described_without_excluding_a_tumor(volume_view):
    empty_view = replace(volume_view, labels=np.zeros_like(volume_view.labels))
    assert "does not show that there is none" in describe_prediction(empty_view)


def test_blank_image_is_described_without_type_or_confidence(tmp_path):
    Image.new("L", (100, 100)).save(tmp_path / "blank.png")
    text = describe_prediction(segment_upload([tmp_path / "blank.png"], None, tmp_path))
    assert "not a head scan" in text
    assert "Type" not in text
    assert "Confidence" not in text


def test_ground_truth_of_another_size_is_rejected_without_temporary_paths(tmp_path):
    image_path, _ = write_slice_example(tmp_path, SliceExample("scan", patient=0))
    Image.new("L", (100, 100)).save(tmp_path / "small.png")
    with pytest.raises(BtsegError, match="^small.png: ") as error_info:
        segment_upload([image_path], tmp_path / "small.png", tmp_path)
    assert str(tmp_path) not in str(error_info.value)


def test_volume_ground_truth_is_read_in_its_own_label_scheme(tmp_path):
    paths = sorted(write_phantom_volumes(tmp_path / "data", patient_count=1).rglob("*.nii.gz"))
    image_paths = [path for path in paths if "_seg" not in path.name]
    (mask_path,) = set(paths) - set(image_paths)
    mask = nib.load(mask_path)
    voxels = np.asarray(mask.dataobj)
    brats_2023_path = tmp_path / "BraTS-GLI-00001-000-seg.nii.gz"
    binary_path = tmp_path / "binary.nii.gz"
    nib.save(nib.Nifti1Image(np.minimum(voxels, 3), mask.affine), brats_2023_path)
    nib.save(nib.Nifti1Image(np.minimum(voxels, 1), mask.affine), binary_path)
    expected_view, brats_2023_view, binary_view = (
        segment_upload(image_paths, path, Path(mkdtemp(dir=tmp_path)))
        for path in (mask_path, brats_2023_path, binary_path)
    )
    assert brats_2023_view.score.regions == expected_view.score.regions
    assert np.array_equal(read_voxels(brats_2023_view.mask_path), read_voxels(expected_view.mask_path))
    assert binary_view.score.primary_region == expected_view.score.primary_region
    assert describe_prediction(binary_view).count("Dice") == 1
