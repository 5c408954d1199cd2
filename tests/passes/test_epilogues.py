"""Products that run together, the loops that finish them, and results that reuse memory."""

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import check, randn

# Several patches across and down, none, and one.
SIZES = [(3, 5), (1, 1), (0, 4), (2, 900), (7, 1)]


def steps(compiled):
    stats = pliant.stats(compiled)
    return stats.kernels, stats.library_calls


@pytest.mark.parametrize("width", [37, 810])
@pytest.mark.parametrize("grad", [False, True])
def test_a_gated_layer_is_one_step(grad, width):
    gate, up = (torch.nn.Linear(24, width).requires_grad_(grad) for _ in range(2))

    def fn(x, skip):
        return (F.silu(gate(x)) * up(x)).add_(skip)

    calls = [(randn(*rows, 24, grad=grad), randn(*rows, width)) for rows in SIZES]
    compiled = check(fn, *calls, tolerance=1e-4)
    assert steps(compiled) == (1 + grad, 1)  # one more copies the biases
    assert "matmul_fused" in pliant.explain(compiled)


def test_products_of_different_widths_run_together():
    def fn(x, q, k):
        return (x @ q).relu(), x @ k, x @ q.sin()

    calls = [(randn(*rows, 16), randn(16, 500), randn(16, n)) for rows in SIZES for n in (0, 3, 40)]
    assert steps(check(fn, *calls, tolerance=1e-4))[1] == 2


@pytest.mark.parametrize(
    "finish",
    [
        lambda y, x: y + x[:1],  # rows that do not count as one
        lambda y, x: y * y.flip(0),
        lambda y, x: (y * 2, y + x, y),
        lambda y, x: y.transpose(0, 1).contiguous(),
        lambda y, x: y.double() + x,
        lambda y, x: y - y.mean(),
    ],
)
def test_other_loops_after_a_product(finish):
    def fn(x, w):
        x = x.sin()
        return finish(x @ w, x)

    check(fn, *[(randn(*rows, 400), randn(400, 400) / 20) for rows in SIZES], tolerance=1e-4)


def test_a_residual_is_not_written_while_the_product_reads_it():
    def fn(x, w):
        x = x.cos()
        return (x @ w).flip(-1) + x

    check(fn, *[(randn(*rows, 800), randn(800, 800) / 30) for rows in SIZES[:4]], tolerance=1e-4)


@pytest.mark.parametrize("grad", [False, True])
def test_attention_reads_repeated_heads_in_place(grad):
    def repeated(x):
        batch, heads, tokens, width = x.shape
        return (
            x[:, :, None].expand(batch, heads, 3, tokens, width).reshape(batch, -1, tokens, width)
        )

    def fn(q, k, v, mask):
        return F.scaled_dot_product_attention(q, repeated(k), repeated(v), mask)

    def call(batch, queries, keys):
        pairs = (randn(batch, 2, keys, 8, grad=grad) for _ in range(2))
        return randn(batch, 6, queries, 8, grad=grad), *pairs, randn(queries, keys)

    compiled = check(fn, call(2, 5, 7), call(3, 1, 9), call(4, 30, 2), tolerance=1e-4)
    assert "_attention(" in pliant.explain(compiled)
    assert "aten::scaled_dot" not in pliant.explain(compiled)


def test_a_dot_product():
    check(
        torch.matmul,
        *[(randn(n, grad=True), randn(n, grad=True)) for n in (5, 0, 1, 4000)],
        tolerance=1e-4,
    )
