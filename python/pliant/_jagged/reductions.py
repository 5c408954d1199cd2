"""Reductions, softmax and cumsum. Over the ragged dimension they scatter each token to its row."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pliant._jagged.dispatch import Unsupported, rule
from pliant._jagged.rows import along, ops
from pliant._jagged.tensor import Jagged
from pliant._jagged.tokenwise import is_widened, learn_as_if_padded, pointwise, wrapped


def widened(x: Tensor) -> Tensor:
    return x.float() if x.dtype in (torch.float16, torch.bfloat16) else x


def flattened(x: Tensor, last: int) -> Tensor:
    """Always a copy, so that nothing depends on which sizes are 1."""
    return x.clone(memory_format=torch.contiguous_format).flatten(0, last)


class Segments:
    """A batch that is reduced over its ragged dimension, and maybe others.

    `x` has the tokens first and each result has the rows first. Both keep every other dimension.
    """

    def __init__(self, batch: Jagged, dims: list[int]) -> None:
        self.x, self.rows = batch.flat()
        self.owners = self.rows.owners(self.x.size(0))
        self.others = [d if d < batch.ragged else d - 1 for d in dims if d != batch.ragged]
        self.lengths = along(self.rows.sizes(), self.x.dim())

    def count(self) -> Tensor:
        count = self.lengths
        for d in self.others:
            count = count * self.x.size(d)
        return count

    def spread(self, by_row: Tensor) -> Tensor:
        return by_row.index_select(0, self.owners)

    def total(self, x: Tensor) -> Tensor:
        """In 64 bits, since a row may be long. `index_add` saves its operand, hence the copy."""
        x = x.to(torch.float64 if x.is_floating_point() else torch.int64, copy=True)
        x = x.sum(self.others, keepdim=True) if self.others else x
        return x.new_zeros(self.rows.count(), *x.shape[1:]).index_add(0, self.owners, x)

    def fold(self, x: Tensor, how: str, start: float) -> Tensor:
        for d in self.others:
            x = getattr(x, how)(d, keepdim=True)
        base = x.new_full((self.rows.count(), *x.shape[1:]), start)
        return base.scatter_reduce(0, along(self.owners, x.dim()).expand_as(x), x, how)

    def extreme(self, x: Tensor, largest: bool) -> Tensor:
        start = -math.inf if largest else math.inf
        start = start if x.is_floating_point() else limit(x.dtype, largest)
        return self.fold(widened(x), "amax" if largest else "amin", start).to(x.dtype)

    def shared_extreme(self, x: Tensor, largest: bool) -> Tensor:
        """As `extreme`, with the gradient shared evenly among all of a row's ties."""
        if not (x.requires_grad and torch.is_grad_enabled()):
            return self.extreme(x, largest)
        # One scatter, since each of several would share among its own ties alone.
        kept = [1 if d in self.others else x.size(d) for d in range(1, x.dim())]
        values = widened(x).movedim(self.others, list(range(1, len(self.others) + 1)))
        values = flattened(values, len(self.others))
        owners = self.owners[:, None].expand(-1, math.prod(x.size(d) for d in self.others))
        index = along(flattened(owners, 1), values.dim()).expand_as(values)
        # Torch counts the starting value among the ties, and NaN ties with nothing.
        base = values.new_full((self.rows.count(), *values.shape[1:]), math.nan)
        how = "amax" if largest else "amin"
        best = base.scatter_reduce(0, index, values, how, include_self=False)
        return best.view(self.rows.count(), *kept).to(x.dtype)

    def or_limit(self, best: Tensor, largest: bool) -> Tensor:
        """An empty row gives the dtype's limit, as in eager."""
        return best.masked_fill(self.lengths == 0, limit(best.dtype, largest))

    def position_of(self, largest: bool) -> Tensor:
        x, tokens = self.x.detach(), self.x.size(0)
        found = (x == self.spread(self.extreme(x, largest))) | (x != x)
        positions = torch.where(found, along(self.rows.positions(tokens), x.dim()), tokens)
        return self.fold(positions, "amin", tokens).masked_fill(self.lengths == 0, 0)

    def shift(self, x: Tensor) -> Tensor:
        """What to subtract before an exponential."""
        peak = self.extreme(x.detach(), True)
        return peak.masked_fill(peak.isinf(), 0)


def limit(dtype: torch.dtype, lowest: bool) -> float:
    if dtype is torch.bool:
        return not lowest
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min if lowest else info.max


def sum_type(x: Tensor) -> torch.dtype:
    return x.dtype if x.is_floating_point() else torch.int64


def asked_type(op: str, x: Jagged, dtype: torch.dtype | None) -> torch.dtype | None:
    """An op's `dtype` argument, as autocast leaves it."""
    return torch.float32 if dtype is None and is_widened(op, x.dense) else dtype


def real(s: Segments) -> Tensor:
    if not s.x.is_floating_point():
        raise RuntimeError(f"this reduction takes floating point values, not {s.x.dtype}")
    return s.x


def variance(s: Segments, unbiased: bool | None = None, correction: Any = None) -> Tensor:
    correction = (0 if unbiased is False else 1) if correction is None else correction
    x = real(s).double()
    if s.x.dtype is torch.float64:  # the mean of equal values must be exactly that value
        x = x - s.spread(s.shift(x))
    deviation = x - s.spread(s.total(x) / s.count())
    return s.total(deviation * deviation).div((s.count() - correction).clamp(min=0))


def standard_deviation(s: Segments, **options: Any) -> Tensor:
    return root(variance(s, **options), 2).to(s.x.dtype)


def root(x: Tensor, degree: float) -> Tensor:
    """With a gradient of 0 at 0, as the dense norms and deviations have."""
    result: Tensor = x.masked_fill(x == 0, 1) ** (1 / degree)
    return result.masked_fill(x == 0, 0 if degree > 0 else math.inf)


def product(s: Segments) -> Tensor:
    dtype = sum_type(s.x)
    result = s.fold(widened(s.x.to(dtype)), "prod", 1)
    stays_wide = s.x.is_cpu and torch.is_autocast_enabled("cpu")
    return result if stays_wide else result.to(dtype)


def with_position(s: Segments, largest: bool) -> tuple[Tensor, Tensor]:
    best = s.position_of(largest)
    chosen = along(s.rows.positions(s.x.size(0)), s.x.dim()) == s.spread(best)
    return s.or_limit(s.total(s.x.masked_fill(~chosen, 0)).to(s.x.dtype), largest), best


def log_sum_exp(s: Segments) -> Tensor:
    dtype = torch.result_type(s.x, 0.0)
    x = widened(s.x.to(dtype))
    shift = s.shift(x)
    return s.total((x - s.spread(shift)).exp()).log().add(shift).to(dtype)


def vector_norm(s: Segments, ord: float = 2) -> Tensor:
    x = real(s).abs()
    if math.isinf(ord):
        return s.shared_extreme(x, ord > 0).masked_fill(s.lengths == 0, 0)
    if ord == 0:
        return s.total(x != 0).to(x.dtype)
    wide = x.double()
    return root(s.total(root(wide, 1 / ord) if ord < 1 else wide**ord), ord).to(x.dtype)


def truth(s: Segments, found: Tensor) -> Tensor:
    return found.to(torch.uint8) if s.x.dtype is torch.uint8 else found


def without_nan(x: Tensor) -> Tensor:
    return x.masked_fill(x != x, 0)


OVER_ROWS: dict[str, Callable[..., Any]] = {
    "sum": lambda s: s.total(s.x).to(sum_type(s.x)),
    "nansum": lambda s: s.total(without_nan(s.x)).to(sum_type(s.x)),
    "mean": lambda s: (s.total(real(s)) / s.count()).to(s.x.dtype),
    "nanmean": lambda s: (s.total(without_nan(real(s))) / s.total(s.x == s.x)).to(s.x.dtype),
    "prod": product,
    "amax": lambda s: s.or_limit(s.shared_extreme(s.x, True), True),
    "amin": lambda s: s.or_limit(s.shared_extreme(s.x, False), False),
    "max": lambda s: torch.return_types.max(with_position(s, True)),
    "min": lambda s: torch.return_types.min(with_position(s, False)),
    "argmax": lambda s: s.position_of(True),
    "argmin": lambda s: s.position_of(False),
    "any": lambda s: truth(s, s.total(s.x != 0) > 0),
    "all": lambda s: truth(s, s.total(s.x == 0) == 0),
    "count_nonzero": lambda s: s.total(s.x != 0),
    "var": lambda s, **options: variance(s, **options).to(s.x.dtype),
    "std": standard_deviation,
    "logsumexp": log_sum_exp,
    "linalg_vector_norm": vector_norm,
}
PARAMETERS = {
    "var": ("dim", "unbiased", "keepdim"),
    "std": ("dim", "unbiased", "keepdim"),
    "linalg_vector_norm": ("ord", "dim", "keepdim"),
}


@rule(" ".join([*OVER_ROWS, "hash_tensor"]))
def reduce(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if name in ("max", "min") and any(
        isinstance(y, Tensor | Jagged) for y in [*args, *kwargs.values()]
    ):
        return pointwise(function, x, *args, **kwargs)
    if name in ("var", "std") and args and isinstance(args[0], bool):
        args = (None, *args)
    kwargs.update(zip(PARAMETERS.get(name, ("dim", "keepdim")), args, strict=False))
    given = kwargs.pop("dim", kwargs.pop("axis", None))
    is_list = isinstance(given, tuple | list)
    if given is None or (is_list and not given):
        keeps = kwargs.pop("keepdim", False)
        result = function(x.packed().dense, **kwargs)
        return result[(None,) * x.dim()] if keeps else result

    dims = sorted(x.wrap(d) for d in (given if is_list else [given]))
    keeps, inner = kwargs.get("keepdim", False), [d - 1 for d in dims if d > 0]
    if x.ragged not in dims:
        if dims[0] == 0:
            raise RuntimeError(f"{name}: rows of different lengths cannot be reduced together")
        ragged = x.ragged - (0 if keeps else sum(d < x.ragged for d in dims))
        return wrapped(x, function(x.muted(), dim=inner if is_list else inner[0], **kwargs), ragged)
    if dims[0] == 0:
        result = function(x.packed().dense, dim=inner, **kwargs)
        return result[None] if keeps else result

    if name not in OVER_ROWS or x.dense.is_complex():
        raise Unsupported
    kwargs.pop("keepdim", None)
    dtype = asked_type(name, x, kwargs.pop("dtype", None))
    result = OVER_ROWS[name](Segments(x if dtype is None else x.to(dtype), dims), **kwargs)

    def arranged(by_row: Tensor) -> Tensor:
        by_row = by_row.unsqueeze(x.ragged).to(dtype or by_row.dtype)
        return by_row if keeps else by_row.squeeze(dims)

    if isinstance(result, Tensor):
        return arranged(result)
    return type(result)([arranged(part) for part in result])


@rule("norm")
def norm(_: Any, x: Jagged, p: Any = 2, dim: Any = None, keepdim: bool = False, **rest: Any) -> Any:
    if p == "nuc" or rest.get("out") is not None:
        raise Unsupported
    order = 2 if p is None or p == "fro" else p
    return reduce(torch.linalg.vector_norm, x, order, dim, keepdim, dtype=rest.get("dtype"))


@rule("normalize")
def normalize(function: Any, x: Any, p: float, dim: Any, eps: float, out: Any) -> Any:
    if out is not None:
        raise Unsupported
    return x / x.norm(p, dim, keepdim=True).clamp_min(eps)


@rule("softmax log_softmax")
def softmax(function: Any, x: Jagged, dim: Any = None, dtype: Any = None, **_: Any) -> Jagged:
    if dim is None:
        raise Unsupported
    if x.wrap(dim) != x.ragged:
        return x.like(function(x.muted(), x.inner(dim), dtype=dtype))
    if function.__name__ == "softmax":
        learn_as_if_padded(x)
    dtype = asked_type(function.__name__, x, dtype)
    s = Segments(x if dtype is None else x.to(dtype), [x.ragged])
    shifted = widened(real(s)) - s.spread(widened(s.extreme(s.x.detach(), True)))
    weights = shifted.exp()
    total = s.total(weights).to(weights.dtype)
    if function.__name__ == "softmax":
        return x.unflat((weights / s.spread(total)).to(s.x.dtype))
    return x.unflat((shifted - s.spread(total.log())).to(s.x.dtype))


@rule("cumsum")
def cumsum(function: Any, x: Jagged, dim: int, dtype: Any = None) -> Jagged:
    if x.wrap(dim) != x.ragged:
        return x.like(function(x.dense, x.inner(dim), dtype=dtype))
    flat, rows = x.flat()
    flat = flat.to(asked_type("cumsum", x, dtype) or sum_type(flat))
    return x.unflat(ops._segment_cumsum(flat, rows.bounds(), False))
