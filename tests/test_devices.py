"""The choice of backend and device, and runs that change either when they resume."""

import os
import shutil
import subprocess
from types import SimpleNamespace

import pandas as pd
import pytest
from helpers import build_set_arguments, run_cli
from test_stored_runs import INTERRUPTED_RUN_OVERRIDES, RELEASE_DIRECTORY

import btseg
from btseg.backend import Hardware, detect_hardware, import_keras, warn_if_gpu_is_unused
from btseg.utils.files import read_json


def test_backend_chosen_after_import_is_an_error(monkeypatch):
    other_backend = "jax" if import_keras().backend.backend() == "tensorflow" else "tensorflow"
    monkeypatch.setenv("KERAS_BACKEND", other_backend)
    with pytest.raises(btseg.BtsegError, match=f"KERAS_BACKEND is '{other_backend}'.*already imported.*restart"):
        detect_hardware()


@pytest.mark.parametrize(
    "device, visible_devices, listing, expects_warning",
    [
        ("cpu", "0", "GPU 0: Tesla T4", True),
        ("gpu", "0", "GPU 0: Tesla T4", False),
        ("cpu", "-1", "GPU 0: Tesla T4", False),
        ("cpu", "0", "No devices were found", False),
    ],
)
def test_unused_gpu_is_reported(monkeypatch, capsys, device, visible_devices, listing, expects_warning):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.delenv("JAX_PLATFORMS", raising=False)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.setattr(subprocess, "run", lambda *_, **__: SimpleNamespace(returncode=0, stdout=listing))
    warn_if_gpu_is_unused(Hardware("tensorflow", device, 1, "float32"))
    assert ("tensorflow[and-cuda]" in capsys.readouterr().err) == expects_warning


@pytest.mark.slow
def test_tensorflow_run_resumes_on_four_jax_devices_in_float16(tmp_path):
    run_directory = shutil.copytree(RELEASE_DIRECTORY / "interrupted-run", tmp_path / "run")
    env = os.environ | {"KERAS_BACKEND": "jax", "XLA_FLAGS": "--xla_force_host_platform_device_count=4"}
    overrides = build_set_arguments(**INTERRUPTED_RUN_OVERRIDES | {"precision": "mixed_float16"})
    result = run_cli("train", RELEASE_DIRECTORY / "training-data", "--out", run_directory, *overrides, env=env)
    assert "epoch 2, step 3" in result.stdout
    manifest = read_json(run_directory / "recipe.json")
    assert manifest["resumed_on"] == ["jax on 4 × CPU, mixed_float16"]
    assert manifest["recipe"]["precision"] == "mixed_float16"
    expected_losses = pd.read_csv(RELEASE_DIRECTORY / "uninterrupted-history.csv")["loss"]
    pd.testing.assert_series_equal(pd.read_csv(run_directory / "history.csv")["loss"], expected_losses, rtol=0.02)
