"""The site's sources: the glossary agrees with the lessons, and the Colab badges name existing notebooks."""

import re
import shutil
import sys

import pytest
from helpers import ROOT, find_notebooks, read_cell_sources, run_cli

NOTEBOOKS_DIRECTORY = ROOT / "nbs"
GLOSSARY_PATH = NOTEBOOKS_DIRECTORY / "reference/glossary.qmd"
GLOSSARY_ENTRIES = dict(re.findall(r"^## (.+?)\n\n(.+)", GLOSSARY_PATH.read_text(encoding="utf-8"), re.MULTILINE))
ESSENTIAL_TERMS = [
    "2.5D ensemble",
    "ablation",
    "auxiliary outputs",
    "backpropagation",
    "calibration",
    "callback",
    "concatenation",
    "confidence interval",
    "connected component",
    "cross-validation",
    "domain shift",
    "ensemble",
    "false negative",
    "false positive",
    "fine-tuning",
    "gadolinium",
    "generalisation",
    "gradient descent",
    "ground truth",
    "hyperparameter",
    "macro-averaging",
    "max pooling",
    "micro-averaging",
    "model.fit",
    "necrotic",
    "overfitting",
    "postprocessing",
    "receptive field",
    "robustness",
    "skull-stripped",
    "statistical significance",
    "TensorBoard",
    "test set",
    "test-time augmentation",
    "upsampling",
    "warm-up",
    "with replacement",
]


def read_emphasized_phrases(notebook_path):
    """Return a notebook's bold phrases and section headings, in lower case and without backticks."""
    prose = "\n".join(read_cell_sources(notebook_path, "markdown")).lower().replace("`", "")
    bold_phrases = re.findall(r"\*\*(.+?)\*\*", " ".join(prose.split()))
    headings = re.findall(r"^## (.+)", prose, re.MULTILINE)
    return bold_phrases + headings


def test_glossary_is_in_alphabetical_order():
    assert list(GLOSSARY_ENTRIES) == sorted(GLOSSARY_ENTRIES, key=str.lower)


def test_glossary_has_the_essential_terms():
    terms = {term.lower() for term in GLOSSARY_ENTRIES}
    assert not [term for term in ESSENTIAL_TERMS if term.lower() not in terms]


def test_glossary_links_each_term_to_a_lesson_that_introduces_it():
    errors = []
    for term, entry in GLOSSARY_ENTRIES.items():
        links = re.findall(r"\]\((\.\./\S+\.ipynb)\)", entry)
        if not links:
            errors.append(f"{term}: no link to a notebook")
        for link in links:
            if not any(term.lower() in phrase for phrase in read_emphasized_phrases(GLOSSARY_PATH.parent / link)):
                errors.append(f"{term}: neither in bold nor in a heading in {link}")
    assert not errors


@pytest.mark.parametrize("path", sorted(NOTEBOOKS_DIRECTORY.glob("*.ipynb")), ids=lambda path: path.stem)
def test_glossary_links_to_every_chapter(path):
    assert any(f"(../{path.name})" in entry for entry in GLOSSARY_ENTRIES.values())


def test_every_badge_names_its_own_notebook_after_set_repository(tmp_path):
    notebooks_directory = shutil.copytree(NOTEBOOKS_DIRECTORY, tmp_path / "nbs")
    run_cli(ROOT / ".ci/set_repository.py", "owner/btseg", notebooks_directory, program=sys.executable)
    badge_urls = {}
    for path in find_notebooks(notebooks_directory):
        prose = "\n".join(read_cell_sources(path, "markdown"))
        if urls := re.findall(r"colab-badge\.svg\)\]\((\S+?)\)", prose):
            badge_urls[path.relative_to(tmp_path).as_posix()] = urls
    prefix = "https://colab.research.google.com/github/owner/btseg/blob/main/"
    assert "nbs/howto/colab.ipynb" in badge_urls
    assert badge_urls == {name: [prefix + name] for name in badge_urls}
