"""Runs with a user's network: their signature, and prediction without the user's code."""

import shutil

import numpy as np
import pandas as pd
import pytest
from helpers import run_cli

import btseg
from btseg.backend import import_keras
from btseg.config.presets import make_recipe
from btseg.data.dataset import find_cases
from btseg.data.phantoms import write_phantom_slices
from btseg.model.unet import build_model
from btseg.runs.onnx_export import write_onnx_model
from btseg.runs.onnx_runtime import OnnxModel
from btseg.runs.run_directory import TRUST_VARIABLE, RunDirectory, open_run
from btseg.training.fine_tuning import transfer_weights
from btseg.training.planning import plan_run
from btseg.utils.files import read_json

keras = import_keras()
OVERRIDES = {"size": 16, "epochs": 1, "batch_size": 4, "type_head": False, "precision": "float32"}
NETWORK_SOURCE = """
from pathlib import Path

import keras

Path(__file__).with_name("imported").touch()


class Gate(keras.layers.Layer):
    def __init__(self):
        super().__init__()
        self.convolution = keras.layers.Conv2D(1, 1)

    def call(self, features):
        return features * keras.ops.sigmoid(self.convolution(features))


class Scale(keras.layers.Layer):
    def build(self, input_shape):
        self.factor = self.add_weight(shape=(), initializer="ones")

    def call(self, features):
        return features * self.factor


def build_gated(images):
    return Gate()(keras.layers.Conv2D(2, 3, padding="same", activation="relu")(images))


def build_scaled(images):
    return Scale()(keras.layers.Conv2D(2, 3, padding="same")(images))
"""


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with `network.py`, a data set `data`, and the finished run `run` of `build_gated`."""
    directory = tmp_path_factory.mktemp("project")
    (directory / "network.py").write_text(NETWORK_SOURCE)
    write_phantom_slices(directory / "data", patient_count=6, size=32)
    btseg.train(directory / "data", directory / "run", network=f"{directory}/network.py:build_gated", **OVERRIDES)
    return directory


def test_run_records_its_code_and_refuses_an_edited_version(tmp_path, project):
    manifest = read_json(project / "run/recipe.json")
    assert NETWORK_SOURCE in manifest["component_sources"]["network.py:build_gated"]
    assert str(project) not in str(manifest)
    moved_path = tmp_path / "network.py"
    overrides = OVERRIDES | {"network": f"{moved_path}:build_gated"}
    moved_path.write_text(NETWORK_SOURCE)
    assert btseg.train(project / "data", project / "run", **overrides) == read_json(project / "run/metrics.json")
    moved_path.write_text(NETWORK_SOURCE.replace("relu", "tanh"))
    with pytest.raises(btseg.BtsegError, match="different job.*network.py:build_gated"):
        btseg.train(project / "data", project / "run", **overrides)


@pytest.mark.parametrize("model_format", ["onnx", pytest.param("keras", marks=pytest.mark.slow)])
def test_fresh_process_predicts_without_importing_the_code(tmp_path, project, model_format):
    run_directory = shutil.copytree(project / "run", tmp_path / "run")
    assert isinstance(open_run(run_directory).inference_model, OnnxModel)
    if model_format == "keras":
        (run_directory / "model.onnx").unlink()
    (tmp_path / "network.py").write_text(NETWORK_SOURCE)
    run_cli("predict", project / "data/images/1.png", "--out", "masks", "--model", "run", cwd=tmp_path)
    assert (tmp_path / "masks/1.png").exists()
    assert not (tmp_path / "imported").exists()


def test_fine_tuning_takes_the_network_only_from_the_user(tmp_path, project):
    cases = find_cases(project / "data")
    overrides = {"init_from": project / "run"}
    with pytest.raises(btseg.BtsegError, match="never imported.*set network"):
        plan_run("fast", cases, overrides, RunDirectory(tmp_path))
    overrides["network"] = f"{project}/network.py:build_gated"
    recipe = plan_run("fast", cases, overrides, RunDirectory(tmp_path))
    source = open_run(project / "run")
    model = build_model(recipe)
    transfer_weights(source, model, recipe, ())
    images = np.random.default_rng(0).normal(size=(1, 16, 16, 1)).astype("float32")
    np.testing.assert_allclose(model(images), source.inference_model.predict_on_batch(images)[0], atol=1e-4)

    other_recipe = recipe.model_copy(update={"network": f"{project}/network.py:build_scaled"})
    with pytest.raises(btseg.BtsegError, match="another architecture"):
        transfer_weights(source, build_model(other_recipe), other_recipe, ())


def test_export_that_changes_the_logits_is_refused(tmp_path, project):
    def build_clipped(images):
        return keras.layers.Conv2D(2, 3, padding="same")(keras.layers.ReLU(max_value=0.1)(images))

    run = open_run(shutil.copytree(project / "run", tmp_path / "run"))
    run.directory.onnx_model_path.unlink()
    build_model(make_recipe(network=build_clipped, **OVERRIDES)).save(run.directory.keras_model_path)
    with pytest.raises(btseg.BtsegError, match="other logits"):
        write_onnx_model(run)
    assert not run.directory.onnx_model_path.exists()


@pytest.mark.slow
def test_network_that_needs_its_code_is_opened_only_on_request(tmp_path, project, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    code_path = tmp_path / "network.py"
    code_path.write_text(NETWORK_SOURCE)
    btseg.train(project / "data", "run", network="network.py:build_scaled", **OVERRIDES)
    assert TRUST_VARIABLE in capsys.readouterr().err
    with pytest.raises(btseg.BtsegError, match=f"{TRUST_VARIABLE}=1"):
        btseg.predict(project / "data", "refused", "run")

    monkeypatch.setenv(TRUST_VARIABLE, "1")
    btseg.predict(project / "data", "masks", "run")
    assert len(pd.read_csv("masks/predictions.csv")) == len(find_cases(project / "data"))
    (factor,) = (weights for weights in open_run("run").keras_model.get_weights() if weights.ndim == 0)
    assert factor != 1
    code_path.write_text(NETWORK_SOURCE.replace("* self.factor", "/ self.factor"))
    with pytest.raises(btseg.BtsegError, match="has been edited"):
        btseg.predict(project / "data", "edited", "run")
