"""What a capture runs in place of those of torch's Python functions that it cannot follow."""

import contextlib
import copyreg
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any

import torch
from torch import Tensor
from torch.masked import _ops as masked

from pliant import _C, _module, _releases
from pliant._jagged import construct

# Three of these are for the observer, since an import during a capture may have to end it.
from pliant._shims import (  # noqa: F401
    checkpoints,
    control_flow,
    draws,
    gpus,
    hooks,
    kernel_reach,
    layers,
    operators,
    output,
    special,
    subclasses,
    transforms,
)


def register_hook(self: Tensor, hook: Callable[..., Any]) -> hooks.Handle:
    if not self.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    return hooks.add(_C.hooks_on(self), hook)


def combine_input_and_mask(op: Callable[..., Any], input: Tensor, mask: Any, *args: Any) -> Any:
    """Torch's own defines a class, which only a MaskedTensor needs."""
    if mask is None:
        return input
    fill = masked._reduction_identity(op.__name__, input, *args)
    return torch.where(masked._input_mask(input, mask=mask), input, fill)


class IndexedWrite:
    """Stands for ``x`` in ``x[tensors] = value``, where torch asks whether leading sizes are 1."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def __setitem__(self, indices: Any, value: Tensor) -> None:
        self.x.index_put_(indices if isinstance(indices, tuple) else (indices,), value)


class Sliced:
    """Stands for ``x`` in ``x[a:b]``, which from Python 3.12 on is one instruction with no key."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: slice) -> Any:
        return self.x[key]

    def __setitem__(self, key: slice, value: Any) -> None:
        self.x[key] = value


class InferenceMode:
    """Torch's own would change the thread's state whenever a capture that gives up drops it."""

    def __init__(self, enabled: bool) -> None:
        self.enabled = enabled

    def __enter__(self) -> None:
        _C.enter_inference_mode(self.enabled)
        torch._C._set_grad_enabled(not self.enabled)  # so already, but this looks for obstacles

    def __exit__(self, *_: object) -> None:
        _C.leave_inference_mode()


def reduce_object(self: Any, protocol: int) -> Any:
    """``object.__reduce_ex__``, as the `copy` module calls it."""
    cls: Any = type(self)
    if cls in (set, frozenset):
        return cls, (list(self),), None
    if cls.__reduce__ is not object.__reduce__:
        return self.__reduce__()
    if protocol < 2 or hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__"):
        _C.refuse("it copies or pickles an object whose __new__ takes arguments")
    return vars(copyreg)["__newobj__"], (cls,), self.__getstate__(), None, None


def state_of_object(self: Any) -> dict[str, Any] | None:
    return dict(getattr(self, "__dict__", {})) or None


def run_backward(
    outputs: Sequence[Tensor],
    tangents: Sequence[Tensor],
    retain_graph: bool,
    create_graph: bool,
    inputs: Sequence[Tensor],
    allow_unreachable: bool,
    accumulate_grad: bool,
    **options: object,
) -> tuple[Tensor | None, ...]:
    """The engine's entry, behind both ``backward`` and ``grad``."""
    for name, value in options.items():  # those of later releases of torch
        if value:
            _C.refuse(f"it calls backward with {name}")
    if accumulate_grad and create_graph:
        _C.refuse("it calls backward with create_graph")
    if accumulate_grad and not _releases.enforces_gradient_layout():
        _C.refuse("it calls backward while the layout of gradients is not enforced")
    if not accumulate_grad and not inputs:
        raise ValueError("`inputs` argument to `grad()` cannot be empty.")
    found = _C.differentiate((*outputs,), (*tangents,), retain_graph, create_graph, (*inputs,))
    if not accumulate_grad:
        if not allow_unreachable and any(gradient is None for _, gradient in found):
            raise RuntimeError("one of the differentiated tensors is not used in the graph")
        return tuple([gradient for _, gradient in found])
    with torch.no_grad():
        for leaf, gradient in dict(found).items():
            if gradient is not None and leaf.grad is None:
                leaf.grad = torch.empty_like(leaf).copy_(gradient)
            elif gradient is not None and leaf.grad is not None:
                leaf.grad.add_(gradient)
    return ()


def unlabelled(name: str, args: str | None = None) -> contextlib.nullcontext[None]:
    """A plan's steps do not follow the program's lines, so a label would cover none of them."""
    return contextlib.nullcontext()


def call_wrapped(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    return wrapper.__wrapped__(*args, **kwargs)


def call_untagged(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Dynamo notes each new module in a class that every call of torch.compile's changes."""
    return wrapper.__closure__[0].cell_contents(*args, **kwargs)


def call_disabled(wrapper: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Torch hides much of its own Python from Dynamo, for reasons that do not hold here."""
    function = wrapper._torchdynamo_orig_callable
    is_torchs = isinstance(function, FunctionType) and function.__module__.startswith("torch.")
    if not is_torchs or function.__module__.startswith("torch.nn."):
        _C.refuse("it calls something under `torch.compiler.disable`")
    return function(*args, **kwargs)


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.register_hook: register_hook,
    torch._C._InferenceMode: InferenceMode,
    masked._combine_input_and_mask: combine_input_and_mask,
    torch.autograd.graph._engine_run_backward: run_backward,
    torch.autograd.profiler.record_function: unlabelled,
    torch.compiler.is_compiling: lambda: True,
    torch.optim.Optimizer._accelerator_graph_capture_health_check: lambda self: None,
    _module.compiled_forward: lambda module: module._pliant_plain_forward(),
    _module.with_compiled_parts: lambda module, value: value,
    **_releases.SHIMS,
    **checkpoints.SHIMS,
    **construct.SHIMS,
    **control_flow.SHIMS,
    **draws.SHIMS,
    **gpus.SHIMS,
    **hooks.SHIMS,
    **layers.SHIMS,
    **output.SHIMS,
    **subclasses.SHIMS,
    **transforms.SHIMS,
}
# By name, so that their modules need not be imported.
WRAPPER_SHIMS: dict[str, Callable[..., Any]] = {
    "install_generation_tagging_init.<locals>.patched_init": call_untagged,
    "install_generation_tagging_init.<locals>.patched_setstate": call_untagged,
    "FSDPState._pre_forward": lambda *_: _C.refuse("fully_shard's hooks free and refill memory"),
    "_warn_once": control_flow.warn_once,
    "_disable_dynamo.<locals>.inner": call_wrapped,
    "_TorchDynamoContext.__call__.<locals>.compile_wrapper": call_wrapped,
    "DisableContext.__call__.<locals>._fn": call_disabled,
    "get_nonrecursive_disable_wrapper.<locals>.nonrecursive_disable_wrapper": call_disabled,
}
