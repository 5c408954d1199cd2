"""State that reaches a call by an unusual route, and changes that must cost no capture."""

import copy
import functools
import sys
import types
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_same, check, randn


def test_item_methods_that_are_written_in_c():
    class Settings:
        __getitem__, __setitem__ = object.__getattribute__, object.__setattr__

    def fn(x):
        settings["seen"] = x.sum()
        return x - settings["shift"]

    settings, compiled = Settings(), pliant.compile(fn, fullgraph=True)
    for settings.shift in (1, 4, 9):
        assert compiled(torch.ones(settings.shift)).unique().tolist() == [1 - settings.shift]
        assert settings.seen == settings.shift


@pytest.mark.parametrize(
    "pair",
    [(range(1, 6, 2), range(1, 7, 2)), (range(0), range(3, 3)), (0j, -0j), ((1,), (True,))],
    ids=str,
)
def test_constants_that_are_equal_and_not_the_same(pair):
    compiled = pliant.compile(lambda x, value: (x + 1, repr(value)), fullgraph=True)
    for n, value in enumerate(pair * 2):
        assert compiled(randn(n), value)[1] == repr(value)


def test_an_import_gives_the_present_module(monkeypatch):
    def fn(x):
        import pliant_test_flags

        return x + pliant_test_flags.shift

    compiled = pliant.compile(fn, fullgraph=True)
    for shift in (1, 2, 3):
        module = types.ModuleType("pliant_test_flags")
        module.shift = shift
        monkeypatch.setitem(sys.modules, "pliant_test_flags", module)
        assert compiled(torch.zeros(shift)).tolist() == [shift] * shift


def test_a_hit_in_a_bounded_cache_counts_as_a_use():
    def misses(wrap):
        seen = []

        @functools.lru_cache(2)
        def table(key):
            seen.append(key)
            return torch.full((), len(key))

        fn = wrap(lambda x, key: x + table(key))
        keys = ["a", "bb", "a", "ccc", "a", "bb", "bb", "ccc", "a"]
        return [fn(torch.zeros(n), key).sum().item() for n, key in enumerate(keys)], seen

    assert misses(functools.partial(pliant.compile, fullgraph=True)) == misses(lambda fn: fn)


@pytest.mark.parametrize("kind", [np.int8, np.uint16, np.int32, np.int64])
def test_a_numpy_integer_as_an_index(kind):
    factors = [2.0, 3.0, 5.0]
    compiled = pliant.compile(lambda x, i: x * factors[i] + len(factors[:i]), fullgraph=True)
    assert [compiled(torch.ones(i + 1), kind(i))[0] for i in range(3)] == [2, 4, 7]


@pytest.mark.parametrize("kind", [np.float64, np.int64])
def test_a_numpy_number_is_a_variable_and_keeps_its_class(kind):
    check(lambda x, k: (x * k, x.size(0) * k, k), *[(randn(n), kind(n + 2)) for n in (3, 1, 6)])


SYMBOLIC = {
    "one_hot": lambda x, k: F.one_hot(x.argmax(1), x.size(1)),
    "pad": lambda x, k: F.pad(x, (2, 0), value=k),
    "dropout": lambda x, k: F.dropout(x, k),
    "scale": lambda x, k: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=k),
    "tensor": lambda x, k: torch.tensor([x.size(0), 2, x.size(1)]),
    "list index": lambda x, k: x[[x.size(0) - 1, 0]],
    "divmod": lambda x, k: x + sum(divmod(x.size(0), 3)),
    "round": lambda x, k: x + round(x.size(0) * 7, -1),
    "bits": lambda x, k: x + (x.size(0) << 2) + (x.size(1) & 3) + ~x.size(1),
}


@pytest.mark.parametrize("name", SYMBOLIC)
def test_a_number_stays_a_variable(name):
    check(SYMBOLIC[name], *[(randn(n, n + 1), n / 10) for n in (2, 5, 3)])


def test_a_split_by_many_lengths():
    def fn(x, lengths):
        return x.split(lengths.tolist())[-1] * 2

    lengths = [torch.randint(3, (1500,)) for _ in range(2)]
    check(fn, *[(randn(int(n.sum())), n) for n in lengths])


def test_an_ops_warning_follows_the_present_sizes():
    compiled = pliant.compile(lambda x: x.var(0), fullgraph=True)
    for rows in (1, 4, 1, 2):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            compiled(randn(rows, 2))
        assert ["degrees of freedom" in str(w.message) for w in caught] == [True] * (rows == 1)
    assert pliant.stats(compiled).captures == 1


def test_a_warning_that_a_filter_raises_can_be_caught():
    def fn(x):
        try:
            warnings.warn("going away", FutureWarning, stacklevel=1)
        except FutureWarning:
            return x - 1
        return x + 1

    compiled = pliant.compile(fn, fullgraph=True)
    for n, (action, want) in enumerate([("error", -1), ("ignore", 1), ("error", -1)], 1):
        with warnings.catch_warnings():
            warnings.filterwarnings(action, "going")
            assert compiled(torch.zeros(n)).tolist() == [want] * n


def test_a_new_object_in_each_call_costs_no_capture():
    class Box:
        def __init__(self, n):
            self.x = randn(n)

    def fn(box):
        return sum(b.x for b in [box]) + dict({"box": box}.items())["box"].x

    compiled = pliant.compile(fn, fullgraph=True)
    for box in map(Box, range(5)):
        assert_same(compiled(box), box.x * 2)
    assert pliant.stats(compiled).captures == 1


def test_only_what_was_read_of_a_class_is_guarded():
    class Scale(torch.nn.Module):
        requests, name = 0, "ab"

        def forward(self, x):
            return x * len(self.name)

    compiled = pliant.compile(Scale(), fullgraph=True)
    for Scale.requests in range(5):
        assert compiled(torch.ones(Scale.requests)).sum() == 2 * Scale.requests
        copy.copy(Scale())  # which leaves a note in the class
    assert pliant.stats(compiled).captures == 1
    Scale.name = "abc"
    assert compiled(torch.ones(1)) == 3


def test_a_custom_operator_sees_the_state_that_was_set_before_it():
    state = {"shift": 0}

    @torch.library.custom_op("pliant_test::shifted", mutates_args=())
    def shifted(x: torch.Tensor) -> torch.Tensor:
        return x + state["shift"]

    def fn(x):
        state["shift"] = 5
        y = shifted(x)
        state["shift"] = 0
        return y

    compiled = pliant.compile(fn)
    with pytest.warns(pliant.FallbackWarning, match="custom operator that may read it"):
        assert [compiled(torch.zeros(n)).tolist() for n in (1, 2)] == [[5], [5, 5]]


def test_a_setting_that_is_a_number():
    compiled = pliant.compile(lambda x: x + torch.get_num_threads(), fullgraph=True)
    before = torch.get_num_threads()
    try:
        for count in (1, 2, 3, 1):
            torch.set_num_threads(count)
            assert compiled(torch.zeros(count)).tolist() == [count] * count
    finally:
        torch.set_num_threads(before)
