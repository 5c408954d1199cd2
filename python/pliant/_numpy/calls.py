"""The operator that calls NumPy on tensors. None of this is observed.

A call is the text of a tuple: the function's name, its arguments and its keywords. An argument is
an integer, a string or the like, or else a tuple whose first item says what it stands for.
"""

import ast
import functools
import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor

NAMESPACES = {"": np, "linalg.": np.linalg, "fft.": np.fft}
# These reach beyond their arguments, or give what the memory held.
IMPURE = (
    *("save", "load", "from", "set", "get", "print", "empty", "show", "info", "test", "genfrom"),
    *("errstate", "memmap", "shares_memory", "may_share_memory", "tofile", "dump", "resize"),
)
SCALARS = {"bool": bool, "int": int, "float": float}
KINDS = ("array", "view", "scalar", "number", "tuple", "list", "one")


@functools.cache
def names() -> dict[int, str]:
    """Of the functions that only compute, by their ids."""
    return {
        id(value): prefix + name
        for prefix, module in NAMESPACES.items()
        for name in module.__all__
        if callable(value := vars(module).get(name)) and not name.startswith(IMPURE)
    }


def name_of(function: Any) -> str | None:
    ufunc = getattr(function, "__self__", None)
    if isinstance(ufunc, np.ufunc) and id(ufunc) in names() and function.__name__ != "at":
        return f"{names()[id(ufunc)]}.{function.__name__}"
    return names().get(id(function))


def is_method(name: str) -> bool:
    return callable(getattr(np.ndarray, name, None)) and not name.startswith(("_", *IMPURE))


def is_attribute(name: str) -> bool:
    return hasattr(np.ndarray, name)


def dtype_of(dtype: torch.dtype) -> Any:
    return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype


def as_array(tensor: Tensor) -> Any:
    return tensor.numpy()


def read_only(tensor: Tensor) -> Any:
    array = tensor.detach().numpy()
    array.flags.writeable = False
    return array


def scalar_class(name: str) -> Any:
    return SCALARS.get(name) or np.dtype(name).type


def decode(argument: Any, tensors: list[Tensor]) -> Any:
    if not isinstance(argument, tuple):
        return argument
    kind, *parts = argument
    match kind:
        case "array":
            return read_only(tensors[parts[0]])
        case "number":
            return scalar_class(parts[0])(tensors[parts[1]].item())
        case "constant":
            value = float.fromhex(parts[1]) if isinstance(parts[1], str) else parts[1]
            return scalar_class(parts[0])(value)
        case "class":
            return scalar_class(parts[0])
        case "dtype":
            return np.dtype(parts[0])
        case "...":
            return ...
    items = [decode(part, tensors) for part in parts]
    return slice(*items) if kind == "slice" else items if kind == "list" else tuple(items)


def evaluate(call: str, tensors: list[Tensor]) -> Any:
    name, arguments, keywords = parsed(call)
    args = [decode(argument, tensors) for argument in arguments]
    kwargs = {key: decode(argument, tensors) for key, argument in keywords}
    if name.startswith("writes "):  # the plan copies the result back
        getattr(target := args[0].copy("K"), name.removeprefix("writes "))(*args[1:], **kwargs)
        return target
    if name.startswith("reads "):
        return getattr(args[0], name.removeprefix("reads "))
    return operator.attrgetter(name)(np)(*args, **kwargs)


parsed = functools.lru_cache(1024)(ast.literal_eval)


def constant(call: str) -> Any:
    """What a call on constants gives, if that is a scalar, and else None."""
    with np.errstate(all="raise"):
        try:
            result = evaluate(call, [])
        except FloatingPointError:  # each run must warn of it
            return None
    return result if isinstance(result, np.number | np.bool_ | np.dtype) else None


def kind_of(result: Any, tensors: list[Tensor]) -> str:
    if type(result) is np.ndarray:
        is_view = any(np.may_share_memory(result, read_only(x)) for x in tensors)
        return "view" if is_view or not result.flags.writeable else "array"
    if isinstance(result, np.generic):
        return "scalar"
    if type(result) in SCALARS.values():
        return "number"
    raise TypeError(f"NumPy gives a {type(result).__name__}")


def run(tensors: list[Tensor], call: str) -> list[Tensor]:
    """The results, and then their `KINDS`: sizes and strides decide whether NumPy gives a view."""
    result = evaluate(call, tensors)
    is_sequence = type(result) in (tuple, list)
    results = result if is_sequence else [result]
    kinds = [type(result).__name__ if is_sequence else "one"]
    kinds += [kind_of(each, tensors) for each in results]
    results = [*results, [KINDS.index(kind) for kind in kinds]]
    # A plan owns what a step gives it, and may write there.
    return [torch.from_numpy(np.array(each, order="K")) for each in results]


library = torch.library.Library("pliant", "FRAGMENT")
library.define("_numpy(Tensor[] tensors, str call) -> Tensor[]")
library.impl("_numpy", run, "CompositeExplicitAutograd")
