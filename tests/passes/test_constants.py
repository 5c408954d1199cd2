"""A tensor that the program writes out is a constant of the graph, which no call can change."""

import pytest
import torch

import pliant
from harness import check, randn

CALLS = [(randn(rows, 3, grad=True),) for rows in (4, 1, 0, 7)]


def weights():
    return torch.tensor([1.0, -2.0, 3.0])


def test_a_kernel_reads_it_in_place():
    compiled = check(lambda x: x * weights() + torch.tensor([[0.5, 0.0, 2.0]]), *CALLS)
    assert (pliant.stats(compiled).kernels, pliant.stats(compiled).library_calls) == (1, 0)


def written_in_part(x):
    table = weights()
    table[1] += x.sum()
    return table * x


def scattered_into(x):
    return weights().index_add_(0, torch.tensor([2, 0, 2]), x.sum(0))


def written_by_torch(x):
    return weights().cumprod_(0).lgamma_() + x


def copied_to_an_input(x):
    x.detach().copy_(weights())
    return x + 1


@pytest.mark.parametrize(
    "fn", [written_in_part, scattered_into, written_by_torch, copied_to_an_input]
)
def test_a_write_lasts_for_one_call(fn, backend):
    check(fn, *CALLS)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: weights(),
        lambda x: weights()[1:],
        lambda x: weights().as_strided((2,), (1,)),
        lambda x: torch.tensor([1j, 2]),
        lambda x: torch.tensor([[1, 2], [3, 4]]).t(),
    ],
)
def test_the_caller_may_write_to_one_that_is_returned(fn, backend):
    compiled = pliant.compile(fn, fullgraph=True)
    for (x,) in CALLS:
        result = compiled(x)
        torch.testing.assert_close(result, fn(x), check_stride=True)
        result.zero_()
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)


def test_a_custom_operator_may_keep_one():
    kept = []

    @torch.library.custom_op("constants::keep", mutates_args=())
    def keep(x: torch.Tensor) -> torch.Tensor:
        kept.append(x)
        return x.clone()

    compiled = pliant.compile(lambda x: keep(weights()) + x, fullgraph=True)
    for (x,) in CALLS:
        torch.testing.assert_close(compiled(x), weights() + x)
        kept.pop().zero_()
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (1, 0)


def test_other_elements_are_another_graph():
    def scale(x, first):
        return x * torch.tensor([1.0, 2.0, 3.0] if first else [1.0, 2.0, 4.0])

    calls = [(randn(rows, 3), first) for rows in (2, 5) for first in (True, False)]
    check(scale, *calls, compiles=2)


def test_eagers_own_backward_gets_it_too():
    compiled = pliant.compile(lambda x: (x * weights()).sin(), fullgraph=True)
    (x,) = CALLS[0]
    result = compiled(x).sum()
    (gradient,) = torch.autograd.grad(result, x, create_graph=True)
    torch.testing.assert_close(gradient, (x * weights()).cos() * weights())
    with torch.inference_mode():
        torch.testing.assert_close(compiled(x), (x * weights()).sin())
    assert pliant.stats(compiled).eager_calls == 0
