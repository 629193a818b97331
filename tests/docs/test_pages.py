"""The snippets of every page run, and its links and figures exist."""

import re
from pathlib import Path

import pytest

from examples.draw_figures import DOCS, PAGES, SNIPPET, run_page

ROOT = DOCS.parent
PATTERNS = ["*.md", "docs/**/*.md", "minicnn/**/*.md", "hogsvm/**/*.md"]
ALL_PAGES = sorted(page for pattern in PATTERNS for page in ROOT.glob(pattern))
OPTIONAL_PACKAGES = {"av", "cv2", "dask", "distributed", "dlib", "onnx", "scipy", "sklearn", "torch"}


def get_page_name(page):
    return page.relative_to(ROOT).as_posix()


def read_prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def list_links(page):
    text = re.sub(r"`[^`\n]*`", "", read_prose(page))
    targets = re.findall(r"\]\(([^)\s]+)\)", text) + re.findall(r'\b(?:src|href)="([^"]+)"', text)
    return [target for target in targets if "://" not in target]


def list_anchors(page):
    """The anchors that GitHub derives from the page's headings."""
    headings = re.findall(r"^#+ (.*)", read_prose(page), flags=re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [page for page in ALL_PAGES if SNIPPET.search(page.read_text(encoding="utf-8"))],
    ids=get_page_name,
)
def test_the_snippets_run_in_an_empty_directory(page, tmp_path):
    try:
        run_page(page, tmp_path)
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] not in OPTIONAL_PACKAGES:
            raise
        pytest.skip(f"the rest of the page needs {error.name}")
    if page.name in PAGES:
        shown = {Path(link).name for link in list_links(page) if link.endswith(".png")}
        assert {file.name for file in tmp_path.glob("*.png")} == shown


@pytest.mark.parametrize("page", ALL_PAGES, ids=get_page_name)
def test_links_and_figures_exist(page):
    def has_target(link):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        return target.exists() and (not anchor or target.suffix != ".md" or anchor in list_anchors(target))

    assert [link for link in list_links(page) if not has_target(link)] == []


def test_a_failing_snippet_is_reported_at_its_line_of_the_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Title\n```python\na = 0\n```\n```text\nnot code\n```\n```python\n1 / a\n```\n")
    with pytest.raises(ZeroDivisionError) as raised:
        run_page(page, tmp_path)
    assert raised.traceback[-1].lineno + 1 == 9
