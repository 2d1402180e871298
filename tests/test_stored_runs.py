"""Runs that earlier releases stored still load, predict the same masks, and resume. See stored/README.md."""

import shutil

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, build_set_arguments, compute_dice, read_voxels, run_cli, snapshot_directory
from PIL import Image

import btseg
from btseg.core.case import MODALITIES
from btseg.utils.files import read_json, write_json

STORED_DIRECTORY = ROOT / "tests/stored"
RELEASE_DIRECTORY = STORED_DIRECTORY / "release-0.2"
INTERRUPTED_RUN_OVERRIDES = {
    "size": 32,
    "width": 2,
    "epochs": 3,
    "batch_size": 4,
    "precision": "float32",
    "deep_supervision": 0.3,
}


def read_pixels(path):
    return np.asarray(Image.open(path))


def copy_finished_run(name, model_format, destination):
    """Copy a stored run. Without its model.onnx, it predicts with Keras."""
    run_directory = shutil.copytree(RELEASE_DIRECTORY / name, destination)
    if model_format == "keras":
        (run_directory / "model.onnx").unlink()
    return run_directory


def test_format_1_run_predicts_and_reports(tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "run")
    btseg.predict(STORED_DIRECTORY / "phantom.png", tmp_path / "out", run_directory)
    actual_mask = read_pixels(tmp_path / "out/phantom.png") > 0
    expected_mask = read_pixels(STORED_DIRECTORY / "predicted.png") > 0
    assert compute_dice(actual_mask, expected_mask) > 0.995
    assert "Split by patient" in btseg.report(run_directory).read_text(encoding="utf-8")


def test_newer_format_is_rejected(tmp_path):
    run_directory = shutil.copytree(STORED_DIRECTORY / "format-1", tmp_path / "run")
    write_json(run_directory / "recipe.json", read_json(run_directory / "recipe.json") | {"format": 99})
    with pytest.raises(btseg.BtsegError, match="format 99.*upgrade btseg"):
        btseg.predict(STORED_DIRECTORY / "phantom.png", tmp_path / "out", run_directory)


def test_keys_missing_from_stored_recipe_match_their_defaults(tmp_path, slice_directory, slice_run):
    run_directory = shutil.copytree(slice_run, tmp_path / "run")
    manifest = read_json(run_directory / "recipe.json")
    format_1_keys = read_json(STORED_DIRECTORY / "format-1/recipe.json")["recipe"]
    stored_recipe = {key: manifest["recipe"][key] for key in format_1_keys}
    write_json(run_directory / "recipe.json", manifest | {"recipe": stored_recipe})
    overrides = {key: value for key, value in stored_recipe.items() if key not in ("name", "kind")}
    assert btseg.train(slice_directory, run_directory, **overrides) == read_json(run_directory / "metrics.json")
    with pytest.raises(btseg.BtsegError, match="different job.*threshold"):
        btseg.train(slice_directory, run_directory, **overrides, threshold=0.3)


@pytest.mark.parametrize("model_format", ["onnx", "keras"])
def test_finished_slice_run_predicts_same_masks(tmp_path, model_format):
    run_directory = copy_finished_run("slice-run", model_format, tmp_path / "run")
    btseg.predict(RELEASE_DIRECTORY / "slice-inputs", tmp_path / "out", run_directory)
    expected_table = pd.read_csv(RELEASE_DIRECTORY / "slice-predictions/predictions.csv")
    for name in expected_table["case"]:
        expected_mask = read_pixels(RELEASE_DIRECTORY / f"slice-predictions/{name}.png")
        np.testing.assert_array_equal(read_pixels(tmp_path / f"out/{name}.png"), expected_mask, err_msg=f"case {name}")
    actual_table = pd.read_csv(tmp_path / "out/predictions.csv")
    assert list(actual_table)[: len(expected_table.columns)] == list(expected_table)
    has_tumor = expected_table["pixels"] > 0
    assert actual_table["tumor_type"][has_tumor].tolist() == expected_table["tumor_type"][has_tumor].tolist()


@pytest.mark.parametrize("model_format", ["onnx", "keras"])
def test_finished_volume_run_predicts_same_labels(tmp_path, model_format):
    run_directory = copy_finished_run("volume-run", model_format, tmp_path / "run")
    arrays = dict(np.load(RELEASE_DIRECTORY / "volume-case.npz"))
    case_directory = tmp_path / "Phantom"
    case_directory.mkdir()
    for modality in MODALITIES:
        nib.save(nib.Nifti1Image(arrays[modality], arrays["affine"]), case_directory / f"Phantom_{modality}.nii.gz")
    btseg.predict(case_directory, tmp_path / "out", run_directory)
    np.testing.assert_array_equal(read_voxels(tmp_path / "out/Phantom.nii.gz"), arrays["prediction"])


@pytest.mark.parametrize("name", ["slice-run", "volume-run"])
def test_finished_run_is_reported_without_changing_its_files(tmp_path, name):
    run_directory = shutil.copytree(RELEASE_DIRECTORY / name, tmp_path / "run")
    before = snapshot_directory(run_directory)
    assert "Split by patient" in btseg.report(run_directory).read_text(encoding="utf-8")
    assert before.items() <= snapshot_directory(run_directory).items()


def test_interrupted_run_resumes_with_same_losses(tmp_path):
    run_directory = shutil.copytree(RELEASE_DIRECTORY / "interrupted-run", tmp_path / "run")
    overrides = build_set_arguments(**INTERRUPTED_RUN_OVERRIDES)
    result = run_cli("train", RELEASE_DIRECTORY / "training-data", "--out", run_directory, *overrides)
    assert "epoch 2, step 3" in result.stdout
    assert (run_directory / "metrics.json").is_file()
    assert not (run_directory / "checkpoint.npz").exists()
    assert (run_directory / "split.csv").read_text() == (RELEASE_DIRECTORY / "interrupted-run/split.csv").read_text()
    actual_history = pd.read_csv(run_directory / "history.csv")
    expected_history = pd.read_csv(RELEASE_DIRECTORY / "uninterrupted-history.csv")
    assert list(actual_history) == list(expected_history)
    # The losses agree only if the weights, optimizer state, batch order and augmentation all do.
    columns = ["epoch", "loss", "val_loss"]
    pd.testing.assert_frame_equal(actual_history[columns], expected_history[columns], rtol=1e-3)
