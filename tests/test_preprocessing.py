"""The preprocessing cache: its key covers everything that determines an entry, and unused entries are evicted."""

import os
import shutil
import time

import grimp
import pytest
from helpers import ROOT

import btseg
from btseg.config.presets import make_recipe
from btseg.config.recipe import RecipeFields
from btseg.data.dataset import find_cases
from btseg.preprocessing.cache import (
    PREPROCESSING_KEYS,
    PREPROCESSING_PACKAGES,
    cache_cases,
    get_cache_path,
    get_or_create_cache_entry,
)

SECONDS_PER_DAY = 24 * 60 * 60


def test_cache_key_covers_every_imported_package():
    graph = grimp.build_graph("btseg", cache_dir=None)
    modules = graph.find_upstream_modules("btseg.preprocessing.cache")
    imported_packages = {module.split(".")[1] for module in modules - {"btseg"}}
    assert "io" in imported_packages
    assert imported_packages - {"errors", "utils", "backend"} <= set(PREPROCESSING_PACKAGES)


@pytest.mark.parametrize(
    ("module_path", "expect_new_key"),
    [("io/raster.py", True), ("data/dataset.py", True), ("preprocessing/new/module.py", True), ("losses.py", False)],
)
def test_cache_key_depends_only_on_preprocessing_source(
    tmp_path, monkeypatch, slice_directory, module_path, expect_new_key
):
    case = find_cases(slice_directory)[0]
    original_path = get_cache_path(case, make_recipe())
    package_copy = shutil.copytree(ROOT / "btseg", tmp_path / "btseg", ignore=shutil.ignore_patterns("weights"))
    (package_copy / module_path).parent.mkdir(exist_ok=True)
    with (package_copy / module_path).open("a") as file:
        file.write("EDITED = True\n")
    monkeypatch.setattr(btseg, "__file__", str(package_copy / "__init__.py"))
    assert (get_cache_path(case, make_recipe()) != original_path) == expect_new_key


def test_cache_key_covers_every_recipe_key_that_preprocessing_reads(
    tmp_path, monkeypatch, slice_directory, volume_directory
):
    monkeypatch.setenv("BTSEG_CACHE", str(tmp_path))
    jobs = [
        (find_cases(slice_directory)[0], make_recipe("fast", size=32)),
        (find_cases(volume_directory)[0], make_recipe("paper-b", "volume", size=32)),
    ]
    accessed_names = set()

    def record_access(recipe, name):
        accessed_names.add(name)
        return object.__getattribute__(recipe, name)

    monkeypatch.setattr(RecipeFields, "__getattribute__", record_access)
    for case, recipe in jobs:
        get_or_create_cache_entry(case, recipe)
    assert accessed_names & set(RecipeFields.model_fields) == PREPROCESSING_KEYS


@pytest.mark.parametrize(("unused_days", "expect_entry"), [(29, True), (31, False)])
def test_cache_evicts_entries_unused_for_30_days(tmp_path, monkeypatch, slice_directory, unused_days, expect_entry):
    monkeypatch.setenv("BTSEG_CACHE", str(tmp_path))
    recipe = make_recipe(size=32)
    unused_case, used_case = find_cases(slice_directory)[:2]
    unused_entry, used_entry = cache_cases([unused_case, used_case], recipe)
    timestamp = time.time() - unused_days * SECONDS_PER_DAY
    for entry in (unused_entry, used_entry):
        os.utime(entry.path, (timestamp, timestamp))
    cache_cases([used_case], recipe)
    assert used_entry.path.exists()
    assert unused_entry.path.exists() == expect_entry
