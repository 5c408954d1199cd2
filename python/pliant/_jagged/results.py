"""From dense tensors back to a real nested one."""

from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as nested
from torch.nested._internal import ops as torchs_ops

from pliant import _C


def to_nested(
    values: Any,
    offsets: Tensor,
    lengths: Tensor | None,
    ragged: int,
    cache: dict[str, Tensor],
    learnt: tuple[str, ...],
    attributes: dict[str, Any],
    is_shared: bool = True,
) -> Tensor:
    """A tensor of its own, as the result of an op is in eager, unless another shows its values.

    Then it is a view, so that a write to either joins the history of both.
    """
    result: Any
    with torch._C.DisableTorchFunctionSubclass():
        if is_shared and (values._is_view() or values._use_count() > 1):
            extremes = cache.get("min_seqlen"), cache.get("max_seqlen")
            with torch.set_grad_enabled(values.requires_grad or torch.is_grad_enabled()):
                result = torch._nested_view_from_jagged(
                    values, offsets, nested._nt_view_dummy(), lengths, ragged, *extremes
                )
        else:
            options = {"lengths": lengths, "_ragged_idx": ragged, "_metadata_cache": dict(cache)}
            is_leaf = values.requires_grad and values.is_leaf
            result = nested.NestedTensor(values.detach(), offsets, requires_grad=is_leaf, **options)
            _C.take_history(result, values.detach() if is_leaf else values)
    cache_extremes(result, learnt)
    vars(result).update(attributes)
    return result  # type: ignore[no-any-return]


def cache_extremes(x: Any, keys: tuple[str, ...]) -> None:
    for key in keys:
        if len(x._offsets) > 1:
            getattr(x, f"_get_{key}")()


def new_empty_strided(x: Any, size: Any, stride: Any, **options: Any) -> Tensor:
    """Autograd needs this, and torch lacks it, for the gradient of a write to a view of `x`."""
    if tuple(size) != x._size:
        raise NotImplementedError("new_empty_strided of a jagged tensor must keep its sizes")
    values = x._values.new_empty_strided(x._values.shape, stride[1:], dtype=options.get("dtype"))
    return nested.NestedTensor(values, **torchs_ops.extract_kwargs(x))


torchs_ops.JAGGED_OPS_TABLE.setdefault(torch.ops.aten.new_empty_strided.default, new_empty_strided)
