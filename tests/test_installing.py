"""An installed copy of the package works outside the checkout."""

import os
import sys

import pytest
from helpers import ROOT, TINY_RECIPE, build_set_arguments, run_cli

from btseg.utils.files import read_json

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_package_runs_outside_checkout(tmp_path, slice_directory, source):
    requirement = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run_cli("-m", "build", "--outdir", tmp_path, ROOT, program=sys.executable)
        (requirement,) = tmp_path.glob("*.whl")
    run_cli("-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", requirement, program=sys.executable)
    # A registered kernel of another environment must not be used: this one fails on start.
    (tmp_path / "kernels/python3").mkdir(parents=True)
    (tmp_path / "kernels/python3/kernel.json").write_text(
        '{"argv": ["false"], "display_name": "", "language": "python"}'
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site"), "JUPYTER_PATH": str(tmp_path)}
    options = {"cwd": tmp_path, "env": environment}

    result = run_cli("-c", "import btseg; print(btseg.__file__)", program=sys.executable, **options)
    assert result.stdout.startswith(str(tmp_path))
    run_cli("demo", **options)
    assert read_json(tmp_path / "btseg-demo/metrics.json")["scores"]["dice"]["mean"] > 0.85
    if source == "wheel":
        run_cli("predict", "btseg-demo/example.png", "--model", "btseg-demo", "--out", "masks", **options)
        run_cli("predict", "btseg-demo/example.png", "--out", "shipped-model-masks", **options)
        overrides = build_set_arguments(**TINY_RECIPE, seeds=1)
        run_cli("study", "paper-a", "--data", slice_directory, "--out", "study", *overrides, **options)
        report = (tmp_path / "study/report.html").read_text(encoding="utf-8")
        for expected_text in ("Small scale", "0.7867", "Gupta", "scaling", "by slice"):
            assert expected_text in report
