"""One compile serves every size, and Python sees sizes as the ints that they are."""

import math
import random

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import check, randn

SHAPES = [(4, 6), (1, 1), (0, 3), (3, 0), (1, 40), (33, 1)]


@pytest.mark.parametrize("first", range(len(SHAPES)))
def test_any_size_may_come_first(first, backend):
    shapes = SHAPES[first:] + SHAPES[:first]
    check(lambda x: (x.cos() * 3).softmax(1) - x.sum(0), *[(randn(*s),) for s in shapes])


def test_a_new_size_compiles_no_machine_code():
    compiled = check(lambda x, y: (x.sin() + y).softmax(-1), (randn(40, 20), randn(40, 20)))
    before = pliant._C.kernels_compiled()
    for rows in (0, 1, 2, 17, 3000):
        for width in (16, 17, 64, 1001) if rows > 17 else (2, 7, 64, 1001):
            compiled(randn(rows, width), randn(rows, width))
    compiled(randn(5, 1), randn(5, 1))
    assert pliant._C.kernels_compiled() == before

    # Thousands of narrow rows are one more layout, whatever their number and width.
    compiled(randn(3000, 2), randn(3000, 2))
    before = pliant._C.kernels_compiled()
    for rows in (2500, 40_001):
        for width in range(2, 16):
            compiled(randn(rows, width), randn(rows, width))
    assert pliant._C.kernels_compiled() == before


def test_parameter_and_tensor_share_a_compile():
    compiled = pliant.compile(lambda x: x.exp() - 1, fullgraph=True)
    for x in (randn(2, 2), torch.nn.Parameter(randn(1, 5)), torch.nn.Parameter(randn(0, 2))):
        result = compiled(x)
        torch.testing.assert_close(result, x.exp() - 1)
        assert result.requires_grad == x.requires_grad
    assert pliant.stats(compiled).compiles == 1


def test_whichever_operand_is_one_broadcasts(backend):
    pairs = [
        ((2, 3), (2, 3)),
        ((1, 3), (4, 1)),
        ((5, 1), (1, 0)),
        ((2, 3), (3, 3)),
        ((1, 1), (6, 9)),
    ]
    check(lambda a, b: a * b - a, *[(randn(*a, grad=True), randn(*b, grad=True)) for a, b in pairs])


def test_a_layout_costs_a_capture_and_no_compile():
    inputs = [randn(3, 4), randn(4, 3).t(), randn(7, 9)[::2, 1::3], randn(4).expand(3, 4)]
    inputs += [randn(9).unfold(0, 4, 1), randn(8, 2).t(), randn(9, 20)[::4, ::5]]
    check(lambda x: (x * 2, x.flatten().cos()), *[(x,) for x in inputs], captures=5)


def test_a_branch_on_a_size_is_exact():
    calls = [(randn(n),) for n in (8, 7, 6, 0, 100)]
    check(lambda x: x * 2 if len(x) >= 7 else x[:2], *calls, compiles=2)


def test_both_sides_of_a_branch_may_give_one_graph():
    check(lambda x: (x + 1, len(x) > 2), (randn(5),), (randn(1),), (randn(3),), captures=2)


def test_python_arithmetic_on_sizes_stays_symbolic():
    def fn(x):
        n, m = x.shape
        numbers = n // 2, -n % 3, m / 4, m**-0.5, max(n, m, 3), round(m / 2), math.floor(n * 0.3)
        return x[: min(n, 2)] * math.log(m) + float(n), numbers, x.shape.numel(), x.shape[::-1]

    check(fn, *[(randn(*s),) for s in [(3, 5), (0, 1), (10, 7), (1, 2)]])


def test_sizes_pass_for_ints():
    def fn(x):
        n = x.size(0)
        return type(n) is int, isinstance(n / 2, float), isinstance(n, torch.SymInt), n

    check(fn, (randn(3),), (randn(0),))


def test_a_size_that_must_be_plain_is_guarded():
    def fn(x):
        return f"{x.size(0):02d}", {3: "three"}.get(len(x)), x.size(0).bit_length(), 1 << len(x)

    check(fn, (randn(3),), (randn(4),), (randn(3),), compiles=2)


def test_python_errors_on_sizes_are_raised():
    check(lambda x: x * (1 / len(x)), (randn(2),), (randn(0),), (randn(5),), captures=2)


def test_numbers_are_inputs():
    def fn(x, scale, start):
        return (x[start:] * (1 - scale)).clamp(max=scale) + start

    calls = [(randn(6, grad=True), s, n) for s, n in [(0.5, 1), (-2.0, -2), (math.inf, 99)]]
    check(fn, *calls)


def test_integers_past_64_bits_are_not_wrapped():
    compiled = pliant.compile(lambda x, n: (x + 1, n * n))
    with pytest.warns(pliant.FallbackWarning, match="64 bits"):
        assert [compiled(randn(2), n)[1] for n in (3, 2**40, 2**70)] == [9, 2**80, 2**140]


def test_a_fill_value_that_does_not_fit_raises():
    calls = [(randn(2), n) for n in (7, 300, -9)]
    check(lambda x, n: torch.full(x.shape, n, dtype=torch.int8), *calls, captures=2)


@pytest.mark.parametrize(
    ("fn", "good", "bad"),
    [
        (lambda a, b: a + b, ((3,), (3,)), ((3,), (4,))),
        (lambda a, b: a @ b, ((2, 3), (3, 4)), ((2, 3), (4, 4))),
        (lambda a, b: torch.cat([a, b]), ((2, 3), (1, 3)), ((2, 3), (2, 4))),
        (lambda a, b: a.view(2, -1) * b, ((6,), (1,)), ((7,), (1,))),
        (lambda a, b: a[3] * b, ((4,), (1,)), ((3,), (1,))),
        (lambda a, b: a.amax(0) + b, ((4,), (1,)), ((0,), (1,))),
        (lambda a, b: a.add_(b), ((4,), (1,)), ((1,), (4,))),
        (lambda a, b: F.conv1d(a, b), ((1, 2, 5), (3, 2, 2)), ((1, 2, 1), (3, 2, 2))),
    ],
)
def test_bad_sizes_raise_what_eager_raises(fn, good, bad):
    good, bad = (tuple(randn(*s) for s in shapes) for shapes in (good, bad))
    check(fn, good, bad, good)
    check(fn, bad, good, captures=2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, i: x[i],
        lambda x, i: x[i][:1],  # the bad index is not among those read
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_select(0, i),
        lambda x, i: x.gather(0, i[:, None]),
    ],
)
def test_an_index_out_of_range_raises(fn):
    plans = [
        (4, [0, 3]),
        (4, [0, 4]),
        (4, [1, -1]),
        (2, [0, -3]),
        (0, [0]),
        (3, [1, 2**40]),
        (1, [0]),
    ]
    check(fn, *[(randn(n, 3), torch.tensor(index)) for n, index in plans])


@pytest.mark.parametrize("fn", [torch.remainder, torch.fmod, torch.floor_divide])
def test_integer_division_by_zero_raises(fn):
    top = torch.tensor([7, -7, 0])
    check(fn, *[(top, torch.tensor(d)) for d in ([2, 2, -3], [1, 0, 1], [-1, 5, 9])])
    check(lambda x, n: fn(x, n), (top, 2), (top, 0), (top, -4))


def test_sizes_that_depend_on_data():
    def fn(x):
        kept = x[x > 0]
        return kept.exp()[1:], torch.arange((x < 0).sum().item()), x.abs().max().item()

    check(fn, *[(torch.tensor(v),) for v in ([1.0, -2.0, 3.0], [-1.0], [4.0, 5.0, 6.0, 7.0])])


def test_a_branch_on_data_writes_and_draws_once():
    def fn(x, count):
        count += 1
        noise = torch.rand(2)
        return noise + count if x.sum() > 0 else noise - count

    check(fn, *[(torch.full((3,), s), torch.zeros(())) for s in (1.0, -1.0, 2.0, -2.0)], compiles=2)


def test_an_int_index_and_a_tensor_of_one_number_stay_symbolic():
    def fn(x, n):
        x[0, n] = 5
        return x[:, n] * torch.tensor(n), x[len(x) - 1] / torch.tensor(n / 2), math.isnan(n / 2)

    check(fn, (randn(2, 5), 3), (randn(4, 2), -1), (randn(4, 2), 2), (randn(1, 1), 0))


@pytest.mark.parametrize(
    "key",
    [
        lambda n: n,
        lambda n: torch.tensor(n),
        lambda n: (..., n),
        lambda n: (None, n, ..., None, n - 1),
        lambda n: (1, slice(1, None), n),
        lambda n: (torch.tensor([1, 0]), n, torch.tensor([0, 2])),
    ],
)
def test_an_int_stays_symbolic_anywhere_in_a_key(key):
    def fn(x, n):
        y = x * 2
        y[key(n)] = 5
        return x[key(n)], y

    check(fn, *[(randn(3, 4, 5, grad=True), n) for n in (2, -1, 7, 0)])


def test_numbers_in_a_tensor_literal_take_its_dtype():
    fn = lambda n, r: (  # noqa: E731
        torch.tensor([n, r]),
        torch.tensor([[n]], dtype=torch.half),
        torch.tensor([n]),
    )
    check(fn, (3, 0.5))
    check(fn, (2**63 - 1, 0.5))


def test_a_long_list_of_numbers():
    assert pliant.compile(sum, fullgraph=True)(list(range(5000))) == sum(range(5000))


def test_a_size_that_broadcasts_has_no_say_in_the_layout():
    def fn(y):
        return y[:, :1].t() * y[:, :1].sin()

    check(fn, (randn(0, 9),), (randn(9, 3),))


def test_a_dimension_of_size_one_inside_an_overlapping_one():
    windows = [
        randn(40).unfold(0, width, step)[:, None] for width, step in [(5, 2), (2, 1), (7, 3)]
    ]
    check(lambda x: x * 2 + 1, *([x] for x in windows))


def test_any_strides_are_read_right_by_whichever_trace_takes_them():
    draw, memory = random.Random(0), randn(200)
    compiled = pliant.compile(lambda x: x * 2 + 1, fullgraph=True, recompile_limit=1000)
    for _ in range(1500):
        x = memory.as_strided(draw.choices(range(1, 4), k=3), draw.choices(range(8), k=3))
        assert torch.equal(compiled(x), x * 2 + 1), (x.shape, x.stride())
    assert pliant.stats(compiled).captures < 300
