"""Each jagged op against a loop over dense rows, with gradients. Eager is no reference here."""

import time

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import tensors
from jagged_kit import rows_of
from jagged_ops import ANY_LENGTH, OPS, WIDTH, batch, heads


def assert_means_its_rows(compiled, fn, lengths, kind):
    x, leaf = batch(lengths, kind)
    w = torch.randn(len(lengths), WIDTH, WIDTH, dtype=torch.float64, requires_grad=True)
    results = tensors(compiled(x, w))
    got = [list(row) for row in zip(*map(rows_of, results), strict=True)]
    want = [[y[0] for y in tensors(fn(row[None], w[i, None]))] for i, row in enumerate(rows_of(x))]
    torch.testing.assert_close(got, want)

    def gradients(rows):
        loss = sum(
            (y.sin().sum() * (i + 1) for i, y in enumerate(tensors(rows))), leaf.sum() + w.sum()
        )
        return torch.autograd.grad(loss, [leaf, w], retain_graph=True)

    torch.testing.assert_close(gradients(got), gradients(want))


def lengths_for(name):
    return [
        (3, 5, 2),
        (1,),
        (40, 1, 1, 9),
        *([(0, 2, 0), (0, 0), ()] if name in ANY_LENGTH else []),
    ]


@pytest.mark.parametrize("kind", ["plain", "holes", "slack", "transposed", "int32"])
@pytest.mark.parametrize("name", OPS)
def test_an_op_means_its_rows(name, kind):
    compiled, counts = pliant.compile(OPS[name], fullgraph=True), set()
    for lengths in lengths_for(name) if kind == "plain" else lengths_for(name)[2:4]:
        assert_means_its_rows(compiled, OPS[name], lengths, kind)
        counts.add((pliant.stats(compiled).kernels, pliant.stats(compiled).library_calls))
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)
    assert len(counts) == 1  # however many rows there are


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
@pytest.mark.parametrize("name", [name for name in OPS if name != "size"])
def test_a_fallback_means_the_same(name):
    compiled = pliant.compile(lambda x, w: time.time() and OPS[name](x, w))
    for kind in ("plain", "holes"):
        assert_means_its_rows(compiled, OPS[name], lengths_for(name)[2], kind)
    assert pliant.stats(compiled).eager_calls == 2


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
def test_a_fallback_takes_a_ragged_size_as_a_number_and_leaves_torch_as_it_was():
    def fn(x, w):
        return x * x.size(1)

    assert_means_its_rows(
        pliant.compile(lambda x, w: time.time() and fn(x, w)), fn, (2, 5), "plain"
    )
    x, _ = batch((2, 5))
    with pytest.raises(NotImplementedError):
        x.cumsum(1)


def test_attention_drops_the_same_weights_in_both_directions():
    def fn(x, v):
        return F.scaled_dot_product_attention(heads(x), heads(x), heads(v), dropout_p=0.5)

    compiled = pliant.compile(fn, fullgraph=True)
    for lengths in [(3, 9), (30, 1, 7)]:
        (x, _), (v, leaf) = batch(lengths), batch(lengths)
        first, second = compiled(x, v).values(), compiled(x, v).values()
        assert not torch.allclose(first, second)
        # The result is linear in the values, so the gradient must give it back.
        torch.testing.assert_close(
            (torch.autograd.grad(first.sum(), leaf)[0] * leaf).sum(), first.sum()
        )
