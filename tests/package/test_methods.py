"""A compiled module is compiled however it is reached."""

import abc
import copy
import gc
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


def test_in_place_hooks_and_methods_see_the_module_itself():
    class Named(nn.Linear):
        def forward(self, x):
            return super().forward(x) * factors[self]

    model = Named(4, 2)
    factors, seen = {model: 3.0}, []
    model.register_forward_hook(lambda module, inputs, output: seen.append(module))
    pliant.compile(model, inplace=True)
    for rows in (3, 5):
        x = randn(rows, 4)
        assert_same(model(x), nn.Linear.forward(model, x) * 3)
    assert seen == [model, model]
    stats = pliant.stats(model)
    assert (stats.calls, stats.compiles, stats.eager_calls) == (2, 1, 0)


@pytest.mark.parametrize("inplace", [False, True])
def test_state_in_the_class_and_in_slots_is_shared(inplace):
    class Scaled(nn.Module):
        __slots__ = ("shift",)
        scale = 1.0

        @classmethod
        def rescale(cls, scale):
            cls.scale = scale

        def forward(self, x):
            return x * self.scale + self.shift

    model = Scaled()
    model.shift = 1.0
    compiled = pliant.compile(model, inplace=inplace)
    assert_same(compiled(torch.ones(2)), torch.full((2,), 2.0))
    compiled.rescale(3.0)
    compiled.shift = 2.0
    assert (Scaled.scale, model.shift) == (3.0, 2.0)
    assert_same(compiled(torch.ones(5)), torch.full((5,), 5.0))


@pytest.mark.parametrize("inplace", [False, True])
def test_an_fx_module_that_is_edited(inplace):
    compiled = pliant.compile(torch.fx.symbolic_trace(lambda x: torch.sin(x)), inplace=inplace)
    assert_same(compiled(torch.zeros(2)), torch.zeros(2))
    list(compiled.graph.nodes)[1].target = torch.cos
    compiled.recompile()
    for module in (compiled, copy.deepcopy(compiled)):
        assert_same(module(torch.zeros(3)), torch.ones(3))
        assert pliant.stats(module).eager_calls == 0


@pytest.mark.parametrize("inplace", [False, True])
def test_a_finalizer_runs_once_when_the_module_goes(inplace):
    class Closing(nn.Tanh):
        def __del__(self):
            closed.append(True)

    closed, model = [], Closing()
    pliant.compile(model, inplace=inplace)(randn(2))
    gc.collect()
    assert not closed
    del model
    gc.collect()
    assert closed == [True]


def test_a_module_that_is_compiled_in_place_may_change_its_class():
    model = pliant.compile(nn.LazyLinear(2), inplace=True)
    model(randn(2, 4))
    assert not isinstance(model, nn.LazyLinear)
    nn.utils.parametrize.register_parametrization(model, "weight", nn.Tanh())
    for module, x in product((model, copy.deepcopy(model)), (randn(3, 4), randn(5, 4))):
        assert_same(module(x), x @ model.parametrizations.weight.original.tanh().T + model.bias)
        assert pliant.stats(module).eager_calls == 0
