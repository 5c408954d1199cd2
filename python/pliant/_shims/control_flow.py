"""`cond`, loops, scans and `flex_attention`.

Eager has Dynamo trace the functions that such an operator is given, and then calls them from the
operator's plain implementation. A capture goes straight to that.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._functorch.pyfunctorch import dispatch_functorch
from torch._higher_order_ops import utils
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree

from pliant import _C, _releases

PLAIN = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")
SCAN_LEVELS = (7, 11, 16, 62)  # a trace for each: below 256 elements, below 4,096, and so on


def call_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    if torch._C._are_functorch_transforms_active():
        return dispatch_functorch(op, args, kwargs)
    if op.name() not in PLAIN or _C.has_watching_mode():
        _C.refuse(f"it calls the higher-order operator `{op.name()}`")
    if op.name() == "flex_attention" and torch._C._is_any_autocast_enabled():
        _C.refuse("it calls flex_attention under autocast")
    return op.py_kernels[DispatchKey.CompositeExplicitAutograd](*args, **kwargs)


def compilation_environment() -> Iterator[str]:
    yield "eager"


def compile_inside(model: Any = None, **options: Any) -> Any:
    """``torch.compile``. What it is given is part of this capture."""
    return (lambda function: function) if model is None else model


def call_plainly(function: Callable[..., Any], args: Any, kwargs: Any = None) -> Any:
    return function(*args, **(kwargs or {}))


def scan_in_pairs(
    operator: Callable[..., Any],
    leaves: Sequence[Tensor],
    dim: int = 0,
    additional_inputs: Any = (),
) -> Sequence[Tensor]:
    """Combines what `generic_associative_scan` does, without asking for the length or its parity.

    It halves a fixed number of times. For a short sequence the last levels have no elements.
    """

    def combine(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        return pytree.tree_leaves(operator(*earlier, *later, *additional_inputs))

    def merge(x: Tensor, evens: Tensor, odds: Tensor) -> Tensor:
        evens = torch.cat([x[:1], evens])
        odds = torch.cat([odds, evens[odds.size(0) :]])  # a spare one, if the length is odd
        return torch.stack([evens, odds], 1).flatten(0, 1).narrow(0, 0, x.size(0))

    def scan(items: Sequence[Tensor], levels: int) -> Sequence[Tensor]:
        if levels == 0:
            return items
        half = items[0].size(0) // 2
        pairs = [x.narrow(0, 0, 2 * half).unflatten(0, (half, 2)).unbind(1) for x in items]
        odds = scan(combine([p[0] for p in pairs], [p[1] for p in pairs]), levels - 1)
        later = [x[2::2] for x in items]
        evens = combine([x.narrow(0, 0, later[0].size(0)) for x in odds], later)
        return [merge(*parts) for parts in zip(items, evens, odds, strict=True)]

    length = leaves[0].size(dim)
    if dim != 0:
        _C.refuse("it calls generic_associative_scan itself")
    if length < 2:
        return leaves
    if not _C.is_symbolic(length):
        return scan(leaves, length.bit_length() - 1)
    return scan(leaves, next(levels for levels in SCAN_LEVELS if length < 2 << levels))


def warn_once(original: Any, warning_id: str, *args: Any, **kwargs: Any) -> None:
    """Eager's advice to compile `flex_attention` has been taken."""
    if original.__module__ != "torch.nn.attention.flex_attention":
        _C.refuse(f"it calls {original.__module__}, which warns only once")
    if (
        warning_id != "flex_attention_performance"
        and warning_id not in original.__globals__["_WARNINGS_SHOWN"]
    ):
        _C.warm_up("flex_attention warns")


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    HigherOrderOperator.__call__: call_operator,
    utils.setup_compilation_env: contextlib.contextmanager(compilation_environment),
    generic_associative_scan: scan_in_pairs,
    torch.compile: compile_inside,
    **_releases.where_present(utils, "_hop_compile_and_call", call_plainly),
}
