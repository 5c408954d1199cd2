"""What a capture runs in place of the functions that every jagged constructor ends in."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal import nested_tensor as nested

from pliant._jagged.rows import Rows
from pliant._jagged.tensor import Jagged, require_one_device, stand_in_for

ORIGIN = "a jagged tensor that the function builds"


def extremes(shortest: int | None, longest: int | None) -> dict[str, Tensor]:
    """Torch keeps each as the size of an empty tensor."""
    given = {"min_seqlen": shortest, "max_seqlen": longest}
    return {key: torch.zeros(n, 0) for key, n in given.items() if n is not None}


def view(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    ragged_idx: int = 1,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Jagged:
    cache = extremes(min_seqlen, max_seqlen)
    return stand_in_for(values.view_as(values), offsets, lengths, ragged_idx, cache, ORIGIN)


def view_without_lengths(values: Tensor, offsets: Tensor, *args: Any, **kwargs: Any) -> Jagged:
    return view(values, offsets, None, *args, **kwargs)


def from_jagged(
    values: Tensor,
    offsets: Tensor | None = None,
    lengths: Tensor | None = None,
    jagged_dim: int | None = None,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
) -> Jagged:
    if offsets is None:
        if lengths is None:
            raise RuntimeError("nested_tensor_from_jagged needs offsets or lengths")
        offsets, lengths = F.pad(lengths.cumsum(0), (1, 0)), None
    if jagged_dim is not None and jagged_dim < 1:
        raise ValueError(f"Expected jagged_dim >=1, but got {jagged_dim}.")
    return view(values, offsets, lengths, int(jagged_dim or 1), min_seqlen, max_seqlen)


def from_list(
    tensors: list[Tensor], offsets: Tensor | None, dtype: Any = None, device: Any = None
) -> tuple[Jagged, Tensor]:
    if len({(x.dtype, x.dim()) for x in tensors}) != 1 or tensors[0].dim() == 0:
        raise RuntimeError(
            "a jagged tensor is made of tensors of one dtype and of one rank above 0"
        )
    # The first dimension is ragged unless another is, so equal lengths need no guard.
    first = tensors[0]
    differing = [
        d for d in range(1, first.dim()) if any(x.size(d) != first.size(d) for x in tensors)
    ]
    dim = differing[0] if differing else 0
    values = torch.cat(tensors, dim).to(dtype=dtype, device=device)
    lengths = [x.size(dim) for x in tensors]
    if offsets is not None:
        return view(values, offsets, None, dim + 1, min(lengths), max(lengths)), offsets
    ends = [0]
    for length in lengths:
        ends.append(ends[-1] + length)
    offsets = torch.stack([torch.scalar_tensor(n, dtype=torch.long, device="cpu") for n in ends])
    rows = Rows(offsets, None, extremes(min(lengths), max(lengths)), ORIGIN, tight=True)
    rows = rows.uploaded(values.device)
    return Jagged(values, rows, dim + 1), rows.offsets


def from_spans(tensor: Tensor, starts: Tensor, lengths: Tensor) -> tuple[Jagged, Tensor, Any]:
    """`torch.nested.narrow`. As in eager, rows that follow each other get no lengths."""
    count, width = tensor.size(0), tensor.size(1)
    limits = int(lengths.min()), int(lengths.max())
    lengths = lengths.expand(count)
    begins = starts.expand(count) + width * torch.arange(count, device=tensor.device)
    offsets = torch.cat([begins, begins[-1:] + lengths[-1:]])
    values = tensor.view(count * width, *tensor.shape[2:])
    gaps = (lengths[1:-1] != width).any() | (offsets[2:-2] - offsets[1:-3] != width).any()
    # Torch leaves out this second test, and then gives rows other than those asked for.
    gaps = gaps | (offsets[1:] - offsets[:-1] != lengths).any()
    if gaps | (offsets[0] + lengths[0] != width):
        return view(values, offsets, lengths, 1, *limits), offsets, lengths
    values = values[int(offsets[0]) : int(offsets[-1])]
    return view(values, offsets - offsets[0], None, 1, *limits), offsets, None


def from_padded(
    padded: Tensor,
    offsets: Tensor,
    ragged_idx: int = 1,
    min_seqlen: int | None = None,
    max_seqlen: int | None = None,
    sum_S: int | None = None,
) -> Jagged:
    require_one_device(padded, offsets, None)
    rows = Rows(offsets, None, extremes(min_seqlen, max_seqlen), ORIGIN)
    tokens = rows.end() if sum_S is None else sum_S
    rows.check(torch.empty(tokens, 0), 0)
    flat = padded.movedim(ragged_idx, 1)[rows.owners(tokens), rows.positions(tokens)]
    return Jagged(flat.movedim(0, ragged_idx - 1), rows, ragged_idx)


def from_parts(
    values: Tensor, offsets: Tensor, *, lengths: Tensor | None = None, **options: Any
) -> Any:
    """`NestedTensor(...)`, which gives a tensor with no history."""
    cache, ragged = options.get("_metadata_cache") or {}, int(options.get("_ragged_idx", 1))
    batch = stand_in_for(values.detach(), offsets, lengths, ragged, cache, ORIGIN)
    return batch.requires_grad_(options.get("requires_grad", False))


SHIMS: dict[Any, Any] = {
    nested.NestedTensor: from_parts,
    torch.nested.nested_tensor_from_jagged: from_jagged,
    nested.nested_view_from_values_offsets: view_without_lengths,
    nested.nested_view_from_values_offsets_lengths: view,
    nested.jagged_from_list: from_list,
    nested.jagged_from_tensor_and_lengths: from_spans,
    nested.nested_from_padded: from_padded,
}
