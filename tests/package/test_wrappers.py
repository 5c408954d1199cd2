"""What `compile` returns can be used in every way that the original can."""

import abc
import copy
import inspect
import pickle

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, check, randn

# `compile(nn.Hardshrink(0.25), fullgraph=True, name="old")`, as version 0.1.0 pickles it.
RELEASED_PICKLE = (
    "cfunctools|partial|p0|(cpliant._api|compile|p1|tp2|Rp3|(g1|(t(dp4|Vfullgraph|p5|I01|sVdynamic|"
    "p6|NsVname|p7|Vold|p8|sVdisable|p9|I00|sVrecompile_limit|p10|I64|sVbucket_bytes|p11|I4194304|"
    "sNtp12|b(ccopy_reg|_reconstructor|p13|(ctorch.nn.modules.activation|Hardshrink|p14|"
    "c__builtin__|object|p15|Ntp16|Rp17|(dp18|Vtraining|p19|I01|sV_parameters|p20|(dp21|"
    "sV_buffers|p22|(dp23|sV_non_persistent_buffers_set|p24|c__builtin__|set|p25|((lp26|tp27|Rp28|"
    "sV_backward_pre_hooks|p29|ccollections|OrderedDict|p30|(tRp31|sV_backward_hooks|p32|g30|"
    "(tRp33|sV_is_full_backward_hook|p34|NsV_forward_hooks|p35|g30|(tRp36|"
    "sV_forward_hooks_with_kwargs|p37|g30|(tRp38|sV_forward_hooks_always_called|p39|g30|(tRp40|"
    "sV_forward_pre_hooks|p41|g30|(tRp42|sV_forward_pre_hooks_with_kwargs|p43|g30|(tRp44|"
    "sV_state_dict_hooks|p45|g30|(tRp46|sV_state_dict_pre_hooks|p47|g30|(tRp48|"
    "sV_load_state_dict_pre_hooks|p49|g30|(tRp50|sV_load_state_dict_post_hooks|p51|g30|(tRp52|"
    "sV_modules|p53|(dp54|sVlambd|p55|F0.25|sbtp56|Rp57|."
).replace("|", "\n")


def counts(compiled):
    stats = pliant.stats(compiled)
    return stats.calls, stats.compiles, stats.eager_calls


def test_a_released_pickle_loads():
    compiled = pickle.loads(RELEASED_PICKLE.encode())
    assert compiled(torch.tensor([0.125, 0.375])).tolist() == [0, 0.375]
    assert compiled(torch.tensor([-0.5])).tolist() == [-0.5]
    assert pliant.explain(compiled).startswith("old: 2 calls, 1 captures, 1 compiles, 0 eager")


def test_forward_is_compiled_and_leaves_out_the_hooks():
    model = nn.Sequential(nn.Linear(4, 4), nn.GELU())
    model.register_forward_hook(lambda module, inputs, output: output + 1)
    compiled = pliant.compile(model, fullgraph=True)
    for x in (randn(2, 4), randn(5, 4)):
        assert_same([compiled.forward(x), compiled(x)], [model.forward(x), model(x)])
    assert counts(compiled) == (4, 2, 0)
    assert inspect.signature(compiled.forward) == inspect.signature(model.forward)
    assert compiled.forward.__func__ is type(compiled).forward is nn.Sequential.forward


def test_forward_can_be_wrapped_and_put_back():
    model, x = nn.Linear(2, 2), randn(3, 2)
    compiled, plain = pliant.compile(model, fullgraph=True), model(x)
    inner = compiled.forward
    compiled.forward = lambda x: inner(x) * 2
    assert_same([compiled(x), compiled.forward(x), model(x)], [plain * 2] * 3)
    compiled.forward = inner
    assert_same(compiled(x), plain)
    del compiled.forward
    assert "forward" not in vars(model)
    assert_same(compiled.forward(x), plain)


def test_forward_is_captured_through():
    inner = pliant.compile(nn.Linear(2, 2))
    outer = pliant.compile(lambda x: inner.forward(x) + 1, fullgraph=True)
    for x in (randn(3, 2), randn(1, 2)):
        assert_same(outer(x), nn.functional.linear(x, inner.weight, inner.bias) + 1)
    assert (counts(outer), counts(inner)) == ((2, 1, 0), (0, 0, 0))


def test_a_function_keeps_its_attributes():
    def score(x):
        return x + 1

    class Base(abc.ABC):
        @pliant.compile
        @abc.abstractmethod
        def step(self, x): ...

    score.route = "/score"
    assert check(score, (randn(2),), (randn(3),)).route == "/score"
    assert inspect.isabstract(Base)
    twice = pliant.compile(pliant.compile(torch.sin, name="inner"), name="outer")
    assert pliant.explain(pickle.loads(pickle.dumps(twice))).startswith("outer")


MODULES = {
    "plain": lambda: nn.Linear(4, 4),
    "parametrized": lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)),
    "traced": lambda: torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4))),
}


@pytest.mark.parametrize("kind", MODULES)
def test_a_deep_copy_is_compiled_and_has_weights_of_its_own(kind):
    model = MODULES[kind]()
    other = copy.deepcopy(pliant.compile(model, fullgraph=True))
    for x in (randn(2, 4), randn(5, 4)):
        assert_same(other(x), model(x))
    assert counts(other) == (2, 1, 0)
    assert not set(other.parameters()) & set(model.parameters())


def test_a_deep_copy_keeps_cycles():
    compiled = pliant.compile(nn.Linear(2, 2))
    compiled.peers = [compiled]
    other = copy.deepcopy(compiled)
    assert other.peers[0] is other is not compiled


def test_a_shallow_copy_shares_weights_and_not_attributes():
    compiled, x = pliant.compile(nn.Conv1d(1, 1, 1)), randn(1, 4)
    other = copy.copy(compiled)
    other.stride = (2,)
    assert other.weight is compiled.weight
    assert_same(other(x), compiled(x)[:, ::2])
    assert counts(other) == (1, 1, 0)
