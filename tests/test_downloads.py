"""`btseg download` against a local HTTP server."""

import hashlib
import io
import random
import tarfile
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from helpers import write_mat

import btseg
from btseg.cli import main
from btseg.data.download import DATASETS, RemoteFile
from btseg.data.phantoms import generate_phantom_slice

DROPPED_CONNECTION = "dropped"
BYTES_BEFORE_DROP = 2**17


@pytest.fixture
def serve_dataset(monkeypatch):
    """Return a function that serves one file as a data set, and returns the list of requested offsets.

    The first responses are those in `faults`: other content, None for an HTTP 503, or `DROPPED_CONNECTION`.
    """
    responses = []
    offsets = []
    options = {}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            response = responses[min(len(offsets), len(responses) - 1)]
            offsets.append(int(self.headers["Range"].removeprefix("bytes=").removesuffix("-")))
            content = responses[-1] if response == DROPPED_CONNECTION else response
            if content is None:
                self.send_error(503)
                return
            body = content[offsets[-1] :] if options["accepts_ranges"] else content
            if not body:
                self.send_error(416)
                return
            self.send_response(206 if options["accepts_ranges"] else 200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:BYTES_BEFORE_DROP] if response == DROPPED_CONNECTION else body)

    server = HTTPServer(("127.0.0.1", 0), Handler)
    threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
    monkeypatch.setattr("btseg.data.download._RETRY_DELAY_SECONDS", 0)

    def register_dataset(name, filename, content, faults=(), accepts_ranges=True):
        responses[:] = [*faults, content]
        options["accepts_ranges"] = accepts_ranges
        url = f"http://127.0.0.1:{server.server_port}/1"
        monkeypatch.setitem(DATASETS, name, [RemoteFile(filename, url, hashlib.md5(content).hexdigest())])
        return offsets

    yield register_dataset
    server.shutdown()
    server.server_close()


LARGE_CONTENT = random.Random(0).randbytes(7 * BYTES_BEFORE_DROP)


def test_dropped_connections_continue_at_the_last_byte(tmp_path, serve_dataset):
    offsets = serve_dataset("figshare", "part.zip", LARGE_CONTENT, faults=[DROPPED_CONNECTION] * 6)
    btseg.download("figshare", tmp_path)
    assert offsets == list(range(0, len(LARGE_CONTENT), BYTES_BEFORE_DROP))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [LARGE_CONTENT]


@pytest.mark.parametrize("accepts_ranges", [True, False])
def test_second_call_continues_a_failed_download(tmp_path, serve_dataset, accepts_ranges):
    faults = [DROPPED_CONNECTION, None, None, None, None]
    offsets = serve_dataset("figshare", "part.zip", LARGE_CONTENT, faults, accepts_ranges)
    with pytest.raises(btseg.BtsegError, match="503.*run the command again"):
        btseg.download("figshare", tmp_path)
    assert not (tmp_path / "part.zip").exists()
    btseg.download("figshare", tmp_path)
    assert offsets[len(faults) :] == [BYTES_BEFORE_DROP]
    assert (tmp_path / "part.zip").read_bytes() == LARGE_CONTENT


@pytest.mark.parametrize("partial_content", [b"remote", b"xx", b"longer than remote"])
def test_complete_or_corrupt_partial_file_gives_the_remote_content(tmp_path, serve_dataset, partial_content):
    serve_dataset("figshare", "cvind.mat", b"remote")
    (tmp_path / ".cvind.mat.partial").write_bytes(partial_content)
    btseg.download("figshare", tmp_path)
    assert (tmp_path / "cvind.mat").read_bytes() == b"remote"


def test_download_retries_verifies_and_skips_existing_files(tmp_path, serve_dataset):
    write_mat(tmp_path / "1.mat", *generate_phantom_slice())
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.write(tmp_path / "1.mat", "1.mat")
    requests = serve_dataset("figshare", "part.zip", content.getvalue(), faults=[None, b"corrupt"])
    for _ in range(2):
        assert main(["download", "figshare", str(tmp_path / "new/data")]) == 0
    report = btseg.check(tmp_path / "new/data")
    assert len(requests) == 3
    assert len(report.cases) == 1
    assert not report.problems


def test_persistent_checksum_mismatch_leaves_no_file(tmp_path, serve_dataset):
    serve_dataset("figshare", "part.zip", b"expected", faults=[b"corrupt"] * 9)
    with pytest.raises(btseg.BtsegError, match="part.zip: could not be fetched.*MD5"):
        btseg.download("figshare", tmp_path)
    assert not list(tmp_path.iterdir())


def test_existing_file_is_not_overwritten(tmp_path, serve_dataset):
    serve_dataset("figshare", "cvind.mat", b"remote")
    (tmp_path / "cvind.mat").write_text("local")
    with pytest.raises(btseg.BtsegError, match="wrong checksum"):
        btseg.download("figshare", tmp_path)
    assert (tmp_path / "cvind.mat").read_text() == "local"


def test_tar_archive_is_unpacked_once(tmp_path, serve_dataset, volume_directory):
    with tarfile.open(fileobj=(content := io.BytesIO()), mode="w") as archive:
        archive.add(volume_directory, "Task01")
    requests = serve_dataset("decathlon", "Task01.tar", content.getvalue())
    btseg.download("decathlon", tmp_path)
    (tmp_path / "Task01.tar").unlink()
    btseg.download("decathlon", tmp_path)
    assert len(requests) == 1
    assert len(btseg.check(tmp_path).cases) == 10
