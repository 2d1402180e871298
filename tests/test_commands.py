"""Prediction, evaluation and reports on slices, through the command line and the public functions."""

import json
import os
import re
import shutil
import sys
import zipfile

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_RECIPE, build_set_arguments, compute_dice, run_cli, snapshot_directory
from PIL import Image

import btseg
from btseg.backend import import_keras
from btseg.cli import main
from btseg.data.phantoms import generate_phantom_slice, write_phantom_slices
from btseg.utils.files import read_csv, read_json, write_csv


def read_pixels(path):
    return np.asarray(Image.open(path))


def run_and_list_modules(*commands):
    """Run `commands` in one new process, and return its output and the names of the modules that it imported."""
    lines = ["import contextlib, sys", "from btseg.cli import main"]
    for command in commands:
        lines.append(f"with contextlib.suppress(SystemExit): assert main({list(map(str, command))}) == 0")
    lines.append("print(*sys.modules)")
    result = run_cli("-c", "\n".join(lines), program=sys.executable)
    output, _, module_line = result.stdout.rstrip().rpartition("\n")
    return output, set(module_line.split())


def test_help_imports_no_third_party_library():
    output, modules = run_and_list_modules(["--help"])
    assert output.startswith("usage: btseg")
    assert not {"numpy", "pydantic", "tqdm", "filelock"} & modules


def test_check_evaluate_and_report_do_not_import_keras(tmp_path, slice_directory):
    output, modules = run_and_list_modules(
        ["check", slice_directory],
        ["evaluate", slice_directory / "masks", slice_directory, "--out", tmp_path],
        ["report", tmp_path],
    )
    assert "120 slices, 120 with masks, from 40 patients" in output
    assert "Dice: 1.000" in output
    assert (tmp_path / "report.html").is_file()
    assert not {"keras", "tensorflow"} & modules


def test_predicting_a_slice_imports_no_heavy_library(tmp_path, slice_directory):
    output, modules = run_and_list_modules(["predict", slice_directory / "images/1.png", "--out", tmp_path])
    assert "Wrote 1 mask and predictions.csv" in output
    assert not {"keras", "tensorflow", "pandas", "matplotlib", "scipy.ndimage", "scipy.stats"} & modules


def test_run_directory_contains_documented_files(slice_run):
    split = pd.read_csv(slice_run / "split.csv")
    assert list(split) == ["case", "patient", "part"]
    assert split.groupby("patient")["part"].nunique().max() == 1
    assert split.groupby("part")["patient"].nunique().to_dict() == {"train": 24, "val": 8, "test": 8}

    scores = pd.read_csv(slice_run / "scores.csv")
    assert sorted(scores["case"]) == sorted(split["case"][split["part"] == "test"])
    metrics = json.loads((slice_run / "metrics.json").read_bytes())
    assert metrics["scores"]["dice"]["mean"] == pytest.approx(scores["dice"].mean(), abs=1e-5)
    assert metrics["scores"]["dice"]["mean"] > 0.6
    assert len(metrics["by_type"]) == 3

    assert len(pd.read_csv(slice_run / "history.csv")) == 20
    assert not (slice_run / "checkpoint.npz").exists()
    report = (slice_run / "report.html").read_text(encoding="utf-8")
    assert report.count("data:image/png") == 4
    assert not re.search("(src|href)=.(?!data:)", report)


def test_predict_then_evaluate_reproduces_run_scores(tmp_path, slice_directory, slice_run):
    run_scores = pd.read_csv(slice_run / "scores.csv")
    inputs = [slice_directory / f"images/{name}.png" for name in run_scores["case"]]
    run_cli("predict", *inputs, "--out", tmp_path / "masks", "--model", slice_run)
    run_cli("evaluate", tmp_path / "masks", slice_directory, "--out", tmp_path / "scores")
    evaluated_scores = pd.read_csv(tmp_path / "scores/scores.csv")
    pd.testing.assert_frame_equal(evaluated_scores, run_scores[evaluated_scores.columns])
    predictions = pd.read_csv(tmp_path / "masks/predictions.csv")
    assert predictions["pixels"].tolist() == run_scores["predicted_size"].tolist()
    assert predictions["confidence"].between(0, 1).all()

    (tmp_path / "masks" / inputs[0].name).unlink()
    with pytest.raises(btseg.BtsegError, match="has no prediction"):
        btseg.evaluate(tmp_path / "masks", slice_directory, tmp_path / "other")


def test_predict_handles_resized_blank_and_corrupt_slices(tmp_path, slice_run):
    image, _ = generate_phantom_slice(1, size=128)
    images = {
        "plain": image,
        "blank": np.zeros_like(image),
        "white": np.full_like(image, 255),
        "=1+1": image,
        "padded": np.pad(image, [(3, 0), (90, 31)]),
        "enlarged": image.repeat(5, axis=0).repeat(5, axis=1),
    }
    (tmp_path / "in").mkdir()
    for name, pixels in images.items():
        Image.fromarray(pixels).save(tmp_path / f"in/{name}.png")
    (tmp_path / "in/corrupt.png").write_text("not an image")

    result = run_cli("predict", tmp_path / "in", "--out", tmp_path / "out", "--model", slice_run, status=1)
    (error_line,) = [line for line in result.stderr.splitlines() if not line.startswith("btseg: warning: ")]
    assert re.fullmatch(r"btseg: \S+corrupt.png: cannot be read .*", error_line)
    masks = {name: read_pixels(tmp_path / f"out/{name}.png") for name in images}
    for name in images:
        assert masks[name].shape == images[name].shape
    assert set(np.unique(masks["plain"])) == {0, 255}
    assert not masks["blank"].any()
    assert not masks["white"].any()
    assert compute_dice(masks["plain"] > 0, masks["padded"][3:, 90:-31] > 0) > 0.93
    assert compute_dice(masks["plain"] > 0, masks["enlarged"][2::5, 2::5] > 0) > 0.93
    table_text = (tmp_path / "out/predictions.csv").read_text()
    assert "nan" not in table_text.lower()
    assert "\n'=1+1," in table_text


def test_predict_accepts_250_character_file_name(tmp_path, slice_directory, slice_run):
    path = shutil.copyfile(slice_directory / "images/1.png", tmp_path / f"{'a' * 246}.png")
    run_cli("predict", path, "--out", tmp_path / "out", "--model", slice_run, "--uncertainty")
    assert read_pixels(tmp_path / "out" / path.name).any()
    assert (tmp_path / "out/uncertainty" / path.name).is_file()


def test_output_directories_are_never_overwritten(tmp_path, slice_directory, slice_run, volume_run):
    data = shutil.copytree(slice_directory, tmp_path / "data")
    run = shutil.copytree(slice_run, tmp_path / "run")
    out = tmp_path / "out"
    btseg.predict(data / "images/1.png", out, run)
    btseg.predict(data / "images/2.png", out, run)
    assert [row["case"] for row in read_csv(out / "predictions.csv")] == ["1", "2"]
    before = snapshot_directory(tmp_path)
    for call, expected_message in [
        (lambda: btseg.predict(data / "images", data / "images", run), "contains the input"),
        (lambda: btseg.predict(data / "images", data / "masks", run), "already contains other files"),
        (lambda: btseg.predict(data / "images", run, run), "already contains other files"),
        (lambda: btseg.predict(data / "images", run / "scores.csv", run), "is a file"),
        (lambda: btseg.predict(data / "images", out, volume_run), "different job"),
        (lambda: btseg.predict(slice_directory / "images/1.png", out, run), "another scan named 1"),
        (lambda: btseg.evaluate(out, data, run), "already contains other files"),
        (lambda: btseg.train(data, data), "contains the input"),
        (lambda: btseg.train(data, run, seed=1), "different job"),
    ]:
        with pytest.raises(btseg.BtsegError, match=expected_message):
            call()
    assert snapshot_directory(tmp_path) == before


def test_output_directory_is_reusable_after_failed_prediction(tmp_path, slice_directory, slice_run, volume_run):
    with pytest.raises(btseg.BtsegError, match="is a slice.*trained on volumes"):
        btseg.predict(slice_directory / "images/1.png", tmp_path / "out", volume_run)
    (tmp_path / "1.png").write_text("not an image")
    with pytest.raises(btseg.BtsegError, match="1.png: cannot be read"):
        btseg.predict([tmp_path / "1.png", slice_directory / "images/2.png"], tmp_path / "out", slice_run)
    assert len(btseg.predict(slice_directory / "images/1.png", tmp_path / "out", slice_run)) == 1


def test_prediction_is_robust_to_a_hot_pixel(tmp_path, slice_run):
    image = generate_phantom_slice(1)[0].astype(np.uint16) * 8
    Image.fromarray(image).save(tmp_path / "plain.png")
    image[2, 2] = np.iinfo(np.uint16).max
    Image.fromarray(image).save(tmp_path / "hot.png")
    btseg.predict(tmp_path.glob("*.png"), tmp_path / "out", slice_run)
    assert compute_dice(read_pixels(tmp_path / "out/plain.png") > 0, read_pixels(tmp_path / "out/hot.png") > 0) > 0.9


def test_outputs_inside_data_directory_are_not_discovered_as_scans(tmp_path, slice_directory, slice_run):
    data = shutil.copytree(slice_directory, tmp_path / "data")
    shutil.copytree(slice_run, data / "run")
    btseg.predict(data / "images/1.png", data / "predicted", slice_run)
    assert btseg.check(data).problems == []


@pytest.mark.parametrize(
    "arguments, expected_message",
    [
        (["train", "DATA", "--set", "epocs=1"], "did you mean 'epochs'"),
        (["train", "DATA", "--set", "classes=3"], "unknown key 'classes'; choose from"),
        (["train", "DATA", "--set", "out=elsewhere"], "unknown key 'out'"),
        (["train", "DATA", "--set", "epochs=0"], "epochs=0: "),
        (["train", "DATA", "--set", "epochs=1", "--set", "minutes=1"], "either epochs or minutes"),
        (["train", "DATA", "--set", "fold=6"], "no fold 6"),
        (["train", "DATA", "--recipe", "paper-b"], "is for volumes"),
        (["train", "DATA_WITHOUT_METADATA"], "slices.csv.*split=slice"),
        (["train", "nowhere"], "nowhere: no such file"),
        (["train", "DATA", "nowhere"], "nowhere: no such file"),
        (["predict", "DATA", "--model", "DATA"], "is not a run"),
        (["study", "paper-a", "--data", "DATA", "--set", "epocs=1"], "did you mean 'epochs'"),
        (["crossvalidate", "DATA", "--set", "fold=2"], "tests every fold"),
        (["crossvalidate", "DATA", "--set", "split=slice"], "sets of patients"),
        (["crossvalidate", "DATA", "--set", "loss=missing.py:tversky"], "there is no file"),
        (["compare", "DATA"], "expected at least 2"),
        (["synthesize", "DATA", "--set", "data=elsewhere"], "unknown key 'data'"),
        (["predict", "DATA", "--sequence", "t1=a", "--sequence", "t1=b"], "t1 as both 'a' and 'b'"),
        (["study", "paper_a", "--data", "DATA"], "did you mean 'paper-a'"),
    ],
)
def test_invalid_command_prints_one_line_and_writes_nothing(
    tmp_path, slice_directory, capsys, arguments, expected_message
):
    without_metadata = shutil.copytree(slice_directory, tmp_path / "data", ignore=shutil.ignore_patterns("*.csv"))
    paths = {"DATA": slice_directory, "DATA_WITHOUT_METADATA": without_metadata}
    assert main([*(str(paths.get(argument, argument)) for argument in arguments), "--out", str(tmp_path / "out")]) == 1
    assert re.fullmatch(f"btseg: .*{expected_message}.*\n", capsys.readouterr().err)
    assert not (tmp_path / "out").exists()


def test_train_accepts_several_data_sets_and_upper_case_recipe(tmp_path, capsys):
    first_directory = write_phantom_slices(tmp_path / "first", patient_count=10, size=32)
    second_directory = write_phantom_slices(tmp_path / "second", patient_count=5, size=48)
    rows = read_csv(second_directory / "slices.csv")
    write_csv(second_directory / "slices.csv", [row | {"patient": f"second-{row['patient']}"} for row in rows])
    arguments = ["train", first_directory, second_directory, "--out", tmp_path / "run", "--recipe", "FAST"]
    assert main([*map(str, arguments), *build_set_arguments(**TINY_RECIPE)]) == 0
    assert "Dice" in capsys.readouterr().out
    assert len(read_csv(tmp_path / "run/split.csv")) == len(list(tmp_path.glob("*/images/*.png")))
    assert read_json(tmp_path / "run/recipe.json")["recipe"]["name"] == "fast"


def test_model_containing_code_is_not_loaded(tmp_path, slice_directory, slice_run):
    keras = import_keras()
    run_directory = shutil.copytree(slice_run, tmp_path / "run")
    images = keras.Input((None, None, 1))
    keras.Model(images, keras.layers.Lambda(lambda x: x)(images)).save(run_directory / "model.keras")
    with pytest.raises(btseg.BtsegError, match="model.keras: cannot be read.*Lambda"):
        btseg.predict(slice_directory / "images/1.png", tmp_path / "out", run_directory)
    assert b"btseg" not in zipfile.ZipFile(slice_run / "model.keras").read("config.json")


def test_jax_backend_predicts_same_masks(tmp_path, slice_directory, slice_run):
    btseg.predict(slice_directory, tmp_path / "default", slice_run)
    keras_only_run = shutil.copytree(slice_run, tmp_path / "run", ignore=shutil.ignore_patterns("model.onnx"))
    environment = os.environ | {"KERAS_BACKEND": "jax"}
    run_cli("predict", slice_directory, "--out", tmp_path / "jax", "--model", keras_only_run, env=environment)
    differing_pixel_counts = [
        np.count_nonzero(read_pixels(path) != read_pixels(tmp_path / "jax" / path.name))
        for path in tmp_path.glob("default/*.png")
    ]
    assert len(differing_pixel_counts) == 120
    assert sum(differing_pixel_counts) <= 2  # a logit within rounding error of zero may have either sign


def test_progress_bar_starts_no_child_process(tmp_path, slice_directory):
    script = "import btseg, psutil, sys; btseg.predict(*sys.argv[1:]); assert not psutil.Process().children()"
    run_cli("-c", script, slice_directory, tmp_path / "masks", program=sys.executable)
