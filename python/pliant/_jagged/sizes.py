"""The ragged size, and the numbers that a program makes from it."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as nested

from pliant import _C
from pliant._jagged.dispatch import Rule, StandIn
from pliant._jagged.rows import Rows, require

ARITHMETIC = ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"]
COMPARISONS = ["eq", "ne", "lt", "le", "gt", "ge"]
TO_FLOAT = ("sqrt", "log", "log2", "log10", "log1p", "exp", "sin", "cos", "tanh")
TO_INT = ("floor", "ceil", "trunc", "round")


def not_one_number(use: str) -> NoReturn:
    message = f"{use} needs one number, and a ragged size differs from row to row"
    if torch.compiler.is_compiling():
        _C.refuse(message)
    raise RuntimeError(message)


def assumed_by_torch(name: str, other: int) -> bool | None:
    """Torch takes a ragged size to be at least 2, and to equal no number."""
    if name in ("eq", "ne"):
        return name == "ne"
    if other > (2 if name in ("lt", "ge") else 1):
        return None
    return name in ("gt", "ge")


class RaggedNumber(StandIn, torch.SymInt):
    """A number that differs from row to row: a ragged size, or what is `derived` from one.

    Only a SymInt may be part of a `torch.Size`.
    """

    stands_for = torch.SymInt

    def __init__(self, rows: Rows, derived: Tensor | None = None) -> None:
        self.rows, self.derived = rows, derived

    @property
    def node(self) -> Any:  # type: ignore[override]
        """Torch's own, for an op that is left to torch."""
        if self.derived is not None or torch.compiler.is_compiling():
            not_one_number("this op")
        return nested.get_tensor_symint(self.rows.source()).node

    def by_row(self) -> Tensor:
        """Its values. Eager cannot go on from here, so what eager assumes must now be true."""
        if self.derived is not None:
            return self.derived
        rows, sizes = self.rows, self.rows.sizes()
        for name, other, answer in rows.assumptions or ():
            holds = getattr(rows.on_host().sizes(), name)(other) == answer
            require(holds, lambda: disagreement(rows))
        rows.assumptions = None
        return sizes

    def beside(self, other: Any, op: str) -> Any:
        """Another number, ready to meet `by_row()`."""
        if type(other) is not RaggedNumber:
            return other
        if other.rows is not self.rows:
            self.rows.require_same(other.rows, op)
        return other.by_row()

    def combine(self, function: Callable[..., Any], other: Any, reflected: bool = False) -> Any:
        if not isinstance(other, int | float | RaggedNumber):
            return NotImplemented
        ours, theirs = self.by_row(), self.beside(other, function.__name__)
        is_real = theirs.is_floating_point() if theirs is not other else isinstance(other, float)
        is_root = function is operator.pow and theirs is other and not reflected and other < 0
        if is_real or is_root or function is operator.truediv:
            ours = ours.double()
        elif function is operator.pow and (reflected or theirs is not other):
            real = theirs ** ours.double() if reflected else ours.double() ** theirs
            if not ((real == real.round()) & (real.abs() < 2**53)).all():  # as `2 ** -n` is not
                return RaggedNumber(self.rows, real)
        result = function(theirs, ours) if reflected else function(ours, theirs)
        return RaggedNumber(self.rows, result.long() if result.dtype is torch.bool else result)

    def compare(self, name: str, other: Any) -> Any:
        """A program that eager can run gets eager's answer, and any other gets each row's."""
        if self.derived is None and name in ("eq", "ne") and is_size(other):
            return self.is_same_size(other) == (name == "eq")
        if self.derived is None and self.rows.assumptions is not None and isinstance(other, int):
            answer = assumed_by_torch(name, other)
            if answer is not None:
                self.rows.assumptions.append((name, other, answer))
                return answer
        return self.combine(getattr(operator, name), other)

    def is_same_size(self, other: Any) -> bool:
        if type(other) is not RaggedNumber:
            return bool(torch.SymInt(self.node) == other)
        if other.rows is self.rows:
            return True
        return torch.equal(self.rows.on_host().sizes(), other.rows.on_host().sizes())

    def through(self, name: str, *operands: Any) -> Any:
        """A builtin or a function of the `math` module, which the observer sends here."""
        if name in ("min", "max") and len(operands) > 1:
            pick = lowest if name == "min" else highest
            others = [x for x in operands if x is not self]
            return functools.reduce(lambda best, x: best.combine(pick, x), others, self)
        if name == "pow" and len(operands) == 2:
            real = self.through("float", self)
            return real ** operands[1] if operands[0] is self else operands[0] ** real
        by_row = self.by_row()
        if len(operands) == 1 and (name == "float" or name in TO_FLOAT):
            real = by_row.double()
            return RaggedNumber(self.rows, real if name == "float" else getattr(real, name)())
        if len(operands) == 1 and (name == "int" or name in TO_INT):
            whole = by_row if name == "int" else getattr(by_row, name)()
            return RaggedNumber(self.rows, whole.long())
        not_one_number(f"`{name}`")

    def rebuilt_by(self) -> tuple[Any, ...]:
        if self.derived is not None:
            _C.refuse("it keeps a number that differs from row to row")
        return nested.get_tensor_symint, self.rows.source()

    def __bool__(self) -> bool:
        if self.derived is None:
            return bool(self != 0)
        holds = (self.derived != 0).cpu()
        answer = bool(holds.all())
        require(holds == answer, lambda: disagreement(self.rows))
        return answer

    def __neg__(self) -> "RaggedNumber":
        return RaggedNumber(self.rows, -self.by_row())

    def __pos__(self) -> "RaggedNumber":
        return self

    def __abs__(self) -> "RaggedNumber":
        return RaggedNumber(self.rows, self.by_row().abs())

    def __index__(self) -> NoReturn:
        not_one_number("`int`")

    def __float__(self) -> NoReturn:
        not_one_number("`float`")

    __int__ = __index__

    def __hash__(self) -> int:
        return hash(self.node.nested_int())

    def __repr__(self) -> str:
        if torch.compiler.is_compiling():
            _C.refuse("it formats a ragged size")
        return str(self.node if self.derived is None else self.derived.tolist())


def is_size(x: Any) -> bool:
    """Whether this is a ragged size itself, ours or torch's."""
    if type(x) is RaggedNumber:
        return x.derived is None
    return type(x) is torch.SymInt and bool(x.node.is_nested_int())


def disagreement(rows: Rows) -> RuntimeError:
    return RuntimeError(
        f"a condition on the ragged size of {rows.origin} does not come out the same for all of "
        "its rows. Use torch.where to choose row by row."
    )


def lowest(ours: Tensor, theirs: Any) -> Tensor:
    return ours.clamp(max=theirs)


def highest(ours: Tensor, theirs: Any) -> Tensor:
    return ours.clamp(min=theirs)


def _arithmetic(name: str, reflected: bool) -> Rule:
    function = getattr(operator, f"__{name}__")
    return lambda self, other: self.combine(function, other, reflected)


def _comparison(name: str) -> Rule:
    return lambda self, other: self.compare(name, other)


def _rounding(name: str) -> Rule:
    return lambda self, *digits: self.through(name, self, *digits)


for _name in ARITHMETIC:
    setattr(RaggedNumber, f"__{_name}__", _arithmetic(_name, False))
    setattr(RaggedNumber, f"__r{_name}__", _arithmetic(_name, True))
for _name in COMPARISONS:
    setattr(RaggedNumber, f"__{_name}__", _comparison(_name))
for _name in TO_INT:
    setattr(RaggedNumber, f"__{_name}__", _rounding(_name))
