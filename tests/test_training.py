"""Training: exact resumption, fault handling, the cache, tumour-free slices and the metrics of the learning curves."""

import csv
import itertools
import math
import os
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import TINY_RECIPE, build_set_arguments, run_cli, snapshot_directory, start_cli, wait_until
from PIL import Image

import btseg
from btseg.config.presets import RECIPES, make_recipe
from btseg.config.recipe import RECIPE_KEYS
from btseg.core.schema import BINARY_SLICE_SCHEMA, BRATS_SCHEMA, Label, Schema, build_schema
from btseg.data.dataset import find_cases, load_scan
from btseg.data.phantoms import TUMOR_TYPES
from btseg.data.splits import split_cases
from btseg.inference.predictor import compute_region_logits
from btseg.preprocessing.cache import cache_cases, get_or_create_cache_entry
from btseg.preprocessing.pipeline import preprocess_scan
from btseg.runs.run_directory import open_run
from btseg.training import checkpoints, experiment, trainer
from btseg.training.batches import NO_CLASS_INDEX, Sample, read_batch
from btseg.training.dataset_splits import build_dataset_splits
from btseg.training.validation import compute_paper_metrics, compute_validation_metrics, make_pixel_accuracy
from btseg.utils.files import read_json, write_json

STOCHASTIC_RECIPE = TINY_RECIPE | {
    "epochs": 12,
    "width": 8,
    "learning_rate": 0.01,
    "dropout": 0.2,
    "augment": "flip,affine,quarter,elastic,mri",
    "paste": 0.2,
    "deep_supervision": 0.3,
}
TUMOR_FREE_PATIENT_COUNT = 30
ORGAN_LABELS = [Label(name, value) for value, name in enumerate(["background", "kidney", "cyst", "tumor"])]
EXCLUSIVE_SCHEMA = build_schema(["ct"], ORGAN_LABELS)
OVERLAPPING_SCHEMA = build_schema(["ct"], ORGAN_LABELS, {"organ": [1, 2], "mass": [2, 3]})
EMPTY_MASK_MODEL = SimpleNamespace(predict_on_batch=lambda images: np.full_like(images, -10))


def read_run_results(run_directory):
    """Return a run's test scores and its history without the timings."""
    history = pd.read_csv(run_directory / "history.csv").drop(columns="seconds")
    return (run_directory / "scores.csv").read_text(), history.to_dict()


def train_until_interrupted(monkeypatch, data, run_directory, overrides, epoch, step):
    """Train, and raise `KeyboardInterrupt` after saving a checkpoint at `epoch` and `step`."""

    def save_and_interrupt(manager):
        if (manager.state.epoch, manager.state.step) == (epoch, step):
            manager.save()
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoints.CheckpointManager, "is_save_due", lambda *_: True)
        patch.setattr(checkpoints.CheckpointManager, "save_and_upload", save_and_interrupt)
        btseg.train(data, run_directory, **overrides)


def list_samples(cases, recipe):
    return [Sample(cached_case, 0) for cached_case in cache_cases(cases, recipe)]


@pytest.fixture(scope="module")
def tumor_free_directory(tmp_path_factory):
    """Textured discs with empty masks. Their metadata names a tumour type, as a patient's tumour-free slices may."""
    directory = tmp_path_factory.mktemp("tumor-free")
    (directory / "images").mkdir()
    (directory / "masks").mkdir()
    rng = np.random.default_rng(0)
    rows, columns = np.indices((64, 64))
    disc = np.hypot(rows - 32, columns - 32) < 26
    with (directory / "slices.csv").open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["image", "patient", "tumor_type"])
        for index in range(TUMOR_FREE_PATIENT_COUNT):
            name = f"healthy-{index}"
            texture = Image.fromarray(rng.integers(40, 200, (8, 8), np.uint8)).resize((64, 64))
            Image.fromarray(np.asarray(texture) * disc).save(directory / f"images/{name}.png")
            Image.new("L", (64, 64)).save(directory / f"masks/{name}.png")
            writer.writerow([name, name, "lymphoma"])
    return directory


def test_run_interrupted_within_an_epoch_resumes_exactly(tmp_path, slice_directory, monkeypatch, capsys):
    overrides = STOCHASTIC_RECIPE | {"epochs": 3}
    run_directory = tmp_path / "interrupted"
    btseg.train(slice_directory, tmp_path / "uninterrupted", **overrides)
    train_until_interrupted(monkeypatch, slice_directory, run_directory, overrides, epoch=1, step=4)
    capsys.readouterr()
    moved_directory = shutil.copytree(slice_directory, tmp_path / "moved")
    btseg.train(moved_directory, run_directory, **overrides)
    assert read_run_results(run_directory) == read_run_results(tmp_path / "uninterrupted")
    output = capsys.readouterr().out
    assert "Resuming in epoch 2, step 5" in output
    assert "Epoch 3: loss" in output

    snapshot = snapshot_directory(run_directory)
    run_cli("train", slice_directory, "--out", run_directory, *build_set_arguments(**overrides))
    assert snapshot_directory(run_directory) == snapshot

    shutil.copy(moved_directory / "masks/1.png", moved_directory / "masks/2.png")
    with pytest.raises(btseg.BtsegError, match="fingerprint"):
        btseg.train(moved_directory, run_directory, **overrides)


def test_resumed_run_keeps_its_stored_split_and_class_names(tmp_path, slice_directory, monkeypatch):
    def split_with_another_seed(cases, recipe):
        return split_cases(cases, recipe.model_copy(update={"split_seed": 1}))

    with monkeypatch.context() as patch:
        patch.setattr("btseg.commands.train.split_cases", split_with_another_seed)
        patch.setattr("btseg.training.dataset_splits._find_class_names", lambda *_: TUMOR_TYPES[:2])
        train_until_interrupted(monkeypatch, slice_directory, tmp_path, TINY_RECIPE, epoch=1, step=1)
    stored_split = pd.read_csv(tmp_path / "split.csv", dtype=str)
    current_split = split_cases(find_cases(slice_directory), make_recipe(**TINY_RECIPE))
    assert dict(zip(stored_split["case"], stored_split["part"])) != current_split

    btseg.train(slice_directory, tmp_path, **TINY_RECIPE)
    assert pd.read_csv(tmp_path / "split.csv", dtype=str).equals(stored_split)
    expected_cases = stored_split["case"][stored_split["part"] == "test"]
    assert set(pd.read_csv(tmp_path / "scores.csv", dtype=str)["case"]) == set(expected_cases)
    assert list(open_run(tmp_path).class_names) == list(TUMOR_TYPES[:2])


def test_key_missing_from_a_stored_recipe_resumes_with_its_field_default(tmp_path, slice_directory, monkeypatch):
    train_until_interrupted(monkeypatch, slice_directory, tmp_path, TINY_RECIPE, epoch=1, step=1)
    manifest = read_json(tmp_path / "recipe.json")
    del manifest["recipe"]["stress"], manifest["overrides"]
    write_json(tmp_path / "recipe.json", manifest)
    monkeypatch.setitem(RECIPES["fast"], "slice", RECIPES["fast"]["slice"] | {"stress": True})
    with pytest.raises(btseg.BtsegError, match="different job.*stress"):
        btseg.train(slice_directory, tmp_path, **TINY_RECIPE, stress=True)
    assert "dice_noisy" not in btseg.train(slice_directory, tmp_path, **TINY_RECIPE)["scores"]


def test_cases_omitted_by_the_splitter_are_in_no_set(slice_directory):
    cases = find_cases(slice_directory)
    recipe = make_recipe(**TINY_RECIPE)
    split_by_case = split_cases(cases, recipe)
    del split_by_case[cases[0].name]
    splits = build_dataset_splits(cases, recipe, split_by_case)
    assert {assignment.case_name: assignment.split_name for assignment in splits.assignments} == split_by_case
    assert sum(len(splits.get_samples(split_name)) for split_name in splits.samples) == len(cases) - 1


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tensorflow", "jax"])
def test_run_killed_repeatedly_resumes_exactly(tmp_path, slice_directory, backend):
    env = os.environ | {
        "KERAS_BACKEND": backend,
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path / "compiled"),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    run_directory = tmp_path / "interrupted"
    arguments = ["train", slice_directory, *build_set_arguments(**STOCHASTIC_RECIPE), "--out"]
    run_cli(*arguments, tmp_path / "uninterrupted", env=env)
    kill_points = (("recipe.json", 0), ("checkpoint.npz", 0.1), ("model.keras", 0), ("scores.csv", 0))
    for filename, delay_seconds in kill_points:
        process = start_cli(*arguments, run_directory, env=env)
        wait_until((run_directory / filename).exists, process)
        time.sleep(delay_seconds)
        process.kill()
        process.wait()
    run_cli(*arguments, run_directory, env=env)
    assert read_run_results(run_directory) == read_run_results(tmp_path / "uninterrupted")

    btseg.predict(slice_directory, tmp_path / "masks", run_directory)  # in this process, whichever backend trained it
    btseg.evaluate(tmp_path / "masks", slice_directory, tmp_path / "scores")
    test_scores = pd.read_csv(run_directory / "scores.csv", index_col="case")
    evaluated_scores = pd.read_csv(tmp_path / "scores/scores.csv", index_col="case")
    assert test_scores["predicted_size"].sum() > 0
    assert np.allclose(test_scores["dice"], evaluated_scores["dice"][test_scores.index], atol=0.005)


@pytest.mark.parametrize(
    "fault, expected_message", [("nan", "NaN.*checkpoint is kept"), ("disk", "checkpoint.npz.*No space left")]
)
def test_fault_stops_the_run_and_preserves_its_checkpoint(
    tmp_path, slice_directory, monkeypatch, fault, expected_message
):
    checkpoint_path = tmp_path / "checkpoint.npz"

    def raise_disk_full(path, *_, **__):
        path.write_bytes(b"half")
        raise OSError(28, "No space left on device")

    def inject_fault_after_first_checkpoint(recipe, progress):
        if checkpoint_path.exists() and fault == "nan":
            return math.nan
        if checkpoint_path.exists():
            patch.setattr(checkpoints.np, "savez", raise_disk_full)
        return 0.001

    with monkeypatch.context() as patch, pytest.raises(btseg.BtsegError, match=expected_message):
        patch.setattr(trainer, "compute_learning_rate", inject_fault_after_first_checkpoint)
        btseg.train(slice_directory, tmp_path, **TINY_RECIPE)
    with np.load(checkpoint_path) as checkpoint:
        assert np.isfinite(checkpoint["arr_0"]).all()
        assert '"epoch": 1' in str(checkpoint["position"])
    assert not list(tmp_path.glob(".partial*"))


@pytest.mark.parametrize("type_head", [False, True])
def test_saved_model_equals_trained_model_without_auxiliary_outputs(tmp_path, slice_directory, monkeypatch, type_head):
    trained_models = []

    def record_model_and_fit(model, *arguments):
        trained_models.append(model)
        return trainer.fit(model, *arguments)

    monkeypatch.setattr(experiment, "fit", record_model_and_fit)
    btseg.train(slice_directory, tmp_path, **TINY_RECIPE, deep_supervision=1, type_head=type_head, precision="float32")
    images = np.random.default_rng(0).normal(size=(2, 32, 32, 1)).astype("float32")
    expected_outputs = trained_models[0].predict_on_batch(images)[:-2]
    saved_outputs = open_run(tmp_path).inference_model.predict_on_batch(images)
    for saved, expected in zip(saved_outputs, expected_outputs, strict=True):
        assert np.allclose(saved, expected, atol=1e-3)


def test_minutes_budget_covers_every_subset(tmp_path, volume_directory, monkeypatch):
    clock_readings = itertools.count(step=0.25)
    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: next(clock_readings)))
    metrics = btseg.train(volume_directory, tmp_path, "paper-b", size=32, width=2, batch_size=8, minutes=1)
    history = pd.read_csv(tmp_path / "history.csv")
    phases = [subset for subset, _ in itertools.groupby(history["subset"])]
    assert phases == ["HGG-1", "HGG-2", "HGG-3", "LGG-1"] * 2
    assert 59 <= history["seconds"].max() < 62
    assert len(metrics["subsets"]) == 12
    assert "by slice" in metrics["split"]
    assert metrics["cases"] == 10
    split = pd.read_csv(tmp_path / "split.csv")
    assert split["slice"].between(6, 23).all()
    assert not split.duplicated(["case", "slice"]).any()
    assert (split["part"] == "train").mean() == pytest.approx(0.6, abs=0.03)


@pytest.mark.parametrize("threshold", [0.2, 0.5])
@pytest.mark.parametrize("network", ["compact", "unet_b"])
@pytest.mark.parametrize("schema", [BINARY_SLICE_SCHEMA, BRATS_SCHEMA, EXCLUSIVE_SCHEMA, OVERLAPPING_SCHEMA])
def test_pixel_accuracy_labels_pixels_as_prediction_does(schema, network, threshold):
    recipe = make_recipe("fast", "volume", schema, network=network, threshold=threshold)
    logits = np.random.default_rng(0).normal(size=(2, 16, 16, recipe.output_count)).astype("float32")
    labels = schema.decode_regions(np.moveaxis(compute_region_logits(logits, recipe), -1, 0))[..., np.newaxis]
    compute_accuracy = make_pixel_accuracy(recipe)
    assert float(compute_accuracy(labels, logits)) == 1
    assert float(compute_accuracy(labels + 1, logits)) == 0


def test_tumor_free_slices_have_no_class_index(tumor_free_directory):
    samples = list_samples(find_cases(tumor_free_directory), make_recipe(**TINY_RECIPE))
    assert (read_batch(samples, ["glioma", "lymphoma"]).class_indices == NO_CLASS_INDEX).all()


def test_empty_pairs_do_not_raise_validation_or_paper_scores(slice_directory, tumor_free_directory):
    recipe = make_recipe(**TINY_RECIPE)
    tumor_free_samples = list_samples(find_cases(tumor_free_directory), recipe)
    samples = list_samples(find_cases(slice_directory)[:2], recipe) + tumor_free_samples
    assert compute_validation_metrics(EMPTY_MASK_MODEL, recipe, samples)["val_dice"] == 0
    assert math.isnan(compute_validation_metrics(EMPTY_MASK_MODEL, recipe, tumor_free_samples)["val_dice"])
    paper_metrics = compute_paper_metrics(EMPTY_MASK_MODEL, recipe, samples)
    for name in ("dice", "iou", "precision", "recall"):
        assert paper_metrics[name] == 0, name


def test_training_on_two_directories_reports_detection_and_no_type_for_empty_masks(
    tmp_path, slice_directory, tumor_free_directory, monkeypatch
):
    label_values = itertools.cycle([0, 1, 1])  # so that both empty and non-empty masks are predicted

    def predict_constant_labels(schema, logits):
        return np.full(logits.shape[1:], next(label_values), np.uint8)

    monkeypatch.setattr(Schema, "decode_regions", predict_constant_labels)
    metrics = btseg.train([slice_directory, tumor_free_directory], tmp_path, **TINY_RECIPE)
    assert len(pd.read_csv(tmp_path / "split.csv")) == len(find_cases(slice_directory)) + TUMOR_FREE_PATIENT_COUNT
    assert list(open_run(tmp_path).class_names) == sorted(TUMOR_TYPES)
    scores = pd.read_csv(tmp_path / "scores.csv")
    has_tumor = scores["true_size"] > 0
    is_detected = scores["predicted_size"] > 0
    assert set(has_tumor) == {False, True}
    assert set(is_detected) == {False, True}
    assert scores["predicted_type"].notna().equals(is_detected)
    assert metrics["scores"]["dice"]["mean"] == pytest.approx(scores["dice"][has_tumor].mean(), abs=1e-5)
    assert metrics["detection"]["sensitivity"]["mean"] == pytest.approx(is_detected[has_tumor].mean())
    assert metrics["detection"]["specificity"]["mean"] == pytest.approx(1 - is_detected[~has_tumor].mean())


def test_training_set_without_tumors_is_rejected(tmp_path, tumor_free_directory):
    with pytest.raises(btseg.BtsegError, match="training set has no tumour"):
        btseg.train(tumor_free_directory, tmp_path / "run", **TINY_RECIPE)
    assert not (tmp_path / "run").exists()


def test_cache_rebuilds_truncated_and_stale_entries(tmp_path, slice_directory):
    data_directory = shutil.copytree(slice_directory, tmp_path / "data")

    def get_first_entry():
        return get_or_create_cache_entry(find_cases(data_directory)[0], make_recipe(size=32))

    entry = get_first_entry()
    image, labels = entry.read_slice(0)
    entry.path.write_bytes(entry.path.read_bytes()[:-9])
    assert np.array_equal(get_first_entry().read_slice(0)[1], labels)

    image_path = data_directory / "images/1.png"
    original_stat = image_path.stat()
    Image.open(slice_directory / "images/1.png").transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(image_path)
    os.utime(image_path, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))
    assert not np.array_equal(get_first_entry().read_slice(0)[0], image)


def test_cache_key_includes_every_preprocessing_key(volume_directory):
    case = find_cases(volume_directory)[0]
    base_recipe = make_recipe("fast", "volume", size=32)
    other_recipe = make_recipe("paper-b", "volume", modalities="flair,t1", mask_rule="any", zscore=False, size=48)
    differing_keys = [key for key in RECIPE_KEYS if getattr(base_recipe, key) != getattr(other_recipe, key)]
    for key in differing_keys:
        recipe = base_recipe.model_copy(update={key: getattr(other_recipe, key)})
        entry = get_or_create_cache_entry(case, recipe)
        images, labels = zip(*(entry.read_slice(index) for index in range(len(entry.slice_indices))))
        expected = preprocess_scan(load_scan(case, recipe.modalities), recipe)
        assert np.array_equal(images, expected.images), key
        assert np.array_equal(labels, expected.labels), key


@pytest.mark.slow
def test_paper_a_trains_at_full_width(tmp_path, real_data_directory):
    data_directory = real_data_directory / "figshare-512"
    snapshot = snapshot_directory(data_directory)
    set_arguments = build_set_arguments(epochs=1, batch_size=3)  # no batch of the 9, 3 and 3 slices is padded
    result = run_cli("train", data_directory, "--out", tmp_path, "--recipe", "paper-a", *set_arguments)
    recipe = read_json(tmp_path / "recipe.json")["recipe"]
    assert (recipe["width"], recipe["size"]) == (64, 256)
    assert "Split by slice" in result.stdout
    assert len(pd.read_csv(tmp_path / "scores.csv")) == 3
    assert snapshot_directory(data_directory) == snapshot


@pytest.mark.slow
def test_fast_recipe_converges_on_real_slices(tmp_path, real_data_directory):
    metrics = btseg.train(real_data_directory / "figshare", tmp_path, size=64, epochs=8)
    assert metrics["scores"]["dice"]["mean"] > 0.5


@pytest.mark.slow
def test_float16_trains_with_loss_scaling(tmp_path, slice_directory):
    set_arguments = build_set_arguments(**TINY_RECIPE | {"epochs": 6}, precision="mixed_float16")
    run_cli("train", slice_directory, "--out", tmp_path, *set_arguments, env=os.environ | {"KERAS_BACKEND": "jax"})
    losses = pd.read_csv(tmp_path / "history.csv")["loss"]
    assert losses.iloc[-1] < 0.95 * losses.iloc[0]
