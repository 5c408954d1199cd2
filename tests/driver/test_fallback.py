"""What cannot be captured runs eagerly, once, with one warning; and torch is left as it was."""

import bdb
import contextlib
import operator
import random
import sys
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import pliant
from harness import assert_same, randn

ITERATOR = iter(range(100))


def torch_state():
    keys = torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()
    flags = torch.is_grad_enabled(), torch._C._is_view_replay_enabled()
    return str(keys), flags, sys.gettrace(), sys.exc_info(), torch.get_rng_state().tolist()


@pytest.mark.parametrize(
    ("fn", "cause"),
    [
        (lambda x: x * time.time(), "time.time"),
        (lambda x: x * random.seed(0), "seed"),
        (lambda x: x * np.random.rand(), "rand"),
        (lambda x: x * next(ITERATOR), "range_iterator"),
        (lambda x: list(map(operator.attrgetter("shape"), [x])), "attrgetter"),
        (lambda x: "{0.shape}".format(x), "format"),  # noqa: UP030, UP032
        (lambda x: open(__file__), "open"),  # noqa: SIM115
        (lambda x: x.data_ptr(), "data_ptr"),
        (lambda x: (x.requires_grad_() * 2).grad, "grad"),
        (lambda x: x.t_(), "shape of an input"),
        (lambda x: x.to("meta"), "meta"),
        (lambda x: x.to_sparse(), "a tensor is sparse"),
        (lambda x: torch.rand(2, generator=torch.default_generator), "Generator"),
        (lambda x: iter([x]), "outlives the call"),
        (lambda x: torch.set_grad_enabled(False) and None, "grad mode"),
    ],
)
def test_the_cause_is_named(fn, cause):
    before = torch_state()
    with pytest.raises(pliant.CaptureError, match=cause):
        pliant.compile(fn, fullgraph=True)(torch.ones(2, 2))
    assert torch_state() == before


def test_effects_happen_once_and_there_is_one_warning():
    log = []

    def fn(x):
        log.append("start")
        x.add_(1)
        noise = torch.rand(1)
        try:
            with torch.no_grad():
                time.time()
        except BaseException:
            log.append("handler")
        finally:
            log.append("end")
        return noise

    compiled, x = pliant.compile(fn), torch.zeros(1)
    with pytest.warns(pliant.FallbackWarning, match=r"test_fallback.py:\d+: .*time.time") as seen:
        draws = [compiled(x) for _ in range(3)]
    torch.manual_seed(0)
    assert_same(draws, [torch.rand(1) for _ in range(3)])
    assert (len(seen), log, x.item()) == (1, ["start", "end"] * 3, 3)
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (2, 3)


def test_a_context_manager_is_not_finished_by_a_capture_that_gives_up():
    log = []

    @contextlib.contextmanager
    def logged():
        try:
            yield
        finally:
            log.append("closed")

    def fn():
        with logged():
            time.time()

    with pytest.warns(pliant.FallbackWarning):
        pliant.compile(fn)()
    assert log == ["closed"]


def test_only_the_calls_that_reach_the_cause_fall_back():
    compiled = pliant.compile(lambda x: x * time.time() * 0 if len(x) > 3 else x + 1)
    with pytest.warns(pliant.FallbackWarning):
        results = [compiled(torch.zeros(n)).sum().item() for n in (5, 2, 6, 3)]
    assert (results, pliant.stats(compiled).eager_calls) == ([0, 2, 0, 3], 2)


class Subclass(torch.Tensor):
    __slots__ = ("unit",)


@pytest.mark.parametrize(
    "use",
    [
        lambda fn, x: fn(x.to("meta")).shape,
        lambda fn, x: fn(x.to_sparse()).to_dense(),
        lambda fn, x: fn(x.as_subclass(Subclass)),
        lambda fn, x: fn(x.to(torch.complex64).conj()),
        lambda fn, x: fn(x._neg_view()),
        lambda fn, x: torch.vmap(fn)(x),
        lambda fn, x: torch.func.jvp(fn, (x,), (x,)),
        lambda fn, x: fn(torch.nested.nested_tensor([x, x])).unbind(),
    ],
)
def test_other_kinds_of_tensor_never_reach_a_kernel(use):
    fn = lambda x: x.sin() * 2  # noqa: E731
    compiled, x = pliant.compile(fn), randn(3, 2)
    compiled(randn(2, 2))
    with pytest.warns(pliant.FallbackWarning):
        assert_same(use(compiled, x), use(fn, x))
    assert_same(compiled(x), fn(x))
    assert pliant.stats(compiled).eager_calls == 1


def test_an_error_that_the_function_catches():
    def fn(x):
        try:
            return x.view(2, -1)
        except RuntimeError:
            return x.sum()

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning):
        assert [compiled(torch.ones(n)).dim() for n in (5, 4, 7, 6)] == [0, 2, 0, 2]
    assert pliant.stats(compiled).eager_calls == 2


@pytest.mark.parametrize("error", [LookupError, KeyboardInterrupt])
def test_the_functions_own_exception_is_raised_once(error):
    pending = [error]

    def fn(x):
        if pending:
            raise pending.pop()
        return x + 1

    compiled, before = pliant.compile(fn, fullgraph=True), torch_state()
    with pytest.raises(error):
        compiled(torch.zeros(1))
    assert torch_state() == before
    assert compiled(torch.zeros(1)) == 1


def test_the_number_of_traces_is_bounded():
    compiled = pliant.compile(lambda x, name: x + len(name))
    with pytest.warns(pliant.FallbackWarning, match="recompile_limit of 64"):
        assert [compiled(torch.zeros(()), "a" * n) for n in range(70)] == list(range(70))
    assert pliant.stats(compiled).captures == 64


def test_the_size_of_a_graph_is_bounded():
    def fn(x):
        return torch.stack(x.unbind()).sum()

    with pytest.raises(pliant.CaptureError, match="more than 100000 nodes"):
        pliant.compile(fn, fullgraph=True)(torch.ones(100_001))


def test_the_nesting_of_arguments_is_bounded_and_cycles_work():
    def innermost(nest):
        while isinstance(nest, list):
            nest = nest[0]
        return nest + 1

    nest = torch.ones(1)
    for _ in range(100_000):
        nest = [nest]
    with pytest.raises(pliant.CaptureError, match="nested more than 1000 deep"):
        pliant.compile(innermost, fullgraph=True)(nest)
    compiled = pliant.compile(lambda ring: ring[1][1][0] + 1, fullgraph=True)
    for size in (2, 3):
        ring = [torch.zeros(size)]
        ring.append(ring)
        assert compiled(ring).tolist() == [1] * size
    assert pliant.stats(compiled).captures == 1


def test_a_debugger_steps_over_a_compiled_call_and_stops_in_a_fallback():
    def opaque(x):
        time.time()
        return x

    compiled, native = pliant.compile(torch.nn.Linear(2, 2), fullgraph=True), pliant.compile(opaque)

    def program():
        x = compiled(randn(3, 2))
        x = compiled(x[:1])
        return native(x)

    class Stepper(bdb.Bdb):
        def user_line(self, frame):
            if frame.f_code in (program.__code__, opaque.__code__):
                lines.append((frame.f_code.co_name, frame.f_lineno - frame.f_code.co_firstlineno))

    lines, previous = [], sys.gettrace()
    with pytest.warns(pliant.FallbackWarning):
        Stepper().runcall(program)
    sys.settrace(previous)
    assert lines == [("program", 1), ("program", 2), ("program", 3), ("opaque", 1), ("opaque", 2)]


def test_a_trace_function_is_put_back():
    def tracer(frame, event, argument):
        return None

    previous = sys.gettrace()
    sys.settrace(tracer)
    try:
        pliant.compile(torch.sin, fullgraph=True)(randn(2))
        assert sys.gettrace() is tracer
    finally:
        sys.settrace(previous)


def test_first_calls_on_many_threads():
    fn = lambda x: (x @ x.t()).softmax(1)  # noqa: E731
    compiled, start = pliant.compile(fn, fullgraph=True), threading.Barrier(6)

    def work(seed):
        inputs = [torch.full((seed + n, 3), 0.1 * n) for n in range(30)]
        start.wait()
        assert_same([compiled(x) for x in inputs], [fn(x) for x in inputs])

    with ThreadPoolExecutor(6) as pool, warnings.catch_warnings(action="error"):
        list(pool.map(work, range(6)))
    assert pliant.stats(compiled).captures == 1


@pytest.mark.filterwarnings("ignore:.*quantiz")
def test_a_quantized_tensor_never_reaches_a_kernel():
    compiled, x = pliant.compile(torch.relu), randn(3, 2)
    compiled(x)
    quantized = torch.quantize_per_tensor(x, 0.1, 3, torch.qint8)
    with pytest.warns(pliant.FallbackWarning, match="a tensor is quantized"):
        assert_same(compiled(quantized).dequantize(), quantized.relu().dequantize())


@pytest.mark.parametrize("route", ["definition", "packet", "overload"])
def test_an_operator_with_a_declared_effect_runs_once_for_each_call(route):
    tickets = []

    @torch.library.custom_op(f"tests::ticket_{route}", mutates_args=())
    def ticket(x: torch.Tensor) -> torch.Tensor:
        tickets.append(len(x))
        return x * len(tickets)

    ticket.register_effect(torch.library.EffectType.ORDERED)
    packet = getattr(torch.ops.tests, f"ticket_{route}")
    op = {"definition": ticket, "packet": packet, "overload": packet.default}[route]
    compiled = pliant.compile(lambda x: op(x) + 1)
    with pytest.warns(pliant.FallbackWarning, match="declared to have side effects"):
        assert compiled(torch.ones(2)).tolist() == [2, 2]
    assert compiled(torch.ones(3)).tolist() == [3, 3, 3]
    assert tickets == [2, 3]
