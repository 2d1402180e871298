"""Fine-tune a slice run on slices with and without a tumor, as the shipped slice model was.

    python benchmarks/fine_tune_slices.py SOURCE_RUN FIGSHARE TUMOR_FREE OUT [KEY=VALUE]...

SOURCE_RUN has the network of `pretrained` with a class for each tumor type. It must not have been trained on
Figshare's fold 1, the test set. The keys are recipe keys, or `hospital`: patients whose ID starts with its value
are moved to the test set too. The same command resumes an interrupted run.
"""

import sys
from pathlib import Path

import numpy as np

import btseg
from btseg.backend import detect_hardware, hardware_scope
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.splits import split_cases
from btseg.model.unet import remove_deep_supervision_heads
from btseg.runs.run_directory import RunDirectory, build_run_metadata, build_run_signature, open_run
from btseg.training.checkpoints import TrainingState, save_checkpoint
from btseg.training.dataset_splits import build_dataset_splits
from btseg.training.trainer import build_compiled_model
from btseg.utils.files import JsonObject, write_csv, write_json

OVERRIDES: JsonObject = {"fold": 1, "folds": 40, "learning_rate": 0.0006}


def initialize_run(
    source: str, data: list[str], directory: RunDirectory, overrides: JsonObject, hospital: str | None
) -> None:
    """Write the split, the manifest and a first checkpoint with the weights of `source`, from which `train` resumes."""
    cases = find_cases(data)
    recipe = make_recipe("pretrained", **overrides)
    split_by_case = split_cases(cases, recipe) or {}
    if hospital:
        split_by_case |= {case.name: "test" for case in cases if str(case.patient).startswith(hospital)}
    splits = build_dataset_splits(cases, recipe, split_by_case)
    source_weights = open_run(source).keras_model.get_weights()
    hardware = detect_hardware(recipe.batch_size)
    with hardware_scope(hardware):
        model = build_compiled_model(recipe, len(splits.class_names))
    for variable, array in zip(remove_deep_supervision_heads(model).weights, source_weights, strict=True):
        padding = [(0, length - source_length) for length, source_length in zip(variable.shape, array.shape)]
        variable.assign(np.pad(array, padding))  # the class for no tumor starts at zero

    directory.path.mkdir(parents=True, exist_ok=True)
    write_csv(directory.split_path, [assignment.to_row() for assignment in splits.assignments])
    save_checkpoint(directory.checkpoint_path, model, TrainingState())
    metadata = build_run_metadata(splits.class_names, splits.skull_stripped, hardware)
    write_json(directory.recipe_path, build_run_signature(recipe, cases, directory) | metadata)


if __name__ == "__main__":
    if len(sys.argv) < 5:
        sys.exit(__doc__)
    source, figshare, tumor_free, output_path = sys.argv[1:5]
    overrides = OVERRIDES | dict(argument.split("=") for argument in sys.argv[5:])
    hospital = overrides.pop("hospital", None)
    run_directory = RunDirectory(Path(output_path))
    if not run_directory.recipe_path.exists():
        initialize_run(source, [figshare, tumor_free], run_directory, overrides, hospital)
    btseg.train([figshare, tumor_free], output_path, "pretrained", **overrides)
