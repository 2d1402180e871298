"""Seeded property-based tests of splits, geometry, metrics, losses, augmentation and CSV files."""

from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from sklearn import metrics as sklearn_metrics

from btseg.augmentation.transforms import TRANSFORMS, build_augmentation_pipeline
from btseg.backend import import_keras
from btseg.config.presets import make_recipe
from btseg.core.case import Case, Source
from btseg.core.scan import Scan
from btseg.data.dataset import find_cases
from btseg.data.splits import normalize_patient_id, split_by_patient, split_cases
from btseg.errors import BtsegError
from btseg.losses import cross_entropy, dice, focal
from btseg.metrics.segmentation import count_overlap, hd95, overlap_scores
from btseg.preprocessing.pipeline import preprocess_scan, restore_logits, to_labels
from btseg.preprocessing.planes import merge_views, preprocess_views
from btseg.utils.files import read_csv, write_csv

SEEDS = st.integers(0, 2**31 - 1)
MASKS = arrays(bool, (9, 11))
# Each visit is a patient number, a suffix that marks a repeat visit, and the fold that the data set assigns.
VISITS = st.lists(st.tuples(st.integers(0, 30), st.sampled_from(["", "B"]), st.integers(1, 3)), min_size=15)


@given(VISITS, st.sampled_from([None, 1, 2]), SEEDS)
def test_no_patient_is_in_two_splits(visits, test_fold, seed):
    images = {"image": Source(Path("x"))}
    cases = [
        Case(str(index), "slice", images, patient=f"MR{patient_number:06}{suffix}", fold=fold)
        for index, (patient_number, suffix, fold) in enumerate(visits)
    ]
    try:
        split_names = split_by_patient(cases, seed, test_fold)
    except BtsegError:
        assume(False)
    patient_splits = {(visits[int(name)][0], split_name) for name, split_name in split_names.items()}
    assert len(patient_splits) == len({patient_number for patient_number, _ in patient_splits})
    assert set(split_names.values()) == {"train", "val", "test"}
    assert split_names == split_by_patient(cases[::-1], seed, test_fold)
    if test_fold:
        test_names = {name for name, split_name in split_names.items() if split_name == "test"}
        assert test_names == {case.name for case in cases if case.fold == test_fold}


def test_figshare_splits(real_data_directory):
    cases = find_cases(real_data_directory / "figshare")
    assert Counter(split_cases(cases, make_recipe("paper-a")).values()) == {"train": 1838, "val": 613, "test": 613}
    assert len({normalize_patient_id(case.patient) for case in cases}) == 209
    split_names = split_cases(cases, make_recipe(fold=1))
    test_patients = {normalize_patient_id(case.patient) for case in cases if case.fold == 1}
    expected_omitted = {
        case.name for case in cases if case.fold != 1 and normalize_patient_id(case.patient) in test_patients
    }
    assert {case.name for case in cases} - set(split_names) == expected_omitted


@given(st.integers(60, 400), st.integers(60, 400), st.sampled_from(["fast", "paper-a"]), st.floats(0.3, 0.7))
def test_mask_round_trip_for_any_image_shape(row_count, column_count, recipe_name, center_row):
    rows, columns = np.ogrid[:row_count, :column_count]
    tumor = np.hypot(rows / row_count - center_row, columns / column_count - 0.4) < 0.2
    head = np.hypot(rows / row_count - center_row, columns / column_count - 0.5) < 0.45
    scan = Scan(head[None, None].astype(np.float32), tumor[None].astype(np.uint8), tumor[None].astype(np.float32))
    preprocessed = preprocess_scan(scan, make_recipe(recipe_name, mask_rule="half"))
    logits = preprocessed.labels[..., None] - np.float32(0.5)
    restored_labels = to_labels(restore_logits(logits, preprocessed, scan))
    assert overlap_scores(*count_overlap(restored_labels[0] > 0, tumor))["dice"] > 0.96


@pytest.mark.parametrize(("recipe_name", "view_count"), [("fast", 1), ("fast", 3), ("paper-b", 1)])
def test_prediction_covers_the_whole_volume(recipe_name, view_count):
    scan = Scan(np.random.default_rng(0).uniform(1, 2, (4, 31, 48, 60)).astype(np.float32), spacing=(5, 5, 4))
    views = preprocess_views(scan, make_recipe(recipe_name, "volume", size=32, views=view_count), for_inference=True)
    logits = np.concatenate([np.ones((*view.images.shape[:3], 3), np.float32) for view in views])
    assert np.array_equal(to_labels(merge_views(logits, views, scan)), 3 * scan.foreground_mask)


@given(MASKS, MASKS)
def test_overlap_scores_match_sklearn(y_pred, y_true):
    scorers = {
        "dice": sklearn_metrics.f1_score,
        "iou": sklearn_metrics.jaccard_score,
        "precision": sklearn_metrics.precision_score,
        "recall": sklearn_metrics.recall_score,
    }
    undefined_score = 0 if y_pred.any() or y_true.any() else 1
    expected = {
        name: scorer(y_true.ravel(), y_pred.ravel(), zero_division=undefined_score) for name, scorer in scorers.items()
    }
    assert overlap_scores(*count_overlap(y_pred, y_true)) == pytest.approx(expected)


@given(MASKS, MASKS, st.floats(0.2, 5))
def test_hd95_is_symmetric_and_scales_with_spacing(first_mask, second_mask, spacing):
    assert hd95(first_mask, first_mask) == 0
    assert hd95(first_mask, second_mask, (spacing, spacing)) == pytest.approx(spacing * hd95(second_mask, first_mask))


@given(SEEDS, st.floats(0.05, 0.95), st.floats(0, 4))
def test_focal_loss_matches_keras(seed, alpha, gamma):
    rng = np.random.default_rng(seed)
    y_true = (rng.random((2, 8, 8, 1)) < rng.choice([0, 0.2])).astype(np.float32)
    logits = rng.normal(0, 3, y_true.shape).astype(np.float32)
    pixel_losses = import_keras().losses.binary_focal_crossentropy(y_true, logits, True, alpha, gamma, from_logits=True)
    assert np.allclose(focal(y_true, logits, alpha, gamma), np.mean(pixel_losses, axis=(1, 2)), rtol=1e-4, atol=1e-7)


@pytest.mark.parametrize(("label", "expected_weight"), [(1, 2), (0, 1)])
def test_alpha_above_one_weights_only_tumor_pixels(label, expected_weight):
    logits = np.full((1, 2, 2, 1), 0.3, np.float32)
    y_true = np.full_like(logits, label)
    assert np.allclose(focal(y_true, logits, alpha=2, gamma=0), expected_weight * cross_entropy(y_true, logits))


def test_squared_dice_matches_equation_3():
    y_true = np.array([1, 1, 0, 0], np.float32).reshape(1, 2, 2, 1)
    probabilities = np.array([0.9, 0.5, 0.5, 0.1], np.float32).reshape(1, 2, 2, 1)
    logits = np.log(probabilities / (1 - probabilities))
    intersection = 0.9 + 0.5
    sum_of_squares = 2 + 1.32
    assert np.allclose(dice(y_true, logits, squared=True), 1 - (2 * intersection + 1) / (sum_of_squares + 1))


@pytest.mark.parametrize("loss", [partial(focal, alpha=2, gamma=0.75), cross_entropy, dice])
def test_gradients_are_finite_at_extreme_logits(loss):
    import tensorflow as tf

    logits = tf.Variable(np.tile(np.float32([-1e4, -100, -20, 0, 20, 100, 1e4]), 2).reshape(2, 7, 1, 1))
    y_true = np.repeat(np.float32([0, 1]), 7).reshape(2, 7, 1, 1)
    with tf.GradientTape() as tape:
        value = loss(y_true, logits)
    gradient = tape.gradient(value, logits)
    assert np.isfinite(value).all()
    assert np.isfinite(gradient).all()
    assert np.any(gradient)


@given(st.lists(st.sampled_from(list(TRANSFORMS)), unique=True), st.sampled_from([1, 2, 3, 4, 5]), SEEDS)
def test_augmentation_preserves_shapes_and_label_values(names, channel_count, seed):
    if "color" in names:  # a recipe allows it only for RGB images
        channel_count = 3
    rng = np.random.default_rng(seed)
    image = rng.normal(size=(32, 32, channel_count)).astype(np.float32)
    labels = rng.choice(np.uint8([0, 3]), (32, 32))
    augmented_image, augmented_labels = build_augmentation_pipeline(names, seed)(image, labels)
    assert augmented_image.shape == image.shape
    assert augmented_image.dtype == np.float32
    assert np.isfinite(augmented_image).all()
    assert augmented_labels.shape == labels.shape
    assert set(np.unique(augmented_labels)) <= {0, 3}


def test_transforms_are_sampled_independently():
    labels = np.zeros((64, 64), np.uint8)
    labels[30:34, 4:8] = 1
    center_row = 31.5
    row_shift_per_rotation = 6.7  # pixels, for 15°
    augment = build_augmentation_pipeline(["flip", "rotate"], seed=0)
    outcome_counts = Counter()
    for _ in range(800):
        _, augmented_labels = augment(labels[..., None].astype(np.float32), labels)
        row, column = np.argwhere(augmented_labels).mean(axis=0)
        is_flipped = column > 32
        rotation_sign = round((row - center_row) / row_shift_per_rotation)
        outcome_counts[is_flipped, rotation_sign] += 1
    assert len(outcome_counts) == 6  # flipped or not, and rotated by -15°, 0 or 15°
    for (_, rotation_sign), count in outcome_counts.items():
        expected_count = 100 if rotation_sign else 200
        assert abs(count - expected_count) < 45


@given(st.text("=+-@'\t a,;\"é1\n", min_size=1))
def test_csv_text_round_trips_and_is_never_a_formula(tmp_path_factory, text):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_csv(path, [{"case": text, "dice": -1}])
    assert read_csv(path) == [{"case": text, "dice": "-1"}]
    first_cell = path.read_text(encoding="utf-8").removeprefix("case,dice\n").removeprefix('"')
    assert first_cell[0] not in "=+-@\t"
