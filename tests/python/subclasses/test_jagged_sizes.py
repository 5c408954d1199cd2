"""A ragged size as a number, in a condition and in a shape; and the width of a padded batch."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged as from_jagged

import pliant
from jagged_kit import LENGTHS, assert_served, batch_of, compile_to, either_way, offsets_of, rows_of


def assert_by_row(compiled, fn, x):
    want = [fn(row[None])[0] for row in rows_of(x)]
    torch.testing.assert_close(rows_of(compiled(x)), want)


NUMBERS = {
    "mean": lambda x: x.sum(1) / x.size(1),
    "arithmetic": lambda x: x * abs(-x.shape[1] + 2) + (x.size(1) > 2) + 2 ** x.size(1),
    "rounding": lambda x: x * math.ceil(x.size(1) / 2) + round(x.size(1) * 0.3),
    "index": lambda x: x[:, x.size(1) // 2] + x[:, : x.size(1) - 1].sum(1),
    "shape": lambda x: x.new_ones(x.shape) + x.view(x.shape[:2] + (-1,)),  # noqa: RUF005
    "agreed": lambda x: x * (2 if x.size(1) - 9 else 3) * (5 if x.size(1) > 7 else 7),
}


@either_way
@pytest.mark.parametrize("name", NUMBERS)
def test_a_ragged_size_is_each_rows_length(name, falls_back):
    compiled = compile_to(NUMBERS[name], falls_back)
    for lengths in LENGTHS:
        assert_by_row(compiled, NUMBERS[name], batch_of(lengths))
    assert_served(compiled, falls_back)


def test_builtins_compute_row_by_row():
    def fn(x):
        n = x.size(1)
        return x.sum(1) / max(n, 1) + min(2.5, n, 4) + math.pow(n, 0.5) + int(float(n) / 2)

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [*LENGTHS, (0, 3)]:
        assert_by_row(compiled, fn, batch_of(lengths))
    assert_served(compiled, False)


CONDITIONS = {
    "derived": lambda x: x * 2 if x.size(1) - 1 else x,
    "compared": lambda x: x * 2 if x.size(1) > 2 else x,
    "equal": lambda x: x * 2 if x.size(1) * 2 == 2 else x,
    "before use": lambda x: x / (x.size(1) - 1) if x.size(1) > 1 else x,
    "after use": lambda x: (x * x.size(1), x)[0 if x.size(1) != 1 else 1],
}


@either_way
@pytest.mark.parametrize("name", CONDITIONS)
def test_a_condition_on_which_rows_disagree_raises(name, falls_back):
    compiled = compile_to(CONDITIONS[name], falls_back)
    for lengths in [(3, 4), (5, 3, 3)]:
        assert_by_row(compiled, CONDITIONS[name], batch_of(lengths))
    assert_served(compiled, falls_back)
    with pytest.raises(RuntimeError, match="not come out the same"):
        compiled(batch_of((3, 1)))


@either_way
def test_a_condition_that_eager_decides_has_eagers_answer(falls_back):
    def fn(x):
        n = x.size(1)
        return n == 1, n != 0, n > 1, n < 2, bool(n), x.shape == (x * 2).shape, type(x.shape)

    compiled = compile_to(fn, falls_back)
    for lengths in [(1, 1), (0, 3, 1)]:
        x = batch_of(lengths)
        assert compiled(x) == fn(x)
    assert_served(compiled, falls_back)


@pytest.mark.parametrize("use", [int, range, torch.arange, lambda n: torch.full((2,), n).sum()])
@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
def test_a_ragged_size_is_never_taken_for_one_number(use):
    with pytest.raises((RuntimeError, TypeError, AttributeError), match=r"ragged size|NestedInt"):
        compile_to(lambda x: use(x.size(1)), falls_back=True)(batch_of((2, 3)))


@either_way
@pytest.mark.parametrize("dtype", [torch.float16, torch.int8])
def test_a_length_need_not_fit_the_dtype(dtype, falls_back):
    def fn(x):
        return x / x.size(1)

    compiled = compile_to(fn, falls_back)
    for lengths in [(300, 2), (70_000, 1, 3)]:
        values = torch.full((sum(lengths), 1), 100, dtype=dtype)
        assert_by_row(compiled, fn, from_jagged(values, offsets_of(lengths)))
    assert_served(compiled, falls_back)


@either_way
@pytest.mark.parametrize(
    ("op", "holes"),
    [
        (lambda x: x.softmax(1), False),
        (lambda x: F.layer_norm(x, x.shape[1:]), False),
        (lambda x: x * x._get_max_seqlen(), False),
        (lambda x: x.contiguous(), True),
    ],
)
def test_padding_is_as_wide_as_eager_has_learnt(op, holes, falls_back):
    def fn(x):
        early = x * 2
        y = op(x)
        return y, (y + 1).to_padded_tensor(0.0), early

    compiled = compile_to(fn, falls_back)
    for lengths in LENGTHS:
        values, found = torch.randn(sum(lengths) + len(lengths) * holes, 2), []
        for function in (fn, compiled):
            used = torch.tensor(lengths) if holes else None
            x = from_jagged(values, offsets_of([n + holes for n in lengths]), used)
            y, padded, early = function(x)
            found.append((padded, [z._maybe_max_seqlen for z in (x, y, early)]))
        torch.testing.assert_close(*found)
    assert_served(compiled, falls_back)


@either_way
def test_a_ragged_size_as_an_exponent(falls_back):
    def fn(x):
        return x.sum(1) * 2 ** -x.size(1), x.sum(1) / 2 ** x.size(1)

    compiled = compile_to(fn, falls_back)
    for lengths in [(2, 70), (80, 1, 3)]:
        x = batch_of(lengths)
        want = torch.stack([row.sum(0) * 2.0 ** -len(row) for row in rows_of(x)])
        torch.testing.assert_close(compiled(x), (want, want), atol=0, rtol=1e-9)
    assert_served(compiled, falls_back)


@either_way
def test_numel_counts_what_eager_counts(falls_back):
    compiled = compile_to(lambda x: x.numel(), falls_back)
    for tokens in (6, 9):
        x = torch.nested.nested_tensor_from_jagged(torch.ones(tokens, 2), torch.tensor([1, 3, 4]))
        assert compiled(x) == x.numel()
    assert_served(compiled, falls_back)
