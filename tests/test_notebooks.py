"""Every notebook runs, with the assertions in its cells, and has the structure that nbdev and papermill need."""

import json
import multiprocessing
import os
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor

import nbclient
import nbformat
import pytest
from helpers import ROOT, find_notebooks, read_cell_sources
from nbdev.test import test_nb as run_notebook_cells

NOTEBOOKS = [path.relative_to(ROOT / "nbs").as_posix() for path in find_notebooks()]
SOURCE_NOTEBOOKS = [name for name in NOTEBOOKS if name.startswith("src/")]
# These train networks. The slow tests in test_course.py run them from the wheel.
TRAINING_TOPICS = [
    f"topics/{topic}.ipynb" for topic in ("studies", "transfer_learning", "own_experiment", "other_organs", "synthesis")
]
GENERATED_PAGES = ["reference/api.ipynb", "reference/recipes.ipynb", "results/index.ipynb", "results/models.ipynb"]


def set_temporary_directory(path):
    tempfile.tempdir = path


@pytest.fixture(scope="module")
def executor(tmp_path_factory):
    """One subprocess, in which the notebooks import each library once and cannot change pytest's state."""
    temporary_directory = str(tmp_path_factory.mktemp("notebooks"))
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), set_temporary_directory, (temporary_directory,)
    ) as pool:
        yield pool
        pool.submit(os._exit, 0)  # a normal exit takes minutes after so many models


@pytest.mark.parametrize("name", [name for name in NOTEBOOKS if name not in TRAINING_TOPICS])
def test_notebook_runs(executor, name):
    passed, _ = executor.submit(run_notebook_cells, ROOT / "nbs" / name).result()
    assert passed


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_first_cell_contains_only_title_and_summary(name):
    """nbdev omits anything else in that cell from the site."""
    first_cell = read_cell_sources(ROOT / "nbs" / name)[0]
    assert [line[:2] for line in first_cell.splitlines()] == ["# ", "", "> "]


@pytest.mark.parametrize("name", SOURCE_NOTEBOOKS)
def test_source_notebook_is_named_after_its_module(name):
    code = "\n".join(read_cell_sources(ROOT / "nbs" / name, "code"))
    expected_module = re.sub(r"\bpackage$", "__init__", name.removeprefix("src/").removesuffix(".ipynb"))
    assert re.findall(r"^#\| default_exp (\S+)", code, re.MULTILINE) == [expected_module.replace("/", ".")]


def test_training_notebook_has_one_parameters_cell():
    cells = json.loads((ROOT / "nbs/06_training.ipynb").read_bytes())["cells"]
    assert sum("parameters" in cell["metadata"].get("tags", []) for cell in cells) == 1


def get_markdown_outputs(notebook):
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    return [output.data["text/markdown"] for output in outputs if "text/markdown" in output.get("data", {})]


@pytest.mark.parametrize("name", GENERATED_PAGES)
def test_generated_page_is_up_to_date(name):
    """The site shows stored outputs. If this fails, run the notebook again."""
    path = ROOT / "nbs" / name
    notebook = nbformat.read(path, 4)
    stored_outputs = get_markdown_outputs(notebook)
    assert stored_outputs
    nbclient.execute(notebook, cwd=path.parent)
    assert get_markdown_outputs(notebook) == stored_outputs
