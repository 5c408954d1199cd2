"""The private parts of torch that must behave otherwise while they work on pliant's sizes."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from typing import Any

import torch.distributed._functional_collectives as collectives
from torch.distributed.tensor import DTensor
from torch.fx.experimental import symbolic_shapes

from pliant import _C

DISPATCHER = DTensor._op_dispatcher
HANDLERS = DISPATCHER._custom_op_handlers


def no_expressions(original: Callable[[Any], Iterator[Any]], value: Any) -> Iterator[Any]:
    """Torch looks for sizes that have no value yet, and each of pliant's has one."""
    return iter(())


def is_concrete(original: Callable[[Any], bool], value: Any) -> bool:
    return not _C.is_symbolic(value) and original(value)


REPLACEMENTS: list[tuple[Any, str, Callable[..., Any]]] = [
    (collectives, "is_torchdynamo_compiling", lambda _: True),  # so that nothing is cached
    (symbolic_shapes, "_iterate_exprs", no_expressions),
    (symbolic_shapes, "is_concrete_float", is_concrete),
    (symbolic_shapes, "is_concrete_int", is_concrete),
]


@contextlib.contextmanager
def symbolic_torch() -> Iterator[None]:
    """Puts the replacements in force, for this thread alone. Captures take turns, so these nest."""
    thread = threading.get_ident()

    def on_this_thread(original: Callable[..., Any], replacement: Callable[..., Any]) -> Any:
        return lambda *args: (
            replacement(original, *args) if threading.get_ident() == thread else original(*args)
        )

    with contextlib.ExitStack() as stack:
        for module, name, replacement in REPLACEMENTS:
            original = getattr(module, name)
            stack.callback(setattr, module, name, original)
            setattr(module, name, on_this_thread(original, replacement))
        yield
