"""Picking rows and tokens, and going to and from a padded tensor."""

from typing import Any

import torch
from torch import Tensor

from pliant import _C
from pliant._jagged.dispatch import StandIn, Unsupported, rule
from pliant._jagged.rows import Rows, require
from pliant._jagged.sizes import RaggedNumber
from pliant._jagged.tensor import Jagged
from pliant._jagged.tokenwise import wrapped


def row_of(x: Jagged, start: int, length: int) -> Tensor:
    return x.dense[(*[slice(None)] * (x.ragged - 1), slice(start, start + length))]


@rule("unbind")
def unbind(_: Any, x: Jagged, dim: int = 0) -> Any:
    if x.wrap(dim) > 0:
        return wrapped(x, x.dense.unbind(x.inner(dim)), x.ragged - (x.wrap(dim) < x.ragged))
    rows = x.rows.on_host()
    spans = zip(rows.starts().tolist(), rows.sizes().tolist(), strict=True)
    return tuple([row_of(x, start, length) for start, length in spans])


def places_in_rows(x: Jagged, rows: Any, positions: Any) -> Tensor:
    """Where the tokens at these positions of these rows are. The host tests its own indices."""
    is_on_host = positions.is_cpu and (type(rows) is slice or rows.is_cpu)
    spans = x.rows.on_host() if is_on_host else x.rows
    lengths = spans.sizes()[rows]
    positions = positions.to(lengths.device)
    inside = (positions >= -lengths) & (positions < lengths)

    def error() -> IndexError:
        row = torch.arange(len(x), device=lengths.device)[rows].expand(inside.shape)[~inside][0]
        return IndexError(f"an index is out of range for row {row}, of {spans.sizes()[row]} tokens")

    require(inside, error)
    places: Tensor = spans.starts()[rows].add(positions + lengths * (positions < 0))
    return places.to(x.dense.device, non_blocking=True)


def position_in_rows(x: Jagged, index: Any) -> Tensor:
    """An index into the ragged dimension, which may be made from a ragged size."""
    if type(index) is not RaggedNumber:
        return torch.scalar_tensor(index, dtype=torch.long, device="cpu")
    by_row: Tensor = RaggedNumber(x.rows).beside(index, "indexing")
    if by_row.is_floating_point():
        raise TypeError("an index into a jagged tensor must be an integer, not a float")
    return by_row


@rule("select")
def select(_: Any, x: Jagged, dim: int, index: int) -> Any:
    if x.wrap(dim) == 0:
        rows = x.rows.on_host()
        return row_of(x, int(rows.starts()[index]), int(rows.sizes()[index]))
    if x.wrap(dim) != x.ragged:
        return x.like(x.dense.select(x.inner(dim), index), x.ragged - (x.wrap(dim) < x.ragged))
    places = places_in_rows(x, slice(None), position_in_rows(x, index))
    return _C.gathered_view(x.dense.movedim(x.ragged - 1, 0), 0, places)


def gathered(x: Jagged, starts: Tensor, lengths: Tensor, step: int = 1) -> Jagged:
    """A view of these runs of tokens, which must not overlap."""
    rows = Rows.of_lengths(lengths, f"a part of {x.rows.origin}")
    dense = _C.gathered_view(x.dense, x.ragged - 1, rows.places_from(starts, step))
    return Jagged(dense, rows, x.ragged)


def copy_of_rows(x: Jagged, which: Tensor) -> Jagged:
    rows = Rows.of_lengths(x.rows.sizes()[which], f"a part of {x.rows.origin}")
    places = rows.places_from(x.rows.starts()[which])
    return Jagged(x.dense.index_select(x.ragged - 1, places), rows, x.ragged)


def is_all(key: Any) -> bool:
    return type(key) is slice and key.start is None and key.stop is None and key.step is None


def sliced(x: Jagged, dim: int, part: slice) -> Jagged:
    if is_all(part):
        return x
    if dim not in (0, x.ragged):
        return x.like(x.dense[(*[slice(None)] * (dim - 1), part)])
    if dim == 0 and part.step is None and x.rows.lengths is None:
        # Whole rows that follow each other are a view.
        lengths = x.rows.sizes()[part]
        start = int(x.rows.on_host().starts()[part][:1].sum())
        rows = Rows.of_lengths(lengths, f"a part of {x.rows.origin}")
        return Jagged(row_of(x, start, rows.end()), rows, x.ragged)
    if dim == 0:
        return gathered(x, x.rows.starts()[part], x.rows.sizes()[part])

    lengths, step = x.rows.sizes(), 1 if part.step is None else part.step
    if step <= 0:
        raise ValueError("step must be greater than zero")

    def bound(index: Any) -> Tensor:
        if type(index) is RaggedNumber:
            index = position_in_rows(x, index)
            return torch.where(index < 0, lengths + index, index).clamp(min=0).minimum(lengths)
        return (lengths + index).clamp(min=0) if index < 0 else lengths.clamp(max=index)

    first = bound(0 if part.start is None else part.start)
    last = lengths if part.stop is None else bound(part.stop)
    counts = ((last - first).clamp(min=0) + (step - 1)) // step
    return gathered(x, x.rows.starts() + first, counts, step)


@rule("narrow")
def narrow(_: Any, x: Jagged, dim: int, start: int, length: int) -> Jagged:
    if x.wrap(dim) > 0:
        return x.like(x.dense.narrow(x.inner(dim), start, length))
    x.rows.starts().narrow(0, start, length)  # raises if it does not fit
    start = start + len(x) if start < 0 else start
    return sliced(x, 0, slice(start, start + length))


def is_integers(index: Any) -> bool:
    return type(index) is not Jagged and isinstance(index, Tensor) and index.dtype is torch.long


@rule("__getitem__")
def get_item(_: Any, x: Any, key: Any) -> Any:
    if type(x) is not Jagged:  # a table, indexed by jagged ids
        if type(key) is not Jagged or key.dtype is torch.bool:
            raise Unsupported
        return key.unflat(x[key.flat()[0]])
    keys = list(key) if isinstance(key, tuple) else [key]
    if all(is_integers(k) and k.dim() > 0 for k in keys):
        if len(keys) == 1 and keys[0].dim() == 1:
            return copy_of_rows(x, keys[0])
        if len(keys) > 1 and x.ragged == 1:
            return x.dense[(places_in_rows(x, keys[0], keys[1]), *keys[2:])]
    return view_at(x, keys)


def view_at(x: Any, keys: Any) -> Any:
    """Indexing by numbers and slices."""
    if not all(k is None or k is ... or isinstance(k, int | slice | RaggedNumber) for k in keys):
        raise Unsupported
    if any(isinstance(k, bool) for k in keys):
        raise Unsupported
    left = x.dim() - sum(k is not None and k is not ... for k in keys)
    if left < 0:
        raise IndexError(f"too many indices for tensor of dimension {x.dim()}")
    dim = 0
    for i, k in enumerate(keys):
        if type(x) is not Jagged:
            return x[(*[slice(None)] * dim, *keys[i:])]
        if k is ...:
            dim += left
        elif isinstance(k, int | RaggedNumber):
            x = select(None, x, dim, k)
        else:
            x = x.unsqueeze(dim) if k is None else sliced(x, dim, k)
            dim += 1
    return x


@rule("__setitem__")
def set_item(_: Any, x: Any, key: Any, value: Any) -> None:
    keys = key if isinstance(key, tuple) else (key,)
    if type(x) is not Jagged:
        raise Unsupported
    if type(key) is Jagged and key.dtype is torch.bool and not isinstance(value, Tensor | Jagged):
        x.masked_fill_(key[(..., *[None] * (x.dim() - key.dim()))], value)
    elif all(is_integers(k) for k in keys):
        index_put(Tensor.index_put_, x, keys, torch.as_tensor(value, dtype=x.dtype))
    elif x.ragged == 1 and len(keys) == 2 and is_all(keys[0]) and type(keys[1]) is int:
        value = value.to(x.dtype) if isinstance(value, Tensor) else value
        x.dense[places_in_rows(x, keys[0], position_in_rows(x, keys[1]))] = value
    elif type(part := view_at(x, keys)) is not Jagged:
        part[...] = value
    elif isinstance(value, Tensor | StandIn):
        part.copy_(value)
    else:
        part.fill_(value)


@rule("index_put index_put_")
def index_put(function: Any, x: Any, indices: Any, values: Any, accumulate: bool = False) -> Any:
    if type(x) is not Jagged or len(indices) <= x.ragged or not all(map(is_integers, indices)):
        raise Unsupported
    inner = list(indices[1:])
    inner[x.ragged - 1] = places_in_rows(x, indices[0], indices[x.ragged])
    return x.like(function(x.dense, inner, values, accumulate))


@rule("masked_select")
def masked_select(_: Any, x: Any, mask: Any) -> Jagged:
    if type(x) is not Jagged or type(mask) is not Jagged or x.dim() != 2 or mask.dim() != 2:
        raise Unsupported
    mask = x.align(mask, "masked_select")
    rows = Rows.of_lengths(mask.sum(1), "a call of masked_select")
    return Jagged(x.flat()[0][mask.flat()[0]], rows)


@rule("flip")
def flip(_: Any, x: Any, *given: Any, dims: Any = None) -> Jagged:
    for dim in dims or (given[0] if isinstance(given[0], tuple | list) else given):
        if x.wrap(dim) != x.ragged:
            x = x.like(x.dense.flip(x.inner(dim)))
            continue
        flat, rows = x.flat()
        ends = rows.bounds()[1:].index_select(0, rows.owners(len(flat)))
        x = x.unflat(flat.index_select(0, ends - 1 - rows.positions(len(flat))))
    result: Jagged = x
    return result


@rule("to_padded_tensor nested_to_padded_tensor")
def to_padded(_: Any, x: Jagged, padding: float, output_size: Any = None) -> Tensor:
    if output_size is not None:
        width = output_size[x.ragged]
    else:  # as in eager, which does not search for the longest row
        longest = x.extreme("max_seqlen")
        width = x.tokens() if longest is None else longest
    flat, rows = x.flat()
    positions, cells = rows.positions(len(flat)), rows.count() * width
    # Tokens past the width go to one more cell, which is dropped.
    places = torch.where(positions < width, rows.owners(len(flat)) * width + positions, cells)
    padded = flat.new_full((cells + 1, *flat.shape[1:]), padding)
    padded = padded.index_copy(0, places, flat.clone())  # which autograd saves
    return torch.unflatten(padded[:-1], 0, (rows.count(), width)).movedim(1, x.ragged)
