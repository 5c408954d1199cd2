"""Seeded random programs of views, writes, broadcasts and reductions, at sizes down to 0."""

import os
import random

import pytest
import torch

import pliant
from harness import assert_call_matches, gradients, tensors, twin

PROGRAMS = 10_000 if os.environ.get("PLIANT_TEST_ALL") else 300
# Each statement takes matrices `a` and `b` and gives a matrix.
STATEMENTS = [
    "{a} + {b}",
    "{a} * {b}.sin()",
    "torch.where({a} > 0, {a}, {b} * k)",
    "torch.maximum({a}, {b}) - n",
    "{a}.tanh() * 2",
    "{a}.t()",
    "{a}[1:]",
    "{a}[:, ::2]",
    "{a}[:n, -n:]",
    "{a}[:, :1]",
    "{a}[n][None] * 2",
    "{a}[:, n : n + 2].cos()",
    "{a}.flip({d})",
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.reshape(1, -1)",
    "{a}.reshape({a}.size(1), {a}.size(0))",
    "{a}.sum({d}, keepdim=True)",
    "{a} - {a}.mean({d}, keepdim=True)",
    "{a}.amax({d}, keepdim=True)",
    "{a}.softmax({d})",
    "{a}.cumsum({d})",
    "{a} @ {a}.t()",
    "torch.cat([{a}, {a} * 2], {d})",
    "torch.stack([{a}, {a}.cos()], {d}).sum({d})",
    "{a}[:1].expand(3, -1) * 1",
    "{a}[torch.arange({a}.size(0)) // 2]",
    "{a}[{a} > 0][None]",
    "{a}.diagonal()[:, None]",
    "torch.nn.functional.pad({a}, (1, 2))",
    "{a}.tril()",
    "{a}[{a}[:, :1].sum(1) > 0]",
    "{a}.index_add({d}, torch.arange({a}.size({d})) // 2, {a}.sin())",
    "{a}.gather({d}, ({a} > 0).long() * ({a}.size({d}) - 1))",
    "{a}.index_put_(({a} > 0,), {a}[{a} > 0] * k)",
    "{a}.mul_(0.5)",
    "{a}.add_({b}.sum())",
    "{a}[:1].copy_({b}.mean())",
    "{a}[:, 1:].neg_()",
    "{a}.masked_fill_({a} < 0, k)",
]


def program(rng):
    names, lines = ["x", "y"], ["def fn(x, y, n, k):"]
    for i in range(rng.randint(2, 7)):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        lines.append(f"    v{i} = " + rng.choice(STATEMENTS).format(a=a, b=b, d=rng.randint(0, 1)))
        names.append(f"v{i}")
    return "\n".join([*lines, f"    return {names[-1]}, {rng.choice(names)}"])


def matrix(rng, shape, grad):
    rows, columns = shape
    layout = rng.choice(["plain"] * 4 + ["transposed", "stepped"])
    x = torch.randn(rows, columns, dtype=torch.float64)
    if layout == "transposed":
        x = x.t().contiguous().t()
    if layout == "stepped":
        x = x.repeat_interleave(2, 1)[:, ::2]
    return x.requires_grad_(grad)


def arguments(rng, grad):
    shape = [rng.choice([0, 1, 1, 2, 3, 5, 9, 20]) for _ in range(2)]
    other = [rng.choice([size, size, size, 1]) for size in shape]
    return matrix(rng, shape, grad), matrix(rng, other, False), rng.randint(-2, 4), rng.random()


def backward_can_run(fn, args):
    """A program may write to a leaf, or to what its own backward needs."""
    try:
        ours = twin(args)
        gradients(fn(*ours), tensors(ours))
    except (RuntimeError, IndexError):
        return False
    return True


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
@pytest.mark.parametrize("seed", range(PROGRAMS))
def test_program_matches_eager(seed):
    rng = random.Random(seed)
    source, scope = program(rng), {"torch": torch}
    exec(source, scope)
    print(source)
    grad = rng.random() < 0.5
    compiled = pliant.compile(scope["fn"])
    for _ in range(5):
        args = arguments(rng, grad)
        print([(x.shape, x.stride()) for x in args[:2]], args[2:])
        if not grad or backward_can_run(scope["fn"], args):
            assert_call_matches(compiled, scope["fn"], args)
