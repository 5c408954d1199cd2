"""The sizes of library calls' results follow from their operands', so they bind no symbols."""

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import check, randn

OPS = {
    "convolution": lambda x: F.conv2d(x, torch.ones(4, 1, 3, 2), None, (2, 1), 1, (1, 2), 2),
    "transposed": lambda x: F.conv_transpose2d(x, torch.ones(2, 3, 3, 2), None, 2, 1, 1, 2, 2),
    "convolution1d": lambda x: F.conv1d(x[:, :, 0], torch.ones(3, 2, 2), stride=3),
    "max_pool": lambda x: F.max_pool2d(x, 2, 3, 1, 2, ceil_mode=True),
    "max_pool1d": lambda x: F.max_pool1d(x[0], 2),
    "avg_pool": lambda x: F.avg_pool2d(x, (3, 2), ceil_mode=True),
    "adaptive_pool": lambda x: F.adaptive_max_pool2d(x, (2, 3)),
    "upsample": lambda x: F.interpolate(x, scale_factor=(2, 1.3), mode="bilinear"),
    "resize": lambda x: F.interpolate(x, (x.size(3), 4)),
    "reflect": lambda x: F.pad(x, (1, 2, 0, 1), mode="reflect"),
    "topk": lambda x: x.topk(x.size(2) // 2, 2).values,
}


@pytest.mark.parametrize("op", OPS)
def test_a_branch_on_a_results_size_is_taken_before_the_call(op):
    def fn(x):
        y = OPS[op](x)
        return y * 2 if y.numel() % 2 or len(y) == 1 else y + 1

    calls = [(randn(n % 3 + 1, 2, n, 13 - n),) for n in range(4, 10)]
    compiled = pliant.compile(fn, fullgraph=True)
    for (x,) in calls:
        torch.testing.assert_close(compiled(x), fn(x))
    assert pliant.stats(compiled).compiles <= 2

    def kernels_run(function):
        with torch.profiler.profile() as profile:
            for (x,) in calls:
                function(x)
        names = ("pliant::call aten::", "pliant::convolution", "pliant::pool")
        return sum(event.name.startswith(names) for event in profile.events())

    assert kernels_run(compiled) == len(calls)


def test_resampling_under_autocast_serves_every_size():
    def fn(x, weight, frames):
        with torch.autocast("cpu", torch.bfloat16):
            return F.interpolate(F.linear(x, weight).mT, frames, mode="linear")

    calls = [(randn(b, n, 4), randn(3, 4), n + 2) for b, n in [(2, 5), (3, 4), (1, 9)]]
    check(fn, *calls, tolerance=2e-2)


def test_a_tensor_grows_by_its_last_row_many_times():
    def fn(x):
        for _ in range(120):
            x = torch.cat([x, x[-1:] * 0.5])
        return x

    check(fn, (randn(3, 2),), (randn(0, 2),), (randn(1, 4),))
