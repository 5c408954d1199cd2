"""Padded tokens are left out where that is proved harmless, and nowhere else."""

import contextlib
import math
import pickle
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import pliant
from harness import assert_call_matches, assert_same, check

WIDTH, HEADS = 32, 4


def fused(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None] != 0)


def causal(q, k, v, mask):
    steps = torch.arange(mask.size(1))
    return F.scaled_dot_product_attention(
        q, k, v, (mask[:, None, None] != 0) & (steps <= steps[:, None])
    )


def lowered(mask):
    return (mask[:, None, None] == 0) * torch.finfo().min


def fused_with_floats(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, lowered(mask))


def added(q, k, v, mask):
    return (q @ k.mT / 3 + lowered(mask)).softmax(-1) @ v


def filled(q, k, v, mask):
    return (q @ k.mT).masked_fill(mask[:, None, None] == 0, torch.finfo().min).softmax(-1) @ v


def with_dropout(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask[:, None, None] != 0, dropout_p=0.2)


ATTENTIONS = [fused, causal, fused_with_floats, added, filled, with_dropout]


class Layer(nn.Module):
    def __init__(self, attend, norm):
        super().__init__()
        self.attend, self.norms = attend, nn.ModuleList(norm(WIDTH, eps=1e-6) for _ in range(2))
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, WIDTH))

    def forward(self, x, mask):
        q, k, v = (t.unflatten(-1, (HEADS, -1)).transpose(1, 2) for t in self.qkv(x).chunk(3, -1))
        k = torch.cat([-k[..., 4:], k[..., :4]], -1)
        x = self.norms[0](x + self.out(self.attend(q, k, v, mask).transpose(1, 2).flatten(2)))
        return self.norms[1](x + self.mlp(x))


def mean(x, mask):
    weights = mask.unsqueeze(-1).to(x.dtype)
    return (x * weights).sum(1) / weights.sum(1).clamp(min=1e-9)


def first(x, mask):
    return x[:, 0].tanh()


def last_real(x, mask):
    return x[torch.arange(len(x)), (mask != 0).sum(1) - 1]


def greatest(x, mask):
    return x.masked_fill(mask[..., None] == 0, -9).amax(1)


def by_a_product(x, mask):
    return mask[:, None].to(x.dtype) @ x


def token_loss(x, mask):
    return F.cross_entropy(
        x.flatten(0, 1), torch.where(mask != 0, 3, -100).flatten(), reduction="sum"
    )


def everything(x, mask):
    return x


class Encoder(nn.Module):
    def __init__(self, attend=fused, pool=mean, norm=nn.LayerNorm):
        super().__init__()
        self.pool, self.layers = pool, nn.ModuleList(Layer(attend, norm) for _ in range(2))

    def forward(self, x, mask):
        for layer in self.layers:
            x = layer(x, mask)
        return self.pool(x, mask)


def prefix(*lengths):
    return (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()


def batch(mask, grad=False):
    return torch.randn(*mask.shape, WIDTH, requires_grad=grad), mask


MASKS = [prefix(20, 3, 9, 1), prefix(5, 31, 2).flip(1), prefix(7), prefix(1, 1), prefix(9, 9, 9)]
MASKS += [prefix(17, 0, 4, 0) * 3, prefix(6, 6) * 0, prefix(40, 30).cumsum(1) % 3, prefix(4)[:0]]


def account(compiled):
    found = re.search(r"padding:\n((?:    .*\n)+)", pliant.explain(compiled))
    return found[1] if found else ""


def tokens(compiled):
    """Computed, and given."""
    return tuple(map(int, re.search(r"so far (\d+) of (\d+)", account(compiled)).groups()))


def computed_by(compiled, model, args, tolerance=1e-4):
    before = tokens(compiled)[0] if account(compiled) else 0
    assert not assert_call_matches(compiled, model, args, tolerance)
    return tokens(compiled)[0] - before


@contextlib.contextmanager
def counting_eagers_nodes():
    names = []
    with torch.profiler.profile() as profile:
        yield names
    names += [e.name for e in profile.events() if e.name == "ReluBackward0"]


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("attend", ATTENTIONS)
def test_every_attention_runs_on_the_real_tokens_for_any_mask(attend, grad):
    model = Encoder(attend).requires_grad_(grad)
    masks = MASKS[:-1] if attend is with_dropout else MASKS  # torch asks whether that is empty
    compiled = check(model, *[batch(mask, grad) for mask in masks], tolerance=1e-4)
    # Until a mask may have broadcast it, the size of the batch has another name.
    assert re.search("left out of [78] products", account(compiled))
    assert computed_by(compiled, model, batch(MASKS[0], grad)) == 33
    if grad:
        with counting_eagers_nodes() as nodes:
            compiled(*batch(MASKS[0], grad)).square().sum().backward()
        assert not nodes


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("pool", [first, last_real, greatest, by_a_product, token_loss])
def test_every_way_to_pool(pool, grad):
    model = Encoder(pool=pool, norm=nn.RMSNorm).requires_grad_(grad)
    compiled = check(model, *[batch(mask, grad) for mask in MASKS[:-1]], tolerance=2e-4)
    assert computed_by(compiled, model, batch(MASKS[0], grad), 2e-4) == 33


def test_a_token_that_is_hidden_as_a_key_is_computed_if_it_is_read():
    model = Encoder(pool=first).requires_grad_(False)
    assert computed_by(pliant.compile(model), model, batch(MASKS[1])) == 38 + 2


def test_two_masks():
    model = Encoder(pool=everything).requires_grad_(False)

    def fn(x, mask, other):
        return mean(model(x, mask), other)

    compiled = pliant.compile(fn, fullgraph=True)
    assert computed_by(compiled, fn, (*batch(MASKS[0]), MASKS[0].flip(1))) == 20 + 6 + 18 + 2
    for other in (prefix(20), prefix(1, 1, 1, 1)):  # which broadcast
        assert computed_by(compiled, fn, (*batch(MASKS[0]), other)) == 80
    assert pliant.stats(compiled).captures == 1


def test_two_batches_in_one_call():
    model = Encoder()

    def fn(x, mask, y, other):
        return model(x, mask) @ model(y, other).T

    calls = [(*batch(a, True), *batch(b, True)) for a, b in (MASKS[:2], MASKS[1::-1])]
    compiled = check(fn, *calls, tolerance=1e-4)
    assert tokens(compiled) == (2 * (33 + 38), 2 * (80 + 93))


def test_torchs_own_encoder_in_training():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 64, 0.0, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def fn(x, mask):
        return mean(model(x, src_key_padding_mask=mask == 0), mask)

    compiled = check(fn, *[batch(mask, True) for mask in MASKS[:2]], tolerance=1e-4)
    assert tokens(compiled) == (33 + 38, 80 + 93)


def test_tokens_with_no_attention():
    mlp = nn.Sequential(nn.Linear(WIDTH, 90), nn.GELU(), nn.Linear(90, 7))
    compiled = check(
        lambda x, mask: mean(mlp(x), mask), *[batch(m, True) for m in MASKS], tolerance=1e-4
    )
    assert tokens(compiled)[0] < tokens(compiled)[1]


def test_bfloat16():
    model = Encoder().bfloat16().requires_grad_(False)
    x, mask = batch(MASKS[0])
    assert computed_by(pliant.compile(model), model, (x.bfloat16(), mask), 0.03) == 33


@pytest.mark.parametrize("attend", [fused, added])
@pytest.mark.parametrize("bad", [math.nan, math.inf, 1e30])
def test_a_wild_padded_row_spoils_its_sequence_as_in_eager(bad, attend):
    model = Encoder(attend).requires_grad_(False)
    compiled, (x, mask) = pliant.compile(model, fullgraph=True), batch(MASKS[0])
    assert computed_by(compiled, model, (x, mask)) == 33
    x[1, 7] = bad
    assert model(x, mask)[1].isnan().all()
    assert computed_by(compiled, model, (x, mask)) == 80
    assert pliant.stats(compiled).captures == 1


def test_a_weight_that_overflows_in_padded_rows_alone():
    layer = nn.Linear(WIDTH, 80).requires_grad_(False)

    def fn(x, mask):
        return mean(layer(x), mask)

    compiled, (x, mask) = pliant.compile(fn, fullgraph=True), batch(MASKS[0])
    x[..., 0] = (mask == 0) * 100
    assert computed_by(compiled, fn, (x, mask)) == 33
    layer.weight.numpy()[5, 0] = 1e37
    assert fn(x, mask).isnan().sum() == 3
    assert computed_by(compiled, fn, (x, mask)) == 80


def test_a_mask_that_only_lowers_scores_hides_nothing():
    model = Encoder(lambda q, k, v, mask: (q @ k.mT + lowered(mask) / 1e38).softmax(-1) @ v)
    assert computed_by(pliant.compile(model), model, batch(MASKS[0], True)) == 80


def test_the_sign_of_a_masked_zero_is_eagers():
    model = Encoder(pool=lambda x, mask: (x * mask[..., None]).signbit()).requires_grad_(False)
    compiled = check(model, batch(MASKS[0]), batch(MASKS[1]))
    assert "left out" not in account(compiled)


@pytest.mark.parametrize(
    ("pool", "cause"),
    [
        (everything, "a result shows them"),
        (lambda x, mask: x.mean(1), "read by reduce_add at .*test_padding.py"),
        (lambda x, mask: mean(x.roll(1, 1), mask), "they are read by"),
        (lambda x, mask: mean(x.atan(), mask), "no bound is known for atan"),
    ],
)
def test_explain_says_what_prevents_it(pool, cause):
    compiled = check(Encoder(pool=pool), batch(MASKS[0]), batch(MASKS[1]), tolerance=1e-4)
    assert re.search(f"are computed, since .*{cause}", account(compiled))


def test_layers_after_one_that_is_shown_are_packed():
    model = Encoder()

    def fn(x, mask):
        shown = model.layers[0](x, mask)
        return shown, mean(model.layers[1](shown, mask), mask)

    compiled = check(fn, batch(MASKS[0], True), batch(MASKS[1], True), tolerance=1e-4)
    assert "left out of 4 products" in account(compiled)


def test_weights_that_need_a_gradient_see_every_row():
    model = Encoder(pool=everything)
    calls = [(*batch(mask), mask.float().requires_grad_()) for mask in MASKS[:2]]
    compiled = check(lambda x, mask, w: mean(model(x, mask), w), *calls, tolerance=1e-4)
    assert "left out" not in account(compiled)


def test_zero_padding():
    model = Encoder(pool=everything)
    compiled = pickle.loads(pickle.dumps(pliant.compile(model, zero_padding=True)))
    for mask in MASKS:
        x, is_real = batch(mask, True)[0], mask[..., None] != 0
        got, want = compiled(x, mask), model(x, mask)
        assert_same(got, want.where(is_real, 0), 1e-4)
        for tangent in (torch.randn_like(x) * is_real, torch.randn_like(x)):
            slopes = [torch.autograd.grad(y, x, tangent, retain_graph=True) for y in (got, want)]
            assert_same(*slopes, 1e-4)
    assert "zeros in the results" in account(compiled)
    assert tokens(compiled)[0] < tokens(compiled)[1]
    assert pliant.stats(compiled).captures == 1


def gradients_of(function, model, args, finish):
    torch.manual_seed(3)
    return finish(function(*args), [args[0], *(p for p in model.parameters() if p.requires_grad)])


def with_a_nan(result, leaves):
    tangent = torch.ones_like(result)
    tangent[1, 2] = math.nan
    return torch.autograd.grad(result, leaves, tangent)


def second_order(result, leaves):
    (slope,) = torch.autograd.grad(result.sin().sum(), leaves[0], create_graph=True)
    return torch.autograd.grad(slope.square().sum(), leaves)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(
    ("attend", "finish"),
    [(fused, with_a_nan), (with_dropout, with_a_nan), (with_dropout, second_order)],
)
def test_a_backward_that_needs_the_padding_computes_it_after_all(attend, finish, frozen):
    model, args = Encoder(attend), batch(MASKS[0], True)
    model.layers[0].requires_grad_(not frozen)
    compiled = pliant.compile(model, fullgraph=True)
    with counting_eagers_nodes() as nodes:
        got = gradients_of(compiled, model, args, finish)
    assert_same(got, gradients_of(model, model, args, finish), 2e-4)
    assert nodes and tokens(compiled) == (33, 80)


def test_a_head_on_a_frozen_encoder():
    encoder, head = Encoder(pool=everything).requires_grad_(False), nn.Linear(WIDTH, 3)
    args = batch(MASKS[0])

    def fn(x, mask):
        return head(encoder(x, mask)[:, 0]).square().sum()

    compiled = pliant.compile(fn, fullgraph=True)
    for keeps_graph in (False, True):
        found = [
            torch.autograd.grad(f(*args), head.weight, create_graph=keeps_graph)
            for f in (compiled, fn)
        ]
        assert_same(*found, 1e-4)
    assert tokens(compiled) == (66, 160)


def test_checkpoints():
    class Checkpointed(Encoder):
        def forward(self, x, mask):
            for layer in self.layers:
                x = checkpoint(layer, x, mask, use_reentrant=False)
            return self.pool(x, mask)

    model = Checkpointed(with_dropout)
    compiled = check(model, *[batch(mask, True) for mask in MASKS[:3]], tolerance=1e-4)
    assert tokens(compiled) == (33 + 38 + 7, 80 + 93 + 7)
    args = batch(MASKS[0], True)
    assert_same(*[gradients_of(f, model, args, with_a_nan) for f in (compiled, model)], 2e-4)


def test_a_hook_sees_eagers_gradient():
    model, seen = Encoder(), []

    def fn(x, mask):
        x = model.layers[0](x, mask)
        x.register_hook(seen.append)
        return mean(model.layers[1](x, mask), mask)

    args = batch(MASKS[0], True)
    for function in (fn, pliant.compile(fn, fullgraph=True)):
        function(*args).square().sum().backward()
    assert_same(seen[1], seen[0], 1e-4)


def test_saved_tensor_hooks_are_given_every_row():
    model = Encoder()
    with torch.autograd.graph.save_on_cpu():
        compiled = check(model, batch(MASKS[0], True), batch(MASKS[1], True), tolerance=1e-4)
    assert "left out" not in account(compiled)


def test_a_view_of_one_token_may_lead_back_to_the_others():
    def beyond(x, mask):
        return x[:, 0].as_strided(x.shape, (x.size(1) * WIDTH, WIDTH, 1)).sum(1)

    model = Encoder(pool=beyond).requires_grad_(False)
    assert "left out" not in account(check(model, batch(MASKS[0]), batch(MASKS[1]), tolerance=1e-4))
