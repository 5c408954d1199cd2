"""The user's Python that a compiled backward calls: hooks, and ``autograd.Function.backward``."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.autograd.function import BackwardCFunction, FunctionCtx

from pliant import _releases

Hooks = dict[object, Callable[..., Any]]
Gradients = tuple[Tensor | None, ...]


class Context(FunctionCtx):
    """Stands for ``ctx`` in a backward. It has whatever the forward stored there."""

    _get_user_fn = _releases.get_user_fn
    apply = BackwardCFunction.apply


def set_gradient(tensor: Tensor, gradient: Tensor | None) -> None:
    tensor.grad = gradient


def set_data(tensor: Tensor, data: Tensor) -> None:
    tensor.data = data


def run_tensor_hooks(hooks: Hooks, gradients: Gradients, *_: object) -> Gradients:
    for hook in list(hooks.values()):
        result = hook(gradients[0])
        if result is not None:
            gradients = _replaced(hook, gradients, (result,))
    return gradients


def add_tensor_hooks(hooks: Hooks, tensor: Tensor) -> None:
    tensor.register_hook(lambda gradient: run_tensor_hooks(hooks, (gradient,))[0])


def run_function(
    state: tuple[Any, dict[str, Any], tuple[bool, ...], list[bool], bool, Hooks],
    gradients: Gradients,
    saved: Gradients,
    zeros: Callable[[int], Tensor | None],
) -> Gradients:
    """The gradients of a Function's tensor arguments, as torch's own node would give them."""
    node, attributes, needs_input_grad, is_tensor, materializes, hooks = state
    context: Any = Context()
    context.__dict__ = attributes
    context._forward_cls, context.needs_input_grad = node._forward_cls, needs_input_grad
    context.saved_tensors = saved
    given = (zeros(i) if g is None and materializes else g for i, g in enumerate(gradients))
    try:
        returned = context.apply(*given)
    finally:
        attributes.pop("saved_tensors", None)

    returned = returned if isinstance(returned, tuple) else (returned,)
    count, name = len(is_tensor), node.__name__
    if len(returned) < count or any(extra is not None for extra in returned[count:]):
        raise RuntimeError(f"{name} returned {len(returned)} gradients, and {count} are expected")
    for position, (result, expected) in enumerate(zip(returned, is_tensor, strict=False), 1):
        if result is not None and not expected:
            raise RuntimeError(f"{name} returned a gradient for argument {position}, no tensor")
        if not isinstance(result, Tensor | None):
            raise TypeError(f"{name} returned a {type(result).__name__} as a gradient")
    results = tuple(r for r, expected in zip(returned, is_tensor, strict=False) if expected)
    for hook in list(hooks.values()):
        if (changed := hook(results, gradients)) is not None:
            results = _replaced(hook, results, changed)
    return results


def _replaced(hook: Callable[..., Any], old: Gradients, new: Gradients) -> Gradients:
    name = getattr(hook, "__name__", "<unknown>")
    if len(new) != len(old):
        raise RuntimeError(f"hook '{name}' returned {len(new)} gradients, and not {len(old)}")
    for before, after in zip(old, new, strict=True):
        if after is None:
            continue
        if not isinstance(after, Tensor):
            raise TypeError(f"hook '{name}' returned a {type(after).__name__} as a gradient")
        if before is None:
            raise RuntimeError(f"hook '{name}' replaced an absent gradient by a tensor")
        if (after.dtype, after.shape) != (before.dtype, before.shape):
            raise RuntimeError(f"hook '{name}' has changed the type or the size of a gradient")
    return tuple(new)
