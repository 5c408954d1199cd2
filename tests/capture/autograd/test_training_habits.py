"""Saved-tensor hooks, selective checkpoints, sparse gradients and schedulers."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils import checkpoint

import pliant
from harness import assert_same, check, randn

SIZES = (3, 1, 6)


def network():
    return nn.Sequential(nn.Linear(4, 6), nn.GELU(), nn.Linear(6, 2), nn.Softmax(1))


def gradients(model, x):
    return torch.autograd.grad(model(x).square().sum(), [x, *model.parameters()])


@pytest.mark.parametrize(
    "hooks",
    [
        save_on_cpu,
        lambda: saved_tensors_hooks(lambda x: [x.detach().clone()], lambda box: box[0]),
        lambda: saved_tensors_hooks(lambda x: x.detach().round(decimals=1), lambda x: x),
    ],
)
def test_the_callers_hooks_pack_what_eager_saves(hooks):
    model = network()
    compiled = pliant.compile(model, fullgraph=True)
    for rows in SIZES:
        x = randn(rows, 4, grad=True)
        with hooks():
            assert_same(gradients(compiled, x), gradients(model, x))
    assert pliant.stats(compiled).captures == 1
    assert_same(gradients(compiled, x), gradients(model, x))


def test_a_checkpoint_around_a_compiled_module():
    model = nn.Sequential(network(), nn.Dropout())
    compiled = pliant.compile(model, fullgraph=True)
    for rows in SIZES:
        x, found = randn(rows, 4, grad=True), []
        for each in (compiled, model):
            torch.manual_seed(1)
            y = checkpoint.checkpoint(each, x, use_reentrant=False)
            found.append(torch.autograd.grad(y.square().sum(), [x, *model.parameters()]))
        assert_same(*found)


@pytest.mark.parametrize("kept", [[], [torch.ops.aten.mm.default]])
def test_a_selective_checkpoint(kept):
    policy = functools.partial(checkpoint.create_selective_checkpoint_contexts, kept)

    def fn(x, w):
        block = lambda x: (x.sin() @ w).sigmoid()  # noqa: E731
        return checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=policy)

    compiled = check(fn, *((randn(n, 4, grad=True), randn(4, 3, grad=True)) for n in SIZES))
    backward = pliant.explain(compiled).partition("backward")[2].partition("plan")[0]
    assert backward.count("matmul(") == (2 if kept else 3), backward


@pytest.mark.parametrize("table", [nn.Embedding, nn.EmbeddingBag])
def test_sparse_gradients(table):
    model = nn.Sequential(table(9, 3, sparse=True), nn.Tanh())
    compiled = pliant.compile(model, fullgraph=True)
    for rows in SIZES:
        ids = torch.randint(9, (rows, 2))
        got, want = (torch.autograd.grad(m(ids).sum(), model[0].weight) for m in (compiled, model))
        assert got[0].is_sparse
        assert_same(got, want)
    assert pliant.stats(compiled).captures == 1


def test_a_schedule_that_changes_a_tuple():
    def train(model, wrap):
        optimizer = torch.optim.AdamW(model.parameters())
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, total_steps=20)

        @wrap
        def step(x):
            optimizer.zero_grad()
            model(x)[:, 0].mean().backward()
            optimizer.step()

        for rows in range(2, 10):
            step(torch.linspace(-1, 1, rows * 4).view(rows, 4))
            schedule.step()
        return step

    ours = network()
    theirs = copy.deepcopy(ours)
    train(theirs, lambda step: step)
    step = train(ours, pliant.compile(fullgraph=True))
    assert_same(ours.state_dict(), theirs.state_dict(), 1e-4)
    assert pliant.stats(step).compiles <= 3
