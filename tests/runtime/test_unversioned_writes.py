"""Writes that autograd does not count, and the histories of inputs that are written."""

import pytest
import torch
from torch import nn
from torch.autograd import grad

import pliant
from harness import assert_same, randn


def assert_runs_alike(run, fn, eager_calls=0):
    compiled = pliant.compile(fn)
    for n in (3, 6):
        found = []
        for function in (fn, compiled):
            torch.manual_seed(n)
            found.append(run(function, n))
        assert_same(*found, 1e-4)
    assert pliant.stats(compiled).eager_calls == eager_calls


def derivatives(function, n, count=2):
    x = randn(n, 4, grad=True)
    found = [function(x)]
    for _ in range(count):
        found += grad(found[-1].sin().sum(), x, create_graph=True)
    return found


def rounded_later(x):
    y = x * 2
    z = y.cos()
    y.data.floor_()
    return z * y


@pytest.mark.parametrize("name", ["lstm", "gru", "batch norm", "data"])
def test_a_second_derivative_sees_them(name):
    lstm, gru, norm = nn.LSTMCell(4, 2), nn.GRUCell(4, 2), nn.BatchNorm1d(4)
    functions = {
        "lstm": lambda x: lstm(x)[0],
        "gru": lambda x: gru(x),
        "batch norm": lambda x: norm(x) * norm(x.exp()),
        "data": rounded_later,
    }
    assert_runs_alike(derivatives, functions[name])


def test_a_backward_uses_the_values_that_eager_has_saved():
    def run(function, n):
        x, w = randn(n, 2, grad=True), randn(2, grad=True)
        y = function(x, w)
        w.data.neg_()
        return grad(y.sum(), [x, w])

    assert_runs_alike(run, lambda x, w: (x * w + 1).cos())


def test_a_third_derivative_comes_through_a_hook():
    def fn(x):
        y = x.tanh()
        y.register_hook(lambda g: 3 * g)
        return y * y

    assert_runs_alike(lambda function, n: derivatives(function, n, 3), fn)


def test_a_view_that_is_written_under_no_grad_gets_a_gradient():
    def fn(x):
        with torch.no_grad():
            x.clamp_(min=0)
        return x * x

    def run(function, n):
        x = randn(n, grad=True).clone()[1:]
        return grad(function(x).sum(), x)

    assert_runs_alike(run, fn)


@pytest.mark.parametrize("inside", [False, True])
def test_a_hook_on_a_written_view(inside):
    def fn(x):
        x.mul_(2)
        if inside:
            x.register_hook(lambda g: g * 10)
        return x.sin()

    def run(function, n):
        leaf = randn(n, grad=True)
        base = leaf.clone()
        x = base[1:]
        if not inside:
            x.register_hook(lambda g: g * 10)
        return grad(function(x).sum() + base.sum(), leaf)

    with pytest.warns(pliant.FallbackWarning, match="hook"):
        assert_runs_alike(run, fn, eager_calls=2)


def test_a_written_view_may_have_any_stride_where_its_size_is_one():
    def fn(x):
        x[:, 1:] = x[:, :-1] * 2

    def run(function, n):
        leaf = randn(1, n + 2, grad=True)
        base = leaf.clone()
        function(base[:, :n])
        return base, grad(base.sin().sum(), leaf)

    assert_runs_alike(run, fn)
