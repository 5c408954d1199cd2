"""When a function cannot be captured, the modules that it calls still are."""

import threading
import time

import pytest
import torch
from torch import nn

import pliant
from harness import assert_call_matches, assert_same, randn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x, scale=1.0):
        return x + self.linear(x).tanh() * scale


class Timed(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x):
        for layer in self.layers:
            self.started = time.time()
            x = layer(x, scale=0.5) if isinstance(layer, Block) else layer(x)
        return x


def counts(compiled):
    stats = pliant.stats(compiled)
    return stats.captures, stats.compiles, stats.eager_calls


def test_identical_layers_share_one_trace():
    model = Timed(*(Block() for _ in range(6)))
    compiled = pliant.compile(model)
    with pytest.warns(pliant.FallbackWarning, match=r"test_submodules.py:\d+: .*time") as seen:
        for rows in (3, 1, 0, 8):
            assert_call_matches(compiled, model, (randn(rows, 4, grad=True),))
    assert (len(seen), counts(compiled)) == (1, (2, 1, 4))
    assert "trace 1 of forward from line" in pliant.explain(compiled)


def test_only_the_modules_around_the_line_run_natively():
    model = nn.Sequential(nn.Sequential(Block(), Block()), Timed(Block(), nn.ReLU()))
    compiled = pliant.compile(lambda x: model(x))
    with pytest.warns(pliant.FallbackWarning) as seen:
        for x in (randn(3, 4), randn(5, 4)):
            assert_same(compiled(x), model(x))
    text = pliant.explain(compiled)
    assert all(f"trace 1 of {name} " in text for name in ("submodule Sequential", "forward from"))
    assert (len(seen), pliant.stats(compiled).compiles) == (1, 3)


def test_hooks_and_errors_are_eagers():
    model, seen = Timed(Block(), Block()), []
    model.layers[1].register_forward_hook(lambda _, inputs, output: seen.append(len(output)))
    compiled = pliant.compile(model)
    with pytest.warns(pliant.FallbackWarning):
        compiled(randn(2, 4))
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        compiled(randn(2, 5))
    compiled(randn(7, 4))
    assert seen == [2, 7]


def test_other_threads_and_later_calls_are_not_compiled():
    block = Block()

    def fn(x):
        thread = threading.Thread(target=block, args=(x,))
        thread.start()
        thread.join()

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        compiled(randn(2, 4))
    block(randn(2, 4))
    assert pliant.stats(compiled).compiles == 0


@pytest.mark.parametrize(("recursive", "compiles"), [(True, 1), (False, 2)])
def test_disable(recursive, compiles):
    block, hidden, flags = Block(), nn.Sigmoid(), []

    def inner(x):
        flags.append(torch.compiler.is_compiling())
        return hidden(x)

    inner = torch.compiler.disable(inner, recursive)
    compiled = pliant.compile(lambda x: inner(block(x)))
    with pytest.warns(pliant.FallbackWarning, match="torch.compiler.disable"):
        for x in (randn(3, 4), randn(1, 4)):
            assert_same(compiled(x), hidden(block(x)))
    assert (flags, pliant.stats(compiled).compiles) == ([False, False], compiles)


def test_a_disabled_module():
    model = nn.Sequential(Block(), torch.compiler.disable(nn.Sigmoid()))
    compiled, x = pliant.compile(model), randn(3, 4)
    with pytest.warns(pliant.FallbackWarning, match="torch.compiler.disable"):
        assert_same(compiled(x), model(x))
    assert pliant.stats(compiled).compiles == 1


def test_past_the_limit_the_parts_stay_compiled():
    block = Block()
    compiled = pliant.compile(lambda x, name: block(x) + len(name), recompile_limit=2)
    x = randn(2, 4)
    with pytest.warns(pliant.FallbackWarning, match="name should be 'a+', and is 'aaa'") as seen:
        for n in range(1, 9):
            assert_same(compiled(x, "a" * n), block(x) + n)
    assert (len(seen), counts(compiled)) == (1, (3, 3, 6))
