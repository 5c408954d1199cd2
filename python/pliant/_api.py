"""``compile``, and the functions that look at what it made."""

import dataclasses
import functools
import inspect
import operator
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypedDict, TypeVar, Unpack, overload

from torch import nn

from pliant import _C, _hooks, _shims
from pliant._module import CompiledModule, Wrapper, dress, take_over, wrap_module

F = TypeVar("F", bound=Callable[..., Any])

RECOMPILE_LIMIT = 64
BUCKET_BYTES = 4 << 20

_C.set_hooks(_hooks)
_C.set_shims(_shims.SHIMS, _shims.WRAPPER_SHIMS)


class Options(TypedDict, total=False):
    fullgraph: bool
    dynamic: bool | None
    backend: object
    mode: str | None
    options: dict[str, Any] | None
    name: str | None
    disable: bool
    recompile_limit: int | None
    isolate_recompiles: bool
    dynamic_shapes: object
    bucket_bytes: int
    inplace: bool
    zero_padding: bool


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stats:
    """The counters of one compiled function."""

    calls: int
    """All calls."""
    captures: int
    """Times that its Python was traced."""
    compiles: int
    """Distinct forward graphs, before differentiation and layout."""
    eager_calls: int
    """Calls in which its Python ran for real."""
    kernels: int
    """Generated kernels in the forward plan that ran last."""
    library_calls: int
    """Its other calls: torch's own kernels, attention and matrix products."""
    collectives: int
    """Collectives that the last call gave to torch.distributed, after merging."""
    cache_hits: int
    """Kernels that were loaded from the disk cache."""
    compile_seconds: float
    """Time spent capturing and compiling."""


@overload
def compile(model: F, **options: Unpack[Options]) -> F: ...
@overload
def compile(model: None = None, **options: Unpack[Options]) -> Callable[[F], F]: ...
def compile(  # spelt out, for `help`
    model: Callable[..., Any] | None = None,
    *,
    fullgraph: bool = False,
    dynamic: bool | None = None,
    backend: object = None,
    mode: str | None = None,
    options: dict[str, Any] | None = None,
    name: str | None = None,
    disable: bool = False,
    recompile_limit: int | None = None,
    isolate_recompiles: bool = False,
    dynamic_shapes: object = None,
    bucket_bytes: int = BUCKET_BYTES,
    inplace: bool = False,
    zero_padding: bool = False,
) -> Callable[..., Any]:
    """Compile a function or a module, once for every size. It also works as a decorator.

    The parameters are those of ``torch.compile``. Those that are not described here have no effect.

    Args:
        model: What to compile. The work is done in its first call.
        fullgraph: Raise `CaptureError` for what cannot be captured. By default such a line runs
            natively, with one `FallbackWarning`, and the code around it is compiled.
        dynamic: ``False`` makes every size and number that is not marked dynamic a constant.
        name: What messages call it.
        disable: Return the model as it is.
        recompile_limit: The most traces to keep, 64 by default. Calls that fit none fall back.
        bucket_bytes: The most that collectives are merged into, 4 MiB by default. With 0 none is
            merged, and other ranks need not call the compiled function. torch.compile lacks it.
        inplace: Make the module itself the compiled one, for a library that holds it already.
        zero_padding: Results may have zeros at the positions that attention masks as padding, in
            place of eager's values. Those tokens then need not be computed.
    """
    limit = RECOMPILE_LIMIT if recompile_limit is None else operator.index(recompile_limit)
    if limit < 1:
        raise ValueError(f"recompile_limit must be at least 1, but is {recompile_limit}")
    if not 0 <= operator.index(bucket_bytes) < 1 << 63:
        raise ValueError(f"bucket_bytes must be a size, or 0, but is {bucket_bytes}")
    again: Any = functools.partial(
        compile,
        fullgraph=fullgraph,
        dynamic=dynamic,
        name=name,
        disable=disable,
        recompile_limit=limit,
        bucket_bytes=bucket_bytes,
        zero_padding=zero_padding,
    )
    if model is None:
        return functools.partial(again, inplace=inplace)
    if isinstance(model, staticmethod | classmethod):
        return type(model)(again(model.__func__))
    if not callable(model):
        raise TypeError(f"pliant.compile takes a function or a module, not {type(model).__name__}")
    if inplace and not isinstance(model, nn.Module):
        raise TypeError(f"only a module can be compiled in place, not a {type(model).__name__}")
    if disable:
        return model
    if isinstance(model, Wrapper):
        model = model._pliant_original
    own_name, home, names = _hooks.identify(model)
    function = _C.compile(
        model,
        name or own_name,
        home,
        names,
        bool(fullgraph),
        dynamic is not False,
        limit,
        bucket_bytes,
        bool(zero_padding),
    )
    if not isinstance(model, nn.Module):
        return dress(function, model, again)
    if inplace:
        return take_over(model, model.__class__, function, again)
    return wrap_module(model, function, again)


def reduce_function(function: Any) -> str | tuple[Any, ...]:
    """A decorated function is pickled by name. Any other is compiled again where it is loaded."""
    name = getattr(function, "__qualname__", "")
    found = sys.modules.get(getattr(function, "__module__", ""))
    for part in name.split("."):
        found = getattr(found, part, None)
    return name if found is function else (function._pliant_rebuild, (function.__wrapped__,))


def allow_compiling(allowed: bool) -> None:
    """Allow or forbid new traces, on all threads. A server can forbid them once it is warm.

    While they are forbidden, a call that fits no trace runs eagerly with one `FallbackWarning`,
    or raises `CaptureError` under ``fullgraph=True``.
    """
    _C.allow_compiling(bool(allowed))


def stats(compiled: Callable[..., Any]) -> Stats:
    """The counters of a function or a module that `compile` returned."""
    return Stats(**_C.stats(function_of(compiled)))


class _Text(str):
    """Shows as itself at a prompt."""

    __slots__ = ()

    def __repr__(self) -> str:
        return str(self)


def explain(compiled: Callable[..., Any], *, html: str | os.PathLike[str] | None = None) -> str:
    """Each trace of a compiled function, with its guards, graph and kernels, and each fallback.

    Args:
        compiled: What `compile` or `load` returned.
        html: Where to save a page that also draws each plan, with the time that its steps took.
    """
    function = compiled if isinstance(compiled, _C.LoadedModel) else function_of(compiled)
    if html is not None:
        Path(html).write_text(_C.draw(function), encoding="utf-8")
    return _Text(_C.explain(function))


def reset() -> None:
    """Drop every trace, loaded kernel and kept buffer, and set all counters to zero."""
    _C.reset()


def function_of(compiled: object) -> _C.CompiledFunction:
    if isinstance(compiled, CompiledModule):
        compiled = compiled._pliant_function
    elif inspect.ismethod(compiled):
        compiled = compiled.__func__
    if not isinstance(compiled, _C.CompiledFunction):
        raise TypeError(f"expected what pliant.compile returned, not {type(compiled).__name__}")
    return compiled
