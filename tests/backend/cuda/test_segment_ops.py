"""The segment ops and jagged attention on a GPU, against the CPU's kernels in float64."""

import contextlib
import math

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpu_kit import DEVICE, counting_waits
from operands import FLOATS, assert_near, offsets_of, on_one_thread, spaced

ops = torch.ops.pliant
_one_thread = pytest.fixture(on_one_thread, autouse=True)

LENGTHS = [[3, 0, 0, 1, 70, 33, 0], [0, 5], [4], [0, 0], []]
FLASH = {"_flash_attention_forward", "_flash_attention_backward"}
EFFICIENT = {"_efficient_attention_forward", "_efficient_attention_backward"}
FORMULA = {"bmm"}


def shifted(x):
    """Its address is not aligned."""
    return x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)


def chunked(x):
    """As one part of a projection."""
    return torch.stack([x, x, x], 1)[:, 1]


def heads_first(x):
    return x.transpose(0, 1).contiguous().transpose(0, 1)


LAYOUTS = [spaced, shifted, chunked, heads_first]


@contextlib.contextmanager
def no_waits():
    with counting_waits() as waits:
        yield
    assert waits.count == 0


def with_gradients(function, operands, grad):
    operands = [x.detach().requires_grad_() for x in operands]
    result = function(*operands)
    return result.detach(), *torch.autograd.grad(result, operands, grad)


def compare(function, operands, layout=lambda x: x):
    """The result and its gradients, for which the host must not wait."""
    exact = [x.double() for x in operands]
    grad = torch.randn_like(function(*exact), dtype=operands[0].dtype)
    *moved, moved_grad = [layout(x.to(DEVICE)) for x in (*operands, grad)]
    with no_waits():
        got = with_gradients(function, moved, moved_grad)
    for ours, theirs in zip(got, with_gradients(function, exact, grad.double()), strict=True):
        assert ours.device == moved_grad.device and ours.is_contiguous()
        assert_near(ours.cpu(), theirs, grad.dtype)


def on_both(x):
    """Picks the copy that is beside an operand."""
    moved = x.to(DEVICE)
    return lambda operand: x if operand.is_cpu else moved


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32])
@pytest.mark.parametrize("lengths", LENGTHS)
def test_token_rows(lengths, dtype):
    offsets = offsets_of(lengths).to(dtype)
    strided = offsets.to(DEVICE).repeat_interleave(2)[::2]
    with no_waits():
        got = ops._token_rows(strided, sum(lengths))
    torch.testing.assert_close(got.cpu(), ops._token_rows(offsets, sum(lengths)))


@pytest.mark.parametrize("offsets", [[9, -4, 2**40, 1], [2, 3, 4], [-7, -7], [0, 50, 60]])
def test_bad_offsets_lead_nowhere_outside(offsets):
    moved = torch.tensor(offsets, device=DEVICE)
    assert set(ops._token_rows(moved, 6).tolist()) <= set(range(len(offsets) - 1))
    for dtype in (torch.int64, torch.float32):
        for backwards in (False, True):
            ops._segment_cumsum(torch.ones(6, dtype=dtype, device=DEVICE), moved, backwards).cpu()


def test_tokens_need_a_row():
    with pytest.raises(RuntimeError, match="do not cover"):
        ops._token_rows(offsets_of([]).to(DEVICE), 3)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_cumsum(lengths, dtype, backwards):
    offsets, values = on_both(offsets_of(lengths)), torch.randn(sum(lengths), 2, 3).to(dtype)
    compare(lambda x: ops._segment_cumsum(x, offsets(x), backwards), [values], heads_first)


@pytest.mark.parametrize("backwards", [False, True])
@pytest.mark.parametrize(
    "values",
    [
        torch.tensor([math.inf, -math.inf, math.nan, 1, 2, math.nan, 3]),
        torch.tensor([1e300, 1e300, 1e300, 1e-300, 2e-300, 1e300, 1e300], dtype=torch.float64),
        torch.tensor([2**62, 2**61, 2**60, 2**62, 1, 2**62, 5]),
        torch.arange(14, dtype=torch.int8).view(7, 2),
        torch.tensor([0, 1, 0, 0, 0, 1, 0], dtype=torch.bool),
        torch.empty(7, 0),
    ],
)
def test_a_cumsum_keeps_its_rows_apart(values, backwards):
    offsets = offsets_of([3, 0, 2, 2, 0])
    moved = values.to(DEVICE), offsets.to(DEVICE)
    with no_waits():
        got = ops._segment_cumsum(*moved, backwards)
    wanted = ops._segment_cumsum(values, offsets, backwards)
    torch.testing.assert_close(got.cpu(), wanted, rtol=1e-15, atol=0, equal_nan=True)


def check_products(lengths, dtype=torch.float32, layout=lambda x: x, m=5, n=7):
    offsets, tokens = offsets_of(lengths), sum(lengths)
    sizes = (tokens, m), (tokens, n), (len(lengths), m, n)
    x, y, w = (torch.randn(size).to(dtype) for size in sizes)
    compare(lambda x, w: ops._segment_matmul(x, offsets, w), [x, w], layout)
    compare(lambda x, y: ops._segment_outer(x, y, offsets), [x, y], layout)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("lengths", LENGTHS)
def test_products(lengths, dtype):
    check_products(lengths, dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_products_of_strided_and_empty_matrices(layout):
    check_products([2, 0, 9], layout=layout)
    check_products([2, 0, 9], layout=layout, m=0)


def qkv(queries, keys, dtype=torch.float32, heads=(4, 4), widths=(16, 16)):
    sizes = [(queries, 0, 0), (keys, 1, 0), (keys, 1, 1)]
    return [torch.randn(sum(n), heads[h], widths[w]).to(dtype) for n, h, w in sizes]


@contextlib.contextmanager
def served_by(wanted):
    """A simulated kernel's own products do not count."""

    def ours(event):
        parent = event.cpu_parent
        return parent is not None and parent.name.startswith("pliant::_segment_attention")

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield
    used = {event.name.removeprefix("aten::") for event in profile.events() if ours(event)}
    assert used & (FLASH | EFFICIENT | FORMULA) == wanted


def check_attention(wanted, queries, keys=None, *, scale=None, causal=False, layout=None, **sizes):
    keys = queries if keys is None else keys
    rest = offsets_of(queries), offsets_of(keys), scale, causal, 0.0, None
    with served_by(wanted):
        compare(
            lambda *operands: ops._segment_attention(*operands, *rest)[0],
            qkv(queries, keys, **sizes),
            layout or (lambda x: x),
        )


def kernel_for(dtype):
    return {torch.float64: FORMULA, torch.float32: EFFICIENT}.get(dtype, FLASH)


@pytest.mark.parametrize("heads", [(3, 3), (4, 2), (1, 1)])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", FLOATS)
def test_self_attention_with_empty_rows(dtype, causal, heads):
    check_attention(kernel_for(dtype), LENGTHS[0], causal=causal, dtype=dtype, heads=heads)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(("queries", "keys"), [([2, 0, 40], [37, 0, 3]), ([1, 1], [5, 200])])
def test_cross_attention_has_its_causal_mask_at_the_top_left(queries, keys, dtype):
    kernel, options = kernel_for(dtype), {"dtype": dtype, "heads": (4, 1), "scale": 0.3}
    check_attention(kernel, queries, keys, **options)
    check_attention(EFFICIENT if kernel is FLASH else kernel, queries, keys, causal=True, **options)


@pytest.mark.parametrize("dtype", FLOATS)
def test_rows_with_only_queries_or_only_keys(dtype):
    check_attention(kernel_for(dtype), [2, 3, 0, 0, 4, 1, 2], [0, 5, 0, 2, 1, 6, 0], dtype=dtype)
    check_attention(set(), [2, 0], [0, 3], dtype=dtype)
    check_attention(set(), [2], [0], dtype=dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("lengths", [[], [0, 0]])
def test_attention_on_no_tokens(lengths, dtype):
    check_attention(set(), lengths, dtype=dtype)


@pytest.mark.parametrize(
    ("wanted", "widths"),
    [
        (FLASH, (5, 3)),
        (FLASH, (256, 256)),
        (EFFICIENT, (200, 200)),
        (EFFICIENT, (264, 264)),
        (EFFICIENT, (9, 24)),
        (FORMULA, (0, 8)),
        (FORMULA, (8, 0)),
    ],
)
def test_head_sizes(wanted, widths):
    check_attention(wanted, [3, 9], dtype=torch.float16, heads=(2, 1), widths=widths)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_strided_attention(dtype, layout):
    check_attention(kernel_for(dtype), [1, 9, 4], dtype=dtype, layout=layout)
    check_attention(kernel_for(dtype), [1], dtype=dtype, layout=layout, heads=(1, 1))


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_a_scale_that_is_not_positive(scale):
    check_attention(FORMULA, [3, 5], scale=scale, causal=True, dtype=torch.float16)


def test_more_rows_than_one_launch_takes():
    lengths = [1] * 4095 + [2, 0, 3]
    rest = offsets_of(lengths), offsets_of(lengths), None, False, 0.0, None
    operands = qkv(lengths, lengths, torch.float16, (1, 1), (8, 8))
    got = ops._segment_attention(*(x.to(DEVICE) for x in operands), *rest)[0]
    wanted = ops._segment_attention(*(x.double() for x in operands), *rest)[0]
    assert_near(got.cpu(), wanted, torch.float16)


def test_the_switches_for_the_back_ends():
    flash, efficient = SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION
    for wanted, allowed in [
        (EFFICIENT, sdpa_kernel(efficient)),
        (EFFICIENT, sdpa_kernel([efficient, flash], set_priority=True)),
        (FORMULA, sdpa_kernel(SDPBackend.MATH)),
    ]:
        with allowed:
            check_attention(wanted, [3, 5], dtype=torch.float16)


BACK_ENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@pytest.mark.parametrize("forward", BACK_ENDS)
def test_any_backward_can_follow_any_forward(forward):
    queries, keys = [3, 35, 2], [4, 9, 0]
    rest = offsets_of(queries), offsets_of(keys), None, False, 0.0, None
    operands = qkv(queries, keys, torch.float16, (4, 2))
    exact, moved = [x.double() for x in operands], [x.to(DEVICE) for x in operands]
    wanted = ops._segment_attention(*exact, *rest)
    with sdpa_kernel(forward):
        got = ops._segment_attention(*moved, *rest)
    assert got[1].dtype == torch.float32 and got[1].is_contiguous()
    torch.testing.assert_close(got[1].cpu().double(), wanted[1], rtol=0, atol=1e-3)
    gradients = ops._segment_attention_backward(exact[0], *exact, *wanted, *rest)
    for backward in BACK_ENDS:
        with sdpa_kernel(backward):
            ours = ops._segment_attention_backward(moved[0], *moved, *got, *rest)
        for x, y in zip(ours, gradients, strict=True):
            assert_near(x.cpu(), y, torch.float16)


@pytest.mark.parametrize("dropout", [0.3, 1.0])
def test_dropout_follows_its_mask(dropout):
    queries, keys = [2, 3, 0, 7], [5, 0, 1, 4]
    kept = on_both(torch.rand(4 * (2 * 5 + 7 * 4)) > dropout)
    rest = offsets_of(queries), offsets_of(keys), None, True, dropout
    operands = qkv(queries, keys, heads=(4, 2))
    with served_by(FORMULA):
        compare(lambda q, k, v: ops._segment_attention(q, k, v, *rest, kept(q))[0], operands)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_deterministic_mode_and_no_draws(dtype):
    state = torch.get_device_module(DEVICE).get_rng_state()
    rest = *[offsets_of([300, 2])] * 2, None, False, 0.0, None
    moved = [x.to(DEVICE) for x in qkv([302], [302], dtype)]
    torch.use_deterministic_algorithms(True)
    try:
        first, second = (
            with_gradients(lambda *x: ops._segment_attention(*x, *rest)[0], moved, moved[0])
            for _ in range(2)
        )
    finally:
        torch.use_deterministic_algorithms(False)
    assert all(map(torch.equal, first, second))
    assert torch.equal(torch.get_device_module(DEVICE).get_rng_state(), state)


def test_a_second_derivative_of_attention():
    def second(q, k, v, offsets):
        out = ops._segment_attention(
            q.requires_grad_(), k, v, offsets, offsets, None, True, 0, None
        )
        (slope,) = torch.autograd.grad(out[0].square().sum(), q, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), q)[0]

    arguments = *qkv([7], [7], torch.float64, (4, 2)), offsets_of([3, 0, 4])
    got = second(*(x.to(DEVICE) for x in arguments))
    torch.testing.assert_close(got.cpu(), second(*arguments))


@pytest.mark.parametrize("place", ["cpu", DEVICE])
def test_offsets_on_either_device_are_checked_before_any_kernel(place):
    q, k, v = (x.to(DEVICE) for x in qkv([5], [5]))
    x, w, good = q[:, 0], q.new_ones(2, 16, 3), offsets_of([2, 3]).to(place)
    for call in [
        lambda bounds: ops._segment_attention(q, k, v, good, bounds, None, False, 0.0, None),
        lambda bounds: ops._segment_attention(q, k, v, bounds, good, None, False, 0.0, None),
        lambda bounds: ops._segment_matmul(x, bounds, w),
        lambda bounds: ops._segment_outer(x, x, bounds),
    ]:
        call(good)
        for offsets, message in [
            (offsets_of([6, -1]), "decrease at row 1"),
            (offsets_of([2, 4]), "from 0 to 5"),
            (good.int(), "int64 offsets"),
        ]:
            with pytest.raises(RuntimeError, match=message):
                call(offsets.to(place))


def test_operands_on_two_devices_raise():
    q, k, v = qkv([5], [5])
    offsets = offsets_of([5])
    with pytest.raises(RuntimeError, match="one device"):
        ops._segment_attention(q.to(DEVICE), k, v, offsets, offsets, None, False, 0.0, None)
