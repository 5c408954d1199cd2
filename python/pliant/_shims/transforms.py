"""The few parts of torch.func that a capture cannot follow as they are."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._functorch import eager_transforms, predispatch
from torch.autograd import forward_ad
from torch.autograd.function import BackwardCFunction

from pliant import _C

_C.add_value_class(torch._C._functorch.TransformType)
_C.add_value_class(torch._C._functorch.RandomnessType)
_C.add_value_class(torch._C.DispatchKey)


def once_for_real(load: Callable[[], None]) -> Callable[[], None]:
    """For a function that only registers some of torch's own rules, the first time."""

    def run() -> None:
        _C.ask(load, (), {})

    return run


def make_function_class(name: str, bases: tuple[type], attributes: dict[str, Any]) -> type:
    """A transform makes one for each call of an autograd.Function. The metaclass would count it."""
    made: Any = _C.make_class(name, bases[0], attributes)
    made._backward_cls = _C.make_class(name + "Backward", BackwardCFunction, {"_forward_cls": made})
    return made  # type: ignore[no-any-return]


def gradients(
    outputs: Sequence[Tensor],
    inputs: Sequence[Tensor],
    grad_outputs: Sequence[Tensor] | None = None,
    retain_graph: bool = False,
    create_graph: bool = True,
) -> tuple[Tensor, ...]:
    """A transform's own backward. It runs on its wrappers, so it is no backward of the capture."""
    given = [torch.ones_like(y) for y in outputs] if grad_outputs is None else grad_outputs
    pairs = [(y, tangent) for y, tangent in zip(outputs, given, strict=False) if y.requires_grad]
    if any(y.shape != tangent.shape or y.is_complex() for y, tangent in pairs):
        _C.refuse("torch.func is given a complex result, or a cotangent of other sizes")
    found: Sequence[Tensor | None] = [None] * len(inputs)
    if pairs:
        roots, tangents = zip(*pairs, strict=True)
        found = _C.run_engine(roots, tangents, retain_graph, create_graph, (*inputs,), True, False)
    return tuple(
        [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, found, strict=True)]
    )


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    predispatch.lazy_load_decompositions: once_for_real(predispatch.lazy_load_decompositions),
    forward_ad._maybe_load_decompositions: once_for_real(forward_ad._maybe_load_decompositions),
    eager_transforms._autograd_grad: gradients,
}
