"""The generated matrix product, whole and by segments, against float64."""

import itertools
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from operands import FLOATS, LAYOUTS, assert_near, offsets_of, on_one_thread, threads

ops = torch.ops.pliant
_one_thread = pytest.fixture(on_one_thread, autouse=True)
every_layout = pytest.mark.parametrize(("left", "right"), list(itertools.product(LAYOUTS, LAYOUTS)))


def check_product(a, b, left="rows", right="rows"):
    got = ops._matmul(LAYOUTS[left](a), LAYOUTS[right](b))
    assert got.is_contiguous()
    assert_near(got, a.double() @ b.double(), a.dtype)


@every_layout
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_every_tail(left, right, dtype):
    shapes = [(m, 131, 37) for m in range(20)]
    shapes += [(1 + n % 15, 70, n) for n in range(67)]
    shapes += [(m, k, 21) for k in range(34) for m in (1, 9)]
    for m, k, n in shapes:
        check_product(torch.randn(m, k, dtype=dtype), torch.randn(k, n, dtype=dtype), left, right)


@every_layout
@pytest.mark.parametrize("count", [1, 3])
def test_sizes_past_each_block(left, right, count):
    shapes = [(101, 801, 403), (5, 4201, 23), (3, 210, 1001), (1001, 130, 1), (203, 3, 1100)]
    shapes += [
        (35, 130, 771),
        (73, 400, 150),
        (192, 390, 385),
        (20, 90, 300),
        (1, 771, 403),
        (6, 301, 7003),
    ]
    with threads(count):
        for m, k, n in shapes:
            check_product(torch.randn(m, k), torch.randn(k, n), left, right)


@pytest.mark.parametrize("count", [1, 2])
def test_batches_and_leading_dimensions(count):
    x, w = torch.randn(3, 5, 40, 33), torch.randn(3, 5, 33, 50)
    pairs = [(x, w), (x.transpose(0, 1), w.transpose(0, 1)), (x, w[:1, :1].expand_as(w))]
    pairs += [(x[0, :3], w[0, :3]), (x[:0], w[:0]), (x[..., :0], w[:, :, :0])]
    views = [x, x.transpose(0, 2), x[:, :, :1], x[:, 1:], x[0, 0, 0], x[:1].expand_as(x), x[:, :0]]
    with threads(count):
        for a, b in pairs + [(view, w[0, 0]) for view in views]:
            assert_near(ops._matmul(a, b), a.double() @ b.double(), torch.float32)


@every_layout
@pytest.mark.parametrize("rows", [2, 31])
def test_nan_and_infinity_reach_only_their_own_results(left, right, rows):
    a, b = torch.randn(rows, 43), torch.randn(43, 19)
    a[-1, -1], b[-1, -1], b[-1, 0], b[3, 5] = math.inf, -math.inf, 0, math.nan
    check_product(a, b, left, right)


def test_the_largest_and_the_smallest_matrices():
    check_product(torch.randn(2, 512, 1024), torch.randn(1024, 1024), right="columns")
    check_product(torch.randn(2, 5, 3, 4), torch.randn(2, 5, 4, 2))


def test_a_long_sum_is_as_accurate_as_eager():
    a, b = torch.rand(30, 20_000), torch.rand(20_000, 30)
    exact = a.double() @ b.double()
    for rows, layout in itertools.product((1, 30), LAYOUTS.values()):
        ours = ops._matmul(a[:rows], layout(b))
        assert ((ours - exact[:rows]) / exact[:rows]).abs().max() < 1e-6


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int64, torch.complex64])
def test_other_dtypes_match_eager(dtype):
    a, b = (torch.randn(2, 3, 9) * 5).to(dtype), (torch.randn(9, 4) * 5).to(dtype)
    assert torch.equal(ops._matmul(a, b), a @ b)


def test_operands_that_do_not_fit_raise():
    with pytest.raises(RuntimeError, match="same dtype"):
        ops._matmul(torch.ones(2, 3), torch.ones(3, 4).double())
    for a, b in [((2, 3), (4, 5)), ((2, 2, 3), (3, 3, 4)), ((2, 3), (2, 3, 4)), ((3,), (3,))]:
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            ops._matmul(torch.ones(a), torch.ones(b))


def check_segments(lengths, k, n, dtype=torch.float32, left="rows", right="rows"):
    x, y = torch.randn(sum(lengths), k).to(dtype), torch.randn(sum(lengths), n).to(dtype)
    w = torch.randn(len(lengths), k, n).to(dtype)
    products, outers = y.double().clone(), w.double().clone()
    offsets = offsets_of(lengths)
    for row, (start, end) in enumerate(itertools.pairwise(offsets.tolist())):
        products[start:end] = x[start:end].double() @ w[row].double()
        outers[row] = x[start:end].double().T @ y[start:end].double()
    x, y, w = LAYOUTS[left](x), LAYOUTS[right](y), LAYOUTS[right](w)
    got = ops._segment_matmul(x, offsets, w), ops._segment_outer(x, y, offsets)
    for result, exact in zip(got, (products, outers), strict=True):
        assert result.is_contiguous()
        assert_near(result, exact, dtype)


@every_layout
@pytest.mark.parametrize("dtype", FLOATS)
def test_segments_of_every_length(left, right, dtype):
    for k, n in [(19, 35), (64, 1), (1, 9), (0, 3), (3, 0)]:
        check_segments(list(range(20)), k, n, dtype, left, right)


@pytest.mark.parametrize("lengths", [[], [0, 0], [1], [3, 2000, 0, 40], [50] * 31])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_segments_on_threads(lengths, count):
    with threads(count):
        check_segments(lengths, 70, 45)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 4, 3, 5], "decrease at row 1"),
        ([1, 2, 3, 5], "from 0 to 5"),
        ([0, 2, 3, 6], "from 0 to 5"),
        ([0.0, 2.0, 3.0, 5.0], "int64 offsets"),
    ],
)
def test_bad_offsets_raise(offsets, message):
    x, offsets = torch.ones(5, 2), torch.tensor(offsets)
    with pytest.raises(RuntimeError, match=message):
        ops._segment_matmul(x, offsets, torch.ones(3, 2, 2))
    with pytest.raises(RuntimeError, match=message):
        ops._segment_outer(x, x, offsets)


HAS_AVX512 = torch.backends.cpu.get_cpu_capability() == "AVX512"
OTHER_WIDTHS = [{"_PLIANT_TEST_CPU": "x86-64"}, {"_PLIANT_TEST_WIDE": "1"}]
OTHER_WIDTHS += [{"_PLIANT_TEST_CPU": "haswell"}] if HAS_AVX512 else []


@pytest.mark.parametrize("setting", OTHER_WIDTHS)
def test_tiles_for_other_vector_widths(setting):
    others = ("attention", "convolution", "narrow_products")
    files = [__file__, *(str(Path(__file__).with_name(f"test_{name}.py")) for name in others)]
    tests = "(every_tail or past_each_block or dropout_is or every_window) and not spaced"
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", *files, "-k", tests]
    result = subprocess.run(command, env=os.environ | setting, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-3000:]
