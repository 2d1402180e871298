"""Measure a volume model on tumor-free brains and on small second lesions, both made from BraTS cases.

Every probe returns aggregates only.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy import ndimage

from btseg.core.case import Case
from btseg.core.scan import Scan
from btseg.data.dataset import load_scan
from btseg.inference.postprocessing import compute_voxel_ml
from btseg.inference.predictor import Segmentation, segment_or_raise
from btseg.runs.run_directory import Run
from btseg.utils.files import JsonObject

SECOND_LESION_SIZES_ML = (3.0, 0.5)
LESION_MARGIN = 24  # voxels of the donor around its tumor
LESION_BLEND_SIGMA = 1.0  # voxels


def find_midline(scan: Scan) -> int:
    """Return the column index of the brain's center of mass."""
    voxel_counts = scan.foreground_mask.sum(axis=(0, 1))
    return round(np.average(np.arange(len(voxel_counts)), weights=voxel_counts))


def find_healthy_columns(scan: Scan) -> slice | None:
    """Return the columns of the hemisphere without any labeled voxel, or `None` if there is none."""
    assert scan.mask is not None
    midline = find_midline(scan)
    hemispheres = (slice(0, midline), slice(midline, scan.mask.shape[-1]))
    return next((columns for columns in hemispheres if not scan.mask[..., columns].any()), None)


def mirror_hemisphere(scan: Scan, columns: slice) -> Scan:
    """Return the brain that consists of the hemisphere at `columns` and its mirror image."""
    hemisphere = scan.image[..., columns]
    left_half = hemisphere if columns.start == 0 else np.flip(hemisphere, axis=-1)
    image = np.concatenate([left_half, np.flip(left_half, axis=-1)], axis=-1)
    return replace(scan, image=image, mask=np.zeros(image.shape[1:], np.uint8))


def add_second_lesion(scan: Scan, columns: slice, size_ml: float) -> tuple[Scan, np.ndarray]:
    """Blend a reduced copy of the tumor into the healthy hemisphere, at the tumor's mirrored position.

    Args:
        scan: A volume with its mask.
        columns: The healthy hemisphere.
        size_ml: The volume of the copy, in ml.

    Returns:
        The new volume, and the boolean mask of the copy.
    """
    assert scan.mask is not None
    assert scan.spacing is not None
    tumor_mask = scan.mask > 0
    zoom = (size_ml / (tumor_mask.sum() * compute_voxel_ml(scan.spacing))) ** (1 / 3)
    (tumor_box,) = ndimage.find_objects(tumor_mask.view(np.uint8))
    donor_box = tuple(slice(max(axis.start - LESION_MARGIN, 0), axis.stop + LESION_MARGIN) for axis in tumor_box)
    patch_mask = ndimage.zoom(tumor_mask[donor_box].astype(np.float32), zoom, order=1) > 0.5
    weight = np.maximum(ndimage.gaussian_filter(patch_mask.astype(np.float32), LESION_BLEND_SIGMA), patch_mask)

    center = np.array(ndimage.center_of_mass(tumor_mask))
    hemisphere_center = np.array(ndimage.center_of_mass(scan.foreground_mask[..., columns])) + (0, 0, columns.start)
    center[-1] = hemisphere_center[-1]
    center = (center + hemisphere_center) / 2
    corner = np.round(center - np.divide(patch_mask.shape, 2)).astype(int)
    host_box = tuple(slice(start, start + length) for start, length in zip(corner, patch_mask.shape))

    image = scan.image.copy()
    for volume, original in zip(image, scan.image):
        patch = ndimage.zoom(original[donor_box], zoom, order=1)
        volume[host_box] += weight * (patch - volume[host_box])
    lesion_mask = np.zeros_like(tumor_mask)
    lesion_mask[host_box] = patch_mask
    return replace(scan, image=image), lesion_mask


def segment_scan(run: Run, case: Case, scan: Scan) -> Segmentation:
    """Segment `scan` in place of the files of `case`."""
    (segmentation,) = segment_or_raise(run, [case], load=lambda *_: scan)
    return segmentation


def probe_healthy_hemispheres(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return the ml marked in mirrored healthy hemispheres, and how many added second lesions are kept.

    Only the cases with a hemisphere free of labels are used. A lesion is kept if the mask overlaps it.
    """
    marked_ml = []
    detected_counts = dict.fromkeys(SECOND_LESION_SIZES_ML, 0)
    for case in cases:
        scan = load_scan(case)
        columns = find_healthy_columns(scan)
        if columns is None:
            continue
        assert scan.spacing is not None
        labels = segment_scan(run, case, mirror_hemisphere(scan, columns)).labels
        marked_ml.append(np.count_nonzero(labels) * compute_voxel_ml(scan.spacing))
        for size_ml in SECOND_LESION_SIZES_ML:
            two_lesion_scan, lesion_mask = add_second_lesion(scan, columns, size_ml)
            detected_counts[size_ml] += bool(segment_scan(run, case, two_lesion_scan).labels[lesion_mask].any())
    return {
        "cases": len(marked_ml),
        "marked_ml": sorted(float(ml) for ml in marked_ml),
        "second_lesions": [{"ml": size_ml, "kept": count} for size_ml, count in detected_counts.items()],
    }
