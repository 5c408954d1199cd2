import os
import subprocess
import sys
from pathlib import Path

import torch

import pliant

VERSION1 = Path(__file__).parents[1] / "format/version1.pliant"


def run(*words, **options):
    command = [sys.executable, "-P", "-m", "pliant_cli", *words]
    return subprocess.run(command, capture_output=True, text=True, check=False, **options)


def test_inspect_shows_inputs_traces_and_size():
    shown = run("inspect", VERSION1).stdout
    assert f"{VERSION1.stat().st_size / 1000:.1f} kB: 4 weights" in shown and "5 traces" in shown
    for line in ("format version 1", "task: 'picture'", "least: a float", "Everything.seen"):
        assert line in shown
    assert "args[0]: i64[args[0].size(0), args[0].size(1)]" in shown


def test_inspect_keeps_text_from_steering_the_terminal(tmp_path):
    compiled = pliant.compile(torch.nn.ReLU(), name="\x1b[2Jnet")
    compiled(torch.ones(2))
    pliant.save(compiled, tmp_path / "net")
    assert run("inspect", tmp_path / "net").stdout.startswith("\\x1b[2Jnet, from")


def test_inspect_names_a_bad_file():
    result = run("inspect", __file__)
    assert result.returncode == 1 and not result.stdout
    assert result.stderr == f"pliant: cannot load {__file__}: it is not a saved model\n"


def test_doctor_finds_all_well():
    result = run("doctor", env=os.environ | {"_PLIANT_TEST_CPU": "x86-64"})
    assert result.returncode == 0
    for line in (f"torch: {torch.__version__}", "16 vectors of 128 bits", "matches eager"):
        assert line in result.stdout


def test_doctor_says_why_an_import_fails(tmp_path):
    environment = os.environ | {"PYTHONPATH": str(tmp_path)}
    (tmp_path / "torch.py").write_text("__version__ = '1.0.0'\nget_num_threads = int")
    result = run("doctor", env=environment)
    assert result.returncode == 1
    assert "pliant: FAILED: ImportError: this pliant was built for torch" in result.stdout
    (tmp_path / "torch.py").write_text("import os; os.abort()")
    assert "torch: FAILED: it crashed with SIGABRT" in run("doctor", env=environment).stdout
