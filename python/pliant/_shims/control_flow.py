"""`cond`, loops, scans and `flex_attention`.

Eager has Dynamo trace the functions that such an operator is given, and then calls them from the
operator's plain implementation. A capture goes straight to that.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._C import DispatchKey
from torch._functorch.pyfunctorch import dispatch_functorch
from torch._higher_order_ops import utils
from torch._ops import HigherOrderOperator

from pliant import _C, _releases

PLAIN = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")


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
    torch.compile: compile_inside,
    **_releases.where_present(utils, "_hop_compile_and_call", call_plainly),
}
