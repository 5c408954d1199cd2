"""Which Python state the kernel of a custom operator could read. It runs unobserved."""

import dis
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch._library.custom_ops import OPDEFS, CustomOpDef
from torch._ops import OpOverloadPacket

# Torch's own operators and ours, whose Python kernels read none of the program's state.
_TORCHS_OWN = (
    "aten",
    "pliant",
    "prims",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "_dtensor",
)
_STATELESS_PACKAGES = ("torch", "numpy", "builtins", "math", "operator", "_operator", "itertools")
_CONSTANTS = (bool, int, float, complex, str, bytes, type(None), torch.dtype, torch.device)
_REFLECTIVE = {"globals", "vars", "eval", "exec", "__import__", "ops"}


def _name_of(op: Any) -> str:
    op = op._opoverload if isinstance(op, CustomOpDef) else op
    return str(op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name)


def has_python_kernel(op: Any) -> bool:
    """Whether a call of an operator, or of any overload of a packet, may run the user's Python."""
    space, _, name = _name_of(op).partition("::")
    if space in _TORCHS_OWN:
        return False
    prefixes = (f"{space}/{name}/", f"{space}/{name}.")
    keys = [key for key in list(torch.library._impls) if key.startswith(prefixes)]
    return not all(key.endswith("/Meta") or _is_taken_apart(key) for key in keys)


def _is_taken_apart(key: str) -> bool:
    """Whether a capture runs this kernel as part of the program, and so observes it."""
    space, name, dispatch_key = key.split("/")
    others = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return dispatch_key in ("CompositeImplicitAutograd", "") and not any(
        has_kernel(f"{space}::{name}", other) for other in others
    )


def _is_stateless(module_name: str | None) -> bool:
    return (module_name or "").partition(".")[0] in _STATELESS_PACKAGES


def _names_in(code: CodeType) -> Iterator[str]:
    """An import counts as a reflective name, since it can bring in anything."""
    yield from code.co_names
    if any(step.opname == "IMPORT_NAME" for step in dis.get_instructions(code)):
        yield "__import__"
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _contents(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is empty
            continue


def may_read(op: Any, changed: list[Any]) -> bool:
    """False only if the kernel is made of functions and constants, and none of the namespaces and
    cells in which it finds those is among the objects that have changed."""
    definition = OPDEFS.get(_name_of(op))
    if definition is None:
        return True
    changed_ids, seen = set(map(id, changed)), set()
    pending: list[Any] = [*definition._backend_fns.values(), definition._setup_context_fn]
    while pending:
        value = pending.pop()
        if id(value) in seen or type(value) in _CONSTANTS:
            continue
        seen.add(id(value))
        if type(value) in (tuple, frozenset):
            pending += value
        elif isinstance(value, ModuleType):
            if not _is_stateless(value.__name__):
                return True
        elif isinstance(value, type | BuiltinFunctionType):
            is_bound = not isinstance(getattr(value, "__self__", None), ModuleType | type | None)
            if is_bound or not _is_stateless(value.__module__):
                return True
        elif not isinstance(value, FunctionType):
            return True
        elif _is_stateless(value.__globals__.get("__name__")):  # it may wrap one of the user's
            pending += [x for x in _contents(value) if isinstance(x, FunctionType)]
        else:
            names = set(_names_in(value.__code__))
            homes = [value, vars(value), value.__globals__, *(value.__closure__ or ())]
            if names & _REFLECTIVE or vars(value) or changed_ids.intersection(map(id, homes)):
                return True
            pending += [value.__globals__[name] for name in names if name in value.__globals__]
            pending += [*_contents(value), *(value.__defaults__ or ())]
            pending += (value.__kwdefaults__ or {}).values()
    return False
