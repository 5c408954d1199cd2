"""Tensor subclasses of the program's own."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import return_and_correct_aliasing
from torch.utils._pytree import tree_map_only

import pliant
from harness import assert_same, check, randn

SIZES = (3, 1, 0, 6)


class Tagged(torch.Tensor):
    pass


class Labelled(nn.Parameter):
    pass


class Counted(torch.Tensor):
    calls = []  # noqa: RUF012

    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        if func in (torch.sin, torch.Tensor.mul):
            cls.calls.append(func.__name__)
        return super().__torch_function__(
            torch.cos if func is torch.sin else func, types, args, kwargs
        )


class Pair(torch.Tensor):
    """Runs each op on both of its tensors."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, left, right):
        return torch.Tensor._make_wrapper_subclass(cls, left.shape, left.stride(), dtype=left.dtype)

    def __init__(self, left, right):
        self.left, self.right = left, right

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        def on(side):
            return func(*tree_map_only(Pair, lambda x: getattr(x, side), args), **(kwargs or {}))

        return return_and_correct_aliasing(func, args, kwargs, Pair(on("left"), on("right")))


def served_once(compiled):
    stats = pliant.stats(compiled)
    return (stats.captures, stats.eager_calls) == (1, 0)


def test_results_keep_the_class_and_the_gradient():
    def fn(x):
        return (x * 2).tanh(), x.new_ones(len(x)), x.as_subclass(torch.Tensor) + 1

    compiled = pliant.compile(fn, fullgraph=True)
    for rows in SIZES:
        leaf = randn(rows, 4, grad=True)
        got, want = compiled(leaf.as_subclass(Tagged)), fn(leaf.as_subclass(Tagged))
        assert [type(y) for y in got] == [Tagged, Tagged, torch.Tensor]
        assert_same(got, want)
        assert_same(*(torch.autograd.grad(y[0].sum(), leaf) for y in (got, want)))
    assert served_once(compiled)
    assert type(compiled(randn(2, 4, grad=True))[0]) is torch.Tensor


def test_a_class_derived_from_parameter():
    model = nn.Linear(4, 2)
    model.weight = Labelled(randn(2, 4))
    check(model, *((randn(rows, 4),) for rows in SIZES))


def test_a_handler_and_its_effects():
    compiled = pliant.compile(lambda x: torch.sin(x).mul(2), fullgraph=True)
    Counted.calls.clear()
    for rows in SIZES:
        x = randn(rows)
        assert_same(compiled(x.as_subclass(Counted)).as_subclass(torch.Tensor), x.cos() * 2)
    assert Counted.calls == ["sin", "mul"] * len(SIZES)
    assert served_once(compiled)


def test_a_handler_that_is_replaced(monkeypatch):
    compiled, x = pliant.compile(lambda x: torch.sin(x), fullgraph=True), randn(3)
    compiled(x.as_subclass(Tagged))
    monkeypatch.setattr(Tagged, "__torch_function__", classmethod(lambda *_, **__: 7), False)
    assert compiled(x.as_subclass(Tagged)) == 7


def test_an_attribute_is_guarded():
    compiled = pliant.compile(lambda x: x * x.gain if x.unit == "m" else x, fullgraph=True)
    for unit, gain, want in [("m", 2.0, 2), ("m", 3.0, 3), ("s", 4.0, 1)]:
        x = torch.ones(2).as_subclass(Tagged)
        x.unit, x.gain = unit, gain
        assert compiled(x).tolist() == [want] * 2


def test_a_wrapper_comes_in_and_goes_out():
    def fn(pair, weight):
        y = F.linear(pair, weight).relu()
        y.mul_(2)
        return y.sum(1) + pair[:, 0]

    compiled, weight = pliant.compile(fn, fullgraph=True), randn(5, 4)
    for rows in (3, 2, 7):
        left, right = randn(rows, 4), randn(rows, 4)
        got = compiled(Pair(left, right), weight)
        assert (type(got), got.shape) == (Pair, (rows,))
        assert_same((got.left, got.right), (fn(left, weight), fn(right, weight)))
    assert served_once(compiled)


def test_a_wrapper_is_made_inside():
    compiled = pliant.compile(lambda x: (Pair(x, -x).exp() + 1).right, fullgraph=True)
    for rows in (3, 2, 7):
        x = randn(rows, 2)
        assert_same(compiled(x), (-x).exp() + 1)
    assert served_once(compiled)


def test_a_write_to_a_wrapper_that_comes_in_is_left_to_eager():
    pair = Pair(torch.ones(2), torch.zeros(2))
    with pytest.warns(pliant.FallbackWarning, match="in place"):
        pliant.compile(lambda x: x.add_(1))(pair)
    assert (pair.left.tolist(), pair.right.tolist()) == ([2, 2], [1, 1])


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, n: x.sum() + torch.Tensor([n, len(x)]),
        lambda x, n: x.sum() + torch.LongTensor([n, 2]),
        lambda x, n: x.new([n, 2]) + x.new(len(x), 2).fill_(1).sum(0),
    ],
)
def test_the_old_constructors(fn):
    check(fn, *((randn(rows), rows + 2) for rows in SIZES))
