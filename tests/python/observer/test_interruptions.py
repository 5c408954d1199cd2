"""Signal handlers and finalizers that run in the middle of a capture are no part of it."""

import contextlib
import gc
import random
import signal
import threading
import time
import types
import warnings

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn


@contextlib.contextmanager
def timer(handler, seconds):
    """It counts the process's own time, so a busy machine changes nothing."""
    before = signal.signal(signal.SIGVTALRM, handler)
    try:
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


def dawdle():
    for _ in range(400_000):
        pass


def assert_replays(compiled, fn):
    for n in (4, 1):
        x = randn(n)
        assert_same(compiled(x), fn(x))
    assert pliant.stats(compiled).eager_calls == 0


@pytest.mark.parametrize("error", [TimeoutError, KeyboardInterrupt, RuntimeError])
def test_a_handlers_exception_reaches_the_caller(error):
    def fn(x):
        dawdle()
        return x.cos()

    def handler(*_):
        raise error

    compiled = pliant.compile(fn)
    with pytest.raises(error), timer(handler, 0.005):
        compiled(randn(2))
    assert_replays(compiled, fn)


def test_a_handlers_effects_happen_once():
    log, draws = [], []

    def fn(x):
        log.append("call")
        dawdle()
        return x.cos()

    def handler(*_):
        log.append("signal")
        draws.append(torch.rand(3))

    compiled = pliant.compile(fn, fullgraph=True)
    with timer(handler, 0.005):
        compiled(randn(2))
        assert signal.getsignal(signal.SIGVTALRM) is handler
    compiled(randn(3))
    assert log == ["signal", "call", "call"]
    torch.manual_seed(0)
    assert_same(draws, [(randn(2), torch.rand(3))[1]])


def test_an_interrupt_anywhere_in_a_training_step_leaves_it_compilable():
    def new_step():
        model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4))
        optimizer = torch.optim.Adam(model.parameters())

        def step(x):
            optimizer.zero_grad()
            model(x).sin().sum().backward()
            optimizer.step()

        return pliant.compile(step, fullgraph=True)

    new_step()(randn(3, 4))
    step, start = new_step(), time.process_time()
    step(randn(3, 4))
    rng, seconds = random.Random(0), time.process_time() - start
    for _ in range(25):
        step = new_step()
        with (
            contextlib.suppress(KeyboardInterrupt),
            timer(signal.default_int_handler, rng.uniform(0.01, 0.6) * seconds),
        ):
            step(randn(3, 4))
        torch.set_grad_enabled(True)
        step(randn(5, 4))
        assert pliant.stats(step).eager_calls == 0


def test_a_finalizer_of_older_garbage_runs_once():
    log = []

    class Cycle:
        def __del__(self):
            log.append("finalized")

    def fn(x):
        lists = [[] for _ in range(3000)]  # enough to start the collector
        return x + len(lists)

    compiled = pliant.compile(fn, fullgraph=True)
    gc.collect()
    cycle = Cycle()
    cycle.itself = cycle
    del cycle
    compiled(randn(2))
    assert log == ["finalized"]
    assert_replays(compiled, fn)
    assert log == ["finalized"]


def test_a_loop_that_waits_for_another_thread_ends():
    state = types.SimpleNamespace(done=False)

    def fn(x):
        while not state.done:
            pass
        return x + 1

    finish = threading.Timer(0.2, setattr, (state, "done", True))
    finish.start()
    with warnings.catch_warnings(action="ignore", category=pliant.FallbackWarning):
        assert_same(pliant.compile(fn)(torch.ones(3)), torch.full((3,), 2.0))
    finish.join()
