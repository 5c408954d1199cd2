"""The model in tests/format/version1.pliant, which was written once and is never written again.

Its traces have every op that version 1 of the format has.
"""

import collections
import types

import torch
import torch.nn.functional as F
from torch import nn

Pair = collections.namedtuple("Pair", "low high")


def wave(*sizes):
    """Numbers that need no generator."""
    return (torch.arange(torch.Size(sizes).numel()) * 0.7).sin().view(sizes)


class Everything(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(wave(11, 8))
        self.linear = nn.Parameter(wave(8, 8) / 3)
        self.kernel = nn.Parameter(wave(2, 3, 3, 3))
        self.register_buffer("seen", torch.zeros(2))

    def forward(self, task, *args, **kwargs):
        return getattr(self, task)(*args, **kwargs)

    def text(self, ids, mask):
        x = (self.table[ids] @ self.linear).unflatten(-1, (2, 4)).transpose(1, 2)
        x = F.scaled_dot_product_attention(x, x, x, mask[:, None, None, :])
        return {"sum": (x.transpose(1, 2).flatten(2) * mask[..., None]).sum(1), 0: None}

    def picture(self, image, *, least):
        cells = F.max_pool2d(F.conv2d(image, self.kernel, padding=1), 2).flatten(2).mT
        kept = cells[cells.sum(-1) > least].sort(0).values
        return [kept, kept.size(0), Pair(least / 2, kept[:, :1])]

    def rows(self, x):
        heads = (x @ self.linear).unflatten(-1, (2, 4)).transpose(1, 2)
        y = F.scaled_dot_product_attention(heads, heads, heads).transpose(1, 2).flatten(2)
        return y, x.sum(1)

    def count(self, batch):
        x, (start, *_) = batch["x"], batch["bounds"]
        self.seen[1] += x.size(0)
        x[:, 0] = torch.arange(start, start + x.size(0))
        joined = torch.cat([x, x * torch.tensor([1.0, 2.0, 3.0])])
        sign = "positive" if x.sum() > 0 else "negative"
        return types.SimpleNamespace(joined=joined, sign=sign, x=x, table=self.table)


def calls(size):
    """The positional and keyword arguments of a call of each trace."""
    ids = torch.arange(size * (size + 2)).view(size, size + 2) % 11
    offsets = torch.arange(size + 1).cumsum(0)
    jagged = torch.nested.nested_tensor_from_jagged(wave(int(offsets[-1]), 8), offsets)
    return [
        (("text", ids, torch.arange(size + 2) <= torch.arange(size)[:, None]), {}),
        (("picture", wave(size, 3, 4 + size, 6)), {"least": size / 4}),
        (("rows", jagged), {}),
        (("count", {"x": wave(size, 3), "bounds": (size + 5, 1)}), {}),
        (("count", {"x": wave(size, 3), "bounds": (-size - 5, 1)}), {}),
    ]
