"""Each form that a kernel takes on a GPU, at the sizes and layouts that choose its paths."""

import math

import pytest
import torch
import torch.nn.functional as F

import pliant
import ptx
import simulated
from gpu_kit import DEVICE, IS_SIMULATED, only_simulated, randint, randn
from harness import check

FLOATS = {torch.float32: 1e-4, torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float64: 1e-10}
# Teams of one thread, part of a warp, several warps and a block; with and without whole vectors;
# rows too long for shared memory; and more blocks than a launch has.
SHAPES = [(5, 8), (0, 8), (1, 1), (7, 1), (1, 33), (300, 3), (9, 260), (3, 1027), (2, 13000)]
SHAPES += [(1100, 40)]
PROGRAMS = {
    "pointwise": lambda x, y: F.silu(x) * y + 2,
    "broadcast": lambda x, y: x * y.mean(0) + y[:, :1],
    "rows": lambda x, y: ((x * y).mean(1), x.amax(1), x.argmin(1)),
    "columns": lambda x, y: (x.mean(0), (x * y).mean(0), x + y),
    "everything": lambda x, y: (x * y).mean(),
    "both_ways": lambda x, y: ((x + y).mean(0), (x + y).mean(1)),
    "softmax": lambda x, y: (x + y).softmax(1),
    "softmax_of_columns": lambda x, y: x.log_softmax(0),
    "layer_norm": lambda x, y: F.layer_norm(x + y, x.shape[1:], y.mean(0), eps=0.1),
    "transposed": lambda x, y: (x.t().clone(memory_format=torch.contiguous_format), x.flip(1) + y),
    "cat": lambda x, y: torch.cat([x, y.tanh(), x[:, :1]], 1),
}


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_one_compile_serves_every_size(name, dtype):
    grad = dtype is torch.float32
    calls = [[randn(*shape, dtype=dtype, grad=grad) for _ in "xy"] for shape in SHAPES]
    calls = calls if name != "layer_norm" else [c for c in calls if len(c[0])]
    compiled = check(PROGRAMS[name], *calls, tolerance=FLOATS[dtype])
    assert pliant.stats(compiled).library_calls == 0


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.uint8], ids=str)
def test_operands_may_start_anywhere(dtype):
    def operand(skipped):
        return (randn(6 * 16 + skipped) * 9).abs().to(dtype)[skipped:].view(6, 16)

    calls = [(operand(a), operand(b)) for a, b in [(0, 0), (1, 0), (0, 2), (3, 5), (8, 4)]]
    check(lambda x, y: (x + y, torch.maximum(x, y).amax(1)), *calls)


def test_rows_with_gaps_are_aligned_only_at_some_sizes():
    calls = [(randn(5, 16 + gap)[:, :16],) for gap in (4, 1, 2, 8)]
    check(lambda x: (x * 2, x.softmax(1)), *calls)


def test_sums_over_the_middle_and_the_ends():
    calls = [(randn(*shape),) for shape in [(3, 4, 5), (1, 700, 2), (40, 3, 64), (2, 0, 3)]]
    check(lambda x: (x.sum(1), x.sum((0, 2)), x - x.sum(1, True)), *calls, tolerance=1e-4)


def test_a_sum_is_the_same_on_every_run():
    compiled, x = pliant.compile(lambda x: (x.sum(), x.sum(0))), randn(3000, 50)
    first = compiled(x)
    for _ in range(3):
        torch.testing.assert_close(compiled(x), first, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_gathers(dtype):
    def fn(table, ids):
        return F.embedding(ids, table) * 2, table.gather(0, ids[:, None].expand(-1, table.size(1)))

    sizes = [(9, 16, 5), (4, 7, 300), (1, 1, 1), (5, 8, 0), (30, 12, 1000)]
    calls = [(randn(n, width, dtype=dtype), randint(n, count)) for n, width, count in sizes]
    check(fn, *calls, (randn(9 * 16 + 1, dtype=dtype)[1:].view(9, 16), randint(9, 5)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.int32, torch.int64], ids=str)
@pytest.mark.parametrize("how", ["sum", "prod", "amax", "amin"])
def test_scatters_whose_indices_collide(how, dtype):
    def operands(rows, count):
        values = [(randint(2, n, 5) * 3 - 2).to(dtype) for n in (rows, count)]
        return values[0], randint(rows, count, 5), values[1]

    calls = [operands(*sizes) for sizes in [(4, 9), (1, 20), (3, 0), (200, 900)]]
    check(lambda x, index, values: x.scatter_reduce(0, index, values, how), *calls)


def test_a_deterministic_scatter_is_torchs():
    calls = [(randn(4, 3), randint(4, n), randn(n, 3)) for n in (9, 50)]
    torch.use_deterministic_algorithms(True)
    try:
        compiled = check(lambda x, index, values: x.index_add(0, index, values), *calls)
    finally:
        torch.use_deterministic_algorithms(False)
    assert "library aten::index_add" in pliant.explain(compiled)


@pytest.mark.parametrize(
    ("fn", "value", "dtype", "wanted"),
    [
        (lambda x: x - 100.3, 100.5, torch.bfloat16, 0.2),
        (lambda x: x + 70000, -60000, torch.float16, 10000),
        (lambda x: torch.add(x * 0, x, alpha=1e-8), 60000, torch.float16, 6e-4),
        (lambda x: torch.tensor(1e5) * x, 0.5, torch.float16, 5e4),
        (lambda x: x * torch.tensor(65536.0, device=x.device), 0.5, torch.float16, math.inf),
        (lambda x: (x / 41).floor(), 41, torch.float32, 0),
        (lambda x: x.div(41, rounding_mode="trunc"), 41, torch.float32, 0),
    ],
)
def test_a_number_is_rounded_as_cudas_kernels_do_it(fn, value, dtype, wanted):
    """The simulated eager is the CPU's, which differs."""
    compiled = pliant.compile(fn, fullgraph=True)
    for n in (3, 8):
        x = torch.full([n], value, dtype=dtype, device=DEVICE)
        for function in [compiled] if IS_SIMULATED else [compiled, fn]:
            torch.testing.assert_close(function(x), torch.full_like(x, wanted))


def test_rms_norm_fuses_in_both_directions():
    calls = [(randn(2, n, 8 * n, grad=True), randn(8 * n, grad=True)) for n in (3, 1, 40)]
    compiled = check(lambda x, w: F.rms_norm(x, w.shape, w), *calls, tolerance=1e-5)
    assert "library" not in pliant.explain(compiled)


def test_a_tables_gradient_is_the_same_on_every_run():
    compiled = pliant.compile(
        lambda table, ids: F.embedding(ids, table) * table[ids], fullgraph=True
    )
    for n in (9, 2000):
        table, ids = randn(3, 4, grad=True), randint(3, n)
        tangent = randn(n, 4)
        first, second = (torch.autograd.grad(compiled(table, ids), table, tangent) for _ in "12")
        torch.testing.assert_close(first, second, rtol=0, atol=0)


TYPES = [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, *FLOATS]


@pytest.mark.parametrize("source", TYPES, ids=str)
def test_every_cast(source):
    calls = [((randn(n).abs() * 20).to(source),) for n in (64, 67, 3)]
    check(lambda x: [x.to(dtype) for dtype in TYPES], *calls)


UNARY = """exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh
    atanh erf erfc sqrt floor ceil trunc round"""


def hard_numbers(dtype, count):
    limits = torch.finfo(dtype)
    special = [0, math.inf, math.nan, 1, limits.max, limits.tiny, limits.tiny / 64, 1e22, 140]
    exponents = torch.linspace(-1, 1, count, dtype=torch.float64) * math.log2(limits.max) * 0.99
    parts = [torch.tensor(special, dtype=torch.float64), 2**exponents, torch.rand(count) * 10]
    return torch.cat([*parts, *(-part for part in parts)]).to(dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", [*UNARY.split(), "pow", "atan2", "hypot", "fmod"])
def test_maths_is_within_a_few_units_of_the_last_place(name, dtype):
    function = getattr(torch, name)
    operands = [hard_numbers(dtype, 1000)]
    if name not in UNARY.split():
        operands = torch.cartesian_prod(*[hard_numbers(dtype, 20)] * 2).t().contiguous().unbind()
    compiled = pliant.compile(lambda *operands: function(*operands), fullgraph=True)
    got = compiled(*(x.to(DEVICE) for x in operands)).cpu()
    # With gaps, the CPU calls the C library, whose range is the widest.
    spaced = [x.double().repeat_interleave(2)[::2] for x in operands]
    want, limits = function(*spaced).to(dtype), torch.finfo(dtype)
    torch.testing.assert_close(
        got, want, rtol=4 * limits.eps, atol=2 * limits.tiny * limits.eps, equal_nan=True
    )
    assert torch.equal(got.signbit()[want == 0], want.signbit()[want == 0])
    assert pliant.stats(compiled).library_calls == 0


@only_simulated
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_norm_is_one_launch_of_one_kernel_with_vectors_and_shuffles(dtype):
    compiled = pliant.compile(lambda x, y: F.layer_norm(x - y.sqrt(), x.shape[-1:]).relu())
    compiled(randn(2, 3, 64, dtype=dtype), randn(2, 3, 64, dtype=dtype))
    text, kernels = ptx.loaded[-1], len(ptx.loaded)
    assert all(part in text for part in ("ld.global.v4", "st.global.v4", "shfl.sync.bfly"))
    for shape in [(1, 1, 1), (9, 2, 771), (40, 3, 8)]:
        before = simulated.launches()
        compiled(randn(*shape, dtype=dtype), randn(*shape, dtype=dtype))
        assert simulated.launches() == before + 1
    assert len(ptx.loaded) == kernels


@only_simulated
def test_loops_that_need_more_arguments_than_a_launch_takes_run_one_by_one():
    def fn(x, *others):
        for i in range(0, len(others), 6):
            x = sum((y.expand_as(x) for y in others[i : i + 6]), x)
            x = x - x.mean(-1, keepdim=True)
        return x

    calls = [[randn(2, 1, n, 2, 2, 4 * n) for _ in range(85)] for n in (2, 3)]
    compiled = check(fn, *calls, tolerance=1e-4)
    before = simulated.launches()
    compiled(*calls[0])
    assert simulated.launches() - before > pliant.stats(compiled).kernels == 1
