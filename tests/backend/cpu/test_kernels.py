"""Generated code: each dtype, special values, tails, threads and what fuses."""

import math
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_same, check, randn

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.5, -2.5, 3.5, 1e-3, 20.0, -90.0, math.inf, -math.inf, math.nan]
UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf erfc exp exp2 expm1 floor frac
    isinf isnan log log10 log1p log2 logical_not neg reciprocal relu round rsqrt sigmoid sign sin
    sinh sqrt square tan tanh trunc""".split()  # noqa: SIM905
ACTIVATIONS = [F.elu, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu, F.silu, F.softplus]
COMMON = "add mul eq ne lt le gt ge maximum minimum logical_and logical_or logical_xor".split()  # noqa: SIM905


def pairs(values, dtype):
    """Every pair of values, at two lengths that end in different tails."""
    a, b = torch.cartesian_prod(*[torch.tensor(values, dtype=dtype)] * 2).t().contiguous()
    return (a, b), (b[3:], a[3:])


def check_generated(fn, *calls, **options):
    compiled = check(fn, *calls, **options)
    assert pliant.stats(compiled).library_calls == 0, pliant.explain(compiled)
    return compiled


@pytest.mark.parametrize("dtype", FLOATS)
def test_unary_ops_on_special_values(dtype):
    functions = [getattr(torch, name) for name in UNARY] + ACTIVATIONS
    check_generated(lambda a, _: [f(a) for f in functions], *pairs(SPECIAL, dtype))


@pytest.mark.parametrize("dtype", FLOATS)
def test_binary_ops_on_special_values(dtype):
    names = [*COMMON, "sub", "div", "fmod", "remainder", "atan2", "hypot", "copysign", "pow"]
    names += ["floor_divide"] if dtype.itemsize > 2 else []
    check_generated(lambda a, b: [getattr(torch, n)(a, b) for n in names], *pairs(SPECIAL, dtype))


@pytest.mark.parametrize("dtype", INTEGERS)
def test_integer_ops_wrap_and_round_as_eager(dtype):
    names = [*COMMON, "sub", "bitwise_and", "bitwise_xor", "bitwise_left_shift"]
    names += ["bitwise_right_shift", "floor_divide", "remainder", "fmod", "true_divide"]
    limits = torch.iinfo(dtype)
    values = [1, 2, 7, 64, limits.max] + ([-1, -3, limits.min + 1] if limits.min else [])
    fn = lambda a, b: [getattr(torch, n)(a, b) for n in names] + [-a, ~a, a.abs()]  # noqa: E731
    check_generated(fn, *pairs(values, dtype))


def test_bool_ops():
    fn = lambda a, b: [getattr(torch, n)(a, b) for n in COMMON] + [~a, a ^ b, a.sum()]  # noqa: E731
    check_generated(fn, *pairs([True, False] * 3, torch.bool))


@pytest.mark.parametrize("source", [*FLOATS, *INTEGERS, torch.bool])
def test_every_cast(source):
    x = (torch.rand(45) * 100).to(source)
    fn = lambda x: [x.to(d, copy=True) for d in (*FLOATS, *INTEGERS, torch.bool)]  # noqa: E731
    check_generated(fn, (x,), (x[:3],), tolerance=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_after_each_op(dtype):
    calls = [(randn(n).to(dtype), randn(n).to(dtype)) for n in (100, 7)]
    check_generated(lambda a, b: ((a + b) * 1.1 - a) / b + 0.3, *calls, tolerance=0)


@pytest.mark.parametrize("dim", [0, 1, 2, (0, 2), (0, 1, 2)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32])
def test_reductions_along_any_dimensions(dim, dtype, backend):
    def fn(x):
        real = x.double()
        extremes = x.amax(dim), x.amin(dim, keepdim=True), (x > 25).any(dim), (x > -25).all(dim)
        return x.sum(dim), real.mean(dim), real.std(dim), real.logsumexp(dim), extremes

    # The last two are large enough for threads, which split the one long dimension.
    shapes = [(3, 4, 5), (2, 2, 37), (2, 3, 30_011), (20_001, 2, 3)]
    calls = [((randn(*s) * 10).round().to(dtype),) for s in shapes]
    compiled = check(fn, *calls)
    assert (pliant.stats(compiled).library_calls == 0) == (backend == "fused")


def test_the_first_nan_or_tie_wins_an_argmax():
    x = torch.tensor([[1.0, math.nan, 9.0, math.nan], [2.0, 5.0, 5.0, 2.0], [-math.inf] * 4])
    fn = lambda x: (x.argmax(1), x.argmin(0), x.argmax(), tuple(x.max(1)))  # noqa: E731
    check_generated(fn, (x,), (x.repeat(3, 11),))


def test_a_long_sum_keeps_its_accuracy():
    """Ones vanish beside 2 ** 24 in a sum of float32, as eager's is."""
    compiled = pliant.compile(torch.sum, fullgraph=True)
    for ones in (1001, 3_000_001):
        x = torch.cat([torch.full((64,), 2.0**24), torch.ones(ones), torch.full((64,), -(2.0**24))])
        assert compiled(x) == ones != x.sum()
    stats = pliant.stats(compiled)
    assert (stats.compiles, stats.eager_calls, stats.library_calls) == (1, 0, 0)


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("shape", [(3, 700, 65), (1, 2, 200_003), (900, 1, 3)])
def test_a_norm_chain_is_one_kernel_on_any_number_of_threads(threads, shape):
    def fn(x, row, gain):
        total = x + row
        gate, up = F.layer_norm(total, gain.shape, gain).chunk(2, -1)
        return total, F.gelu(gate).log_softmax(-1), up.softmax(-1)

    def arguments(shape):
        return randn(*shape), randn(1, *shape[1:]), randn(shape[-1])

    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        compiled = check_generated(fn, arguments((2, 3, 8)), arguments(shape), tolerance=1e-4)
    finally:
        torch.set_num_threads(before)
    assert pliant.stats(compiled).kernels == 1


def test_views_and_gathers_fuse_into_their_reader(backend):
    def fn(table, ids):
        rows = table.t()[1:, ::2][ids].flip(-1)
        return torch.cat([rows.tril(), F.pad(rows, (1, 0))[..., :-1]], 1).repeat(1, 2, 1)

    calls = [(randn(w, 9).t().contiguous().t(), torch.randint(-8, 8, s)) for w, s in
             [(6, (2, 3)), (41, (1, 5)), (3, (4, 1))]]  # fmt: skip
    check(fn, *calls)


def test_one_kernel_takes_more_layouts_than_it_has_variants():
    fn = lambda *xs: sum(xs[1:], xs[0])  # noqa: E731
    compiled = pliant.compile(fn, fullgraph=True)
    for pattern in range(16):
        xs = [randn(3, 20)] + [randn(3, 1 if pattern >> i & 1 else 20) for i in range(4)]
        assert_same(compiled(*xs), fn(*xs))
    assert pliant.stats(compiled).captures == 1


def test_a_long_chain_and_a_wide_sum():
    def fn(*xs):
        total = sum(xs)
        for step in range(300):
            total = total.sin() + step * 0.01
        return total

    check_generated(fn, *[[randn(n).double() for _ in range(50)] for n in (5, 19)])


@pytest.mark.parametrize("cpu", ["x86-64", "nehalem"])
def test_code_for_an_older_processor(cpu):
    tests = "special_values or integer_ops or every_cast or argmax"
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        __file__,
        "-k",
        tests,
    ]
    run = subprocess.run(command, env={**os.environ, "_PLIANT_TEST_CPU": cpu}, capture_output=True)
    assert run.returncode == 0, run.stdout.decode()[-3000:]


def test_a_loss_whose_terms_cancel_is_rounded_as_in_eager():
    calls = [((randn(n) * 5).bfloat16(), torch.rand(n).bfloat16()) for n in (3, 500)]
    loss = torch.nn.functional.binary_cross_entropy_with_logits
    check(lambda x, y: loss(x, y, reduction="none"), *calls, tolerance=0)


@pytest.mark.parametrize("width", [1, 2, 3, 7, 15])
def test_many_narrow_rows(width):
    def fn(x, bias, rows):
        y = (x + bias).sin()
        last_wins = x.new_zeros(4, x.size(2)).scatter(0, (rows % 4)[:, None].expand_as(x[0]), x[0])
        return y, y.sum(-1), x.mean((0, 1)), x.softmax(-1), x.argmax(-1), x[:, rows], last_wins

    calls = [
        (randn(batch, n, width, grad=True), randn(width, grad=True), torch.arange(n).flip(0))
        for batch, n in ((2, 5), (1, 4099), (3, 33), (70, 31), (3, 30_001))
    ]
    check(fn, *calls, tolerance=1e-4)


@pytest.mark.parametrize(
    "op",
    [
        lambda x: F.avg_pool1d(x, 3),
        lambda x: F.adaptive_max_pool1d(x, 2),
        lambda x: torch.fft.hfft(x, n=7),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_an_op_that_is_kept_whole_does_not_also_run_in_parts(op, grad):
    calls = [(randn(2, n, 3 * n, grad=grad),) for n in (3, 1, 5)]
    compiled = check(lambda x: op(x.sin()) + 1, *calls)
    assert pliant.stats(compiled).library_calls == 1, pliant.explain(compiled)
