"""Explanations: the text, the page, the log and the profiler."""

import os
import re
import subprocess
import sys
from html.parser import HTMLParser

import pytest
import torch
from torch import nn

import pliant
from harness import randn


def test_guards_checks_kernels_and_the_cause_of_a_recapture():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5), nn.Tanh())
    compiled = pliant.compile(model, fullgraph=True)
    compiled(randn(4, 2))
    compiled.eval()(randn(4, 2))
    text = pliant.explain(compiled)
    assert "Sequential[1].training should be True, and is False" in text
    assert "input.size(1) == 2, else eager raises" in text
    assert "library matmul" in text and "kernel pliant::matmul_fused_add_tanh" in text
    assert "because it draws from torch's generator" in text


def test_sizes_have_their_origins():
    compiled = pliant.compile(lambda x, n: x[x > 0].sort()[0] * n)
    compiled(randn(4), 2)
    text = pliant.explain(compiled)
    assert "n is a Python number" in text and "x.size(0) from input(0)" in text
    assert re.search(r"nonzero\d+.size\(0\) from aten::nonzero.*test_explain.py:\d+", text)
    assert re.search(r"library aten::sort.*\n +because there is no rule for it", text)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_attention_draws_only_for_dropout(dropout):
    attend = nn.functional.scaled_dot_product_attention
    compiled = pliant.compile(lambda x: attend(x, x, x, dropout_p=dropout), fullgraph=True)
    compiled(randn(1, 2, 3, 4).double())
    assert ("draws from torch's generator" in pliant.explain(compiled)) == (dropout > 0)


def branching(x, options):
    return x.sum() if len(x) > 3 else x * len(options)


@pytest.mark.parametrize(
    ("args", "cause"),
    [
        ((randn(5, 2), [1]), "x.size(0) <= 3 should hold, and x.size(0) is 5"),
        ((randn(2, 2).double(), [1]), "x.dtype should be float32, and is float64"),
        ((randn(2), [1]), "x.dim() should be 2, and is 1"),
        ((randn(2, 2, grad=True), [1]), "x.requires_grad should be False, and is True"),
        ((randn(2, 3).t(), [1]), "x.stride() should be [x.size(1), 1], and is [1, 3]"),
        ((randn(2, 2), [1, 2]), "options should be of length 1, and is of length 2"),
        ((randn(2, 2), (1,)), "options should be a list, and is (1,)"),
    ],
)
def test_a_recapture_names_the_line_what_was_expected_and_what_came(args, cause, caplog):
    compiled = pliant.compile(branching)
    compiled(randn(3, 2), [1])
    with caplog.at_level("INFO", "pliant"):
        compiled(*args)
    assert re.search(r"test_explain.py:\d+: " + re.escape(cause), caplog.text), caplog.text


def test_the_page_draws_each_step_and_keeps_names_as_text(tmp_path):
    name = "<script>alert('&')</script>"
    compiled = pliant.compile(lambda d: (d[name].relu() @ d[name]).cumsum(0), name=name)
    compiled({name: randn(3, 3)})
    pliant.explain(compiled, html=tmp_path / "page.html")
    tags, texts = [], []

    class Reader(HTMLParser):
        def handle_starttag(self, tag, attributes):
            tags.append(tag)
            assert not {"src", "href"} & dict(attributes).keys()

        def handle_data(self, data):
            texts.append(data)

    Reader().feed((tmp_path / "page.html").read_text(encoding="utf-8"))
    assert "script" not in tags and name in texts
    assert (tags.count("circle"), tags.count("path")) == (3, 2)
    assert sum(bool(re.fullmatch(r"[\d.]+ [µm]s", text)) for text in texts) == 3


def test_the_log_is_switched_on_by_a_variable():
    program = "import torch, pliant; pliant.compile(torch.sin)(torch.ones(1))"
    environment = {**os.environ, "PLIANT_LOG": "debug"}
    done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True)
    assert b"pliant captured sin in" in done.stderr and b"fused_sin" in done.stderr


def test_kernels_appear_in_the_profiler():
    compiled, x = pliant.compile(lambda x: (x @ x).sin() + 1), randn(4, 4, grad=True)
    for _ in range(10):
        compiled(x)
    with torch.profiler.profile() as profile:
        compiled(x).sum().backward()
    names = {event.name for event in profile.events()}
    assert {"pliant::matmul_fused_sin_add", "pliant::fused_cos_mul", "pliant::call matmul"} <= names
