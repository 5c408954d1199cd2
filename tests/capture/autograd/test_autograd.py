import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pliant
from harness import assert_call_matches, assert_same, check, randn, tensors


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


def test_only_what_eager_saves_may_not_be_changed():
    compiled = pliant.compile(lambda x, y: ((x * 2).sin(), y.sin()), fullgraph=True)
    leaf = randn(3, grad=True)
    x, y = leaf + 0, leaf + 0
    a, b = compiled(x, y)
    x.add_(1), y.add_(1), a.add_(1)
    torch.testing.assert_close(torch.autograd.grad(a.sum(), leaf)[0], 2 * (2 * leaf).cos())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        b.sum().backward()


def test_results_are_differentiated_one_by_one():
    x, y = randn(3, grad=True), randn(3, grad=True)
    seen = []
    y.register_hook(seen.append)
    a, b = pliant.compile(lambda x, y: (x.exp(), y.sin()), fullgraph=True)(x, y)
    a.sum().backward()
    assert (seen, y.grad) == ([], None)
    b.sum().backward()
    torch.testing.assert_close(seen, [y.detach().cos()])


def test_one_result_is_differentiated_with_respect_to_another():
    def fn(x):
        hidden = x.tanh()
        return hidden, hidden.square().sum(), hidden.argmax()

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (3, 5):
        hidden, loss, best = compiled(randn(n, grad=True))
        torch.testing.assert_close(torch.autograd.grad(loss, hidden)[0], 2 * hidden)
        assert not best.requires_grad


def test_cheap_values_are_computed_again():
    layer = nn.Linear(4, 4)
    calls = [(randn(n, 4),) for n in (3, 1)]
    compiled = check(lambda x: layer(x).sin().cos().sigmoid().sum(), *calls)
    assert saved_count(compiled) == 2  # the product and the bias, and not three activations


def saved_count(compiled):
    return next(x for x in pliant.explain(compiled).splitlines() if " save " in x).count("%")


@pytest.mark.parametrize("target", [lambda x: x, lambda x: x[1:]])
def test_a_write_to_an_input_joins_its_history(target):
    def fn(x, total, w):
        x.mul_(3).sin_()
        total += (x * w).sum()

    def run(function, n):
        leaves = torch.linspace(0, 1, n).requires_grad_(), torch.ones((), requires_grad=True)
        x, total = leaves[0] * 2, torch.zeros(())
        function(target(x), total, leaves[1])
        return x, total, torch.autograd.grad(x.sum() + total * 2, leaves)

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (4, 2, 9):
        assert_same(run(compiled, n), run(fn, n))
    leaf = torch.ones(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        compiled(leaf, torch.zeros(()), randn(grad=True))
    assert (leaf.tolist(), pliant.stats(compiled).captures) == ([1, 1, 1], 1)


def test_a_result_is_differentiated_with_respect_to_a_written_input():
    compiled = pliant.compile(lambda x, w: x.add_(w).square().sum(), fullgraph=True)
    for n in (3, 5):
        x = randn(n)
        loss = compiled(x, randn(n, grad=True))
        torch.testing.assert_close(torch.autograd.grad(loss, x)[0], 2 * x)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return 3 * ctx.saved_tensors[0] ** 2 * gradient


def written_view(x, w):
    y = x * w
    y[1:].sin_()
    return y * y


@pytest.mark.parametrize(
    "fn",
    [
        lambda x, w: F.layer_norm(x @ w.T, (x.size(0),)).softmax(1) * x.sum(),
        lambda x, w: (x.relu() * x.detach() * w.data + F.dropout(x * w, 0.5)).sin(),
        lambda x, w: (y := (x * w).exp(), y.cumsum(0) * x[x > 0].sum() / x.size(0)),
        lambda x, w: Cube.apply(x.sin() * w).cos() * torch.tensor([1.0, 2.0, 3.0]),
        written_view,
    ],
)
def test_second_derivatives(fn):
    def run(function, inputs):
        torch.manual_seed(2)
        loss = sum(y.sin().sum() for y in tensors(function(*inputs)))
        first = torch.autograd.grad(loss, inputs, create_graph=True)
        second = torch.autograd.grad(sum(g.square().sum() for g in first), inputs)
        return first, second, torch.get_rng_state()

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (4, 2, 7):
        inputs = [randn(n, 3).double().round(decimals=1).requires_grad_() for _ in range(2)]
        assert_same(run(compiled, inputs), run(fn, inputs))
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_saves_only_its_draws(reentrant):
    block = nn.Sequential(nn.Linear(4, 9), nn.Dropout(), nn.Linear(9, 9), nn.Softmax(1))

    def fn(x):
        return checkpoint(block, x, use_reentrant=reentrant).sum(0)

    def run(function, n):
        torch.manual_seed(n)
        block.zero_grad()
        x = randn(n, 4, grad=True)
        function(x).square().sum().backward()
        return x.grad, [p.grad for p in block.parameters()], torch.get_rng_state()

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (3, 1, 8):
        assert_same(run(compiled, n), run(fn, n))
    assert pliant.stats(compiled).compiles == 1
    assert saved_count(compiled) == 2  # the mask, and the result that the sum reads


def test_a_checkpoint_with_effects_is_refused():
    norm = nn.BatchNorm1d(3)
    compiled = pliant.compile(lambda x: checkpoint(norm, x, use_reentrant=False), fullgraph=True)
    with pytest.raises(pliant.CaptureError, match="again in the backward"):
        compiled(randn(4, 3))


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


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("contiguous", [False, True])
def test_attention_runs_on_the_generated_kernel(causal, contiguous):
    project = nn.Linear(6, 32)

    def fn(x, real):
        q, k, v = (y.transpose(1, 2) for y in project(x).unflatten(-1, (8, 4)).split([4, 2, 2], 2))
        q, mask = q.contiguous() if contiguous else q, None if causal else real[:, None, None]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=True)

    shapes = [(3, 5), (1, 1), (0, 4), (2, 0), (2, 37)]
    calls = [(randn(*s, 6, grad=True), torch.rand(s) < 0.6) for s in shapes]
    assert "pliant::_attention_backward" in pliant.explain(check(fn, *calls, tolerance=1e-5))


def test_whether_a_library_call_gives_a_gradient_may_depend_on_an_empty_operand():
    for order in ((0, 3), (3, 0)):
        calls = [(randn(4, 4, grad=True), randn(n, grad=True)) for n in order]
        check(torch.linalg.householder_product, *calls, captures=2, tolerance=1e-4)


def test_inference_mode_entered_inside():
    layer = nn.Linear(4, 2)

    @torch.inference_mode()
    def predict(x):
        y = layer(x)
        return y, y[:, 0], x[1:], x

    def fn(x):
        inside = predict(x)
        return *inside, inside[0] + 1, layer(x)

    compiled = pliant.compile(fn, fullgraph=True)
    for x in (randn(3, 4), randn(6, 4)):
        got, want = compiled(x), fn(x)
        assert_same(got, want)
        assert_same(*([(y.is_inference(), y.requires_grad) for y in ys] for ys in (got, want)))
    assert pliant.stats(compiled).captures == 1


def test_a_capture_that_gives_up_leaves_inference_mode():
    compiled = pliant.compile(torch.inference_mode()(lambda x: x.data_ptr()), fullgraph=True)
    with pytest.raises(pliant.CaptureError, match="data_ptr"):
        compiled(randn(2))
    assert randn(2, grad=True).sin().grad_fn is not None


def test_distributions():
    def fn(mean, logits):
        normal = torch.distributions.Normal(mean, logits.exp())
        sample = normal.rsample()
        return normal.log_prob(sample), torch.distributions.Categorical(logits=logits).entropy()

    check(fn, *[(randn(n, 3, grad=True), randn(n, 3, grad=True)) for n in (4, 7, 2)])
