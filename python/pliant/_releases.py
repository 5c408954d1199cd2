"""What differs between the releases of torch that pliant runs on.

The older form is that of torch 2.11.
"""

from collections.abc import Callable, Mapping
from types import FunctionType, MappingProxyType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.utils import checkpoint

Shims = dict[Callable[..., Any], Callable[..., Any]]


def renamed(owner: object, name: str, older_name: str) -> Any:
    return getattr(owner, name if hasattr(owner, name) else older_name)


def where_present(owner: object, name: str, shim: Callable[..., Any]) -> Shims:
    """The shim of a function that some releases lack."""
    return {getattr(owner, name): shim} if hasattr(owner, name) else {}


def without_shim(function: Any) -> Callable[..., Any]:
    """A copy, for its shim to call."""
    return FunctionType(function.__code__, function.__globals__, None, function.__defaults__)


enforces_gradient_layout: Callable[[], bool] = getattr(
    torch._C, "_is_grad_layout_enforcement_enabled", lambda: True
)


def checkpoint_shims(run: Callable[..., Any]) -> Shims:
    """``run`` takes the function's arguments apart from the checkpoint's options."""
    names = (
        "use_reentrant",
        "preserve_rng_state",
        "context_fn",
        "determinism_check",
        "debug",
        "early_stop",
    )

    def take_apart(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        options = {name: kwargs.pop(name) for name in names if name in kwargs}
        return run(function, args, kwargs, **options)

    return where_present(checkpoint, "_checkpoint_impl", run) or {checkpoint.checkpoint: take_apart}


# What `BackwardCFunction.apply` calls, unless it does that work itself.
get_user_fn: Any = getattr(BackwardCFunction, "_get_user_fn", None)


def redistribution_dtypes(own: torch.dtype, *given: Any) -> tuple[Any, Any, Any, Any]:
    """From the last arguments of ``Redistribute``: the dtypes in which a DTensor travels and
    arrives, and then those of its gradient."""
    if len(given) == 2:
        forward, backward = given
        return forward or own, forward or own, backward or own, own
    forward, backward = given[0], given[0]["backward_options"]
    return forward["op_dtype"], forward["out_dtype"], backward["op_dtype"], backward["out_dtype"]


class Selected:
    """Stands for ``x`` in ``x[key]``, where torch would fix the integer in a tensor of the key."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def split(self, key: Any) -> tuple[Tensor, tuple[Any, ...]]:
        """What is left of the tensor and of the key, once those integers are applied."""
        indices = key if isinstance(key, tuple) else (key,)
        named = len([index for index in indices if index is not None and index is not ...])
        x, dim, rest = self.x, 0, []
        for index in indices:
            if isinstance(index, Tensor) and index.dim() == 0:
                x = x.select(dim, index.item())  # type: ignore[arg-type]
                continue
            rest.append(index)
            if index is not None:
                dim += max(self.x.dim() - named, 0) if index is ... else 1
        return x, tuple(rest)

    def __getitem__(self, key: Any) -> Tensor:
        x, rest = self.split(key)
        return x[rest] if rest else x

    def __setitem__(self, key: Any, value: Any) -> None:
        x, rest = self.split(key)
        x[rest] = value


class _NoType:
    def __getitem__(self, key: object) -> None:
        return None


def _without_unions(function: Any) -> Callable[..., Any]:
    """A copy that leaves out the `Union[...]` of its casts, whose cache no capture can follow."""
    names = {**function.__globals__, "Union": _NoType()}
    return FunctionType(function.__code__, names, None, function.__defaults__)


_CAPABILITIES = dict(getattr(torch.cpu, "get_capabilities", dict)())


def _capabilities() -> Mapping[str, Any]:
    """Torch caches a read-only view, whose contents no guard can reach."""
    return MappingProxyType(_CAPABILITIES)


SHIMS: Shims = {
    function: _without_unions(function)
    for function in (torch.autograd.backward, torch.autograd.grad, torch.autograd._make_grads)
    if "Union" in function.__code__.co_names
} | where_present(torch.cpu, "get_capabilities", _capabilities)
