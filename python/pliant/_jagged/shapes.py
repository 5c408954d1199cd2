"""Views and joins of a jagged batch."""

from typing import Any

import torch
from torch import Tensor

from pliant._jagged.dispatch import Unsupported, rule
from pliant._jagged.rows import Rows
from pliant._jagged.sizes import RaggedNumber
from pliant._jagged.tensor import Jagged
from pliant._jagged.tokenwise import by_token, wrapped


def listed(sizes: tuple[Any, ...]) -> list[Any]:
    return list(sizes[0] if len(sizes) == 1 and isinstance(sizes[0], tuple | list) else sizes)


@rule("permute")
def permute(_: Any, x: Jagged, *order: Any, dims: Any = None) -> Jagged:
    wanted = [x.wrap(d) for d in listed(order) or dims]
    if wanted[0] != 0:
        raise Unsupported
    return x.like(x.dense.permute([d - 1 for d in wanted[1:]]), wanted.index(x.ragged))


@rule("transpose swapaxes swapdims")
def transpose(function: Any, x: Jagged, dim0: int, dim1: int) -> Any:
    order = list(range(x.dim()))
    order[x.wrap(dim0)], order[x.wrap(dim1)] = x.wrap(dim1), x.wrap(dim0)
    return permute(function, x, order)


@rule("movedim moveaxis")
def movedim(function: Any, x: Jagged, source: Any, destination: Any) -> Any:
    if not isinstance(source, int):
        raise Unsupported
    order = [d for d in range(x.dim()) if d != x.wrap(source)]
    order.insert(x.wrap(destination), x.wrap(source))
    return permute(function, x, order)


@rule("unsqueeze")
def unsqueeze(_: Any, x: Jagged, dim: int) -> Jagged:
    dim = x.wrap(dim, 1)
    if dim == 0:
        raise Unsupported
    return x.like(x.dense.unsqueeze(dim - 1), x.ragged + (dim <= x.ragged))


@rule("squeeze")
def squeeze(_: Any, x: Jagged, dim: Any = None) -> Jagged:
    if not isinstance(dim, int):
        raise Unsupported
    dense = x.dense.squeeze(x.inner(dim))
    return x.like(dense, x.ragged - (dense.dim() < x.dense.dim() and x.wrap(dim) < x.ragged))


@rule("unflatten")
def unflatten(_: Any, x: Jagged, dim: int, sizes: Any) -> Jagged:
    added = len(sizes) - 1 if x.wrap(dim) < x.ragged else 0
    return x.like(x.dense.unflatten(x.inner(dim), sizes), x.ragged + added)


@rule("flatten")
def flatten(_: Any, x: Jagged, start_dim: int = 0, end_dim: int = -1) -> Jagged:
    first, last = x.inner(start_dim), x.inner(end_dim)
    if first < x.ragged - 1 < last:
        raise Unsupported
    return x.like(x.dense.flatten(first, last), x.ragged - (last - first) * (last < x.ragged - 1))


def dense_sizes(x: Jagged, sizes: list[Any], op: str) -> tuple[list[Any], int]:
    """Sizes for the whole batch as sizes for its dense tensor, and which is ragged among them."""
    named = [d for d, n in enumerate(sizes) if type(n) is RaggedNumber]
    ragged = named[0] if named else x.ragged
    if named and sizes[ragged].rows is not x.rows:
        x.rows.require_same(sizes[ragged].rows, op)
    keeps = len(sizes) > ragged > 0 and (
        sizes[ragged].derived is None if named else sizes[ragged] == -1
    )
    if len(named) > 1 or not keeps or (sizes[0] != -1 and sizes[0] != x.rows.count()):
        raise RuntimeError(f"{op}: a jagged tensor must keep its batch and its ragged dimension")
    return [x.tokens() if d == ragged else n for d, n in enumerate(sizes)][1:], ragged


@rule("view reshape")
def reshape(function: Any, x: Jagged, *given: Any, shape: Any = None) -> Jagged:
    if given and isinstance(given[0], torch.dtype):
        raise Unsupported
    sizes, ragged = dense_sizes(x, listed(given) or list(shape), function.__name__)
    # Each side of the ragged dimension keeps its elements, even when there are no tokens.
    own = x.dense.shape
    before = torch.empty(own[: x.ragged - 1]).view(sizes[: ragged - 1]).shape
    after = torch.empty(own[x.ragged :]).view(sizes[ragged:]).shape
    return x.like(function(x.dense, (*before, x.tokens(), *after)), ragged)


@rule("expand broadcast_to")
def expand(_: Any, x: Any, *given: Any, size: Any = None) -> Jagged:
    sizes = listed(given) or list(size)
    if type(x) is not Jagged or len(sizes) != x.dim():
        raise Unsupported
    return x.like(x.dense.expand(dense_sizes(x, sizes, "expand")[0]))


@rule("view_as reshape_as expand_as")
def like_another(function: Any, x: Any, other: Any) -> Any:
    if type(x) is Jagged:
        return getattr(x, function.__name__.removesuffix("_as"))(other.shape)
    if function.__name__ != "expand_as":
        raise Unsupported
    return other.like(by_token(other, x, other.dim()).expand_as(other.dense))


@rule("split split_with_sizes chunk")
def split(function: Any, x: Jagged, *args: Any, dim: int = 0, **kwargs: Any) -> Any:
    pieces, dim = [*args, *kwargs.values()][0], args[1] if len(args) > 1 else dim
    if x.wrap(dim) > 0:
        return wrapped(x, tuple(function(x.dense, pieces, x.inner(dim))))
    parts, start = [], 0
    for part in function(x.rows.starts(), pieces, 0):
        parts.append(x[start : start + len(part)])
        start += len(part)
    return tuple(parts)


def same_kind(tensors: Any, op: str) -> Jagged:
    first: Jagged = tensors[0]
    if any(type(x) is not Jagged for x in tensors):
        raise Unsupported
    if any((x.dim(), x.ragged) != (first.dim(), first.ragged) for x in tensors):
        raise RuntimeError(f"{op}: the jagged tensors differ in rank or in their ragged dimension")
    return first


@rule("cat concat concatenate")
def cat(_: Any, tensors: Any, dim: int = 0) -> Jagged:
    first = same_kind(tensors, "cat")
    if first.wrap(dim) not in (0, first.ragged):
        return first.like(
            torch.cat([first.align(x, "cat").dense for x in tensors], first.inner(dim))
        )
    parts = [x.flat() for x in tensors]
    flat = torch.cat([tokens for tokens, _ in parts])
    lengths = [rows.sizes() for _, rows in parts]
    if first.wrap(dim) == 0:
        joined = Rows.of_lengths(torch.cat(lengths), "a call of cat")
    else:
        joined = Rows.of_lengths(torch.stack(lengths).sum(0), "a call of cat")
        places: list[Tensor] = []
        starts = joined.starts()
        for tokens, rows in parts:
            count = len(tokens)
            places.append(starts.index_select(0, rows.owners(count)) + rows.positions(count))
            starts = starts + rows.sizes()
        flat = torch.zeros_like(flat).index_copy(0, torch.cat(places), flat)
    return Jagged(flat.movedim(0, first.ragged - 1), joined, first.ragged)


@rule("stack")
def stack(function: Any, tensors: Any, dim: int = 0) -> Any:
    same_kind(tensors, "stack")
    return cat(function, [x.unsqueeze(dim) for x in tensors], dim)
