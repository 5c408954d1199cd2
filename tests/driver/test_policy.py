"""The choice between a trace, a capture and eager: its cost is bounded, and it is not silent."""

import itertools
import time

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn


def plans_run(compiled, fn, *args):
    """For a function that sorts once, before any branch."""
    with torch.profiler.profile() as profile:
        result = compiled(*args)
    assert_same(result, fn(*args))
    return sum(e.name.startswith("pliant::call") and "sort" in e.name for e in profile.events())


def test_a_count_from_data_leads_straight_to_its_trace():
    def fn(x):
        kept = (x.sort()[0] > 0).nonzero()[:, 0]
        return [x[i] * 2 for i in kept]

    compiled = pliant.compile(fn, fullgraph=True)
    calls = [(torch.arange(12) < n).float() for n in range(1, 9)]
    for x in calls:
        compiled(x)
    assert [plans_run(compiled, fn, calls[i]) for i in (0, 0, 5, 2, 2, 7)] == [2, 1, 2, 2, 1, 2]
    assert pliant.stats(compiled).captures == len(calls)


def test_a_loop_on_data_runs_at_most_three_plans():
    def fn(x):
        x = x.sort()[0]
        while x.max() > 1:
            x = x / 2
        return x

    compiled = pliant.compile(fn, fullgraph=True)
    calls = [torch.full((3,), 2.0**n) for n in (3, 0, 7, 1, 5, 2, 6, 4)]
    for x in calls:
        compiled(x)
    assert 0 < max(plans_run(compiled, fn, x) for x in calls + calls[::-1]) <= 3
    assert pliant.stats(compiled).captures == len(calls)


def test_a_call_gives_up_on_many_long_plans():
    def fn(x, flags):
        x = x.sort()[0]
        for i in range(5):
            x = x + 1 if flags[i] + x[0] * 0 > 0 else x - 1
        return x

    compiled, x = pliant.compile(fn), randn(100_000)
    with pytest.warns(pliant.FallbackWarning, match="takes longer than eager"):
        calls = [torch.tensor(flags) for flags in itertools.product([0.0, 1.0], repeat=5)]
        for flags in calls:
            compiled(x[:2], flags)
        assert plans_run(compiled, fn, x, calls[0]) == 3


def positive_definite(x):
    try:
        return torch.linalg.cholesky(x) is not None
    except RuntimeError:
        return False


def test_captures_that_leave_nothing_become_rare_and_hold_up_no_other_kind_of_call():
    compiled, bad = pliant.compile(positive_definite), -torch.eye(2)
    with pytest.warns(pliant.FallbackWarning, match="catches an error") as seen:
        assert not any(compiled(bad) for _ in range(300))
    assert (len(seen), pliant.stats(compiled).captures) == (1, 10)
    assert compiled(torch.eye(3).double())
    assert pliant.stats(compiled).eager_calls == 300


def test_calls_that_keep_raising_are_not_all_captured():
    compiled = pliant.compile(lambda x: x.view(2, -1))
    for _ in range(40):
        with pytest.raises(RuntimeError, match="is invalid"):
            compiled(torch.ones(3))
    assert pliant.stats(compiled).captures == 9
    with pytest.warns(pliant.FallbackWarning, match="only this call"):
        assert [compiled(torch.ones(n)).size(1) for n in (2, 4, 6)] == [1, 2, 3]
    assert pliant.stats(compiled).eager_calls == 41


def test_traces_that_keep_going_out_of_date_are_reported_and_become_rare():
    class Key:
        pass

    compiled = pliant.compile(lambda x, key: x + (id(key) > 0), recompile_limit=4)
    with pytest.warns(pliant.FallbackWarning, match="keep going out of date"):
        assert all(compiled(torch.zeros(1), Key()) == 1 for _ in range(200))
    assert pliant.stats(compiled).captures <= 8


def test_a_refusal_behind_a_branch_on_data_leaves_the_other_side_compiled():
    compiled = pliant.compile(lambda x: x * time.time() * 0 if x.sum() > 0 else x - 1)
    with pytest.warns(pliant.FallbackWarning, match="time"):
        assert compiled(torch.ones(2)).tolist() == [0, 0]
    assert [compiled(torch.zeros(n)).sum().item() for n in (1, 3)] == [-1, -3]
    assert pliant.stats(compiled).eager_calls == 1
    assert not any(compiled(torch.ones(1)) for _ in range(100))
    assert pliant.stats(compiled).captures <= 8


@pytest.mark.parametrize(
    ("fn", "large"),
    [
        (lambda x: torch.full([1], len(x.tolist())), torch.ones(4097)),
        (lambda x: torch.full([1], len(x[x > 0].tolist())), torch.ones(4097)),
        (lambda x: x * 2, torch.ones([1] * 17)),
    ],
)
def test_a_call_past_a_bound_falls_back_alone(fn, large):
    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        for x in (large, torch.ones(5), torch.ones(5)):
            assert_same(compiled(x), fn(x))
    assert pliant.stats(compiled).eager_calls == 1


def test_a_recursion_is_not_captured_again_at_every_level():
    @pliant.compile
    def endless(x):
        return endless(x + 1)

    @pliant.compile
    def timed(x, n):
        return timed(x + 1, n - 1) if n else (time.time(), x)[1]

    with pytest.raises(RecursionError):
        endless(torch.ones(1))
    with pytest.warns(pliant.FallbackWarning, match="time"):
        assert [timed(torch.zeros(1), 40).item() for _ in range(2)] == [40, 40]
    assert pliant.stats(endless).captures <= 4 and pliant.stats(timed).captures <= 4


def test_an_error_that_a_plan_meets_and_eager_does_not_is_reported():
    lenient, strict = (pliant.compile(positive_definite, fullgraph=f) for f in (False, True))
    assert lenient(torch.eye(2)) and strict(torch.eye(2))
    with pytest.warns(pliant.FallbackWarning, match="not positive-definite") as seen:
        assert not lenient(-torch.eye(2)) and not lenient(torch.diag(torch.tensor([1.0, -1.0])))
    with pytest.raises(pliant.CaptureError, match="not positive-definite"):
        strict(-torch.eye(2))
    assert len(seen) == 1


def test_the_last_warning_says_that_it_is():
    compiled = pliant.compile(lambda step: step(), recompile_limit=100)
    steps = [eval(compile("lambda: time.time()", f"step{i}", "eval")) for i in range(66)]
    with pytest.warns(pliant.FallbackWarning) as seen:
        for step in steps:
            compiled(step)
    assert ["further causes" in str(w.message) for w in seen] == [False] * 63 + [True]


@pytest.mark.parametrize("fullgraph", [False, True])
def test_the_stances(fullgraph):
    def fn(x):
        return nn.ReLU()(x) + torch.compiler.is_compiling()

    compiled, x = pliant.compile(fn, fullgraph=fullgraph), torch.zeros(1)
    assert compiled(x) == 1
    with torch.compiler.set_stance("force_eager"), pytest.warns(pliant.FallbackWarning):
        assert compiled(x) == compiled(x.double()) == 0
    with torch.compiler.set_stance("eager_on_recompile"), pytest.warns(pliant.FallbackWarning):
        assert (compiled(x), compiled(x.double())) == (1, 0)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(pliant.CaptureError):
        compiled(x.double())
    assert (compiled(x.double()), pliant.stats(compiled).captures) == (1, 2)
