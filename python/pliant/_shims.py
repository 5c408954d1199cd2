"""What a capture runs in place of those of torch's Python functions that it cannot follow."""

import inspect
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.masked import _ops as masked
from torch.utils import checkpoint

from pliant import _C
from pliant._autograd import Handle
from pliant._jagged import construct


def register_hook(self: Tensor, hook: Callable[..., Any]) -> Handle:
    if not self.requires_grad:
        raise RuntimeError("cannot register a hook on a tensor that doesn't require gradient")
    return Handle(_C.hooks_on(self), hook)


def run_checkpoint(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[..., Any] = checkpoint.noop_context_fn,
    **_: object,
) -> Any:
    """Runs the function once. The compiled backward computes its values again."""
    if context_fn is not checkpoint.noop_context_fn:
        _C.refuse("a checkpoint has a context_fn")
    if use_reentrant is None:
        warnings.warn("torch.utils.checkpoint: pass use_reentrant explicitly", stacklevel=3)
    if use_reentrant is False:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return _C.run_checkpoint(function, args, kwargs, preserve_rng_state)

    # This form is one autograd.Function, which sees only the tensors at the top of either side.
    if kwargs:
        raise ValueError("Unexpected keyword arguments: " + ",".join(kwargs))
    checkpoint.check_backward_validity(args)
    if not torch.is_grad_enabled() or not any(getattr(x, "requires_grad", 0) for x in args):
        with torch.no_grad():
            return function(*args)
    result = _C.run_checkpoint(function, args, kwargs, preserve_rng_state)
    for x in result if isinstance(result, tuple) else (result,):
        if x is not None and not (isinstance(x, Tensor) and x.requires_grad):
            _C.refuse("a reentrant checkpoint returns something that has no gradient")
    return result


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


def warn_from(
    message: str, category: type[Warning] | None, outwards: int, file: str | None, *place: Any
) -> None:
    """Issue a warning from a line of the captured code, or else from one of its callers."""
    if file is None:
        warnings.warn(message, category, stacklevel=outwards + 1)
        return
    line, names = place
    registry = names.setdefault("__warningregistry__", {})
    module = names.get("__name__", "<string>")
    warnings.warn_explicit(message, category or UserWarning, file, line, module, registry)


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    Tensor.register_hook: register_hook,
    checkpoint.checkpoint: inspect.unwrap(checkpoint.checkpoint),  # the wrapper starts Dynamo
    checkpoint._checkpoint_impl: run_checkpoint,
    masked._combine_input_and_mask: combine_input_and_mask,
    **construct.SHIMS,
}
