"""Measure the effect of paper B's slice window and crop on one run's scores: python benchmarks/window.py RUN DATA

Writes results/window.json, which nbs/topics/paper_b_dice.ipynb reads.
"""

import sys
from typing import Any

import numpy as np
import pandas as pd
from records import RESULTS

from btseg.data.dataset import find_cases
from btseg.inference.predictor import Segmentation, segment_or_raise
from btseg.metrics.segmentation import count_overlap, overlap_scores
from btseg.preprocessing.paper_b import get_center_crop, get_slice_range
from btseg.runs.run_directory import open_run
from btseg.utils.files import JsonObject, read_csv, write_json

BRATS_SPACING_MM = 1
LOST_FRACTION_THRESHOLD = 0.01


def score_views(segmentation: Segmentation) -> list[JsonObject]:
    """Return one case's scores on its whole volume, inside the slice window, and inside both window and crop."""
    true_labels = segmentation.scan.mask
    assert true_labels is not None
    slice_count, row_count, column_count = true_labels.shape
    slice_range = get_slice_range(slice_count)
    row_range = get_center_crop(row_count, BRATS_SPACING_MM)
    column_range = get_center_crop(column_count, BRATS_SPACING_MM)
    indexers: dict[str, Any] = {
        "whole volume": np.s_[:],
        "window": slice_range,
        "window and crop": np.ix_(slice_range, row_range, column_range),
    }
    rows = []
    for view_name, indexer in indexers.items():
        y_true = true_labels[indexer]
        y_pred = segmentation.labels[indexer]
        rows.append(
            {
                "view": view_name,
                "accuracy": np.mean(y_pred == y_true),
                "no_tumour": np.mean(y_true == 0),
                "dice_wt": overlap_scores(*count_overlap(y_pred > 0, y_true > 0))["dice"],
                "tumour_cut_off": 1 - np.count_nonzero(y_true) / np.count_nonzero(true_labels),
            }
        )
    return rows


def main(run_directory: str, data_directory: str) -> None:
    run = open_run(run_directory)
    test_names = {row["case"] for row in read_csv(run.directory.scores_path)}
    cases = [case for case in find_cases(data_directory) if case.name in test_names]
    rows = []
    for segmentation in segment_or_raise(run, cases):
        rows += score_views(segmentation)
    table = pd.DataFrame(rows)
    lost_fractions = table[table["view"] == "window"]["tumour_cut_off"]
    summary = {
        "cases": len(lost_fractions),
        "lose_over_1_percent": int((lost_fractions > LOST_FRACTION_THRESHOLD).sum()),
        "largest_loss": lost_fractions.max(),
        "means": table.groupby("view", sort=False).mean().T.to_dict(),
    }
    write_json(RESULTS / "window.json", summary)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
