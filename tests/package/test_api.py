import copy
import gc
import inspect
import pickle
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn

import pliant
from harness import assert_same, check, needs_release, randn


def test_decorators_on_functions_and_methods():
    class Scaler:
        factor = 3

        @pliant.compile(fullgraph=True)
        def scale(self, x):
            """Scales."""
            return x * self.factor

    @pliant.compile
    def shift(x):
        return Scaler().scale(x) + 1

    assert shift(torch.ones(2)).tolist() == [4, 4]
    assert Scaler().scale(torch.ones(1)).tolist() == [3]
    assert (Scaler.scale.__name__, Scaler.scale.__doc__) == ("scale", "Scales.")
    assert pliant.stats(Scaler().scale).calls == 1  # the other was captured as part of `shift`


def test_a_compiled_module_is_the_same_module():
    model = nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.5))
    compiled, x = pliant.compile(model, fullgraph=True).eval(), randn(4, 2)
    assert isinstance(compiled, nn.Sequential) and not model.training
    assert list(compiled.state_dict()) == list(model.state_dict())
    for other in (compiled, copy.deepcopy(compiled), pickle.loads(pickle.dumps(compiled))):
        assert_same(other(x), model(x))
        assert pliant.stats(other).compiles == 1


@pliant.compile
def doubled(x):
    return x * 2


def test_functions_can_be_pickled_and_static():
    class Maths:
        @pliant.compile
        @staticmethod
        def halved(x):
            return x / 2

    assert pickle.loads(pickle.dumps(doubled)) is doubled
    sine = pickle.loads(pickle.dumps(pliant.compile(torch.sin, name="sine")))
    assert (sine(torch.zeros(1)), Maths().halved(torch.ones(1))) == (0, 0.5)
    assert pliant.explain(sine).startswith("sine: 1 calls")


def test_a_compiled_module_follows_to():
    compiled = pliant.compile(nn.Linear(2, 3), fullgraph=True)
    compiled(randn(4, 2))
    x = randn(5, 2).double()
    assert_same(compiled.to(torch.float64)(x), x @ compiled.weight.T + compiled.bias)


@needs_release("2.14", "its torch.compile has fewer parameters")
def test_the_signature_is_that_of_torch_compile():
    def defaults(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert defaults(pliant.compile)[:-3] == defaults(torch.compile)  # and then its own
    assert pliant.compile(torch.sin, disable=True) is torch.sin
    check(torch.sin, (randn(2),), (randn(3),), mode="max-autotune", backend="inductor")


def test_a_function_under_torch_compile_is_captured_through():
    inner = torch.compile(lambda x: x.cos(), backend="eager")
    compiled = pliant.compile(lambda x: inner(x) + 1, fullgraph=True)
    assert [compiled(torch.zeros(n)).tolist() for n in (1, 2)] == [[2], [2, 2]]


def test_the_back_end_needs_no_import():
    program = """
import logging, torch
logging.basicConfig()
logging.getLogger("pliant").setLevel("INFO")
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU())
compiled = torch.compile(model, backend="pliant", dynamic=True, mode="max-autotune")
for rows in (5, 9):
    x = torch.randn(rows, 3, requires_grad=True)
    got, want = ((y, *torch.autograd.grad(y.sum(), x)) for y in (compiled(x), model(x)))
    torch.testing.assert_close(got, want)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert (done.stderr.count("pliant:captured"), done.stderr.count("eagerly")) == (1, 0)


def test_compiling_can_be_forbidden():
    lenient, strict = pliant.compile(torch.sin), pliant.compile(torch.sin, fullgraph=True)
    x = randn(5).double()
    for compiled in (lenient, strict):
        compiled(randn(3))
    pliant.allow_compiling(False)
    try:
        strict(randn(9))
        with pytest.raises(pliant.CaptureError, match=r"should be float32.*is forbidden"):
            strict(x)
        with pytest.warns(pliant.FallbackWarning, match="is forbidden") as seen:
            assert_same([lenient(x), lenient(x[None])], [x.sin(), x[None].sin()])
    finally:
        pliant.allow_compiling(True)
    with torch.compiler.set_stance("fail_on_recompile"), pytest.raises(pliant.CaptureError):
        lenient(x)
    lenient(x)
    assert (len(seen), pliant.stats(lenient).compiles) == (1, 2)


def test_guards_keep_no_model_optimizer_or_batch_alive():
    @pliant.compile(fullgraph=True)
    def step(model, optimizer, names, x):
        (model(x).sum() * names[model]).backward()
        optimizer.step()

    model, x = nn.Linear(2, 2), randn(3, 2)
    optimizer = torch.optim.Adam(model.parameters())
    for _ in range(3):
        step(model, optimizer, {model: 2.0}, x)
    held = [model, optimizer, x, model.weight, model.weight.grad]
    references = [weakref.ref(value) for value in held]
    del model, optimizer, x, held
    gc.collect()
    assert [reference() for reference in references] == [None] * 5


def test_counters_and_reset():
    compiled = check(lambda x: (x @ x).relu() + 1, (randn(2, 2),), (randn(3, 3),))
    stats = pliant.stats(compiled)
    assert (stats.calls, stats.kernels, stats.library_calls) == (2, 1, 1)
    assert stats.compile_seconds > 0
    pliant.reset()
    assert not any(vars(pliant.stats(compiled)).values())
    assert compiled(torch.ones(1, 1)) == 2
    assert pliant.stats(compiled).captures == 1


def test_dynamic_false_and_mark_static_fix_sizes():
    check(torch.sin, (randn(2),), (randn(3),), (randn(2),), compiles=2, dynamic=False)
    compiled = pliant.compile(torch.sin)
    for shape in [(2, 3), (5, 3), (2, 4)]:
        x = randn(*shape)
        pliant.mark_static(x, -1)
        assert_same(compiled(x), x.sin())
    assert pliant.stats(compiled).compiles == 2


@pytest.mark.parametrize("mark", [pliant.mark_dynamic, torch._dynamo.mark_dynamic, None])
def test_a_parameter_varies_once_it_is_marked_or_seen_to(mark):
    layer, x = nn.Linear(2, 1, bias=False), randn(3, 2)
    compiled = pliant.compile(layer, fullgraph=True)
    for rows in (4, 1, 0, 7):
        layer.weight = nn.Parameter(randn(rows, 2))
        if mark:
            mark(layer.weight, 0)
        assert_same(compiled(x), layer(x))
    assert pliant.stats(compiled).compiles == (1 if mark else 2)


def test_a_size_outside_its_marked_range_raises():
    compiled, x = pliant.compile(torch.sin), randn(3)
    pliant.mark_dynamic(x, 0, min=1, max=4)
    compiled(x)
    with pytest.raises(ValueError, match="outside the range"):
        compiled(randn(5))
    wide, bad = randn(9), randn(9)
    pliant.mark_dynamic(wide, 0, max=10)
    assert_same(compiled(wide), wide.sin())
    torch._dynamo.mark_dynamic(bad, 0, min=0, max=8)
    for fn in (compiled, pliant.compile(torch.cos)):
        with pytest.raises(ValueError, match=r"size\(0\) is 9"):
            fn(bad)


def test_a_range_of_torchs_is_about_the_marked_tensor_alone():
    x, y = randn(3), randn(9)
    torch._dynamo.mark_dynamic(x, 0, min=2, max=4)
    compiled = pliant.compile(torch.sin, fullgraph=True)
    assert_same([compiled(x), compiled(y), compiled(y[:0])], [x.sin(), y.sin(), y[:0]])
    assert pliant.stats(compiled).captures == 1


@pytest.mark.parametrize(
    ("action", "error", "text"),
    [
        (lambda: pliant.compile(3), TypeError, "not int"),
        (lambda: pliant.compile(len, recompile_limit=0), ValueError, "at least 1"),
        (lambda: pliant.stats(len), TypeError, "what pliant.compile returned"),
        (lambda: pliant.mark_dynamic([1], 0), TypeError, "only a tensor"),
        (lambda: pliant.mark_static(randn(2), 1), IndexError, "dimension 1"),
        (lambda: pliant.mark_dynamic(randn(2), 0, min=3, max=1), ValueError, "min <= max"),
        (lambda: pliant.mark_dynamic(randn(2), 0, min=3), ValueError, "outside its marked range"),
    ],
)
def test_bad_arguments(action, error, text):
    with pytest.raises(error, match=text):
        action()


def test_a_custom_op_is_a_library_call():
    @torch.library.custom_op("pliant_test::positives", mutates_args=())
    def positives(x: torch.Tensor, scale: float) -> torch.Tensor:
        return torch.from_numpy(x.numpy()[x.numpy() > 0] * scale)

    calls = [(torch.tensor(v),) for v in ([1.0, -1.0, 2.0], [-1.0], [3.0])]
    compiled = check(lambda x: positives(x + 0.5, 2.0) + torch.ops.aten.sum(x), *calls)
    assert pliant.stats(compiled).library_calls == 1


def test_a_compiled_module_can_be_sliced_and_parametrized():
    class Registered(nn.Linear):
        def __init_subclass__(cls, *, key):
            raise AssertionError("a subclass was registered")

    model, x = Registered(2, 2), randn(3, 2)
    assert_same(pliant.compile(nn.Sequential(model, nn.Tanh()))[:1](x), model(x))
    layer = nn.Linear(2, 2)
    compiled = nn.utils.parametrizations.weight_norm(pliant.compile(layer, fullgraph=True))
    assert_same(compiled(x), nn.functional.linear(x, compiled.weight, layer.bias))


def test_a_process_that_has_used_torch_compile_still_captures():
    program = """
import torch, pliant
model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.GELU())
peer = torch.compile(model, backend="eager")
peer(torch.ones(3))
optimizer = torch.optim.Adam(model.parameters())

@pliant.compile(fullgraph=True)
def step(x):
    loss = model[:1](x).sum()
    loss.backward()
    optimizer.step()
    return loss

for rows in (2, 5, 3):
    x = torch.randn(rows, 3)
    torch.testing.assert_close(model[0](x).sum(), step(x))
captures = pliant.stats(step).captures
peer(torch.ones(3))
step(x)
assert pliant.stats(step).captures == captures, pliant.explain(step)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
