"""The chapters and topics have the parts that a student needs, and run wherever a student opens them."""

import json
import os
import re
import shutil
import sys
import venv

import pytest
from helpers import ROOT, find_notebooks, read_cell_sources, run_cli

NOTEBOOKS_DIRECTORY = ROOT / "nbs"
NOTEBOOKS = [path.relative_to(NOTEBOOKS_DIRECTORY).as_posix() for path in find_notebooks()]
CHAPTERS = [name for name in NOTEBOOKS if "/" not in name]
LESSONS = CHAPTERS + [name for name in NOTEBOOKS if name.startswith("topics/")]
COLAB_STUDY_PAGE = "howto/colab.ipynb"
SETUP_CELL = read_cell_sources(NOTEBOOKS_DIRECTORY / "04_losses.ipynb")[2]
STANDALONE_NOTEBOOKS = [name for name in NOTEBOOKS if SETUP_CELL in read_cell_sources(NOTEBOOKS_DIRECTORY / name)]
# 06_training only passes its data to `train`, which other tests run on real scans.
REAL_DATA_LESSONS = [name for name in CHAPTERS if name != "06_training.ipynb"]
REAL_DATA_LESSONS += [
    f"topics/{topic}.ipynb" for topic in ("splits", "paper_b_pipeline", "paper_b_dice", "prediction", "uncertainty")
]
BLOCK_NETWORK_MODULE = """
import sys

def block_external_hosts(event, arguments):
    host = arguments[0] if event == "socket.getaddrinfo" else arguments[1][0] if event == "socket.connect" else None
    if isinstance(host, str) and len(host) > 1 and host not in ("127.0.0.1", "localhost", "::1"):
        raise OSError(f"network access is blocked: {host}")

sys.addaudithook(block_external_hosts)
"""


@pytest.mark.parametrize("name", sorted({*LESSONS, *STANDALONE_NOTEBOOKS}))
def test_notebook_starts_with_badge_and_setup_cell(name):
    _, badge_cell, setup_cell, *_ = read_cell_sources(NOTEBOOKS_DIRECTORY / name)
    assert "colab-badge.svg" in badge_cell
    assert "%pip install" in setup_cell
    assert setup_cell == SETUP_CELL


@pytest.mark.parametrize("name", LESSONS)
def test_lesson_has_objectives_data_cell_and_summary(name):
    cells = read_cell_sources(NOTEBOOKS_DIRECTORY / name)
    objectives = cells[3]
    assert objectives.startswith("**You will learn**")
    assert re.search(r"section|future\s+work", objectives, re.IGNORECASE)
    assert any(re.search(r"^(DATA|data) = None", cell, re.MULTILINE) for cell in cells)
    assert any(re.search(r"^## Summary", cell, re.MULTILINE) for cell in cells)


@pytest.mark.parametrize("name", LESSONS)
def test_lesson_has_exercises_with_folded_solutions(name):
    cells = read_cell_sources(NOTEBOOKS_DIRECTORY / name)
    exercise_indices = [index for index, cell in enumerate(cells) if re.search(r"^\*\*\d\.\*\* ", cell, re.MULTILINE)]
    assert len(exercise_indices) in (2, 3)
    for index in exercise_indices:
        solution = cells[index + 1]
        assert "#| code-fold: true" in solution
        assert "assert" in solution


@pytest.mark.parametrize("name", LESSONS)
def test_only_chapters_export_code(name):
    code = "\n".join(read_cell_sources(NOTEBOOKS_DIRECTORY / name, "code"))
    assert ("#| default_exp" in code) == (name in CHAPTERS)


@pytest.fixture(scope="module")
def wheel_environment(tmp_path_factory):
    """The bin directory of a virtual environment with the built wheel and its requirements, and no network access."""
    directory = tmp_path_factory.mktemp("wheel-environment")
    run_cli("-m", "build", "--wheel", "--outdir", directory, ROOT, program=sys.executable)
    (wheel,) = directory.glob("*.whl")
    venv.create(directory / "venv", symlinks=True)
    run_cli(
        "-m", "pip", "--python", directory / "venv/bin/python", "install", f"{wheel}[survival]", program=sys.executable
    )
    (site_packages,) = directory.glob("venv/lib/*/site-packages")
    (site_packages / "block_network.py").write_text(BLOCK_NETWORK_MODULE)
    (site_packages / "block_network.pth").write_text("import block_network\n")
    yield directory / "venv/bin"
    shutil.rmtree(directory)


def assert_notebook_runs(bin_directory, notebook_json, working_directory):
    (working_directory / "notebook.ipynb").write_text(notebook_json, encoding="utf-8")
    environment = os.environ | {"PATH": f"{bin_directory}{os.pathsep}{os.environ['PATH']}"}
    papermill = bin_directory / "papermill"
    run_cli("notebook.ipynb", "executed.ipynb", program=papermill, cwd=working_directory, env=environment)
    cells = json.loads((working_directory / "executed.ipynb").read_bytes())["cells"]
    assert all(cell["execution_count"] for cell in cells if cell["cell_type"] == "code")


@pytest.mark.slow
@pytest.mark.xdist_group("wheel_environment")
@pytest.mark.parametrize("name", STANDALONE_NOTEBOOKS)
def test_notebook_runs_from_wheel_in_empty_directory(wheel_environment, tmp_path, name):
    assert_notebook_runs(wheel_environment, (NOTEBOOKS_DIRECTORY / name).read_text(encoding="utf-8"), tmp_path)


@pytest.mark.slow
@pytest.mark.xdist_group("wheel_environment")
@pytest.mark.parametrize("name", REAL_DATA_LESSONS)
def test_lesson_runs_on_real_scans(wheel_environment, real_data_directory, tmp_path, name):
    notebook_json = (NOTEBOOKS_DIRECTORY / name).read_text(encoding="utf-8")
    data_line = re.search(r'"DATA = None.*', notebook_json)[0]
    data_directory = real_data_directory / ("brats2018-original" if "BraTS" in data_line else "figshare")
    notebook_json = notebook_json.replace('"DATA = None', f"\"DATA = '{data_directory}'")
    assert_notebook_runs(wheel_environment, notebook_json, tmp_path)


@pytest.fixture(scope="module")
def published_directory(tmp_path_factory):
    """A copy of nbs/ on which set_repository.py has run twice, as it does for a fork of a published repository."""
    directory = shutil.copytree(NOTEBOOKS_DIRECTORY, tmp_path_factory.mktemp("repository") / "nbs", symlinks=True)
    for repository in ("first/name", "owner/btseg"):
        run_cli(ROOT / ".ci/set_repository.py", repository, directory, program=sys.executable)
    return directory


def test_set_repository_points_every_badge_at_its_own_notebook(published_directory):
    badge_targets = {}
    for name in NOTEBOOKS:
        markdown = "\n".join(read_cell_sources(published_directory / name, "markdown"))
        if targets := re.findall(r"colab-badge\.svg\)\]\(([^)]*)\)", markdown):
            badge_targets[name] = targets
    base_url = "https://colab.research.google.com/github/owner/btseg/blob/main/nbs"
    expected_names = [*LESSONS, *STANDALONE_NOTEBOOKS, COLAB_STUDY_PAGE]
    assert badge_targets == {name: [f"{base_url}/{name}"] for name in expected_names}


def test_set_repository_sets_installation_source(published_directory):
    for name in STANDALONE_NOTEBOOKS:
        assert 'SOURCE = "git+https://github.com/owner/btseg"' in read_cell_sources(published_directory / name)[2]
    colab_code = "\n".join(read_cell_sources(published_directory / COLAB_STUDY_PAGE, "code"))
    assert 'REPOSITORY = "https://github.com/owner/btseg"' in colab_code
