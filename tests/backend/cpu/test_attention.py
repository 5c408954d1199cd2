"""Fused attention and its gradients, jagged and dense, against the plain formula in float64."""

import math

import pytest
import torch
import torch.nn.functional as F

from operands import FLOATS, LAYOUTS, assert_near, fenced, offsets_of, on_one_thread, threads

ops = torch.ops.pliant
_one_thread = pytest.fixture(on_one_thread, autouse=True)


def formula(q, k, v, scale=None, causal=False, mask=None, factors=1):
    """On [..., heads, tokens, width]. Returns out and logsumexp."""
    k, v = (x.repeat_interleave(q.size(-3) // x.size(-3), -3) for x in (k, v))
    scores = q @ k.mT * (max(q.size(-1), 1) ** -0.5 if scale is None else scale)
    if mask is not None:
        scores = scores + (mask.double().log() if mask.dtype == torch.bool else mask)
    if causal:
        scores = scores.masked_fill(torch.ones(scores.shape[-2:]).triu(1).bool(), -math.inf)
    blind = (scores == -math.inf).all(-1, keepdim=True)
    scores = scores.masked_fill(blind, 0)
    weights = scores.softmax(-1).masked_fill(blind, 0) * factors
    return weights @ v, scores.logsumexp(-1).masked_fill(blind[..., 0], 0)


def compare(got, reference, q, k, v, grad):
    """`got` is out, logsumexp and the three gradients."""
    inputs = [x.detach().double().requires_grad_() for x in (q, k, v)]
    out, logsumexp = reference(*inputs)
    gradients = torch.autograd.grad((out * grad).sum(), inputs)
    for result, exact in zip((got[0], *got[2:]), (out, *gradients), strict=True):
        assert_near(result, exact.detach(), q.dtype)
    assert_near(got[1], logsumexp.detach(), torch.promote_types(q.dtype, torch.float32))


def run_jagged(q, k, v, grad, queries, keys, scale=None, causal=False, dropout=0.0, kept=None):
    rest = offsets_of(queries), offsets_of(keys), scale, causal, dropout, kept
    results = ops._segment_attention(q, k, v, *rest)
    return *results, *ops._segment_attention_backward(grad, q, k, v, *results, *rest)


def check_jagged(q, k, v, grad, queries, keys, scale=None, causal=False, factors=None, **dropout):
    def by_rows(q, k, v):
        rows = zip(q.split(queries), k.split(keys), v.split(keys), strict=True)
        results = [
            formula(*(x.transpose(0, 1) for x in row), scale, causal, None, factor)
            for row, factor in zip(rows, factors or [1] * len(keys), strict=True)
        ]
        return [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*results, strict=True)]

    got = run_jagged(q, k, v, grad, queries, keys, scale, causal, **dropout)
    assert all(x.is_contiguous() for x in got)
    compare(got, by_rows, q, k, v, grad)


def jagged(queries, keys, heads=(4, 2), widths=(16, 16), dtype=torch.float32, layout=fenced):
    """The leading arguments of `run_jagged`."""
    sizes = [(queries, 0, 0), (keys, 1, 0), (keys, 1, 1), (queries, 0, 1)]
    tensors = [layout(torch.randn(sum(n), heads[h], widths[w]).to(dtype)) for n, h, w in sizes]
    return *tensors, queries, keys


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_jagged_rows_with_every_tail(dtype, causal):
    lengths = list(range(35))
    check_jagged(*jagged(lengths, lengths, dtype=dtype), causal=causal)
    check_jagged(*jagged(lengths, lengths[::-1], (3, 1), (9, 21), dtype), -0.3, causal)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("widths", [(1, 1), (3, 40), (67, 2), (0, 5), (5, 0)])
def test_jagged_widths_and_strides(widths, layout):
    check_jagged(
        *jagged([1, 0, 13, 2, 1], [30, 4, 7, 0, 1], (2, 1), widths, layout=LAYOUTS[layout])
    )


def test_q_k_and_v_cut_from_one_projection():
    q, k, v = torch.randn(50, 3 * 4 * 8).unflatten(1, (3, 4, 8)).unbind(1)
    check_jagged(q, k, v, torch.ones(()).expand(q.shape), [20, 30], [20, 30])


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("count", [1, 2, 5])
def test_one_long_row_shared_by_threads(count, causal):
    arguments = jagged([3, 610, 1], [9, 530, 700], (2, 1))
    with threads(count):
        check_jagged(*arguments, causal=causal)
        first, second = (run_jagged(*arguments, causal=causal) for _ in range(2))
    assert all(map(torch.equal, first, second))


def test_a_single_query_in_more_heads_than_a_block_holds():
    check_jagged(*jagged([1, 1], [5, 3], (100, 1)), causal=True)


@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_an_empty_batch(lengths):
    shapes = [x.shape for x in run_jagged(*jagged(lengths, lengths))]
    assert shapes == [(0, 4, 16), (0, 4), (0, 4, 16), (0, 2, 16), (0, 2, 16)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_dropout_follows_its_mask_forwards_and_backwards(dtype, causal):
    queries, keys = [1, 120, 7], [21, 300, 5]
    masks = [torch.rand(4, m, n) > 0.3 for m, n in zip(queries, keys, strict=True)]
    factors, kept = [x.double() / 0.7 for x in masks], torch.cat([x.flatten() for x in masks])
    with threads(3):
        arguments = jagged(queries, keys, dtype=dtype)
        check_jagged(*arguments, None, causal, factors, dropout=0.3, kept=kept)


def test_a_dropout_of_one_leaves_nothing():
    kept = torch.zeros(4 * 9 * 9, dtype=torch.bool)
    assert not run_jagged(*jagged([9], [9]), dropout=1.0, kept=kept)[0].any()


def test_jagged_arguments_that_do_not_fit_raise():
    q, k, v, *_ = jagged([2, 3], [2, 3])
    good = {"q": q, "k": k, "v": v, "scale": None, "causal": False, "dropout": 0.0, "kept": None}
    good |= {"q_offsets": offsets_of([2, 3]), "k_offsets": offsets_of([2, 3])}
    for change, message in [
        ({"k_offsets": offsets_of([6, -1])}, "decrease at row 1"),
        ({"q_offsets": offsets_of([2, 4])}, "from 0 to 5"),
        ({"k_offsets": offsets_of([5])}, "q has 2 rows, but k has 1"),
        ({"q": q[:, :3]}, "not a multiple"),
        ({"v": v[1:]}, "sizes that agree"),
        ({"v": v.double()}, "one dtype"),
        ({"dropout": 1.5}, "between 0 and 1"),
        ({"dropout": 0.5}, "a bool for each"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            ops._segment_attention(**good | change)


def dense(length, keys, batch=2, heads=(4, 2), widths=(16, 24)):
    q, k, v, grad, *_ = jagged([length] * batch, [keys] * batch, heads, widths)
    tokens = zip((q, k, v, grad), (length, keys, keys, length), strict=True)
    return [x.unflatten(0, (batch, n)).transpose(1, 2) for x, n in tokens]


def run_dense(q, k, v, grad, mask=None, scale=None, causal=False):
    results = ops._attention(q, k, v, mask, scale, causal)
    return *results, *ops._attention_backward(grad, q, k, v, mask, *results, scale, causal)


def check_dense(arguments, mask=None, scale=None, causal=False):
    got = run_dense(*arguments, mask, scale, causal)
    assert all(x.transpose(1, 2).is_contiguous() for x in (got[0], *got[2:]))
    compare(got, lambda *qkv: formula(*qkv, scale, causal, mask), *arguments)


def masks(length, keys):
    """Boolean masks for a batch of 2 in 4 heads. Some hide whole rows, and some whole tiles."""
    i, j = torch.arange(length)[:, None], torch.arange(keys)
    padding = j < torch.tensor([keys // 3, keys]).view(2, 1, 1, 1)
    scattered = torch.rand(2, 4, keys, length).mT < 0.5
    window = (j - 2 * i).abs() < 20
    return [padding, padding.flip(-1), scattered, window, i % 3 > 0, j < 0, torch.tensor(True)]


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(1, 1), (1, 300), (5, 3), (37, 37), (110, 530), (0, 4), (4, 0)])
def test_dense_masks(sizes, causal):
    arguments = dense(*sizes)
    check_dense(arguments, None, 0.4, causal)
    for mask in masks(*sizes):
        check_dense(arguments, mask, causal=causal)
    for mask in masks(*sizes)[1:4]:
        check_dense(arguments, fenced(mask.float().log() + torch.randn(mask.shape)), causal=causal)


def test_dense_operands_in_any_layout():
    for layout in LAYOUTS.values():
        check_dense([layout(x) for x in dense(9, 20)])
    check_dense([x[:1].expand_as(x) for x in dense(9, 20)])
    check_dense(dense(9, 20, batch=0))


def test_a_row_masked_with_the_lowest_float_takes_the_mean():
    q, k, v, _ = dense(10, 30, heads=(2, 2))
    out, _ = ops._attention(q, k, v, torch.tensor(torch.finfo().min), None, False)
    assert_near(out, v.double().mean(2, keepdim=True).expand_as(out), torch.float32)


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("token", [2, -1])
@pytest.mark.parametrize("operand", range(4))
def test_nan_and_infinity_show_through_a_mask_as_in_eager(operand, token, value):
    arguments = dense(20, 48, heads=(2, 2), widths=(16, 16))
    arguments[operand][0, 0, token, 3] = value
    mask = (torch.arange(48) < 10) & (torch.arange(20) != 5)[:, None]
    inputs = [x.detach().requires_grad_() for x in arguments[:3]]
    out = F.scaled_dot_product_attention(*inputs, mask)
    wanted = out, *torch.autograd.grad((out * arguments[3]).sum(), inputs)
    got = run_dense(*arguments, mask)
    # After an infinite score, eager's gradient of v depends on whether its keys fill whole vectors.
    count = 3 if operand < 2 and math.isinf(value) else 4
    for result, exact in zip((got[0], *got[2:])[:count], wanted, strict=False):
        assert_near(result, exact.detach().double(), torch.float32)


def test_dense_arguments_that_do_not_fit_raise():
    q, k, v, grad = dense(3, 5)
    with pytest.raises(RuntimeError, match="does not broadcast"):
        run_dense(q, k, v, grad, torch.ones(3, 4))
    with pytest.raises(RuntimeError, match="mask of bool"):
        run_dense(q, k, v, grad, torch.ones(3, 5, dtype=torch.int64))
    with pytest.raises(RuntimeError, match="expected grad and out"):
        run_dense(q, k, v, grad[:, :, 1:])
