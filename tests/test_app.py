"""End-to-end tests of the app in headless Chromium."""

import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import partial

import numpy as np
import psutil
import pytest
from helpers import BTSEG, find_free_port, open_isolated_page, read_voxels, run_cli, wait_until
from PIL import Image
from playwright.sync_api import expect

from btseg.data.phantoms import generate_phantom_slice
from btseg.webapp.examples import SLICE_EXAMPLES

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("app")]
expect.set_options(timeout=90_000)

PATIENT = SLICE_EXAMPLES["Phantom slice 1"].patient  # a phantom that the shipped model segments
STALE_UPDATE_WAIT_MS = 3000
CREATE_DATA_TRANSFER = """([bytes, name]) => {
  const transfer = new DataTransfer();
  transfer.items.add(new File([new Uint8Array(bytes)], name));
  return transfer;
}"""

# The CLI, except that a scan is not segmented while a file `<scan's file name>.hold` exists in the working directory.
GATED_CLI = """
import sys, time
from pathlib import Path
from btseg.cli import main
from btseg.webapp import request

segment_upload = request.segment_upload

def segment_when_released(scan_paths, *arguments):
    name = Path(scan_paths[0]).name
    Path(f"{name}.started").touch()
    while Path(f"{name}.hold").exists():
        time.sleep(0.05)
    view = segment_upload(scan_paths, *arguments)
    Path(f"{name}.finished").touch()
    return view

request.segment_upload = segment_when_released
sys.exit(main())
"""


@contextmanager
def serve_app(temp_directory, *arguments, program=(BTSEG,)):
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*program, "app", "--port", str(port), *arguments]
    environment = os.environ | {"TMPDIR": str(temp_directory)}
    process = subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment, cwd=temp_directory)
    try:
        assert url in process.stdout.readline()
        yield process, url
    finally:
        process.kill()


@pytest.fixture(scope="module")
def server_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("app")


@pytest.fixture(scope="module")
def app_url(server_directory):
    with serve_app(server_directory, program=(sys.executable, "-c", GATED_CLI)) as (_, url):
        yield url


@pytest.fixture
def page(browser, app_url):
    page, blocked_urls = open_isolated_page(browser)
    page.goto(app_url)
    yield page
    page.close()
    assert not blocked_urls


def write_phantom(path, size=256):
    image, mask = generate_phantom_slice(PATIENT, size=size)
    mask_path = path.with_name(f"truth of {path.name}")
    Image.fromarray(image).save(path)
    Image.fromarray(mask).save(mask_path)
    return path, mask_path


def upload_files(page, element_id, files):
    page.locator(f"#{element_id} input[type=file]").first.set_input_files(files)


def drop_file(page, selector, path):
    transfer = page.evaluate_handle(CREATE_DATA_TRANSFER, [list(path.read_bytes()), path.name])
    page.locator(selector).dispatch_event("drop", {"dataTransfer": transfer})


def clear_scan(page):
    page.locator("#scan").get_by_role("button", name="Clear").click()


def expect_result_text(page, pattern):
    expect(page.locator("#result textarea")).to_have_value(re.compile(pattern))


def expect_no_result(page):
    expect(page.locator("#mask")).to_be_disabled()
    expect(page.locator("#prediction img")).to_be_hidden()


def expect_new_image(page, plane, action):
    image = page.locator(f"#{plane} img")
    initial_url = image.get_attribute("src")
    action()
    expect(image).not_to_have_attribute("src", initial_url)


def download_mask(page):
    with page.expect_download() as download_info:
        page.locator("#mask").click()
    return download_info.value


def test_16_bit_slice_gets_the_cli_mask_and_scores(page, tmp_path):
    image, ground_truth = generate_phantom_slice(PATIENT, size=256)
    deep_image = image.astype(np.uint16) * 3 + 1000  # all white if clipped to 8 bits
    Image.fromarray(deep_image).save(tmp_path / "deep.png")
    Image.fromarray(ground_truth).save(tmp_path / "any name.png")
    run_cli("predict", tmp_path / "deep.png", "--out", tmp_path / "out")
    upload_files(page, "scan", tmp_path / "deep.png")
    expect_result_text(page, r"Type: \w+ \(probability [\d.]+\)\nTumour \(green\): [1-9]")
    expect(page.locator("#prediction img")).to_be_visible()
    assert download_mask(page).path().read_bytes() == (tmp_path / "out/deep.png").read_bytes()
    upload_files(page, "truth", tmp_path / "any name.png")
    expect_result_text(page, r"Dice 0\.\d+")
    expect(page.get_by_text("Not for diagnosis")).to_be_visible()


def test_volume_has_three_planes_and_the_cli_mask(page, volume_directory, tmp_path):
    case_directory = volume_directory / "HGG/Phantom_000"
    run_cli("predict", case_directory, "--out", tmp_path)
    upload_files(page, "scan", sorted(case_directory.iterdir()))
    expect_result_text(page, r"Whole tumour \(green \+ red \+ yellow\): [\d.]+ ml\n +Dice")
    expect(page.locator("#legend")).to_contain_text("Necrotic")
    expect(page.locator("#scan")).to_contain_text("flair: Phantom_000_flair.nii.gz")
    expect_new_image(page, "axial", page.locator("#sequence").get_by_label("t1ce").check)
    expect_new_image(page, "axial", partial(page.get_by_label("range slider for Overlay opacity").fill, "1"))
    for plane in ("axial", "coronal", "sagittal"):
        expect_new_image(page, plane, partial(page.get_by_label(f"range slider for {plane} slice").fill, "1"))

    last_index = page.get_by_label("range slider for axial slice").get_attribute("max")
    number_field = page.get_by_label("number input for axial slice")
    for text, expected_index in (("999", last_index), ("4.2", "4"), ("-3", "0"), ("12", "12")):
        number_field.fill(text)
        expect(page.locator("#axial")).to_contain_text(re.compile(rf"Axial {expected_index}\b"))
        expect(number_field).to_have_value(expected_index)
    number_field.clear()
    number_field.blur()
    expect(number_field).to_have_value("0")
    expect(page.locator("#axial")).to_contain_text("Axial 0")

    download = download_mask(page)
    download.save_as(tmp_path / "downloaded.nii.gz")
    assert download.suggested_filename == "Phantom_000.nii.gz"
    assert np.array_equal(read_voxels(tmp_path / "downloaded.nii.gz"), read_voxels(tmp_path / "Phantom_000.nii.gz"))


def test_unreadable_file_shows_escaped_error_and_clears_previous_result(page):
    page.get_by_role("button", name="Phantom slice 1").click()
    expect_result_text(page, "Case: phantom-1")
    clear_scan(page)
    upload_files(page, "scan", {"name": "<b>x**y**.png", "mimeType": "image/png", "buffer": b"not an image"})
    expect_result_text(page, r"^[^/]*x.*y.*\.png: cannot be read [^/]*$")
    expect_no_result(page)
    assert page.locator("#result b, #scan b").count() == 0
    expect(page.locator("#result")).to_contain_text("Error")
    expect(page.locator("#result")).to_have_css("border-top-color", "rgb(198, 40, 40)")
    upload_files(page, "scan", {"name": ".scan..v2.png", "mimeType": "image/png", "buffer": b"not an image"})
    expect_result_text(page, r"^scan\.\.v2\.png: cannot be read")
    page.get_by_role("button", name="Phantom slice 1").click()
    expect_result_text(page, "Case: phantom-1")
    expect(page.locator("#result")).not_to_have_class(re.compile("is-error"))


def test_drop_on_a_filled_box_replaces_the_scan_and_deletes_its_files(page, server_directory, tmp_path):
    first_path, first_mask_path = write_phantom(tmp_path / "first.png")
    second_path, _ = write_phantom(tmp_path / "second.png")
    upload_files(page, "truth", first_mask_path)
    expect(page.locator("#truth")).to_contain_text("truth of first")
    upload_files(page, "scan", first_path)
    expect_result_text(page, r"Case: first[\s\S]*Dice")
    drop_file(page, "#scan .file-list li", second_path)
    expect_result_text(page, "Case: second")
    assert "Dice" not in page.locator("#result textarea").input_value()
    expect(page.locator("#truth")).not_to_contain_text("truth of first")
    wait_until(lambda: not list(server_directory.rglob("*first.png")), timeout=10)
    drop_file(page, "#scan button:has(input[type=file])", first_path)
    expect_result_text(page, "Case: first")


def test_result_scrolls_into_view_on_a_phone(page, tmp_path):
    page.set_viewport_size({"width": 375, "height": 667})
    expect(page.locator("#result")).not_to_be_in_viewport()
    upload_files(page, "scan", write_phantom(tmp_path / ".phone.png")[0])
    expect_result_text(page, "Case: phone")
    expect(page.locator("#mask")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 375


def test_previous_result_is_removed_while_the_next_is_computed(page, server_directory):
    page.get_by_role("button", name="Phantom slice 1").click()
    expect_result_text(page, "Case: phantom-1")
    hold_path = server_directory / "phantom-2.png.hold"
    hold_path.touch()
    page.get_by_role("button", name="Phantom slice 2").click()
    expect_result_text(page, "^Segmenting")
    expect_no_result(page)
    hold_path.unlink()
    expect_result_text(page, "Case: phantom-2")
    assert download_mask(page).suggested_filename == "phantom-2.png"


@pytest.mark.parametrize("is_newer_finished", [True, False])
def test_slow_request_does_not_overwrite_a_newer_one(page, server_directory, tmp_path, is_newer_finished):
    older_path, _ = write_phantom(tmp_path / f"older-{is_newer_finished}.png")
    newer_path, _ = write_phantom(tmp_path / f"newer-{is_newer_finished}.png")
    older_hold_path = server_directory / f"{older_path.name}.hold"
    newer_hold_path = server_directory / f"{newer_path.name}.hold"
    older_hold_path.touch()
    if not is_newer_finished:
        newer_hold_path.touch()
    expected_pattern = "^Case: newer" if is_newer_finished else "^Segmenting"

    def wait_for_marker(name):
        def has_marker():
            page.wait_for_timeout(20)  # Playwright routes the page's requests only during its own calls
            return (server_directory / name).exists()

        wait_until(has_marker)

    upload_files(page, "scan", older_path)
    wait_for_marker(f"{older_path.name}.started")
    clear_scan(page)
    upload_files(page, "scan", newer_path)
    wait_for_marker(f"{newer_path.name}.started")
    expect_result_text(page, expected_pattern)

    older_hold_path.unlink()
    wait_for_marker(f"{older_path.name}.finished")
    page.wait_for_timeout(STALE_UPDATE_WAIT_MS)
    assert re.search(expected_pattern, page.locator("#result textarea").input_value())
    assert page.locator("#mask").is_enabled() == is_newer_finished

    newer_hold_path.unlink(missing_ok=True)
    expect_result_text(page, "^Case: newer")
    assert download_mask(page).suggested_filename == newer_path.name


def test_image_without_a_head_gets_a_note_and_an_empty_mask(page, tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (200, 200), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "noise.png")
    upload_files(page, "scan", tmp_path / "noise.png")
    expect_result_text(page, "^Case: noise\nThis image is not a head scan[^\n]*$")
    assert not np.asarray(Image.open(download_mask(page).path())).any()


def test_oversized_file_is_rejected(page, tmp_path):
    with (tmp_path / "huge.png").open("wb") as file:
        file.truncate(2**30 + 2**20)
    upload_files(page, "scan", tmp_path / "huge.png")
    expect(page.get_by_text(re.compile("exceed.*size|size.*exceed", re.I)).first).to_be_visible()


def test_sessions_with_the_same_filename_keep_separate_results(page, browser, app_url, tmp_path):
    other_page, _ = open_isolated_page(browser)
    other_page.goto(app_url)
    for session_page, size in ((page, 200), (other_page, 300)):
        (tmp_path / str(size)).mkdir()
        scan_path, _ = write_phantom(tmp_path / f"{size}/scan.png", size)
        expect(session_page.locator("#result textarea")).to_have_value("")
        upload_files(session_page, "scan", scan_path)
        expect_result_text(session_page, "Case: scan")
    widths = [Image.open(download_mask(session_page).path()).width for session_page in (page, other_page)]
    other_page.close()
    assert widths == [200, 300]


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
def test_custom_run_is_served_on_loopback_and_uploads_are_deleted(
    browser, slice_directory, slice_run, tmp_path, stop_signal
):
    temp_directory = tmp_path / "tmp"
    temp_directory.mkdir()
    run_cli("predict", slice_directory / "images/1.png", "--out", tmp_path / "out", "--model", slice_run)
    with serve_app(temp_directory, "--model", slice_run) as (process, url):
        page, _ = open_isolated_page(browser)
        page.goto(url)
        upload_files(page, "scan", slice_directory / "images/1.png")
        expect_result_text(page, "Case: 1")
        assert download_mask(page).path().read_bytes() == (tmp_path / "out/1.png").read_bytes()
        connections = psutil.Process(process.pid).net_connections()
        endpoints = [endpoint for connection in connections for endpoint in (connection.laddr, connection.raddr)]
        assert {endpoint.ip for endpoint in endpoints if endpoint} == {"127.0.0.1"}
        assert list(temp_directory.rglob("1.png"))
        process.send_signal(stop_signal)
        assert process.wait(60) == 0
        page.close()
    assert not list(temp_directory.rglob("*.png"))
    assert not list(temp_directory.glob("btseg-app-*"))


def test_port_in_use_is_reported():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "is not free" in run_cli("app", "--port", listener.getsockname()[1], status=1).stderr


def test_app_is_inline_in_a_notebook_and_closes(tmp_path):
    import nbformat

    sources = [f"import btseg\npage = btseg.app({find_free_port()})", "page.close()"]
    cells = [nbformat.v4.new_code_cell(source) for source in sources]
    nbformat.write(nbformat.v4.new_notebook(cells=cells), tmp_path / "in.ipynb")
    (tmp_path / "tmp").mkdir()
    arguments = ["-m", "papermill", "-k", "python3", "-l", "python", "in.ipynb", "out.ipynb"]
    run_cli(*arguments, program=sys.executable, cwd=tmp_path, env=os.environ | {"TMPDIR": str(tmp_path / "tmp")})
    assert "<iframe" in (tmp_path / "out.ipynb").read_text()
    assert not list(tmp_path.glob("tmp/btseg-app-*"))
