"""What a captured program holds in place of a jagged tensor, and of its ragged size."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as nested

from pliant import _C
from pliant._jagged.rows import Rows, ops

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the name of torch's function. A rule takes that function, and then its arguments."""


class Unsupported(NotImplementedError):
    """The layer has no rule for this use of an op, so it is left to torch."""


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    try:
        if name not in RULES:
            raise Unsupported
        return RULES[name](function, *args, **kwargs)
    except Unsupported:
        if torch.compiler.is_compiling():
            _C.refuse(f"this use of `{name}` on a jagged tensor is not compiled")
        raise


class StandIn:
    stands_for: ClassVar[type]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        return run(function, *args, **(kwargs or {}))

    def rebuilt_by(self) -> tuple[Any, ...]:
        """A function and its arguments, which give the real thing."""
        raise NotImplementedError


class Jagged(StandIn):
    """`dense` has every dimension but the batch, with all tokens along the ragged one."""

    stands_for = nested.NestedTensor
    is_nested, is_cpu, is_cuda, is_meta, is_sparse = True, True, False, False, False
    layout = torch.jagged

    def __init__(self, dense: Tensor, rows: Rows, ragged: int = 1) -> None:
        self.dense, self.rows, self.ragged = dense, rows, ragged

    def like(self, dense: Tensor, ragged: int | None = None) -> "Jagged":
        if dense is self.dense and ragged is None:
            return self
        return Jagged(dense, self.rows, self.ragged if ragged is None else ragged)

    def tokens(self) -> int:
        return self.dense.size(self.ragged - 1)

    def wrap(self, dim: int, extra: int = 0) -> int:
        rank = self.dim() + extra
        if not -rank <= dim < rank:
            raise IndexError(f"Dimension out of range (expected [{-rank}, {rank - 1}], got {dim})")
        return operator.index(dim % rank)

    def inner(self, dim: int) -> int:
        """A dimension that is neither the batch nor ragged, as one of `dense`."""
        if self.wrap(dim) in (0, self.ragged):
            raise Unsupported
        return self.wrap(dim) - 1

    def packed(self) -> "Jagged":
        """The same rows, with no token outside them."""
        if self.rows.is_tight(self.tokens()):
            return self
        rows, places = self.rows.packed()
        return Jagged(self.dense.index_select(self.ragged - 1, places), rows, self.ragged)

    def flat(self) -> tuple[Tensor, Rows]:
        """The tokens of the rows along the first dimension, and their rows."""
        x = self.packed()
        return x.dense.movedim(x.ragged - 1, 0), x.rows

    def unflat(self, flat: Tensor, ragged: int | None = None, rest: int = 0) -> "Jagged":
        """The inverse of `flat`, which puts `rest` outside the rows."""
        if not self.rows.is_tight(self.tokens()):
            blank = flat.new_full((self.tokens(), *flat.shape[1:]), rest)
            flat = blank.index_copy(0, self.rows.packed()[1], flat)
        ragged = self.ragged if ragged is None else ragged
        return Jagged(flat.movedim(0, ragged - 1), self.rows, ragged)

    def align(self, other: "Jagged", op: str) -> "Jagged":
        """The other batch, with its tokens where these are."""
        if other.rows is self.rows:
            return other
        self.rows.require_same(other.rows, op)
        same = (self.rows.offsets == other.rows.offsets).all() & (self.tokens() == other.tokens())
        if not same:
            return self.unflat(other.flat()[0], other.ragged, rest=1)
        return Jagged(other.dense, self.rows, other.ragged)

    def rebuilt_by(self) -> tuple[Any, ...]:
        rows = self.rows
        return to_nested, self.dense, rows.offsets, rows.lengths, self.ragged, rows.cache

    # What a nested tensor has besides its ops.

    def values(self) -> Tensor:
        return self.dense.view_as(self.dense)

    def offsets(self) -> Tensor:
        return self.rows.offsets

    def lengths(self) -> Tensor | None:
        return self.rows.lengths

    def dim(self) -> int:
        return self.dense.dim() + 1

    def size(self, dim: int | None = None) -> Any:
        sizes: list[Any] = [self.rows.count(), *self.dense.shape]
        sizes[self.ragged] = RaggedNumber(self.rows)
        return tuple(sizes) if dim is None else sizes[self.wrap(dim)]

    def numel(self) -> int:
        return self.packed().dense.numel()

    def is_floating_point(self) -> bool:
        return self.dense.is_floating_point()

    def is_contiguous(self) -> bool:
        return self.rows.lengths is None and self.dense.is_contiguous()

    def _get_max_seqlen(self) -> int:
        return self._extreme("max_seqlen", torch.max)

    def _get_min_seqlen(self) -> int:
        return self._extreme("min_seqlen", torch.min)

    def _extreme(self, key: str, pick: Callable[[Tensor], Tensor]) -> int:
        if key not in self.rows.cache:
            self.rows.cache[key] = torch.zeros(int(pick(self.rows.sizes())), 0)
        return self.rows.cache[key].size(0)

    ndim, shape = property(dim), property(size)
    _max_seqlen, _min_seqlen = property(_get_max_seqlen), property(_get_min_seqlen)
    _offsets, _lengths = property(offsets), property(lengths)
    _ragged_idx = property(lambda self: self.ragged)
    _values = property(lambda self: self.dense.detach())
    data = property(lambda self: self.like(self.dense.data))
    mT = property(lambda self: self.transpose(-2, -1))

    def __getitem__(self, key: Any) -> Any:
        return run(Tensor.__getitem__, self, key)

    def __len__(self) -> int:
        return self.rows.count()

    def __iter__(self) -> Iterator[Tensor]:
        rows: tuple[Tensor, ...] = self.unbind()
        return iter(rows)

    def __bool__(self) -> bool:
        return bool(self.packed().dense)

    def __repr__(self) -> str:
        _C.refuse("it formats a jagged tensor")

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "requires_grad"):
            return getattr(self.dense, name)
        if name not in RULES and (hasattr(nested.NestedTensor, name) or name[0] == "_"):
            _C.refuse(f"`.{name}` of a jagged tensor is not compiled")
        return functools.partial(run, getattr(Tensor, name), self)


class RaggedNumber(StandIn):
    """A number that differs from row to row: a ragged size, or arithmetic on one."""

    stands_for = torch.SymInt

    def __init__(self, rows: Rows, derived: Tensor | None = None) -> None:
        self.rows, self.derived = rows, derived

    def by_row(self) -> Tensor:
        return self.rows.sizes() if self.derived is None else self.derived

    def combine(self, function: Callable[..., Any], other: Any, reflected: bool) -> Any:
        if isinstance(other, Tensor | Jagged):
            return NotImplemented
        ours = self.by_row()
        if isinstance(other, RaggedNumber):
            self.rows.require_same(other.rows, function.__name__)
            other = other.by_row()
            is_real = other.is_floating_point()
        else:
            is_real = isinstance(other, float) or (function is operator.pow and other < 0)
        if is_real or function is operator.truediv:
            ours = ours.double()
        return RaggedNumber(self.rows, function(*((other, ours) if reflected else (ours, other))))

    def through(self, name: str) -> "RaggedNumber":
        """`float`, `int` or a function of the `math` module, which the observer sends here."""
        by_row = self.by_row()
        if name in ("float", "sqrt", "log", "log2", "exp"):
            real = by_row.double()
            return RaggedNumber(self.rows, real if name == "float" else getattr(real, name)())
        if name not in ("int", "floor", "ceil"):
            _C.refuse(f"`{name}` needs one number, and a ragged size differs from row to row")
        whole = by_row if name == "int" else getattr(by_row, name)()
        return RaggedNumber(self.rows, whole.long())

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, RaggedNumber):
            return False
        same = self.rows is other.rows and self.derived is other.derived
        return same or torch.equal(self.by_row(), other.by_row())

    def __repr__(self) -> str:
        _C.refuse("it formats a ragged size")

    def rebuilt_by(self) -> tuple[Any, ...]:
        if self.derived is not None:
            _C.refuse("it keeps a number that differs from row to row")
        rows = self.rows
        return nested.get_tensor_symint, rows.offsets if rows.lengths is None else rows.lengths


def _operator(name: str) -> Rule:
    function = getattr(Tensor, name)
    # Some are other functions under a second name, as `__rtruediv__` is `__rdiv__`.
    RULES.setdefault(function.__name__, lambda *args, **kwargs: RULES[name](*args, **kwargs))
    return lambda *args: run(function, *args)


def _arithmetic(function: Callable[..., Any], reflected: bool) -> Rule:
    return lambda self, other: self.combine(function, other, reflected)


ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow"]
OPERATORS = [
    *(
        f"__{form}{name}__"
        for name in [*ARITHMETIC, "and", "or", "xor", "lshift", "rshift"]
        for form in ("", "r", "i")
    ),
    *(
        f"__{name}__"
        for name in ["eq", "ne", "lt", "le", "gt", "ge", "neg", "pos", "abs", "invert"]
    ),
]
for _name in [*OPERATORS, "__matmul__", "__rmatmul__", "__setitem__"]:
    setattr(Jagged, _name, _operator(_name))
for _name in ARITHMETIC:
    setattr(RaggedNumber, f"__{_name}__", _arithmetic(getattr(operator, _name), False))
    setattr(RaggedNumber, f"__r{_name}__", _arithmetic(getattr(operator, _name), True))


def stand_in_for(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    ragged: int,
    cache: dict[str, Tensor],
    origin: str,
) -> Jagged:
    ops._check_rows(values, ragged - 1, offsets, lengths)
    return Jagged(values, Rows(offsets, lengths, cache, origin), ragged)


def to_nested(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, ragged: int, cache: dict[str, Tensor]
) -> Tensor:
    extremes = cache.get("min_seqlen"), cache.get("max_seqlen")
    with torch._C.DisableTorchFunctionSubclass(), torch.set_grad_enabled(values.requires_grad):
        dummy = nested._nt_view_dummy()
        return torch._nested_view_from_jagged(values, offsets, dummy, lengths, ragged, *extremes)
