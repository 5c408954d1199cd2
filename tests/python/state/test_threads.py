"""What other threads see of a capture, and what it takes from them: nothing."""

import contextlib
import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn


@contextlib.contextmanager
def repeating(action):
    """Runs `action` over and over on another thread. Yields a list with what each run gave."""
    stop, outcomes = threading.Event(), []

    def work():
        while not stop.wait(0.001):
            try:
                outcomes.append(action())
            except Exception as error:
                outcomes.append(error)

    thread = threading.Thread(target=work)
    thread.start()
    try:
        yield outcomes
    finally:
        stop.set()
        thread.join()


def dawdle():
    for _ in range(1_000_000):
        pass


def test_another_threads_changes_are_neither_lost_nor_replayed():
    log, counts = [], {"ours": 0, "theirs": 0}

    def fn(x):
        log.append("ours")
        counts["ours"] += 1
        dawdle()
        return x + len(counts)

    def other():
        log.append("theirs")
        counts["theirs"] += 1

    compiled = pliant.compile(fn, fullgraph=True)
    with repeating(other) as runs:
        compiled(randn(2))
    for n in (3, 1):
        assert compiled(torch.zeros(n)).tolist() == [2] * n
    assert len(runs) > 1
    assert counts == {"ours": 3, "theirs": len(runs)}
    assert (log.count("ours"), log.count("theirs")) == (3, len(runs))


def test_another_thread_sees_the_real_model():
    model = nn.Linear(2, 2)
    weight = model.weight

    def fn(x):
        first = next(model.parameters())
        model.last = x * 2
        dawdle()
        return x @ first

    def other():
        (gradient,) = torch.autograd.grad(model(torch.ones(2)).sum(), weight)
        return model.weight is weight and gradient.eq(1).all().item()

    compiled = pliant.compile(fn, fullgraph=True)
    with repeating(other) as runs:
        compiled(randn(3, 2))
    assert len(runs) > 1
    assert set(runs) == {True}
    x = randn(5, 2)
    assert_same((compiled(x), model.last), (x @ weight, x * 2))


def test_a_warm_function_serves_during_another_capture():
    state = {"is_inside": False}
    warm = pliant.compile(lambda x: x * 2, fullgraph=True)
    warm(randn(2))

    @torch.library.custom_op("pliant_test::note_place", mutates_args=())
    def note_place(x: torch.Tensor, is_inside: bool) -> torch.Tensor:
        state["is_inside"] = is_inside
        return x.clone()

    def slow(x):
        x = note_place(x, True)
        dawdle()
        return note_place(x, False)

    def serve():
        return state["is_inside"] and warm(torch.ones(3)).tolist() == [2] * 3 and state["is_inside"]

    with repeating(serve) as runs:
        pliant.compile(slow, fullgraph=True)(randn(2))
    assert runs.count(True) > 1
    assert pliant.stats(warm).eager_calls == 0


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_during_a_capture_has_its_collector():
    def fork():
        if (child := os.fork()) == 0:
            os._exit(not gc.isenabled())
        return os.waitpid(child, 0)[1]

    compiled = pliant.compile(lambda x: dawdle() or x + 1, fullgraph=True)
    with repeating(fork) as runs:
        compiled(randn(2))
    assert set(runs) == {0}
    assert compiled(torch.zeros(3)).tolist() == [1] * 3


def test_two_threads_never_pop_the_same_item():
    queue, weight = [], randn(200, 200)
    compiled = pliant.compile(lambda x: (queue.pop(), x @ weight @ weight), fullgraph=True)
    with ThreadPoolExecutor(2) as pool:
        for _ in range(30):
            queue[:] = "ab"
            assert sorted(item for item, _ in pool.map(compiled, [weight] * 2)) == ["a", "b"]
    assert pliant.stats(compiled).eager_calls == 0


def test_a_capture_may_wait_for_a_thread_that_needs_one():
    inner = pliant.compile(lambda x: x + 1)
    pool = ThreadPoolExecutor(1)

    @functools.cache
    def table():
        return pool.submit(inner, torch.zeros(())).result(timeout=60)

    compiled = pliant.compile(lambda x: x + table(), fullgraph=True)
    with pool, pytest.warns(pliant.FallbackWarning, match="another thread's capture"):
        assert [compiled(torch.zeros(n)).sum() for n in (2, 3)] == [2, 3]
    assert pliant.stats(compiled).eager_calls == 0
