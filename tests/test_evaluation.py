"""Metrics, their summary, `btseg evaluate`, and the reports of runs and studies."""

import json
import shutil
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, compute_dice, open_isolated_page, run_cli
from PIL import Image

import btseg
from btseg.core.case import Case
from btseg.core.scan import Scan
from btseg.data.phantoms import generate_phantom_slice, write_phantom_slices
from btseg.evaluation.robustness import corrupt_scan
from btseg.evaluation.scoring import score_prediction
from btseg.io.nifti import write_volume
from btseg.metrics.aggregation import format_metrics_summary, paper_a_scores, summarize_scores
from btseg.metrics.bootstrap import bootstrap_confidence_interval, estimate_proportion
from btseg.metrics.records import CaseScore
from btseg.metrics.segmentation import count_overlap, extract_boundary, find_bounding_box, hd95, score_case
from btseg.reporting.figures import plot_dice_distribution, save_run_figures, select_overlay_cases
from btseg.reporting.run_report import build_score_table, write_run_report
from btseg.runs.run_directory import RunDirectory
from btseg.studies.study_report import build_comparison_table, format_verdicts
from btseg.utils.files import read_csv, read_json, write_csv, write_json

STORED_RUN = ROOT / "tests/stored/release-0.2/slice-run"
IMAGE, TUMOR = generate_phantom_slice(1, size=64)
EMPTY = np.zeros_like(TUMOR)
SHIFTED = np.roll(TUMOR, 2, axis=1)
SPACING = (2.0, 2.0, 2.0)
AFFINE = np.diag([*SPACING, 1])
RADIUS = np.linalg.norm(np.indices((24, 24, 24)) - 12, axis=0)
LABELS = np.select([RADIUS < 3, RADIUS < 6, RADIUS < 9], [3, 2, 1]).astype(np.uint8)
NON_ENHANCING_LABELS = np.minimum(LABELS, 2)
# The file values of background, oedema, core and enhancing tumour.
FILE_VALUES = {
    "brats2017": (0, 2, 1, 4),
    "brats2023": (0, 2, 1, 3),
    "decathlon": (0, 1, 2, 3),
    "brats-ped2024": (0, 4, 2, 1),
    "binary": (0, 1, 1, 1),
    "binary-255": (0, 255, 255, 255),
}


def score_slice(name, y_pred, y_true, **case_fields):
    scan = Scan(IMAGE[None, None] / 255, y_true[None].astype(np.uint8))
    return score_prediction(Case(name, "slice", **case_fields), y_pred[None].astype(np.uint8), scan)


def score_volume(name, y_pred, y_true):
    return score_prediction(Case(name, "volume", patient=name), y_pred, Scan(RADIUS[None], y_true, spacing=SPACING))


def write_masks(directory, masks):
    directory.mkdir(parents=True)
    for index, mask in enumerate(masks):
        Image.fromarray(mask.astype(np.uint8) * 255).save(directory / f"{index}.png")
    return directory


def write_labels(path, labels, release):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(np.array(FILE_VALUES[release], np.uint8)[labels], AFFINE), path)


def evaluate_directory(directory):
    return btseg.evaluate(directory / "predicted", directory / "truth", directory / "scores")


def get_dice_means(metrics):
    return [score["mean"] for column, score in metrics["scores"].items() if column.startswith("dice")]


@pytest.mark.parametrize("y_pred", [EMPTY, SHIFTED, TUMOR], ids=["missed", "shifted", "perfect"])
def test_score_case_on_2d_arrays_equals_single_slice(y_pred):
    scores = score_case(y_pred, TUMOR)
    assert scores == score_case(y_pred[None], TUMOR[None])
    assert scores["dice"] == pytest.approx(2 * np.sum(y_pred & TUMOR) / (y_pred.sum() + TUMOR.sum()))


def test_missed_region_is_charged_diagonal_of_whole_volume():
    assert score_case(NON_ENHANCING_LABELS, LABELS, SPACING)["hd95_et"] == pytest.approx(np.sqrt(3) * 48)


def test_score_case_on_2d_arrays_applies_spacing():
    assert score_case(SHIFTED, TUMOR, (0.5, 0.5))["hd95"] == pytest.approx(score_case(SHIFTED, TUMOR)["hd95"] / 2)


@pytest.mark.parametrize("function", [score_case, count_overlap, hd95])
@pytest.mark.parametrize("y_pred", [TUMOR[:32], TUMOR[:1], TUMOR[None]], ids=["cropped", "broadcastable", "3d"])
def test_mismatched_shapes_are_rejected(function, y_pred):
    with pytest.raises(ValueError, match=r"y_pred has shape .* and y_true has shape \(64, 64\)"):
        function(y_pred, TUMOR)


@pytest.mark.parametrize(
    ("labels", "spacing", "expected_message"),
    [
        (LABELS, None, "with its spacing"),
        (LABELS[0, 0], None, "expected a slice"),
        (LABELS[None], SPACING, "expected a slice"),
        (LABELS, (1, 1), "one value for each axis"),
        (LABELS + 1, SPACING, "contains the label 4"),
    ],
)
def test_score_case_rejects_uninterpretable_arrays(labels, spacing, expected_message):
    with pytest.raises(ValueError, match=expected_message):
        score_case(labels, labels, spacing)


def test_count_overlap_treats_any_nonzero_value_as_foreground():
    assert count_overlap(np.array([1, 2, 0]), np.array([2, 1, 255])) == (2, 2, 3)


def test_boundary_includes_array_edge():
    expected = np.ones((4, 5), bool)
    expected[1:-1, 1:-1] = False
    np.testing.assert_array_equal(extract_boundary(np.ones((4, 5), bool)), expected)


def test_bounding_box_spans_separate_components():
    mask = np.zeros((6, 7, 8), bool)
    mask[1, 5, 2] = True
    mask[4, 2, 7] = True
    assert find_bounding_box(mask) == np.s_[1:5, 2:6, 2:8]


@pytest.mark.parametrize("patient_count", [2, 7, 1001])
def test_bootstrap_matches_explicit_resampling(patient_count):
    patients = np.repeat(np.arange(patient_count), 1 + np.arange(patient_count) % 4)
    values = np.random.default_rng(1).random(len(patients))
    rng = np.random.default_rng(0)
    means = []
    for _ in range(2000):
        draw_counts = np.bincount(rng.integers(patient_count, size=patient_count), minlength=patient_count)
        means.append(np.average(values, weights=draw_counts[patients]))
    interval = bootstrap_confidence_interval(values, patients)
    assert [interval["low"], interval["high"]] == pytest.approx(np.percentile(means, [2.5, 97.5]), abs=1e-12)


def test_bootstrap_memory_is_bounded_for_30000_patients():
    values = np.random.default_rng(0).random(30_000)
    bootstrap_confidence_interval([0, 1], [0, 1])  # imports SciPy outside the measurement
    tracemalloc.start()
    bootstrap_confidence_interval(values, range(len(values)))
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 64_000_000


@pytest.mark.parametrize(("outcome", "expected"), [(True, (0.5904, 1)), (False, (0, 0.4096))])
def test_unanimous_proportion_has_binomial_interval_over_patients(outcome, expected):
    interval = estimate_proportion([outcome] * 21, np.repeat(range(7), 3))
    assert (interval["low"], interval["high"]) == pytest.approx(expected, abs=1e-4)


def test_tumor_free_cases_do_not_change_any_score():
    tumor_cases = [
        replace(score_slice(name, y_pred, TUMOR, tumor_type="glioma"), robustness={"dice_noisy": 0.5})
        for name, y_pred in {"a": SHIFTED, "b": EMPTY}.items()
    ]
    tumor_free_cases = [
        replace(score_slice(name, y_pred, EMPTY, tumor_type="glioma"), robustness={"dice_noisy": 1})
        for name, y_pred in {"c": EMPTY, "d": EMPTY, "e": EMPTY, "f": TUMOR}.items()
    ]
    metrics = summarize_scores(tumor_cases + tumor_free_cases, "")
    expected_scores = summarize_scores(tumor_cases, "")["scores"]
    assert metrics["scores"] == expected_scores
    assert metrics["by_type"]["glioma"]["scores"] == expected_scores
    assert metrics["tumor_free_cases"] == 4
    assert metrics["detection"]["sensitivity"]["mean"] == 0.5
    assert metrics["detection"]["specificity"]["mean"] == 0.75


def test_absent_region_scores_only_under_brats_convention(tmp_path):
    case_scores = [
        score_volume("missed", NON_ENHANCING_LABELS, LABELS),
        score_volume("absent", NON_ENHANCING_LABELS, NON_ENHANCING_LABELS),
    ]
    metrics = summarize_scores(case_scores, "")
    assert get_dice_means(metrics) == [1, 1, 0]
    assert metrics["brats_convention"]["dice_et"]["mean"] == 0.5
    assert metrics["detection"]["specificity_et"]["mean"] == 1
    expected_line = "Dice ET: 0.000 over the 1 case with the region; 0.500 over all cases by BraTS's convention"
    assert expected_line in format_metrics_summary(metrics)
    assert "Dice by BraTS" in write_run_report(RunDirectory(tmp_path), metrics).read_text(encoding="utf-8")


def test_region_that_no_case_has_gets_no_dice():
    metrics = summarize_scores([score_volume("a", NON_ENHANCING_LABELS, NON_ENHANCING_LABELS)], "")
    assert metrics["scores"]["dice_et"]["mean"] is None
    assert "dice_et" not in metrics["brats_convention"]


def test_type_accuracy_counts_missed_tumor_as_wrong_and_skips_unknown_types():
    case_scores = [
        replace(score_slice("correct", TUMOR, TUMOR, tumor_type="glioma"), predicted_type="glioma"),
        score_slice("missed", EMPTY, TUMOR, tumor_type="glioma"),
        replace(score_slice("unknown", TUMOR, TUMOR), predicted_type="glioma"),
        score_slice("tumor-free", EMPTY, EMPTY),
    ]
    assert summarize_scores(case_scores, "")["type_accuracy"] == 0.5


def test_type_accuracy_exists_only_with_type_head():
    missed = score_slice("missed", EMPTY, TUMOR, tumor_type="glioma")
    assert "type_accuracy" not in summarize_scores([missed], "")
    assert summarize_scores([replace(missed, has_type_head=True)], "")["type_accuracy"] == 0


def test_patient_count_merges_equivalent_ids_and_omits_cases_without_id():
    patients = {"a": "007", "b": "7", "c": "8", "d": None}
    metrics = summarize_scores([score_slice(name, TUMOR, TUMOR, patient=patients[name]) for name in patients], "")
    assert "4 cases (1 without a patient ID, the others from 2 patients)." in format_metrics_summary(metrics)


@pytest.mark.parametrize("name", ["slice-run", "volume-run"])
def test_stored_scores_round_trip_and_give_stored_summary(name):
    run_directory = STORED_RUN.with_name(name)
    rows = read_csv(run_directory / "scores.csv")
    case_scores = [CaseScore.from_row(row) for row in rows]
    assert [list(score.to_row()) for score in case_scores] == [list(row) for row in rows]
    metrics = summarize_scores(case_scores, "")
    scores = metrics.get("brats_convention", metrics["scores"])
    for column, expected in read_json(run_directory / "metrics.json")["scores"].items():
        assert {key: scores[column][key] for key in expected} == pytest.approx(expected, abs=1e-5)


def test_paper_a_scores_ignore_empty_pairs_and_count_false_positives():
    counts = np.array([(5, 5, 10), (0, 5, 0), *[(0, 0, 0)] * 16])
    assert paper_a_scores(counts) == pytest.approx({"precision": 0.5, "recall": 0.5, "iou": 0.5, "dice": 2 / 3})
    assert paper_a_scores(counts[1:]) == {}


def test_unknown_corruption_is_rejected():
    with pytest.raises(ValueError, match="expected one of dice_noisy"):
        corrupt_scan(Scan(IMAGE[None, None]), "noisy")


def test_empty_predictions_score_zero_on_mostly_empty_ground_truth(tmp_path):
    predicted = write_masks(tmp_path / "predicted", [EMPTY] * 10)
    truth = write_masks(tmp_path / "truth", [TUMOR] * 3 + [EMPTY] * 7)
    output = run_cli("evaluate", predicted, truth, "--out", tmp_path / "scores").stdout
    assert "10 cases without patient IDs: 3 with a tumour and 7 tumour-free" in output
    assert "Dice: 0.000" in output
    assert "Sensitivity: 0.000" in output
    assert "Specificity: 1.000" in output
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert metrics["patients"] == 0
    assert [metrics["scores"][name]["mean"] for name in ("dice", "iou", "precision", "recall")] == [0] * 4
    assert metrics["scores"]["hd95"]["median"] == pytest.approx(np.hypot(64, 64))
    report = btseg.report(tmp_path / "scores").read_text(encoding="utf-8")
    assert "7 tumour-free" in report
    assert "7 of 7" in report


def test_tumor_free_directory_without_masks_gives_specificity_and_no_dice(tmp_path):
    truth = tmp_path / "tumor-free"
    truth.mkdir()
    for index in range(4):
        image, _ = generate_phantom_slice(index, size=64, has_tumor=False)
        Image.fromarray(image).save(truth / f"{index}.png")
    predicted = write_masks(tmp_path / "healthy", [EMPTY, EMPTY, EMPTY, TUMOR])
    metrics = btseg.evaluate(predicted, truth, tmp_path / "scores")
    assert metrics["scores"]["dice"]["mean"] is None
    assert metrics["detection"]["specificity"]["mean"] == 0.75
    assert "Dice: undefined, since no ground truth has a tumour" in format_metrics_summary(metrics)
    assert "NaN" not in (tmp_path / "scores/metrics.json").read_text()
    assert "3 of 4" in btseg.report(tmp_path / "scores").read_text(encoding="utf-8")


def test_prediction_that_marks_most_of_a_slice_is_scored(tmp_path):
    y_pred = np.ones_like(TUMOR)
    y_pred[:, :16] = False
    write_masks(tmp_path / "predicted", [y_pred])
    write_masks(tmp_path / "truth", [TUMOR])
    assert get_dice_means(evaluate_directory(tmp_path)) == pytest.approx([compute_dice(y_pred, TUMOR)])


def test_prediction_on_another_grid_is_rejected_with_both_shapes(tmp_path):
    write_masks(tmp_path / "predicted", [TUMOR[::2, ::2]])
    write_masks(tmp_path / "truth", [TUMOR])
    with pytest.raises(btseg.BtsegError, match=r"another grid .*\(1, 32, 32\), expected \(1, 64, 64\)"):
        evaluate_directory(tmp_path)


def test_cases_that_predict_was_not_asked_for_are_counted(tmp_path):
    truth = write_phantom_slices(tmp_path / "truth", patient_count=3, size=64)
    btseg.predict(truth / "images/1.png", tmp_path / "predicted", STORED_RUN)
    metrics = evaluate_directory(tmp_path)
    assert metrics["cases"] == 1
    assert metrics["cases_without_prediction"] == 5
    expected_line = "Left out: 5 ground-truth cases with no prediction."
    assert expected_line in format_metrics_summary(metrics)
    assert expected_line in btseg.report(tmp_path / "scores").read_text(encoding="utf-8")


def test_case_that_predict_refused_is_reported(tmp_path):
    truth = write_phantom_slices(tmp_path / "truth", patient_count=2, size=64)
    (truth / "images/2.png").write_bytes(b"not an image")
    with pytest.raises(btseg.BtsegError, match=r"2\.png"):
        btseg.predict(truth / "images", tmp_path / "predicted", STORED_RUN)
    with pytest.raises(btseg.BtsegError, match=r"2\.png: has no prediction"):
        evaluate_directory(tmp_path)


@pytest.mark.parametrize(
    ("true_path", "true_release", "predicted_name", "predicted_release"),
    [
        ("labelsTr/BraTS-GLI-00001-000.nii", "decathlon", "BraTS-GLI-00001-000", "brats2023"),
        ("labelsTr/BRATS_001.nii", "decathlon", "BRATS_001", "decathlon"),
        ("labelsTr/BRATS_001.nii", "decathlon", "BRATS_001", "brats2017"),
        ("labelsTr/case01.nii", "decathlon", "case01", "brats2017"),
        ("case01_seg.nii", "brats2017", "case01", "brats2017"),
        ("BraTS-GLI-00001-000-seg.nii", "brats2023", "BraTS-GLI-00001-000", "brats2017"),
        ("BraTS-PED-00001-000-seg.nii", "brats-ped2024", "BraTS-PED-00001-000", "brats-ped2024"),
    ],
)
def test_prediction_with_identifiable_labels_is_scored_by_meaning(
    tmp_path, true_path, true_release, predicted_name, predicted_release
):
    write_labels(tmp_path / "truth" / true_path, LABELS, true_release)
    write_labels(tmp_path / f"predicted/{predicted_name}.nii", LABELS, predicted_release)
    assert get_dice_means(evaluate_directory(tmp_path)) == [1, 1, 1]


@pytest.mark.parametrize(
    ("true_path", "true_release", "predicted_name", "predicted_release"),
    [
        ("labelsTr/BRATS_001.nii", "decathlon", "BRATS_001", "brats2023"),
        ("labelsTr/case01.nii", "decathlon", "case01", "brats2023"),
        ("labelsTr/case01.nii", "decathlon", "case01", "decathlon"),
        ("case01_seg.nii", "brats2017", "case01", "brats2023"),
        ("Brats18_X_1_seg.nii", "brats2017", "Brats18_X_1", "decathlon"),
        ("BraTS-GLI-00001-000-seg.nii", "brats2023", "BraTS-GLI-00001-000", "decathlon"),
        ("BraTS-PED-00001-000-seg.nii", "brats-ped2024", "BraTS-PED-00001-000", "brats2023"),
        ("BraTS-PED-00001-000-seg.nii", "brats-ped2024", "BraTS-PED-00001-000", "brats2017"),
    ],
)
def test_prediction_with_ambiguous_labels_is_rejected_until_declared(
    tmp_path, true_path, true_release, predicted_name, predicted_release
):
    write_labels(tmp_path / "truth" / true_path, LABELS, true_release)
    write_labels(tmp_path / f"predicted/{predicted_name}.nii", LABELS, predicted_release)
    with pytest.raises(btseg.BtsegError, match=r"ambiguous labels.*dataset\.json"):
        evaluate_directory(tmp_path)
    labels = dict(zip(["background", "edema", "necrotic", "enhancing"], FILE_VALUES[predicted_release]))
    (tmp_path / "predicted/dataset.json").write_text(json.dumps({"labels": labels}))
    assert get_dice_means(evaluate_directory(tmp_path)) == [1, 1, 1]


@pytest.mark.parametrize("release", ["brats2017", "brats2023", "brats-ped2024", "decathlon"])
def test_mask_written_by_btseg_is_scored_in_its_recorded_labels(tmp_path, release):
    true_path = tmp_path / "truth/labelsTr/BRATS_001.nii"
    write_labels(true_path, LABELS, "decathlon")
    (tmp_path / "predicted").mkdir()
    lps_labels = np.flip(LABELS, axis=(0, 1)).T
    write_volume(tmp_path / "predicted/BRATS_001.nii", lps_labels, nib.load(true_path).header, release)
    assert get_dice_means(evaluate_directory(tmp_path)) == [1, 1, 1]


def test_brats_name_identifies_prediction_without_enhancing_tumor(tmp_path):
    write_labels(tmp_path / "truth/Brats18_X_1_seg.nii", LABELS, "brats2017")
    write_labels(tmp_path / "predicted/Brats18_X_1.nii", NON_ENHANCING_LABELS, "brats2017")
    assert get_dice_means(evaluate_directory(tmp_path)) == [1, 1, 0]


def test_empty_prediction_is_never_ambiguous(tmp_path):
    write_labels(tmp_path / "truth/labelsTr/case01.nii", LABELS, "decathlon")
    write_labels(tmp_path / "predicted/case01.nii", np.zeros_like(LABELS), "brats2023")
    assert get_dice_means(evaluate_directory(tmp_path)) == [0, 0, 0]


def test_pediatric_ground_truth_of_unknown_year_is_rejected(tmp_path):
    labels = np.where(LABELS == 1, 0, LABELS)  # no oedema, so no value 4
    write_labels(tmp_path / "truth/BraTS-PED-00001-000-seg.nii", labels, "brats-ped2024")
    write_labels(tmp_path / "predicted/BraTS-PED-00001-000.nii", np.minimum(labels, 2), "brats-ped2024")
    with pytest.raises(btseg.BtsegError, match="ambiguous labels"):
        evaluate_directory(tmp_path)


@pytest.mark.parametrize("true_release", ["binary", "binary-255"])
@pytest.mark.parametrize(
    ("y_pred", "predicted_release", "expected_dice"),
    [(np.zeros_like(LABELS), "binary", 0), (LABELS, "binary", 1), (LABELS, "brats2017", 1)],
    ids=["empty", "binary", "three-labels"],
)
def test_binary_volume_is_scored_as_one_region(tmp_path, true_release, y_pred, predicted_release, expected_dice):
    write_labels(tmp_path / "truth/case01_seg.nii", LABELS, true_release)
    write_labels(tmp_path / "predicted/case01.nii", y_pred, predicted_release)
    assert get_dice_means(evaluate_directory(tmp_path)) == [expected_dice]
    (row,) = read_csv(tmp_path / "scores/scores.csv")
    assert "dice_et" not in row
    assert float(row["true_size"]) == pytest.approx(np.count_nonzero(LABELS) * np.prod(SPACING) / 1000)


def test_overlays_show_false_positives_and_no_empty_pairs():
    case_scores = [
        score_slice("empty pair", EMPTY, EMPTY),
        score_slice("false positive", TUMOR, EMPTY),
        score_slice("missed", EMPTY, TUMOR),
        score_slice("shifted", SHIFTED, TUMOR),
        score_slice("far", np.roll(TUMOR, 4, axis=1), TUMOR),
    ]
    assert [name for name, _ in select_overlay_cases(case_scores)] == ["shifted", "far", "missed", "false positive"]
    _, size_axis = plot_dice_distribution(case_scores).axes
    assert len(size_axis.collections[0].get_offsets()) == 3


@pytest.mark.parametrize(("y_pred", "expected_names"), [(EMPTY, ["curves"]), (TUMOR, ["curves", "overlays"])])
def test_run_with_only_tumor_free_test_cases_has_figures_and_report(tmp_path, y_pred, expected_names):
    run_directory = RunDirectory(shutil.copytree(STORED_RUN, tmp_path / "run"))
    case_scores = [replace(score_slice("a", y_pred, EMPTY), has_type_head=True)]
    segmentation = SimpleNamespace(scan=Scan(IMAGE[None, None], EMPTY[None]), labels=y_pred[None])
    save_run_figures(run_directory, case_scores, lambda names: [segmentation] * len(names))
    assert sorted(path.stem for path in run_directory.figures_path.iterdir()) == expected_names
    metrics = read_json(run_directory.metrics_path) | summarize_scores(case_scores, "Split by patient")
    assert "undefined" in write_run_report(run_directory, metrics).read_text(encoding="utf-8")


def write_stored_study(directory, predictions_by_experiment, true_masks):
    """Write a study of two seeds whose runs have the `metrics.json` of release 0.2, and scores for the given masks."""
    run_names = []
    for experiment, predictions in predictions_by_experiment.items():
        case_scores = [
            score_slice(f"case-{index}", y_pred, y_true, patient=f"P{index}")
            for index, (y_pred, y_true) in enumerate(zip(predictions, true_masks, strict=True))
        ]
        for seed in (0, 1):
            run_name = f"{experiment}/seed-{seed}"
            shutil.copytree(STORED_RUN, directory / run_name)
            manifest = read_json(STORED_RUN / "recipe.json")
            manifest["recipe"]["seed"] = seed
            write_json(directory / run_name / "recipe.json", manifest)
            write_csv(directory / run_name / "scores.csv", [score.to_row() for score in case_scores])
            run_names.append(run_name)
    write_json(directory / ".btseg.json", {"command": "study", "name": "paper-a", "scale": "small", "runs": run_names})


def test_study_compares_only_cases_with_tumor(tmp_path):
    predictions = {"baseline": [TUMOR] * 10, "empty": [EMPTY] * 10}
    write_stored_study(tmp_path, predictions, [TUMOR] * 3 + [EMPTY] * 7)
    assert "empty is worse than the baseline" in btseg.report(tmp_path).read_text(encoding="utf-8")
    comparison = pd.read_csv(tmp_path / "comparison.csv")
    assert comparison["dice"].tolist() == [1, 0]
    assert comparison["sensitivity"].tolist() == [1, 0]
    assert comparison["specificity"].tolist() == [0, 1]
    assert comparison.loc[1, "change_mean"] == -1
    assert comparison.loc[1, "paired_cases"] == 3
    assert build_comparison_table(comparison).loc["empty", "specificity"] == "1.000 ± 0.000"


def test_study_with_only_tumor_free_test_cases_is_reported(tmp_path):
    write_stored_study(tmp_path, {"baseline": [TUMOR] * 2, "flip": [EMPTY] * 2}, [EMPTY] * 2)
    assert "share no test case with a tumour" in btseg.report(tmp_path).read_text(encoding="utf-8")
    assert pd.read_csv(tmp_path / "comparison.csv")["dice"].isna().all()


@pytest.mark.parametrize("name", ["paper-a", "paper-b", "leakage", "augmentation", "losses"])
def test_recorded_study_is_tabulated_with_dice_first(name):
    comparison = pd.read_csv(ROOT / "results" / name / "comparison.csv")
    assert build_comparison_table(comparison).columns[0] in ("dice", "dice_wt")
    assert len(format_verdicts(comparison)) == len(comparison) - 1
    metrics = read_json(ROOT / "results" / name / "baseline/metrics.json")
    assert build_score_table(metrics).loc["cases", "all cases"] == str(metrics["cases"])


def test_report_of_release_0_2_run_states_its_convention(tmp_path):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    assert "a pair of empty masks scores 1" in btseg.report(run_directory).read_text(encoding="utf-8")


@pytest.mark.parametrize("filename", ["metrics.json", "recipe.json"])
def test_report_names_damaged_file(tmp_path, filename):
    run_directory = shutil.copytree(STORED_RUN, tmp_path / "run")
    (run_directory / filename).write_text("{}")
    with pytest.raises(btseg.BtsegError, match=f"{filename}: cannot be read"):
        btseg.report(run_directory)


def test_study_report_fits_phone_and_loads_nothing_external(tmp_path, browser):
    write_stored_study(tmp_path, {"baseline": [SHIFTED] * 3, "flip": [TUMOR] * 3}, [TUMOR, TUMOR, EMPTY])
    page, blocked_urls = open_isolated_page(browser, width=390)
    page.goto(btseg.report(tmp_path).as_uri())
    assert blocked_urls == []
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
