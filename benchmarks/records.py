"""Copy a run's or a study's summary to results/NAME: python benchmarks/records.py DIRECTORY NAME

Only aggregate figures are copied. Per-case tables and images of scans stay out of the repository.
"""

import shutil
import sys
from pathlib import Path

from btseg.utils.files import read_json
from btseg.utils.output_directory import MANIFEST_FILENAME

RESULTS = Path(__file__).resolve().parent.parent / "results"
SUMMARY_FILENAMES = ("recipe.json", "metrics.json", "history.csv", "runs.csv", "comparison.csv")


def copy_summary(directory: Path, name: str) -> None:
    """Copy the summary files of `directory` to results/`name`, and those of a study's first run to its baseline/."""
    (RESULTS / name).mkdir(parents=True, exist_ok=True)
    for filename in SUMMARY_FILENAMES:
        if (directory / filename).exists():
            shutil.copyfile(directory / filename, RESULTS / name / filename)
    if (directory / "comparison.csv").exists():
        baseline_run = read_json(directory / MANIFEST_FILENAME)["runs"][0]
        copy_summary(directory / baseline_run, f"{name}/baseline")
        for folds_path in directory.glob("*/seed-0/folds.csv"):  # the experiments that are cross-validated
            copy_summary(folds_path.parent, f"{name}/{folds_path.parts[-3]}")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    copy_summary(Path(sys.argv[1]), sys.argv[2])
