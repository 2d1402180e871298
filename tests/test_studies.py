"""Studies: the settings file, and execution through papermill with failures, kills, lock contention and a cluster."""

import json
import os
import signal
import subprocess
import sys
import zipfile
from contextlib import suppress
from pathlib import Path

import nbformat
import pandas as pd
import psutil
import pytest
from helpers import (
    CLI_TIMEOUT_SECONDS,
    ROOT,
    build_set_arguments,
    compute_dice,
    read_cell_sources,
    run_cli,
    snapshot_directory,
    start_cli,
    wait_until,
)

import btseg
from btseg.config.presets import RECIPES, make_recipe
from btseg.data.dataset import find_cases
from btseg.runs.run_directory import RunDirectory, build_run_signature, compute_data_fingerprint
from btseg.studies.execution import JobRunner, KernelPaths, run_notebook
from btseg.studies.settings import SCALES, plan_study, read_settings
from btseg.utils.files import read_json, write_json
from btseg.utils.resources import get_resource_path

SHARED_SECTION = "[mine]\nsize = 32\nwidth = 4\nbatch_size = 8\nepochs = 10\n"
TWO_EXPERIMENTS = SHARED_SECTION + "[mine/plain]\naugment = none\n[mine/flip]\naugment = flip\n"
STUDY_DIRECTORY_NAME = "out {1}"  # papermill treats braces in paths as format fields
COMPONENT_KEYS = (
    "loss = my thesis.py:offset_loss\nnetwork = my thesis.py:build_network\naugment = my thesis.py:log_call\n"
)
COMPONENTS_SOURCE = """
from pathlib import Path

from keras import layers, ops


def offset_loss(y_true, logits):
    return 100 + ops.mean(ops.square(ops.sigmoid(logits) - y_true), axis=(1, 2, 3))


def build_network(images):
    return layers.Conv2D(4, 3, padding="same", activation="relu", name="thesis_convolution")(images)


def log_call(image, mask, rng):
    with Path(__file__).with_name("calls.log").open("a") as file:
        file.write("x")
    return image, mask
"""


def assert_components_ran(directory, run_directory, data_directory):
    """Assert that the run was trained with each function of `COMPONENTS_SOURCE`, and predicts without their file."""
    history = pd.read_csv(run_directory / "history.csv")
    assert history["loss"].between(100, 102).all()
    assert b"thesis_convolution" in zipfile.ZipFile(run_directory / "model.keras").read("config.json")
    training_count = (pd.read_csv(run_directory / "split.csv")["part"] == "train").sum()
    assert (directory / "calls.log").stat().st_size >= len(history) * training_count
    (directory / "my thesis.py").unlink()
    run_cli("predict", data_directory / "images/1.png", "--model", run_directory, "--out", directory / "masks")
    assert (directory / "masks/1.png").is_file()


def build_study_arguments(directory, data_directory, settings=TWO_EXPERIMENTS):
    """Write `settings` and the components into `directory`, and return the arguments of the study's command."""
    (directory / "my thesis.py").write_text(COMPONENTS_SOURCE)
    settings_path = directory / "settings.ini"
    settings_path.write_text(settings)
    study_directory = directory / STUDY_DIRECTORY_NAME
    return ["study", "mine", "--data", data_directory, "--out", study_directory, "--settings", settings_path]


def kill_process_tree(pid):
    root_process = psutil.Process(pid)
    for process in [root_process, *root_process.children(recursive=True)]:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def list_overrides(study_name, kind, scale):
    """Return, for each experiment of a bundled study, the values that differ from the recipe of the same name."""
    preset = make_recipe(study_name, kind).model_dump()
    jobs = plan_study(study_name, get_resource_path("settings.ini"), kind, scale, {"seeds": 1})
    return [{key: value for key, value in job.recipe.model_dump().items() if value != preset[key]} for job in jobs]


def plan_from_text(directory, settings):
    settings_path = directory / "settings.ini"
    settings_path.write_text(settings)
    return plan_study("mine", settings_path, "slice", "small", {})


def test_bundled_studies_match_the_papers_experiments():
    augmentations = [{"augment": (name,)} for name in ("flip", "rotate", "scale")]
    assert list_overrides("paper-a", "slice", "full") == [{}, {"alpha": 2, "gamma": 0.75}, *augmentations]
    ablations = [{key: False} for key in ("watershed", "window", "zscore")]
    assert list_overrides("paper-b", "volume", "full") == [{}, {"split": "patient"}, *ablations]
    for study_name, kind in (("paper-a", "slice"), ("paper-b", "volume")):
        baseline_overrides = list_overrides(study_name, kind, "small")[0]
        assert baseline_overrides.keys().isdisjoint({"loss", "alpha", "gamma", "augment", "split"})


def test_medium_scale_reduces_only_size_and_width():
    for study_name, kind in (("paper-a", "slice"), ("paper-b", "volume")):
        assert list_overrides(study_name, kind, "medium")[0].keys() == {"size", "width"}
    jobs = plan_study("paper-a", get_resource_path("settings.ini"), "slice", "medium", {})
    assert [job.experiment for job in jobs if job.recipe.seed == 1] == ["baseline", "flip"]


@pytest.mark.parametrize("scale", SCALES)
def test_every_bundled_study_can_be_planned(scale):
    settings_path = get_resource_path("settings.ini")
    for study_name in {title.partition("/")[0] for title in read_settings(settings_path)}:
        kind = "volume" if study_name == "paper-b" else "slice"
        assert len(plan_study(study_name, settings_path, kind, scale, {})) > 1


def test_paths_in_settings_start_at_its_directory(tmp_path):
    settings = '[mine/a]\nloss = dice + "My Code/a.py:Loss"\ninit_from = runs/first\nsynthetic = auto\n'
    (job,) = plan_from_text(tmp_path, settings)
    assert job.recipe.loss == ("dice", f"{tmp_path / 'My Code/a.py'}:Loss")
    assert job.recipe.init_from == str(tmp_path / "runs/first")
    assert job.recipe.synthetic == "auto"


def test_settings_value_keeps_backslashes(tmp_path):
    (tmp_path / "settings.ini").write_text(r"[mine/a]" + "\n" + r"loss = C:\thesis\new.py:loss")
    assert read_settings(tmp_path / "settings.ini")["mine/a"]["loss"] == r"C:\thesis\new.py:loss"


def test_kernel_has_callers_working_directory_and_import_paths(tmp_path):
    (tmp_path / "library").mkdir()
    (tmp_path / "library/thesis_module.py").write_text("from pathlib import Path\nPath('imported').touch()\n")
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell("import thesis_module")])
    notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python", "language": "python"}
    nbformat.write(notebook, tmp_path / "in.ipynb")
    run_notebook(tmp_path / "in.ipynb", tmp_path / "out.ipynb", {}, KernelPaths(tmp_path, [str(tmp_path / "library")]))
    assert (tmp_path / "imported").exists()


def test_object_component_is_not_submitted_to_a_cluster(tmp_path, slice_directory, monkeypatch):
    monkeypatch.setattr("distributed.Client", lambda *_, **__: pytest.fail("connected to a scheduler"))
    settings = {"mine/a": {"loss": compute_dice}}
    with pytest.raises(btseg.BtsegError, match="passed as an object.*file.py:name"):
        btseg.study("mine", slice_directory, tmp_path / "out", settings, scheduler="unused")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "line, plain_line",
    [
        ("recipe = FAST", "recipe = fast"),
        ('recipe = "Paper-A"', "recipe = paper-a"),
        ("loss = 'focal+dice'  # a comment", "loss = focal+dice"),
        ('augment = "flip, rotate"', "augment = flip, rotate"),
        ('augment = "flip", "rotate"', "augment = flip, rotate"),
        ('small.width = "8"', "width = 8"),
        ('seeds = "2"', "seeds = 2"),
        ('mirror = "True"', "mirror = true"),
    ],
)
def test_settings_values_ignore_quotes_and_recipe_name_case(tmp_path, line, plain_line):
    assert plan_from_text(tmp_path, f"[mine/a]\n{line}\n") == plan_from_text(tmp_path, f"[mine/a]\n{plain_line}\n")


@pytest.mark.parametrize(
    "line, expected_message",
    [
        ('loss = "dice', r'\[mine/a\] loss = "dice.*No closing quotation'),
        ("crossvalidate = maybe", r"\[mine/a\]: crossvalidate=maybe: expected true or false"),
        ("baseline = b", r"\[mine/a\]: unknown baseline 'b'"),
        ("meduim.size = 32", r"\[mine/a\]: unknown scale 'meduim'; did you mean 'medium'"),
        ("seeds = 0", r"\[mine/a\]: seeds=0.*from 1 to 9999"),
        ("seeds = many", r"\[mine/a\]: seeds=many.*from 1 to 9999"),
    ],
)
def test_invalid_settings_value_is_reported_with_its_section(tmp_path, line, expected_message):
    with pytest.raises(btseg.BtsegError, match=expected_message):
        plan_from_text(tmp_path, f"[mine/a]\n{line}\n")


def test_settings_file_without_experiments_is_rejected(tmp_path):
    with pytest.raises(btseg.BtsegError, match=r"has no experiments.*\[mine/baseline\]"):
        plan_from_text(tmp_path, SHARED_SECTION)


def test_key_missing_from_a_stored_run_has_its_field_default_in_all_jobs(tmp_path, slice_directory, monkeypatch):
    first_job, _ = plan_from_text(tmp_path, TWO_EXPERIMENTS)
    cases = find_cases(slice_directory)
    study_directory = tmp_path / "study"
    run_directory = RunDirectory(study_directory / first_job.name)
    run_directory.path.mkdir(parents=True)
    manifest = build_run_signature(first_job.recipe, cases, run_directory)
    del manifest["recipe"]["stress"]
    write_json(run_directory.recipe_path, manifest)
    study_manifest = {"command": "study", "name": "mine", "scale": "small", "data": compute_data_fingerprint(cases)}
    write_json(study_directory / ".btseg.json", study_manifest)
    submitted_jobs = []

    def record_jobs_and_interrupt(runner):
        submitted_jobs.extend(runner.jobs)
        raise KeyboardInterrupt

    monkeypatch.setattr(JobRunner, "run_pending_jobs", record_jobs_and_interrupt)
    monkeypatch.setitem(RECIPES["fast"], "slice", RECIPES["fast"]["slice"] | {"stress": True})
    arguments = ("mine", slice_directory, study_directory, tmp_path / "settings.ini")
    with pytest.raises(KeyboardInterrupt):
        btseg.study(*arguments, scale="small")
    assert [job.recipe.stress for job in submitted_jobs] == [False, False]
    with pytest.raises(btseg.BtsegError, match="different job.*stress"):
        btseg.study(*arguments, scale="small", stress=True)


def test_all_sections_are_validated_before_any_job_starts(tmp_path, slice_directory):
    settings = TWO_EXPERIMENTS + "[mine/c]\nwidht = 3\n[mine/../d]\n"
    result = run_cli(*build_study_arguments(tmp_path, slice_directory, settings), status=1)
    assert "[mine/c]: unknown key 'widht'" in result.stderr
    assert "[mine/../d]" in result.stderr
    assert not (tmp_path / STUDY_DIRECTORY_NAME).exists()


def test_study_trains_user_components_after_a_failed_job(tmp_path, slice_directory):
    settings = SHARED_SECTION + "[mine/divergent]\nlearning_rate = 1e30\n[mine/plain]\n" + COMPONENT_KEYS
    arguments = build_study_arguments(tmp_path, slice_directory, settings)
    study_directory = tmp_path / STUDY_DIRECTORY_NAME
    result = run_cli(*arguments, *build_set_arguments(epochs=2), status=1)
    assert "divergent/seed-0 failed" in result.stderr
    assert "NaN" in result.stderr
    assert "plain" not in result.stderr
    assert "Epoch 2: loss" in result.stdout
    assert pd.read_csv(study_directory / "comparison.csv")["experiment"].tolist() == ["plain"]
    assert "divergent/seed-0 failed" in btseg.report(study_directory).read_text(encoding="utf-8")
    assert (study_directory / "divergent/seed-0/failed.ipynb").exists()
    executed_code = "\n".join(read_cell_sources(study_directory / "plain/seed-0/training.ipynb", "code"))
    assert "btseg.train(" in executed_code
    assert "keras" not in executed_code  # none of the lesson's cells

    snapshot = snapshot_directory(study_directory)
    assert "epochs is 2 there and 3 here" in run_cli(*arguments, *build_set_arguments(epochs=3), status=1).stderr
    assert snapshot_directory(study_directory) == snapshot
    (tmp_path / "my thesis.py").write_text(COMPONENTS_SOURCE.replace("100 +", "200 +"))
    with pytest.raises(btseg.BtsegError, match="different job.*offset_loss"):
        btseg.study("mine", slice_directory, study_directory, tmp_path / "settings.ini", epochs=2)
    assert_components_ran(tmp_path, study_directory / "plain/seed-0", slice_directory)


@pytest.mark.slow
def test_papermill_passes_parameters_and_the_lesson_does_not_affect_the_run(tmp_path, slice_directory):
    def run_papermill(expected_status, **parameters):
        command = [sys.executable, "-m", "papermill", ROOT / "nbs/06_training.ipynb", tmp_path / "out.ipynb"]
        for key, value in parameters.items():
            command += ["-p", key, str(value)]
        result = subprocess.run(command, capture_output=True, text=True)
        assert result.returncode == expected_status, result.stderr
        return result

    run_directory = tmp_path / "run"
    assert "did you mean 'epochs'" in run_papermill(1, data=slice_directory, out=run_directory, epocs=1).stderr
    overrides = {"epochs": 1, "size": 32, "width": 2, "alpha": 2, "augment": "flip"}
    run_papermill(0, data=slice_directory, out=run_directory, recipe="paper-a", **overrides)
    recipe = read_json(run_directory / "recipe.json")["recipe"]
    assert (recipe["epochs"], recipe["alpha"], recipe["augment"]) == (1, 2, ["flip"])
    expected_metrics = btseg.train(slice_directory, tmp_path / "direct", "paper-a", **overrides)
    assert read_json(run_directory / "metrics.json")["paper"] == expected_metrics["paper"]


@pytest.mark.slow
def test_study_resumes_after_sigint_lock_contention_and_three_kills(tmp_path, slice_directory):
    arguments = build_study_arguments(tmp_path, slice_directory)
    study_directory = tmp_path / STUDY_DIRECTORY_NAME
    process = start_cli(*arguments, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler))
    wait_until(lambda: psutil.Process(process.pid).children() and study_directory.exists(), process)
    kernels = psutil.Process(process.pid).children(recursive=True)
    process.send_signal(signal.SIGSTOP)  # the study holds its lock while a second command requests it
    assert "another btseg command" in run_cli(*arguments, status=1).stderr
    process.send_signal(signal.SIGCONT)
    wait_until((study_directory / "plain/seed-0/recipe.json").exists, process)
    process.send_signal(signal.SIGINT)
    assert process.wait(60) == 130
    _, running_kernels = psutil.wait_procs(kernels, timeout=1)
    assert not running_kernels

    for filename in ("plain/seed-0/checkpoint.npz", "plain/seed-0/training.ipynb", "flip/seed-0/scores.csv"):
        first_run_snapshot = snapshot_directory(study_directory / "plain")
        process = start_cli(*arguments)
        wait_until((study_directory / filename).exists, process)
        kill_process_tree(process.pid)
        process.wait()
    run_cli(*arguments)
    assert snapshot_directory(study_directory / "plain") == first_run_snapshot
    btseg.train(slice_directory, tmp_path / "uninterrupted", size=32, width=4, batch_size=8, epochs=10, augment="none")
    expected_scores = (tmp_path / "uninterrupted/scores.csv").read_text()
    assert (study_directory / "plain/seed-0/scores.csv").read_text() == expected_scores
    assert pd.read_csv(study_directory / "comparison.csv")["verdict"].notna().tolist() == [False, True]


@pytest.mark.slow
def test_cluster_trains_user_components_and_finishes_after_a_worker_is_killed(tmp_path, slice_directory):
    dask = Path(sys.executable).with_name("dask")
    scheduler_path = tmp_path / "scheduler.json"
    options = ["--host", "127.0.0.1", "--scheduler-file", scheduler_path]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    scheduler = subprocess.Popen([dask, "scheduler", "--port", "0", *options])
    workers = []
    try:
        wait_until(lambda: scheduler_path.exists() and scheduler_path.read_text().endswith("}"), scheduler)
        workers += [subprocess.Popen([dask, "worker", "--nthreads", "1", "--no-nanny", *options]) for _ in range(2)]
        address = read_json(scheduler_path)["address"]
        settings = SHARED_SECTION + "[mine/plain]\n[mine/thesis]\n" + COMPONENT_KEYS
        process = start_cli(*build_study_arguments(tmp_path, slice_directory, settings), "--scheduler", address)
        wait_until(lambda: list(tmp_path.glob("out*/*/*/recipe.json")), process, CLI_TIMEOUT_SECONDS)
        busy_worker = next(worker for worker in workers if psutil.Process(worker.pid).children())
        busy_worker.kill()
        assert process.wait(CLI_TIMEOUT_SECONDS) == 0
    finally:
        for cluster_process in [scheduler, *workers]:
            if cluster_process.poll() is None:
                kill_process_tree(cluster_process.pid)
    assert pd.read_csv(tmp_path / STUDY_DIRECTORY_NAME / "runs.csv")["experiment"].tolist() == ["plain", "thesis"]
    assert_components_ran(tmp_path, tmp_path / STUDY_DIRECTORY_NAME / "thesis/seed-0", slice_directory)


SHARDING_SCRIPT = """
import importlib.util
import numpy as np
from btseg.backend import detect_hardware, hardware_scope
from btseg.config.presets import RECIPES, make_recipe
from btseg.training.batches import Batch
from btseg.training.trainer import build_compiled_model, train_step

assert not importlib.util.find_spec("tensorflow")
assert detect_hardware(batch_size=6).count == 2
shard_sizes = []
with hardware_scope(detect_hardware(batch_size=16)):
    model = build_compiled_model(make_recipe(size=32, width=2))
    blank_batch = Batch(np.zeros((16, 32, 32, 1), "float32"), np.zeros((16, 32, 32, 1), "uint8"), None)
    train_step(model, blank_batch)
    train_function = model.train_function

    def record_shards_and_train(state, batches):
        batch = next(batches)
        shard_sizes.extend(shard.data.shape[0] for shard in batch[0].addressable_shards)
        return train_function(state, iter([batch]))

    model.train_function = record_shards_and_train
    train_step(model, blank_batch)
assert shard_sizes == [4, 4, 4, 4], shard_sizes
"""


@pytest.mark.slow
def test_colab_notebook_runs_in_an_emulated_tpu_environment(tmp_path, slice_directory):
    if "BTSEG_TPU_PYTHON" not in os.environ:
        pytest.skip("BTSEG_TPU_PYTHON does not name the Python of an emulated TPU environment")
    (tmp_path / "mine.ini").write_text(TWO_EXPERIMENTS.replace("batch_size = 8", "batch_size = 16"))
    parameters = {
        "REPOSITORY": ROOT.as_uri(),
        "STUDY": "mine",
        "DOWNLOAD": None,
        "DATA": str(slice_directory),
        "OUT": "out",
        "SETTINGS": "mine.ini",
        "CHANGES": {"precision": "mixed_bfloat16", "epochs": 3},
    }
    # As on Colab. With the last variable set, ipykernel 6.17 prints a traceback on exit.
    unset_names = ("KERAS_BACKEND", "JAX_DISABLE_MOST_OPTIMIZATIONS", "PYTEST_CURRENT_TEST")
    env = {name: value for name, value in os.environ.items() if name not in unset_names}
    env["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"
    options = {"program": os.environ["BTSEG_TPU_PYTHON"], "cwd": tmp_path, "env": env}
    run_cli("-m", "papermill", ROOT / "nbs/howto/colab.ipynb", "colab.ipynb", "-y", json.dumps(parameters), **options)
    for run_directory in (tmp_path / "out/plain/seed-0", tmp_path / "out/flip/seed-0"):
        manifest = read_json(run_directory / "recipe.json")
        assert manifest["hardware"] == "jax on 4 × CPU, mixed_bfloat16"
        assert manifest["versions"]["python"].startswith("3.13.")
        assert manifest["versions"]["keras"] == "3.15.1"
        split = pd.read_csv(run_directory / "split.csv")
        test_cases = sorted(split["case"][split["part"] == "test"])
        assert len(test_cases) % 16 != 0
        assert sorted(pd.read_csv(run_directory / "scores.csv")["case"]) == test_cases
    run_cli("-c", SHARDING_SCRIPT, **options)
