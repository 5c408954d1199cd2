"""Seeded random programs of views, writes, reductions, products and draws, at sizes down to 0."""

import random
import re
import warnings

import torch
import torch.nn.functional as F

import pliant
from harness import assert_call_matches, assert_same, gradients, tensors, twin

SIZES = [0, 1, 1, 2, 3, 5, 9, 20]
MODES = [torch.enable_grad, torch.no_grad, torch.inference_mode]
# All that may keep a call of one of these from a plan. Each is in docs/limits.md.
LIMITS = "overlaps what it reads|through expand or unfold|input whose elements share|as_strided"
# Each statement takes matrices `a` and `b` and gives a matrix.
STATEMENTS = [
    "{a} + {b}",
    "{a} * {b}.sin()",
    "torch.where({a} > 0, {a}, {b} * k)",
    "torch.maximum({a}, {b}) - n",
    "{a}.tanh() * 2",
    "{a}.t()",
    "{a}[1:]",
    "{a}[:, ::2]",
    "{a}[:n, -n:]",
    "{a}[:, :1]",
    "{a}[n][None] * 2",
    "{a}[:, n : n + 2].cos()",
    "{a}.flip({d})",
    "{a}.contiguous()",
    "{a}.clone()",
    "{a}.detach()",
    "{a}.reshape(1, -1)",
    "{a}.reshape({a}.size(1), {a}.size(0))",
    "{a}.sum({d}, keepdim=True)",
    "{a} - {a}.mean({d}, keepdim=True)",
    "{a}.amax({d}, keepdim=True)",
    "{a}.softmax({d})",
    "{a}.cumsum({d})",
    "{a} @ {a}.t()",
    "torch.cat([{a}, {a} * 2], {d})",
    "torch.stack([{a}, {a}.cos()], {d}).sum({d})",
    "{a}[:1].expand(3, -1) * 1",
    "{a}[torch.arange({a}.size(0), device={a}.device) // 2]",
    "{a}[{a} > 0][None]",
    "{a}.diagonal()[:, None]",
    "F.pad({a}, (1, 2))",
    "{a}.tril()",
    "{a}[{a}[:, :1].sum(1) > 0]",
    "{a}.index_add({d}, torch.arange({a}.size({d}), device={a}.device) // 2, {a}.sin())",
    "{a}.gather({d}, ({a} > 0).long() * ({a}.size({d}) - 1))",
    "{a}.index_put_(({a} > 0,), {a}[{a} > 0] * k)",
    "{a}.mul_(0.5)",
    "{a}.add_({b}.sum())",
    "{a}[:1].copy_({b}.mean())",
    "{a}[:, 1:].neg_()",
    "{a}.masked_fill_({a} < 0, k)",
    "{a}[:, n:].add_(1)",
    "{a}[::2].mul_({b}.mean())",
    "{a}.index_add_({d}, torch.arange({a}.size({d}), device={a}.device) // 2, {a}.sin())",
    "{a}.index_fill_({d}, torch.arange({a}.size({d}), device={a}.device)[::2], k)",
    "{a}.slice_scatter({a}[1:] * 2, 0, 1)",
    "{a}.roll(n, {d})",
    "{a}.sort(dim={d}, stable=True).values",
    "{a}.max({d}, keepdim=True).values",
    "{a}.logsumexp({d}, keepdim=True)",
    "{a}.norm(dim={d}, keepdim=True)",
    "{a}.unfold({d}, 2, 1).sum(-1)",
    "torch.broadcast_tensors({a}, {b})[0]",
    "F.layer_norm({a}, {a}.shape[-1:], eps=0.1)",
    "F.gelu(F.linear({a}, {b}))",
    "F.scaled_dot_product_attention({a}[None, None], *[{b}[None, None]] * 2)[0, 0]",
    "F.scaled_dot_product_attention(*[{a}[None, None]] * 3, is_causal=True)[0, 0]",
    "F.conv1d({a}[None], {b}[None, :, :1])[0]",
    "F.dropout({a}, k)",
    "{a} + torch.rand_like({b})",
    "({a} * 4).long().remainder(3).to({a}.dtype)",
    "torch.logical_and({a} > 0, {b}.sum()) * {a}",
    "{a} if {b}.sum() > 0.01 else -{a}",
]


def program(rng):
    names, lines = ["x", "y"], ["def fn(x, y, n, k):"]
    for i in range(rng.randint(2, 7)):
        a, b = rng.choice(names[-3:]), rng.choice(names)
        lines.append(f"    v{i} = " + rng.choice(STATEMENTS).format(a=a, b=b, d=rng.randint(0, 1)))
        names.append(f"v{i}")
    return "\n".join([*lines, f"    return {names[-1]}, {rng.choice(names)}"])


def matrix(rng, shape, grad):
    rows, columns = shape
    layout = rng.choice(["plain"] * 4 + ["transposed", "stepped"])
    x = torch.randn(rows, columns, dtype=torch.float64)
    if layout == "transposed":
        x = x.t().contiguous().t()
    if layout == "stepped":
        x = x.repeat_interleave(2, 1)[:, ::2]
    return x.requires_grad_(grad)


def arguments(rng, grad, sizes):
    shape = [rng.choice(sizes) for _ in range(2)]
    other = [rng.choice([size, size, size, 1]) for size in shape]
    return matrix(rng, shape, grad), matrix(rng, other, False), rng.randint(-2, 4), rng.random()


def eager_can_run(fn, args):
    """A program may write to a leaf, or to what its own backward needs."""
    try:
        ours = twin(args)
        gradients(fn(*ours), tensors(ours))
    except (RuntimeError, IndexError):
        return False
    return True


def side_effects(fn, args):
    """What the harness does not compare: versions, identities, and memory around the inputs."""
    args = twin(args)
    torch.manual_seed(1)
    seen = tensors([args, fn(*args)])
    memory = [x.detach().new_empty(0).set_(x.untyped_storage()) for x in seen[:2]]
    written = [x._version > 0 for x in seen[:2] if x.numel()]
    return memory, written, [[x is y for y in seen] for x in seen if x.numel()]


def check_program(seed, device="cpu", sizes=SIZES):
    rng = random.Random(seed)
    source, scope = program(rng), {"torch": torch, "F": F}
    exec(source, scope)
    print(source)
    grad, mode = rng.choice([(True, torch.enable_grad)] * 2 + [(False, m) for m in MODES])
    compiled, raised = pliant.compile(scope["fn"]), 0
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(5):
            args = arguments(rng, grad, sizes)
            print([(x.shape, x.stride()) for x in args[:2]], args[2:])
            # On a GPU, a bad index would end the process.
            if (grad or device != "cpu") and not eager_can_run(scope["fn"], args):
                continue
            args = twin(args, device)
            fn, ours = mode()(scope["fn"]), mode()(lambda *args: compiled(*args))
            if assert_call_matches(ours, fn, args):
                raised += 1
            else:
                assert_same(side_effects(ours, args), side_effects(fn, args))
    causes = [str(w.message) for w in caught if w.category is pliant.FallbackWarning]
    assert all(re.search(LIMITS, cause) for cause in causes), causes
    assert causes or pliant.stats(compiled).eager_calls == raised
