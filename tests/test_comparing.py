"""Cross-validation, `btseg compare`, and the disk estimate. Except in the slow test, stored runs replace training."""

import shutil
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, TINY_RECIPE, build_set_arguments, run_cli, snapshot_directory

import btseg
from btseg.cli import main
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.phantoms import write_phantom_slices
from btseg.data.splits import split_cases
from btseg.evaluation.score_tables import write_score_tables
from btseg.metrics.aggregation import summarize_scores
from btseg.metrics.records import CaseScore, RegionScore
from btseg.preprocessing.cache import cache_cases
from btseg.runs.run_directory import RunDirectory, build_run_signature
from btseg.studies.disk_space import estimate_cache_bytes
from btseg.studies.study_report import build_comparison_table
from btseg.utils.files import read_csv, read_json, write_csv, write_json

STORED_RUN = ROOT / "tests/stored/release-0.2/slice-run"


def build_score(case_name, patient, dice_by_suffix, true_size=10):
    regions = {suffix: RegionScore(dice, 0.5, 0.5, 0.5, 1, true_size, 10) for suffix, dice in dice_by_suffix.items()}
    return CaseScore(case_name, "slice", regions, patient)


def build_scores(dice_values, suffixes=("",)):
    """Return a score for each of `dice_values`, with a patient of its own and that Dice in each region."""
    return [
        build_score(f"case-{index}", f"P{index}", dict.fromkeys(suffixes, dice))
        for index, dice in enumerate(dice_values)
    ]


def write_evaluation(directory, case_scores):
    directory.mkdir(parents=True, exist_ok=True)
    write_score_tables(directory, case_scores)
    metrics = summarize_scores(case_scores, "Split by patient") | {"training": {"epochs": 1, "seconds": 2}, "paper": {}}
    write_json(directory / "metrics.json", metrics)
    return directory


def write_run(directory, case_scores, **manifest_values):
    write_evaluation(directory, case_scores)
    shutil.copy(STORED_RUN / "history.csv", directory)
    write_json(directory / "recipe.json", read_json(STORED_RUN / "recipe.json") | manifest_values)
    return directory


@pytest.fixture
def data_directory(tmp_path):
    """Phantom slices of 12 patients, whose table declares no folds."""
    directory = write_phantom_slices(tmp_path / "data", patient_count=12, size=32)
    set_folds(directory, lambda patient_index: "")
    return directory


def set_folds(directory, get_fold):
    rows = read_csv(directory / "slices.csv")
    patients = sorted({row["patient"] for row in rows})
    write_csv(directory / "slices.csv", [row | {"fold": get_fold(patients.index(row["patient"]))} for row in rows])


@pytest.fixture
def stub_executor(monkeypatch):
    """Replace training. Each test case scores a tenth of its fold's number, and the jobs in `failing_names` fail."""
    executor = SimpleNamespace(executed_names=[], failing_names=set())

    def execute_job(job, data_paths, output_directory, _):
        executor.executed_names.append(job.name)
        if job.name in executor.failing_names:
            return "out of memory"
        cases = find_cases(data_paths)
        split_by_case = split_cases(cases, job.recipe)
        test_cases = [case for case in cases if split_by_case.get(case.name) == "test"]
        scores = [build_score(case.name, case.patient, {"": (job.recipe.fold or 9) / 10}) for case in test_cases]
        run_directory = RunDirectory(output_directory / job.name)
        write_run(run_directory.path, scores, **build_run_signature(job.recipe, cases, run_directory))
        run_directory.notebook_path.touch()
        return None

    monkeypatch.setattr("btseg.studies.execution.execute_job", execute_job)
    return executor


def test_crossvalidate_pools_each_case_once_over_declared_folds(tmp_path, data_directory, stub_executor):
    set_folds(data_directory, lambda patient_index: min(patient_index // 2, 2))  # folds 0 to 2, of unequal sizes
    metrics = btseg.crossvalidate(data_directory, tmp_path / "out")
    assert stub_executor.executed_names == ["fold-0", "fold-1", "fold-2"]
    scores = pd.read_csv(tmp_path / "out/scores.csv", dtype={"case": str})
    assert dict(zip(scores["case"], scores["fold"])) == {case.name: case.fold for case in find_cases(data_directory)}
    assert scores["case"].is_unique
    dice = metrics["scores"]["dice"]
    assert dice["mean"] == pytest.approx(scores["dice"].mean())
    assert dice["mean"] != pytest.approx(pd.read_csv(tmp_path / "out/folds.csv")["dice"].mean())
    assert dice["low"] < dice["mean"] < dice["high"]
    assert metrics["patients"] == 12
    assert "fold-2" in btseg.report(tmp_path / "out").read_text(encoding="utf-8")


def test_crossvalidate_pools_nothing_until_failed_fold_is_repeated(tmp_path, data_directory, stub_executor):
    directory = tmp_path / "out"
    stub_executor.failing_names = {"fold-2"}
    with pytest.raises(btseg.BtsegError, match="fold-2 failed: out of memory"):
        btseg.crossvalidate(data_directory, directory, folds=3)
    assert not (directory / "scores.csv").exists()
    with pytest.raises(btseg.BtsegError, match=r"unfinished folds \(fold-2\)"):
        btseg.report(directory)
    stub_executor.failing_names = set()
    assert btseg.crossvalidate(data_directory, directory, folds=3)["patients"] == 12
    assert stub_executor.executed_names == ["fold-1", "fold-2", "fold-3", "fold-2"]

    snapshot = snapshot_directory(directory)
    for overrides in ({"folds": 4}, {"folds": 3, "epochs": 1}, {"folds": 3, "split_seed": 1}):
        with pytest.raises(btseg.BtsegError, match="different job"):
            btseg.crossvalidate(data_directory, directory, **overrides)
    assert snapshot_directory(directory) == snapshot


@pytest.mark.parametrize(
    "get_fold, expected_message",
    [(lambda index: 1, "only fold 1"), (lambda index: index % 3 if index else "", "fold")],
    ids=["one fold", "patient without a fold"],
)
def test_crossvalidate_rejects_incomplete_folds(tmp_path, data_directory, stub_executor, get_fold, expected_message):
    set_folds(data_directory, get_fold)
    with pytest.raises(btseg.BtsegError, match=expected_message):
        btseg.crossvalidate(data_directory, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_folds_with_different_component_versions_are_not_pooled(tmp_path, data_directory, stub_executor):
    btseg.crossvalidate(data_directory, tmp_path / "out", folds=3)
    for index, path in enumerate(tmp_path.glob("out/fold-*/recipe.json")):
        write_json(path, read_json(path) | {"components": {"thesis.py:tversky": str(index)}})
    with pytest.raises(btseg.BtsegError, match="different versions of thesis.py:tversky"):
        btseg.report(tmp_path / "out")


def test_study_pairs_cross_validated_experiment_with_its_baseline(tmp_path, data_directory, stub_executor):
    settings = {
        "mine/by-slice": {"split": "slice"},
        "mine/by-patient": {"crossvalidate": True, "folds": 3},
        "mine/narrow": {"crossvalidate": "yes", "folds": 3, "width": 4, "baseline": "by-patient"},
    }
    report = btseg.study("mine", data_directory, tmp_path / "out", settings).read_text(encoding="utf-8")
    comparison = pd.read_csv(tmp_path / "out/comparison.csv", index_col="experiment")
    case_count = len(find_cases(data_directory))
    assert comparison.loc["by-patient", "cases"] == case_count
    assert comparison.loc["by-patient", "paired_cases"] == comparison.loc["by-slice", "cases"]
    assert comparison.loc["narrow", ["baseline", "paired_cases", "change_mean"]].tolist() == [
        "by-patient",
        case_count,
        0,
    ]
    assert "Against by-patient, narrow cannot be distinguished" in report


def test_study_keeps_its_scale_on_another_device(tmp_path, data_directory, stub_executor, monkeypatch):
    settings = {"mine": {"small.width": 4, "full.width": 8}, "mine/plain": {}}
    for seed_count, has_accelerator in ((1, True), (2, False)):
        monkeypatch.setattr("btseg.commands.study.has_accelerator", lambda value=has_accelerator: value)
        btseg.study("mine", data_directory, tmp_path / "out", settings, seeds=seed_count)
    assert stub_executor.executed_names == ["plain/seed-0", "plain/seed-1"]
    assert read_json(tmp_path / "out/plain/seed-1/recipe.json")["recipe"]["width"] == 8
    with pytest.raises(btseg.BtsegError, match="scale is full there and small here"):
        btseg.study("mine", data_directory, tmp_path / "out", settings, scale="small")


def test_study_omits_experiment_whose_code_changed_between_seeds(tmp_path):
    for name, digest in (("plain/seed-0", "a"), ("edited/seed-0", "a"), ("edited/seed-1", "b")):
        write_run(tmp_path / name, build_scores([0.5, 0.6]), components={"thesis.py:tversky": digest})
    run_names = ["plain/seed-0", "edited/seed-0", "edited/seed-1"]
    write_json(tmp_path / ".btseg.json", {"command": "study", "name": "mine", "scale": "small", "runs": run_names})
    assert "different versions of thesis.py:tversky" in btseg.report(tmp_path).read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "comparison.csv")["experiment"].tolist() == ["plain"]


def test_cache_estimate_counts_each_preprocessing_once(tmp_path, data_directory, monkeypatch):
    monkeypatch.setenv("BTSEG_CACHE", str(tmp_path / "cache"))
    cases = find_cases(data_directory)
    recipes = [make_recipe(size=32), make_recipe(size=32, loss="dice"), make_recipe(size=64)]
    estimated_bytes = estimate_cache_bytes(recipes, cases)
    for recipe in recipes:
        cache_cases(cases, recipe)
    actual_bytes = sum(path.stat().st_size for path in (tmp_path / "cache").iterdir())
    assert estimated_bytes == pytest.approx(actual_bytes, rel=0.01)
    assert estimate_cache_bytes(recipes, cases) == 0


def test_study_that_exceeds_free_space_does_not_start(tmp_path, data_directory, stub_executor, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=10**9))
    with pytest.raises(btseg.BtsegError, match=r"out: its disk has 1.0 GB free, and the runs need about 2.\d GB"):
        btseg.study("paper-a", data_directory, tmp_path / "out", ROOT / "settings.ini", scale="full")
    assert "Disk space needed" in capsys.readouterr().out
    assert not (tmp_path / "out").exists()


def test_compare_pairs_cases_in_any_order(tmp_path):
    baseline_dice = np.linspace(0.2, 0.8, 8)
    baseline = write_run(tmp_path / "<b>first/run", build_scores(baseline_dice))
    improved = write_evaluation(tmp_path / "second/run", build_scores(baseline_dice + 0.1)[::-1])
    for seed in (0, 1):
        write_run(tmp_path / f"worse/seed-{seed}", build_scores(baseline_dice - 0.1 * seed))
    assert main(["compare", str(baseline), str(improved), str(tmp_path / "worse"), "--out", str(tmp_path / "out")]) == 0
    comparison = pd.read_csv(tmp_path / "out/comparison.csv")
    assert comparison["experiment"].tolist()[:2] == ["<b>first/run", "second/run"]
    assert comparison["seeds"].tolist() == [1, 1, 2]
    for column in ("change_low", "change_mean", "change_high"):
        assert comparison[column].tolist()[1:] == pytest.approx([0.1, -0.05], abs=1e-5)
    assert "<b>" not in (tmp_path / "out/report.html").read_text(encoding="utf-8")


def test_compare_uses_mean_over_regions_of_any_name(tmp_path):
    directories = []
    for name, low_dice in (("first", 0.2), ("second", 0.6)):
        scores = [build_score(patient, patient, {"_high": 0.8, "_low": low_dice}) for patient in "ABC"]
        directories.append(write_evaluation(tmp_path / name, scores))
    btseg.compare(directories, tmp_path / "out")
    table = build_comparison_table(pd.read_csv(tmp_path / "out/comparison.csv"))
    assert table.loc["second", ["mean_dice", "dice_high", "dice_low"]].tolist() == ["0.700", "0.800", "0.600"]
    assert table.loc["second", "change"].startswith("+0.200")


BASELINE_SCORES = build_scores([0.5, 0.6, 0.7])


@pytest.mark.parametrize(
    "case_scores, expected_message",
    [
        (BASELINE_SCORES[:2], "they have 2 and 3 cases, of which 2 are shared"),
        ([*BASELINE_SCORES[:2], build_score("case-2", "P2", {"": 0.7}, true_size=11)], "true_size 11, expected 10"),
        ([replace(score, patient="P9") for score in BASELINE_SCORES], "has the patient ID"),
        (build_scores([0.5, 0.6, 0.7], ("_a", "_b")), "dice_a, dice_b, expected dice"),
    ],
    ids=["cases", "ground truth", "patients", "regions"],
)
def test_compare_rejects_different_test_sets(tmp_path, case_scores, expected_message):
    runs = [write_evaluation(tmp_path / "first", BASELINE_SCORES), write_evaluation(tmp_path / "second", case_scores)]
    with pytest.raises(btseg.BtsegError, match=f"second: has a different test set.*{expected_message}"):
        btseg.compare(runs, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_compare_rejects_invalid_arguments_and_overwrites_no_run(tmp_path):
    first, second, third = (write_run(tmp_path / name, BASELINE_SCORES) for name in "abc")
    (tmp_path / "unfinished").mkdir()
    snapshot = snapshot_directory(tmp_path)
    for runs, out, expected_message in [
        (first, "out", "expected at least 2"),
        ([first, 3], "out", "expected a path or a list of paths, got int"),
        ([first, first], "out", "more than once"),
        ([first, tmp_path / "missing"], "out", "no such directory"),
        ([first, tmp_path / "unfinished"], "out", "has no metrics.json"),
        ([first, second], second, "contains the input"),
        ([first, second], third, "already contains other files"),
    ]:
        with pytest.raises(btseg.BtsegError, match=expected_message):
            btseg.compare(runs, tmp_path / out)
    assert snapshot_directory(tmp_path) == snapshot


@pytest.mark.slow
def test_crossvalidate_trains_folds_that_predict_as_an_ensemble(tmp_path, data_directory):
    directory = tmp_path / "out"
    result = run_cli("crossvalidate", data_directory, "--out", directory, *build_set_arguments(**TINY_RECIPE, folds=3))
    assert "pooled over 3 cross-validation folds" in result.stdout
    scores = pd.read_csv(directory / "scores.csv", dtype={"case": str})
    assert sorted(scores["case"]) == sorted(case.name for case in find_cases(data_directory))
    for fold, fold_scores in scores.groupby("fold"):
        split = pd.read_csv(directory / f"fold-{fold}/split.csv")
        assert set(split["patient"][split["part"] != "test"]).isdisjoint(fold_scores["patient"])
    btseg.predict(data_directory / "images/1.png", tmp_path / "masks", directory)
    assert (tmp_path / "masks/1.png").is_file()
