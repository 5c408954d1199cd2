"""The Python around torch's functional collectives, without its branches on sizes."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed._functional_collectives as collectives
from torch import Tensor

from pliant import _C
from pliant._releases import where_present

_C.add_distributed_class("awaited", collectives.AsyncCollectiveTensor)


def move_parts(x: Tensor, parts: int, source: int, target: int) -> Tensor:
    """Cuts one dimension into equal parts, and joins them along another."""
    if source % x.dim() == target % x.dim():
        return x
    each = x.size(source) // parts
    return torch.cat([x.narrow(source, i * each, each) for i in range(parts)], target)


def after_gather(x: Tensor, group_size: int, gather_dim: int) -> Tensor:
    return move_parts(x, group_size, 0, gather_dim)


def before_scatter(x: Tensor, group_size: int, narrow_dim: int, cat_dim: int) -> Tensor:
    return move_parts(x, group_size, narrow_dim, cat_dim)


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    collectives._maybe_wrap_tensor: lambda x: x,
    vars(collectives)["_maybe_view_chunk_cat"]: after_gather,
    **where_present(collectives, "_chunk_or_narrow_cat", before_scatter),
}
