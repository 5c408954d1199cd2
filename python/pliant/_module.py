"""A compiled module: the same module, with another ``__call__``."""

import copy
import functools
import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

from pliant import _C

M = TypeVar("M", bound=nn.Module)


def dress(
    function: Any, model: Callable[..., Any], rebuild: Callable[..., Any]
) -> Callable[..., Any]:
    """Gives a compiled function the name and the attributes of what it wraps."""
    functools.update_wrapper(
        function, model, updated=() if isinstance(model, type) else ["__dict__"]
    )
    function._pliant_rebuild = rebuild
    return cast("Callable[..., Any]", function)


def compiled_forward(module: "CompiledModule") -> Callable[..., Any]:
    """It keeps the ``forward`` of this moment, so that a wrapper of it can replace that one."""
    forward = module._pliant_original.forward
    if isinstance(forward, _C.CompiledFunction):
        return forward
    last = module._pliant_forward
    if last is None or last.__wrapped__ != forward:
        last = dress(_C.share(module._pliant_function, forward), forward, module._pliant_rebuild)
        # Libraries that patch a module look for these.
        names = [name for name in ("__self__", "__func__", "__code__") if hasattr(forward, name)]
        vars(last).update({name: getattr(forward, name) for name in names})
        object.__setattr__(module, "_pliant_forward", last)
    return cast("Callable[..., Any]", last)


class Forward:
    """``compiled.forward`` is compiled too. As in eager, it leaves out the module's own hooks."""

    def __get__(self, module: "CompiledModule | None", cls: Any) -> Any:
        return cls.__bases__[1].forward if module is None else compiled_forward(module)

    def __set__(self, module: "CompiledModule", value: Any) -> None:
        module._pliant_original.forward = value

    def __delete__(self, module: "CompiledModule") -> None:
        del module._pliant_original.forward


class CompiledModule:
    """Comes before the module's own class, and shares the module's ``__dict__``.

    So parameters, ``state_dict`` keys, ``train()`` and every attribute are the original's, and a
    method that calls ``self(...)``, such as ``generate``, runs the compiled code.
    """

    __slots__ = ()
    _pliant_original: nn.Module
    _pliant_function: _C.CompiledFunction
    _pliant_forward: Any
    _pliant_rebuild: Callable[[nn.Module], nn.Module]

    forward = Forward()

    def __init_subclass__(cls) -> None:
        """The module's class is not told of a subclass that is no new kind of model."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """``type(self)(...)``, as in a slice of a ``Sequential``, makes an ordinary module."""
        return cls.__bases__[1](*args, **kwargs)

    # A parametrization works by replacing the module's class.
    @property
    def __class__(self) -> type:
        return type(self._pliant_original)

    @__class__.setter
    def __class__(self, value: type) -> None:
        self._pliant_original.__class__ = value

    def __getattr__(self, name: str) -> Any:
        return getattr(self._pliant_original, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._pliant_function(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return self._pliant_rebuild, (self._pliant_original,)

    # The module's class may have these too, and they would not know what to make of this one.
    def __copy__(self) -> nn.Module:
        return self._pliant_rebuild(copy.copy(self._pliant_original))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        module = copy.deepcopy(self._pliant_original, memo)
        return memo[id(self)] if id(self) in memo else self._pliant_rebuild(module)


def wrap_module(
    module: M, function: _C.CompiledFunction, rebuild: Callable[[nn.Module], nn.Module]
) -> M:
    state = {
        "_pliant_original": module,
        "_pliant_function": function,
        "_pliant_forward": None,
        "_pliant_rebuild": rebuild,
    }
    original = type(module)
    body = {"__slots__": tuple(state), "__module__": original.__module__}
    subclass = types.new_class(
        original.__name__, (CompiledModule, original), exec_body=lambda names: names.update(body)
    )
    compiled: object = object.__new__(subclass)
    for name, value in {**state, "__dict__": vars(module)}.items():
        object.__setattr__(compiled, name, value)
    return cast("M", compiled)
