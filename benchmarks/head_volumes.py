"""Whole heads for training and testing the brain extractor: real skulls, with any sequence's contrast.

SOURCES holds ixi/ (T1 heads of the IXI project) and deepbet/bbox_model.pt, from the wheel of deepbet 1.0.2. That model
labels the brain in each IXI head. A BraTS brain, with its tumour, can then take that brain's place.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import SimpleITK as sitk
from numpy.random import Generator
from scipy import ndimage

from btseg.core.case import Case, Source
from btseg.data.dataset import find_cases
from btseg.io.nifti import load_nifti_as_lps
from btseg.preprocessing.resampling import Grid, Volume, convert_to_itk, resample_volume, shrink_volume

TEST_HEAD_COUNT = 6
TEACHER_SHAPE = (128, 128, 128)
WHITE_MATTER_PERCENTILE = 80
WARP_VOXEL_MM = 5
WARP_MARGIN_VOXELS = 6
WARP_ITERATION_COUNT = 30
QUANTIZATION_SCALE = 80  # T1 intensities are stored as bytes, with white matter at this value


@dataclass(frozen=True)
class Head:
    """A T1 head in which white matter has the intensity 1, and the probability that each voxel is brain."""

    t1: Volume
    brain: Volume


def read_volume(path: Path) -> Volume:
    voxels, affine, _ = load_nifti_as_lps(Source(path))
    return Volume(np.ascontiguousarray(voxels, np.float32), affine)


def split_items[Item](items: Sequence[Item]) -> tuple[list[Item], list[Item]]:
    """Return the training items and the test items, which are evenly spaced among them."""
    test_indices = set(np.linspace(0, len(items) - 1, TEST_HEAD_COUNT).round().astype(int))
    training_items = [item for index, item in enumerate(items) if index not in test_indices]
    return training_items, [items[index] for index in sorted(test_indices)]


def split_sources(brats: Path, sources: Path) -> tuple[tuple[list[Case], list[Case]], tuple[list[Path], list[Path]]]:
    """Return the (training, test) BraTS cases and the (training, test) IXI files."""
    return split_items(find_cases(brats)), split_items(sorted(sources.glob("ixi/*.nii.gz")))


@functools.cache
def load_teacher(path: Path) -> Any:
    import torch

    return torch.jit.load(path).eval()


def label_brain(t1: np.ndarray, teacher_path: Path) -> np.ndarray:
    """Return deepbet's brain probabilities for an LPS array, with the input format that its authors use."""
    import torch
    from torch.nn.functional import interpolate

    ras_voxels = torch.from_numpy(t1.T[::-1, ::-1].copy())
    image = interpolate(ras_voxels[None, None], TEACHER_SHAPE, mode="trilinear")
    image = image.clamp(image.quantile(0.005), image.quantile(0.995))
    with torch.no_grad():
        output = load_teacher(teacher_path)(0.449 + 0.226 * (image - image.mean()) / image.std())
    probabilities = interpolate(output[:, 1:], ras_voxels.shape, mode="trilinear")[0, 0].numpy()[::-1, ::-1].T
    components, _ = ndimage.label(probabilities > 0.5)
    largest_component = components == np.bincount(components.ravel())[1:].argmax() + 1
    return np.clip(probabilities, 0, 1) * ndimage.binary_dilation(largest_component)


def load_head(path: Path) -> Head:
    """Read an IXI head. Its brain label is computed once, and kept in SOURCES/ixi-brains."""
    t1 = read_volume(path)
    sources = path.parent.parent
    label_path = sources / "ixi-brains" / f"{path.name}.npy"
    if not label_path.exists():
        label_path.parent.mkdir(exist_ok=True)
        np.save(label_path, label_brain(t1.voxels, sources / "deepbet" / "bbox_model.pt").astype(np.float16))
    brain = np.load(label_path).astype(np.float32)
    white_matter = np.percentile(t1.voxels[brain > 0.5], WHITE_MATTER_PERCENTILE)
    return Head(Volume(t1.voxels / white_matter, t1.affine), Volume(brain, t1.affine))


def compute_signed_distance(mask: np.ndarray, voxel_mm: float) -> np.ndarray:
    """Return the distance in mm to the boundary of `mask`, negative inside it."""
    return (ndimage.distance_transform_edt(~mask) - ndimage.distance_transform_edt(mask)) * voxel_mm


def fit_skull(head: Head, brain: Volume, grid: Grid) -> np.ndarray:
    """Return the T1 of `head` on `grid`, scaled and then warped so that its brain has the outline of `brain`."""
    target_points = brain.grid.get_points(np.argwhere(brain.voxels > 0.5))
    head_points = head.brain.grid.get_points(np.argwhere(head.brain.voxels > 0.5))
    scales = target_points.std(axis=0) / head_points.std(axis=0)
    placement = np.diag([*scales, 1])
    placement[:3, 3] = target_points.mean(axis=0) - scales * head_points.mean(axis=0)

    coarse_brain = shrink_volume(brain, WARP_VOXEL_MM)
    padded_affine = coarse_brain.affine.copy()
    padded_affine[:3, 3] = coarse_brain.grid.get_points(np.full(3, -WARP_MARGIN_VOXELS))
    target = Volume(np.pad(coarse_brain.voxels, WARP_MARGIN_VOXELS), padded_affine)
    placed_brain = resample_volume(Volume(head.brain.voxels, placement @ head.brain.affine), target.grid)
    demons = sitk.FastSymmetricForcesDemonsRegistrationFilter()
    demons.SetNumberOfIterations(WARP_ITERATION_COUNT)
    demons.SetStandardDeviations(1.2)
    outlines = [Volume(ndimage.gaussian_filter(mask, 1), target.affine) for mask in (target.voxels, placed_brain)]
    warp = sitk.DisplacementFieldTransform(demons.Execute(*map(convert_to_itk, outlines)))
    placed_t1 = convert_to_itk(Volume(head.t1.voxels, placement @ head.t1.affine))
    reference = convert_to_itk(Volume(np.zeros(grid.shape), grid.affine))
    return sitk.GetArrayFromImage(sitk.Resample(placed_t1, reference, warp))


# Each sequence's intensity, relative to the brain's median, as a function of the T1 intensity at these knots.
OUTSIDE_KNOTS = (0, 0.1, 0.3, 0.6, 1.0, 1.8, 3.2)  # air, bone, fluid or bone, muscle, marrow, fat, bright fat
OUTSIDE_INTENSITIES = {
    "t1": (0, 0.12, 0.36, 0.72, 1.2, 2.1, 3.5),
    "t1ce": (0, 0.12, 0.4, 0.9, 1.4, 2.1, 3.2),
    "t2": (0, 0.08, 0.25, 0.45, 1.0, 1.7, 2.2),
    "flair": (0, 0.08, 0.25, 0.6, 1.0, 1.5, 2.0),
}
BRAIN_KNOTS = (0, 0.3, 0.65, 1.0, 1.3, 3.2)  # fluid, fluid, grey matter, white matter, vessels, fat
BRAIN_INTENSITIES = {
    "t1": (0, 0.36, 0.8, 1.2, 1.55, 3.5),
    "t1ce": (0.1, 0.4, 0.85, 1.15, 1.5, 3.5),
    "t2": (2.2, 2.3, 1.2, 0.75, 0.7, 1.5),
    "flair": (0.1, 0.3, 1.15, 0.9, 0.85, 1.5),
}
FAT_SUPPRESSION_PROBABILITY = 0.25


def quantize_t1(t1: np.ndarray) -> np.ndarray:
    return np.clip(np.round(t1 * QUANTIZATION_SCALE), 0, 255).astype(np.uint8)


def map_intensities(quantized_t1: np.ndarray, knots: Sequence[float], intensities: np.ndarray) -> np.ndarray:
    table = np.interp(np.arange(256) / QUANTIZATION_SCALE, knots, intensities)
    return table.astype(np.float32).take(quantized_t1)


def render_brain(quantized_t1: np.ndarray, sequence: str, rng: Generator) -> np.ndarray:
    """Return a healthy brain with roughly the contrast of `sequence`, from its quantised T1."""
    intensities = BRAIN_INTENSITIES[sequence] * rng.lognormal(0, 0.12, len(BRAIN_KNOTS))
    return map_intensities(quantized_t1, BRAIN_KNOTS, intensities)


def render_surroundings(
    quantized_t1: np.ndarray, distance_mm: np.ndarray, field: np.ndarray, sequence: str, rng: Generator
) -> np.ndarray:
    """Return the skull, scalp and face with roughly the contrast of `sequence`.

    `distance_mm` is the distance from the brain. `field` is smooth noise of unit variance, which decides where fluid is
    bright in T2, and where the dura and the vessels enhance in contrast T1.
    """
    intensities = OUTSIDE_INTENSITIES[sequence] * rng.lognormal(0, 0.25, len(OUTSIDE_KNOTS))
    if rng.random() < FAT_SUPPRESSION_PROBABILITY:
        intensities[4:] = intensities[3] * rng.uniform(0.5, 1.3, 3)
    image = map_intensities(quantized_t1, OUTSIDE_KNOTS, intensities)
    is_near_brain = distance_mm < rng.uniform(0, 4) + field
    if sequence == "t2":
        fluid = map_intensities(quantized_t1, (0.1, 0.2, 0.35, 0.5), np.array([0, 1, 1, 0]))
        image += rng.uniform(1, 2.2) * fluid * (is_near_brain | ((distance_mm > 10) & (field > 0.6)))
    elif sequence == "t1ce":
        image += rng.uniform(0.3, 1.5) * is_near_brain * np.clip(field, 0, 1)
    return image
