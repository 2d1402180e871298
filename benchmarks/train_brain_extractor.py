"""Build btseg/weights/brain_extractor/model.onnx: python benchmarks/train_brain_extractor.py BRATS SOURCES

head_volumes.py says what SOURCES must contain. raw_heads.py measures the result.
"""

import argparse
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from head_volumes import (
    compute_signed_distance,
    fit_skull,
    load_head,
    quantize_t1,
    render_brain,
    render_surroundings,
    split_sources,
)
from numpy.random import Generator
from raw_heads import write_record

from btseg.core.case import MODALITIES, Case
from btseg.data.dataset import load_scan
from btseg.preprocessing.brain_extraction import (
    CUBE_SIZE,
    CUBE_VOXEL_MM,
    EXTRACTOR_PATH,
    NEIGHBOR_OFFSETS,
    build_cube_grid,
    stack_neighbors,
)
from btseg.preprocessing.resampling import (
    Volume,
    build_centered_grid,
    resample_volume,
    scale_intensities,
    shrink_volume,
)
from btseg.utils.concurrency import prefetch_map

IXI_HEAD_COUNT = 48
TUMOR_HEAD_PROBABILITY = 0.45
SEQUENCE_PROBABILITIES = (0.25, 0.27, 0.24, 0.24)
BATCH_SIZE = 16
PEAK_LEARNING_RATE = 4e-3
WARMUP_FRACTION = 0.03
NETWORK_WIDTH = 16
STAGE_COUNT = 4
SLICE_SHAPE = (CUBE_SIZE, CUBE_SIZE)
INPUT_SHAPE = (*SLICE_SHAPE, len(NEIGHBOR_OFFSETS))


@dataclass(frozen=True)
class TrainingHead:
    """Cubes of one head: its quantised T1, its brain, the distance from that, and any real sequences of the brain."""

    quantized_t1: np.ndarray
    brain: np.ndarray
    distance_mm: np.ndarray
    sequences: dict[str, np.ndarray]


def build_training_head(t1: np.ndarray, brain: np.ndarray, sequences: dict[str, np.ndarray]) -> TrainingHead:
    distance_mm = compute_signed_distance(brain > 0.5, CUBE_VOXEL_MM).astype(np.float32)
    return TrainingHead(quantize_t1(t1), brain, distance_mm, sequences)


def build_healthy_head(path: Path) -> TrainingHead:
    head = load_head(path)
    grid = build_cube_grid(scale_intensities(head.t1))
    return build_training_head(resample_volume(head.t1, grid), resample_volume(head.brain, grid), {})


def build_tumor_head(case: Case, skull_path: Path) -> TrainingHead:
    scan = load_scan(case, MODALITIES)
    brain = shrink_volume(Volume(scan.image[0] > 0, scan.affine), 2)
    center = brain.grid.get_points(np.argwhere(brain.voxels > 0.5).mean(axis=0))
    grid = build_centered_grid(center, brain.grid.axes, (CUBE_SIZE,) * 3, CUBE_VOXEL_MM)
    brain_fractions = resample_volume(brain, grid)
    sequences: dict[str, np.ndarray] = {}
    for modality, voxels in zip(MODALITIES, scan.image):
        cube = resample_volume(shrink_volume(Volume(voxels, scan.affine), 2), grid)
        sequences[modality] = cube / np.median(cube[brain_fractions > 0.5])
    return build_training_head(fit_skull(load_head(skull_path), brain, grid), brain_fractions, sequences)


def generate_field(rng: Generator, cell_count: int) -> np.ndarray:
    """Return smooth noise of about unit variance, of shape (size, size, 1)."""
    coarse = rng.standard_normal((cell_count, cell_count), np.float32)
    return cv2.resize(coarse, SLICE_SHAPE, interpolation=cv2.INTER_CUBIC)[..., None]


def render_slice(head: TrainingHead, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a random slice of `head` with its neighbours, in a random sequence, and its brain fractions."""
    axis = int(rng.integers(3))
    indices = np.clip(np.round(rng.normal(CUBE_SIZE / 2, CUBE_SIZE / 4.6, 1)), 0, CUBE_SIZE - 1).astype(int)
    quantized_t1, brain, distance_mm = (
        stack_neighbors(cube, axis, indices)[0] for cube in (head.quantized_t1, head.brain, head.distance_mm)
    )
    sequence = str(rng.choice(MODALITIES, p=SEQUENCE_PROBABILITIES))
    if head.sequences:
        inside = stack_neighbors(head.sequences[sequence], axis, indices)[0]
        quantized_t1 = np.where(
            distance_mm < 3, np.minimum(quantized_t1, 24), quantized_t1
        )  # hides the skull's own brain
    else:
        inside = render_brain(quantized_t1, sequence, rng)
        if rng.random() < 0.3:  # a lesion, which may reach the surface as a meningioma does
            lesion = np.clip(4 * (generate_field(rng, 7) - 1.3), 0, 1)
            inside += lesion * (rng.uniform(0.4, 2.4) - inside)
        inside *= brain

    style = rng.random()
    if style < 0.03:  # skull-stripped already
        outside = np.zeros_like(inside)
    elif style < 0.1:  # a plain shell
        gap_mm = rng.uniform(2, 9)
        is_scalp = (distance_mm > gap_mm) & (distance_mm < gap_mm + rng.uniform(3, 10))
        outside = np.float32(rng.uniform(0.5, 2.5)) * is_scalp
    else:
        outside = render_surroundings(quantized_t1, distance_mm, generate_field(rng, 14), sequence, rng)
    return np.ascontiguousarray(inside + (1 - brain) * outside, np.float32), np.ascontiguousarray(brain[..., 1])


def augment_slice(image: np.ndarray, brain: np.ndarray, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
    """Vary the pose, the size, the slice thickness, the field of view, the bias field, the contrast and the noise."""
    center = (CUBE_SIZE / 2, CUBE_SIZE / 2)
    matrix = cv2.getRotationMatrix2D(center, rng.normal(0, 12), rng.uniform(0.82, 1.12))
    matrix[:, 2] += rng.normal(0, 4, 2)
    image = cv2.warpAffine(image, matrix, SLICE_SHAPE)
    brain = cv2.warpAffine(brain, matrix, SLICE_SHAPE)
    if rng.random() < 0.5:
        image = cv2.flip(image, 1)
        brain = cv2.flip(brain, 1)
    if rng.random() < 0.4:
        image = cv2.blur(image, (1, 3) if rng.random() < 0.7 else (3, 1))
    elif rng.random() < 0.5:
        image = cv2.addWeighted(image, 1.5, cv2.blur(image, (3, 3)), -0.5, 0)
    image *= np.exp(rng.uniform(0, 0.25) * generate_field(rng, 3)) * rng.uniform(0.2, 0.68)
    image = np.abs(image + rng.uniform(0, 0.025) * rng.standard_normal(INPUT_SHAPE, np.float32))
    image = np.minimum(image, 1) ** rng.lognormal(0, 0.15)
    if rng.random() < 0.3:
        margin = int(rng.integers(10, 34))
        rows = slice(margin) if rng.random() < 0.6 else slice(-margin, None)
        image[rows] = 0
        brain[rows] = 0
    return image, brain[..., None]


def build_network() -> Any:
    from btseg.model.unet import MASK_OUTPUT, build_compact_unet, keras, layers

    images = keras.Input(INPUT_SHAPE)
    features = build_compact_unet(images, NETWORK_WIDTH, STAGE_COUNT).decoder
    logits = layers.Conv2D(1, 1, dtype="float32")(features)
    logits = layers.UpSampling2D(interpolation="bilinear", dtype="float32", name=MASK_OUTPUT)(logits)
    return keras.Model(images, {MASK_OUTPUT: logits})


def train_network(healthy_heads: list[TrainingHead], tumor_heads: list[TrainingHead], step_count: int) -> bytes:
    """Train on freshly rendered slices, and return the network as ONNX with float16 kernels."""
    from btseg.backend import detect_hardware, hardware_scope
    from btseg.model.optimized_layers import use_optimized_layers
    from btseg.model.unet import MASK_OUTPUT, keras
    from btseg.runs.onnx_export import convert_to_onnx

    def render_batch(step: int) -> tuple[np.ndarray, np.ndarray]:
        rng = np.random.default_rng(step)
        samples = []
        for _ in range(BATCH_SIZE):
            heads = tumor_heads if rng.random() < TUMOR_HEAD_PROBABILITY else healthy_heads
            samples.append(augment_slice(*render_slice(heads[rng.integers(len(heads))], rng), rng))
        images, brains = zip(*samples)
        return np.stack(images), np.stack(brains)

    keras.utils.set_random_seed(0)
    warmup_step_count = round(WARMUP_FRACTION * step_count)
    schedule = keras.optimizers.schedules.CosineDecay(
        0.0, step_count - warmup_step_count, warmup_target=PEAK_LEARNING_RATE, warmup_steps=warmup_step_count
    )
    with hardware_scope(detect_hardware(BATCH_SIZE)), use_optimized_layers():
        network = build_network()
        loss = keras.losses.BinaryCrossentropy(from_logits=True)
        network.compile(keras.optimizers.AdamW(schedule, weight_decay=0.02), {MASK_OUTPUT: loss})
        start_time = time.process_time()
        for step, (images, brains) in enumerate(prefetch_map(render_batch, range(step_count))):
            mean_loss = network.train_on_batch(images, {MASK_OUTPUT: brains})
            if step % 250 == 0:
                print(f"step {step}: loss {mean_loss:.4f}, {time.process_time() - start_time:.0f} core-seconds")
                network.reset_metrics()
    with hardware_scope(detect_hardware(BATCH_SIZE, "float32")):
        exported_network = build_network()
    weights = network.get_weights()
    exported_network.set_weights([array.astype(np.float16) if array.ndim > 1 else array for array in weights])
    return convert_to_onnx(exported_network)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("brats", type=Path)
    parser.add_argument("sources", type=Path)
    parser.add_argument("--steps", type=int, default=4000, help="training steps (default: %(default)s)")
    arguments = parser.parse_args()

    (cases, _), (ixi_paths, _) = split_sources(arguments.brats, arguments.sources)
    ixi_paths = ixi_paths[:: len(ixi_paths) // IXI_HEAD_COUNT][:IXI_HEAD_COUNT]
    healthy_heads = [build_healthy_head(path) for path in ixi_paths]
    tumor_heads = [build_tumor_head(case, path) for case, path in zip(cases, ixi_paths)]
    EXTRACTOR_PATH.parent.mkdir(exist_ok=True)
    EXTRACTOR_PATH.write_bytes(train_network(healthy_heads, tumor_heads, arguments.steps))
    write_record(
        "training",
        f"train_brain_extractor.py BRATS SOURCES --steps {arguments.steps}",
        {
            "data": f"{len(healthy_heads)} IXI heads labelled by deepbet, "
            f"and {len(tumor_heads)} BraTS 2018 brains in their skulls",
            "slices": arguments.steps * BATCH_SIZE,
            "bytes": EXTRACTOR_PATH.stat().st_size,
        },
    )


if __name__ == "__main__":
    main()
