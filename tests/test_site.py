"""The built site: its pages, links, navigation, accessibility, layout and search."""

import threading
from functools import cache, partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import pytest
import yaml
from bs4 import BeautifulSoup
from helpers import ROOT, find_notebooks, open_isolated_page
from nbdev.config import nbpath2html
from playwright.sync_api import expect

pytestmark = pytest.mark.site
SITE = ROOT / "_docs"
NOTEBOOKS_DIRECTORY = ROOT / "nbs"
DESKTOP_WIDTH = 1300
PHONE_WIDTH = 390
SEARCH_TIMEOUT_MILLISECONDS = 30_000


def list_sidebar_sources(entries):
    """Return the source files that the sidebar's `entries` name, in reading order."""
    sources = []
    for entry in entries:
        if isinstance(entry, str):
            sources.append(entry)
        elif "section" in entry:
            sources += list_sidebar_sources(entry["contents"])
        else:
            sources.append(entry["href"])
    return sources


SIDEBAR = yaml.safe_load((ROOT / "_quarto.yml").read_bytes())["website"]["sidebar"]["contents"]
SOURCES = list_sidebar_sources(SIDEBAR)
PAGES = [nbpath2html(source).as_posix() for source in SOURCES]


@cache
def parse_page(path):
    return BeautifulSoup(path.read_text(encoding="utf-8"), "html.parser")


def select_elements(selector):
    """Yield each page's name with each of its elements that match the CSS `selector`."""
    for name in PAGES:
        for element in parse_page(SITE / name).select(selector):
            yield name, element


def resolve_link(page_name, url):
    """Return the file that the relative `url` on the page `page_name` refers to."""
    page_path = SITE / page_name
    link_path = unquote(urlsplit(url).path)
    if not link_path:
        return page_path
    return (page_path.parent / link_path).resolve()


def test_sidebar_lists_every_source_outside_src():
    paths = [*find_notebooks(), *NOTEBOOKS_DIRECTORY.rglob("*.qmd")]
    names = [path.relative_to(NOTEBOOKS_DIRECTORY).as_posix() for path in paths]
    assert sorted(SOURCES) == sorted(name for name in names if not name.startswith("src/"))


def test_built_pages_are_those_of_the_sidebar():
    built_pages = [path.relative_to(SITE).as_posix() for path in SITE.rglob("*.html")]
    assert sorted(built_pages) == sorted(PAGES)
    sidebar_links = parse_page(SITE / "index.html").select("#quarto-sidebar a.sidebar-link[href]")
    assert [Path(link["href"]).as_posix() for link in sidebar_links] == PAGES


def test_internal_links_resolve():
    broken_links = []
    for name, element in select_elements("a[href], img[src]"):
        url = element.get("href") or element.get("src", "")
        if urlsplit(url).scheme:
            continue
        target = resolve_link(name, url)
        fragment = urlsplit(url).fragment
        if not target.exists() or target.suffix in (".ipynb", ".qmd"):
            broken_links.append(f"{name}: {url} is not a page")
        elif fragment and not parse_page(target).find(id=unquote(fragment)):
            broken_links.append(f"{name}: {url} has an unknown fragment")
    assert not broken_links


@pytest.mark.parametrize(
    "direction, expected_pairs", [("next", zip(PAGES, PAGES[1:])), ("previous", zip(PAGES[1:], PAGES))]
)
def test_page_navigation_follows_the_sidebar(direction, expected_pairs):
    targets = {name: resolve_link(name, link["href"]) for name, link in select_elements(f".nav-page-{direction} a")}
    assert targets == {name: SITE / target for name, target in expected_pairs}


def test_every_image_has_alt_text():
    images = list(select_elements("img"))
    assert images
    assert not [f"{name}: {image['src'][:80]}" for name, image in images if not image.get("alt", "").strip()]


def test_no_script_or_stylesheet_comes_from_another_host():
    external_urls = []
    for name, element in select_elements("script[src], link[rel=stylesheet]"):
        url = element.get("src") or element["href"]
        if urlsplit(url).netloc:
            external_urls.append(f"{name}: {url}")
    assert not external_urls


@pytest.fixture(scope="module")
def site_url():
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=SITE)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def open_page(browser):
    """Return `open_isolated_page` for `browser`, and close its pages after the test."""
    yield partial(open_isolated_page, browser)
    for context in browser.contexts:
        context.close()


FIND_RENDERING_ERRORS = """() => [
    document.documentElement.scrollWidth > innerWidth && "the page is wider than the viewport",
    [...document.images].some(image => !image.naturalWidth) && "an image did not load",
    [...document.querySelectorAll("main p")].some(p => p.innerText.includes("$$")) && "a formula is not rendered",
].filter(Boolean)"""


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_every_page_renders_within_the_viewport_without_external_requests(open_page, site_url, width):
    page, blocked_urls = open_page(width)
    errors = []
    page.on("pageerror", lambda error: errors.append(f"{page.url}: {error}"))
    for name in PAGES:
        page.goto(f"{site_url}/{name}")
        errors += [f"{name}: {error}" for error in page.evaluate(FIND_RENDERING_ERRORS)]
    assert not errors
    assert not blocked_urls


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
def test_chapter_shows_formulas_figures_badge_and_folded_solutions(open_page, site_url, width):
    page, _ = open_page(width)
    page.goto(f"{site_url}/losses.html")
    numerator, denominator = page.locator("mfrac").first.locator("> *").all()
    assert numerator.bounding_box()["y"] < denominator.bounding_box()["y"]
    assert page.locator(".cell-output img").count() >= 2
    expect(page.get_by_role("link", name="Open in Colab")).to_have_text("Open in Colab")
    solution = page.locator("details", has_text="Solution").first
    expect(solution.locator("code")).to_be_hidden()
    solution.locator("summary").click()
    expect(solution.locator("code")).to_be_visible()


# For each table with a Dice column: how many headed columns precede it, and whether it is visible without scrolling.
LOCATE_DICE_COLUMNS = """() => [...document.querySelectorAll("main table")].flatMap(table => {
    const headers = [...table.querySelectorAll("thead tr:first-child th")].filter(cell => cell.innerText.trim());
    const index = headers.findIndex(cell => /^dice/i.test(cell.innerText.trim()));
    if (index < 0) return [];
    const isVisible = headers[index].getBoundingClientRect().right <= innerWidth;
    return [{headers: headers.map(cell => cell.innerText), index, isVisible}];
})"""


@pytest.mark.parametrize("name", ["index.html", *(name for name in PAGES if name.startswith("results/"))])
def test_dice_is_the_first_column_on_a_phone(open_page, site_url, name):
    page, _ = open_page(PHONE_WIDTH)
    page.goto(f"{site_url}/{name}")
    columns = page.evaluate(LOCATE_DICE_COLUMNS)
    # The model cards are Markdown tables, whose row labels have a header too.
    max_index = 1 if name == "results/models.html" else 0
    assert columns
    assert not [column["headers"] for column in columns if column["index"] > max_index]
    assert not [column["headers"] for column in columns if not column["isVisible"]]


@pytest.mark.parametrize("width", [DESKTOP_WIDTH, PHONE_WIDTH])
@pytest.mark.parametrize(
    "query, expected_page, expected_text",
    [
        ("cross-validation", "reference/glossary.html", "fold"),
        ("overfitting", "reference/glossary.html", "training"),
        ("btseg.predict", "reference/api.html", "Write a mask for each scan"),
        ("hd95", "reference/", "percentile"),
    ],
)
def test_first_search_result_explains_the_query(open_page, site_url, width, query, expected_page, expected_text):
    page, _ = open_page(width)
    page.goto(f"{site_url}/index.html")
    page.locator("#quarto-search button").first.click()
    page.locator("input.aa-Input").fill(query)
    first_result = page.locator(".aa-Panel a[href*='#']").first
    first_result.click(timeout=SEARCH_TIMEOUT_MILLISECONDS)
    page.wait_for_url(f"{site_url}/{expected_page}**")
    section = page.locator(f"section[id='{urlsplit(page.url).fragment}']")
    expect(section.get_by_role("heading").first).to_contain_text(query, ignore_case=True)
    expect(section).to_contain_text(expected_text)
    expect(section).to_be_in_viewport()
