"""The gradients of a table that is read several times go into one buffer."""

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import check, randn


def calls(grad):
    return [
        (randn(9, 4, grad=grad), torch.randint(9, (n,)), torch.randint(9, (2 * n,)))
        for n in (5, 1, 0, 30)
    ]


def test_a_table_that_is_read_three_times(backend):
    def fn(table, a, b):
        return F.embedding(a, table).sin(), F.embedding(b, table).cos(), F.embedding(a, table)

    check(fn, *calls(grad=True))


def sums(table, a, b):
    return [torch.zeros_like(table).index_add(0, i, table[i]) for i in (a, b, b // 2)]


@pytest.mark.parametrize(
    "combine",
    [
        lambda x, y, z: x + y + z,
        lambda x, y, z: x + (y + z),
        lambda x, y, z: z + x,
        lambda x, y, z: x + x,
        lambda x, y, z: (x + y, x),
        lambda x, y, z: (x + y, y * 2),
        lambda x, y, z: x + y.sum(0),
    ],
)
def test_sums_of_scatters(combine, backend):
    check(lambda *args: combine(*sums(*args)), *calls(grad=False))


def test_the_sum_takes_no_loop_of_its_own():
    def fn(table, a, b):
        x, y, z = sums(table, a, b)
        return x + y + z

    compiled = pliant.compile(fn)
    compiled(*calls(grad=False)[0])
    with torch.profiler.profile() as profile:
        compiled(*calls(grad=False)[1])
    names = [event.name for event in profile.events()]
    assert names.count("pliant::fused_copy") == 1
    assert "pliant::fused_add" not in names
