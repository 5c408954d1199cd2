"""The time that a GPU itself spends on single fused programs, beside eager and torch.compile."""

import statistics
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import pliant
from measures import Program

HALF = torch.bfloat16
CALLS = 10


def randn(*shape: int, dtype: torch.dtype = torch.float32, grad: bool = False) -> Tensor:
    return torch.randn(shape, dtype=dtype, device="cuda", requires_grad=grad)


def norm(x: Tensor, skip: Tensor, gain: Tensor) -> Tensor:
    return F.layer_norm(x + skip, gain.shape, gain)


def rms_norm(x: Tensor, gain: Tensor) -> Tensor:
    wide = x.float()
    return gain * (wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt()).to(x.dtype)


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    x = x.transpose(1, 2)
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def norm_operands(rows: int, width: int, **options: Any) -> list[Tensor]:
    return [randn(rows, width, **options), randn(rows, width, **options), randn(width, **options)]


def ids(high: int, count: int) -> Tensor:
    return torch.randint(high, [count], device="cuda")


# Operands exceed the cache. If any requires a gradient, the backward is timed too.
PROGRAMS: dict[str, tuple[Program, Callable[[], list[Tensor]]]] = {
    "gate": (lambda x, y: F.silu(x) * y, lambda: [randn(8192, 4096) for _ in "xy"]),
    "gate, bfloat16": (
        lambda x, y: F.silu(x) * y,
        lambda: [randn(8192, 8192, dtype=HALF) for _ in "xy"],
    ),
    "bias and GELU, bfloat16": (
        lambda x, bias: F.gelu(x + bias),
        lambda: [randn(16384, 3072, dtype=HALF), randn(3072, dtype=HALF)],
    ),
    "rotary embedding, bfloat16": (
        rotate,
        lambda: [randn(8, 2048, 32, 128, dtype=HALF), *randn(2, 2048, 128, dtype=HALF)],
    ),
    "transpose": (lambda x: (x.t() * 2).contiguous(), lambda: [randn(8192, 4096)]),
    "layer norm of 64": (norm, lambda: norm_operands(1 << 19, 64)),
    "layer norm of 768, bfloat16": (norm, lambda: norm_operands(65536, 768, dtype=HALF)),
    "layer norm of 1023": (norm, lambda: norm_operands(32768, 1023)),
    "layer norm, with backward": (norm, lambda: norm_operands(32768, 1024, grad=True)),
    "RMS norm of 4096, bfloat16": (rms_norm, lambda: norm_operands(16384, 4096, dtype=HALF)[1:]),
    "softmax of 512": (lambda x: (x * 0.1).softmax(-1), lambda: [randn(65536, 512)]),
    "softmax of 8192": (lambda x: (x * 0.1).softmax(-1), lambda: [randn(4096, 8192)]),
    "cross entropy, with backward": (
        lambda x, target: F.cross_entropy(x.float(), target),
        lambda: [randn(2048, 32000, dtype=HALF, grad=True), ids(32000, 2048)],
    ),
    "sum of all": (lambda x: x.square().sum(), lambda: [randn(8192, 8192)]),
    "sum of rows": (lambda x: x.square().sum(1), lambda: [randn(16384, 4096)]),
    "sum of columns": (lambda x: x.square().sum(0), lambda: [randn(65536, 1024)]),
    "sum of columns, bfloat16": (lambda x: x.sum(0), lambda: [randn(65536, 2048, dtype=HALF)]),
    "embedding": (
        lambda table, rows: F.embedding(rows, table) * 2,
        lambda: [randn(50000, 768), ids(50000, 32768)],
    ),
    "index_add": (
        lambda x, rows: x.new_zeros(4096, x.size(1)).index_add(0, rows, x.tanh()),
        lambda: [randn(1 << 18, 128), ids(4096, 1 << 18)],
    ),
}


def with_backward(program: Program, operands: list[Tensor]) -> Callable[[], Any]:
    leaves = [x for x in operands if x.requires_grad]
    if not leaves:
        return lambda: program(*operands)
    tangent = torch.rand_like(program(*operands))
    return lambda: torch.autograd.grad(program(*operands), leaves, tangent)


def microseconds(call: Callable[[], Any]) -> float:
    """The GPU is first given other work, so that it never waits for the host."""
    samples = []
    for _ in range(5):
        start, end = (torch.Event("cuda", enable_timing=True) for _ in range(2))
        torch.cuda._sleep(10_000_000)
        start.record()
        for _ in range(CALLS):
            call()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / CALLS)
    return statistics.median(samples)


def measure(name: str) -> str:
    program, make = PROGRAMS[name]
    operands = make()
    torch.compiler.reset()
    versions = [
        program,
        pliant.compile(program, fullgraph=True),
        torch.compile(program, dynamic=True),
    ]
    calls = [with_backward(version, operands) for version in versions]
    tolerance = 2e-2 if operands[0].dtype is HALF else 1e-3
    wanted, got = ((torch.manual_seed(0), with_backward(v, operands)())[1] for v in versions[:2])
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance)
    eager, ours, theirs = map(microseconds, calls)
    return f"| {name} | {eager / ours:.2f}x | {theirs / ours:.2f}x | {ours:.0f} us |"


if __name__ == "__main__":
    print("| program | v eager | v torch.compile | time |\n|---|---|---|---|")
    for name in sys.argv[1:] or PROGRAMS:
        print(measure(name), flush=True)
