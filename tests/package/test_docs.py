"""Every Python snippet of the manual runs, and every link in it leads somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
PAGES = {str(p.relative_to(ROOT)): p for p in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]}


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.DOTALL)


WITH_SNIPPETS = {page for page in PAGES if blocks(page, "python")}


@pytest.mark.parametrize("page", sorted(WITH_SNIPPETS - {"docs/libraries.md"}))  # has its own tests
def test_snippets(page):
    original = torch.nn.Linear(4, 2)
    names = {"model": original, "__name__": "snippet"}
    for block in blocks(page, "python"):
        exec(compile(block, page, "exec"), names)
    assert "pliant" in names


def test_the_architecture_shows_real_output(tmp_path):
    page = "docs/architecture.md"
    (tmp_path / "spread.py").write_text(blocks(page, "python")[0])
    environment = os.environ | {"PLIANT_DUMP": "1", "_PLIANT_TEST_CPU": "haswell"}
    command = [sys.executable, "spread.py"]
    output = subprocess.check_output(
        command, cwd=tmp_path, env=environment, stderr=subprocess.STDOUT, text=True
    )
    output = re.sub(rf"{re.escape(str(tmp_path))}/|; preds = .*", "", output)
    _diagram, *shown = blocks(page, "(?:text|llvm)")
    assert len(shown) == 6
    for block in shown:
        assert " ".join(block.split()) in " ".join(output.split())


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
