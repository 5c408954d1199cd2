"""What a capture has in place of an array, and of NumPy's functions."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from pliant import _C
from pliant._numpy import calls

DTYPES = (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
DTYPES += (torch.float16, torch.float32, torch.float64)  # type: ignore[assignment]
for _dtype in DTYPES:
    _C.add_value_class(type(calls.dtype_of(_dtype)))

call_numpy = torch.ops.pliant._numpy.default


def encode(value: Any, tensors: list[Tensor]) -> Any:
    """An argument in the form that `calls` reads."""
    if isinstance(value, Array):
        tensors.append(value._tensor)
        return "array", len(tensors) - 1
    if value is None or isinstance(value, bool | str):
        return value
    if value is ...:
        return ("...",)
    if isinstance(value, int | float | np.integer | np.floating | np.bool_):
        kind, is_real = type(value).__name__, isinstance(value, float | np.floating)
        if not _C.is_symbolic(value):
            return "constant", kind, float(value).hex() if is_real else int(value)
        dtype = torch.float64 if is_real else torch.int64
        tensors.append(torch.full((), cast("float", value), dtype=dtype, device="cpu"))
        return "number", kind, len(tensors) - 1
    if isinstance(value, type):
        return "class", value.__name__
    if isinstance(value, np.dtype):
        return "dtype", value.str
    if isinstance(value, slice):
        return "slice", *[encode(part, tensors) for part in (value.start, value.stop, value.step)]
    if isinstance(value, list | tuple):
        kind = "list" if isinstance(value, list) else "tuple"
        return kind, *[encode(item, tensors) for item in value]
    _C.refuse(f"it passes a {type(value).__name__} to NumPy")


def decode(result: Tensor, kind: str, tensors: list[Tensor]) -> Any:
    if result.dtype not in DTYPES:
        _C.refuse(f"NumPy gives a result of {result.dtype}")
    for base in tensors if kind == "view" else ():
        _C.imitate_view(result, base)
    if kind in ("array", "view"):
        return Array(result)
    number = result.item()
    return number if kind == "number" else _C.as_numpy_scalar(number, Array(result).dtype.type)


def call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if name in ("array", "asarray") and args and isinstance(args[0], Tensor):
        args = (from_tensor(args[0]), *args[1:])
    if name == "asarray" and len(args) == 1 and not kwargs and isinstance(args[0], Array):
        return args[0]
    tensors: list[Tensor] = []
    with torch._C.DisableTorchFunction():
        arguments = tuple([encode(value, tensors) for value in args])
        keywords = tuple([(key, encode(value, tensors)) for key, value in kwargs.items()])
        text = repr((name, arguments, keywords))
        if not tensors and (known := _C.ask(calls.constant, (text,), {})) is not None:
            return known
        *results, codes = call_numpy(tensors, text)
        form, *kinds = [calls.KINDS[codes[i].item()] for i in range(len(results) + 1)]
        values = [decode(x, kind, tensors) for x, kind in zip(results, kinds, strict=True)]
    return values if form == "list" else tuple(values) if form == "tuple" else values[0]


def stand_in_for_function(function: Any) -> Callable[..., Any] | None:
    name = calls.name_of(function)
    return None if name is None else functools.partial(call, name)


def from_tensor(tensor: Tensor, *, force: bool = False) -> "Array":
    """``Tensor.numpy``"""
    with torch._C.DisableTorchFunction():
        source = tensor.detach().cpu() if force else tensor
        if source.requires_grad or not source.is_cpu or source.dtype not in DTYPES:
            _C.refuse("it calls numpy() on a tensor that an array cannot show")
        return Array(source.data)


def to_tensor(array: Any) -> Tensor:
    """``torch.from_numpy``"""
    if not isinstance(array, Array):
        _C.refuse("it calls from_numpy on an array that is read-only, reversed or of a rare dtype")
    with torch._C.DisableTorchFunction():
        return array._tensor.data


def make_tensor(
    function: Any, data: Any, dtype: Any = None, device: Any = None, **options: Any
) -> Any:
    """``torch.tensor`` or ``torch.as_tensor``, of an array."""
    if not isinstance(data, Array) or any(options.values()):
        _C.refuse("it makes a tensor of several arrays, or a leaf of one")
    tensor = to_tensor(data)
    return tensor.to(device or "cpu", dtype or tensor.dtype, copy=function is torch.tensor)


class Scalar:
    """Stands for one of NumPy's symbolic numbers in `number.item()`."""

    def __init__(self, number: float) -> None:
        self.number = number

    def item(self) -> float:
        return self.number


class Array:
    __slots__ = ("_tensor",)
    __hash__ = None  # type: ignore[assignment]
    __array_ufunc__ = None  # so that NumPy's scalars leave an operation to this
    stands_for = np.ndarray

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def rebuilt_by(self) -> tuple[Any, ...]:
        return calls.as_array, self._tensor

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        if function is not Tensor.__getitem__:
            _C.refuse("it passes an array to one of torch's functions")
        key = args[1] if isinstance(args[1], tuple) else (args[1],)
        return args[0][tuple([to_tensor(x) if isinstance(x, Array) else x for x in key])]

    def __getattr__(self, name: str) -> Any:
        if name in ("T", "mT", "real"):
            return call("reads " + name, self)
        if name in ("fill", "sort", "put", "partition"):
            return functools.partial(self._write, name)
        if _C.ask(calls.is_method, (name,), {}):
            return functools.partial(call, "ndarray." + name, self)
        if _C.ask(calls.is_attribute, (name,), {}):
            _C.refuse(f"it reads `.{name}` of an array")
        raise AttributeError(f"'numpy.ndarray' object has no attribute '{name}'")

    def _write(self, name: str, /, *args: Any, **kwargs: Any) -> None:
        result = call("writes " + name, self, *args, **kwargs)
        with torch._C.DisableTorchFunction():
            self._tensor.data.copy_(result._tensor)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._tensor.shape)

    @property
    def ndim(self) -> int:
        return self._tensor.ndim

    @property
    def size(self) -> int:
        return self._tensor.numel()

    @property
    def dtype(self) -> Any:
        return _C.ask(calls.dtype_of, (self._tensor.dtype,), {})

    def __len__(self) -> int:
        return len(self._tensor)

    def __iter__(self) -> Iterator[Any]:
        return iter([self[i] for i in range(len(self))])

    def __getitem__(self, key: Any) -> Any:
        return call("ndarray.__getitem__", self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._write("__setitem__", key, value)

    def __bool__(self) -> bool:
        return bool(call("ndarray.__bool__", self))

    def tolist(self) -> Any:
        return self._tensor.tolist()

    def _refuse(self, *args: object, **kwargs: object) -> Any:
        _C.refuse("it converts or copies an array other than by NumPy's functions")

    __array__ = __repr__ = __format__ = __index__ = __int__ = __float__ = __reduce_ex__ = _refuse


def add_operator(name: str, in_place: bool = False) -> None:
    def compute(self: Array, *others: Any) -> Any:
        return call("ndarray." + name, self, *others)

    def write(self: Array, other: Any) -> Array:
        self._write(name, other)
        return self

    setattr(Array, name, write if in_place else compute)


for _name in [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "matmul",
    "and",
    "or",
    "xor",
    "lshift",
    "rshift",
]:
    add_operator(f"__{_name}__")
    add_operator(f"__r{_name}__")
    add_operator(f"__i{_name}__", in_place=True)
for _name in ["lt", "le", "gt", "ge", "eq", "ne", "neg", "pos", "abs", "invert", "contains"]:
    add_operator(f"__{_name}__")
