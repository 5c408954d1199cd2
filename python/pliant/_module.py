"""A compiled module: the same module, with another ``__call__``."""

import types
from collections.abc import Callable
from typing import Any, TypeVar, cast

from torch import nn

M = TypeVar("M", bound=nn.Module)


class CompiledModule:
    """Comes before the module's own class, and shares the module's ``__dict__``.

    So parameters, ``state_dict`` keys, ``train()`` and every attribute are the original's, and a
    method that calls ``self(...)``, such as ``generate``, runs the compiled code.
    """

    __slots__ = ()
    _pliant_original: nn.Module
    _pliant_function: Callable[..., Any]
    _pliant_rebuild: Callable[[nn.Module], nn.Module]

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


def wrap_module(
    module: M, function: Callable[..., Any], rebuild: Callable[[nn.Module], nn.Module]
) -> M:
    state = {"_pliant_original": module, "_pliant_function": function, "_pliant_rebuild": rebuild}
    original = type(module)
    body = {"__slots__": tuple(state), "__module__": original.__module__}
    subclass = types.new_class(
        original.__name__, (CompiledModule, original), exec_body=lambda names: names.update(body)
    )
    compiled: object = object.__new__(subclass)
    for name, value in {**state, "__dict__": vars(module)}.items():
        object.__setattr__(compiled, name, value)
    return cast("M", compiled)
