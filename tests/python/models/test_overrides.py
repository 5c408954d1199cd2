"""Torch-function modes and a default device, around a call and inside it."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

import pliant
from harness import assert_call_matches, check, randn

CALLS = [(randn(rows, 4, grad=True),) for rows in (3, 1, 0, 5)]


class Swap(TorchFunctionMode):
    def __init__(self, old, new):
        self.old, self.new = old, new

    def __torch_function__(self, func, types, args=(), kwargs=None):
        return (self.new if func is self.old else func)(*args, **(kwargs or {}))


class Log(TorchFunctionMode):
    def __init__(self):
        self.names = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.names.append(func.__name__)
        return func(*args, **(kwargs or {}))


def test_a_mode_inside():
    def fn(x):
        with Swap(torch.relu, F.softplus):
            soft = torch.relu(x)
        return soft - torch.relu(x)

    check(fn, *CALLS)


def test_the_callers_mode_is_guarded():
    fn = lambda x: torch.relu(x) * 2  # noqa: E731
    compiled = pliant.compile(fn, fullgraph=True)
    for new in (torch.sin, torch.cos, torch.relu, torch.sin):
        for args in CALLS:
            with Swap(torch.relu, new):
                assert_call_matches(compiled, fn, args)
    assert_call_matches(compiled, fn, CALLS[0])
    assert pliant.stats(compiled).captures == 4


def test_a_mode_sees_the_programs_calls_and_no_others():
    def fn(x):
        return F.dropout(x[1:].var(1), 0.5) + torch.tensor([x.shape[0]]) + len(x)

    compiled = pliant.compile(fn, fullgraph=True)
    for rows in (3, 5):
        x, ours, theirs = randn(rows, 4), Log(), Log()
        with ours:
            compiled(x)
        with theirs:
            fn(x)
        assert ours.names == theirs.names


def test_a_default_device():
    def fn(x):
        with torch.device(x.device):
            return x + torch.arange(len(x))[:, None]

    check(fn, *CALLS)
    with torch.device("cpu"):
        check(fn, *CALLS)


def test_a_capture_that_gives_up_leaves_no_mode():
    def fn(x):
        with Swap(torch.relu, torch.neg):
            return torch.relu(x) * bool(time.time())

    with pytest.warns(pliant.FallbackWarning):
        assert pliant.compile(fn)(torch.ones(1)) == -1
    assert torch._C._len_torch_function_stack() == 0
