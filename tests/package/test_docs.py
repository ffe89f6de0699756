"""The Python in the README and the docs runs as it stands, and their links and paths lead somewhere."""

import re

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

from families import PADDING, TOKENS, bert, gradients, who_draws
from support import ROOT

PAGES = sorted((ROOT / "docs").glob("*.md"))
ARCHITECTURE = ROOT / "docs" / "architecture.md"


def snippets_of(page):
    """A fragment that cannot run by itself is marked `py`."""
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


def test_the_readmes_first_snippet():
    model = bert().train()
    exec(snippets_of(ROOT / "README.md")[0], {"model": model})
    assert who_draws(gradients, model) == (7, 0)


def test_the_readmes_second_snippet():
    model, scores = transformers.BertForSequenceClassification(bert(initializer_range=0.5).config), []
    texts = [{"input_ids": row, "attention_mask": mask, "label": 0} for row, mask in zip(TOKENS, PADDING, strict=True)]
    for size in (1, 3):
        exec(snippets_of(ROOT / "README.md")[1], scope := {"model": model, "loader": DataLoader(texts, size)})
        scores.append(scope["doubt"])
    assert scores[0].shape == (len(texts),)
    assert scores[0].min() > 0
    torch.testing.assert_close(*scores)


def test_the_readmes_third_snippet():
    scope = {}
    exec(snippets_of(ROOT / "README.md")[2], scope)
    assert (scope["y"] != 0).eq(scope["mask"] & (scope["x"] != 0)).all()


@pytest.mark.parametrize("page", [page for page in PAGES if page != ARCHITECTURE], ids=lambda page: page.stem)
def test_a_page_starts_with_an_example_and_all_its_examples_run(page):
    assert "```python" in page.read_text("utf-8").partition("\n## ")[0]
    scope = {}
    for snippet in snippets_of(page):
        exec(snippet, scope)


@pytest.mark.parametrize("page", [ROOT / "README.md", *PAGES], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_architecture_names_files_that_exist():
    package = ROOT / "src" / "maskless"
    folders = [ROOT, package, *(each for each in package.rglob("*") if each.is_dir())]
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", ARCHITECTURE.read_text("utf-8"))
    assert paths
    assert not [path for path in paths if not any((folder / path).exists() for folder in folders)]
