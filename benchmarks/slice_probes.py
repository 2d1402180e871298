"""Measure a slice model beyond its run's own scores. Every probe returns aggregates only."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import pandas as pd
from PIL import Image

from btseg.augmentation.copy_paste import LabeledSlice, paste_tumor
from btseg.config.presets import make_recipe
from btseg.core.case import Case, Source
from btseg.core.scan import Scan
from btseg.data.dataset import load_scan
from btseg.evaluation.robustness import compute_robustness_scores
from btseg.evaluation.scoring import score_prediction
from btseg.inference.predictor import segment_or_raise
from btseg.inference.uncertainty import compute_uncertainty_map
from btseg.io.raster import min_max_normalize
from btseg.metrics.aggregation import summarize_scores
from btseg.metrics.records import ROBUSTNESS_COLUMNS
from btseg.preprocessing.pipeline import preprocess_scan
from btseg.runs.run_directory import Run
from btseg.utils.files import JsonObject

RESAVED_SIDE_RANGE = (200, 580)  # pixels
RESAVED_STRETCH_RANGE = (1, 1.1)
RESAVED_QUALITY_RANGE = (60, 91)
FAILURE_DICE = 0.5
UNCERTAINTY_BIN_COUNT = 8
UNCERTAINTY_BIN_WIDTH = 32
CHECKED_FRACTIONS = np.arange(0, 0.51, 0.05)
PASTING_SIZE = 256  # pixels
HOSTS_PER_TUMOR = 4
PASTED_AREA_RANGE = (0.9, 1.1)  # relative to the tumor's own area
MIN_TISSUE_FRACTION = 0.9  # of the host's pixels under the tumor; the rest is air, bone or fluid
MAX_PASTING_ATTEMPTS = 500


def summarize_predictions(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return the contents of `metrics.json` for the predictions of `run` on `cases`."""
    results = segment_or_raise(run, cases)
    return summarize_scores([score_prediction(result.case, result.labels, result.scan) for result in results], "")


def probe_resaving(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return the Dice on copies of `cases` that are rescaled, stretched and saved as JPEG."""
    rng = np.random.default_rng(0)
    copies = []
    with TemporaryDirectory() as directory:
        for index, case in enumerate(cases):
            assert case.mask is not None
            sides = rng.uniform(*RESAVED_SIDE_RANGE) * rng.uniform(*RESAVED_STRETCH_RANGE, 2)
            size = np.round(sides).astype(int).tolist()
            image_path = Path(directory, f"{index}.jpg")
            mask_path = Path(directory, f"{index}.png")
            quality = int(rng.integers(*RESAVED_QUALITY_RANGE))
            Image.open(case.source.path).resize(size).save(image_path, quality=quality)
            Image.open(case.mask.path).resize(size, Image.Resampling.BILINEAR).save(mask_path)
            copies.append(replace(case, images={"image": Source(image_path)}, mask=Source(mask_path)))
        return summarize_predictions(run, copies)["scores"]["dice"]


def probe_robustness(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return the mean Dice on noisy, blurred and bias-field copies of `cases`."""
    rows = compute_robustness_scores(run, cases)
    return {column: float(np.mean([row[column] for row in rows])) for column in ROBUSTNESS_COLUMNS}


def paste_into_tissue(hosts: Sequence[LabeledSlice], donor: LabeledSlice, rng: np.random.Generator) -> LabeledSlice:
    """Paste the tumor of `donor` into one of `hosts`, at its own size and where the host has tissue.

    Pasting for training also shrinks tumors, and puts them in the sinuses or on the skull. A model that marks every
    slice misses many of those, so they would measure the pasting instead of the scanner.
    """
    for _ in range(MAX_PASTING_ATTEMPTS):
        host = hosts[int(rng.integers(len(hosts)))]
        image, labels = paste_tumor(host, donor, rng)
        area_ratio = np.count_nonzero(labels) / np.count_nonzero(donor[1])
        if not PASTED_AREA_RANGE[0] <= area_ratio <= PASTED_AREA_RANGE[1]:
            continue
        host_image = np.uint8(255 * min_max_normalize(host[0][..., 0]))
        _, tissue_mask = cv2.threshold(host_image, 0, 1, cv2.THRESH_OTSU)
        if tissue_mask[labels > 0].mean() >= MIN_TISSUE_FRACTION:
            return image, labels
    raise ValueError(f"no position in {MAX_PASTING_ATTEMPTS} attempts fits a tumor of {donor[1].sum()} pixels")


def probe_pasted_tumors(run: Run, tumor_cases: Sequence[Case], hosts: Sequence[Case]) -> JsonObject:
    """Return the fraction of tumors that are found in their own heads, and when pasted into tumor-free heads.

    A tumor is found if the mask overlaps it. Pituitary tumors are left out, since they cannot be moved.

    Args:
        run: The slice model.
        tumor_cases: The donors.
        hosts: Tumor-free slices. Those that show no head are left out.
    """
    rng = np.random.default_rng(0)
    recipe = make_recipe(size=PASTING_SIZE)
    donors = [case for case in tumor_cases if case.tumor_type != "pituitary"]
    heads = [result.case for result in segment_or_raise(run, hosts) if result.note is None]

    def read_labeled_slice(case: Case) -> LabeledSlice:
        preprocessed = preprocess_scan(load_scan(case), recipe)
        assert preprocessed.labels is not None
        return preprocessed.images[0].astype(np.float32), preprocessed.labels[0]

    host_slices = [read_labeled_slice(head) for head in heads]
    pasted_scans = {}
    pasted_cases = []
    for index, donor in enumerate(donors * HOSTS_PER_TUMOR):
        image, labels = paste_into_tissue(host_slices, read_labeled_slice(donor), rng)
        pasted_scans[str(index)] = Scan(min_max_normalize(image[None, None, ..., 0]), labels[None])
        pasted_cases.append(replace(heads[0], name=str(index)))

    results_by_head = {
        "own": segment_or_raise(run, donors),
        "pasted": segment_or_raise(run, pasted_cases, load=lambda case, _: pasted_scans[case.name]),
    }
    fractions = {
        head: float(np.mean([result.labels[np.asarray(result.scan.mask) > 0].any() for result in results]))
        for head, results in results_by_head.items()
    }
    return {"tumors": len(donors), **fractions}


def probe_uncertainty(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return how well the confidence ranks `cases`, and the pixel error count at each level of uncertainty."""
    rows = []
    pixel_counts = np.zeros(UNCERTAINTY_BIN_COUNT)
    error_counts = np.zeros(UNCERTAINTY_BIN_COUNT)
    for result in segment_or_raise(run, cases):
        dice = score_prediction(result.case, result.labels, result.scan).primary_region.dice
        rows.append({"dice": dice, "confidence": result.confidence or 0})
        bin_indices = compute_uncertainty_map(result.logits).ravel() // UNCERTAINTY_BIN_WIDTH
        is_error = (result.labels != result.scan.mask).ravel()
        pixel_counts += np.bincount(bin_indices, minlength=UNCERTAINTY_BIN_COUNT)
        error_counts += np.bincount(bin_indices, is_error, minlength=UNCERTAINTY_BIN_COUNT)

    table = pd.DataFrame(rows).sort_values("confidence")
    is_failure = table["dice"] < FAILURE_DICE
    curve = []
    for fraction in CHECKED_FRACTIONS:
        checked_count = round(len(table) * fraction)
        point = {
            "checked": checked_count / len(table),
            "failures_found": float(is_failure[:checked_count].sum() / is_failure.sum()),
            "dice_of_rest": float(table["dice"][checked_count:].mean()),
            "best_possible": float(table["dice"].sort_values()[checked_count:].mean()),
        }
        curve.append(point)
    return {
        "failures": int(is_failure.sum()),
        "spearman": table["dice"].corr(table["confidence"], "spearman"),
        "failure_confidence": float(table["confidence"][is_failure].median()),
        "success_confidence": float(table["confidence"][~is_failure].median()),
        "cases": len(table),
        "curve": curve,
        "pixels": pixel_counts.tolist(),
        "wrong": error_counts.tolist(),
    }
