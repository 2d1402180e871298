"""Time prediction with one fold and with all of them: python benchmarks/ensemble_cost.py CROSS_VALIDATION IMAGES

The result goes to results/ensemble-cost.json. Run it on an otherwise idle machine.
"""

import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from records import RESULTS

from btseg.studies.cross_validation import list_trained_runs
from btseg.utils.files import JsonObject, read_csv, write_json


def time_prediction(model_path: Path, image_directory: str) -> JsonObject:
    """Return the seconds that a whole `btseg predict` process takes, and its number of masks."""
    with TemporaryDirectory() as output_directory:
        arguments = ["predict", image_directory, "--out", output_directory, "--model", str(model_path)]
        start = time.perf_counter()
        subprocess.run([Path(sys.executable).with_name("btseg"), *arguments], check=True)
        seconds = time.perf_counter() - start
        return {"seconds": round(seconds, 2), "slices": len(read_csv(Path(output_directory, "predictions.csv")))}


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    directory = Path(sys.argv[1])
    folds = list_trained_runs(directory)
    record = {
        "folds": len(folds),
        "one_fold": time_prediction(folds[0].path, sys.argv[2]),
        "ensemble": time_prediction(directory, sys.argv[2]),
    }
    write_json(RESULTS / "ensemble-cost.json", record)
