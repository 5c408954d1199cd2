"""``compile``, and the functions that look at what it made."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any, TypeVar, cast, overload

from torch import nn  # loads the libraries that the extension links to

from pliant import _C, _errors, _marks, _shims
from pliant._module import CompiledModule, wrap_module

F = TypeVar("F", bound=Callable[..., Any])

_C.set_hooks(_errors.CaptureError, _errors.warn_of_fallback, _marks.read_marks, _errors.MarkError)
_C.set_shims(_shims.SHIMS)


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
    """Calls of torch's own kernels in that plan."""
    compile_seconds: float
    """Time spent capturing and compiling."""


@overload
def compile(model: F, *, fullgraph: bool = False, dynamic: bool | None = None) -> F: ...
@overload
def compile(
    model: None = None, *, fullgraph: bool = False, dynamic: bool | None = None
) -> Callable[[F], F]: ...
def compile(
    model: Callable[..., Any] | None = None, *, fullgraph: bool = False, dynamic: bool | None = None
) -> Callable[..., Any]:
    """Compile a function or a module, once for every size. It also works as a decorator.

    Args:
        model: What to compile. The work is done in its first call.
        fullgraph: Raise `CaptureError` for what cannot be captured. By default such a call runs
            eagerly, with one `FallbackWarning`.
        dynamic: ``False`` makes every size and number that is not marked dynamic a constant.
    """
    again = functools.partial(compile, fullgraph=fullgraph, dynamic=dynamic)
    if model is None:
        return again
    if not callable(model):
        raise TypeError(f"pliant.compile takes a function or a module, not {type(model).__name__}")
    if isinstance(model, CompiledModule):
        model = model._pliant_original
    is_module = isinstance(model, nn.Module)
    name = type(model).__name__ if is_module else getattr(model, "__name__", type(model).__name__)
    names = _positional_names(cast("nn.Module", model).forward if is_module else model)
    function = _C.compile(model, str(name), names, bool(fullgraph), dynamic is not False)
    if isinstance(model, nn.Module):
        return wrap_module(model, function, again)
    return functools.update_wrapper(function, model, updated=())


def stats(compiled: Callable[..., Any]) -> Stats:
    """The counters of a function or a module that `compile` returned."""
    return Stats(**_C.stats(_function_of(compiled)))


def explain(compiled: Callable[..., Any]) -> str:
    """Each trace of a compiled function, with its guards, graph and kernels, and each fallback."""
    return _C.explain(_function_of(compiled))


def reset() -> None:
    """Drop every trace, kernel and kept buffer, and set all counters to zero."""
    _C.reset()


def _function_of(compiled: object) -> _C.CompiledFunction:
    if isinstance(compiled, CompiledModule):
        compiled = compiled._pliant_function
    elif inspect.ismethod(compiled):
        compiled = compiled.__func__
    if not isinstance(compiled, _C.CompiledFunction):
        raise TypeError(f"expected what pliant.compile returned, not {type(compiled).__name__}")
    return compiled


def _positional_names(function: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin may have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
