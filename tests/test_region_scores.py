"""Scores, tables and reports for any schema, and `btseg.compute_metrics`."""

import json
import re
import shutil
from dataclasses import replace
from types import SimpleNamespace

import nibabel as nib
import numpy as np
import pytest
from helpers import ROOT, compute_dice
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

import btseg
from btseg.core.case import Case
from btseg.core.scan import Scan
from btseg.core.schema import BINARY_SLICE_SCHEMA, BRATS_SCHEMA, COLOR_CHANNELS, Label, build_schema
from btseg.evaluation.robustness import corrupt_scan
from btseg.evaluation.score_tables import read_case_scores, write_score_tables
from btseg.evaluation.scoring import score_prediction
from btseg.metrics.aggregation import format_metrics_summary, summarize_scores
from btseg.metrics.bootstrap import bootstrap_confidence_interval, bootstrap_mean_of_columns
from btseg.metrics.patients import pool_patient_scores
from btseg.reporting.figures import plot_overlays, save_run_figures, select_overlay_cases
from btseg.reporting.run_report import write_run_report
from btseg.runs.run_directory import RunDirectory
from btseg.utils.files import read_csv, read_json, write_json

STORED_RUN = ROOT / "tests/stored/release-0.2/slice-run"
ORGAN_LABELS = [Label("background", 0), Label("Left kidney", 1), Label("spleen", 2)]
CT_SCHEMA = build_schema(["ct"], ORGAN_LABELS)
COLOR_SCHEMA = build_schema(COLOR_CHANNELS, ORGAN_LABELS)
SPACING = (1.0, 1.0, 1.0)
VOLUME = np.zeros((12, 24, 24), np.uint8)
VOLUME[2:10, 4:12, 4:12] = 1
VOLUME[2:10, 14:20, 14:20] = 2
SLICE = VOLUME[5]
SHIFTED_VOLUME = np.roll(VOLUME, 2, axis=2)
SHIFTED_DICE = {"dice_left_kidney": 0.75, "dice_spleen": 2 / 3}


def make_scan(y_true, schema):
    spacing = SPACING if y_true.ndim == 3 else None
    mask = y_true if y_true.ndim == 3 else y_true[None]
    image = np.random.default_rng(0).random((len(schema.channels), *mask.shape), np.float32)
    return Scan(image, mask, spacing=spacing, schema=schema)


def score_labels(name, y_pred, y_true, schema=CT_SCHEMA, patient=None):
    scan = make_scan(y_true, schema)
    return score_prediction(Case(name, scan.kind, patient=patient), y_pred.reshape(scan.mask.shape), scan)


def write_nifti(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    nib.save(nib.Nifti1Image(values, np.eye(4)), path)


def write_png(path, values):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(values.astype(np.uint8)).save(path)


def write_organ_volumes(directory, y_pred):
    write_nifti(directory / "truth/imagesTr/case_1.nii", VOLUME.astype(np.int16) * 50)
    write_nifti(directory / "truth/labelsTr/case_1.nii", VOLUME)
    description = {"modality": {"0": "CT"}, "labels": {label.value: label.name for label in ORGAN_LABELS}}
    (directory / "truth/dataset.json").write_text(json.dumps(description))
    write_nifti(directory / "predicted/case_1.nii", y_pred)


def evaluate_directory(directory):
    return btseg.evaluate(directory / "predicted", directory / "truth", directory / "scores")


def get_dice_means(metrics):
    return {column: score["mean"] for column, score in metrics["scores"].items() if column.startswith("dice")}


@st.composite
def label_pairs(draw, dimension_count):
    shape = draw(array_shapes(min_dims=dimension_count, max_dims=dimension_count, min_side=2, max_side=5))
    return [draw(arrays(np.uint8, shape, elements=st.integers(0, 2))) for _ in range(2)]


@given(label_pairs(3))
def test_each_region_is_scored_as_binary_mask(masks):
    y_pred, y_true = masks
    schema = build_schema(["ct"], ORGAN_LABELS, {"both": [1, 2], "first": [1]})
    score = score_labels("a", y_pred, y_true, schema)
    for suffix, labels in {"_both": [1, 2], "_first": [1]}.items():
        expected = btseg.compute_metrics(np.isin(y_true, labels), np.isin(y_pred, labels), SPACING)
        assert score.regions[suffix].dice == expected["dice"]
        assert score.regions[suffix].hd95 == expected["hd95"]
        assert score.lesions[suffix].dice == expected["lesionwise_dice"]


@given(label_pairs(3))
def test_patient_score_equals_score_of_stacked_slices(masks):
    y_pred, y_true = masks
    case_scores = [score_labels(str(index), *pair, patient="P1") for index, pair in enumerate(zip(y_pred, y_true))]
    (patient_score,) = pool_patient_scores(case_scores)
    for suffix, expected in score_labels("a", y_pred, y_true).regions.items():
        for name in ("dice", "iou", "precision", "recall"):
            assert getattr(patient_score.regions[suffix], name) == getattr(expected, name)


def test_patient_mean_counts_false_positives_and_omits_healthy_and_unknown_patients():
    tumor = (SLICE == 1).astype(np.uint8)
    empty = np.zeros_like(tumor)
    slices = [("007", tumor, tumor), ("7", tumor, empty), ("8", empty, empty), (None, empty, tumor)]
    case_scores = [
        score_labels(str(index), y_pred, y_true, BINARY_SLICE_SCHEMA, patient)
        for index, (patient, y_pred, y_true) in enumerate(slices)
    ]
    metrics = summarize_scores(case_scores, "")
    assert metrics["per_patient"]["patients"] == 2
    assert "Per-patient Dice: 0.667 over the stacked slices of 1 patient" in format_metrics_summary(metrics)


def test_case_with_only_second_region_is_not_empty():
    spleen = np.where(VOLUME == 2, VOLUME, 0)
    case_scores = [score_labels("both", spleen, VOLUME), score_labels("spleen", spleen, spleen)]
    assert [score.primary_dice for score in case_scores] == [0.5, 1]
    metrics = summarize_scores(case_scores, "")
    assert metrics["tumor_free_cases"] == 0
    assert metrics["mean_over_regions"]["dice"]["mean"] == 0.5
    assert "brats_convention" not in metrics


def test_mean_of_complete_columns_equals_bootstrap_of_row_means():
    values = np.random.default_rng(0).random((12, 3))
    patients = np.arange(12) // 2
    expected = bootstrap_confidence_interval(values.mean(axis=1), patients)
    assert bootstrap_mean_of_columns(values, patients) == pytest.approx(expected)
    assert bootstrap_mean_of_columns(np.full((2, 2), np.nan), [0, 1])["mean"] is None


@pytest.mark.parametrize("y_true", [SLICE, VOLUME], ids=["slice", "volume"])
@pytest.mark.parametrize("schema", [CT_SCHEMA, BINARY_SLICE_SCHEMA], ids=["organs", "binary"])
def test_score_tables_round_trip(tmp_path, y_true, schema):
    y_true = np.minimum(y_true, len(schema.labels) - 1)
    case_scores = [score_labels(name, np.zeros_like(y_true), y_true, schema, "=P1") for name in ("=a", "b")]
    metrics = summarize_scores(case_scores, "")
    write_score_tables(tmp_path, case_scores)
    write_json(tmp_path / "metrics.json", metrics)
    stored_scores = read_case_scores(tmp_path)
    assert [replace(score, regions={}) for score in stored_scores] == [
        replace(score, regions={}) for score in case_scores
    ]
    assert format_metrics_summary(summarize_scores(stored_scores, "")) == format_metrics_summary(metrics)


def test_volumes_are_evaluated_by_declared_labels(tmp_path):
    write_organ_volumes(tmp_path, SHIFTED_VOLUME)
    metrics = evaluate_directory(tmp_path)
    assert get_dice_means(metrics) == pytest.approx(SHIFTED_DICE)
    assert "Dice left kidney: 0.750" in format_metrics_summary(metrics)
    (row,) = read_csv(tmp_path / "scores/lesion_scores.csv")
    assert row["lesionwise_dice_left_kidney"] == "0.75"


def test_prediction_with_label_outside_schema_is_rejected(tmp_path):
    write_organ_volumes(tmp_path, VOLUME * 2)
    with pytest.raises(btseg.BtsegError, match=r"case_1\.nii: has unknown labels \(4\)"):
        evaluate_directory(tmp_path)


@pytest.mark.parametrize(
    "model_schema",
    [BRATS_SCHEMA, build_schema(["ct"], [Label("background", 0), Label("spleen", 1), Label("left kidney", 2)])],
    ids=["brats", "exchanged"],
)
def test_prediction_of_model_with_other_labels_is_rejected(tmp_path, model_schema):
    write_organ_volumes(tmp_path, VOLUME)
    write_json(tmp_path / "predicted/.btseg.json", {"command": "predict", "schema": model_schema.to_json()})
    with pytest.raises(btseg.BtsegError, match="expected those of the ground truth, Left kidney = 1, spleen = 2"):
        evaluate_directory(tmp_path)


def test_dataset_json_of_predictions_must_agree_with_ground_truth(tmp_path):
    write_organ_volumes(tmp_path, VOLUME)
    write_json(tmp_path / "predicted/dataset.json", {"labels": {"background": 0, "spleen": 1, "left kidney": 2}})
    with pytest.raises(btseg.BtsegError, match="has the labels spleen = 1, left kidney = 2"):
        evaluate_directory(tmp_path)
    shutil.copy(tmp_path / "truth/dataset.json", tmp_path / "predicted")
    assert list(get_dice_means(evaluate_directory(tmp_path)).values()) == [1, 1]


@pytest.mark.parametrize(
    "values", [(0, 1, 2), (0, 85, 170), ((0, 0, 0), (255, 0, 0), (0, 255, 0))], ids=["indices", "gray", "colors"]
)
def test_plain_masks_are_evaluated_by_classes_of_whole_ground_truth(tmp_path, values):
    second_class = np.where(SLICE == 2, SLICE, 0)
    for name, y_true in {"both": SLICE, "second": second_class}.items():
        write_png(tmp_path / f"truth/{name}.png", np.array(values)[y_true])
        write_png(tmp_path / f"predicted/{name}.png", np.array(values)[second_class])
    assert sorted(get_dice_means(evaluate_directory(tmp_path)).values()) == [0, 1]


def test_second_evaluation_removes_outdated_patient_table(tmp_path):
    write_score_tables(tmp_path, [score_labels(name, SLICE, SLICE, patient="P1") for name in "ab"])
    assert [row["slices"] for row in read_csv(tmp_path / "patient_scores.csv")] == ["2"]
    write_score_tables(tmp_path, [score_labels(name, SLICE, SLICE) for name in "ab"])
    assert not (tmp_path / "patient_scores.csv").exists()


def test_corruptions_keep_negative_hounsfield_units():
    image = np.where(VOLUME > 0, -100, -1000).astype(np.float32)[None]
    noisy_scan = corrupt_scan(Scan(image, VOLUME, spacing=SPACING, schema=CT_SCHEMA), "dice_noisy")
    assert noisy_scan.image[0][VOLUME > 0].mean() == pytest.approx(-100, abs=20)


@pytest.mark.parametrize(("y_true", "schema"), [(SLICE, COLOR_SCHEMA), (VOLUME, CT_SCHEMA)], ids=["slice", "volume"])
def test_report_on_organs_mentions_no_paper_and_no_tumor(tmp_path, y_true, schema):
    run_directory = RunDirectory(shutil.copytree(STORED_RUN, tmp_path / "run"))
    masks = {"a": y_true, "b": np.zeros_like(y_true)}
    case_scores = [score_labels(name, y_true, mask, schema, "P1") for name, mask in masks.items()]
    scan = make_scan(y_true, schema)
    save_run_figures(
        run_directory, case_scores, lambda names: [SimpleNamespace(scan=scan, labels=scan.mask)] * len(names)
    )
    stored_metrics = read_json(run_directory.metrics_path)
    metrics = summarize_scores(case_scores, "") | {key: stored_metrics[key] for key in ("training", "paper")}
    html = write_run_report(run_directory, metrics).read_text(encoding="utf-8")
    text = re.sub(r"<img[^>]*>", "", html) + " ".join(format_metrics_summary(metrics))
    assert "dice_left_kidney" in text
    assert ("Per-patient scores" if scan.kind == "slice" else "Lesion-wise scores") in text
    assert re.findall("paper|tumou?r", text, re.IGNORECASE) == []
    assert not any("pass" in caption for _, caption in select_overlay_cases(case_scores))


def test_report_of_paper_recipe_has_paper_metrics(tmp_path):
    run_directory = RunDirectory(shutil.copytree(ROOT / "results/paper-a/baseline", tmp_path / "run"))
    assert "Paper A&#39;s averaging" in btseg.report(run_directory.path).read_text(encoding="utf-8")


def test_overlay_shows_color_and_outlines_each_region():
    scan = make_scan(SLICE, COLOR_SCHEMA)
    figure = plot_overlays([("a", scan, np.zeros_like(scan.mask))], column_count=1)
    (axis,) = figure.axes
    assert axis.images[0].get_array().shape == (24, 24, 3)
    assert len(axis.collections) == 2
    assert [text.get_text() for text in figure.legends[0].texts][2:] == ["Left kidney", "spleen"]


@pytest.mark.parametrize(
    "convert",
    [np.asarray, np.ndarray.tolist, np.float32, lambda mask: 255 * mask, lambda mask: mask[None], Image.fromarray],
    ids=["bool", "list", "float", "255", "one-slice", "pillow"],
)
def test_compute_metrics_accepts_any_form_of_binary_mask(convert):
    y_true = SLICE == 1
    y_pred = np.roll(y_true, 2, axis=1) | (SLICE == 2)
    scores = btseg.compute_metrics(convert(y_true), y_pred)
    assert scores == btseg.compute_metrics(y_true, y_pred)
    assert scores["dice"] == pytest.approx(compute_dice(y_pred, y_true))
    assert scores["recall"] == 0.75


def test_compute_metrics_applies_spacing_to_distances_and_sizes():
    in_voxels = btseg.compute_metrics(VOLUME == 1, SHIFTED_VOLUME == 1)
    in_mm = btseg.compute_metrics(VOLUME == 1, SHIFTED_VOLUME == 1, np.array([2, 2, 2]))
    assert (in_voxels["hd95"], in_voxels["true_size"]) == (2, 512)
    assert (in_mm["hd95"], in_mm["true_size"]) == pytest.approx((4, 4.096))
    assert json.loads(json.dumps(in_mm))["lesions_found"] == 1


def test_compute_metrics_scores_each_label_or_given_regions():
    by_label = btseg.compute_metrics(VOLUME, SHIFTED_VOLUME)
    assert [by_label["dice_1"], by_label["dice_2"]] == pytest.approx(list(SHIFTED_DICE.values()))
    by_schema = btseg.compute_metrics(VOLUME, SHIFTED_VOLUME, regions=CT_SCHEMA)
    assert {column: by_schema[column] for column in SHIFTED_DICE} == pytest.approx(SHIFTED_DICE)
    assert btseg.compute_metrics(VOLUME, SHIFTED_VOLUME, regions={"all": [1, 2]})["dice_all"] == by_label["dice"]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (("mask.png", SLICE), "y_true is a str"),
        ((SLICE, None), "y_pred is a NoneType"),
        (([[0], [0, 1]], SLICE), "y_true cannot be converted"),
        ((SLICE[0], SLICE[0]), r"has shape \(24,\)"),
        ((VOLUME[None], VOLUME[None]), "one case at a time"),
        ((SLICE, SLICE[:12]), "expected equal shapes"),
        ((SLICE, SLICE / 3), "y_pred contains 0.333333"),
        ((SLICE, SLICE - 1.0), "y_pred contains -1"),
        ((SLICE, np.full(SLICE.shape, np.nan)), "y_pred contains nan"),
        ((np.array([[0, 3, 252, 255]]), np.ones((1, 4))), "soft edges"),
        ((np.arange(900).reshape(30, 30), np.ones((30, 30))), "at most 255 labels"),
        ((np.dstack([SLICE] * 3), np.dstack([SLICE] * 3)), "may be a colour image"),
        ((SLICE, SLICE, (1, 1, 1)), "spacing is"),
        ((SLICE, SLICE, (1, 0)), "spacing is"),
        ((SLICE, SLICE, "fine"), "spacing is"),
        ((SLICE, SLICE, None, {"a": 1}), "regions is"),
        ((SLICE, SLICE, None, ["a"]), "regions is"),
        ((SLICE * 2, SLICE, None, CT_SCHEMA), "contains 4; expected the label indices"),
    ],
)
def test_compute_metrics_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(btseg.BtsegError, match=expected_message):
        btseg.compute_metrics(*arguments)
