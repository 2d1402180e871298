"""Average a fine-tuned run's weights with those that it started from: python benchmarks/blend_weights.py SOURCE RUN OUT

The average keeps more of the source model's Dice than the fine-tuned weights do, at no cost in prediction. OUT is a
new directory, which ship.py scores.
"""

import shutil
import sys
from pathlib import Path

import numpy as np

from btseg.runs.run_directory import RunDirectory, open_run

FINE_TUNED_WEIGHT = 0.5  # on the validation set, specificity falls steeply below this


def blend_weights(source_path: str, run_path: str, destination: RunDirectory) -> None:
    """Write a copy of the run at `run_path` whose weights are averaged with those of the run at `source_path`."""
    run = open_run(run_path)
    model = run.keras_model
    blended_arrays = []
    for array, source_array in zip(model.get_weights(), open_run(source_path).keras_model.get_weights(), strict=True):
        # A class that the source lacks keeps its fine-tuned weights.
        padded_array = np.concatenate([source_array, array[..., source_array.shape[-1] :]], axis=-1)
        blended_arrays.append(FINE_TUNED_WEIGHT * array + (1 - FINE_TUNED_WEIGHT) * padded_array)
    model.set_weights(blended_arrays)

    destination.path.mkdir(parents=True)
    for path in (run.directory.recipe_path, run.directory.split_path, run.directory.history_path):
        shutil.copyfile(path, destination.path / path.name)
    model.save(destination.keras_model_path)


if __name__ == "__main__":
    if len(sys.argv) != 4:
        sys.exit(__doc__)
    blend_weights(sys.argv[1], sys.argv[2], RunDirectory(Path(sys.argv[3])))
