"""Generated convolution and pooling, with what is fused to them."""

import copy
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pliant
from harness import check, randn
from operands import assert_near, fenced, threads


def assert_generated(compiled):
    assert (
        "aten::" not in pliant.explain(compiled).partition("\n  plan:")[2].partition("backward")[0]
    )


def seeded_cases(count):
    draw = random.Random(5)
    for _ in range(count):
        groups = draw.choice((1, 1, 2, 5, 19))
        inputs, outputs = (1, 1) if groups == 19 else (draw.randint(1, 11), draw.randint(1, 14))
        dims = draw.choice((1, 2, 2))
        size, stride, dilation = (
            [draw.choice(options) for _ in range(dims)]
            for options in ((1, 2, 3, 3, 5), (1, 1, 2, 3), (1, 1, 2))
        )
        padding = [draw.randint(0, n) for n in size]
        yield (groups * outputs, inputs, *size), (stride, padding, dilation, groups)


@pytest.mark.parametrize(("shape", "options"), list(seeded_cases(40)), ids=str)
def test_every_window(shape, options):
    weight, bias = nn.Parameter(fenced(torch.randn(shape)), False), torch.randn(shape[0])
    convolve = F.conv1d if len(shape) == 3 else F.conv2d
    compiled = pliant.compile(lambda x: convolve(x, weight, bias, *options), fullgraph=True)
    for count, *image in (
        (2, 13, 11),
        (1, 9, 9),
        (0, 10, 12),
        (7, 9, 10),
        (1, 31, 43),
        (3, 9, 300),
    ):
        x = fenced(torch.randn(count, shape[1] * options[-1], *image[4 - len(shape) :]))
        exact = convolve(x.double(), weight.double(), bias.double(), *options)
        assert_near(compiled(x), exact, torch.float32)
    assert pliant.stats(compiled).compiles == 1
    assert_generated(compiled)


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize("count", [1, 3])
@pytest.mark.parametrize(("size", "padding"), [(3, 1), (3, 0), (3, 2), (1, 0), (5, 2)])
def test_channels_past_each_block(size, padding, count, format):
    layer = nn.Conv2d(136, 53, size, padding=padding).requires_grad_(False).to(memory_format=format)
    exact, compiled = copy.deepcopy(layer).double(), pliant.compile(layer, fullgraph=True)
    with threads(count):
        for images, height, width in ((2, 14, 15), (1, 7, 7), (9, 5, 6), (1, 33, 40), (1, 5, 251)):
            x = fenced(torch.randn(images, 136, height, width))
            assert_near(compiled(x), exact(x.double()), torch.float32)
    assert pliant.stats(compiled).captures == 1
    assert_generated(compiled)


@pytest.mark.parametrize("groups", [1, 3])
def test_many_outputs_and_a_few_pixels_past_whole_panels(groups):
    layer = nn.Conv2d(300 * groups, 203 * groups, 1, groups=groups).requires_grad_(False)
    exact, compiled = copy.deepcopy(layer).double(), pliant.compile(layer, fullgraph=True)
    for width in (65, 66, 67, 68, 69, 1025, 1540):
        x = fenced(torch.randn(1, 300 * groups, 1, width))
        assert_near(compiled(x), exact(x.double()), torch.float32)
    assert pliant.stats(compiled).captures == 1
    assert_generated(compiled)


@pytest.mark.parametrize("bad", [math.inf, -math.inf, math.nan, 3e38])
def test_what_is_not_finite_reaches_only_its_own_results(bad):
    layer = nn.Conv2d(32, 32, 3, padding=1).requires_grad_(False)
    layer.weight.abs_()
    calls = [(randn(n, 32, 12, 17),) for n in (1, 3)]
    for (x,) in calls:
        x[0, 3, 5, 6] = x[0, 3, 5, 8] = bad
    check(lambda x: layer(x).clamp(-9, 9) + x.isfinite(), *calls, tolerance=1e-5)


class Block(nn.Module):
    def __init__(self, channels, stride):
        super().__init__()
        self.main = nn.Sequential(
            *(nn.Conv2d(channels, 32, 1, bias=False), nn.BatchNorm2d(32), nn.ReLU(inplace=True)),
            *(nn.Conv2d(32, 32, 3, stride, 1, groups=32), nn.BatchNorm2d(32), nn.SiLU()),
            *(nn.Conv2d(32, 40, 3, padding=1, bias=False), nn.BatchNorm2d(40, affine=False)),
        )
        self.skip = nn.Conv2d(channels, 40, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        y = self.main(x)
        y += self.skip(x)
        return y.relu_()


def network():
    pools = nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1)
    model = nn.Sequential(nn.Conv2d(3, 16, 5, 2, 2), pools[0], Block(16, 2), Block(40, 1), pools[1])
    for norm in model.modules():
        if isinstance(norm, nn.BatchNorm2d):
            for values in (norm.running_mean, norm.running_var, *norm.parameters()):
                values.data.uniform_(0.5, 1.5)
    return model.eval()


IMAGES = ((2, 3, 40, 56), (1, 3, 97, 61), (0, 3, 32, 32), (5, 3, 17, 17))


@pytest.mark.parametrize("format", [torch.contiguous_format, torch.channels_last], ids=str)
def test_norms_activations_and_residuals_are_epilogues(format):
    model = network().requires_grad_(False)
    shapes = IMAGES[0], (3, 3, 97, 61)
    calls = [(randn(*shape).contiguous(memory_format=format),) for shape in shapes]
    compiled = check(model, *calls, tolerance=1e-5)
    assert_generated(compiled)
    assert pliant.explain(compiled).count("kernel pliant::convolution_fused") == 7


def test_one_compile_serves_every_batch_and_resolution():
    check(network().requires_grad_(False), *[(randn(*shape),) for shape in IMAGES], tolerance=1e-5)


def test_gradients():
    check(network(), *[(randn(*shape, grad=True),) for shape in IMAGES[:2]], tolerance=2e-4)


def test_weights_and_statistics_stay_live():
    model = network().requires_grad_(False)
    compiled, x = pliant.compile(model, fullgraph=True), randn(2, 3, 64, 64)
    for values in model.state_dict().values():
        values.numpy().reshape(-1)[-1] += 2
        torch.testing.assert_close(compiled(x), model(x), rtol=1e-4, atol=1e-3)
    assert pliant.stats(compiled).captures == 1


@pytest.mark.parametrize(
    "view", [lambda x: x[:, 2:6, 1:, ::2], lambda x: x[:1, :4].expand(3, -1, -1, -1)]
)
def test_operands_with_gaps(view):
    weight = randn(7, 8, 3, 3)[:, ::2]
    calls = [(view(randn(n, 8, 9 + n, 14)),) for n in (2, 5)]
    check(lambda x: F.conv2d(x, weight, padding=1), *calls, tolerance=1e-5)


def test_tokens_that_are_transposed_for_one_dimension():
    layer = nn.Conv1d(12, 12, 4, padding=3, groups=12).requires_grad_(False)
    assert_generated(check(lambda x: layer(x.mT).mT, *[(randn(n, 5 * n, 12),) for n in (2, 7)]))


@pytest.mark.parametrize("ceil_mode", [False, True])
@pytest.mark.parametrize("options", [(2,), (3, 2, 1), ((2, 3), (1, 3), (1, 0), (2, 1))], ids=str)
def test_max_pooling(options, ceil_mode):
    def fn(x):
        y = F.max_pool2d(x, *options, ceil_mode=ceil_mode)
        return y, 1 / y

    special = torch.tensor([0.0, -0.0, -1.0, -math.inf, -math.inf, -0.0, 0.0, math.nan, 2.0])
    shapes = (2, 11, 9, 14), (1, 3, 40, 37), (0, 2, 5, 5), (4, 8, 4, 3)
    assert_generated(check(fn, *[(special[torch.randint(9, s)],) for s in shapes], tolerance=0))


@pytest.mark.parametrize("counts_padding", [False, True])
def test_average_pooling(counts_padding):
    calls = [(randn(n, 10, 4 * n, 11, grad=True),) for n in (2, 1, 5)]
    check(lambda x: F.avg_pool2d(x, 3, 2, 1, count_include_pad=counts_padding), *calls)


def test_eager_raises_for_sizes_that_do_not_fit():
    weight = randn(4, 3, 3, 3)
    shapes = (1, 3, 5, 5), (1, 4, 5, 5), (2, 3, 2, 5), (2, 3, 6, 3)
    compiled = pliant.compile(lambda x: F.conv2d(x, weight), fullgraph=True)
    for shape, fits in zip(shapes, (True, False, False, True), strict=True):
        x = randn(*shape)
        if fits:
            torch.testing.assert_close(compiled(x), F.conv2d(x, weight))
        else:
            with pytest.raises(RuntimeError, match=r"channels|Kernel size"):
                compiled(x)
