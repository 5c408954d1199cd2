"""The functions by which tensor subclasses are made, and pass their calls on."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._library.custom_ops import CustomOpDef
from torch.utils import _python_dispatch
from torch.utils._device import DeviceContext

from pliant import _C


def legacy_tensor(dtype: torch.dtype, device: Any, args: tuple[Any, ...]) -> Tensor:
    """What the old constructors make of sizes, or of a sequence of numbers."""
    sizes = args[0] if len(args) == 1 and isinstance(args[0], torch.Size) else args or (0,)
    with torch._C.DisableTorchFunction():
        if all(type(size) is int for size in sizes):
            return torch.empty(sizes, dtype=dtype, device=device)
        if len(args) != 1 or isinstance(args[0], Tensor | float | str):
            _C.refuse("it gives an old tensor constructor neither sizes nor a sequence")
        return torch.tensor(args[0], dtype=dtype, device=device)


def new_of_class(cls: type[Tensor], /, *args: Any) -> Tensor:
    """``Tensor.__new__``"""
    if len(args) == 1 and isinstance(args[0], Tensor):
        return Tensor.as_subclass(args[0], cls)
    made = legacy_tensor(torch.get_default_dtype(), torch._C._get_default_device(), args)
    return made if cls is Tensor else Tensor._make_subclass(cls, made)


def construct(cls: Any, /, *args: Any) -> Tensor:
    made = new_of_class(cls, *args)
    if cls.__init__ is not object.__init__:
        cls.__init__(made, *args)
    return made


def new_of_type(cls: Any, /, *args: Any) -> Tensor:
    """``torch.LongTensor`` and its like."""
    return legacy_tensor(_C.ask(dtype_of_type, (cls.__name__,), {}), "cpu", args)


def dtype_of_type(name: str) -> Any:
    return getattr(torch, name).dtype


def new_like(self: Tensor, /, *args: Any) -> Tensor:
    return legacy_tensor(self.dtype, self.device, args)


def make_wrapper(
    cls: type[Tensor],
    size: Sequence[int],
    strides: Sequence[int] | None = None,
    storage_offset: int | None = None,
    memory_format: torch.memory_format | None = None,
    dtype: torch.dtype | None = None,
    layout: torch.layout | None = None,
    device: Any = None,
    **others: object,
) -> Tensor:
    """``Tensor._make_wrapper_subclass``"""
    is_usual = memory_format in (None, torch.contiguous_format) and layout in (None, torch.strided)
    if not is_usual or any(others.values()):
        _C.refuse("it makes a wrapper subclass with a gradient or a layout of its own")
    with torch._C.DisableTorchFunction():
        like = torch.empty(0, dtype=dtype, device=device)
    if strides is None:
        strides, stride = [], 1
        for extent in reversed(size):
            strides, stride = [stride, *strides], stride * max(extent, 1)
    offset = 0 if storage_offset is None else storage_offset
    return _C.make_wrapper(cls, (*size,), (*strides,), offset, like)


def blank_wrapper(
    cls: type[Tensor],
    size: Sequence[int],
    strides: Sequence[int],
    offset: int,
    dtype: torch.dtype,
    device: torch.device,
) -> Tensor:
    """After each run, for a wrapper that the call has made. It then gets its attributes."""
    return Tensor._make_wrapper_subclass(cls, size, strides, offset, dtype=dtype, device=device)


def call_overridden(op: Any, /, *args: Any, **kwargs: Any) -> Any:
    """An operator of ``torch.ops`` that a mode or an operand handles."""
    op = op._opoverload if isinstance(op, CustomOpDef) else op
    values = [*args, *kwargs.values()]
    operands = [x for v in values for x in (v if isinstance(v, list | tuple) else (v,))]
    return torch.overrides.handle_torch_function(op, operands, *args, **kwargs)


def call_without_handlers(function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return function(*args, **(kwargs or {}))


def enter_device(device: torch.device) -> torch.device:
    torch._C._push_on_torch_function_stack(DeviceContext(device))
    return device


def leave_device(*_: object) -> None:
    torch._C._pop_torch_function_stack()


def written_position(name: str, overload: str) -> int:
    """That of the argument which an op returns, -1 for none, and -2 if it is less simple."""
    schema = torch._C._get_schema(name, overload)
    written = [i for i, a in enumerate(schema.arguments) if a.alias_info and a.alias_info.is_write]
    if not written or not schema.returns:
        return -1
    return 0 if written == [0] else -2


def correct_aliasing(function: Any, args: Any, kwargs: Any, out: Any) -> Any:
    """A wrapper has no storage in a capture. The tensors inside it alias as they do in eager."""
    name, _, overload = function.name().partition(".")
    position = _C.ask(written_position, (name, overload), {})
    if position < -1:
        _C.refuse("it gives a tensor subclass as `out`")
    return out if position < 0 else args[position]


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    _python_dispatch.return_and_correct_aliasing: correct_aliasing,
}
