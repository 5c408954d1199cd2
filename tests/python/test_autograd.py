import pytest
import torch
import torch.nn.functional as F
from torch import nn

import pliant
from harness import assert_call_matches, check, randn


def test_a_network_trains_at_every_batch_size(backend):
    model = nn.Sequential(
        nn.Linear(5, 9), nn.LayerNorm(9), nn.GELU(), nn.Linear(9, 3), nn.Softmax(1)
    )
    check(model, *[(randn(n, 5, grad=True),) for n in (4, 1, 0, 23)], tolerance=1e-4)


def test_matmuls_of_every_rank():
    shapes = [((3,), (3,)), ((2, 3), (3,)), ((3,), (4, 3, 2)), ((5, 1, 2, 3), (4, 3, 6))]
    for a, b in shapes:
        ones = [tuple(n if n == 3 else 1 for n in shape) for shape in (a, b)]
        check(torch.matmul, *[[randn(*s, grad=True) for s in pair] for pair in ((a, b), ones)])


def test_an_op_without_a_rule_is_differentiated_at_any_size():
    def fn(x):
        attended = F.scaled_dot_product_attention(x, x, x, is_causal=True)
        return x.cumsum(1).sort(2).values, x.prod(1), attended

    check(fn, *[(randn(2, n, m, grad=True),) for n, m in [(3, 4), (1, 1), (6, 2)]], tolerance=1e-4)


def test_writes_to_views_are_differentiated():
    def fn(x):
        y = x.sin()
        y[1:, ::2] *= 3
        y[0] = 0
        return y

    check(fn, *[(randn(*s, grad=True),) for s in [(3, 4), (1, 1), (5, 2)]])


def test_an_unused_output_contributes_no_nan():
    x = torch.zeros(3, requires_grad=True)
    doubled, _ = pliant.compile(lambda x: (x * 2, x.sqrt()), fullgraph=True)(x)
    doubled.sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


def test_gradients_do_not_share_memory():
    a, b = randn(3, grad=True), randn(3, grad=True)
    pliant.compile(lambda a, b: a + b, fullgraph=True)(a, b).sum().backward()
    a.grad.zero_()
    assert b.grad.tolist() == [1, 1, 1]


def test_several_forwards_then_one_backward():
    compiled = pliant.compile(lambda x: x.sin().sum(), fullgraph=True)
    inputs = [randn(n, grad=True) for n in (2, 7)]
    sum(compiled(x) for x in inputs).backward()
    for x in inputs:
        torch.testing.assert_close(x.grad, x.detach().cos())


def test_a_second_backward_needs_retain_graph():
    x = randn(3, grad=True)
    y = pliant.compile(lambda x: x.exp().sum(), fullgraph=True)(x)
    y.backward(retain_graph=True)
    y.backward()
    torch.testing.assert_close(x.grad, 2 * x.detach().exp())
    with pytest.raises(RuntimeError, match="a second time"):
        y.backward()


def test_a_saved_tensor_that_is_changed_raises():
    y = pliant.compile(torch.exp, fullgraph=True)(randn(3, grad=True))
    y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_create_graph_says_that_it_is_not_supported():
    x = randn(3, grad=True)
    with pytest.raises(NotImplementedError, match="create_graph"):
        torch.autograd.grad(pliant.compile(torch.sin)(x).sum(), x, create_graph=True)


def test_batch_norm_updates_its_statistics_once():
    ours, theirs = nn.BatchNorm1d(3), nn.BatchNorm1d(3)
    compiled = pliant.compile(ours, fullgraph=True)
    for n in (4, 9, 2):
        x = randn(n, 3)
        torch.testing.assert_close(compiled(x), theirs(x))
        torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    assert pliant.stats(compiled).compiles == 1


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_mode_is_guarded(mode):
    layer, x = nn.Linear(4, 2), randn(3, 4)
    compiled = pliant.compile(layer, fullgraph=True)
    for context in (torch.enable_grad, mode, torch.enable_grad, mode):
        with context():
            got, want = compiled(x), layer(x)
        torch.testing.assert_close(got, want)
        assert (got.requires_grad, got.is_inference()) == (want.requires_grad, want.is_inference())
    assert pliant.stats(compiled).captures == 2


def test_modes_entered_inside():
    def fn(x):
        with torch.no_grad():
            frozen = x.exp()
        with torch.autocast("cpu"):
            return x * frozen, frozen, x @ x.t()

    check(fn, (randn(2, 3, grad=True),), (randn(5, 1, grad=True),), tolerance=2e-2)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.dropout(x, 0.3),
        lambda x: F.dropout(x.mT, 0.3),
        lambda x: F.mse_loss(x, x.detach().mean(1, keepdim=True).expand_as(x) + 1),
        lambda x: x[:, :1].expand_as(x) * x,
        lambda x: torch.rsub(x[:1], x),
        lambda x: F.cross_entropy(x.flatten(0, 1), x.argmax(2).flatten(), reduction="sum"),
        lambda x: F.normalize(x.reshape_as(x.mT), dim=1),
    ],
)
def test_common_layers_need_one_capture(fn):
    shapes = [(3, 5), (1, 6), (2, 1), (1, 1), (0, 3)]
    check(fn, *[(randn(*s, 4, grad=True),) for s in shapes], tolerance=1e-5)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM])
def test_recurrent_layers_and_einsum_need_one_compile(layer):
    rnn = layer(4, 3)
    fn = lambda x: torch.einsum("lbd,mbd->blm", *[rnn(x)[0]] * 2)  # noqa: E731
    compiled = pliant.compile(fn, fullgraph=True)
    for shape in [(5, 2), (1, 1), (3, 7)]:
        assert not assert_call_matches(compiled, fn, (randn(*shape, 4, grad=True),), 1e-5)
    assert pliant.stats(compiled).compiles == 1
