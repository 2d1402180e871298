"""The verdicts on the papers' claims."""

import pandas as pd
import pytest
from helpers import ROOT

import btseg
from btseg.config.presets import make_recipe
from btseg.papers.claims import judge_claims
from btseg.papers.paper_a import PAPER_A_COLUMNS, TABLES_IV_V
from btseg.papers.study_record import read_study_record
from btseg.utils.files import write_csv, write_json

REPORTED_DICE = {name: scores[PAPER_A_COLUMNS.index("dice")] for name, scores in TABLES_IV_V.items()}
MEDIUM = {"size": 96, "width": 16}


def write_study(directory, dice_scores=REPORTED_DICE, half_width=0.001, seed_step=0.001, case_count=3064, **overrides):
    """Write the tables of an invented study of paper A, with two seeds and the given mean Dice of each experiment."""
    run_directory = directory / "baseline/seed-0"
    run_directory.mkdir(parents=True)
    recipe = make_recipe("paper-a", "slice", **overrides).model_dump(mode="json")
    write_json(run_directory / "recipe.json", {"recipe": recipe, "data": {"cases": case_count}})
    write_json(run_directory / "metrics.json", {})
    comparison = []
    runs = []
    for experiment, dice in dice_scores.items():
        row = {"experiment": experiment, "paper_dice": dice, "paper_precision": 0.9}
        if experiment != "baseline":
            change = dice - dice_scores["baseline"]
            row |= {"change_mean": change, "change_low": change - half_width, "change_high": change + half_width}
        comparison.append(row)
        runs += [{"experiment": experiment, "seed": seed, "dice": dice + seed * seed_step} for seed in (0, 1)]
    write_csv(directory / "comparison.csv", comparison)
    write_csv(directory / "runs.csv", runs)
    write_csv(directory / "history.csv", [run | {"loss": 0.1, "val_loss": 1 - run["dice"]} for run in runs])
    return directory


def get_verdict(directory, statement_start):
    (verdict,) = [row.verdict for row in judge_claims(directory) if row.statement.startswith(statement_start)]
    return verdict


def test_figures_of_paper_reproduce_all_testable_claims(tmp_path):
    assert [row.verdict for row in judge_claims(write_study(tmp_path))] == ["reproduced"] * 9 + ["untested"]


@pytest.mark.parametrize("overrides", [{"epochs": 16}, {"minutes": 5}, {"dropout": 0}, {"case_count": 60}])
def test_shortened_or_altered_study_tests_nothing(tmp_path, overrides):
    verdicts = judge_claims(write_study(tmp_path, **overrides))
    assert {(row.scale, row.verdict) for row in verdicts} == {("small", "untested")}


@pytest.mark.parametrize(("overrides", "expected"), [(MEDIUM, "untested"), ({}, "not reproduced")])
def test_only_full_scale_refutes_score(tmp_path, overrides, expected):
    write_study(tmp_path, {name: dice - 0.05 for name, dice in REPORTED_DICE.items()}, **overrides)
    assert get_verdict(tmp_path, "The baseline's Dice") == expected
    assert get_verdict(tmp_path, "Flips raise") == "reproduced"


@pytest.mark.parametrize(
    ("arguments", "statement_start"),
    [
        ({"half_width": 0.02}, "Flips raise"),
        ({"half_width": 0.02}, "Flips help the most"),
        ({"seed_step": 0.02}, "Flips raise"),
        ({"half_width": 0.05}, "Scaling does not"),
        ({"dice_scores": REPORTED_DICE | {"alpha-2": 0.85}}, "α = 2"),
        ({"dice_scores": REPORTED_DICE | {"rotation": 0.85}}, "Flips help the most"),
        ({"dice_scores": REPORTED_DICE | {"rotation": 0.7}}, "Flips and rotation"),
    ],
)
def test_uncertain_or_opposite_difference_is_not_reproduced(tmp_path, arguments, statement_start):
    assert get_verdict(write_study(tmp_path, **arguments, **MEDIUM), statement_start) == "not reproduced"


def test_claims_on_unfinished_experiments_are_untested(tmp_path):
    verdicts = judge_claims(write_study(tmp_path, {"baseline": 0.79}, **MEDIUM))
    assert [row.verdict for row in verdicts] == ["reproduced"] * 2 + ["untested"] * 8
    assert read_study_record(tmp_path).describe_scale() == "medium: size 96, width 16"


@pytest.mark.parametrize(("name", "column"), [("paper-a", "paper_dice"), ("paper-b", "dice_wt")])
def test_verdicts_quote_recorded_baseline(name, column):
    baseline_dice = pd.read_csv(ROOT / "results" / name / "comparison.csv")[column][0]
    assert f"{baseline_dice:.3f}" in [row.measured for row in judge_claims(ROOT / "results" / name)]


def test_other_directory_is_rejected(tmp_path):
    with pytest.raises(btseg.BtsegError, match="has no finished run in baseline"):
        judge_claims(tmp_path)
    with pytest.raises(btseg.BtsegError, match="has the recipe fast; expected paper-a or paper-b"):
        judge_claims(ROOT / "results/losses")
