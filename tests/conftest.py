"""Fixtures that several test modules use."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import TINY_RECIPE
from hypothesis import settings

import btseg
from btseg.data.phantoms import write_phantom_slices, write_phantom_volumes

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Installations behind a mirror set this timeout to years, which overflows in httpcore2 2.19.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "300"
# JAX takes longer to compile the tests' networks than to train them.
os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"

CONVERGING_RECIPE = TINY_RECIPE | {"size": 48, "width": 8, "learning_rate": 0.01}


@pytest.fixture(scope="session", autouse=True)
def isolated_cache(tmp_path_factory):
    cache_directory = tmp_path_factory.mktemp("cache")
    os.environ["BTSEG_CACHE"] = str(cache_directory)
    yield
    shutil.rmtree(cache_directory)


@pytest.fixture(scope="session")
def real_data_directory():
    if "BTSEG_DATA" not in os.environ:
        pytest.skip("BTSEG_DATA does not name a directory of real scans")
    return Path(os.environ["BTSEG_DATA"])


@pytest.fixture(scope="session")
def brats_directory(real_data_directory, tmp_path_factory):
    directory = tmp_path_factory.mktemp("brats")
    subprocess.run([sys.executable, real_data_directory / "unpack_brats.py", directory], check=True)
    return directory


@pytest.fixture(scope="session")
def slice_directory(tmp_path_factory):
    return write_phantom_slices(tmp_path_factory.mktemp("slices"), patient_count=40, size=64)


@pytest.fixture(scope="session")
def volume_directory(tmp_path_factory):
    return write_phantom_volumes(tmp_path_factory.mktemp("volumes"), patient_count=10)


@pytest.fixture(scope="session")
def slice_run(slice_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("slice-run")
    btseg.train(slice_directory, run_directory, **CONVERGING_RECIPE | {"epochs": 20})
    return run_directory


@pytest.fixture(scope="session")
def volume_run(volume_directory, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("volume-run")
    btseg.train(volume_directory, run_directory, **CONVERGING_RECIPE | {"epochs": 15})
    return run_directory


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    executable = shutil.which("chromium")
    assert executable, "these tests need chromium on the PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=["--disable-quic", "--disable-gpu"])
