"""Matrix products and attention."""

from typing import Any

import torch
from torch import Tensor

from pliant._jagged.dispatch import Unsupported, rule
from pliant._jagged.rows import Rows, ops
from pliant._jagged.tensor import Jagged
from pliant._jagged.tokenwise import by_token, on_tokens


def cast(x: Tensor) -> Tensor:
    """As autocast treats the operands of a product."""
    kind = x.device.type
    casts = torch.is_autocast_enabled(kind) and x.is_floating_point()
    return x.to(torch.get_autocast_dtype(kind)) if casts and x.dtype is not torch.float64 else x


def stacked(x: Tensor, rows: Rows, heads: torch.Size) -> tuple[Tensor, Tensor]:
    """`[..., tokens, width]` as one matrix, in which each head has its own copy of the rows.

    Their offsets are on the host.
    """
    rows = rows.on_host()
    if not heads:
        return cast(x), rows.bounds()
    count, tokens = heads.numel(), x.size(-2)
    starts = (torch.arange(count, device="cpu")[:, None] * tokens + rows.starts()).flatten()
    bounds = torch.cat([starts, starts.new_full((1,), count * tokens)])
    return cast(x).expand(*heads, -1, -1).contiguous().view(count * tokens, x.size(-1)), bounds


def common_heads(a: torch.Size, b: torch.Size) -> torch.Size:
    """As `torch.broadcast_shapes`, which would ask whether each size is 1."""
    return (torch.empty(a) + torch.empty(b)).shape


def by_row_matrix(a: Jagged, b: Tensor) -> Jagged:
    """`[rows, ..., ragged, k] x [rows, ..., k, n]`"""
    x = a.packed()
    matrices = cast(b).expand(len(a), *b.shape[1:]).movedim(0, -3)
    heads = common_heads(x.dense.shape[:-2], matrices.shape[:-3])
    flat, bounds = stacked(x.dense, x.rows, heads)
    if heads:
        matrices = matrices.expand(*heads, -1, -1, -1).contiguous().flatten(0, -3)
    result = ops._segment_matmul(flat, bounds, matrices).view(*heads, x.tokens(), b.size(-1))
    return a.unflat(result.movedim(-2, 0))


def contract(a: Jagged, b: Jagged) -> Tensor:
    """`[rows, ..., m, ragged] x [rows, ..., ragged, n]`"""
    left, right = a.packed(), a.align(b, "matmul").packed()
    heads = common_heads(left.dense.shape[:-2], right.dense.shape[:-2])
    x, bounds = stacked(left.dense.mT, left.rows, heads)
    result: Tensor = ops._segment_outer(x, stacked(right.dense, left.rows, heads)[0], bounds)
    return torch.unflatten(result, 0, (*heads, len(a))).movedim(-3, 0).contiguous()


@rule("matmul bmm __matmul__")
def matmul(function: Any, a: Any, other: Any = None, mat2: Any = None) -> Any:
    b = mat2 if other is None else other
    if function.__name__ == "bmm" and (a.dim(), b.dim()) != (3, 3):
        raise RuntimeError(f"bmm takes two tensors of 3 dimensions, not {a.dim()} and {b.dim()}")
    if type(a) is not Jagged:
        if a.dim() == 1:
            return matmul(torch.matmul, b.mT, a)
        return matmul(torch.matmul, b.mT, a.mT).mT
    rank = a.dim()
    if type(b) is Jagged:
        if b.dim() == rank and a.ragged == b.ragged < rank - 2:
            return a.like(a.muted() @ a.align(b, "matmul").muted())
        if b.dim() == rank and (a.ragged, b.ragged) == (rank - 1, rank - 2):
            return contract(a, b)
        raise RuntimeError("matmul: the result would have two ragged dimensions, or mixes them")
    if a.ragged == rank - 1:
        raise RuntimeError("matmul: a ragged dimension cannot be contracted with a dense one")
    if b.dim() <= 2:
        return on_tokens(a, 1, lambda dense: dense @ b)
    if a.ragged < rank - 2:
        return a.like(a.muted() @ a.muted(by_token(a, b, rank)))
    if b.dim() > rank:
        raise Unsupported
    return by_row_matrix(a, b) if b.dim() == rank else on_tokens(a, 1, lambda dense: dense @ b)


@rule("__rmatmul__")
def reflected_matmul(function: Any, b: Any, a: Any) -> Any:
    return matmul(function, a, b)


def by_heads(x: Any) -> tuple[Tensor, Rows]:
    """`[tokens, heads, width]`, and its rows on the host. A dense operand's are equally long."""
    if type(x) is Jagged:
        if x.ragged != x.dim() - 2:
            raise RuntimeError("attention needs the dimension before the last to be the ragged one")
        flat, rows = x.flat()
    else:
        flat = x.movedim(-2, 1).flatten(0, 1)
        offsets = torch.arange(len(x) + 1, device="cpu") * x.size(-2)
        rows = Rows(offsets, None, {}, "a dense tensor", tight=True)
    return cast(flat if flat.dim() == 3 else flat[:, None]), rows.on_host()


def dropout_mask(queries: Rows, keys: Rows, q: Tensor, probability: float) -> Tensor:
    """Eager's draw: one for the `[heads, queries, keys]` weights of all rows, row after row."""
    if probability > 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {probability}")
    weights = int((queries.sizes() * keys.sizes()).sum()) * q.size(1)
    return torch.empty(weights, dtype=torch.bool, device=q.device).bernoulli_(1 - probability)


@rule("scaled_dot_product_attention")
def attention(
    _: Any,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    if attn_mask is not None or query.dim() not in (3, 4) or type(key) is not type(value):
        raise Unsupported
    if not query.dim() == key.dim() == value.dim():
        raise RuntimeError("attention needs a query, a key and a value of one rank")
    value = key.align(value, "scaled_dot_product_attention") if type(key) is Jagged else value
    (q, q_rows), (k, k_rows), (v, _) = by_heads(query), by_heads(key), by_heads(value)
    if not enable_gqa and q.size(1) != k.size(1) and k.size(1) != 1:
        raise RuntimeError(f"{q.size(1)} query heads and {k.size(1)} key heads need enable_gqa")
    kept = dropout_mask(q_rows, k_rows, q, dropout_p) if dropout_p > 0 else None
    bounds = q_rows.bounds(), k_rows.bounds()
    result = ops._segment_attention(q, k, v, *bounds, scale, is_causal, dropout_p, kept)[0]
    result = result if query.dim() == 4 else result[:, 0]
    if type(query) is Jagged:
        return query.unflat(result)
    return result.unflatten(0, (len(query), query.size(-2))).movedim(1, -2)
