"""From a call of one of torch's functions to the layer's rule for it."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch.nested._internal import nested_tensor as nested

from pliant import _C

Rule = Callable[..., Any]
RULES: dict[str, Rule] = {}
"""By the name of torch's function. A rule takes that function, and then its arguments."""


class Unsupported(NotImplementedError):
    """The layer has no rule for this use of an op, so it is left to torch."""


class StandIn:
    """What a program holds in place of a jagged tensor, or of its ragged size."""

    stands_for: ClassVar[type]

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if types and nested.NestedTensor in types:  # in a fallback, which has its turn next
            return NotImplemented
        return run(function, *args, **(kwargs or {}))

    def follow_writes(self) -> None:
        """Catches up with any write to the offsets or the lengths."""

    def rebuilt_by(self) -> tuple[Any, ...]:
        """A function and its arguments, which give the real thing."""
        raise NotImplementedError


def rule(names: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def run(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    name = function.__name__
    if torch.compiler.is_compiling() and _C.has_watching_mode():
        _C.refuse("it uses a jagged tensor under a torch-function mode")
    if "input" in kwargs and not args:
        args = (kwargs.pop("input"),)
    if isinstance(kwargs.get("out"), StandIn):
        out = kwargs.pop("out")
        result = run(function, *args, **kwargs)
        if not torch.can_cast(result.dtype, out.dtype):
            raise RuntimeError(f"{name}: a result of {result.dtype} cannot be cast to {out.dtype}")
        return out.copy_(result)
    for argument in (*args, *kwargs.values()):
        for x in argument if type(argument) in (tuple, list) else (argument,):
            if isinstance(x, StandIn):
                x.follow_writes()
    try:
        if name not in RULES:
            raise Unsupported(f"`{name}` has no meaning for a jagged tensor or a ragged size")
        return RULES[name](function, *args, **kwargs)
    except Unsupported:
        if torch.compiler.is_compiling():
            _C.refuse(f"this use of `{name}` on a jagged tensor is not compiled")
        raise
