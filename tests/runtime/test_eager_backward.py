"""Backwards that a plan cannot serve run on eager's own nodes, made from what eager saves."""

import contextlib
import gc

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.nn.functional as F
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import pliant
from harness import assert_same, randn, tensors


def compare(fn, run, sizes=(4, 2, 7), tolerance=None):
    """`run(function, n)` gives the same with both functions, and one plan serves each forward."""
    compiled = pliant.compile(fn, fullgraph=True)
    for n in sizes:
        outcomes = []
        for function in (compiled, fn):
            torch.manual_seed(n)
            try:
                outcomes.append((run(function, n), torch.get_rng_state()))
            except pliant.CaptureError:
                raise
            except RuntimeError as error:
                outcomes.append(type(error).__name__)
        assert_same(*outcomes, tolerance)
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)
    return outcomes[0]


def operands(n):
    return [torch.randn(n, 3, dtype=torch.double, requires_grad=True) for _ in range(2)]


def written(x, w):
    y = x * w
    y[1:].sin_()
    y[:, 0] *= w[:, 1]
    z = torch.zeros_like(y)
    z[:1] = y[:1].exp()
    return z.add_(y).relu_() * y.mT.clone().t_()


def inner_gradient(x, w):
    (slope,) = torch.autograd.grad((x[:1] * w).tanh().matmul(x.T).sum(), x, create_graph=True)
    return slope.square() * w


PROGRAMS = [
    lambda x, w: (x * w).exp(),
    lambda x, w: F.linear(x.tanh(), w, w[:, 0]).softmax(1),
    lambda x, w: F.layer_norm(x + 1, (3,), w[0], w[1]).square(),
    lambda x, w: F.cross_entropy(x * w, x.argmax(1), reduction="none") * x.sum(1),
    lambda x, w: F.dropout(F.gelu(x * w), 0.5) * torch.rand_like(x).mul(w).sigmoid(),
    lambda x, w: (x.sort(0).values * w.cumsum(1)).roll(1, 0).prod(1),
    lambda x, w: torch.einsum("ik,jk->ij", x.sin(), w).gather(1, (x > 0).long()).square(),
    lambda x, w: F.interpolate((x * w)[None], scale_factor=2, mode="linear").pow(3),
    lambda x, w: checkpoint(lambda a: F.silu(a @ w.T).tanh(), x.cos(), use_reentrant=False),
    lambda x, w: torch.stack([a * b for a, b in zip(x.unbind(1), w.unbind(1), strict=True)]),
    lambda x, w: F.conv1d(x.T[None], w[:2].T[None]).tanh(),
    written,
    inner_gradient,
]


def second_derivative(y, inputs):
    first = torch.autograd.grad(y.sin().sum(), inputs, create_graph=True)
    return first, torch.autograd.grad(sum(g.square().sum() for g in first), inputs)


def batched(y, inputs):
    return torch.autograd.grad(y, inputs, torch.randn(2, *y.shape).to(y), is_grads_batched=True)


def mapped(y, inputs):
    return torch.vmap(lambda v: torch.autograd.grad(y, inputs, v))(torch.randn(2, *y.shape).to(y))


def dual(y, inputs):
    with forward_ad.dual_level():
        tangent = forward_ad.make_dual(*torch.randn(2, *y.shape).to(y).unbind())
        return [tuple(forward_ad.unpack_dual(g)) for g in torch.autograd.grad(y, inputs, tangent)]


def subclassed(y, inputs):
    tangent = TwoTensor(torch.randn(y.shape).to(y), torch.randn(y.shape).to(y))
    return [(g.a, g.b) for g in torch.autograd.grad(y, inputs, tangent)]


def in_inference_mode(y, inputs):
    with torch.inference_mode():
        return torch.autograd.grad(y, inputs, torch.randn(y.shape).to(y))


def with_inference_tangent(y, inputs):
    with torch.inference_mode():
        tangent = torch.randn(y.shape).to(y)
    return torch.autograd.grad(y, inputs, tangent)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:.*torch.jit.script")
@pytest.mark.parametrize("fn", PROGRAMS)
def test_every_kind_of_backward(fn):
    kinds = [second_derivative, batched, mapped, dual, subclassed]
    kinds += [in_inference_mode, with_inference_tangent]
    compiled = pliant.compile(fn, fullgraph=True)
    served = 0
    for n in (4, 7):
        for kind in kinds:
            torch.manual_seed(n)
            inputs = operands(n)
            state = torch.get_rng_state()
            try:
                want = kind(fn(*inputs), inputs), torch.get_rng_state()
            except (RuntimeError, AttributeError):  # not every op of eager's takes every kind
                continue
            torch.set_rng_state(state)
            assert_same((kind(compiled(*inputs), inputs), torch.get_rng_state()), want)
            served += 1
    assert served >= 6
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def test_a_sparse_gradient_stays_sparse():
    def run(function, n):
        x = randn(n, grad=True)
        return torch.autograd.grad(function(x), x, torch.eye(n)[0].to_sparse())

    assert compare(lambda x: x * 3, run)[0][0].is_sparse


def test_an_op_that_gives_a_sparse_gradient():
    bag = nn.EmbeddingBag(5, 3, sparse=True)
    compiled = pliant.compile(bag, fullgraph=True)
    for ids in (torch.tensor([[0, 1]]), torch.tensor([[4, 1, 4], [2, 3, 1]])):
        got, want = (torch.autograd.grad(f(ids).sum(), bag.weight)[0] for f in (compiled, bag))
        assert got.is_sparse
        assert_same(got.to_dense(), want.to_dense())


@pytest.mark.parametrize("dtype", [torch.float32, None])
def test_grad_dtype(dtype):
    def run(function, n):
        p = nn.Parameter(torch.ones(n, dtype=torch.bfloat16))
        p.grad_dtype = dtype
        function(p, torch.rand(n) + 1).backward()
        return p.grad

    assert compare(lambda p, x: (p * x + p / x).sum(), run)[0].dtype == torch.float32


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x * w).sin(),
        lambda x, w: F.linear(x, w).sin(),  # which saves a view, and so the old data
        lambda x, w: F.layer_norm(x, w.shape[1:], w[0]) * w + x @ w.T @ w,
    ],
)
def test_data_that_is_swapped_before_the_backward(fn):
    def run(function, n):
        x, w = operands(n)
        y = function(x, w)
        w.data = torch.randn_like(w)
        return torch.autograd.grad(y.square().sum(), (x, w))

    assert not isinstance(compare(fn, run), str)


def test_a_backward_under_autocast():
    def run(function, n):
        x, w = randn(n, 8, grad=True), randn(5, 8, grad=True)
        y = function(x, w)
        with torch.autocast("cpu"):
            return torch.autograd.grad(y, (x, w), torch.randn_like(y))

    for gradient in compare(F.linear, run)[0]:
        assert torch.equal(gradient, gradient.bfloat16().float())


@pytest.mark.parametrize("product", [F.linear, lambda x, w: torch.einsum("ik,jk->ij", x, w)])
def test_a_backward_under_autocast_inside_the_function(product):
    def fn(x, w):
        y = product(x, w).sum()
        with torch.autocast("cpu"):
            return torch.autograd.grad(y, (x, w))

    found = compare(fn, lambda f, n: f(randn(n, 8, grad=True), randn(5, 8, grad=True)))[0]
    assert all(torch.equal(gradient, gradient.bfloat16().float()) for gradient in found)


@pytest.mark.filterwarnings("ignore:.*[Aa]nomaly", "ignore:Error detected")
def test_anomaly_mode_finds_a_nan_inside_the_backward():
    compiled = pliant.compile(lambda x: torch.where(x > 0, x, 0).sqrt() * 0, fullgraph=True)
    for n in (2, 5):
        y = compiled(torch.full((n,), -1.0, requires_grad=True)).sum()
        with torch.autograd.detect_anomaly(), pytest.raises(RuntimeError, match="SqrtBackward0"):
            y.backward()
    assert pliant.stats(compiled).eager_calls == 0


def test_a_dispatch_mode_sees_eagers_backward():
    def run(function, n):
        inputs = operands(n)
        y = function(*inputs).sum()
        with FlopCounterMode(display=False) as counter:
            y.backward()
        return counter.get_total_flops(), [x.grad for x in inputs]

    assert compare(lambda x, w: (x @ w.T).tanh() @ w, run)[0][0] > 0


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: (x.mean(0) * w).tanh(),
        lambda x, w: (x + w).relu(),
        lambda x, w: F.cross_entropy(x, (x * w).argmax(1)) * w,
        lambda x, w: (x.cumsum(0).roll(1, 1) + w).exp(),
        lambda x, w: x.topk(2).values.sum().sin() * w,
        lambda x, w: (F.interpolate(x[None], scale_factor=2)[..., :3] + w).exp(),
    ],
)
def test_an_input_that_eager_does_not_save_is_freed(fn):
    def run(function, n):
        leaves = operands(n)[0], operands(1)[0]
        x = leaves[0] * 2
        y, storage = function(x, leaves[1]), StorageWeakRef(x.untyped_storage())
        x.detach().zero_()
        del x
        gc.collect()
        return storage.expired(), second_derivative(y, leaves)

    assert compare(fn, run)[0][0]


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x.gather(0, torch.zeros_like(x, dtype=torch.long)),  # saved for its sizes alone
        lambda x: x.cumprod(0),
        lambda x: x.sin(),
    ],
)
def test_an_input_that_eager_saves_may_not_be_changed(fn):
    def run(function, n):
        x = randn(n, grad=True) * 2
        y = function(x)
        x.add_(1)
        y.sum().backward()

    assert compare(fn, run) == "RuntimeError"


def test_an_input_may_not_be_changed_before_a_second_derivative():
    def run(function, n):
        leaf = randn(n, grad=True)
        x = leaf * 2
        (first,) = torch.autograd.grad(function(x).sum(), leaf, create_graph=True)
        x.add_(1)
        first.sum().backward()

    assert compare(torch.sin, run) == "RuntimeError"


@pytest.mark.parametrize("inside", [False, True])
def test_a_second_derivative_comes_through_the_hooks_of_a_result(inside):
    def fn(x):
        y = x.exp()
        if inside:
            y.register_hook(lambda gradient: gradient * 3)
        return y

    def run(function, n):
        x = randn(n, grad=True)
        y = function(x)
        y.register_hook(lambda gradient: gradient * 2)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum(), (x, y))

    assert not isinstance(compare(fn, run), str)


def test_third_derivatives():
    def run(function, n):
        inputs = operands(n)
        found = tensors(function(*inputs))
        for _ in range(3):
            total = sum(y.sin().sum() for y in found)
            found = torch.autograd.grad(total, inputs, create_graph=True)
        return found

    assert not isinstance(compare(lambda x, w: ((x @ w.T).tanh(), x.exp() * w), run), str)


CALLS = []
NOISE = torch.Generator()


@torch.library.custom_op("pliant_tests::noisy_square", mutates_args=())
def noisy_square(x: torch.Tensor, shift: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    CALLS.append("forward")
    noise = torch.rand(x.shape, generator=NOISE)
    return x * x * noise + shift, noise


def save_noise(ctx, inputs, output):
    ctx.save_for_backward(inputs[0], output[1])
    ctx.mark_non_differentiable(output[1])


def noisy_backward(ctx, gradient, _):
    CALLS.append("backward")
    x, noise = ctx.saved_tensors
    return 2 * x * noise * gradient, None


noisy_square.register_autograd(noisy_backward, setup_context=save_noise)


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_a_custom_operator_is_differentiated_by_what_it_saved(context):
    def fn(x, shift):
        y, noise = noisy_square(x * 3, shift)
        return y * 2, noise

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (4, 1, 9):
        x, leaf = randn(n, grad=True), randn(n, grad=True)
        shift = leaf + 0
        (y, noise), storage = compiled(x, shift), StorageWeakRef(shift.untyped_storage())
        del shift
        assert storage.expired()
        CALLS.clear()
        loss = y.sum()
        with context():
            found = torch.autograd.grad(loss, (x, leaf), allow_unused=True)
        assert CALLS == ["backward"]
        assert_same(found, (36 * x * noise, None))
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def test_a_custom_operator_has_its_own_second_derivative():
    compiled = pliant.compile(lambda x: noisy_square(x, x.detach()), fullgraph=True)
    for n in (4, 9):
        x = randn(n, grad=True)
        y, noise = compiled(x)
        (first,) = torch.autograd.grad(y.sum(), x, create_graph=True)
        assert_same(torch.autograd.grad(first.sum(), x)[0], 2 * noise)
    assert pliant.stats(compiled).eager_calls == 0


def test_the_gradient_of_a_custom_operator_without_autograd_is_refused():
    with torch.library._scoped_library("pliant_tests", "FRAGMENT") as library:
        library.define("bare(Tensor x) -> Tensor")
        library.impl("bare", torch.sin, "CPU")
        compiled = pliant.compile(lambda x: torch.ops.pliant_tests.bare(x), fullgraph=True)
        with pytest.raises(pliant.CaptureError, match="no autograd registered"):
            compiled(randn(3, grad=True))
