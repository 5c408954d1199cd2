"""A backward and an optimizer's step inside the compiled function."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn, optim

import pliant
from harness import assert_same, check, randn

ROWS = (5, 9, 1, 4, 12, 3)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.LayerNorm(8), nn.Tanh(), nn.Linear(8, 3)).double()


def batches():
    return [(randn(n, 4).double(), torch.randint(3, (n,))) for n in ROWS]


def follows_eager(make_step, compiles, model=None, calls=None):
    """`make_step(model)` gives the step, and what to do between steps."""
    ours = model or network()
    theirs = copy.deepcopy(ours)
    (step, between), (eager, eager_between) = make_step(ours), make_step(theirs)
    compiled = pliant.compile(step, fullgraph=True)
    for seed, args in enumerate(calls or batches()):
        results = []
        for function in (compiled, eager):
            torch.manual_seed(seed)
            results.append(function(*args))
        assert_same(*results, 1e-9)
        assert_same(ours.state_dict(), theirs.state_dict(), 1e-9)
        assert_same(*([p.grad for p in m.parameters()] for m in (ours, theirs)), 1e-9)
        between()
        eager_between()
    stats = pliant.stats(compiled)
    assert (stats.eager_calls, stats.compiles) == (0, compiles), pliant.explain(compiled)
    return compiled


def usual_step(make_optimizer):
    def make_step(model):
        optimizer = make_optimizer(model.parameters())

        def step(x, y):
            optimizer.zero_grad()
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            optimizer.step()
            return loss

        return step, lambda: None

    return make_step


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda p: optim.SGD(p, 0.1),
        lambda p: optim.SGD(p, 0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
        lambda p: optim.Adam(p, 0.01, amsgrad=True),
        lambda p: optim.AdamW(p, 0.01),
        lambda p: optim.AdamW(p, 0.01, foreach=True),
        lambda p: optim.AdamW(p, 0.01, fused=True),
        optim.Adagrad,
        optim.Adadelta,
        optim.Adamax,
        optim.RMSprop,
    ],
)
def test_a_whole_step(make_optimizer):
    follows_eager(usual_step(make_optimizer), 2)  # the first has no gradients and no state yet


def test_a_schedule_clipping_dropout_and_running_statistics():
    def make_step(model):
        optimizer = optim.AdamW(model.parameters(), 0.05)
        schedule = optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

        def step(x, y):
            loss = F.cross_entropy(model(x), y)
            loss.backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
            return loss.item(), norm

        return step, schedule.step

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.3), network()).double()
    follows_eager(make_step, 2, model, [args for args in batches() if len(args[0]) > 1])


def test_gradients_accumulate_in_place_through_tied_weights():
    def make_step(model):
        def step(x, _):
            model(x).square().sum().backward()

        return step, lambda: None

    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)).double()
    model[2].weight = model[0].weight
    compiled = follows_eager(make_step, 2, model)
    gradient = model[0].weight.grad
    compiled(*batches()[0])
    assert model[0].weight.grad is gradient


def test_the_loss_keeps_a_history_that_is_spent():
    w = randn(3, grad=True)

    @pliant.compile(fullgraph=True)
    def step(x):
        loss = (w * x).sin().sum()
        loss.backward()
        return loss

    for rows in (2, 5):
        loss = step(randn(rows, 3))
        with pytest.raises(RuntimeError, match="a second time"):
            torch.autograd.grad(loss, w, allow_unused=True)


def test_a_gradient_penalty():
    def penalty(x, w, b):
        (slope,) = torch.autograd.grad((x @ w + b).tanh().sum(), x, create_graph=True)
        return slope.square().sum()

    check(
        penalty,
        *[(randn(n, 3, grad=True), randn(3, 2, grad=True), randn(2, grad=True)) for n in (4, 1, 7)],
    )


def test_the_gradient_of_a_leaf_that_is_made_inside():
    def force(x):
        x = x.detach().requires_grad_()
        (x[x > 0] ** 3).sum().backward()
        return -x.grad

    check(force, (randn(5),), (randn(1),), (randn(0),), (randn(9),))


def test_the_backward_of_a_function_is_captured_with_its_writes():
    class Reversed(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            result = gradient * ctx.saved_tensors[0]
            result.reshape(-1).neg_()
            return result

    def fn(x):
        y = Reversed.apply(x)
        return torch.autograd.grad(y.sum(), x)[0], y.detach()

    check(fn, (randn(2, 3, grad=True),), (randn(4, 2, grad=True),))


def test_a_hook_that_is_added_late_runs():
    w, seen = randn(3, grad=True), []
    step = pliant.compile(lambda x: (w * x).sum().backward())
    step(torch.ones(3))
    w.register_hook(lambda gradient: seen.append(gradient.tolist()))
    w.grad = None
    with pytest.warns(pliant.FallbackWarning, match="has hooks"):
        step(torch.full((3,), 2.0))
    assert seen == [[2, 2, 2]]


def test_a_backward_goes_on_into_the_callers_graph():
    step = pliant.compile(lambda x: x.square().sum().backward())
    step(randn(3, grad=True))
    leaf = torch.ones(2, requires_grad=True)
    with pytest.warns(pliant.FallbackWarning, match="history of an input"):
        step(leaf * 3)
    assert leaf.grad.tolist() == [18, 18]


def test_a_second_derivative_of_a_library_call_falls_back():
    def fn(x):
        (first,) = torch.autograd.grad(x.cumprod(0).sum(), x, create_graph=True)
        return torch.autograd.grad(first.square().sum() + x.sum(), x)[0]

    x = randn(4, grad=True)
    with pytest.warns(pliant.FallbackWarning, match="second derivative of aten::cumprod"):
        assert_same(pliant.compile(fn)(x), fn(x))


def test_a_cosine_schedule_and_a_gradient_scaler_inside():
    def make_step(model):
        optimizer, scaler = optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler("cpu")
        schedule = optim.lr_scheduler.CosineAnnealingLR(optimizer, 20)

        def step(x, y):
            optimizer.zero_grad()
            scaler.scale(F.cross_entropy(model(x), y)).backward()
            scaler.step(optimizer)
            scaler.update()
            schedule.step()

        return step, lambda: None

    compiled = follows_eager(make_step, 2)
    assert pliant.explain(compiled).count("captured because") == 1


def test_an_update_through_data():
    def make_step(model):
        def step(x, y):
            F.cross_entropy(model(x), y).backward()
            for p in model.parameters():
                p.data -= 0.1 * p.grad
                p.grad = None

        return step, lambda: None

    follows_eager(make_step, 1)


def test_a_gradient_by_torchs_own_node_has_eagers_strides():
    def fn(x, base):
        y = base.scatter_reduce(1, torch.zeros(x.shape, dtype=torch.long), x, "amax")
        return torch.autograd.grad(y.square().sum(), x)

    calls = [(randn(n, 3).t().requires_grad_(), randn(3, n)) for n in (4, 6)]
    assert not fn(*calls[0])[0].is_contiguous()
    check(fn, *calls)
