"""Torch picks channels-last by the strides of size-1 dimensions too."""

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_call_matches, check, randn

# Batch, height, width and channels.
IMAGES = [(2, 4, 5, 3), (2, 4, 5, 1), (1, 4, 5, 3), (2, 1, 5, 3), (3, 1, 1, 2), (1, 5, 1, 1)]


def convolve(x):
    return F.conv2d(x, torch.ones(2, x.size(1), 2, 2), padding=1)


# Each leaves its own strides on the dimensions of size 1.
ROUTES = {
    "permuted": lambda x: x.permute(0, 3, 1, 2),
    "contiguous": lambda x: x.permute(0, 3, 1, 2).contiguous(),
    "scaled": lambda x: x.permute(0, 3, 1, 2) * 2,
    "cast": lambda x: x.double().permute(0, 3, 1, 2).float(),
    "tokens": lambda x: x.flatten(1, 2).transpose(1, 2).unflatten(2, x.shape[1:3]),
    "reshaped": lambda x: x.flatten(1, 2).mT.reshape(x.size(0), x.size(3), *x.shape[1:3]),
    "first": lambda x: x[0].permute(2, 0, 1)[None] + 1,
    "formatted": lambda x: x.permute(0, 3, 1, 2).clone(memory_format=torch.channels_last),
}
PICKERS = {
    "convolution": convolve,
    "convolution1d": lambda x: F.conv1d(x[:, :, 0], torch.ones(2, x.size(1), 2), padding=1),
    "cat": lambda x: torch.cat([x, x], 1),
    "stack": lambda x: torch.stack([x, x], 1),
    "pad": lambda x: F.pad(x, (1, 1, 0, 1, 1, 0)),
    "replicate": lambda x: F.pad(x, (1, 1, 1, 1), mode="replicate"),
    "pool": lambda x: F.avg_pool2d(x, 2, 1, 1),
    "upsample": lambda x: F.interpolate(x, scale_factor=2.0),
    "group_norm": lambda x: F.group_norm(torch.cat([x, x + 1], 3), 1),
    "roll": lambda x: x.roll(1, 2),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("picker", PICKERS)
def test_the_format_is_eagers_whichever_sizes_are_one(route, picker):
    def fn(x):
        return F.dropout(PICKERS[picker](ROUTES[route](x)))  # whose mask follows the layout

    compiled = pliant.compile(fn, fullgraph=True)
    for shape in IMAGES + IMAGES[::-1]:
        assert not assert_call_matches(compiled, fn, (randn(*shape),), 1e-4)
    stats = pliant.stats(compiled)
    assert stats.eager_calls == 0
    assert stats.captures <= len(IMAGES)


@pytest.mark.parametrize("picker", ["convolution", "cat"])
def test_two_inputs_that_differ_only_in_the_stride_of_a_lone_channel(picker):
    fn = PICKERS[picker]
    calls = [(randn(2, 1, n, 4),) for n in (3, 5)]
    calls += [(randn(2, n, 4, 1).permute(0, 3, 1, 2),) for n in (3, 5)]
    assert [fn(*args).is_contiguous() for args in calls] == [True, True, False, False]
    for ordered in (calls, calls[::-1]):
        compiled = pliant.compile(fn, fullgraph=True)
        for args in ordered * 2:
            assert_call_matches(compiled, fn, args, 1e-4)
        assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (2, 0)


def test_a_channels_last_weight_with_one_input_channel_decides_the_format():
    def fn(x, weight):
        return F.conv2d(x, weight, groups=3)

    weight = randn(3, 1, 2, 2)
    weights = weight, weight.to(memory_format=torch.channels_last), weight
    check(fn, *[(randn(2, 3, 4 + i, 5), w) for i, w in enumerate(weights)], captures=2)


def test_contiguous_images_need_one_capture_at_every_size():
    def fn(x):
        y = convolve(x).relu()
        return torch.cat([F.max_pool2d(y, 2, 1), x], 1)

    check(fn, *[(randn(n, c, h, w),) for n, h, w, c in IMAGES], tolerance=1e-4)
