"""The shipped models, ONNX exports and uncertainty maps."""

import shutil
import sys

import nibabel as nib
import numpy as np
import pytest
from helpers import BTSEG, ROOT, compute_dice, read_voxels, run_cli
from PIL import Image

import btseg
from btseg.backend import import_keras
from btseg.data.dataset import find_cases, load_scan
from btseg.data.splits import normalize_patient_id
from btseg.preprocessing.pipeline import preprocess_scan
from btseg.runs.onnx_runtime import OnnxModel
from btseg.runs.run_directory import get_shipped_run, open_run
from btseg.utils.files import read_csv, read_json

MIN_SPECIFICITY = 0.9
MAX_SEGMENTATION_BYTES = 25_000_000
MAX_AUXILIARY_BYTES = 4_500_000  # the head detector and the brain extractor


def list_imported_packages(importtime_log):
    lines = [line for line in importtime_log.splitlines() if line.startswith("import time:")]
    return {line.split("|")[-1].strip().split(".")[0] for line in lines}


def read_png_stack(directory):
    return np.array([Image.open(path) for path in sorted(directory.glob("*.png"))])


def test_shipped_weights_fit_the_size_limit():
    directories = (ROOT / "btseg/weights").iterdir()
    sizes = {directory.name: sum(path.stat().st_size for path in directory.iterdir()) for directory in directories}
    assert sizes.pop("slices") + sizes.pop("volumes") <= MAX_SEGMENTATION_BYTES
    assert sum(sizes.values()) <= MAX_AUXILIARY_BYTES


@pytest.mark.parametrize("kind", ["slice", "volume"])
def test_shipped_run_has_a_model_card_and_a_split(kind):
    run = get_shipped_run(kind)
    card = (run.directory.path / "README.md").read_text(encoding="utf-8")
    assert "btseg train" in card
    assert "healthy" in card or "tumour-free" in card
    assert run.digest in card
    assert {row["part"] for row in read_csv(run.directory.split_path)} == {"train", "val", "test"}


def test_shipped_slice_run_enables_head_detection():
    assert get_shipped_run("slice").whole_heads


@pytest.mark.parametrize("kind", ["slice", "volume"])
def test_onnx_model_matches_keras_model(kind, slice_directory, volume_directory):
    run = get_shipped_run(kind)
    case = find_cases(slice_directory if kind == "slice" else volume_directory)[0]
    images = preprocess_scan(load_scan(case), run.recipe).images[::4].astype(np.float32)
    assert isinstance(run.inference_model, OnnxModel)
    keras_outputs = import_keras().tree.flatten(run.keras_model.predict_on_batch(images))
    for onnx_output, keras_output in zip(run.inference_model.predict_on_batch(images), keras_outputs, strict=True):
        assert np.allclose(onnx_output, keras_output, atol=5e-3)
        assert np.ptp(keras_output) > 0.1


def test_predict_selects_a_model_for_each_kind_without_importing_keras(tmp_path, slice_directory, volume_directory):
    case_directory = volume_directory / "HGG/Phantom_000"
    arguments = ["predict", slice_directory / "images/1.png", case_directory, "--out", tmp_path]
    packages = list_imported_packages(run_cli("-X", "importtime", BTSEG, *arguments, program=sys.executable).stderr)
    assert "onnxruntime" in packages
    assert not packages & {"keras", "tensorflow", "pandas", "matplotlib"}
    rows = read_csv(tmp_path / "predictions.csv")
    assert [row["case"] for row in rows] == ["1", "Phantom_000"]
    assert list(rows[0])[-1] == "note"
    ground_truth = read_voxels(case_directory / "Phantom_000_seg.nii.gz")
    assert read_voxels(tmp_path / "Phantom_000.nii.gz").shape == ground_truth.shape


def test_predicting_a_slice_does_not_import_scipy_ndimage(tmp_path, slice_directory):
    arguments = ["predict", slice_directory / "images/1.png", "--out", tmp_path]
    assert "scipy.ndimage" not in run_cli("-X", "importtime", BTSEG, *arguments, program=sys.executable).stderr


def read_shipped_split(dataset_name):
    rows = read_csv(get_shipped_run("slice").directory.split_path)
    return {row["case"].removeprefix(f"{dataset_name}/"): row["part"] for row in rows}


def test_no_patient_is_in_two_sets_of_the_slice_model():
    assignments = {(row["patient"], row["part"]) for row in read_csv(get_shipped_run("slice").directory.split_path)}
    assert len(assignments) == len({patient for patient, _ in assignments})


def test_slice_model_leaves_unseen_tumor_free_slices_empty(real_data_directory, tmp_path):
    split_names = read_shipped_split("tumor-free")
    cases = [case for case in find_cases(real_data_directory / "tumor-free") if split_names[case.name] == "test"]
    rows = btseg.predict([case.source.path for case in cases], tmp_path)
    empty_rows = [row for row in rows if row["pixels"] == 0]
    recorded = read_json(get_shipped_run("slice").directory.metrics_path)["detection"]["specificity"]
    assert len(empty_rows) / len(rows) == pytest.approx(recorded["mean"], abs=0.01)
    assert len(empty_rows) / len(rows) >= MIN_SPECIFICITY
    assert not any(row["tumor_type"] for row in empty_rows)


def test_fold_1_patients_are_only_in_the_test_set(real_data_directory):
    cases = find_cases(real_data_directory / "figshare")
    split_names = read_shipped_split("figshare")
    test_patients = {normalize_patient_id(case.patient) for case in cases if case.fold == 1}
    assert all((split_names.get(case.name) == "test") == (case.fold == 1) for case in cases)
    cases_of_test_patients = [case for case in cases if normalize_patient_id(case.patient) in test_patients]
    assert not [case.name for case in cases_of_test_patients if split_names.get(case.name) in ("train", "val")]


def test_slice_model_reproduces_its_recorded_scores(real_data_directory, tmp_path):
    # The recorded Dice and type accuracy are over the test cases with a tumour, which are fold 1 of Figshare.
    cases = [case for case in find_cases(real_data_directory / "figshare") if case.fold == 1]
    rows = btseg.predict([case.source.path for case in cases], tmp_path / "masks")
    scores = btseg.evaluate(tmp_path / "masks", real_data_directory / "figshare", tmp_path / "scores")["scores"]
    recorded = read_json(get_shipped_run("slice").directory.metrics_path)
    assert scores["dice"]["mean"] == pytest.approx(recorded["scores"]["dice"]["mean"], abs=1e-3)
    type_accuracy = np.mean([row["tumor_type"] == case.tumor_type for row, case in zip(rows, cases, strict=True)])
    assert type_accuracy == pytest.approx(recorded["type_accuracy"], abs=0.015)


def test_volume_model_segments_a_real_tumor(real_data_directory, tmp_path):
    case = find_cases(real_data_directory / "brats2018-original")[0]
    btseg.predict(case.source.path.parent, tmp_path)
    assert compute_dice(read_voxels(tmp_path / f"{case.name}.nii.gz") > 0, read_voxels(case.mask.path) > 0) > 0.8


def test_stale_onnx_model_is_ignored_until_export_replaces_it(tmp_path):
    run_directory = shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "run")
    shutil.copyfile(get_shipped_run("slice").directory.onnx_model_path, run_directory / "model.onnx")
    assert not isinstance(open_run(run_directory).inference_model, OnnxModel)
    run_cli("export", run_directory)
    assert isinstance(open_run(run_directory).inference_model, OnnxModel)
    btseg.predict(ROOT / "tests/stored/phantom.png", tmp_path / "out", run_directory)
    mask = np.asarray(Image.open(tmp_path / "out/phantom.png")) > 0
    expected_mask = np.asarray(Image.open(ROOT / "tests/stored/predicted.png")) > 0
    assert compute_dice(mask, expected_mask) > 0.995


def test_uncertainty_is_high_at_errors_and_maps_are_not_read_as_masks(tmp_path, slice_directory, slice_run):
    output_directory = tmp_path / "out"
    run_cli("predict", slice_directory, "--out", output_directory, "--model", slice_run, "--uncertainty")
    metrics = btseg.evaluate(output_directory, slice_directory, tmp_path / "scores")
    assert metrics["cases"] == len(find_cases(slice_directory))
    is_error = read_png_stack(output_directory) != read_png_stack(slice_directory / "masks")
    uncertainty = read_png_stack(output_directory / "uncertainty")
    assert uncertainty[is_error].mean() > 5 * uncertainty[~is_error].mean()

    btseg.predict(slice_directory / "images/1.png", output_directory, slice_run)
    assert not (output_directory / "uncertainty/1.png").exists()
    assert (output_directory / "uncertainty/2.png").exists()


def test_volume_uncertainty_map_is_on_the_mask_grid(tmp_path, volume_directory, volume_run):
    btseg.predict(volume_directory / "HGG/Phantom_000", tmp_path, volume_run, uncertainty=True)
    mask = nib.load(tmp_path / "Phantom_000.nii.gz")
    uncertainty = nib.load(tmp_path / "uncertainty/Phantom_000.nii.gz")
    assert np.array_equal(mask.affine, uncertainty.affine)
    assert mask.shape == uncertainty.shape
    assert uncertainty.get_fdata()[mask.get_fdata() > 0].max() > 200
    assert uncertainty.get_fdata()[0, 0, 0] == 0
