"""Attention takes the back end that eager takes, and so has its layout and its derivatives."""

import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import pliant
from harness import assert_call_matches, check, randn

attention = F.scaled_dot_product_attention


def heads(batch, tokens, grad=False):
    return randn(batch, tokens, 3, 4, grad=grad).transpose(1, 2)


@pytest.mark.parametrize("prepare", [lambda bias: bias, lambda bias: bias * 2])
@pytest.mark.parametrize("grad_mode", [True, False])
def test_a_learned_bias(prepare, grad_mode):
    calls = [(heads(b, n), randn(n, n, grad=True)) for b, n in [(2, 5), (3, 2), (2, 7)]]
    with torch.set_grad_enabled(grad_mode):
        check(lambda q, bias: attention(q, q, q, prepare(bias)), *calls, tolerance=1e-4)


def test_a_mask_with_three_dimensions():
    calls = [(heads(b, n), randn(3, n, n)) for b, n in [(2, 5), (3, 2)]]
    check(lambda q, mask: attention(q, q, q, mask), *calls, tolerance=1e-4)


def test_the_callers_choice_of_back_end_is_followed():
    def fn(q):
        return attention(q, q, q)

    compiled = pliant.compile(fn, fullgraph=True)
    for backend in [SDPBackend.FLASH_ATTENTION, SDPBackend.MATH] * 2:
        with sdpa_kernel(backend):
            assert not assert_call_matches(compiled, fn, (heads(2, 5),), 1e-4)
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (2, 0)


def penalized(q):
    y = attention(q, q.cos(), q.sin())
    (slope,) = torch.autograd.grad(y.square().sum(), q, create_graph=True)
    return y.sum() + slope.square().sum()


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
def test_a_gradient_penalty_is_eagers_with_the_math_back_end():
    compiled = pliant.compile(penalized)
    with sdpa_kernel(SDPBackend.MATH):
        for batch, tokens in [(2, 5), (3, 4)]:
            assert not assert_call_matches(compiled, penalized, (heads(batch, tokens, True),), 1e-3)


def test_a_gradient_penalty_raises_with_the_fused_back_end():
    with pytest.warns(pliant.FallbackWarning), pytest.raises(RuntimeError, match="not implemented"):
        pliant.compile(penalized)(heads(2, 5, True)).backward()


def test_a_second_derivative_keeps_the_back_end_of_the_forward():
    def fn(q):
        return attention(q, q, q)

    q, compiled, found = heads(2, 5, True), pliant.compile(fn, fullgraph=True), []
    for function in (fn, compiled):
        with sdpa_kernel(SDPBackend.MATH):
            y = function(q)
        (slope,) = torch.autograd.grad(y.sum(), q, create_graph=True)
        found += torch.autograd.grad(slope.square().sum(), q)
    torch.testing.assert_close(found[1], found[0], rtol=1e-3, atol=1e-3)
    assert pliant.stats(compiled).eager_calls == 0
