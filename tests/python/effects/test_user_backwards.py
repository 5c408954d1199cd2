"""The user's own Python in a backward: autograd.Function, and hooks on tensors and modules."""

import gc
import weakref

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, check, randn

SCHEDULE = {"gain": 1.0}


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -SCHEDULE["gain"] * gradient


class Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, scale, w):
        peak, where = x.max(1)
        y = (x * w).exp()
        ctx.mark_non_differentiable(where)
        ctx.save_for_backward(y, w)
        ctx.scale, ctx.rows = scale, len(x)
        return y, peak, where, "text"

    @staticmethod
    def backward(ctx, dy, dpeak, dwhere, dtext):
        y, w = ctx.saved_tensors
        assert (dtext, dwhere.dtype, ctx.needs_input_grad) == (
            None,
            torch.long,
            (True, False, True),
        )
        return (
            (dy * y * w + dpeak[:, None]) * ctx.scale / ctx.rows if dy.sum() > 0 else y,
            None,
            None,
        )


class Modern(torch.autograd.Function):
    @staticmethod
    def forward(x, power=2):
        return x**power

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.x, ctx.power = inputs

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.x * ctx.power * 10, None


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.add_(1))
        return x

    @staticmethod
    def backward(ctx, gradient):
        return gradient * 5


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: Reverse.apply(x),
        lambda x, w: Reverse.apply(x.sin()) * w + x,
        lambda x, w: Split.apply(x * 2, 0.5, w.cos()),
        lambda x, w: Split.apply(x, x.size(1), w)[0].sum(0),
        lambda x, w: Modern.apply(Modern.apply(x) + w),
        lambda x, w: InPlace.apply(x * w).sin(),
    ],
)
def test_a_function_has_its_own_backward(fn):
    check(fn, *[(randn(n, 3, grad=True), randn(3, grad=True)) for n in (4, 1, 9)], tolerance=1e-4)


def test_a_backward_reads_python_state_when_it_runs():
    compiled, x = pliant.compile(lambda x: Reverse.apply(x * 2).sum(), fullgraph=True), randn(2)
    for gain in (3.0, 5.0):
        loss = compiled(x.requires_grad_())
        SCHEDULE["gain"] = gain
        assert torch.autograd.grad(loss, x)[0].tolist() == [-2 * gain] * 2


def test_an_error_in_a_backward_keeps_its_type():
    def fn(x):
        y = x * 2
        y.register_hook(lambda gradient: {}["missing"])
        return y.sum()

    with pytest.raises(KeyError, match="missing"):
        pliant.compile(fn, fullgraph=True)(randn(2, grad=True)).backward()


def compare_logs(build):
    """`build(log)` gives a function of one tensor."""
    logs = [], []
    fn, compiled = build(logs[0]), pliant.compile(build(logs[1]), fullgraph=True)
    for n in (3, 1, 6):
        x = randn(n, 4)
        for function, log in zip((fn, compiled), logs, strict=True):
            leaf = x.clone().requires_grad_()
            result = function(leaf)
            log.append("forward")
            result[0].square().sum().backward()
            log.append((leaf.grad, [y.grad for y in result[1:]]))
    assert_same(logs[1], logs[0])
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)


def test_tensor_hooks_see_the_whole_gradient_once():
    def build(log):
        def fn(x):
            x.register_hook(lambda g: log.append(("input", g.clone())))
            y, unused = x.sin(), x.cos()
            before = y * 2
            y.register_hook(lambda g: g * len(x) + y.detach())
            y.register_hook(log.append)
            y.register_hook(lambda g: g * 0).remove()
            unused.register_hook(log.append)
            kept = before + y.exp()
            kept.retain_grad()
            return kept.tanh(), kept

        return fn

    compare_logs(build)


def test_module_hooks():
    def build(log):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 2))
        model[0].register_full_backward_hook(lambda _, ins, outs: log.append((ins, outs)))
        model[1].register_full_backward_hook(lambda _, ins, outs: (ins[0].clamp(-0.1, 0.1),))
        model[2].register_full_backward_pre_hook(lambda _, outs: (outs[0] * 3,))
        model[2].weight.register_hook(log.append)
        return lambda x: (model(x),)

    compare_logs(build)


def test_a_hook_that_holds_its_tensor_is_freed_by_the_backward():
    def fn(x):
        y = x.sin()
        y.register_hook(lambda g: g * y)
        return y

    y = pliant.compile(fn, fullgraph=True)(randn(3, grad=True))
    y.sum().backward()
    reference = weakref.ref(y)
    del y
    gc.collect()
    assert reference() is None
