"""Products in half precision and int8, whose weights are widened in registers."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pliant
from harness import check, needs_release, randn
from operands import LAYOUTS, fenced, threads

ops = torch.ops.pliant
HALVES = [torch.bfloat16, torch.float16]
SHAPES = [(m, 132, 37) for m in (0, 1, 2, 3, 7, 13, 29, 50)]
SHAPES += [(9, k, 21) for k in (0, 1, 7, 31, 32, 66)]
SHAPES += [(1, 600, 1003), (2, 4204, 70), (40, 900, 403), (800, 64, 20)]


def integers(dtype, *shape):
    """Mostly the extremes, whose sums of two do not fit 16 bits."""
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    ends = torch.tensor([low, low + 1, high], dtype=dtype)[torch.randint(3, shape)]
    return ends.where(torch.rand(shape) < 0.7, torch.randint(low, high + 1, shape, dtype=dtype))


def every_layout(x):
    return [fenced(x), fenced(x.mT).mT, x.repeat_interleave(2, -1)[..., ::2]]


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8])
def test_int8_is_exact_at_every_tail(dtype, count):
    with threads(count):
        for m, k, n in SHAPES[: None if dtype == torch.int8 else 8] + SHAPES[-4:]:
            a, b = integers(dtype, m, k), integers(torch.int8, k, n)
            exact = (a.double() @ b.double()).int()
            for left, right in itertools.product(every_layout(a), every_layout(b)):
                assert torch.equal(ops._matmul(left, right, torch.int32), exact), (m, k, n)


@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_is_rounded_once_at_every_tail(dtype, count):
    with threads(count):
        for m, k, n in SHAPES:
            # Small integers have exact sums in float32.
            a, b = (torch.randint(-9, 10, shape).to(dtype) for shape in ((m, k), (k, n)))
            exact = a.double() @ b.double()
            for left, right in itertools.product(LAYOUTS.values(), repeat=2):
                assert torch.equal(ops._matmul(left(a), right(b)), exact.to(dtype)), (m, k, n)
            assert torch.equal(ops._matmul(a, fenced(b.mT).mT, torch.float32), exact.float())


@pytest.mark.parametrize("stored", [torch.int8, *HALVES])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_weight_that_is_cast_is_read_where_it_lies(stored, transposed):
    weight = torch.randint(-128, 128, (48, 48)).to(stored)

    def fn(x):
        return x @ (weight.float().t() if transposed else weight.float()) * 0.01

    compiled = check(fn, *[(randn(n, 48),) for n in (3, 1, 0, 20, 70)], tolerance=1e-5)
    assert pliant.stats(compiled).kernels == 1
    weight.view(torch.int8).numpy()[5, ::2] ^= 1
    x = randn(4, 48)
    torch.testing.assert_close(compiled(x), fn(x))


def test_int_mm_has_an_epilogue_and_sees_a_changed_weight():
    weight = integers(torch.int8, 24, 1536)

    def fn(x):
        return torch._int_mm(x, weight.t()) // 3

    compiled = pliant.compile(fn, fullgraph=True)
    for rows in (2, 1, 40, 0):
        x = integers(torch.int8, rows, 1536)
        assert torch.equal(compiled(x), (x.double() @ weight.double().t()).int() // 3)
        weight.numpy()[5] ^= 0x55
    assert pliant.stats(compiled).captures == 1
    assert "aten::" not in pliant.explain(compiled)
    with pytest.raises(RuntimeError):
        compiled(randn(2, 1536))


@pytest.mark.parametrize("dtype", HALVES)
def test_a_bias_is_added_before_the_product_is_rounded(dtype):
    layer = nn.Linear(64, 9, dtype=dtype)
    for values in layer.parameters():
        values.data = torch.randint(-15, 16, values.shape).to(dtype)
    calls = [(torch.randint(-15, 16, (n, 3, 64)).to(dtype),) for n in (2, 1, 0, 15)]
    compiled = pliant.compile(layer, fullgraph=True)
    for (x,) in calls:
        exact = F.linear(x.double(), layer.weight.double(), layer.bias.double())
        assert torch.equal(compiled(x), exact.to(dtype))
    check(layer, *[(x.requires_grad_(),) for (x,) in calls], tolerance=0.02)


@pytest.mark.parametrize("dtype", HALVES)
def test_a_second_derivative_through_a_bias(dtype):
    layer = nn.Linear(16, 5, dtype=dtype)
    x, found = randn(3, 16).to(dtype).requires_grad_(), []
    for function in (layer, pliant.compile(layer, fullgraph=True)):
        (slope,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        found.append(torch.autograd.grad(slope.square().sum(), [*layer.parameters()]))
    torch.testing.assert_close(*found, rtol=0.05, atol=0.05)


@pytest.mark.parametrize("dtype", HALVES)
def test_attention(dtype):
    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    compiled = pliant.compile(fn, fullgraph=True)
    for batch, queries, keys in ((2, 5, 9), (1, 1, 300), (3, 40, 41), (2, 1, 1)):
        q, k, v = (randn(batch, *s, 24).to(dtype) for s in ((6, queries), (2, keys), (2, keys)))
        mask = torch.rand(batch, 1, queries, keys) < 0.8
        exact = fn(q.double(), k.double(), v.double(), mask)
        torch.testing.assert_close(compiled(q, k, v, mask), exact.to(dtype))
    assert pliant.stats(compiled).captures == 1
    assert "pliant::_attention" in pliant.explain(compiled)


@needs_release("2.14", "torchao needs a later one")
@pytest.mark.parametrize(
    "config", ["Int8DynamicActivationInt8WeightConfig", "Int8WeightOnlyConfig"]
)
def test_torchao(config):
    quantization = pytest.importorskip("torchao.quantization")
    model = nn.Sequential(nn.Linear(64, 96), nn.ReLU()).eval().requires_grad_(False)
    quantization.quantize_(model, getattr(quantization, config)())
    compiled = pliant.compile(model, fullgraph=True)
    for rows in (5, 2, 40):
        x = randn(rows, 3, 64) * torch.rand(rows, 3, 1)
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-4)
        model[0].weight.qdata.numpy()[5] ^= 0x55
    assert pliant.stats(compiled).captures == 1
    assert "aten::" not in pliant.explain(compiled)
