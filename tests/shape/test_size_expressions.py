"""Loops that build long expressions out of sizes and Python numbers."""

import pytest
import torch

import pliant
from harness import check, randn


def shrinking_window(x):
    n = x.size(0)
    for _ in range(60):
        n = n - n // 13
    return x[:n] * n


def running_float_sum(x):
    total = 0.0
    for t in range(400):
        total += x[t, 0].item()
    return x * total


def running_int_sum(x):
    total = 0
    for count in (x[:1500, 0] > 0).long().tolist():
        total += count
    return x * total


def repeated_last_row(x):
    for _ in range(100):
        x = torch.cat([x, x[-1:] * 0.5])
    return x


def recurrence(x):
    n = x.size(0)
    for i in range(500):
        n = (n * n + i) % 1009
    return x + n


def running_minimum(x):
    least = x.size(0)
    for count in (x[:500, 0].abs() * 1000).long().tolist():
        least = min(least + 1, count)
    return x + least


def trimmed_by_its_own_size(x):
    for _ in range(40):
        x = x[x.size(0) // 50 :]
    return x + 1


@pytest.mark.parametrize(
    "program",
    [
        shrinking_window,
        running_float_sum,
        running_int_sum,
        repeated_last_row,
        recurrence,
        running_minimum,
        trimmed_by_its_own_size,
    ],
)
def test_one_compile_serves_a_long_loop(program):
    compiled = check(program, (randn(1600, 2),), (randn(2001, 3),))
    assert max(map(len, str(pliant.explain(compiled)).splitlines())) < 50_000


def test_a_split_into_many_lengths():
    def sums(x, lengths):
        pieces = x.split(lengths.tolist())
        return pieces[1025] + 1, pieces[-1] * 2

    lengths = [torch.randint(2, 5, (1500,)) for _ in range(2)]
    check(sums, *[(randn(int(each.sum()), 2), each) for each in lengths])


def test_a_python_int_may_outgrow_64_bits_on_the_way():
    calls = [(randn(2), n) for n in (3, 3_000_000, -3_000_001, 10**12)]
    check(lambda x, n: x * (n * n * n % 7), *calls)
