"""A capture does not compute large products, unless the program looks at what comes of them."""

import pytest
import torch
import torch.nn.functional as F

import pliant
from harness import assert_same, check, randn

ROWS = (600, 520, 3)


def calls(grad=False):
    return [(randn(rows, 256, grad=grad), randn(256, 256, grad=grad) / 16) for rows in ROWS]


def layer(x, w):
    return F.gelu(F.linear(x, w, w[0])) * w[1]


def test_a_capture_multiplies_nothing():
    compiled = pliant.compile(layer)
    with torch.profiler.profile() as profile:
        compiled(*calls()[0])
    assert not {"aten::mm", "aten::addmm"} & {event.name for event in profile.events()}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(
    "after",
    [
        lambda h, x: h + x,
        lambda h, x: h.add_(x[0]),
        lambda h, x: h + x.T.contiguous().T,
        lambda h, x: x.T.contiguous().T * h,
        lambda h, x: h * x[:, :1].double(),
        lambda h, x: h.double(),
        lambda h, x: h.view(-1, 4, 8, 8).to(torch.float64, memory_format=torch.channels_last),
        lambda h, x: h.view(-1, 4, 8, 8).clone(memory_format=torch.channels_last),
        lambda h, x: torch.where(x > 0, h, 0.5),
        lambda h, x: h[None, None] + x[None, None].contiguous(memory_format=torch.channels_last),
        lambda h, x: h * (x.sum() * 0 + 2).item(),
    ],
)
def test_results_that_nothing_looks_at_take_one_capture(after, grad):
    check(lambda x, w: after(layer(x, w), x), *calls(grad), captures=1, tolerance=1e-4)


@pytest.mark.parametrize(
    "looks",
    [
        lambda h: h.sin() if h.abs().sum() > 0 else h.cos(),
        lambda h: h / h.abs().max().item(),
        lambda h: h[h.abs().amax(1) > 0],
        lambda h: torch.linalg.inv(h.mT @ h + torch.eye(256) * h.square().sum()),
    ],
)
def test_a_program_that_looks_is_captured_again(looks):
    check(lambda x, w: looks(layer(x, w)), *calls(), captures=2, tolerance=1e-4)


def test_an_error_that_only_the_real_values_cause_is_eagers():
    def fn(x, w):
        return torch.linalg.cholesky(torch.eye(256) - (x @ w)[:256].square().sum())

    with pytest.raises(torch.linalg.LinAlgError):
        pliant.compile(fn)(*calls()[0])


def test_a_custom_operator_finds_the_real_values_in_an_input():
    kept = torch.zeros(256)
    seen = []

    @torch.library.custom_op("test_sparing::peek", mutates_args=())
    def peek(x: torch.Tensor) -> torch.Tensor:
        seen.append(kept.clone())
        return x + kept

    def fn(x, w):
        kept.copy_((x @ w)[0])
        return peek(w)

    compiled = pliant.compile(fn)
    for x, w in calls():
        assert_same(compiled(x, w), w + (x @ w)[0], 1e-4)
        assert_same(seen.pop(), (x @ w)[0], 1e-4)
        assert not seen
    assert pliant.stats(compiled).eager_calls == 0


def test_a_print_shows_the_real_values(capsys):
    def fn(x, w):
        print((x @ w).amax())

    compiled = pliant.compile(fn)
    for rows in ROWS:
        compiled(torch.ones(rows, 256), torch.ones(256, 256))
        assert capsys.readouterr().out == "tensor(256.)\n"
    assert pliant.stats(compiled).eager_calls == 0
