"""Lesion-wise scores, against values from the BraTS organisers' code."""

import tracemalloc
from dataclasses import astuple

import numpy as np
import pytest

from btseg.core.schema import BRATS_SCHEMA
from btseg.metrics.lesionwise import LesionScore, get_lesion_rules, score_lesions, score_region_lesions
from btseg.metrics.segmentation import get_region_labels

SHAPE = (40, 48, 56)
UNIT_SPACING = (1, 1, 1)

# By seed, challenge and spacing: Dice, HD95 and the found, missed and false lesions of WT, TC and ET. Computed by
# get_LesionWiseResults of github.com/rachitsaluja/BraTS-2023-Metrics (43c9052) from generate_lesion_pair(seed).
BRATS_SCORES = {
    (0, "BraTS-GLI", (1, 1, 1)): [
        (0.3039171, 143.3235837, 5, 1, 2),
        (0.2578865, 188.4053301, 4, 2, 2),
        (0.0922979, 250.5118446, 2, 2, 2),
    ],
    (1, "BraTS-GLI", (0.5, 1, 2.5)): [
        (0.4135887, 56.8846867, 6, 0, 1),
        (0.4365739, 77.8181782, 4, 0, 1),
        (0.3668249, 97.1936185, 3, 0, 1),
    ],
    (2, "BraTS-MEN", (1, 1, 1)): [
        (0.3585333, 167.4063171, 5, 2, 2),
        (0.3622839, 141.6107937, 5, 1, 2),
        (0.2637194, 188.1666667, 3, 1, 2),
    ],
    (3, "BraTS-MET", (1, 1, 1)): [
        (0.2470588, 214.9509792, 3, 2, 2),
        (0.2583181, 188.3616153, 4, 2, 2),
        (0.2326378, 167.4364665, 5, 2, 2),
    ],
    (4, "BraTS-PED", (1.5, 1, 1)): [
        (0.2917574, 81.2266615, 4, 0, 1),
        (0.145551, 130.0099709, 4, 1, 1),
        (0.0738095, 251.0083126, 1, 0, 2),
    ],
}


def draw_lesion(labels, center, radii):
    offsets = (np.moveaxis(np.indices(SHAPE), 0, -1) - center) / radii
    distances = np.linalg.norm(offsets, axis=-1)
    np.maximum(labels, np.select([distances < 0.55, distances < 0.8, distances < 1], [3, 2, 1]), out=labels)


def generate_lesion_pair(seed):
    """Return `y_pred` and `y_true`, with lesions that are tiny, adjacent, cut by the edge, missed and false."""
    rng = np.random.default_rng(seed)
    y_pred = np.zeros(SHAPE, int)
    y_true = np.zeros(SHAPE, int)
    for index in range(10):
        center = rng.uniform(0, SHAPE)
        radii = rng.uniform(1.5, 8) * rng.uniform(0.7, 1.2, 3)
        if index > 1:
            draw_lesion(y_true, center, radii)
        if index < 8:
            draw_lesion(y_pred, center + rng.normal(0, 1.5, 3), radii * rng.uniform(0.7, 1.3, 3))
    y_pred[rng.random(SHAPE) < 0.05] = 0
    return y_pred, y_true


def make_boxes(*column_ranges):
    mask = np.zeros((5, 5, 40), bool)
    for start, stop in column_ranges:
        mask[:, :, start:stop] = True
    return mask


@pytest.mark.parametrize(("seed", "challenge", "spacing"), BRATS_SCORES)
def test_scores_equal_those_of_brats_code(seed, challenge, spacing):
    rules = get_lesion_rules(f"{challenge}-00001-000")
    scores = score_region_lesions(*generate_lesion_pair(seed), get_region_labels(BRATS_SCHEMA), spacing, rules)
    actual = [astuple(score) for score in scores.values()]
    np.testing.assert_allclose(actual, BRATS_SCORES[seed, challenge, spacing], atol=1e-6)


def test_scores_do_not_depend_on_axis_order():
    y_pred, y_true = generate_lesion_pair(0)
    expected = astuple(score_lesions(y_pred, y_true, (1, 2, 3)))
    assert astuple(score_lesions(y_pred.T, y_true.T, (3, 2, 1))) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("predicted_ranges", "true_ranges", "expected"),
    [
        ([], [], LesionScore(1, 0, found=0, missed=0, false=0)),
        ([], [(0, 3)], LesionScore(0, 374, found=0, missed=1, false=0)),
        ([(0, 1)], [], LesionScore(0, 374, found=0, missed=0, false=1)),
        ([], [(0, 2)], LesionScore(1, 0, found=0, missed=0, false=0)),
        ([(0, 5)], [(0, 2)], LesionScore(1, 0, found=0, missed=0, false=0)),
        ([(0, 3), (9, 12)], [(0, 3), (9, 12)], LesionScore(1, 0, found=1, missed=0, false=0)),
        ([(0, 3), (10, 13)], [(0, 3), (10, 13)], LesionScore(1, 0, found=2, missed=0, false=0)),
        ([(6, 9)], [(0, 3)], LesionScore(0, 374, found=0, missed=1, false=1)),
        ([(5, 8)], [(0, 3)], LesionScore(0, 5, found=1, missed=0, false=0)),
    ],
    ids=["empty", "missed", "false", "ignored", "ignored-match", "merged", "separate", "unmatched", "dilation-match"],
)
def test_matching_rules(predicted_ranges, true_ranges, expected):
    assert score_lesions(make_boxes(*predicted_ranges), make_boxes(*true_ranges), UNIT_SPACING) == expected


def test_many_false_components_need_little_memory():
    y_true = np.zeros((64, 64, 64), bool)
    y_true[:8, :8, :8] = True
    y_pred = y_true.copy()
    y_pred[16::2, ::2, ::2] = True
    score_lesions(y_true, y_true, UNIT_SPACING)  # imports SciPy outside the measurement
    tracemalloc.start()
    score = score_lesions(y_pred, y_true, UNIT_SPACING)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert score.false == 24 * 32 * 32
    assert peak_bytes < 100 * y_true.size


def test_slice_is_rejected():
    with pytest.raises(ValueError, match="expected two volumes"):
        score_lesions(np.ones((4, 4)), np.ones((4, 4)), (1, 1))
