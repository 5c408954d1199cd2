"""Each kind of jagged op, and batches to give it."""

import math

import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged as from_jagged

WIDTH = 4
TABLE = torch.linspace(-1, 1, 10 * WIDTH, dtype=torch.float64).view(10, WIDTH).sin()


def batch(lengths, kind="plain"):
    """A batch of `[rows, ragged, WIDTH]`, and the leaf that it is a view of."""
    lengths = torch.tensor(lengths, dtype=torch.long)
    room = lengths + 2 * (kind == "holes")
    offsets = F.pad(room.cumsum(0), (1, 0)) + (kind == "slack")
    leaf = torch.randn(offsets[-1] + 2 * (kind == "slack"), WIDTH, dtype=torch.float64)
    leaf.requires_grad_()
    if kind == "transposed":
        return from_jagged(leaf.t().contiguous(), offsets, jagged_dim=2).transpose(1, 2), leaf
    offsets = offsets.int() if kind == "int32" else offsets
    return from_jagged(leaf, offsets, lengths if kind == "holes" else None), leaf


def heads(x, count=2):
    return x.unflatten(-1, (count, -1)).transpose(1, 2)


def attend(x, w, **options):
    q, k, v = torch.cat([x, x.sin(), x * 2], -1).chunk(3, -1)
    return F.scaled_dot_product_attention(heads(q), heads(k), heads(v), **options)


def written(x, w):
    y = x * 2
    y[..., 1:3] = 0.5
    y += w[:, :1]
    return y.relu_()


# Each takes a batch and a `[rows, WIDTH, WIDTH]` tensor. The reference is the same function on a
# dense batch of one row.
ANY_LENGTH = {
    "pointwise": lambda x, w: torch.where(x > 0, x.exp(), 2 - x) * TABLE[0],
    "by_row": lambda x, w: w[:, :1] / (x.square() + 1),
    "size": lambda x, w: (
        x * x.size(1),
        x * (x.shape[1] + 1) ** -0.5,
        x / math.sqrt(x.size(1) + 1),
        w * x.size(1),
    ),
    "norms": lambda x, w: (
        F.layer_norm(x, [WIDTH], TABLE[0]),
        F.rms_norm(x, [WIDTH]),
        F.normalize(x, dim=-1),
    ),
    "linear": lambda x, w: (F.linear(x, TABLE, TABLE[:, 0]), x @ TABLE.t(), x @ TABLE[0]),
    "embedding": lambda x, w: F.embedding((x[..., 0].abs() * 3).long() % 10, TABLE) * x,
    "split": lambda x, w: (*x.split([1, 3], -1), torch.stack(x.unbind(2), 2), F.pad(x, (1, 0))),
    "reshape": lambda x, w: (
        x.reshape(x.size(0), -1, 2, 2).permute(0, 3, 1, 2).unsqueeze(1).flatten(1, 2)
    ),
    "sum": lambda x, w: (x.sum(1), x.sum((1, 2), keepdim=True), x.sum(-1), x.mT.sum(2)),
    "counts": lambda x, w: ((x > 0).sum(1), (x > 0).any(1), (x > 0).all(1), x.prod(1)),
    "softmax": lambda x, w: (x.softmax(1), F.log_softmax(x, 1), x.softmax(-1), x.mT.softmax(-1)),
    "cumsum": lambda x, w: (x.cumsum(1), x.cumsum(2), x.flip(1)),
    "slices": lambda x, w: (x[:, 1:], x[:, -2:, 0], x[:, :3:2]),
    "cat": lambda x, w: torch.cat([x, x[:, 1:] * 2], 1),
    "matmul": lambda x, w: (x @ w, w @ x.mT, heads(x) @ w[:, None, :2]),
    "contraction": lambda x, w: (x.mT @ x.sin(), heads(x).mT @ heads(x.cos())),
    "attention": attend,
    "causal": lambda x, w: attend(x, w, is_causal=True, scale=0.3),
    "grouped": lambda x, w: F.scaled_dot_product_attention(
        heads(x), *[heads(x[..., :2], 1)] * 2, enable_gqa=True
    ),
    "loss": lambda x, w: F.huber_loss(x, x.sin(), reduction="none"),
    "written": written,
}
NOT_EMPTY = {
    "mean": lambda x, w: (x.mean(1), x - x.mean(1, keepdim=True), x.var(1, correction=0)),
    "extremes": lambda x, w: (x.amax(1), x.amin((1, 2)), x.max(1), x.argmax(1), x.argmin(1)),
    "logsumexp": lambda x, w: (x.logsumexp(1), x.norm(dim=1), x.norm(1, 1)),
    "select": lambda x, w: (x[:, -1], x[:, 0, 1:]),
    "cross": lambda x, w: F.scaled_dot_product_attention(heads(x[:, 1:]), *[heads(x)] * 2),
    "dense_query": lambda x, w: F.scaled_dot_product_attention(heads(w), *[heads(x)] * 2),
}
OPS = ANY_LENGTH | NOT_EMPTY
