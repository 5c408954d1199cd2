"""``save`` and ``load``, and what the extension calls back for them."""

import collections
import functools
import inspect
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from pliant import _C
from pliant._api import function_of
from pliant._errors import SaveError
from pliant._jagged.results import to_nested
from pliant._module import CompiledModule, Wrapper

FilePath = str | bytes | os.PathLike[str] | os.PathLike[bytes]


def save(compiled: Callable[..., Any], path: FilePath) -> None:
    """Write the traces that a compiled function or module has so far, and its weights, to a file.

    Python's state is fixed at its value now. The file is replaced whole, or not at all.

    Raises:
        SaveError: It has no trace, or does what only Python can. The message names the line.
    """
    function = function_of(compiled)
    bound = [compiled.__self__] if inspect.ismethod(compiled) else []
    if isinstance(compiled, CompiledModule):
        callees = list(_entries_of(compiled))
    else:
        callees = [function.__wrapped__]
    writer = f"pliant {_C.version} with torch {torch.__version__}"
    _C.save(function, callees, bound, _parameters_of(callees[0]), writer, _encoded(path))


def load(path: FilePath) -> _C.LoadedModel:
    """Load what `save` wrote, as a function for inference. It needs none of the model's Python.

    A call of it that no saved trace serves raises `GuardError`.

    Raises:
        LoadError: The file is empty, cut short, damaged, or of a later release.
    """
    return _C.load(_encoded(path))


def describe(path: FilePath) -> str:
    """It verifies the file, and compiles nothing."""
    return _C.inspect(_encoded(path))


def _encoded(path: FilePath) -> bytes:
    encoded = os.fsencode(path)
    if b"\0" in encoded:
        raise ValueError(f"the path {path!r} has a null byte")
    return encoded


def _entries_of(module: Any) -> Iterator[Callable[..., Any]]:
    """What has been captured when the module was called, or its ``forward`` to the same effect."""
    shared: Any = nn.modules.module
    hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
    hooks += [*shared._global_forward_pre_hooks.values(), *shared._global_forward_hooks.values()]
    if isinstance(module, Wrapper):
        yield module._pliant_original
    elif hooks:
        code = getattr(hooks[0], "__code__", None)
        where = f"{code.co_filename}:{code.co_firstlineno}" if code else repr(hooks[0])
        raise SaveError(
            f"cannot save {type(module).__name__}: {where}: this hook runs natively, since the "
            "module was compiled in place"
        )
    if not hooks:
        yield module._pliant_plain_forward()


def _parameters_of(callee: Callable[..., Any]) -> list[str]:
    try:
        signature = inspect.signature(callee.forward if isinstance(callee, nn.Module) else callee)
    except (TypeError, ValueError):  # a builtin may have none
        return []
    parameters = signature.parameters.values()
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]


def runs_python(name: str, overload: str) -> bool:
    """Whether an operator's kernel for the CPU was registered from Python."""
    prefix = name.replace("::", "/") + (f".{overload}" if overload else "")
    keys = ("", "CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return any(f"{prefix}/{key}" in torch.library._impls for key in keys)


class Record(dict[Any, Any]):
    """Stands for a dict of one of the model's classes, such as transformers' outputs."""

    def __getitem__(self, key: Any) -> Any:
        """One that has only names as keys is also indexed by position, as those are."""
        if isinstance(key, int | slice) and all(isinstance(name, str) for name in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)


def make_record(items: dict[Any, Any], attributes: dict[str, Any]) -> Record:
    record = Record(items)
    vars(record).update(attributes)
    return record


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> Any:
    return collections.namedtuple(name if name.isidentifier() else "Result", fields, rename=True)


def make_tuple(class_name: str, fields: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    if class_name == "torch.Size":
        return torch.Size(items)
    return _named_tuple(class_name.rpartition(".")[2], fields)(*items) if fields else items


def make_numpy_scalar(class_name: str, number: float) -> Any:
    import numpy

    return numpy.dtype(class_name.removeprefix("numpy.")).type(number)


def make_jagged(
    values: Tensor, offsets: Tensor, lengths: Tensor | None, ragged: int, *extremes: Tensor | None
) -> Tensor:
    known = zip(("min_seqlen", "max_seqlen"), extremes, strict=True)
    cache = {key: value for key, value in known if value is not None}
    return to_nested(values, offsets, lengths, ragged, cache, (), {}, is_shared=False)
