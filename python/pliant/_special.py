"""What the observer needs to know about, or puts in place of, calls that it cannot see."""

from typing import Any

import torch
from torch._library.custom_ops import CustomOpDef
from torch._ops import OpOverloadPacket

# Torch's own operators, whose Python kernels read none of the program's state.
_TORCHS_OWN = ("aten", "prims", "_c10d_functional", "_c10d_functional_autograd", "_dtensor")


class ByMethod:
    """Stands for ``x`` in ``x[key]`` if the method is in C, and calls that where it is observed."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self.x, "__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        object.__getattribute__(self.x, "__setitem__")(key, value)

    def __delitem__(self, key: Any) -> None:
        object.__getattribute__(self.x, "__delitem__")(key)


def has_python_kernel(op: Any) -> bool:
    """Whether a call of an operator, or of any overload of a packet, may run the user's Python."""
    op = getattr(op, "_opoverload", op) if isinstance(op, CustomOpDef) else op
    name = op._qualified_op_name if isinstance(op, OpOverloadPacket) else op._schema.name
    space, _, name = name.partition("::")
    if space in _TORCHS_OWN:
        return False
    prefixes = (f"{space}/{name}/", f"{space}/{name}.")
    keys = list(torch.library._impls)
    return any(key.startswith(prefixes) and not key.endswith("/Meta") for key in keys)
