"""Sizes and branches that depend on values, and the ownership of their symbols."""

import contextlib
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_call_matches, assert_same, check, randn


def signed(*signs):
    return ((torch.rand(len(signs), 3) + 0.1) * torch.tensor(signs)[:, None]).requires_grad_()


def masked_write(x):
    y = x * 2
    y[x < 0] = 7.0
    y[x[:, 0] > 0] = x[x[:, 0] > 0].cos()
    return y


def routed(x):
    out = torch.zeros_like(x)
    for chosen in (x[:, 0] > 0, x[:, 1] < 0.5):
        (rows,) = torch.where(chosen)
        out.index_add_(0, rows, x[rows].tanh())
    return out


def split_by_count(x):
    count = (x[:, 0] > 0).sum().item()
    head, tail = x.split([count, len(x) - count])
    return head.sum(0), tail * count, torch.arange(count)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x[x > 0].log(),
        lambda x: (x > 0).nonzero(),
        lambda x: x.masked_select(x > 0).exp().sum(),
        lambda x: (x > 0).long().unique(return_counts=True)[1] * x.sum(),
        lambda x: x.repeat_interleave((x[:, 0] > 0) * 2, 0).sin(),
        lambda x: (kept := x[x > 0]).topk(min(4, len(kept))).values * 2,
        lambda x: x / x.abs().max().item() + sum((x[0] > 0).long().tolist()),
        lambda x: x[: (x[:, 0] > 0).sum()] * 2,
        lambda x: x.repeat((x[:, 0] > 0).sum().item(), 1),
        masked_write,
        routed,
        split_by_count,
    ],
)
def test_one_compile_for_some_none_or_all(fn, backend):
    calls = [(signed(*p),) for p in [(1, -1, 1), (-1, -1), (1, 1, 1, 1), (1,)]]
    compiled = pliant.compile(fn, fullgraph=True)
    assert not any(assert_call_matches(compiled, fn, args) for args in calls)
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def test_a_mask_is_searched_once_and_the_rest_is_fused():
    def fn(x, y):
        keep = x[:, 0] > 0
        return (x[keep] * y[keep]).softmax(1)

    compiled = check(fn, *[(signed(*p), signed(*p)) for p in [(1, -1, 1), (-1,)]])
    assert pliant.stats(compiled).library_calls == 1


@pytest.mark.parametrize(("rows", "width"), [(7, 1), (7, 70), (5000, 64), (3, 8)])
def test_scatters_that_collide_on_threads(rows, width):
    def fn(table, ids, x):
        index = ids[:, None].expand_as(x)
        return (
            F.embedding(ids, table, padding_idx=1) * x,
            table.index_add(0, ids, x, alpha=2),
            table.detach().scatter_reduce(0, index, x.detach(), "amax", include_self=False),
        )

    def call(count):
        table, x = (randn(n, width).double().requires_grad_() for n in (rows, count))
        return table, torch.randint(rows, (count,)), x

    assert pliant.stats(check(fn, call(5), call(0), call(9001))).library_calls == 0


def test_each_side_of_a_branch_is_captured_when_it_is_first_taken():
    def fn(x, total):
        total += 1
        return x * total if x.sum() > 0 else x.sin() + torch.rand(1)

    calls = [(signed(*p), torch.zeros(())) for p in [(1, 1), (-1,), (1,), (-1, -1, -1)]]
    check(fn, *calls, compiles=2)


def test_past_the_bound_on_traces_a_branch_falls_back():
    def fn(x):
        while x.max() > 0:
            x = x - 1
        return x

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning, match=r"item\d+.*recompile_limit of 64"):
        results = [compiled(torch.tensor([n + 0.5])).item() for n in range(66)]
    assert (results, pliant.stats(compiled).eager_calls) == ([-0.5] * 66, 2)


def inner(x):
    kept = x[x > 1]
    if kept.sum() > 100:
        raise LookupError("too much")
    return kept.sum() + len(kept)


def outer_of(function):
    def outer(x):
        kept = x[x > 0]  # pending while the inner trace runs
        return torch.cat([kept * function(kept), torch.ones(len(kept))])

    return outer


INPUTS = [torch.tensor(v) for v in ([0.5, 2, -1, 3], [-1.0], [0.5, 0.5], [4.0, 5, 6, 0.1, -2])]


def test_a_compiled_function_inside_another():
    compiled_inner = pliant.compile(inner, fullgraph=True)
    compiled_inner(INPUTS[0])
    check(outer_of(compiled_inner), *[(x,) for x in [*INPUTS, torch.tensor([200.0])]], captures=2)


@pytest.mark.parametrize("on_thread", [False, True])
@pytest.mark.parametrize("throws", [False, True])
def test_a_capture_that_starts_inside_an_operator(on_thread, throws):
    compiled_inner = pliant.compile(inner, fullgraph=True)

    def call(x):
        if throws:
            with contextlib.suppress(LookupError):
                compiled_inner(torch.tensor([200.0]))
        return compiled_inner(x)

    @torch.library.custom_op(f"owner::inner_{on_thread}_{throws}", mutates_args=())
    def operator(x: torch.Tensor) -> torch.Tensor:
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(call, x).result() if on_thread else call(x)

    compiled = pliant.compile(outer_of(operator), fullgraph=True)
    with warnings.catch_warnings(action="error", category=pliant.FallbackWarning):
        for x in INPUTS:
            assert_same(compiled(x), outer_of(inner)(x))
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)
    assert pliant.stats(compiled_inner).compiles == 1
    assert "nonzero" in pliant.explain(compiled_inner)


def test_a_backward_that_binds_sizes_of_its_own():
    """Each part of a backward is a helper graph, which knows the forward's sizes and its own."""

    def fn(x):
        kept = x[x > 0]
        return kept.exp(), torch.zeros_like(x).masked_scatter(x > 0, kept.sin())

    check(fn, *[(signed(*p),) for p in [(1, -1, 1), (1, 1, -1, 1)]])
