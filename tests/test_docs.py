"""The Python blocks of each page run in order, as one script, in an empty folder."""

import re
from pathlib import Path

import pytest
from processes import run_python

ROOT = Path(__file__).parents[1]
PATTERNS = "README.md", "docs/*.md", "examples/*/README.md", "benchmarks/README.md"
PAGES = [page for pattern in PATTERNS for page in sorted(ROOT.glob(pattern))]


def blocks_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def name_of(page):
    return str(page.relative_to(ROOT))


@pytest.mark.parametrize("page", list(filter(blocks_of, PAGES)), ids=name_of)
def test_the_examples_on_a_page_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_python(tmp_path / "page.py", "\n\n".join(blocks_of(page)), TILEWRIGHT_TUNE=0.5, MPLBACKEND="agg")


@pytest.mark.parametrize("page", ["architecture.md", "backends.md", "operators.md"])
def test_the_source_files_that_a_page_names_exist(page):
    files = [str(path) for folder in ("src", "runtime", "tests", "docs") for path in (ROOT / folder).rglob("*.*")]
    named = re.findall(r"`([\w/]+\.(?:py|cpp))`", (ROOT / "docs" / page).read_text())
    assert named and not [name for name in named if not any(file.endswith(f"/{name}") for file in files)]


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_on_a_page_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
