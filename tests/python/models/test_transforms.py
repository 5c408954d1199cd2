"""torch.func, and the operators that take functions."""

import time

import pytest
import torch
from torch import func, nn
from torch._higher_order_ops import associative_scan, scan
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import pliant
from harness import assert_call_matches, check, randn

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without")
NETWORK = nn.Sequential(nn.Linear(4, 3), nn.Tanh(), nn.Linear(3, 1))


class RoundThrough(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda x: x.round())
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = staticmethod(lambda ctx, gradient: gradient / 2)


def loss(parameters, x):
    return func.functional_call(NETWORK, parameters, (x,)).square().sum()


def weights():
    return {name: p.detach() for name, p in NETWORK.named_parameters()}


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: torch.vmap(lambda row: torch.outer(row, row).tril().sum(0))(x),
        lambda x: torch.vmap(torch.vmap(torch.sin), out_dims=1)(x),
        lambda x: func.grad(lambda t: (t.sin() * t).sum())(x),
        lambda x: func.grad(lambda t: (RoundThrough.apply(t * 3) * t).sum())(x),
        lambda x: func.jvp(lambda t: t.tanh() * t, (x,), (x * 2,)),
        lambda x: func.vjp(torch.exp, x)[1](x),
        lambda x: torch.vmap(func.jacrev(lambda row: row.cumsum(0).sin()))(x),
        lambda x: loss(weights(), x),
        lambda x: func.grad(loss)(weights(), x),
        lambda x: torch.vmap(func.grad(loss), (None, 0))(weights(), x),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_transforms(fn, grad):
    check(fn, *((randn(rows, 4, grad=grad),) for rows in (3, 5, 2)), tolerance=1e-4)


def test_a_capture_that_gives_up_leaves_no_transform():
    def fn(x):
        return func.jvp(torch.vmap(lambda t: t * bool(time.time())), (x,), (x,))

    with pytest.warns(pliant.FallbackWarning):
        assert_call_matches(pliant.compile(fn), fn, (randn(3, 2),))
    assert not torch._C._are_functorch_transforms_active()


def test_cond():
    def fn(x):
        return torch.cond(x.sum() > 0, lambda t: t + len(t), lambda t: t.sin(), (x,))

    calls = [(torch.rand(n, 2) * sign,) for n, sign in [(3, 1), (4, -1), (2, 1), (6, -1)]]
    check(fn, *calls, compiles=2)


@pytest.mark.parametrize("other", [lambda a, b: b.cos(), lambda a, b: torch.ones_like(a)])
def test_what_only_the_other_side_of_cond_uses_gets_zeros(other):
    def fn(flag, x, y):
        return torch.cond(flag, lambda a, b: a * b.sum(), other, (x, y))

    sides = [(3, False), (4, True), (2, False), (5, True)]
    calls = [(torch.tensor(flag), randn(n, grad=True), randn(n, grad=True)) for n, flag in sides]
    check(fn, *calls, compiles=2)


def cond_with_weights(x):
    return torch.cond(x.sum() > 99, lambda t: NETWORK(t), lambda t: t[:, :1].sin(), (x,))


def cond_of_each_row(x):
    return func.vmap(lambda row: torch.cond(row.sum() > 0, torch.sin, torch.cos, (row,)))(x)


def loop_of_a_dict(x):
    return torch.while_loop(lambda d: d["x"].sum() > 99, lambda d: ({"x": -d["x"]},), ({"x": x},))


@pytest.mark.parametrize("fn", [cond_with_weights, cond_of_each_row, loop_of_a_dict])
def test_control_flow_that_is_left_to_eager(fn):
    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        assert not assert_call_matches(compiled, fn, (randn(3, 4),))


def halve(x):
    return torch.while_loop(
        lambda count, t: t.abs().max() > 1,
        lambda count, t: (count + 1, t / 2),
        (torch.zeros((), dtype=torch.int64), x),
    )


def test_a_while_loop_costs_a_compile_for_each_number_of_turns():
    calls = [(torch.full((n, 2), top),) for n, top in [(3, 5.0), (4, 1.5), (2, 7.0)]]
    check(halve, *calls, compiles=2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: associative_scan(torch.maximum, x, 1, combine_mode="generic").contiguous(),
        lambda x: scan(lambda h, t: (h * 0.5 + t, h + t), x[:, 0] * 0, x.t().contiguous()),
        lambda x: associative_scan(torch.add, x, 1).contiguous(),
        lambda x: associative_scan(lambda a, b: {"x": a["x"] + b["x"]}, {"x": x}, 1)["x"].sum(1),
        lambda x: scan(lambda h, t: ([h[0] + t], {"y": t * 2}), [x[:, 0] * 0], x.t().contiguous()),
    ],
)
def test_scans(fn):
    check(fn, *((randn(rows, 5),) for rows in (3, 2, 6)))


@pytest.mark.parametrize("reverse", [False, True])
def test_an_associative_scan_of_any_length(reverse):
    def recur(earlier, later):
        return earlier[0] * later[0], later[0] * earlier[1] + later[1]

    def fn(gate, x):
        return associative_scan(recur, (gate.sigmoid(), x), 1, reverse, "generic")[1]

    calls = [(randn(2, n, grad=True), randn(2, n, grad=True)) for n in (5, 2, 3, 64, 255, 256, 777)]
    check(fn, *calls, compiles=2, tolerance=1e-4)


def with_a_bias(q, k, v):
    def fade(score, batch, head, row, column):
        return score - (row - column).abs() * (head + 1) / q.size(2)

    return flex_attention(q, k, v, score_mod=fade)


def with_a_mask(q, k, v):
    def is_near(batch, head, row, column):
        return (row >= column) & (row - column < 3)

    mask = create_block_mask(is_near, None, None, q.size(2), k.size(2), device="cpu")
    return flex_attention(q, k, v, block_mask=mask)


@pytest.mark.parametrize("fn", [with_a_bias, with_a_mask])
def test_flex_attention(fn):
    calls = [tuple(randn(2, 2, n, 16) for _ in "qkv") for n in (5, 12, 7)]
    check(fn, *calls, tolerance=1e-4)
