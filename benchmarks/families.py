"""Each family of kernels, as a share of what this machine can compute or move."""

import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pliant

Case = tuple[
    Callable[..., Any], tuple[Any, ...], float
]  # with its FLOP, or the bytes that it moves


def rate(function: Callable[..., Any], args: tuple[Any, ...], amount: float) -> float:
    """In billions a second, at the best of several calls."""
    best = float("inf")
    for _ in range(15):
        start = time.perf_counter()
        function(*args)
        best = min(best, time.perf_counter() - start)
    return amount / best / 1e9


def products() -> dict[str, Case]:
    def linear(rows: int) -> Case:
        args = (torch.randn(rows, 384), torch.randn(1536, 384), torch.randn(1536))
        return lambda x, w, b: F.gelu(F.linear(x, w, b)), args, 2 * rows * 384 * 1536

    def attention(batch: int, tokens: int) -> Case:
        args = tuple(torch.randn(batch, 8, tokens, 64) for _ in range(3))
        return F.scaled_dot_product_attention, args, 4 * batch * 8 * tokens * tokens * 64

    gradient = (torch.randn(2048, 384), torch.randn(2048, 384))
    return {
        "matmul, bias and GELU on 32 rows": linear(32),
        "the same on 1,024 rows": linear(1024),
        "a weight's gradient": (lambda g, x: g.T @ x, gradient, 2 * 2048 * 384 * 384),
        "attention on 64 tokens": attention(32, 64),
        "attention on 1,024 tokens": attention(1, 1024),
    }


def streams(x: Tensor) -> dict[str, Case]:
    rows, table = torch.randint(len(x), (len(x),)), x[:1000]
    return {
        "pointwise": (lambda x: x.sigmoid() * x + 1, (x,), 2 * x.nbytes),
        "a sum over rows": (lambda x: x.sum(0), (x,), x.nbytes),
        "layer norm": (lambda x: F.layer_norm(x, [512]), (x,), 2 * x.nbytes),
        "softmax": (lambda x: x.softmax(-1), (x,), 2 * x.nbytes),
        "gather": (lambda x, rows: x[rows], (x, rows), 2 * x.nbytes),
        "index_add": (torch.index_add, (table, 0, rows % 1000, x), x.nbytes),
        "matmul on one row": (F.linear, (x[0], x), x.nbytes),
    }


@torch.no_grad()
def main() -> None:
    square, x = torch.randn(2048, 2048), torch.randn(1 << 16, 512)
    # The peaks are torch's own best: its largest product, and the quicker of a copy and a sum.
    flops = rate(torch.mm, (square, square), 2 * 2048**3)
    copying = rate(Tensor.copy_, (torch.zeros_like(x), x), 2 * x.nbytes)
    bandwidth = max(copying, rate(torch.sum, (x,), x.nbytes))
    print(f"peaks: {flops:.0f} GFLOP/s and {bandwidth:.0f} GB/s\n")
    print("| family | share of the peak | eager's |\n|---|---|---|")
    for cases, peak in ((products(), flops), (streams(x), bandwidth)):
        for name, (function, args, amount) in cases.items():
            compiled = pliant.compile(function, fullgraph=True)
            shares = [f"{rate(f, args, amount) / peak:.0%}" for f in (compiled, function)]
            print(f"| {name} | {' | '.join(shares)} |")


if __name__ == "__main__":
    main()
