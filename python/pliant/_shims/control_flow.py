"""`cond`, loops, scans and `flex_attention`.

Eager has Dynamo trace the functions that such an operator is given, and then calls them from the
operator's plain implementation. A capture goes straight to that.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import DispatchKey
from torch._functorch.pyfunctorch import dispatch_functorch
from torch._higher_order_ops import utils
from torch._higher_order_ops.associative_scan import generic_associative_scan
from torch._higher_order_ops.while_loop import while_loop_op
from torch._ops import HigherOrderOperator
from torch.utils import _pytree as pytree

from pliant import _C, _releases

PLAIN = ("cond", "while_loop", "scan", "associative_scan", "map_impl", "flex_attention")
INERT = (int, float, str, torch.dtype, torch.device, torch.Size, ModuleType, BuiltinFunctionType)
SCAN_LEVELS = (7, 11, 16, 62)  # a trace for each: below 256 elements, below 4,096, and so on


def call_operator(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    name = op.name()
    if torch._C._are_functorch_transforms_active():
        if name in PLAIN:  # its rule counts on Dynamo to make operands of what a closure holds
            _C.refuse(f"it calls `{name}` under a transform of torch.func")
        return dispatch_functorch(op, args, kwargs)
    if name not in PLAIN or _C.has_watching_mode():
        _C.refuse(f"it calls the higher-order operator `{name}`")
    plain = op.py_kernels[DispatchKey.CompositeExplicitAutograd]
    if name == "flex_attention":
        if torch._C._is_any_autocast_enabled():
            _C.refuse("it calls flex_attention under autocast")
        return plain(*args, **kwargs)
    # What a function that never runs would have used gets a gradient of zeros.
    may_skip = name in ("cond", "while_loop") and torch.is_grad_enabled()
    if may_skip and any(may_hold_gradients(x) for x in args if callable(x)):
        _C.refuse(f"a function of `{name}` may use what needs a gradient, and is no operand")
    return as_one_node(call_flat(name, plain, args, kwargs), args)


def call_flat(name: str, plain: Any, args: Any, kwargs: Any) -> Any:
    """These implementations give leaves, to which Dynamo gives the structure of a turn's result."""
    if name == "associative_scan":
        return pytree.tree_unflatten(plain(*args, **kwargs), args[0].keywords["spec"])
    if name != "scan":
        return plain(*args, **kwargs)
    specs = []

    def turn(*operands: Any) -> list[Any]:
        leaves, spec = pytree.tree_flatten(args[0](*operands))
        specs.append(spec)
        return leaves

    leaves = plain(turn, *args[1:], **kwargs)
    return pytree.tree_unflatten(leaves, specs[0])


def may_hold_gradients(value: Any, depth: int = 4) -> bool:
    if isinstance(value, Tensor):
        return value.requires_grad
    if isinstance(value, nn.Module):
        return any(x.requires_grad for x in value.parameters())
    if not isinstance(value, FunctionType):
        return not (value is None or isinstance(value, INERT))
    code, names = value.__code__, value.__globals__
    if depth == 0 or any(isinstance(x, CodeType) for x in code.co_consts):
        return True
    held = [cell.cell_contents for cell in value.__closure__ or ()]
    held += [names[name] for name in code.co_names if name in names]
    return any(may_hold_gradients(x, depth - 1) for x in (*held, *(value.__defaults__ or ())))


def as_one_node(results: Any, operands: Any) -> Any:
    """In eager each result leads back to all operands, which get zeros where others get None."""
    if not torch.is_grad_enabled():
        return results
    leaves = pytree.tree_leaves((results, operands))
    tied = [x for x in leaves if isinstance(x, Tensor) and x.requires_grad]
    if not tied:
        return results
    zero = torch.stack([x.unsqueeze(0)[:0].sum().real.float() for x in tied]).sum()

    def tie(result: Tensor) -> Tensor:
        is_differentiable = result.is_floating_point() or result.is_complex()
        return result - zero.to(result.dtype) if is_differentiable else result

    return pytree.tree_map_only(Tensor, tie, results)


def while_loop(cond_fn: Any, body_fn: Any, carried_inputs: Any) -> Any:
    if type(carried_inputs) is not tuple or not all(isinstance(x, Tensor) for x in carried_inputs):
        _C.refuse("`while_loop` carries something else than a tuple of tensors")
    return call_operator(while_loop_op, cond_fn, body_fn, carried_inputs, ())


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
    torch.while_loop: while_loop,
    **_releases.where_present(utils, "_hop_compile_and_call", call_plainly),
}
