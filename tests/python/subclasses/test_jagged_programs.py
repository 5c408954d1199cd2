"""Random jagged programs, with writes and gradients, against a loop over dense rows."""

import dataclasses
import os
import random

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged as from_jagged

import pliant
from jagged_kit import compile_to, rows_of

WIDTH = 4
SEEDS = range(1500 if os.environ.get("PLIANT_TEST_ALL") else 40)
LAYOUTS = ["plain", "holes", "slack", "int32", "transposed"]
ARRIVALS = ["view", "own", "parts"]  # a view of its values, the result of an op, or built inside


@dataclasses.dataclass(frozen=True)
class Op:
    """`run` takes the parameter, then a batch for each letter: j is jagged, and d has no tokens.

    The reference calls it on each row, as a dense batch of one.
    """

    operands: str
    result: str  # as above; s is jagged with other lengths, and w a write to the first operand
    run: object
    is_view: bool = False
    saves: bool = True  # so that a later write would make the backward raise
    is_exact: bool = False  # it does not round small binary fractions
    has_kinks: bool = False  # so its operands must be exact, or rounding could choose another side
    needs: int = 0  # tokens in each row
    shortest: object = None  # the least length of an s, from that of the operand


def plain(operands, result, run, **options):
    return Op(operands, result, run, **{"saves": False, "is_exact": True} | options)


def view(result, run, **options):
    return plain("j", result, run, is_view=True, **options)


def kinked(result, run, **options):
    return Op("j", result, run, has_kinks=True, **options)


def assign(x, key, value):
    x[key] = value


def add_at(x, key, value):
    x[key] += value


def attend(w, x, y):
    q, k = (z.unflatten(-1, (2, -1)).transpose(1, 2) for z in (x, y))
    return F.scaled_dot_product_attention(q, k, k, is_causal=True).transpose(1, 2).flatten(2)


def beside(by_row):
    return by_row[:, None].repeat(1, WIDTH)


COMPUTE = {
    "clone": plain("j", "j", lambda w, x: x.clone()),
    "contiguous": plain("j", "j", lambda w, x: (x * 2).contiguous()),
    "add": plain("jj", "j", lambda w, x, y: x + y),
    "add by row": plain("jd", "j", lambda w, x, d: x - d[:, None]),
    "multiply": Op("jj", "j", lambda w, x, y: x * y),
    "scale": Op("j", "j", lambda w, x: w[0] * x, is_exact=True),
    "scale by one": Op("j", "j", lambda w, x: x.tanh() * w[0, 0]),
    "divide": Op("jd", "j", lambda w, x, d: d[:, None] / (x * x + 1)),
    "linear": Op("j", "j", lambda w, x: F.linear(x, w, w[1]), is_exact=True),
    "matmul": Op("j", "j", lambda w, x: x @ w, is_exact=True),
    "matmul by row": Op("jd", "j", lambda w, x, d: x @ (d[:, None] * w)),
    "contract": Op("jj", "d", lambda w, x, y: (x.mT @ y).sum(1)),
    "layer_norm": Op("j", "j", lambda w, x: F.layer_norm(x, [WIDTH], w[0], w[1], 0.1)),
    "unit": Op("j", "j", lambda w, x: (y := x * x + 1) / y.norm(dim=-1, keepdim=True)),
    "softmax": Op("j", "j", lambda w, x: x.softmax(1)),
    "inner softmax": Op("j", "j", lambda w, x: x.log_softmax(-1)),
    "cumsum": plain("j", "j", lambda w, x: x.cumsum(1)),
    "flip": plain("j", "j", lambda w, x: x.flip(1)),
    "attend": Op("jj", "j", attend),
    "times size": Op("j", "j", lambda w, x: x * (x.size(1) - 1) + w[0], is_exact=True),
    "cat": plain("jj", "s", lambda w, x, y: torch.cat([x, y], 1), shortest=lambda n: 2 * n),
    "sum": plain("j", "d", lambda w, x: x.sum(1)),
    "mean": Op("j", "d", lambda w, x: x.sum(1) / x.size(1) + x.mean(1), needs=1),
    "logsumexp": Op("j", "d", lambda w, x: x.logsumexp(1), needs=1),
    "var": Op("j", "d", lambda w, x: x.var(1), needs=2),
    "std": kinked("d", lambda w, x: x.std(1, correction=0), needs=1),
    "prod": kinked("d", lambda w, x: x.clamp(-1, 1).prod(1)),
    "amax": kinked("d", lambda w, x: x.amax(1), needs=1, is_exact=True),
    "amin of all": kinked("d", lambda w, x: beside(x.amin((1, 2))), needs=1),
    "max": kinked("d", lambda w, x: x.max(1).values, needs=1, is_exact=True),
    "norms": kinked("d", lambda w, x: x.norm(2, 1) + x.norm(0.5, 1) + x.norm(1, 1)),
    "largest": kinked("d", lambda w, x: beside(x.norm(torch.inf, (1, 2))), needs=1),
    "where": kinked("j", lambda w, x: torch.where(x > 0, x, w[2]), is_exact=True),
}
VIEWS = {
    "tail": view("s", lambda w, x: x[:, 1:], shortest=lambda n: max(n - 1, 0)),
    "head": view("s", lambda w, x: x[:, :-1], shortest=lambda n: max(n - 1, 0)),
    "even": view("s", lambda w, x: x[:, ::2], shortest=lambda n: (n + 1) // 2),
    "last two": view("s", lambda w, x: x[:, -2:], shortest=lambda n: min(n, 2)),
    "first": view("d", lambda w, x: x[:, 0], needs=1),
    "last": view("d", lambda w, x: x[:, -1], needs=1),
    "reshape": view(
        "j", lambda w, x: x.unflatten(-1, (2, 2)).permute(0, 2, 1, 3).transpose(1, 2).flatten(2)
    ),
    "later rows": view("r", slice(1, None)),
    "even rows": view("r", slice(None, None, 2)),
}
WRITES = {
    "zero_": plain("j", "w", lambda w, x: x[..., 1:3].zero_()),
    "mul_": plain("j", "w", lambda w, x: x.mul_(-2)),
    "scale_": plain("j", "w", lambda w, x: x.mul_(w[0])),
    "add_": plain("jj", "w", lambda w, x, y: x.add_(y * 2)),
    "add_ by row": plain("jd", "w", lambda w, x, d: x.sub_(d[:, None] * 2)),
    "add_ size": plain("j", "w", lambda w, x: x.add_(x.size(1))),
    "copy_": plain("jj", "w", lambda w, x, y: x.copy_(y.contiguous() + w[1])),
    "masked_fill_": plain("j", "w", lambda w, x: x.masked_fill_(x > 0, -1), has_kinks=True),
    "relu": kinked("w", lambda w, x: F.relu(x, inplace=True), is_exact=True),
    "assign tail": plain("j", "w", lambda w, x: assign(x, (slice(None), slice(1, None)), w[2])),
    "assign first": plain("jd", "w", lambda w, x, d: assign(x, (slice(None), 0), d * 2), needs=1),
    "add to last": plain("j", "w", lambda w, x: add_at(x, (slice(None), -1), w[3]), needs=1),
    "dense add_": plain("d", "w", lambda w, d: d.add_(w[0])),
    "dense assign": plain("d", "w", lambda w, d: assign(d, (..., 0), 0.5)),
}
OPS = COMPUTE | VIEWS | WRITES


@dataclasses.dataclass
class Memory:
    is_exact: bool
    is_saved: bool = False


@dataclasses.dataclass
class Variable:
    kind: str
    batch: int  # equal for variables with the same rows
    lengths: int  # likewise for the same lengths
    shortest: int
    memory: Memory


def generate(rng, shortest, trains):
    """Steps, each of which is the name of an op and the numbers of its operands."""
    variables, steps = [Variable("j", 0, 0, shortest, Memory(True))], []
    count = rng.randint(3, 9)
    while len(steps) < count:
        name = rng.choice(list(rng.choice([COMPUTE, COMPUTE, VIEWS, WRITES, WRITES])))
        op = OPS[name]
        first = rng.choice(variables[-3:] if rng.random() < 0.6 else variables)
        chosen = [first]
        for kind in op.operands[1:]:
            fitting = [v for v in variables if (v.kind, v.batch) == (kind, first.batch)]
            fitting = [v for v in fitting if kind == "d" or v.lengths == first.lengths]
            chosen += rng.sample(fitting, min(len(fitting), 1))
        is_exact = all(v.memory.is_exact for v in chosen)
        if (
            "".join(v.kind for v in chosen) != op.operands
            or first.shortest < op.needs
            or (op.has_kinks and not is_exact)
            or (op.result == "w" and trains and first.memory.is_saved)
        ):
            continue
        steps.append((name, [[v is u for u in variables].index(True) for v in chosen]))
        for v in chosen:
            v.memory.is_saved |= op.saves
        if op.result == "w":
            first.memory.is_exact = is_exact
            continue
        memory = first.memory if op.is_view else Memory(is_exact and op.is_exact, op.saves)
        made = dataclasses.replace(first, kind="d" if op.result == "d" else "j", memory=memory)
        if op.result in "sr":
            made.lengths = len(variables)
            made.batch = len(variables) if op.result == "r" else made.batch
            made.shortest = op.shortest(first.shortest) if op.shortest else first.shortest
        variables.append(made)
    return steps


def run_batched(steps, w, x):
    variables = [x]
    for name, numbers in steps:
        op, operands = OPS[name], [variables[i] for i in numbers]
        result = operands[0][op.run] if op.result == "r" else op.run(w, *operands)
        if op.result != "w":
            variables.append(result)
    return variables


def run_by_rows(steps, w, rows):
    variables = [rows]
    for name, numbers in steps:
        op, operands = OPS[name], [variables[i] for i in numbers]
        if op.result == "r":
            result = operands[0][op.run]
        else:
            result = [op.run(w, *row) for row in zip(*operands, strict=True)]
        if op.result != "w":
            variables.append(result)
    return [[row[0] for row in variable] for variable in variables]


def halves(*shape):
    """Few distinct values, so that ties, zeros and constant rows are common."""
    return torch.randint(-2, 3, shape).double() / 2


def sample(rng, layout, shortest):
    """A buffer, offsets, lengths if it has holes, and which tokens are in rows."""
    lengths = torch.tensor([shortest + rng.randrange(4) for _ in range(rng.randint(1, 5))])
    room = lengths + (torch.randint(3, lengths.shape) if layout == "holes" else 0)
    offsets = F.pad(room.cumsum(0), (1, 0)) + (layout == "slack")
    buffer = halves(offsets[-1] + 2 * (layout == "slack"), WIDTH)
    inside = torch.zeros(len(buffer), dtype=torch.bool)
    for start, length in zip(offsets, lengths, strict=False):
        inside[start : start + length] = True
    buffer[~inside] = rng.choice([0, 7, torch.nan, torch.inf])
    offsets = offsets.int() if layout == "int32" else offsets
    return buffer, offsets, lengths if layout == "holes" else None, inside


def gradients(variables, inputs):
    rows = [row for variable in variables for row in variable]
    loss = sum((row.sin().sum() * (i % 5 + 1) for i, row in enumerate(rows)), inputs[1].sum())
    return torch.autograd.grad(loss, inputs, materialize_grads=True)


def check_program(seed, falls_back):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    layout, arrival = rng.choice(LAYOUTS), rng.choice(ARRIVALS)
    shortest, trains = rng.choice([0, 1, 3]), rng.random() < 0.7
    steps = generate(rng, shortest, trains)
    print(layout, arrival, "trains" if trains else "infers", *steps, sep="\n")

    def program(w, *given):
        return run_batched(steps, w, from_jagged(*given) if arrival == "parts" else given[0])

    compiled = compile_to(program, falls_back)
    for _ in range(3):
        leaf, offsets, lengths, inside = sample(rng, layout, shortest)
        inputs = leaf.requires_grad_(trains), halves(WIDTH, WIDTH).requires_grad_(trains)
        rows = [row[None].clone() for row in rows_of(from_jagged(leaf, offsets, lengths))]
        want = run_by_rows(steps, inputs[1], rows)

        buffer = leaf.t().contiguous().t().clone() if layout == "transposed" else leaf.clone()
        x = from_jagged(buffer, offsets, lengths)
        x = x.clone() if arrival == "own" else x
        given = (buffer, offsets, lengths) if arrival == "parts" else (x,)
        got = [rows_of(y) for y in compiled(inputs[1], *given)]
        # The caller's own batch has the writes and their history, and its holes have neither.
        got, want = [*got, rows_of(x)], [*want, want[0]]
        torch.testing.assert_close(got, want)
        torch.testing.assert_close(x.values()[~inside], leaf[~inside], equal_nan=True)
        if trains:
            torch.testing.assert_close(gradients(got, inputs), gradients(want, inputs))
    assert pliant.stats(compiled).eager_calls == (3 if falls_back else 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_plan_means_its_rows(seed):
    check_program(seed, falls_back=False)


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_fallback_means_its_rows(seed):
    check_program(seed, falls_back=True)
