"""DTensors: values, placements and gradients are eager's, from one graph for every size."""

import itertools
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import pliant
from harness import assert_same
from ranks import check, may_fall_back, mesh_of, on_ranks, outcome, own_randn, seen, sent_by, spread

PLACEMENTS = [Shard(0), Shard(1), Replicate(), Partial()]


def project(x, weight):
    y = torch.relu(x @ weight) * 2
    return y, y.sum(0), y.redistribute(placements=[Replicate()])


@on_ranks(3)
def test_uneven_and_empty_shards_share_a_graph():
    sizes = [(9, 16), (14, 16), (3, 5), (2, 16), (1, 12), (4, 2)]
    calls = [
        (spread(torch.randn(n, k), [Shard(0)]), spread(torch.randn(k, 6), [Replicate()]))
        for n, k in sizes
    ]
    # Once there are fewer rows than ranks, torch gathers them before it multiplies.
    assert pliant.stats(check(project, *calls[:3])).captures == 1
    check(project, *calls)


@on_ranks(3)
def test_made_inside_with_a_size_from_data():
    def fn(local, weight, mask):
        x = DTensor.from_local(local[mask], mesh_of(), [Shard(0)])
        results = project(x, DTensor.from_local(weight, mesh_of(), [Replicate()]))
        return *results, results[0].to_local(), results[1].full_tensor(), x.shape[0]

    calls = [
        (own_randn(n, 5, grad=True), torch.randn(5, 3, requires_grad=True), torch.arange(n) % 3 < 2)
        for n in (6, 9, 5, 20)
    ]
    check(fn, *calls)


@pytest.mark.parametrize("source", range(4))
@on_ranks(3)
def test_redistribution(source):
    def fn(x):
        targets = [p for p in PLACEMENTS if not p.is_partial()]
        return [(x * 2).redistribute(placements=[p]) for p in targets], x.full_tensor()

    sizes = [(6, 9), (7, 4), (2, 5), (4, 2)]
    check(fn, *[(spread(torch.randn(size), [PLACEMENTS[source]], grad=True),) for size in sizes])


PARTIALS = {
    "mean": lambda x: x.mean(1),
    "max": lambda x: x.amax(1),
    "min": lambda x: x.amin(1),
    "product": lambda x: x.prod(1),
    **{
        f"norm {p}": lambda x, p=p: torch.linalg.vector_norm(x, p, dim=1)
        for p in (0, 1, 2, 3, -1, torch.inf)
    },
}


@pytest.mark.parametrize("name", PARTIALS)
@on_ranks(2)
def test_each_kind_of_partial_is_reduced_in_its_own_way(name):
    def fn(x, y):
        partial = PARTIALS[name](x)
        moved = [partial.redistribute(placements=[p]) for p in (Shard(0), Replicate())]
        return *moved, partial + y, partial * 2, partial

    def call(rows, columns, grad):
        x, y = torch.rand(rows, columns) + 0.5, torch.randn(rows)
        return spread(x, [Shard(1)], grad=grad), spread(y, [Shard(0)], grad=grad)

    grad = name in ("mean", "max", "min", "norm 0", "norm inf")
    check(fn, call(4, 6, grad), call(6, 8, grad), call(5, 4, grad), compiles=None)
    if name.startswith("norm") and not grad:  # eager has no gradient for the product
        args = call(4, 6, True)
        with pytest.warns(pliant.FallbackWarning, match="gradient of a partial result"):
            assert_same(outcome(pliant.compile(fn), args, []), outcome(fn, args, []), 1e-4)


@on_ranks(4)
def test_redistribution_on_a_square_mesh():
    mesh = mesh_of(2, 2)
    targets = [*itertools.product(PLACEMENTS[:3], repeat=2)][::2]

    def fn(x):
        return [(x * 2).redistribute(placements=target) for target in targets]

    for source in [(0, 0), (0, 1), (3, 0), (1, 2)]:
        placements = [PLACEMENTS[i] for i in source]
        sizes = [(8, 4), (5, 3), (3, 6)]
        check(fn, *[(spread(torch.randn(n), placements, mesh, grad=True),) for n in sizes])


@on_ranks(4)
def test_both_groups_of_a_square_mesh_with_a_rank_that_falls_back():
    mesh = mesh_of(2, 2)

    def fn(xs, refuses):
        if refuses:
            os.getpid()
        sums = [DTensor.from_local(x, mesh["ab"[i % 2]], [Partial()]) for i, x in enumerate(xs)]
        return [x.full_tensor() + mesh.get_local_rank("b") for x in sums]

    compiled = pliant.compile(fn)
    for step in range(4):
        args = ([own_randn(2 + step, grad=True) for _ in range(6)], dist.get_rank() == step - 1)
        with may_fall_back():
            assert_same(outcome(compiled, args, []), outcome(fn, args, []), 1e-4)
    assert pliant.stats(compiled).eager_calls == (dist.get_rank() < 3), pliant.explain(compiled)


OPS = {
    "pointwise": lambda x, w: (x + w.sum(1)).tanh() * x / 3,
    "reductions": lambda x, w: (x.mean(), x.amax(1), x.sum(0, keepdim=True), x.softmax(0)),
    "views": lambda x, w: (x.t().unsqueeze(1) * 2, x[1:, :2] * 2, x.unflatten(1, (2, 3)) * 2),
    "norm": lambda x, w: F.layer_norm(x, (6,), w[:, 0], w[:, 1]),
    "joins": lambda x, w: torch.mul(*torch.cat([x, x * 2], 1).chunk(2, 1)) @ w,
    "factories": lambda x, w: torch.where(x > 0, x, torch.zeros_like(x)).double(),
    "numbers": lambda x, w: x * x.shape[0] + w.sum().full_tensor().item(),
    "writes": lambda x, w: (x * 2).add_(x).mul_(3),
}


@pytest.mark.parametrize("name", OPS)
@on_ranks(2)
def test_ops_give_eagers_placements(name):
    for placement in PLACEMENTS[:3]:
        calls = [
            (
                spread(torch.randn(n, 6), [placement], grad=True),
                spread(torch.randn(6, 4), [Replicate()], grad=True),
            )
            for n in (4, 6, 5, 1)
        ]
        check(OPS[name], *calls, compiles=None)


@on_ranks(2)
def test_placements_and_meshes_are_guarded():
    def fn(x):
        return x.sum(0), x.placements, x.device_mesh.size(), x.placements[0].is_shard()

    other = mesh_of(1, 2)
    calls = [(spread(torch.randn(4, 6), [p]),) for p in PLACEMENTS * 2]
    calls += [(spread(torch.randn(4, 6), [Shard(0)], other[name]),) for name in "bb"]
    calls += [(spread(torch.randn(4, 6), [Shard(0), Shard(1)], other),)]
    assert pliant.stats(check(fn, *calls, compiles=None)).captures == 6


@on_ranks(2)
def test_a_gradient_that_is_spread_otherwise_than_expected():
    def fn(x, w):
        return (x @ w).redistribute(placements=[Shard(1)]).redistribute(placements=[Shard(0)]) @ w

    def gradients(function, x, w):
        return torch.autograd.grad(function(x, w).sum(), (x, w))

    compiled = pliant.compile(fn, fullgraph=True, bucket_bytes=0)
    for n in (4, 6, 8, 10):
        x = spread(torch.randn(n, 4), [Shard(0)], grad=True)
        w = spread(torch.randn(4, 4), [Replicate()], grad=True)
        assert_same(sent_by(gradients, compiled, x, w), sent_by(gradients, fn, x, w), 1e-4)
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).compiles) == (2, 1)


@on_ranks(2)
def test_a_changed_input_is_an_error_in_the_backward():
    x = spread(torch.randn(4, 3), [Shard(0)], grad=True)
    y = pliant.compile(lambda x: x.sin().to_local(), fullgraph=True)(x)
    with torch.no_grad():
        x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@on_ranks(2)
def test_misuse_raises_eagers_error():
    compiled = pliant.compile(lambda x, y: x + y, fullgraph=True)
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        compiled(spread(torch.randn(4), [Shard(0)]), torch.randn(4))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.norm = nn.Embedding(11, 8), nn.LayerNorm(8)
        self.q, self.k, self.v, self.out = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, ids):
        x = self.embed(ids)
        y = self.norm(x)
        q, k, v = (f(y).unflatten(-1, (-1, 2)).transpose(1, 2) for f in (self.q, self.k, self.v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return x + self.out(y.transpose(1, 2).flatten(2))


def parallel_block(by_sequence):
    between = Shard(1) if by_sequence else Replicate()
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=between),
        "out": RowwiseParallel(output_layouts=between),
        **{name: ColwiseParallel(input_layouts=between) for name in "qkv"},
        **({"norm": SequenceParallel()} if by_sequence else {}),
    }
    return parallelize_module(Block(), mesh_of(), plan)


@pytest.mark.parametrize("by_sequence", [False, True])
@on_ranks(2)
def test_parallelize_module(by_sequence):
    calls = [(torch.randint(11, size),) for size in [(3, 4), (2, 6), (5, 10)]]
    check(parallel_block(by_sequence), *calls)


@on_ranks(2)
def test_a_whole_training_step():
    def train(compile_step):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(4, 8), nn.GELU(), nn.Linear(8, 4))
        parallelize_module(model, mesh_of(), {"0": ColwiseParallel(), "2": RowwiseParallel()})
        optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

        @compile_step
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            optimizer.step()
            return loss.detach()

        losses = [step(torch.randn(n, 4)) for n in (3, 5, 2, 9)]
        return seen([losses, [(p, p.grad) for p in model.parameters()]])

    assert_same(train(pliant.compile(fullgraph=True)), train(lambda step: step), 1e-4)


def test_the_example_runs_under_torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    example = Path(__file__).parents[3] / "examples" / "tensor_parallel.py"
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [sys.executable, *launch, f"--master-port={port}", example]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}
    output = subprocess.check_output(command, env=environment, text=True, timeout=180)
    assert "compiles: 1" in output
