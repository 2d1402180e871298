"""Compare btseg with MONAI, into results/monai: python benchmarks/beside_monai.py WORK FIGSHARE BRATS [BENCHMARK]

BENCHMARK is `training`, `patients` or `prediction`. They need the bench extra and Linux, and together take about two
hours on an otherwise idle machine. Each job is a whole process, and one runs at a time. `btseg evaluate` scores both
sides' masks. A finished training run in WORK is not repeated.
"""

import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

from records import RESULTS

import btseg
from btseg.core.case import Case
from btseg.data.dataset import find_cases
from btseg.data.splits import split_by_slice
from btseg.runs.run_directory import get_shipped_run
from btseg.utils.files import JsonObject, read_csv, read_json, write_csv, write_json

BTSEG = Path(sys.executable).with_name("btseg")
MONAI_TRAIN = [sys.executable, Path(__file__).with_name("monai_train.py")]
MONAI_PREDICT = [sys.executable, Path(__file__).with_name("monai_predict.py")]
OUTPUT_DIRECTORY = RESULTS / "monai"
FIGSHARE_CASE_PREFIX = "figshare/"  # in a run that was trained on several data sets
MONAI_SCORED_EPOCHS = 95  # on the shipped model's split, as many steps as MONAI takes in 30 minutes
MONAI_TIMED_EPOCHS = 2  # prediction time does not depend on how well the network is trained
TRAINING_RUNS = [  # network, budget in minutes, recipe overrides
    ("MONAI", 30, ""),
    ("MONAI", 10, ""),
    ("fast", 5, ""),
    ("fast", 5, "mirror=true threshold=0.25"),
    ("fast", 10, ""),
]


@dataclass(frozen=True)
class Directories:
    """The scratch directory and the two data sets."""

    work: Path
    figshare: Path
    brats: Path


def time_command(*arguments: object) -> float:
    """Run a command, and return its wall-clock time in seconds."""
    start_time = time.perf_counter()
    subprocess.run(list(map(str, arguments)), check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start_time


def link_files(paths: list[Path], directory: Path) -> Path:
    """Recreate `directory` with a symbolic link to each of `paths`. A repeated name gets its index as a suffix."""
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for index, path in enumerate(paths):
        link = directory / path.name
        if link.exists():
            link = link.with_stem(f"{link.stem}-{index}")
        link.symlink_to(path.resolve())
    return directory


def link_images(cases: list[Case], directory: Path) -> Path:
    return link_files([case.source.path for case in cases], directory)


def compute_mean_dice(mask_directory: Path, cases: list[Case], work_directory: Path) -> float:
    """Score the predicted masks in `mask_directory` against the ground truth of `cases`."""
    ground_truth_directory = link_files([case.mask.path for case in cases if case.mask], work_directory / "truth")
    scores_directory = work_directory / "scores"
    shutil.rmtree(scores_directory, ignore_errors=True)
    metrics = btseg.evaluate(mask_directory, ground_truth_directory, scores_directory)
    return metrics["scores"]["dice"]["mean"]


def benchmark_training(directories: Directories) -> None:
    """Record test Dice on paper A's split after each time budget."""
    cases = find_cases(directories.figshare)
    split_names = split_by_slice([case.name for case in cases])
    split_path = directories.work / "split.csv"
    test_cases = [case for case in cases if split_names[case.name] == "test"]
    image_directory = link_images(test_cases, directories.work / "images")
    write_split(split_path, split_names)
    rows = []
    curve_rows = []
    for network, minutes, overrides in TRAINING_RUNS:
        run_directory = directories.work / f"{network}-{minutes} {overrides}".strip()
        mask_directory = run_directory / "masks"
        timing_path = run_directory / "timing.json"
        if not timing_path.exists():
            shutil.rmtree(run_directory, ignore_errors=True)
            budget = f"minutes={minutes}"
            if network == "MONAI":
                weights_path = run_directory / "weights.pt"
                seconds = time_command(*MONAI_TRAIN, directories.figshare, split_path, run_directory, budget)
                seconds += time_command(*MONAI_PREDICT, "slices", weights_path, image_directory, mask_directory)
            else:
                options = [f"--set={override}" for override in ("split=slice", budget, *overrides.split())]
                options += [f"--out={run_directory}", f"--recipe={network}"]
                seconds = time_command(BTSEG, "train", directories.figshare, *options)
                btseg.predict(image_directory, mask_directory, run_directory)
            write_json(timing_path, {"total_minutes": seconds / 60})
        history = read_csv(run_directory / "history.csv")
        label = {"network": network, "minutes": minutes, "overrides": overrides}
        curve_rows += [label | {"seconds": row["seconds"], "val_dice": row["val_dice"]} for row in history]
        dice = compute_mean_dice(mask_directory, test_cases, directories.work)
        rows.append(label | read_json(timing_path) | {"epochs": history[-1]["epoch"], "dice": dice})
        print(rows[-1], flush=True)
    write_csv(OUTPUT_DIRECTORY / "training.csv", rows)
    write_csv(OUTPUT_DIRECTORY / "curves.csv", curve_rows)


def read_shipped_split() -> dict[str, str]:
    """Return the shipped slice model's split, with Figshare cases named as in that data set alone."""
    rows = read_csv(get_shipped_run("slice").directory.split_path)
    return {row["case"].removeprefix(FIGSHARE_CASE_PREFIX): row["part"] for row in rows}


def write_split(path: Path, split_names: dict[str, str]) -> None:
    write_csv(path, [{"case": name, "part": split_name} for name, split_name in split_names.items()])


def get_or_train_monai_weights(directories: Directories, epoch_count: int) -> Path:
    """Return the weights of MONAI's U-Net after `epoch_count` epochs on the shipped model's Figshare training set."""
    weights_path = directories.work / f"MONAI-patients-{epoch_count}/weights.pt"
    if not weights_path.exists():
        split_path = directories.work / "shipped-split.csv"
        write_split(split_path, read_shipped_split())
        time_command(*MONAI_TRAIN, directories.figshare, split_path, weights_path.parent, f"epochs={epoch_count}")
    return weights_path


def select_test_cases(cases: list[Case]) -> list[Case]:
    """Return those of `cases` that are in the shipped slice model's test set."""
    split_names = read_shipped_split()
    return [case for case in cases if split_names.get(case.name) == "test"]


def benchmark_patients(directories: Directories) -> None:
    """Record Dice on fold 1, for the shipped slice model and for MONAI's U-Net with the same Figshare patients."""
    test_cases = select_test_cases(find_cases(directories.figshare))
    image_directory = link_images(test_cases, directories.work / "images")
    mask_directory = directories.work / "masks"
    weights_path = get_or_train_monai_weights(directories, MONAI_SCORED_EPOCHS)
    commands = {
        "btseg": [BTSEG, "predict", image_directory, "--out", mask_directory],
        "MONAI": [*MONAI_PREDICT, "slices", weights_path, image_directory, mask_directory],
    }
    rows = []
    for program, arguments in commands.items():
        shutil.rmtree(mask_directory, ignore_errors=True)
        time_command(*arguments)
        rows.append({"program": program, "dice": compute_mean_dice(mask_directory, test_cases, directories.work)})
    write_csv(OUTPUT_DIRECTORY / "patients.csv", rows)


def benchmark_prediction(directories: Directories) -> None:
    """Record the seconds from input files to masks."""
    cases = find_cases(directories.figshare)
    test_cases = select_test_cases(cases)
    weights_path = get_or_train_monai_weights(directories, MONAI_TIMED_EPOCHS)
    mask_directory = directories.work / "masks"
    slice_jobs = {
        "1 slice": cases[:1],
        f"{len(test_cases)} slices of new patients": test_cases,
        f"{len(cases)} slices": cases,
    }
    input_directories = {job: link_images(job_cases, directories.work / job) for job, job_cases in slice_jobs.items()}
    volume_paths = [source.path for source in find_cases(directories.brats)[0].images.values()]
    input_directories["1 volume"] = link_files(volume_paths, directories.work / "volume")
    rows: list[JsonObject] = []
    for job, input_directory in input_directories.items():
        networks = {"MONAI": "slices"} if job in slice_jobs else {"MONAI": "volume-2d", "MONAI SegResNet": "volume-3d"}
        commands = {"btseg": [BTSEG, "predict", input_directory, "--out", mask_directory]}
        for program, network in networks.items():
            commands[program] = [*MONAI_PREDICT, network, weights_path, input_directory, mask_directory]
        repeat_count = 3 if job == "1 slice" else 2
        for program, arguments in commands.items():
            durations = []
            for _ in range(repeat_count):
                shutil.rmtree(mask_directory, ignore_errors=True)
                durations.append(time_command(*arguments))
            rows.append({"job": job, "program": program, "seconds": min(durations)})
            print(rows[-1], flush=True)
    write_csv(OUTPUT_DIRECTORY / "prediction.csv", rows)


BENCHMARKS = {"training": benchmark_training, "patients": benchmark_patients, "prediction": benchmark_prediction}


def main(work_directory: str, figshare_directory: str, brats_directory: str, *names: str) -> None:
    directories = Directories(Path(work_directory), Path(figshare_directory), Path(brats_directory))
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    for name in names or BENCHMARKS:
        BENCHMARKS[name](directories)


if __name__ == "__main__":
    if len(sys.argv) < 4 or not set(sys.argv[4:]) <= set(BENCHMARKS):
        sys.exit(__doc__)
    main(*sys.argv[1:])
