"""Time a training step with and without each optimized layer: python benchmarks/optimized_layers.py

Writes results/optimized-layers.json. It needs no data and no download, and the machine should be otherwise idle.
"""

import os
import platform
import statistics
import time
from contextlib import ExitStack
from importlib.metadata import version
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

from btseg.backend import detect_hardware, hardware_scope, import_keras
from btseg.config.presets import make_recipe
from btseg.config.recipe import Recipe
from btseg.core.case import Kind
from btseg.losses import make_loss
from btseg.model import optimized_layers
from btseg.model.unet import build_model
from btseg.utils.files import JsonObject, write_json

keras = import_keras()

OUTPUT_PATH = Path(__file__).resolve().parent.parent / "results" / "optimized-layers.json"
RECIPES: list[tuple[str, Kind]] = [("fast", "slice"), ("pretrained", "slice")]
WARM_UP_STEP_COUNT = 2
TIMED_STEP_COUNT = 5
KERAS_EQUIVALENTS = {"FusedBatchNorm": keras.layers.BatchNormalization, "QuickDepthwise": keras.layers.DepthwiseConv2D}


def build_compiled_model(recipe: Recipe, replaced_layers: list[str]) -> Any:
    """Build the recipe's model with the optimized layers, except that Keras's own stand in for `replaced_layers`."""
    with ExitStack() as stack:
        stack.enter_context(optimized_layers.use_optimized_layers())
        for name in replaced_layers:
            stack.enter_context(patch.object(optimized_layers, name, KERAS_EQUIVALENTS[name]))
        model = build_model(recipe)
    model.compile(keras.optimizers.Adam(recipe.learning_rate), make_loss(recipe))
    return model


def measure_recipe(recipe: Recipe) -> JsonObject:
    """Return the median seconds of a training step for each choice of layers."""
    variants: dict[str, list[str]] = {"optimized": []}
    variants |= {f"without {name}": [name] for name in KERAS_EQUIVALENTS}
    if recipe.encoder == "none":  # only the encoders have depthwise convolutions
        del variants["without QuickDepthwise"]
    rng = np.random.default_rng(0)
    shape = (recipe.batch_size, recipe.size, recipe.size)
    images = rng.standard_normal((*shape, recipe.channel_count), np.float32)
    labels = rng.integers(0, 2, (*shape, 1), np.uint8)
    hardware = detect_hardware(recipe.batch_size, recipe.precision)
    durations: dict[str, list[float]] = {name: [] for name in variants}
    with hardware_scope(hardware):
        models = {name: build_compiled_model(recipe, replaced_layers) for name, replaced_layers in variants.items()}
        # The variants alternate, so that a change in the machine's speed affects all of them alike.
        for _ in range(WARM_UP_STEP_COUNT + TIMED_STEP_COUNT):
            for name, model in models.items():
                start_time = time.perf_counter()
                model.train_on_batch(images, labels)
                durations[name].append(time.perf_counter() - start_time)
    medians = {name: round(statistics.median(values[WARM_UP_STEP_COUNT:]), 4) for name, values in durations.items()}
    return {
        "recipe": recipe.name,
        "kind": recipe.kind,
        "batch_shape": images.shape,
        "hardware": str(hardware),
        "seconds_per_step": medians,
    }


def read_processor_name() -> str:
    """Return the CPU's model name, or its architecture where the system has no /proc/cpuinfo."""
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    return next((line.partition(":")[2].strip() for line in lines if line.startswith("model name")), platform.machine())


def main() -> None:
    measurements = []
    for name, kind in RECIPES:
        measurements.append(measure_recipe(make_recipe(name, kind)))
        print(measurements[-1])
    record = {
        "command": "python benchmarks/optimized_layers.py",
        "processor": read_processor_name(),
        "cpu_count": os.process_cpu_count(),
        "versions": {package: version(package) for package in ("keras", "tensorflow")},
        "timed_step_count": TIMED_STEP_COUNT,
        "measurements": measurements,
    }
    write_json(OUTPUT_PATH, record)


if __name__ == "__main__":
    main()
