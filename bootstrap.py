"""Install btseg in .venv, then run the demo or the tests: python3 bootstrap.py demo|test [ARGUMENT...]"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV_DIRECTORY = ROOT / ".venv"
SCRIPTS_DIRECTORY = VENV_DIRECTORY / ("Scripts" if os.name == "nt" else "bin")
SUPPORTED_VERSIONS = ((3, 13), (3, 14))
# For each task, the pip requirement that it needs and the command that it runs.
TASKS = {"demo": (".", ["btseg", "demo"]), "test": (".[dev]", ["pytest", "-n", "2", "--dist", "loadfile"])}


def find_interpreter() -> str:
    """Return a supported Python: the current one, or else the one that .python-version names."""
    if sys.version_info[:2] in SUPPORTED_VERSIONS:
        return sys.executable
    name = "python" + (ROOT / ".python-version").read_text().strip()
    executable = shutil.which(name)
    if executable is None:
        sys.exit(f"btseg needs Python 3.13 or 3.14. Install {name}, and run this again.")
    return executable


def install_requirement(requirement: str, stamp_path: Path) -> None:
    """Install `requirement` in the virtual environment, unless `stamp_path` is a copy of the current pyproject.toml."""
    pyproject = (ROOT / "pyproject.toml").read_bytes()
    if stamp_path.exists() and stamp_path.read_bytes() == pyproject:
        return
    has_pip = any(SCRIPTS_DIRECTORY.glob("pip*"))
    if not has_pip and subprocess.call([find_interpreter(), "-m", "venv", VENV_DIRECTORY], cwd=ROOT) != 0:
        sys.exit(f"{VENV_DIRECTORY} could not be created; Python's message is above.")
    print(f"Installing into {VENV_DIRECTORY}. The first time takes a few minutes.", flush=True)
    python = SCRIPTS_DIRECTORY / "python"
    if subprocess.call([python, "-m", "pip", "install", "--quiet", "--editable", requirement], cwd=ROOT) != 0:
        sys.exit("The installation failed; pip's message is above.")
    stamp_path.write_bytes(pyproject)


def main(task: str = "", *arguments: str) -> int:
    """Install what `task` needs, run it with `arguments`, and return its exit status."""
    if task not in TASKS:
        sys.exit(__doc__)
    requirement, (program, *task_arguments) = TASKS[task]
    install_requirement(requirement, VENV_DIRECTORY / f"installed-for-{task}")
    working_directory = ROOT if task == "test" else None
    return subprocess.call([SCRIPTS_DIRECTORY / program, *task_arguments, *arguments], cwd=working_directory)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
