"""Numbers, dtypes and aliases at the edges of what an op takes."""

import math

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_call_matches, check, randn

WITH_A_NUMBER = {
    "threshold": lambda x, k: F.threshold(x, k, 0),
    "threshold_value": lambda x, k: F.threshold(x, 50, k),
    "leaky_relu": F.leaky_relu,
    "elu": F.elu,
    "softplus": lambda x, k: F.softplus(x, 1, k),
    "hardshrink": F.hardshrink,
    "clamp": lambda x, k: x.clamp(max=k),
    "add": lambda x, k: x.add(x, alpha=k),
    "sub": lambda x, k: x.sub(x, alpha=k),
    "addcmul": lambda x, k: x.addcmul(x, x, value=k),
    "lerp": lambda x, k: x.lerp(x * 2, k),
    "masked_fill": lambda x, k: x.masked_fill(x > 50, k),
    "pad": lambda x, k: F.pad(x, (1, 1), value=k),
}


@pytest.mark.parametrize("op", WITH_A_NUMBER)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.float16, torch.float32], ids=str)
def test_a_number_that_does_not_fit_the_dtype_raises_as_in_eager(op, dtype):
    fn, x = WITH_A_NUMBER[op], torch.tensor([0, 10, 100]).to(dtype)
    numbers = [0.5, 1e5, 1e308, 0.25] if dtype.is_floating_point else [3, 300, -128, -300, 2]
    compiled = pliant.compile(fn, fullgraph=True)
    raised = sum(assert_call_matches(compiled, fn, (x, k)) for k in numbers)
    assert pliant.stats(compiled).eager_calls == raised


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    "op",
    [
        lambda x, k: F.hardtanh(x, -k, k),
        lambda x, k: x.clamp(-k, k),
        F.hardshrink,
        lambda x, k: F.threshold(x, k, 0),
    ],
)
def test_a_bound_is_rounded_just_when_eager_rounds_it(op, dtype):
    for bound in (0.9, 0.3, 0.7):
        values = torch.tensor([bound, -bound, 0.1, 2.0]).to(dtype)
        calls = [(values.repeat(n).requires_grad_(),) for n in (1, 20)]
        check(lambda x, k=bound: op(x, k), *calls)


def test_an_in_place_leaky_relu_with_a_negative_slope_has_no_gradient():
    compiled = pliant.compile(lambda x, slope: F.leaky_relu_(x * 1, slope))
    x = randn(4, grad=True)
    compiled(x, 0.5).sum().backward()
    assert pliant.stats(compiled).eager_calls == 0
    with pytest.warns(pliant.FallbackWarning), pytest.raises(RuntimeError, match="negative slope"):
        compiled(x, -0.5).sum().backward()


@pytest.mark.parametrize("op", [torch.logical_and, torch.logical_or, torch.logical_xor])
def test_logical_ops_promote_an_operand_without_dimensions(op):
    for x, other in [
        (torch.tensor([0, 1, 2], dtype=torch.uint8), torch.tensor(256)),
        (torch.tensor([0.0, 1.0, 2.0]), torch.tensor(1e-60, dtype=torch.float64)),
    ]:
        check(op, (x, other + 1), (x, other), (x[:2], other))


def test_the_norm_of_one_element_is_its_magnitude():
    lone = torch.tensor([[1e30], [-1e-30]])
    check(lambda x: x.norm(dim=1) * 1e30, (randn(3, 4),), (lone,), (randn(2, 2),), (lone[1:],))


def test_a_negative_index_raises_in_the_gradient_of_index_fills_value():
    compiled = pliant.compile(lambda x, index, value: x.index_fill(0, index, value))
    value, weights = torch.tensor(2.0, requires_grad=True), torch.tensor([1.0, 10.0, 100.0])
    (compiled(torch.zeros(3), torch.tensor([1]), value) @ weights).backward()
    assert (value.grad, pliant.stats(compiled).eager_calls) == (10, 0)
    with pytest.warns(pliant.FallbackWarning):
        result = compiled(torch.zeros(3), torch.tensor([-1]), value)
    assert result.tolist() == [0, 0, 2]
    with pytest.raises((IndexError, RuntimeError), match="out of"):
        (result @ weights).backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64, torch.uint8, torch.bool], ids=str)
def test_an_empty_tensor_is_filled_when_torch_is_deterministic(dtype):
    def fn(x):
        return torch.empty_like(x), x.new_empty(len(x), 2), x.new_empty_strided(x.shape, (1,))

    torch.use_deterministic_algorithms(True)
    try:
        check(fn, *[(torch.zeros(n, dtype=dtype),) for n in (3, 20)])
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_number_of_another_dtype_is_written_through_a_mask():
    def fn(x):
        y = x.int()
        y[y > 1] = x.argmax()
        return y

    check(fn, *[(torch.arange(2.0 * n).view(n, 2),) for n in (4, 1, 9)])


VARIED = {
    "pad": lambda x, k: F.pad(x, (1, 2), value=k),
    "dropout": F.dropout,
    "dropout_in_place": lambda x, k: F.dropout(x * 1, k, inplace=True),
    "dropout_off": lambda x, k: F.dropout(x, k, training=False) * 2,
    "attention": lambda x, k: F.scaled_dot_product_attention(*[x[None, None]] * 3, scale=k),
    "attention_whole": lambda x, k: F.scaled_dot_product_attention(x, x, x, scale=k),
}


@pytest.mark.parametrize("op", VARIED)
@pytest.mark.parametrize("grad", [False, True])
def test_a_float_parameter_costs_no_compile(op, grad):
    check(VARIED[op], *[(randn(n, 4, grad=grad), n / 10) for n in (2, 5, 1, 7)], tolerance=1e-4)


def test_dropout_keeps_all_or_nothing_at_the_ends_of_its_range():
    rates = [0.5, 0.0, 1.0, 0.25, math.nextafter(1, 2)]
    check(lambda x, p: torch.dropout(x, p, True), *[(randn(6), p) for p in rates], compiles=3)


def test_broadcast_tensors_returns_a_tensor_that_fits_as_it_is():
    compiled = pliant.compile(torch.broadcast_tensors, fullgraph=True)
    for m, n in [(3, 3), (1, 4), (5, 5), (2, 1)]:
        a, b = randn(m), randn(n)
        first, second = compiled(a, b)
        assert (first is a, second is b) == (m >= n, n >= m)
    assert pliant.stats(compiled).eager_calls == 0


@pytest.mark.parametrize(
    "expand", [torch.Tensor.expand_as, lambda y, z: torch.broadcast_tensors(y, z)[0]]
)
def test_an_expanded_result_follows_a_later_write_to_its_base(expand):
    def fn(x, z):
        y = x * 2
        return y, expand(y, z)

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (2, 5):
        x = torch.ones(1, 3, requires_grad=True)
        y, expanded = compiled(x, torch.ones(n, 3))
        y.mul_(3)
        assert torch.autograd.grad(expanded.sum(), x)[0].tolist() == [[6 * n] * 3]
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)


SAVED_AS_COPIES = {
    "linear": (lambda x, w: F.linear(x.transpose(0, 1), w), (3, 2, 4), (5, 4)),
    "batches": (lambda x, w: x.transpose(0, 1) @ w, (3, 2, 4, 4), (2, 3, 4, 4)),
    "broadcast": (lambda x, w: w @ x, (3, 4, 4), (2, 3, 4, 4)),
    "mask": (lambda x, w: F.scaled_dot_product_attention(w, w, w, x), (4, 4), (2, 3, 4, 4)),
}


@pytest.mark.parametrize("op", SAVED_AS_COPIES)
def test_an_input_of_which_eager_saves_a_copy_may_be_overwritten(op):
    fn, x_shape, w_shape = SAVED_AS_COPIES[op]
    x, w = randn(*x_shape), randn(*w_shape, grad=True)
    compiled, gradients = pliant.compile(fn, fullgraph=True), []
    for function in (fn, compiled, compiled):
        given = x > -1 if op == "mask" else x.clone()
        result = function(given, w)
        given.zero_()
        gradients += torch.autograd.grad(result.square().sum(), w)
    torch.testing.assert_close(gradients[1:], [gradients[0]] * 2, rtol=1e-4, atol=1e-4)
    assert pliant.stats(compiled).eager_calls == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64], ids=str)
def test_gelu_of_infinity_is_what_eagers_kernel_gives(dtype):
    x = torch.tensor([torch.inf, 1, -torch.inf, 2, torch.inf], dtype=dtype)
    check(F.gelu, (x,), (x[:1],), (x[:3],))
    check(F.gelu, (x[::2],), (x[::4],))


def test_attention_to_no_keys_has_eagers_strides():
    def fn(q, k):
        return F.scaled_dot_product_attention(q.transpose(1, 2), *[k.transpose(1, 2)] * 2)

    check(fn, *[(randn(2, 3, 2, 4), randn(2, n, 2, 4)) for n in (5, 0, 1)], compiles=2)
