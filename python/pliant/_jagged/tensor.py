"""What a captured program holds in place of a jagged tensor."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nested._internal import nested_tensor as nested

from pliant import _C
from pliant._jagged.dispatch import RULES, Rule, StandIn, Unsupported, run
from pliant._jagged.results import cache_extremes, to_nested
from pliant._jagged.rows import Rows, along, ops
from pliant._jagged.sizes import ARITHMETIC, COMPARISONS, RaggedNumber


class Jagged(StandIn):
    """`dense` has every dimension but the batch, with all tokens along the ragged one."""

    stands_for = nested.NestedTensor
    is_nested, is_meta, is_sparse = True, False, False
    layout = torch.jagged

    dense: Tensor
    rows: Rows
    ragged: int
    learnt: tuple[str, ...]  # the extreme lengths that eager would by now have added to its cache
    attributes: dict[str, Any]  # the program's own; for an input, the real tensor's `__dict__`
    is_input = False

    def __init__(
        self, dense: Tensor, rows: Rows, ragged: int = 1, learnt: tuple[str, ...] = ()
    ) -> None:
        self.note(dense=dense, rows=rows, ragged=ragged, learnt=learnt, attributes={})

    def note(self, **fields: Any) -> "Jagged":
        """Sets the layer's own fields. Plain assignment is the program's."""
        self.__dict__.update(fields)
        return self

    def like(self, dense: Tensor, ragged: int | None = None) -> "Jagged":
        if dense is self.dense and ragged is None:
            return self
        self.require_own_device(dense)
        return Jagged(dense, self.rows, self.ragged if ragged is None else ragged, self.learnt)

    def require_own_device(self, x: Tensor) -> None:
        """A move to another device is left to torch, which takes the offsets along."""
        if x.device != self.dense.device:
            raise Unsupported

    def tokens(self) -> int:
        return self.dense.size(self.ragged - 1)

    def is_tight(self) -> bool:
        return self.rows.is_tight(self.tokens())

    def follow_writes(self) -> None:
        self.rows.follow_writes(self.dense, self.ragged - 1)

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
        if self.is_tight():
            return self
        rows, places = self.rows.packed()
        return Jagged(self.dense.index_select(self.ragged - 1, places), rows, self.ragged)

    def flat(self) -> tuple[Tensor, Rows]:
        """The tokens of the rows along the first dimension, and their rows."""
        x = self.packed()
        return x.dense.movedim(x.ragged - 1, 0), x.rows

    def unflat(self, flat: Tensor, ragged: int | None = None, rest: int = 0) -> "Jagged":
        """The inverse of `flat`, which puts `rest` outside the rows."""
        if not self.is_tight():
            blank = flat.new_full((self.tokens(), *flat.shape[1:]), rest)
            flat = blank.index_copy(0, self.rows.packed()[1], flat)
        ragged = self.ragged if ragged is None else ragged
        return self.like(flat.movedim(0, ragged - 1), ragged)

    def in_rows(self) -> Tensor:
        """Whether each token is in a row, shaped to broadcast against `dense`."""
        inside = torch.zeros(self.tokens(), dtype=torch.bool, device=self.dense.device)
        inside = inside.index_fill(0, self.rows.packed()[1], True)
        return along(inside, self.dense.dim()).movedim(0, self.ragged - 1)

    def muted(self, operand: Tensor | None = None) -> Tensor:
        """`dense`, or an operand that broadcasts against it, for an op that runs on holes too.

        Such an op may have an infinite slope in a hole, whose zero gradient then turns into NaN.
        That is dropped here, before any sum over tokens.
        """
        x = self.dense if operand is None else operand
        if not (x.requires_grad and torch.is_grad_enabled()) or self.is_tight():
            return x
        if x.dim() == 0:  # which would count for more in type promotion once it has dimensions
            x = x.to(torch.result_type(self.dense, x))
        sizes = [self.tokens() if d == self.ragged else -1 for d in range(1, self.dim())]
        x = x[(None,) * (len(sizes) - x.dim())].expand(sizes)
        muted: Tensor = ops._mute_holes(x, self.in_rows())
        return muted

    def align(self, other: "Jagged", op: str) -> "Jagged":
        """The other batch, with its tokens where these are."""
        if other.rows is self.rows:
            return other
        self.require_own_device(other.dense)
        if other.rows.packs_to(self.rows):
            return other.packed()
        self.rows.require_same(other.rows, op)
        ours, theirs = self.rows.on_host(), other.rows.on_host()
        same = (ours.offsets == theirs.offsets).all() & (self.tokens() == other.tokens())
        if not same:
            return self.unflat(other.flat()[0], other.ragged, rest=1)
        return Jagged(other.dense, self.rows, other.ragged)

    def learn(self, key: str) -> None:
        """Eager caches an extreme length here, and `to_padded_tensor` shows that it has."""
        if key not in self.learnt:
            self.note(learnt=(*self.learnt, key))
            if self.is_input:
                _C.defer(cache_extremes, self, (key,))

    def extreme(self, key: str) -> int | None:
        """The longest or the shortest length, if eager has it cached."""
        if key in self.rows.cache:
            return self.rows.cache[key].size(0)
        if key not in self.learnt:
            return None
        sizes = self.rows.on_host().sizes()
        return int(F.pad(sizes, (0, 1)).max() if key == "max_seqlen" else sizes.min())

    def rebuilt_by(self) -> tuple[Any, ...]:
        rows = self.rows
        parts = self.dense, rows.offsets, rows.lengths, self.ragged
        return to_nested, *parts, rows.cache, self.learnt, self.attributes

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
        return torch.Size(sizes) if dim is None else sizes[self.wrap(dim)]

    def numel(self) -> int:
        """As in eager, tokens before the first offset and after the last count too."""
        self.follow_writes()
        return (self if self.rows.lengths is None else self.packed()).dense.numel()

    def is_floating_point(self) -> bool:
        return self.dense.is_floating_point()

    def is_contiguous(self) -> bool:
        return self.rows.lengths is None and self.dense.is_contiguous()

    def _get_max_seqlen(self) -> int | None:
        self.learn("max_seqlen")
        return self.extreme("max_seqlen")

    def _get_min_seqlen(self) -> int | None:
        self.learn("min_seqlen")
        return self.extreme("min_seqlen")

    ndim, shape = property(dim), property(size)
    _max_seqlen, _min_seqlen = property(_get_max_seqlen), property(_get_min_seqlen)
    _maybe_max_seqlen = property(lambda self: self.extreme("max_seqlen"))
    _maybe_min_seqlen = property(lambda self: self.extreme("min_seqlen"))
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
        self.follow_writes()
        return bool(self.packed().dense)

    def __repr__(self) -> str:
        _C.refuse("it formats a jagged tensor")

    def __getattr__(self, name: str) -> Any:
        if name in ("dtype", "device", "is_cpu", "is_cuda", "requires_grad"):
            return getattr(self.dense, name)
        is_torchs = name in TORCHS_ATTRIBUTES or hasattr(nested.NestedTensor, name)
        if is_torchs and name in RULES:
            return functools.partial(run, getattr(Tensor, name), self)
        if is_torchs:
            _C.refuse(f"`.{name}` of a jagged tensor is not compiled")
        if name not in self.attributes:
            raise AttributeError(f"'NestedTensor' object has no attribute '{name}'")
        return self.attributes[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad":
            self.dense.requires_grad = value
        elif is_reserved(name):
            _C.refuse(f"it sets `.{name}` of a jagged tensor")
        else:
            self.attributes[name] = value

    def __delattr__(self, name: str) -> None:
        _C.refuse(f"it deletes `.{name}` of a jagged tensor")


# A nested tensor has these in its `__dict__`, and the stand-in does not answer them.
TORCHS_ATTRIBUTES = ("_size", "_strides", "_metadata_cache", "_dynamo_propagated_dynamic_indices")
# The stand-in's own names, which would hide an attribute of the program's.
OWN_NAMES = tuple(
    name
    for name in (*Jagged.__annotations__, *dir(Jagged))
    if name[0] != "_" and not hasattr(nested.NestedTensor, name)
)


def is_reserved(name: str) -> bool:
    owners = Jagged, nested.NestedTensor
    return name in OWN_NAMES + TORCHS_ATTRIBUTES or any(hasattr(cls, name) for cls in owners)


def _operator(name: str) -> Rule:
    function = getattr(Tensor, name)
    # Some are other functions under a second name, as `__rtruediv__` is `__rdiv__`.
    RULES.setdefault(function.__name__, lambda *args, **kwargs: RULES[name](*args, **kwargs))
    return lambda *args: run(function, *args)


OPERATORS = [
    *(f"__{form}{op}__" for op in [*ARITHMETIC, "lshift", "rshift"] for form in ("", "r", "i")),
    *(f"__{op}__" for op in [*COMPARISONS, "neg", "pos", "abs", "invert"]),
]
for _name in [*OPERATORS, "__matmul__", "__rmatmul__", "__setitem__"]:
    setattr(Jagged, _name, _operator(_name))


def require_one_device(values: Tensor, offsets: Tensor, lengths: Tensor | None) -> None:
    if offsets.device != values.device or (lengths is not None and lengths.device != values.device):
        _C.refuse("the parts of a jagged tensor are on different devices")


def stand_in_for(
    values: Tensor,
    offsets: Tensor,
    lengths: Tensor | None,
    ragged: int,
    cache: dict[str, Tensor],
    origin: str,
) -> Jagged:
    require_one_device(values, offsets, lengths)
    rows = Rows(offsets, lengths, cache, origin)
    rows.check(values, ragged - 1)
    return Jagged(values, rows, ragged)


def stand_in_for_input(attributes: dict[str, Any], *parts: Any) -> Jagged:
    return stand_in_for(*parts).note(attributes=attributes, is_input=True)
