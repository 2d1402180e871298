"""Constants and functions that several test modules use."""

import json
import re
import socket
import subprocess
import sys
import time
from pathlib import Path

import h5py
import nibabel as nib
import numpy as np

ROOT = Path(__file__).parent.parent
BTSEG = str(Path(sys.executable).with_name("btseg"))
TINY_RECIPE = {"size": 32, "width": 4, "epochs": 2, "batch_size": 8}
CLI_TIMEOUT_SECONDS = 900
POLL_INTERVAL_SECONDS = 0.02


def build_set_arguments(**overrides):
    """Return the `--set KEY=VALUE` arguments for `overrides`."""
    arguments = []
    for key, value in overrides.items():
        arguments += ["--set", f"{key}={value}"]
    return arguments


def run_cli(*arguments, status=0, program=BTSEG, **options):
    """Run `program` in a subprocess, and assert its exit status and that it printed no traceback."""
    command = [program, *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=CLI_TIMEOUT_SECONDS, **options)
    assert result.returncode == status, result.stdout[-3000:] + result.stderr[-3000:]
    assert "Traceback" not in result.stderr, result.stderr
    return result


def start_cli(*arguments, **options):
    """Start btseg in a subprocess, and return it without waiting."""
    return subprocess.Popen([BTSEG, *map(str, arguments)], stdout=subprocess.DEVNULL, **options)


def wait_until(condition, process=None, timeout=300):
    """Poll `condition` until it is true. Fail after `timeout` seconds, or if `process` exits first."""
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {timeout} seconds"
        if process is not None:
            assert process.poll() is None, f"the process exited first, with status {process.returncode}"
        time.sleep(POLL_INTERVAL_SECONDS)


def snapshot_directory(directory):
    """Return the contents and modification time of each visible file under `directory`."""
    paths = [path for path in directory.rglob("[!.]*") if path.is_file()]
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in paths}


def compute_dice(first_mask, second_mask):
    """Return the Dice coefficient of two boolean masks, independently of btseg's implementation."""
    intersection = np.sum(first_mask & second_mask)
    return 2 * intersection / (np.sum(first_mask) + np.sum(second_mask))


def read_voxels(path):
    """Return the array of a NIfTI file, in the file's own axis order."""
    return np.asarray(nib.load(path).dataobj)


def write_mat(path, image, mask, patient="100360", label=1):
    """Write a slice in the layout of the Figshare originals: HDF5 after a 512-byte header, with transposed arrays."""
    with h5py.File(path, "w", userblock_size=512) as file:
        file["cjdata/image"] = image.T.astype(np.int16) * 9  # the originals exceed the 8-bit range
        file["cjdata/tumorMask"] = mask.T.astype(np.uint8)
        file["cjdata/label"] = [[float(label)]]
        file["cjdata/PID"] = np.array([[ord(character)] for character in patient], np.uint16)


def find_free_port():
    """Return a TCP port that is unused on the loopback interface."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def open_isolated_page(browser, width=1300):
    """Return a browser page with its own cookies, and the list of the external URLs that it is blocked from loading."""
    page = browser.new_page(viewport={"width": width, "height": 900})
    blocked_urls = []

    def block_request(route):
        blocked_urls.append(route.request.url)
        route.abort()

    page.route(re.compile(r"^https?://(?!127\.0\.0\.1:)"), block_request)
    return page, blocked_urls


def find_notebooks(directory=ROOT / "nbs"):
    """Return the notebooks under `directory` at any depth, except those in hidden directories."""
    paths = sorted(directory.rglob("*.ipynb"))
    return [path for path in paths if not any(name.startswith(".") for name in path.relative_to(directory).parts)]


def read_cell_sources(path, cell_type=None):
    """Return the source of each cell of a notebook, or of each cell of one `cell_type`."""
    cells = json.loads(path.read_text())["cells"]
    return ["".join(cell["source"]) for cell in cells if cell_type in (None, cell["cell_type"])]
