"""The figures in the README and on the site's front page are those of the recorded results."""

import re

import pytest
from helpers import ROOT

from btseg.papers.claims import judge_claims
from btseg.runs.run_directory import get_shipped_run
from btseg.utils.files import read_json

PAGES = ["README.md", "nbs/index.qmd"]
# A score such as 0.828, or a percentage. Versions such as 3.14 are not figures.
FIGURE_PATTERN = r"(?<![\d.])(?:[01]\.\d{2,}|\d+(?:\.\d+)?%)"


def build_expected_passages():
    """Return each passage that holds a measured figure. To quote another figure, add its passage here."""
    slice_metrics = read_json(get_shipped_run("slice").directory.metrics_path)
    slice_dice = slice_metrics["scores"]["dice"]["mean"]
    slice_count = slice_metrics.get("tumor_cases", slice_metrics["cases"])
    sensitivity = slice_metrics["detection"]["sensitivity"]
    specificity = slice_metrics["detection"]["specificity"]
    volume_metrics = read_json(ROOT / "results/shipped-volumes.json")["pooled"]
    volume_dice = {column: score["mean"] for column, score in volume_metrics["scores"].items()}
    verdicts = [row.verdict for name in ("paper-a", "paper-b") for row in judge_claims(ROOT / "results" / name)]
    return [
        f"Of their {len(verdicts)} claims, {verdicts.count('reproduced')} are reproduced, "
        f"{verdicts.count('not reproduced')} are not reproduced and {verdicts.count('untested')} are untested.",
        f"| {slice_dice:.3f} | Shipped slice model | Figshare fold 1: {slice_count} slices. "
        f"Tumour type accuracy is {slice_metrics['type_accuracy']:.1%} |",
        f"The slice model leaves {specificity['mean']:.1%} of {specificity['cases']} tumour-free slices empty, and "
        f"gives no mask to {1 - sensitivity['mean']:.1%} of those with a tumour.",
        f"| {volume_dice['dice_wt']:.3f} whole tumour, {volume_dice['dice_tc']:.3f} core, "
        f"{volume_dice['dice_et']:.3f} enhancing | Shipped volume model's recipe, cross-validated | "
        f"BraTS 2018: {volume_metrics['cases']} patients |",
    ]


@pytest.mark.parametrize("name", PAGES)
def test_headline_figures_match_the_recorded_results(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    missing_passages = [passage for passage in build_expected_passages() if passage not in text]
    assert not missing_passages, f"{name} should contain:\n" + "\n".join(missing_passages)


@pytest.mark.parametrize("name", PAGES)
def test_every_figure_comes_from_a_recorded_result(name):
    text = (ROOT / name).read_text(encoding="utf-8")
    expected_passages = build_expected_passages()
    for passage in expected_passages:
        text = text.replace(passage, "")
    other_figures = re.findall(FIGURE_PATTERN, text)
    assert not other_figures, f"{name} has {other_figures} outside the expected passages:\n" + "\n".join(
        expected_passages
    )


@pytest.mark.parametrize("name", PAGES)
@pytest.mark.parametrize(
    "title",
    [
        "Reproducible Evaluation of Data Augmentation and Loss Functions for Brain Tumor Segmentation",
        "Brain Tumor Segmentation of MRI Images Using Processed Image Driven U-Net Architecture",
    ],
    ids=["paper-a", "paper-b"],
)
def test_paper_is_cited(name, title):
    assert title in (ROOT / name).read_text(encoding="utf-8")


@pytest.mark.parametrize("name", ["README.md", "CHANGELOG.md"])
def test_relative_links_resolve(name):
    paths = re.findall(r"\]\((?!https?:|#)([^)#]+)", (ROOT / name).read_text(encoding="utf-8"))
    assert paths
    assert not [path for path in paths if not (ROOT / path).exists()]
