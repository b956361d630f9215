"""The code in the README and the docs runs, and prints what the page says.

Each page runs in a process of its own, because pages register ops. To run one by hand:
`python tests/support/doc_pages.py docs/pipeline.md`.
"""

import re

import pytest
from doc_pages import BLOCK
from subprocesses import ROOT, SUPPORT, run_python

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_code_runs(page, tmp_path):
    code = "".join(code for _, code in BLOCK.findall(page.read_text(encoding="utf-8")))
    for word, package in {
        "bfloat16": "ml_dtypes",
        "float8": "ml_dtypes",
        "import torch": "torch",
        "import dask": "dask",
        "pn.compare(": "scipy",
    }.items():
        if word in code:
            pytest.importorskip(package)
    result = run_python(SUPPORT / "doc_pages.py", page, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text(encoding="utf-8")))
    for file, anchor in LINK.findall(prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in anchors_of(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    linked = {ROOT / file for file, _ in LINK.findall(PAGES[0].read_text(encoding="utf-8"))}
    assert set(PAGES[1:]) <= linked


def test_a_wrong_example_fails_its_page(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 1\n```\n\n```pycon\n>>> x + 1\n3\n```\n")
    result = run_python(SUPPORT / "doc_pages.py", page, cwd=tmp_path)
    assert result.returncode == 1
    assert "line 6" in result.stdout
    assert "Got:\n    2" in result.stdout
