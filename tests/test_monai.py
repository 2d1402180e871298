"""btseg's Dice and HD95 agree with MONAI's (the bench extra)."""

import numpy as np
import pytest
from scipy import ndimage

from btseg.data.dataset import find_cases, load_scan
from btseg.data.phantoms import generate_phantom_slice
from btseg.metrics.segmentation import score_case

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def compute_monai_scores(y_pred, y_true, spacing):
    """Return MONAI's Dice and HD95 for two boolean masks."""
    metrics = pytest.importorskip("monai.metrics")
    torch = pytest.importorskip("torch")
    tensors = [torch.from_numpy(mask.copy())[None, None] for mask in (y_pred, y_true)]
    dice = metrics.compute_dice(*tensors, ignore_empty=False)
    distance = metrics.compute_hausdorff_distance(*tensors, include_background=True, percentile=95, spacing=spacing)
    return dice.item(), distance.item()


@pytest.mark.parametrize("patient", range(6))
def test_slice_scores_match_monai(patient):
    y_true = generate_phantom_slice(patient, slice_index=0)[1]
    y_pred = generate_phantom_slice(patient, slice_index=1)[1]
    y_pred[:6, : 3 * patient] = True  # a component that touches the border
    scores = score_case(y_pred[None], y_true[None])
    expected_dice, expected_distance = compute_monai_scores(y_pred, y_true, None)
    assert scores["dice"] == pytest.approx(expected_dice, abs=1e-4)
    assert scores["hd95"] == pytest.approx(expected_distance, abs=1e-4)


@pytest.mark.parametrize("spacing", [(1.0, 1.0, 1.0), (5.0, 0.7, 1.3)])
def test_real_volume_scores_match_monai(real_data_directory, spacing):
    for case in find_cases(real_data_directory / "brats2018-original"):
        y_true = load_scan(case, ()).mask
        y_pred = np.roll(ndimage.grey_closing(y_true, 3), (2, -3), axis=(0, 2))
        y_pred[20:26, 100:120, 100:120] = 1
        scores = score_case(y_pred, y_true, spacing)
        for region_index, region in enumerate(("wt", "tc", "et")):
            true_region = y_true > region_index
            expected_dice, expected_distance = compute_monai_scores(y_pred > region_index, true_region, spacing)
            if not true_region.any():
                expected_distance = 0  # btseg's distance between two empty masks; MONAI's is undefined
            assert scores[f"dice_{region}"] == pytest.approx(expected_dice, abs=1e-6)
            assert scores[f"hd95_{region}"] == pytest.approx(expected_distance, abs=1e-4)
