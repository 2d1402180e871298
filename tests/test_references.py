"""Splits and scores agree with scikit-learn, which the chapters cannot assume is installed."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.model_selection import train_test_split

from btseg.data.splits import split_by_slice
from btseg.metrics.segmentation import count_overlap, overlap_scores

FIGSHARE_SLICE_COUNT = 3064


def test_split_by_slice_matches_paper_a_split():
    filenames = sorted(f"{number}.png" for number in range(1, FIGSHARE_SLICE_COUNT + 1))
    remainder, test = train_test_split(filenames, test_size=0.2, random_state=42)
    train, val = train_test_split(remainder, test_size=0.25, random_state=42)
    split_names = split_by_slice([filename.removesuffix(".png") for filename in filenames])
    for split_name, expected in {"train": train, "val": val, "test": test}.items():
        assert {f"{name}.png" for name in split_names if split_names[name] == split_name} == set(expected)


def test_overlap_scores_match_sklearn():
    rng = np.random.default_rng(0)
    y_true = rng.random(5000) < 0.3
    y_pred = rng.random(5000) < 0.5
    expected = {
        "dice": metrics.f1_score(y_true, y_pred),
        "iou": metrics.jaccard_score(y_true, y_pred),
        "precision": metrics.precision_score(y_true, y_pred),
        "recall": metrics.recall_score(y_true, y_pred),
    }
    assert overlap_scores(*count_overlap(y_pred=y_pred, y_true=y_true)) == pytest.approx(expected)
