"""Runs whose network is a NumPy function, for tests of everything around the network."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np

from btseg.config.presets import make_recipe
from btseg.runs.run_directory import Run, RunDirectory

STUB_RECIPE = {"size": 32, "framing": "stretch", "zscore": False, "views": 1, "mirror": False, "tidy": False}
STUB_SLOPE = 40


def make_stub_run(schema, kind, network, name="stub", class_names=(), skull_stripped=False, **overrides):
    """Return a run whose `network` maps a batch of images, scaled from 0 to 1, to its outputs."""
    recipe = make_recipe("fast", kind, schema, **STUB_RECIPE | overrides)
    run = Run(RunDirectory(Path(name)), recipe, class_names, skull_stripped)
    vars(run).update(digest=name, inference_model=SimpleNamespace(predict_on_batch=network))
    return run


def make_band_network(*bands, channel_index=0):
    """Return a network with a region for each (low, high) range of one channel's intensities."""

    def compute_logits(images):
        values = images[..., channel_index]
        return np.stack([STUB_SLOPE * np.minimum(values - low, high - values) for low, high in bands], axis=-1)

    return compute_logits
