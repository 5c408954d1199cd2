"""The check of the layers finds each way of breaking them."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def tree(tmp_path):
    for folder in ("src", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    return tmp_path


def complaints(tree):
    command = [sys.executable, ROOT / "scripts/check_layers.py", "--root", tree]
    run = subprocess.run(command, capture_output=True, text=True)
    assert bool(run.returncode) == bool(run.stderr)
    return run.stderr


def test_the_sources_keep_to_the_table(tree):
    assert complaints(tree) == ""


@pytest.mark.parametrize(
    ("source", "header", "used"),
    [
        ("passes/fuse.cpp", '"plan/plan.h"', "plan"),
        ("runtime/executable.cpp", '"backend/cpu/pool.h"', "backend/cpu"),
        ("capture/record/traced.h", '"../rules/rules.h"', "capture/rules"),
        ("driver/driver.cpp", "<distributed/exchange.h>", "distributed"),
    ],
)
def test_an_include_against_the_layers(tree, source, header, used):
    path = tree / "src" / source
    path.write_text(f"#include {header}\n{path.read_text()}")
    assert f"src/{source}:1: {Path(source).parent} may not include {used}." in complaints(tree)


def test_a_folder_with_no_row(tree):
    (tree / "src/extra").mkdir()
    (tree / "src/extra/extra.h").touch()
    assert "src/extra has no row" in complaints(tree)


def test_a_cycle_in_the_table(tree):
    page = tree / "docs/architecture.md"
    page.write_text(page.read_text().replace("| `shape` |\n", "| `shape`, `passes` |\n"))
    assert "the row of ir names passes, which is no row below it" in complaints(tree)
