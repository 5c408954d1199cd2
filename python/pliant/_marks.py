"""Marks on the dimensions of a tensor: ours, and those that ``torch._dynamo`` leaves."""

import operator
from typing import NamedTuple

from torch import Tensor

from pliant._errors import MarkError


class Mark(NamedTuple):
    dim: int
    is_static: bool = False
    low: int = 0
    high: int | None = None


def mark_dynamic(x: Tensor, dim: int, min: int = 0, max: int | None = None) -> None:
    """Let the size of a dimension vary between calls, from ``min`` to ``max`` inclusive.

    The sizes of arguments vary without this. Mark a parameter or a buffer that will be replaced by
    one of another size, or mark an argument to have a size outside the range raise ``ValueError``.
    """
    low, high = operator.index(min), None if max is None else operator.index(max)
    if low < 0 or (high is not None and high < low):
        raise ValueError(f"mark_dynamic needs 0 <= min <= max, but got min={min} and max={max}")
    mark = Mark(_wrap(x, dim), low=low, high=high)
    _check(x, mark, "x")
    _store(x, mark)


def mark_static(x: Tensor, dim: int) -> None:
    """Treat the size of a dimension as a constant. Each new size then costs a compile."""
    _store(x, Mark(_wrap(x, dim), is_static=True))


def read_marks(x: Tensor, name: str) -> list[Mark]:
    """The marks on a tensor, of which later ones win. Raises if a size is outside its range."""
    attributes = vars(x)
    marks = [Mark(dim, is_static=True) for dim in attributes.get("_dynamo_static_indices", ())]
    for kind in ("weak_dynamic", "dynamic", "unbacked", "strict_unbacked"):
        marks += [Mark(dim) for dim in attributes.get(f"_dynamo_{kind}_indices", ())]
    ours = [Mark(*fields) for fields in attributes.get("_pliant_marks", {}).values()]
    ranges = [(r.dim, r.min, r.max) for r in attributes.get("_dynamo_dynamic_range", ())]
    ranges += [(dim, *r) for dim, r in attributes.get("_dynamo_unbacked_bounds", {}).items()]
    theirs = [Mark(dim, low=low or 0, high=high) for dim, low, high in ranges]
    # Torch's ranges are about the marked tensor alone, so no trace keeps them.
    marks += [Mark(mark.dim) for mark in theirs] + ours
    for mark in _within(x, theirs + ours):
        _check(x, mark, name)
    return _within(x, marks)


def _within(x: Tensor, marks: list[Mark]) -> list[Mark]:
    return [m._replace(dim=m.dim % x.dim()) for m in marks if -x.dim() <= m.dim < x.dim()]


def _wrap(x: Tensor, dim: int) -> int:
    if not isinstance(x, Tensor):
        raise TypeError(f"only a tensor can be marked, but got {type(x).__name__}")
    if not -x.dim() <= operator.index(dim) < x.dim():
        raise IndexError(f"cannot mark dimension {dim} of a tensor with {x.dim()} dimensions")
    return dim % x.dim()


def _check(x: Tensor, mark: Mark, name: str) -> None:
    size = x.size(mark.dim)
    if size < mark.low or (mark.high is not None and size > mark.high):
        limits = f"min={mark.low}, max={mark.high}"
        raise MarkError(f"{name}.size({mark.dim}) is {size}, outside its marked range ({limits})")


def _store(x: Tensor, mark: Mark) -> None:
    # Plain data, so that a marked tensor is saved and loaded without pliant. The flag is the one
    # that torch sets, and is all that a call has to look for.
    marks = {**vars(x).get("_pliant_marks", {}), mark.dim: tuple(mark)}
    vars(x).update(_pliant_marks=marks, _has_dynamo_dim_marking=True)
