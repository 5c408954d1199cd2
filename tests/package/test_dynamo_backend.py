"""The higher-order ops that Dynamo hands to ``torch.compile(backend="pliant")``."""

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pliant
from harness import assert_same, randn
from pliant._backend import backend


def through_dynamo(fn):
    """The function, and the list of what pliant has made of its graphs."""
    made = []

    def recording(graph, inputs):
        made.append(backend(graph, inputs))
        return made[-1]

    torch.compiler.reset()
    return torch.compile(fn, backend=recording, dynamic=True, fullgraph=True), made


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        ctx.square = x * x
        order = x.argsort()
        ctx.mark_non_differentiable(order)
        return ctx.square * x, order

    @staticmethod
    def backward(ctx, gradient, _):
        return gradient * (ctx.square + 2 * ctx.saved_tensors[0] ** 2)


def noisy(x):
    return F.dropout(x * x).sin()


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: checkpoint(noisy, x, use_reentrant=False),
        lambda x: checkpoint(noisy, x, use_reentrant=True),
        lambda x: checkpoint(
            lambda y: checkpoint(noisy, y, use_reentrant=False) * y, x, use_reentrant=False
        ),
        lambda x: Cube.apply(x.sin())[0].cos(),
    ],
)
def test_gradients_are_eagers(fn):
    def run(function, n):
        torch.manual_seed(n)
        x = randn(n, grad=True)
        y = function(x)
        y.sum().backward()
        return y, x.grad, torch.get_rng_state()

    compiled, made = through_dynamo(fn)
    for n in (16, 40):
        assert_same(run(compiled, n), run(fn, n))
    assert [(s.calls, s.compiles, s.eager_calls) for s in map(pliant.stats, made)] == [(2, 1, 0)]


def test_a_function_checks_the_versions_of_what_it_saved():
    x = randn(4, grad=True) * 2
    y = through_dynamo(lambda x: Cube.apply(x)[0])[0](x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_the_second_derivative_of_a_function_raises():
    x = randn(4, grad=True)
    y = through_dynamo(lambda x: Cube.apply(x)[0] * x)[0](x)
    (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    assert_same(first, 4 * x**3)
    with pytest.raises(NotImplementedError, match="no second derivative"):
        torch.autograd.grad(first.sum(), x)
