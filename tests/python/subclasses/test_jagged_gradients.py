"""Jagged gradients at ties, zeros and holes, through checkpoints, and of the second order."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch.nested import narrow
from torch.nested import nested_tensor_from_jagged as from_jagged
from torch.utils.checkpoint import checkpoint

import pliant
from jagged_kit import LENGTHS, assert_served, batch_of, compile_to, either_way, offsets_of, rows_of

REDUCTIONS = {
    "amax": lambda x, dims: x.amax(dims),
    "amin": lambda x, dims: x.amin(dims),
    "std": lambda x, dims: x.std(dims, correction=0),
    "var": lambda x, dims: x.var(dims, correction=0),
    "logsumexp": lambda x, dims: x.logsumexp(dims),
    "nanmean": lambda x, dims: x.nanmean(dims),
    "prod": lambda x, dims: x.prod(1),
    "min": lambda x, dims: x.min(1).values,
    "norms": lambda x, dims: sum(x.norm(p, dims) for p in (-1, 0.5, 1, 2, 3, math.inf, -math.inf)),
}


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_reduction_has_the_dense_gradient_at_ties_and_zeros(name):
    def fn(x):
        return REDUCTIONS[name](x, [1]).sum() + 2 * REDUCTIONS[name](x, [1, 2]).sum()

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in LENGTHS:
        shape = sum(lengths), 2
        for values in (
            torch.randint(-1, 2, shape) * 0.1,
            torch.zeros(shape),
            torch.ones(shape) / 3,
        ):
            leaf = values.double().requires_grad_()
            got = compiled(from_jagged(leaf, offsets_of(lengths)))
            want = sum(fn(row[None]) for row in leaf.split(lengths))
            torch.testing.assert_close(*[(y, torch.autograd.grad(y, leaf)) for y in (got, want)])
    assert_served(compiled, False)


def test_infinite_ties_share_their_gradient():
    compiled = pliant.compile(lambda x: x.amax(1), fullgraph=True)
    for lengths in LENGTHS:
        leaf = torch.full((sum(lengths),), -math.inf, requires_grad=True)
        compiled(from_jagged(leaf, offsets_of(lengths))).sum().backward()
        assert leaf.grad.tolist() == pytest.approx([1 / n for n in lengths for _ in range(n)])
    assert_served(compiled, False)


def test_autocast_widens_a_product():
    compiled = pliant.compile(lambda x: x.prod(1), fullgraph=True)
    for lengths in LENGTHS:
        x = batch_of(lengths).bfloat16()
        with torch.autocast("cpu"):
            torch.testing.assert_close(list(compiled(x)), [row.prod(0) for row in rows_of(x)])
    assert_served(compiled, False)


BLOCKS = {
    "unit": lambda x, w: w[0] * ((h := F.linear(x, w)) / h.norm(dim=-1, keepdim=True)),
    "log": lambda x, w: (x * w[0]).square().log() * w[1, 1],
    "norms": lambda x, w: F.layer_norm(x, [2], w[0], w[1]) + F.rms_norm(x, [2], w[1]),
    "products": lambda x, w: F.prelu(x @ w, w[0, :1]).softmax(-1),
}


@either_way
@pytest.mark.parametrize("name", BLOCKS)
def test_holes_have_no_part_in_a_gradient(name, falls_back):
    compiled = compile_to(BLOCKS[name], falls_back)
    for lengths, filler in zip(LENGTHS, [0, math.nan, math.inf], strict=True):
        n, w = torch.tensor(lengths), torch.randn(2, 2, dtype=torch.float64, requires_grad=True)
        padded = torch.randn(len(n), 6, 2, dtype=torch.float64)
        padded[torch.arange(6) >= n[:, None]] = filler
        x = narrow(padded.requires_grad_(), 1, 0, n, layout=torch.jagged)
        got, want = rows_of(compiled(x, w)), [BLOCKS[name](row, w) for row in rows_of(x)]
        losses = [torch.cat(rows).sin().sum() for rows in (got, want)]
        found = [(y, torch.autograd.grad(y, (padded, w), retain_graph=True)) for y in losses]
        torch.testing.assert_close(*found)
    assert_served(compiled, falls_back)


@either_way
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_means_the_same_in_the_backward(reentrant, falls_back):
    layer = torch.nn.Linear(2, 2).double()

    def block(x):
        return (layer(x).softmax(1) * x).sum(1)

    compiled = compile_to(lambda x: checkpoint(block, x, use_reentrant=reentrant), falls_back)
    for lengths in LENGTHS:
        x = batch_of(lengths, grad=True)
        want = sum(block(row[None]).square().sum() for row in rows_of(x))
        layer.zero_grad()
        compiled(x).square().sum().backward()
        torch.testing.assert_close(layer.weight.grad, torch.autograd.grad(want, layer.weight)[0])
    assert_served(compiled, falls_back)


def attend(x, **options):
    heads = x.unflatten(-1, (2, -1)).transpose(1, 2)
    return F.scaled_dot_product_attention(heads, heads, heads, **options).transpose(1, 2).flatten(2)


@either_way
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_attention_draws_eagers_dropout(falls_back):
    def fn(x):
        return attend(x, dropout_p=0.3).values(), torch.rand(2)

    compiled = compile_to(fn, falls_back)
    for lengths in [*LENGTHS, (300, 1, 40)]:
        x, found = batch_of(lengths, 6, grad=True), []
        for function in (fn, compiled):
            torch.manual_seed(2)
            y, draw = function(x)
            found.append(
                (y, draw, torch.autograd.grad(y.sin().sum(), x._values, retain_graph=True))
            )
        torch.testing.assert_close(*found)
    assert_served(compiled, falls_back)


def test_attention_has_a_second_derivative():
    def penalty(y, leaf):
        (gradient,) = torch.autograd.grad(y.sin().sum(), leaf, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), leaf)

    def fn(values, offsets):
        return attend(from_jagged(values, offsets), is_causal=True).values()

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [*LENGTHS, (2, 0)]:
        leaf = torch.randn(sum(lengths), 4, dtype=torch.float64, requires_grad=True)
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            want = torch.cat([attend(row[None], is_causal=True)[0] for row in leaf.split(lengths)])
        got = compiled(leaf, offsets_of(lengths))
        torch.testing.assert_close(penalty(got, leaf), penalty(want, leaf))
    assert_served(compiled, False)
