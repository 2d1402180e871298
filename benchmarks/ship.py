"""Put a run in the package, and write its model card from its scores.

    python benchmarks/ship.py slices RUN FIGSHARE TUMOR_FREE HOSPITAL_RUN
    python benchmarks/ship.py volumes RUN BRATS FOLD_RUN...

To fit the package, a copy of the run has its kernels rounded to 16 bits, and that copy is scored. RUN may be the
shipped run itself, which is then scored again with its weights unchanged.

HOSPITAL_RUN is a run of fine_tune_slices.py that left out a hospital. The volume model trains on nearly every case, so
its scores come from runs of its recipe on folds.
"""

import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from zipfile import ZIP_DEFLATED, ZipFile

import jinja2
import slice_probes
import volume_probes
from records import RESULTS

from btseg.commands.train import evaluate_test_set
from btseg.config.presets import make_recipe
from btseg.config.recipe import RECIPE_KEYS
from btseg.core.case import Case
from btseg.data.dataset import find_cases
from btseg.data.provenance import describe_seen_cases
from btseg.metrics.aggregation import format_interval, summarize_scores
from btseg.runs.onnx_export import write_onnx_model
from btseg.runs.run_directory import Run, RunDirectory, open_run
from btseg.training.dataset_splits import SPLIT_NAMES, build_dataset_splits, read_split
from btseg.training.experiment import score_test_cases
from btseg.utils.files import JsonObject, read_csv, read_json, write_csv, write_json, write_text

WEIGHTS_DIRECTORY = RESULTS.parent / "btseg/weights"
CARDS_DIRECTORY = Path(__file__).parent / "cards"
SHIPPED_FILENAMES = (
    "recipe.json",
    "split.csv",
    "provenance.csv",
    "history.csv",
    "metrics.json",
    "model.keras",
    "model.onnx",
)
LEFT_OUT_HOSPITAL = "TCGA_HT"  # the start of its patients' IDs


def format_overrides(run: Run) -> str:
    """Return the `--set` options by which `run` differs from its named recipe."""
    preset = make_recipe(run.recipe.name, run.recipe.kind).model_dump()
    options = []
    for key, value in run.recipe.model_dump(include=set(RECIPE_KEYS)).items():
        if value is not None and value != preset[key]:
            options.append(f"--set {key}={','.join(value) if isinstance(value, tuple) else value}")
    return " ".join(options)


def select_cases(run: Run, cases: Sequence[Case], *split_names: str) -> list[Case]:
    """Return those of `cases` that `run` has in one of the sets `split_names`."""
    split_by_case = read_split(run.directory.split_path) or {}
    return [case for case in cases if split_by_case.get(case.name) in split_names]


def count_cases(run: Run, prefix: str = "") -> JsonObject:
    """Return the number of cases whose name starts with `prefix`, and of their patients, in each set."""
    rows = [row for row in read_csv(run.directory.split_path) if row["case"].startswith(prefix)]
    counts = {}
    for split_name in SPLIT_NAMES:
        patients = [row["patient"] for row in rows if row["part"] == split_name]
        counts[split_name] = {"cases": len(patients), "patients": len(set(patients))}
    return counts


def round_weights(run: Run, destination: RunDirectory) -> None:
    """Write the models of `run` to `destination` at half the size."""
    model = run.keras_model
    # bfloat16's few digits compress well, and ONNX stores float16.
    weights = [array.astype("bfloat16").astype("float16") if array.ndim > 1 else array for array in model.get_weights()]
    model.set_weights(weights)
    uncompressed_path = destination.path / "uncompressed.keras"
    model.save(uncompressed_path)
    with ZipFile(uncompressed_path) as source, ZipFile(destination.keras_model_path, "w", ZIP_DEFLATED) as archive:
        for name in source.namelist():
            archive.writestr(name, source.read(name))
    write_onnx_model(open_run(destination.path))


def probe_left_out_hospital(run: Run, cases: Sequence[Case]) -> JsonObject:
    """Return the specificity of `run` on the slices of `LEFT_OUT_HOSPITAL`, which must all be in its test set."""
    hospital_cases = [case for case in cases if str(case.patient).startswith(LEFT_OUT_HOSPITAL)]
    assert select_cases(run, hospital_cases, "test") == hospital_cases
    metrics = slice_probes.summarize_predictions(replace(run, whole_heads=True), hospital_cases)
    return {"name": LEFT_OUT_HOSPITAL, "epochs": run.recipe.epochs, "specificity": metrics["detection"]["specificity"]}


def probe_slice_model(run: Run, cases: Sequence[Case], hospital_run: Run) -> JsonObject:
    """Return the contents of results/shipped-slices.json."""
    test_cases = select_cases(run, cases, "test")
    tumor_cases = [case for case in test_cases if case.tumor_type]
    tumor_free_cases = [case for case in test_cases if not case.tumor_type]
    validation_tumors = [case for case in select_cases(run, cases, "val") if case.tumor_type]
    return {
        "sizes": {name: count_cases(run, name) for name in ("figshare", "tumor-free")},
        "hospital": probe_left_out_hospital(hospital_run, cases),
        "resaved": slice_probes.probe_resaving(run, tumor_cases),
        "stress": slice_probes.probe_robustness(run, tumor_cases),
        "uncertainty": slice_probes.probe_uncertainty(run, tumor_cases),
        "pasted": {
            "val": slice_probes.probe_pasted_tumors(run, validation_tumors, tumor_free_cases),
            "test": slice_probes.probe_pasted_tumors(run, tumor_cases, tumor_free_cases),
        },
    }


def probe_volume_model(run: Run, cases: Sequence[Case], fold_runs: Sequence[Run]) -> JsonObject:
    """Return the contents of results/shipped-volumes.json."""
    scores = [score for fold in fold_runs for score in score_test_cases(fold, select_cases(fold, cases, "test"))]
    return {
        "overrides": format_overrides(run),
        "sizes": count_cases(run),
        "folds": [{"overrides": format_overrides(fold), "sizes": count_cases(fold)} for fold in fold_runs],
        "pooled": summarize_scores(scores, "The test sets of the folds"),
        "worst": {f"dice{suffix}": min(score.regions[suffix].dice for score in scores) for suffix in scores[0].regions},
        "healthy_hemispheres": volume_probes.probe_healthy_hemispheres(run, cases),
    }


def write_card(name: str) -> None:
    """Write the model card of the shipped run `name` from its files and results/shipped-`name`.json."""
    run = open_run(WEIGHTS_DIRECTORY / name)
    template = jinja2.Template((CARDS_DIRECTORY / f"{name}.md").read_text(encoding="utf-8"), trim_blocks=True)
    text = template.render(
        read_json(RESULTS / f"shipped-{name}.json"),
        run=run,
        manifest=read_json(run.directory.recipe_path),
        metrics=read_json(run.directory.metrics_path),
        interval=format_interval,
        decimal="{:.3f}".format,
        percent="{:.1%}".format,
    )
    write_text(run.directory.path / "README.md", text + "\n")


def ship_run(staging: RunDirectory, name: str, source: Run, arguments: Sequence[str]) -> None:
    """Score a copy of `source` in `staging`, and install it as the shipped run `name`."""
    destination = WEIGHTS_DIRECTORY / name
    shutil.copytree(source.directory.path, staging.path, dirs_exist_ok=True)
    if source.directory.path.resolve() != destination:
        round_weights(source, staging)
    if name == "slices":
        write_json(staging.recipe_path, read_json(staging.recipe_path) | {"whole_heads": True})
    run = open_run(staging.path)

    dataset_count = 2 if name == "slices" else 1
    cases = find_cases(arguments[:dataset_count])
    evaluate_test_set(run, build_dataset_splits(cases, run.recipe, read_split(staging.split_path)))
    seen_cases = describe_seen_cases(select_cases(run, cases, "train", "val"))
    write_csv(staging.provenance_path, [seen_case.to_row() for seen_case in seen_cases])
    if name == "slices":
        record = probe_slice_model(run, cases, open_run(arguments[dataset_count]))
    else:
        record = probe_volume_model(run, cases, [open_run(path) for path in arguments[dataset_count:]])

    write_json(RESULTS / f"shipped-{name}.json", record)
    for filename in SHIPPED_FILENAMES:
        shutil.copyfile(staging.path / filename, destination / filename)
    write_card(name)


if __name__ == "__main__":
    if len(sys.argv) < 5 or sys.argv[1] not in ("slices", "volumes"):
        sys.exit(__doc__)
    with TemporaryDirectory() as temporary_directory:
        ship_run(RunDirectory(Path(temporary_directory)), sys.argv[1], open_run(sys.argv[2]), sys.argv[3:])
