"""What a custom operator sees of the call that it is in, and what the call sees of it."""

import subprocess
import sys
import types

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import pliant
from harness import check, randn

state = types.SimpleNamespace(last=None)


@torch.library.custom_op("pliant_test::gram", mutates_args=())
def gram(x: torch.Tensor) -> torch.Tensor:
    return x @ x.t() + torch.is_inference_mode_enabled()


@torch.library.custom_op("pliant_test::remember", mutates_args=())
def remember(x: torch.Tensor) -> torch.Tensor:
    state.last = x * 10
    return x + 1


@torch.library.custom_op("pliant_test::step_up", mutates_args=["x"])
def step_up(x: torch.Tensor) -> None:
    x += 1


@pytest.mark.parametrize("mode", [lambda: torch.autocast("cpu"), torch.inference_mode])
def test_it_runs_in_the_mode_of_its_call(mode):
    def fn(x):
        with mode():
            return gram(x)

    calls = [(randn(n, 3),) for n in (2, 5, 1)]
    check(fn, *calls)
    with mode():
        compiled = pliant.compile(lambda x: gram(x), fullgraph=True)
        for (x,) in calls:
            torch.testing.assert_close(compiled(x), gram(x))
    assert pliant.stats(compiled).eager_calls == 0


def test_the_function_sees_the_state_that_it_has_changed():
    compiled = pliant.compile(lambda x: remember(x) + state.last)
    with pytest.warns(pliant.FallbackWarning, match="after a custom operator"):
        for n in (1, 2, 3):
            assert compiled(torch.full([n], n)).tolist() == [11 * n + 1] * n


def test_its_write_does_not_reach_an_earlier_read_by_another_name():
    def fn(a, b):
        before = b * 2
        step_up(a)
        return before

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (2, 4):
        x = torch.zeros(n)
        assert (compiled(x, x).tolist(), x.tolist()) == ([0] * n, [1] * n)
    assert pliant.stats(compiled).eager_calls == 0


def test_the_first_operator_of_a_process_may_follow_an_effect():
    program = """if True:
        import torch, pliant
        compiled = pliant.compile(lambda x: torch.ops.aten.neg(x.add_(1)))
        assert [compiled(torch.zeros(n)).sum() for n in (2, 3)] == [-2, -3]
        assert pliant.stats(compiled).eager_calls == 0
    """
    subprocess.run([sys.executable, "-c", program], check=True)


def test_one_that_names_no_state_may_follow_a_change_of_state():
    log = []

    def fn(x):
        log.append(x.size(0))
        return gram(x)

    compiled = pliant.compile(fn, fullgraph=True)
    for x in (randn(2, 3), randn(5, 3)):
        torch.testing.assert_close(compiled(x), gram(x))
    assert (log, pliant.stats(compiled).eager_calls) == ([2, 5], 0)


shift = 0


def shifted(x):
    return x + shift


@torch.library.custom_op("pliant_test::shifted_by_global", mutates_args=())
def shifted_by_global(x: torch.Tensor) -> torch.Tensor:
    return shifted(x)


def test_it_sees_a_global_that_its_helper_reads():
    def fn(x):
        global shift
        shift = x.size(0)
        return shifted_by_global(x)

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning, match="may read it"):
        assert [compiled(torch.zeros(n)).tolist() for n in (1, 2)] == [[1], [2, 2]]


def test_the_function_sees_the_state_that_it_read_before_the_change():
    def fn(x):
        before = state.last
        return remember(x).sum() * before.sum()

    compiled, state.last = pliant.compile(fn, fullgraph=True), torch.ones(1)
    assert [compiled(torch.ones(n)).item() for n in (1, 2, 3)] == [2, 40, 120]
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)


def test_one_with_state_runs_again_for_a_checkpoint():
    def fn(x):
        return checkpoint(lambda x: x * remember(x.detach()), x, use_reentrant=False)

    x = torch.ones(2, requires_grad=True)
    with pytest.warns(pliant.FallbackWarning, match="would run again"):
        y = pliant.compile(fn)(x)
    state.last = None
    y.sum().backward()
    assert (x.grad.tolist(), state.last.tolist()) == ([2, 2], [10, 10])
