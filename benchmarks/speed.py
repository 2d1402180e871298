"""Time btseg, into results/speed.csv: python benchmarks/speed.py WORK FIGSHARE BRATS [BENCHMARK...]

WORK is a scratch directory with 25 GB free. BENCHMARK is a key of BENCHMARKS; the default is all of them. Run on an
otherwise idle machine. Commands are timed as whole processes with an empty cache, and memory is their peak resident
set size. Linux only; `scores` needs the bench extra, and `app` the dev extra and Chromium.
"""

import gzip
import os
import re
import shutil
import subprocess
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from records import RESULTS, copy_summary

from btseg.core.case import Case
from btseg.data.dataset import find_cases, load_scan
from btseg.utils.files import JsonObject, read_csv, write_csv

BTSEG = Path(sys.executable).with_name("btseg")
SLICE_COUNTS = (306, 3064)  # a tenth of the Figshare set, and all of it
VOLUME_COUNTS = (29, 285)  # likewise for BraTS 2018
KILOBYTES_PER_MEGABYTE = 1024
PAGE_LOAD_SECONDS = 2
REGION_COUNT = 3
SPACING_MM = (1, 1, 1)


@dataclass(frozen=True)
class Workspace:
    """The scratch directory and the two data sets."""

    directory: Path
    figshare_directory: Path
    brats_directory: Path

    def time_command(self, job: str, *arguments: str | Path) -> JsonObject:
        """Run btseg with `arguments` and an empty cache, and return its row of speed.csv."""
        shutil.rmtree(self.directory / "cache", ignore_errors=True)
        start_time = time.perf_counter()
        process = subprocess.Popen([BTSEG, *arguments], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start_time
        assert status == 0, f"{job}: wait status {status}"
        return {"job": job, "seconds": seconds, "megabytes": usage.ru_maxrss // KILOBYTES_PER_MEGABYTE}

    def replicate_cases(self, cases: list[Case], case_count: int) -> Path:
        """Write a data set of `case_count` cases that repeats `cases`, and return its directory."""
        data_directory = self.directory / f"{case_count}-{cases[0].kind}s"
        shutil.rmtree(data_directory, ignore_errors=True)
        data_directory.mkdir()
        for index in range(case_count):
            case = cases[index % len(cases)]
            assert case.mask is not None
            suffix = ".nii.gz" if case.kind == "volume" else ".png"
            for role, source in case.images.items():
                stem = f"{index:05}" if role == "image" else f"{index:05}_{role}"
                (data_directory / f"{stem}{suffix}").symlink_to(source.path.resolve())
            mask_bytes = case.mask.read_bytes()
            if case.kind == "volume":
                # An empty gzip member gives each copy its own digest, and so its own cache entry.
                mask_bytes += gzip.compress(b"", mtime=index)
            (data_directory / f"{index:05}_mask{suffix}").write_bytes(mask_bytes)
        return data_directory


def time_fastest_call(function: Callable[[], object], repeat_count: int) -> float:
    """Return the shortest of `repeat_count` timings, in seconds."""
    return min(timeit.repeat(function, number=1, repeat=repeat_count))


def benchmark_startup(workspace: Workspace) -> Iterator[JsonObject]:
    yield workspace.time_command("btseg --help", "--help")
    yield workspace.time_command("demo", "demo", "--out", workspace.directory / "demo")


def benchmark_time_budget(workspace: Workspace) -> Iterator[JsonObject]:
    run_directory = workspace.directory / "slices"
    job = "train, 3064 slices, minutes=15"
    yield workspace.time_command(job, "train", workspace.figshare_directory, "--out", run_directory, "--set=minutes=15")
    copy_summary(run_directory, "fast-slices")


def time_one_epoch(workspace: Workspace, cases: list[Case], case_count: int, *options: str) -> JsonObject:
    data_directory = workspace.replicate_cases(cases, case_count)
    label = f"{case_count} {cases[0].kind}s"
    arguments = [f"--out={workspace.directory / label}", "--set=epochs=1", *options]
    return workspace.time_command(f"train, {label}, epochs=1", "train", data_directory, *arguments)


def benchmark_slice_training(workspace: Workspace) -> Iterator[JsonObject]:
    for case_count in SLICE_COUNTS:
        yield time_one_epoch(workspace, find_cases(workspace.figshare_directory), case_count, "--set=split=slice")
        run_directory = workspace.directory / f"{case_count} slices"
        yield workspace.time_command(f"report, a run on {case_count} slices", "report", run_directory)
    yield workspace.time_command("export", "export", workspace.directory / f"{SLICE_COUNTS[0]} slices")


def benchmark_study(workspace: Workspace) -> Iterator[JsonObject]:
    options = ["--set=split=slice", "--set=seeds=1", "--set=epochs=1"]
    for case_count in SLICE_COUNTS:
        data_directory = workspace.replicate_cases(find_cases(workspace.figshare_directory), case_count)
        study_directory = workspace.directory / f"study of {case_count}"
        job = f"study losses, {case_count} slices, 3 runs with epochs=1"
        yield workspace.time_command(
            job, "study", "losses", "--data", data_directory, "--out", study_directory, *options
        )


def benchmark_volume_training(workspace: Workspace) -> Iterator[JsonObject]:
    for case_count in VOLUME_COUNTS:
        yield time_one_epoch(workspace, find_cases(workspace.brats_directory), case_count)


def benchmark_inference(workspace: Workspace) -> Iterator[JsonObject]:
    """Time `check`, `predict` with the shipped models, and `evaluate`."""
    case_counts = {workspace.figshare_directory: (1, *SLICE_COUNTS), workspace.brats_directory: (1, 10)}
    for source_directory, counts in case_counts.items():
        cases = find_cases(source_directory)
        for case_count in counts:
            data_directory = workspace.replicate_cases(cases, case_count)
            noun = cases[0].kind if case_count == 1 else f"{cases[0].kind}s"
            label = f"{case_count} {noun}"
            mask_directory = workspace.directory / f"masks of {label}"
            scores_directory = workspace.directory / f"scores of {label}"
            yield workspace.time_command(f"check, {label}", "check", data_directory)
            yield workspace.time_command(f"predict, {label}", "predict", data_directory, "--out", mask_directory)
            yield workspace.time_command(
                f"evaluate, {label}", "evaluate", mask_directory, data_directory, "--out", scores_directory
            )


def benchmark_app(workspace: Workspace) -> Iterator[JsonObject]:
    """Time from selecting the files in Chromium to the image's display, for the slowest of three scans."""
    from playwright.sync_api import sync_playwright

    image_ids = {workspace.figshare_directory: "prediction", workspace.brats_directory: "sagittal"}
    with subprocess.Popen([BTSEG, "app"], stdout=subprocess.PIPE, text=True) as server, sync_playwright() as playwright:
        try:
            assert server.stdout is not None
            url = re.findall(r"http://\S+", server.stdout.readline())[0]
            page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
            for data_directory, image_id in image_ids.items():
                durations = []
                for case in find_cases(data_directory)[:3]:
                    page.goto(url)
                    time.sleep(PAGE_LOAD_SECONDS)
                    start_time = time.perf_counter()
                    page.set_input_files("#scan input[type=file]", [source.path for source in case.images.values()])
                    page.wait_for_function(f"document.querySelector('#{image_id} img')?.naturalWidth")
                    durations.append(time.perf_counter() - start_time)
                yield {"job": f"app, 1 {case.kind}, from upload to display", "seconds": max(durations)}
        finally:
            server.terminate()


def benchmark_input_pipeline(workspace: Workspace) -> Iterator[JsonObject]:
    from btseg.config.presets import make_recipe
    from btseg.preprocessing.cache import cache_cases
    from btseg.training.batches import Sample, iterate_training_batches

    recipe = make_recipe("paper-a", augment="flip,rotate,scale")
    cached_cases = cache_cases(find_cases(workspace.figshare_directory), recipe)
    samples = [Sample(cached_case, 0) for cached_case in cached_cases]

    def read_epoch() -> None:
        for _ in iterate_training_batches(samples, recipe, class_names=(), epoch=0):
            pass

    job = f"input pipeline, {len(samples)} slices at 256 × 256 with flip, rotation and scaling"
    yield {"job": job, "seconds": time_fastest_call(read_epoch, repeat_count=3)}


def benchmark_scores(workspace: Workspace) -> Iterator[JsonObject]:
    import torch
    from monai.metrics import compute_dice, compute_hausdorff_distance

    from btseg.metrics.segmentation import score_case

    true_masks = [np.asarray(load_scan(case, ()).mask) for case in find_cases(workspace.brats_directory)[:5]]
    shifted_masks = [np.roll(y_true, (2, -3), axis=(0, 2)) for y_true in true_masks]

    def convert_to_regions(labels: np.ndarray) -> object:
        return torch.from_numpy(np.stack([labels > index for index in range(REGION_COUNT)]))[None]

    def score_with_btseg() -> None:
        for y_pred, y_true in zip(shifted_masks, true_masks):
            score_case(y_pred, y_true, SPACING_MM)

    def score_with_monai() -> None:
        for y_pred, y_true in zip(shifted_masks, true_masks):
            regions = (convert_to_regions(y_pred), convert_to_regions(y_true))
            compute_dice(*regions)
            compute_hausdorff_distance(*regions, include_background=True, percentile=95, spacing=SPACING_MM)

    job = "3-D Dice and HD95 of three regions, 5 volumes"
    yield {"job": f"{job}: btseg", "seconds": time_fastest_call(score_with_btseg, repeat_count=2)}
    yield {"job": f"{job}: MONAI", "seconds": time_fastest_call(score_with_monai, repeat_count=2)}


# Commands come first: a child's peak memory includes this process's, which the last two benchmarks make large.
BENCHMARKS = {
    "startup": benchmark_startup,
    "time_budget": benchmark_time_budget,
    "slice_training": benchmark_slice_training,
    "study": benchmark_study,
    "volume_training": benchmark_volume_training,
    "inference": benchmark_inference,
    "app": benchmark_app,
    "input_pipeline": benchmark_input_pipeline,
    "scores": benchmark_scores,
}


def main(work_directory: str, figshare_directory: str, brats_directory: str, *names: str) -> None:
    workspace = Workspace(Path(work_directory), Path(figshare_directory), Path(brats_directory))
    workspace.directory.mkdir(parents=True, exist_ok=True)
    os.environ["BTSEG_CACHE"] = str(workspace.directory / "cache")
    table_path = RESULTS / "speed.csv"
    rows_by_job = {row["job"]: row for row in read_csv(table_path)} if table_path.exists() else {}
    for name, benchmark in BENCHMARKS.items():
        if names and name not in names:
            continue
        for row in benchmark(workspace):
            print(row, flush=True)
            rows_by_job[row["job"]] = row
            write_csv(table_path, list(rows_by_job.values()))


if __name__ == "__main__":
    if len(sys.argv) < 4 or not set(sys.argv[4:]) <= set(BENCHMARKS):
        sys.exit(__doc__)
    main(*sys.argv[1:])
