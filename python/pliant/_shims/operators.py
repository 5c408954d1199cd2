"""What torch's Python knows about a custom operator, and its dispatcher does not."""

from typing import Any

from torch._library import simple_registry
from torch._ops import OpOverloadPacket

from pliant._releases import renamed

_entry_of = renamed(simple_registry.singleton, "get", "find")


def has_declared_effect(op: Any) -> bool:
    """Whether `register_effect` was called for an operator, or for any overload of a packet."""
    overloads = (
        [getattr(op, n) for n in op.overloads()] if isinstance(op, OpOverloadPacket) else [op]
    )
    names = (getattr(overload, "_opoverload", overload).name() for overload in overloads)
    entries = (_entry_of(n) for n in names if not n.startswith("aten::"))
    return any(entry is not None and entry.effect.effect is not None for entry in entries)
