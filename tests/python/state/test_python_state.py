"""Python state that a function reads or writes. Each scenario is built twice, and played twice."""

import abc
import collections
import contextlib
import contextvars
import copy
import dataclasses
import enum
import functools
import gc
import itertools
import sys
import threading
import types
import typing
import weakref

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn

SCENARIOS = []
GAIN = 2.0


def scenario(captures):
    """A scenario yields its function, and then changes the state before each call.

    What it yields after a call is compared too.
    """
    return lambda build: SCENARIOS.append(pytest.param(build, captures, id=build.__name__))


@scenario(captures=2)
def global_number_becomes_an_input_once_it_changes():
    global GAIN
    yield lambda x: x * GAIN
    for GAIN in (2.0, 2.0, 3.0, -1.0, 0.5):  # noqa: B007
        yield


@scenario(captures=2)
def cells_are_read_and_written():
    count, bias = 0, None

    def fn(x):
        nonlocal count
        count += 1
        return x * count + bias

    yield fn
    for step in range(4):
        bias = torch.full((1,), float(step))
        yield count


@scenario(captures=1)
def a_generic_object_is_read_through_a_wrapper_made_inside():
    class Box(typing.Generic[typing.AnyStr]):
        pass

    def shift(x):
        return x + box.bias

    box = Box()
    yield lambda x: functools.wraps(shift)(lambda y: shift(y) * 2)(x)
    for step in range(3):
        box.bias = torch.full((1,), float(step))
        yield


@scenario(captures=3)
def attributes_come_and_go():
    options = types.SimpleNamespace()
    yield lambda x: x + getattr(options, "shift", 0) if not hasattr(options, "off") else x
    yield
    options.shift = 4
    yield
    options.off = True
    yield
    del options.off, options.shift
    yield


@scenario(captures=4)
def class_attributes_methods_and_defaults_are_replaced():
    class Scale:
        factor = "double"

        def __call__(self, x, shift=1):
            return x * len(self.factor) + shift

    scale = Scale()
    yield lambda x: scale(x)
    yield
    Scale.factor = "x"
    yield
    Scale.__call__.__defaults__ = (5,)
    yield
    Scale.__call__ = lambda self, x: -x
    yield


@scenario(captures=2)
def slots_behind_a_property():
    class Total:
        __slots__ = ("_value",)
        value = property(lambda self: self._value, lambda self, v: setattr(self, "_value", v))

    total = Total()
    total.value = torch.zeros(())

    def fn(x):
        total.value = total.value + x.sum()
        return total.value * 2

    yield fn
    yield total.value
    yield total.value
    total.value = 1.5
    yield total.value


@scenario(captures=1)
def a_list_is_only_appended_to():
    log = []
    yield lambda x: log.append({"mean": x.mean(), "size": len(x)})
    for _ in range(4):
        yield list(log)


@scenario(captures=2)
def containers_are_rearranged():
    queue, table = [torch.zeros(1), torch.ones(1)], {"a": 1, "b": 1}

    def fn(x):
        queue.insert(0, queue.pop() + x.sum())
        first = next(iter(table))
        table[first] = table.pop(first)
        return first

    yield fn
    for _ in range(5):
        yield list(queue), list(table)


@scenario(captures=2)
def an_ordered_dict_changes_only_its_order():
    steps = collections.OrderedDict(a=torch.sin, b=torch.exp)
    yield lambda x: functools.reduce(lambda y, step: step(y), steps.values(), x)
    yield
    steps.move_to_end("a")
    yield


@scenario(captures=2)
def two_names_come_to_mean_one_object():
    written, read = {"n": "a"}, {"n": "a"}

    def fn(x):
        written["n"] = "changed"
        return read["n"]

    yield fn
    yield
    written = read = {"n": "a"}
    yield


@scenario(captures=2)
def enums_partials_and_generators():
    class Kind(enum.Enum):
        UP, DOWN = 1, -1

    state = {"kind": Kind.UP}
    add = functools.partial(torch.add, alpha=2)
    yield lambda x: add(x, sum(k.value for k in Kind if k is state["kind"]))
    yield
    state["kind"] = Kind.DOWN
    yield


@scenario(captures=2)
def context_variables_and_thread_locals():
    level, local = contextvars.ContextVar("level", default="low"), threading.local()
    local.calls = []

    @contextlib.contextmanager
    def raised():
        token = level.set("high")
        yield
        level.reset(token)

    def fn(x):
        with raised():
            local.calls.append(level.get())
        return level.get()

    yield fn
    yield
    level.set("middle")
    yield list(local.calls)
    yield list(local.calls), level.get()


@scenario(captures=2)
def a_cached_function_runs_once():
    runs = []

    @functools.cache
    def table(name):
        runs.append(name)
        return torch.tensor(float(len(runs)))

    yield lambda x: x * table("t")
    yield
    yield list(runs)
    table.cache_clear()
    yield list(runs)
    yield list(runs)


@scenario(captures=3)
def modules_gain_hooks_and_change_mode():
    model = nn.Sequential(nn.Tanh(), nn.Dropout(0.5))
    yield model
    yield
    hook = model[0].register_forward_hook(lambda module, args, out: out * 3)
    yield
    hook.remove()
    model.eval()
    yield


@pytest.mark.parametrize(("build", "captures"), SCENARIOS)
def test_scenario(build, captures):
    def play(wrap):
        torch.manual_seed(0)
        script = build()
        fn = wrap(next(script))
        return fn, [(state, fn(randn(2 + i))) for i, state in enumerate(script)]

    compiled, got = play(functools.partial(pliant.compile, fullgraph=True))
    assert_same(got, play(lambda fn: fn)[1])
    assert pliant.stats(compiled).captures == captures, pliant.explain(compiled)


def test_objects_made_in_the_call_are_rebuilt():
    Pair = collections.namedtuple("Pair", "x n")

    @dataclasses.dataclass
    class Result:
        pair: Pair
        links: list

    def fn(x):
        result = Result(Pair(x + 1, len(x)), [])
        result.links += [result, result.links]
        return result

    compiled = pliant.compile(fn, fullgraph=True)
    first, second = compiled(torch.zeros(2)), compiled(torch.zeros(3))
    assert_same(second.pair, Pair(torch.ones(3), 3))
    assert second.links[0] is second and second.links[1] is second.links is not first.links
    assert pliant.stats(compiled).captures == 1


def test_nested_and_keyword_arguments():
    def fn(batch, *, scale=1, **rest):
        return torch.cat(batch["parts"]) * scale + rest["shift"][0]

    compiled = pliant.compile(fn, fullgraph=True)
    for sizes, scale in [((2, 3), 2), ((0, 9), 5), ((1, 1, 1), 2)]:
        batch = {"parts": [randn(n) for n in sizes]}
        parts = list(batch["parts"])
        assert_same(
            compiled(batch, scale=scale, shift=(0.5,)), fn(batch, scale=scale, shift=(0.5,))
        )
        assert all(a is b for a, b in zip(batch["parts"], parts, strict=True))
    assert pliant.stats(compiled).captures == 2


def test_the_class_of_an_input_is_guarded_if_it_is_asked_for():
    compiled = pliant.compile(lambda x: (isinstance(x, nn.Parameter), type(x)), fullgraph=True)
    assert compiled(randn(1, grad=True)) == (False, torch.Tensor)
    assert compiled(nn.Parameter(randn(1))) == (True, nn.Parameter)


def test_is_compiling_is_true_only_during_capture():
    assert pliant.compile(lambda: torch.compiler.is_compiling(), fullgraph=True)()
    assert not torch.compiler.is_compiling()


def test_guards_keep_neither_the_model_nor_the_batch_alive():
    apply = pliant.compile(lambda model, x: model(x), fullgraph=True)
    model, x = nn.Sequential(nn.Linear(2, 2)), randn(3, 2)
    apply(model, x).sum().backward()
    references = [weakref.ref(value) for value in (model, model[0].weight, x)]
    del model, x
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_a_dict_that_borrows_its_methods_for_attributes():
    class Dots(dict):
        __getattr__, __setattr__ = dict.get, dict.__setitem__

    def fn(x, state):
        state.rows = len(x) * state.k

    compiled = pliant.compile(fn, fullgraph=True)
    for k in (2, 3, 4):
        compiled(randn(k), state := Dots(k=k))
        assert_same(dict(state), {"k": k, "rows": k * k})


def test_a_cached_function_sees_real_tensors_and_runs_in_order():
    model, log = nn.Linear(2, 2), []
    weights = functools.cache(lambda: list(model.parameters()))
    once = functools.cache(lambda: log.append("once"))
    reads = pliant.compile(lambda x: next(model.parameters()) @ x + weights()[1], fullgraph=True)
    writes = pliant.compile(lambda: log.append("call") or once(), fullgraph=True)
    with pytest.warns(pliant.FallbackWarning, match="only this call"):
        for _ in range(3):
            reads(randn(2))
            writes()
    assert weights()[0] is model.weight
    assert log == ["call", "once", "call", "call"]
    assert (pliant.stats(reads).eager_calls, pliant.stats(writes).eager_calls) == (0, 1)


def test_a_first_import_keeps_its_effects(tmp_path, monkeypatch):
    log = []
    monkeypatch.setitem(sys.modules, "pliant_test_log", types.SimpleNamespace(log=log))
    (tmp_path / "pliant_test_plugin.py").write_text("from pliant_test_log import log\nlog += [1]")
    monkeypatch.syspath_prepend(tmp_path)

    def fn():
        log.append(0)
        import pliant_test_plugin  # noqa: F401

    compiled = pliant.compile(fn, fullgraph=True)
    with pytest.warns(pliant.FallbackWarning, match="only this call"):
        for _ in range(3):
            compiled()
    assert log == [0, 1, 0, 0]
    assert pliant.stats(compiled).eager_calls == 1


def test_identity_is_that_of_the_real_objects():
    auto, pair, weight = -1, (randn(1), 2), randn(1)
    scales = {id(weight): 3}
    fn = lambda k, p, w: (k is auto, p is pair, scales.get(id(w)), p)  # noqa: E731
    compiled = pliant.compile(fn, fullgraph=True)
    for args in [(-1, pair, weight), (5, pair, weight), (-1, (pair[0], 2), randn(1))] * 2:
        assert compiled(*args)[:3] == fn(*args)[:3]
        assert compiled(*args)[3] is args[1]


@pytest.mark.parametrize(
    "read",
    [
        lambda groups: sum(itertools.chain.from_iterable(reversed(groups))),
        lambda groups: len(list(filter(None, groups))),
        lambda groups: sum(itertools.starmap(lambda *items: len(items), groups)),
    ],
)
def test_lists_that_c_iterators_look_into_are_guarded(read):
    groups = [[1], []]
    compiled = pliant.compile(lambda: read(groups), fullgraph=True)
    compiled()
    groups[1].append(5)
    assert compiled() == read(groups)


def test_a_replayed_write_does_not_disturb_the_callers_loop():
    shares = collections.OrderedDict(a=1.0, b=3.0)
    compiled = pliant.compile(lambda k: shares.update({k: shares[k] / 2}), fullgraph=True)
    for key in shares:
        compiled(key)
    assert shares == {"a": 0.5, "b": 1.5}


def test_a_weak_reference_is_followed_and_not_kept():
    target = nn.Identity()
    reference = weakref.ref(target)
    compiled = pliant.compile(lambda: reference() is None, fullgraph=True)
    assert not compiled()
    del target
    assert compiled()


def test_registering_with_an_abstract_class_is_noticed():
    class Marker(abc.ABC):  # noqa: B024
        pass

    compiled = pliant.compile(lambda x: isinstance(x, Marker), fullgraph=True)
    assert not compiled("text")
    Marker.register(str)
    assert compiled("text")


def test_legacy_tensor_classes_and_new_tensor():
    fn = lambda x: (isinstance(x, torch.DoubleTensor), x.new_tensor([1, len(x)]))  # noqa: E731
    x = randn(3).double()
    assert_same(pliant.compile(fn, fullgraph=True)(x), fn(x))


def test_class_and_mapping_patterns():
    @dataclasses.dataclass
    class Step:
        kind: str
        amount: object

    def fn(x, step):
        match step:
            case Step("add", amount=int(n)):
                return x + n
            case Step(_, torch.Tensor() as y):
                return x * y
            case {"shift": y}:
                return x - y
        return x

    compiled = pliant.compile(fn, fullgraph=True)
    for size in (2, 3):
        x, y = randn(size), randn(size)
        for step in (Step("add", size), Step("add", y), Step("mul", 1), {"shift": y}, {}, None):
            assert_same(compiled(x, step), fn(x, step))
    assert pliant.stats(compiled).captures == 7


def test_a_cached_property_is_filled_once():
    class Table:
        size = 2

        @functools.cached_property
        def rows(self):
            return torch.arange(self.size)

    compiled, table = pliant.compile(lambda t: t.rows + 1, fullgraph=True), Table()
    assert compiled(table).tolist() == [1, 2]
    table.size = 3
    assert compiled(table).tolist() == [1, 2]
    del table.rows
    assert (compiled(table).tolist(), table.rows.tolist()) == ([1, 2, 3], [0, 1, 2])


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_of_an_object_follows_the_original(duplicate):
    class Config:
        def __init__(self):
            self.widths = [1]

    def fn(config):
        twin = duplicate(config)
        twin.widths.append(2)
        twin.is_copy = True
        return twin

    compiled, ours, theirs = pliant.compile(fn, fullgraph=True), Config(), Config()
    for name in ("a", "a", "b"):
        ours.name = theirs.name = name
        assert (vars(compiled(ours)), vars(ours)) == (vars(fn(theirs)), vars(theirs))
