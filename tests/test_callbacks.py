"""The training loop's callbacks, epoch selection, step queue, time budget and checkpoint storage."""

import itertools
import math
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import btseg
from btseg.backend import Hardware, hardware_scope, import_keras
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.splits import split_cases
from btseg.runs.run_directory import RunDirectory
from btseg.training import checkpoint_storage, checkpoints, steps, trainer
from btseg.training.checkpoint_storage import CheckpointStorage
from btseg.training.checkpoints import TrainingState, load_checkpoint, save_checkpoint
from btseg.training.dataset_splits import build_dataset_splits

keras = import_keras()
STEPS_PER_EPOCH = 3
BATCH_SIZE = 4


def build_one_layer_network(images):
    return keras.layers.Conv2D(2, 3, padding="same")(images)


def make_one_layer_recipe(**overrides):
    defaults = {"network": build_one_layer_network, "size": 16, "batch_size": BATCH_SIZE, "augment": "none"}
    return make_recipe(**defaults | overrides)


@pytest.fixture(scope="module")
def splits(slice_directory):
    cases = find_cases(slice_directory)[:30]
    recipe = make_one_layer_recipe()
    return build_dataset_splits(cases, recipe, split_cases(cases, recipe))


def fit_model(splits, directory, **overrides):
    """Train a new one-layer model without a validation set, and return it with the final state."""
    directory.mkdir(parents=True, exist_ok=True)
    recipe = make_one_layer_recipe(**overrides)
    model = trainer.build_compiled_model(recipe)
    training_subsets = {"all": splits.get_samples("train")[: STEPS_PER_EPOCH * BATCH_SIZE]}
    return model, trainer.fit(model, recipe, training_subsets, {}, (), RunDirectory(directory))


def interrupt_at_epoch(epoch_index):
    def interrupt(epoch, logs):
        if epoch == epoch_index:
            raise KeyboardInterrupt

    return keras.callbacks.LambdaCallback(on_epoch_begin=interrupt)


@pytest.fixture
def frequent_checkpoints(monkeypatch):
    monkeypatch.setattr(checkpoints, "_MAX_SAVING_FRACTION", math.inf)


def test_best_weights_and_early_stopping_survive_a_resume(tmp_path, splits, monkeypatch, frequent_checkpoints):
    dice_scores = iter([0.3, 0.8, 0.5, 0.8, 0.6, 0.9])
    weights_by_epoch = []

    def score_model(model, *_):
        weights_by_epoch.append(model.get_weights())
        return {"val_dice": next(dice_scores)}

    monkeypatch.setattr(trainer, "compute_validation_metrics", score_model)
    overrides = {"epochs": 10, "checkpoint": "best", "early_stopping": 3}
    with pytest.raises(KeyboardInterrupt):
        fit_model(splits, tmp_path, callbacks=interrupt_at_epoch(3), **overrides)
    for _ in range(2):  # the second call finds the run stopped
        model, state = fit_model(splits, tmp_path, **overrides)
        assert state.epoch == 5
        np.testing.assert_equal(model.get_weights(), weights_by_epoch[1])
    assert not np.array_equal(weights_by_epoch[1][0], weights_by_epoch[4][0])


def test_user_callback_sees_every_step_and_can_stop_the_training(tmp_path, splits):
    events = []
    kernels = []

    class Recorder(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs):
            events.append(f"step {batch}")
            kernels.append(self.model.get_weights()[0].tobytes())
            self.model.stop_training = len(kernels) == STEPS_PER_EPOCH + 1

        def on_epoch_end(self, epoch, logs):
            events.append(f"epoch {epoch} {sorted(logs)}")

        def on_train_end(self, logs):
            events.append("end")

    fit_model(splits, tmp_path, epochs=5, callbacks=[Recorder, "tensorboard"])
    names = "['accuracy', 'loss']"
    assert events == ["step 0", "step 1", "step 2", f"epoch 0 {names}", "step 0", f"epoch 1 {names}", "end"]
    assert len(set(kernels)) == len(kernels)
    (event_path,) = tmp_path.glob("tensorboard/train/events.*")
    assert b"epoch_loss" in event_path.read_bytes()


def test_callback_controls_the_learning_rate_only_with_a_constant_schedule(tmp_path, splits):
    class Freezer(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs):
            self.model.optimizer.learning_rate = 0.0

    with pytest.raises(btseg.BtsegError, match="set schedule=constant"):
        fit_model(splits, tmp_path, epochs=1, callbacks=Freezer)
    model, _ = fit_model(splits, tmp_path, epochs=1, callbacks=Freezer, schedule="constant")
    np.testing.assert_equal(model.get_weights(), trainer.build_compiled_model(make_one_layer_recipe()).get_weights())


@pytest.mark.parametrize(
    "callback, expected_message", [(lambda: 3, "gives a int"), (lambda path: None, "TypeError.*path")]
)
def test_invalid_callback_is_rejected_before_the_run_is_created(tmp_path, slice_directory, callback, expected_message):
    with pytest.raises(btseg.BtsegError, match=f"callbacks=.*{expected_message}"):
        btseg.train(slice_directory, tmp_path / "run", size=16, callbacks=callback)
    assert not (tmp_path / "run").exists()


def test_history_does_not_depend_on_how_often_losses_are_read(tmp_path, splits, monkeypatch):
    histories = []
    for is_read_due in (True, False):
        monkeypatch.setattr(steps.StepRunner, "is_read_due", is_read_due)
        _, state = fit_model(splits, tmp_path / str(is_read_due), epochs=2)
        histories.append(pd.DataFrame(state.history).drop(columns="seconds"))
    pd.testing.assert_frame_equal(*histories, check_exact=True)


def test_compilation_does_not_use_up_the_warm_up(tmp_path, splits, monkeypatch):
    clock = SimpleNamespace(seconds=0)
    step_seconds = itertools.chain([30], itertools.repeat(0.5))
    learning_rates = []

    def queue_timed_step(runner, batch, learning_rate):
        clock.seconds += next(step_seconds)
        learning_rates.append(learning_rate)
        runner._pending_metrics.append(np.ones(2))

    monkeypatch.setattr(checkpoints, "time", SimpleNamespace(monotonic=lambda: clock.seconds))
    monkeypatch.setattr(steps.StepRunner, "queue_step", queue_timed_step)
    _, state = fit_model(splits, tmp_path, minutes=1, learning_rate=1)
    assert learning_rates[1] == trainer.WARMUP_INITIAL_FACTOR
    assert max(learning_rates) > 0.99
    assert state.seconds == 60


@pytest.mark.parametrize(
    "saved_precision, loaded_precision", [("mixed_float16", "float32"), ("mixed_bfloat16", "mixed_float16")]
)
def test_checkpoint_loads_in_another_precision(tmp_path, saved_precision, loaded_precision):
    models = []
    for precision in (saved_precision, loaded_precision):
        with hardware_scope(Hardware(keras.backend.backend(), "cpu", 1, precision)):
            models.append(trainer.build_compiled_model(make_one_layer_recipe()))
    saved_variables, loaded_variables = (
        [*model.variables, *getattr(model.optimizer, "inner_optimizer", model.optimizer).variables] for model in models
    )
    for index, variable in enumerate(saved_variables):
        variable.assign(np.full(variable.shape, index + 1))
    save_checkpoint(tmp_path / "checkpoint.npz", models[0], TrainingState(step=7))
    assert load_checkpoint(tmp_path / "checkpoint.npz", models[1]).step == 7
    for index, variable in enumerate(loaded_variables):
        assert (variable.numpy() == index + 1).all(), variable.path


def test_run_on_a_drive_resumes_from_the_local_checkpoint_or_else_the_uploaded_one(
    tmp_path, splits, monkeypatch, frequent_checkpoints
):
    directory = tmp_path / "MyDrive/run"
    storage = CheckpointStorage(directory / "checkpoint.npz")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(checkpoint_storage, "DRIVE_UPLOAD_INTERVAL_SECONDS", 0)
        fit_model(splits, directory, epochs=3, callbacks=interrupt_at_epoch(1))
    uploaded_contents = storage.path.read_bytes()
    model, _ = fit_model(splits, directory, epochs=3)
    assert storage.path.read_bytes() == uploaded_contents
    assert checkpoints.CheckpointManager(model, storage.path).state.epoch == 3
    storage.local_path.unlink()  # as on a new machine
    assert checkpoints.CheckpointManager(model, storage.path).state.epoch == 1


def test_checkpoints_on_a_drive_are_emptied_before_they_are_deleted(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint_storage, "DRIVE_UPLOAD_INTERVAL_SECONDS", 0)
    storage = CheckpointStorage(tmp_path / "MyDrive/checkpoint.npz")
    storage.path.parent.mkdir()
    storage.local_path.parent.mkdir(exist_ok=True)
    trash_paths = [tmp_path / "first", tmp_path / "second"]
    for trash_path in trash_paths:
        storage.local_path.write_text(trash_path.name)
        storage.upload_if_due()
        assert storage.path.read_text() == trash_path.name
        trash_path.hardlink_to(storage.path)  # keeps the contents of a deleted file, as the Trash does
    storage.delete()
    assert [path.stat().st_size for path in trash_paths] == [0, 0]
    assert not list(storage.path.parent.iterdir())
    assert not storage.list_checkpoints()
