"""A compiled module is compiled however it is reached."""

import abc
import copy
import pickle
import typing
from itertools import product

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, randn

RUNS = []


def note_run(module, inputs):
    RUNS.append(torch.compiler.is_compiling())


class Coder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 3), nn.Tanh())
        self.decoder = nn.Linear(3, 4)
        self.encoder[0].register_forward_pre_hook(note_run)

    def forward(self, x):
        return self.decoder(self.encoder(x))

    def encode(self, x):
        return self.encoder(x).tolist()

    def twice(self, x):
        return self(self(x))


class Adapter(nn.Module):
    """Passes on what it lacks, as the wrappers of libraries do."""

    def __init__(self):
        super().__init__()
        self.base = Coder()

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(self.base, name)


def assert_compiled(ours, theirs):
    for rows in (3, 1, 0, 6):
        x = randn(rows, 4)
        want = theirs(x)
        RUNS.clear()
        assert_same(ours(x), want)
        assert RUNS
        assert all(RUNS)


@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize(
    ("cls", "name"),
    [(Coder, "__call__"), (Coder, "forward"), *product((Coder, Adapter), ("encode", "twice"))],
)
def test_each_route_is_compiled(cls, name, inplace):
    model = cls()
    plain = copy.deepcopy(model)
    compiled = pliant.compile(model, inplace=inplace)
    assert (compiled is model) == inplace
    assert_compiled(getattr(compiled, name), getattr(plain, name))
    stats = pliant.stats(compiled)
    assert (stats.compiles, stats.eager_calls) == (1, 0)
    assert stats.calls >= 4


def test_in_place_reaches_whoever_holds_the_module():
    outer = nn.Sequential(Coder(), nn.ReLU())
    plain = copy.deepcopy(outer)
    pliant.compile(outer[0], inplace=True)
    assert_compiled(outer, plain)
    assert isinstance(outer[0], Coder)
    assert list(outer.state_dict()) == list(plain.state_dict())


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_of_a_module_that_is_compiled_in_place(duplicate):
    outer = nn.Sequential(Coder())
    plain = copy.deepcopy(outer)
    pliant.compile(outer[0], inplace=True)
    other = duplicate(outer)
    nn.init.zeros_(outer[0].decoder.weight)
    assert_compiled(other, plain)


@pytest.mark.parametrize("first", [abc.ABC, typing.Generic[typing.AnyStr]])
def test_in_place_with_a_base_that_has_slots(first):
    class Mixed(first, Coder):
        pass

    model = Mixed()
    plain = copy.deepcopy(model)
    assert_compiled(pliant.compile(model, inplace=True), plain)


def test_only_a_module_is_compiled_in_place():
    with pytest.raises(TypeError, match="only a module"):
        pliant.compile(torch.sin, inplace=True)


def test_the_original_stays_eager():
    model = Coder()
    pliant.compile(model).encode(randn(2, 4))
    RUNS.clear()
    model.encode(randn(2, 4))
    assert RUNS == [False]
