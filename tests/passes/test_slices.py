"""A value of which one slice is read is computed for that slice alone."""

import pytest
import torch
import torch.nn.functional as F

from harness import check, randn

SHAPES = [(3, 7), (1, 1), (0, 4), (2, 0), (5, 2), (2, 40)]
SLICES = {
    "first token": lambda h, n: h[:, 0],
    "last token": lambda h, n: h[:, -1],
    "some token": lambda h, n: h[:, n],
    "last tokens": lambda h, n: h[:, -n:],
    "past the end": lambda h, n: h[:, n + 5 : n + 6],
    "some rows": lambda h, n: h[1:n],
    "columns": lambda h, n: h[..., 2:5],
    "two dimensions": lambda h, n: h[:1, n:],
    "transposed": lambda h, n: h.transpose(0, 1)[-1:],
    "stepped": lambda h, n: h[:, 1::2],
    "two slices": lambda h, n: h[:, 1:] - h[:, :-1],
    "one slice twice": lambda h, n: h[:, n:].sin() + h[:, n:].sum(),
    "sized by data": lambda h, n: h[:, : (h[:1, :, :1] > 0).sum().item()],
}


def layer(x, up, down):
    h = F.layer_norm(x + F.gelu(x @ up) @ down, (8,))
    return h.unflatten(-1, (2, 4)).softmax(-1).transpose(2, 3).flatten(2)


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", SLICES)
def test_a_slice_of_a_layer(name, grad, backend):
    def fn(x, up, down, n):
        return SLICES[name](layer(x, up, down), n).tanh()

    calls = [
        (randn(*shape, 8, grad=grad), randn(8, 12), randn(12, 8), n)
        for shape in SHAPES
        for n in (2, 0, -1, 3)
    ]
    check(fn, *calls, tolerance=1e-4)


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("batched", [False, True])
def test_a_slice_of_a_product(batched, dim, backend):
    def fn(a, b, n):
        return (a @ b).relu().transpose(0, dim)[n:] + 1

    calls = [
        (randn(rows, m, 6), randn(*[rows] * batched, 6, m + 1), n)
        for rows, m in SHAPES
        for n in (2, 0, -1)
    ]
    check(fn, *calls, tolerance=1e-4)


def test_a_slice_that_is_returned_keeps_the_rest(backend):
    def fn(x):
        return (x * 2)[:, 1:2]

    compiled = check(fn, *[(randn(*shape),) for shape in SHAPES])
    x = randn(4, 6)
    assert torch.equal(compiled(x).as_strided((4, 6), (6, 1), 0), x * 2)


def test_an_error_outside_the_slice_is_still_raised():
    def fn(table, ids, divisors):
        return (table[ids] // divisors)[:1] + 1

    table, good = torch.arange(5), torch.tensor([1, 2, 3])
    calls = [(good, good), (good * 2, good), (good, good % 3), (good[:2], good[1:])]
    check(fn, *[(table, ids.clone(), divisors.clone()) for ids, divisors in calls])


def test_the_rest_is_never_computed():
    def fn(column, row):
        return (column @ row).relu()[-1] + 1

    compiled = check(fn, (randn(4, 2), randn(2, 3)), (randn(1, 2), randn(2, 5)))
    column, row = randn(1 << 20, 2), randn(2, 1 << 20)  # their product would take 4 TB
    torch.testing.assert_close(compiled(column, row), (column[-1] @ row).relu() + 1)
