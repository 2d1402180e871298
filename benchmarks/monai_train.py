"""MONAI's side of the training benchmark: python benchmarks/monai_train.py FIGSHARE SPLIT_CSV OUT BUDGET

BUDGET is `minutes=N` or `epochs=N`.

MONAI uses the split, input size, batch size, optimizer, schedule and 16-bit arithmetic of the recipe `fast`. It also
uses btseg's augmentation, which is faster than its own. Its slices are held in memory, and its budget excludes
validation, where btseg's includes it.
"""

import math
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from monai import transforms
from monai.losses import DiceCELoss
from monai.metrics import compute_dice
from monai_predict import BATCH_SIZE, LOAD_AND_RESIZE, PREPROCESSING, build_unet, use_mixed_precision

from btseg.augmentation.transforms import build_augmentation_pipeline
from btseg.config.presets import make_recipe
from btseg.core.case import Case
from btseg.data.dataset import find_cases
from btseg.training.checkpoints import TrainingState
from btseg.training.trainer import compute_learning_rate, get_progress_fraction
from btseg.utils.files import read_csv, write_csv

SEED = 0
MASK_THRESHOLD = 128
VALIDATION_INTERVAL_EPOCHS = 5


def load_arrays(cases: list[Case]) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and the labels of `cases`, each of shape (slices, 1, size, size)."""
    load_image = transforms.Compose(PREPROCESSING)
    load_mask = transforms.Compose(LOAD_AND_RESIZE)
    images = []
    masks = []
    for case in cases:
        assert case.mask is not None
        images.append(load_image(case.source.path).numpy())
        masks.append(load_mask(case.mask.path).numpy() >= MASK_THRESHOLD)
    return np.stack(images), np.stack(masks).astype(np.uint8)


def augment_batch(augment: Callable[..., Any], images: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Apply btseg's channels-last `augment` to arrays of shape (slices, 1, size, size)."""
    pairs = [augment(image[0, ..., None], mask[0]) for image, mask in zip(images, labels)]
    augmented_images = np.stack([image for image, _ in pairs])
    augmented_labels = np.stack([mask for _, mask in pairs])
    return augmented_images.transpose(0, 3, 1, 2), augmented_labels[:, None]


def compute_logits(network: Any, images: np.ndarray) -> Any:
    with use_mixed_precision():
        return network(torch.from_numpy(images).contiguous(memory_format=torch.channels_last)).float()


def compute_validation_dice(network: Any, images: np.ndarray, labels: np.ndarray) -> float:
    batches = np.array_split(images, math.ceil(len(images) / BATCH_SIZE))
    network.eval()
    with torch.no_grad():
        y_pred = torch.cat([compute_logits(network, batch) > 0 for batch in batches])
    network.train()
    return float(compute_dice(y_pred, torch.from_numpy(labels)).nanmean())


def main(data_directory: str, split_path: str, output_directory: str, budget: str) -> None:
    torch.manual_seed(SEED)
    rng = np.random.default_rng(SEED)
    budget_key, budget_value = budget.split("=")
    recipe = make_recipe(**{budget_key: budget_value})

    cases = find_cases(data_directory)
    split_names = {row["case"]: row["part"] for row in read_csv(Path(split_path))}
    images, labels = load_arrays([case for case in cases if split_names.get(case.name) == "train"])
    validation_arrays = load_arrays([case for case in cases if split_names.get(case.name) == "val"])

    network = build_unet()
    optimizer = torch.optim.AdamW(network.parameters(), weight_decay=recipe.weight_decay, fused=True)
    loss_function = DiceCELoss(sigmoid=True)
    augment = build_augmentation_pipeline(recipe.augment, SEED)
    steps_per_epoch = math.ceil(len(images) / recipe.batch_size)
    state = TrainingState()
    progress = 0.0
    while progress < 1:
        for indices in np.array_split(rng.permutation(len(images)), steps_per_epoch):
            start_time = time.perf_counter()
            batch_images, batch_labels = augment_batch(augment, images[indices], labels[indices])
            optimizer.param_groups[0]["lr"] = compute_learning_rate(recipe, progress)
            optimizer.zero_grad()
            loss = loss_function(compute_logits(network, batch_images), torch.from_numpy(batch_labels).float())
            loss.backward()
            optimizer.step()
            state.step += 1
            state.seconds += time.perf_counter() - start_time
            progress = get_progress_fraction(recipe, 1, state, state.step / steps_per_epoch)
            if progress >= 1:
                break
        is_validation_epoch = state.epoch % VALIDATION_INTERVAL_EPOCHS == 0
        state.epoch += 1
        state.step = 0
        if is_validation_epoch or progress >= 1:
            dice = compute_validation_dice(network, *validation_arrays)
            state.history.append({"epoch": state.epoch, "val_dice": dice, "seconds": state.seconds})
            print(state.history[-1], flush=True)

    Path(output_directory).mkdir(parents=True, exist_ok=True)
    write_csv(Path(output_directory, "history.csv"), state.history)
    torch.save(network.state_dict(), Path(output_directory, "weights.pt"))


if __name__ == "__main__":
    if len(sys.argv) != 5:
        sys.exit(__doc__)
    main(*sys.argv[1:])
