"""Measure what generated slices are worth: python benchmarks/synthesis.py FIGSHARE WORK_DIRECTORY

Trains the default GAN, then a network on its slices alone, on the real slices, and on both, for about as many steps
each. All three are scored on the same real test patients. Writes results/synthesis/summary.json, and resumes.
"""

import sys
from pathlib import Path

import numpy as np

import btseg
from btseg.backend import detect_hardware
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.splits import get_patient_key, split_cases
from btseg.metrics.bootstrap import bootstrap_confidence_interval
from btseg.runs.run_directory import open_run
from btseg.training.experiment import score_test_cases
from btseg.utils.files import JsonObject, read_json, write_json
from btseg.utils.output_directory import MANIFEST_FILENAME

OUTPUT_PATH = Path(__file__).resolve().parent.parent / "results" / "synthesis" / "summary.json"
SHARED_OVERRIDES: JsonObject = {"size": 96, "paste_empty": 0}
OVERRIDES: dict[str, JsonObject] = {
    "generated": {"epochs": 12, "folds": 20},  # many folds leave most of the generated slices for training
    "real": {"epochs": 12, "augment": "none"},
    "real_and_generated": {"epochs": 6, "augment": "none"},
}


def main(data_directory: Path, work_directory: Path) -> None:
    """Train and score each network, and rewrite the summary after each."""
    generated_directory = btseg.synthesize(data_directory, work_directory / "slices")
    cases = find_cases(data_directory)
    split_by_case = split_cases(cases, make_recipe()) or {}
    test_cases = [case for case in cases if split_by_case.get(case.name) == "test"]
    patients = [get_patient_key(case.patient or case.name) for case in test_cases]
    manifest = read_json(generated_directory / MANIFEST_FILENAME)
    summary: JsonObject = {
        "command": "python benchmarks/synthesis.py FIGSHARE WORK_DIRECTORY",
        "data": "Figshare at 256 × 256 (Cheng, doi:10.6084/m9.figshare.1512427), split by patient, 60/20/20",
        "hardware": str(detect_hardware()),
        "training_slices": manifest["training_set"]["cases"],
        "test_slices": len(test_cases),
        "test_patients": len(set(patients)),
        "gan": manifest["settings"],
        "copy_check": read_json(generated_directory / "copy_check.json"),
        "runs": {},
    }
    dice_by_run = {}
    for name, run_overrides in OVERRIDES.items():
        overrides = SHARED_OVERRIDES | run_overrides
        synthetic = generated_directory if name == "real_and_generated" else None
        training_data = generated_directory if name == "generated" else data_directory
        btseg.train(training_data, work_directory / name, synthetic=synthetic, **overrides)
        case_scores = score_test_cases(open_run(work_directory / name), test_cases)
        dice_by_run[name] = np.array([score.primary_dice for score in case_scores])
        dice = bootstrap_confidence_interval(dice_by_run[name], patients)
        summary["runs"][name] = {"recipe": "fast", "overrides": overrides, "dice": dice}
        if synthetic:
            summary["dice_gain"] = bootstrap_confidence_interval(dice_by_run[name] - dice_by_run["real"], patients)
        OUTPUT_PATH.parent.mkdir(exist_ok=True)
        write_json(OUTPUT_PATH, summary)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
