"""Postprocessing, confidence, and the results of `predict` for unusual inputs."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import ROOT, compute_dice, run_cli
from PIL import Image

import btseg
from btseg.data.discovery import discover_cases
from btseg.data.phantoms import generate_phantom_slice, write_phantom_volumes
from btseg.inference.postprocessing import (
    MIN_COMPONENT_IMAGE_FRACTION,
    postprocess_labels,
    remove_small_components,
)
from btseg.inference.predictor import Segmentation, segment_cases, segment_or_raise
from btseg.inference.uncertainty import estimate_expected_dice
from btseg.preprocessing.pipeline import to_labels
from btseg.runs.run_directory import get_shipped_run
from btseg.utils.files import read_csv
from btseg.webapp.examples import SLICE_EXAMPLES

CONFIDENT_LOGIT = 9
MARGINAL_LOGIT = 0.05
MILLIMETER_SPACING = (1, 1, 1)
LARGE_LESION = np.s_[:40, :40, :38]  # 61 ml
SMALL_LESION = np.s_[50:58, 50:58, 50:58]  # 0.5 ml


def make_logits(shape=(60, 60, 60)):
    return np.full((1, *shape), -CONFIDENT_LOGIT, np.float32)


def filter_logits(logits, spacing):
    return remove_small_components(to_labels(logits), logits, spacing)


def read_png(path):
    return np.asarray(Image.open(path))


@pytest.fixture(scope="module")
def phantom_image():
    return generate_phantom_slice(SLICE_EXAMPLES["Phantom slice 1"].patient, size=256)[0]


def test_confident_half_ml_lesion_survives_beside_a_60_ml_lesion():
    logits = make_logits()
    logits[0][LARGE_LESION] = CONFIDENT_LOGIT
    logits[0][SMALL_LESION] = CONFIDENT_LOGIT
    assert np.array_equal(filter_logits(logits, MILLIMETER_SPACING), to_labels(logits))


@pytest.mark.parametrize("has_large_lesion", [False, True])
@pytest.mark.parametrize(("region", "logit"), [(np.s_[50, 50, 50], CONFIDENT_LOGIT), (SMALL_LESION, MARGINAL_LOGIT)])
def test_tiny_or_improbable_component_is_removed_regardless_of_others(has_large_lesion, region, logit):
    logits = make_logits()
    if has_large_lesion:
        logits[0][LARGE_LESION] = CONFIDENT_LOGIT
    expected_labels = to_labels(logits)
    logits[0][region] = logit
    assert np.array_equal(filter_logits(logits, MILLIMETER_SPACING), expected_labels)


@pytest.mark.parametrize(("side", "has_core", "is_retained"), [(12, False, False), (12, True, True), (20, False, True)])
def test_moderately_probable_component_needs_a_core_or_a_large_size(side, has_core, is_retained):
    logits = np.concatenate([make_logits()] * 3)
    logits[0, :side, :side, :side] = 3
    if has_core:
        logits[1, :3, :3, :3] = 3
    assert filter_logits(logits, MILLIMETER_SPACING).any() == is_retained


@pytest.mark.parametrize(("spacing", "expected_count"), [((1, 1, 1), 0), ((5, 5, 5), 8)])
def test_volume_size_limit_is_in_ml(spacing, expected_count):
    logits = make_logits()
    logits[0, :2, :2, :2] = CONFIDENT_LOGIT
    assert np.count_nonzero(filter_logits(logits, spacing)) == expected_count


@pytest.mark.parametrize("size", [256, 1024])
def test_slice_size_limit_is_a_fraction_of_the_image(size):
    limit_side = size * MIN_COMPONENT_IMAGE_FRACTION**0.5
    large_side = round(2 * limit_side)
    small_side = round(limit_side / 2)
    logits = make_logits((1, size, size))
    logits[0, 0, :large_side, :large_side] = CONFIDENT_LOGIT
    expected_labels = to_labels(logits)
    logits[0, 0, -small_side:, -small_side:] = CONFIDENT_LOGIT
    assert np.array_equal(filter_logits(logits, None), expected_labels)


@pytest.mark.parametrize(("shape", "spacing"), [((1, 8, 8), None), ((8, 8, 8), MILLIMETER_SPACING)])
def test_postprocessing_accepts_an_empty_mask(shape, spacing):
    logits = make_logits(shape)
    assert not postprocess_labels(to_labels(logits), logits, spacing).any()


@pytest.mark.parametrize(("side", "expected_label"), [(2, 2), (10, 3)])
def test_tiny_enhancing_region_is_relabeled_as_core(side, expected_label):
    logits = np.concatenate([make_logits()] * 3)
    logits[:2, *LARGE_LESION] = CONFIDENT_LOGIT
    logits[2, :side, :side, :side] = CONFIDENT_LOGIT
    assert postprocess_labels(to_labels(logits), logits, MILLIMETER_SPACING)[0, 0, 0] == expected_label


def test_empty_mask_confidence_falls_as_the_highest_logit_rises():
    confidences = []
    for peak_logit in (-12, -8, -5, -3.5, -1, 2):  # 2 is a component that postprocessing removed
        logits = np.full((64, 64), -12.0)
        logits[:8, :8] = peak_logit
        confidences.append(estimate_expected_dice(logits, np.zeros(logits.shape, bool)))
    assert np.all(np.diff(confidences) < 0)
    assert 0.99 < confidences[0] < 1
    assert confidences[3] < 0.9


def test_empty_mask_has_no_tumor_type(tmp_path, phantom_image):
    Image.fromarray(phantom_image).save(tmp_path / "scan.png")
    run = get_shipped_run("slice")
    insensitive_run = replace(run, recipe=run.recipe.model_copy(update={"threshold": 1 - 1e-15}))
    (row,) = btseg.predict(tmp_path / "scan.png", tmp_path / "out", insensitive_run)
    assert row["pixels"] == 0
    assert row["tumor_type"] is None
    assert row["type_probability"] is None
    assert row["confidence"] is not None
    assert row["note"] is None


@pytest.mark.parametrize("gray_value", [0, 128, 255])
@pytest.mark.parametrize("model", [None, ROOT / "tests/stored/format-1"], ids=["shipped", "custom"])
def test_blank_image_gets_an_empty_mask_and_no_confidence(tmp_path, model, gray_value):
    Image.new("L", (90, 70), gray_value).save(tmp_path / "blank.png")
    (row,) = btseg.predict(tmp_path / "blank.png", tmp_path / "out", model, uncertainty=True)
    assert row == {
        "case": "blank",
        "pixels": 0,
        "tumor_type": None,
        "confidence": None,
        "type_probability": None,
        "note": "not a head scan",
    }
    assert np.array_equal(read_png(tmp_path / "out/blank.png"), np.zeros((70, 90)))
    assert read_png(tmp_path / "out/uncertainty/blank.png").shape == (70, 90)


def test_cli_warns_of_images_without_a_head_and_segments_the_others(tmp_path, phantom_image):
    input_directory = tmp_path / "in"
    input_directory.mkdir()
    noise = np.random.default_rng(0).integers(0, 256, (256, 256), dtype=np.uint8)
    images = {"1": noise, "2": phantom_image, "3": np.zeros_like(noise), "4": phantom_image}
    for name, image in images.items():
        Image.fromarray(image).save(input_directory / f"{name}.png")
    result = run_cli("predict", input_directory, "--out", tmp_path / "out")
    assert "1.png: not a head scan (no MRI slice of a head" in result.stderr
    assert "3.png: not a head scan (the image is blank)" in result.stderr
    rows = read_csv(tmp_path / "out/predictions.csv")
    assert [row["note"] for row in rows] == ["not a head scan", "", "not a head scan", ""]
    assert [row["confidence"] == "" for row in rows] == [True, False, True, False]
    assert [row["pixels"] == "0" for row in rows] == [True, False, True, False]


@pytest.mark.parametrize("variant", ["inverted", "bordered", "screenshot"])
def test_unusual_slice_gets_the_plain_result_in_its_own_pixels(tmp_path, phantom_image, variant):
    padding = {"inverted": 0, "bordered": 20, "screenshot": ((36, 36), (96, 96))}[variant]
    if variant == "inverted":
        image = 255 - phantom_image
    elif variant == "bordered":
        image = np.pad(phantom_image, padding, constant_values=255)
    else:
        image = np.pad(phantom_image, padding)
        image[:, :45] = 60  # a side panel
        image[:12] = 220  # a title bar
    Image.fromarray(phantom_image).save(tmp_path / "a.png")
    Image.fromarray(image).save(tmp_path / "b.png")
    output_directory = tmp_path / "out"
    plain_row, row = btseg.predict([tmp_path / "a.png", tmp_path / "b.png"], output_directory, uncertainty=True)

    expected_mask = np.pad(read_png(output_directory / "a.png"), padding)
    assert compute_dice(read_png(output_directory / "b.png") > 0, expected_mask > 0) > 0.95
    assert row["tumor_type"] == plain_row["tumor_type"]
    assert row["confidence"] == pytest.approx(plain_row["confidence"], abs=0.03)
    expected_uncertainty = np.pad(read_png(output_directory / "uncertainty/a.png"), padding)
    uncertainty = read_png(output_directory / "uncertainty/b.png")
    assert np.corrcoef(uncertainty.ravel(), expected_uncertainty.ravel())[0, 1] > 0.8


def test_outcomes_are_in_input_order_across_batches(tmp_path, phantom_image):
    for index in range(12):
        Image.fromarray(np.roll(phantom_image, index, axis=1)).save(tmp_path / f"{index}.png")
    (tmp_path / "2.png").write_bytes(b"not an image")
    Image.new("L", (64, 64)).save(tmp_path / "5.png")
    cases, _ = discover_cases([tmp_path])
    run = get_shipped_run("slice")
    outcomes = list(segment_cases(run, cases))
    assert isinstance(outcomes[2], btseg.BtsegError)
    segmentations = [outcome for outcome in outcomes if isinstance(outcome, Segmentation)]
    assert [segmentation.case for segmentation in segmentations] == cases[:2] + cases[3:]
    for index in (3, 6, 11):
        (expected,) = segment_or_raise(run, [cases[index]])
        assert np.allclose(outcomes[index].logits, expected.logits, atol=1e-3)
    with pytest.raises(btseg.BtsegError, match="2.png: cannot be read"):
        list(segment_or_raise(run, cases[1:3]))


@pytest.mark.parametrize("stem", ["a" * 246, "a" * 251, "é" * 125], ids=["250 bytes", "255 bytes", "multibyte"])
def test_long_filename_is_supported(tmp_path, phantom_image, stem):
    Image.fromarray(phantom_image).save(tmp_path / f"{stem}.png")
    btseg.predict(tmp_path / f"{stem}.png", tmp_path / "out", uncertainty=True)
    assert read_png(tmp_path / f"out/{stem}.png").any()
    assert (tmp_path / f"out/uncertainty/{stem}.png").exists()


def test_case_whose_mask_filename_is_too_long_is_rejected_alone(tmp_path, phantom_image):
    source_directory = write_phantom_volumes(tmp_path / "source", patient_count=1)
    case_directory = tmp_path / ("a" * 252)
    case_directory.mkdir()
    for modality in ("t1", "t1ce", "t2", "flair"):
        next(source_directory.rglob(f"*_{modality}.nii.gz")).rename(case_directory / f"{modality}.nii.gz")
    Image.fromarray(phantom_image).save(tmp_path / "scan.png")
    with pytest.raises(btseg.BtsegError, match="259 bytes, and the limit is 255"):
        btseg.predict([case_directory, tmp_path / "scan.png"], tmp_path / "out")
    assert (tmp_path / "out/scan.png").exists()


def test_table_without_note_column_can_be_extended(tmp_path, phantom_image):
    for name in ("a", "b"):
        Image.fromarray(phantom_image).save(tmp_path / f"{name}.png")
    btseg.predict(tmp_path / "a.png", tmp_path / "out")
    table_path = tmp_path / "out/predictions.csv"
    table_path.write_text("case,pixels,tumor_type,confidence,type_probability\na,10,glioma,0.9,0.8\n")
    btseg.predict(tmp_path / "b.png", tmp_path / "out")
    assert table_path.read_text().splitlines()[:2] == [
        "case,pixels,tumor_type,confidence,type_probability,note",
        "a,10,glioma,0.9,0.8,",
    ]
