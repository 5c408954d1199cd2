"""Every Python snippet of the manual runs, and every link in it leads somewhere."""

import re
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = {str(p.relative_to(ROOT)): p for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


@pytest.mark.parametrize("page", sorted(page for page in PAGES if blocks(page, "python")))
def test_snippets(page):
    original = torch.nn.Linear(4, 2)
    names = {"model": original, "__name__": "snippet"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    assert "pliant" in names


def test_the_cpp_snippet_is_that_of_a_test():
    def words(text):
        return " ".join(text.split())

    (snippet,) = blocks("docs/cpp.md", "cpp")
    assert words(snippet) in words((ROOT / "tests/api/compile_test.cpp").read_text())


@pytest.mark.parametrize("page", sorted(PAGES))
def test_links_and_make_targets(page):
    text = re.sub(r"```cpp.*?```", "", PAGES[page].read_text(), flags=re.DOTALL)
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = PAGES[page].parent / path if path else PAGES[page]
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
    targets = re.findall(r"^\.PHONY: (.*)", (ROOT / "Makefile").read_text(), re.MULTILINE)[
        0
    ].split()
    assert set(re.findall(r"(?:^|`)make ([\w-]+)", text, re.MULTILINE)) <= set(targets)
