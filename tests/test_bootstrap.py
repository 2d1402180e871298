"""bootstrap.py finds a supported Python, whichever one started it."""

import runpy
import sys

import pytest
from helpers import ROOT

find_interpreter = runpy.run_path(str(ROOT / "bootstrap.py"))["find_interpreter"]


def test_supported_interpreter_is_used():
    assert find_interpreter() == sys.executable


@pytest.mark.parametrize("version", [(3, 11, 7), (3, 15, 1)])
def test_unsupported_interpreter_searches_path_for_pinned_version(tmp_path, monkeypatch, version):
    monkeypatch.setenv("PATH", str(tmp_path))
    with monkeypatch.context() as patch:
        patch.setattr(sys, "version_info", version)
        with pytest.raises(SystemExit, match="Install python3.14"):
            find_interpreter()
        (tmp_path / "python3.14").touch(0o755)
        assert find_interpreter() == str(tmp_path / "python3.14")
