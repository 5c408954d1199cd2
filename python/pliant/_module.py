"""A compiled module: the same module, with another ``__call__``."""

import copy
import functools
import inspect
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
    last = module._pliant_forward[0]
    if last is None or last.__wrapped__ != forward:
        last = dress(_C.share(module._pliant_function, forward), forward, module._pliant_rebuild)
        # Libraries that patch a module look for these.
        names = [name for name in ("__self__", "__func__", "__code__") if hasattr(forward, name)]
        vars(last).update({name: getattr(forward, name) for name in names})
        module._pliant_forward[0] = last
    return cast("Callable[..., Any]", last)


def with_compiled_parts(module: "CompiledModule", value: Any) -> Any:
    """A module's method runs natively, and the modules that it calls are compiled."""
    if not inspect.ismethod(value) or not isinstance(value.__self__, nn.Module):
        return value
    function = value.__func__
    if not inspect.isfunction(function) or function.__name__ in vars(nn.Module):
        return value
    if function not in module._pliant_methods:
        made = _C.share_with_parts(module._pliant_function, function)
        module._pliant_methods[function] = dress(made, function, module._pliant_rebuild)
        vars(made).update(__code__=function.__code__)  # by which libraries tell an override
    return types.MethodType(module._pliant_methods[function], value.__self__)


class Method:
    """Stands before a method of the module's class, such as ``generate`` or ``training_step``."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, module: "CompiledModule | None", cls: Any) -> Any:
        if module is None:
            return getattr(cls.__bases__[-1], self.name)
        return with_compiled_parts(module, getattr(super(CompiledModule, module), self.name))


class Forward:
    """``compiled.forward`` is compiled too. As in eager, it leaves out the module's own hooks."""

    def __get__(self, module: "CompiledModule | None", cls: Any) -> Any:
        return cls.__bases__[-1].forward if module is None else compiled_forward(module)

    def __set__(self, module: "CompiledModule", value: Any) -> None:
        module._pliant_original.forward = value

    def __delete__(self, module: "CompiledModule") -> None:
        del module._pliant_original.forward


class CompiledModule:
    """Comes before the module's own class, and shares the module's ``__dict__``.

    So parameters, ``state_dict`` keys, ``train()`` and every attribute are the original's, and a
    method that calls ``self(...)`` or a submodule runs compiled code.
    """

    __slots__ = ()
    _pliant_original: nn.Module
    _pliant_function: _C.CompiledFunction
    _pliant_forward: list[Any]  # the last that was made
    _pliant_methods: dict[Callable[..., Any], Callable[..., Any]]
    _pliant_rebuild: Callable[[nn.Module], nn.Module]

    forward = Forward()

    def __init_subclass__(cls) -> None:
        """The module's class is not told of a subclass that is no new kind of model."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """``type(self)(...)``, as in a slice of a ``Sequential``, makes an ordinary module."""
        return cls.__bases__[-1](*args, **kwargs)

    # A parametrization works by replacing the module's class.
    @property
    def __class__(self) -> type:
        return type(self._pliant_original)

    @__class__.setter
    def __class__(self, value: type) -> None:
        self._pliant_original.__class__ = value

    def __getattr__(self, name: str) -> Any:
        return with_compiled_parts(self, getattr(self._pliant_original, name))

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


def twin_of(module: M, cls: type) -> M:
    twin: object = object.__new__(cls)
    object.__setattr__(twin, "__dict__", vars(module))
    return cast("M", twin)


def compiled_class(original: type, attributes: dict[str, Any], *first: type) -> type:
    names = {name for base in original.__mro__ for name in vars(base)} - set(dir(nn.Module))
    methods = {
        name: Method(name)
        for name in names
        if not name.startswith("__") and inspect.isfunction(inspect.getattr_static(original, name))
    }
    body = {**methods, **attributes, "__module__": original.__module__}
    bases = (*first, CompiledModule, original)
    return types.new_class(original.__name__, bases, exec_body=lambda names: names.update(body))


def laid_out_like(cls: Any) -> type:
    """An empty class. An object may change to a class whose first base is laid out like its own."""
    while cls.__dictoffset__:
        cls = cls.__base__
    return type(cls)("Layout", (cls,), {"__orig_bases__": ()})  # type: ignore[no-any-return]


def state_for(module: nn.Module, function: _C.CompiledFunction, rebuild: Any) -> dict[str, Any]:
    return {
        "_pliant_original": module,
        "_pliant_function": function,
        "_pliant_forward": [None],
        "_pliant_methods": {},
        "_pliant_rebuild": rebuild,
    }


def wrap_module(module: M, function: _C.CompiledFunction, rebuild: Callable[..., Any]) -> M:
    state = state_for(module, function, rebuild)
    compiled = twin_of(module, compiled_class(type(module), {"__slots__": tuple(state)}))
    for name, value in state.items():
        object.__setattr__(compiled, name, value)
    return compiled


def take_over(module: M, twin: M, function: _C.CompiledFunction, rebuild: Callable[..., Any]) -> M:
    """Makes a module itself the compiled one, and its twin the original.

    An object cannot gain slots, so its new class holds the state.
    """
    state = {name: staticmethod(x) for name, x in state_for(twin, function, rebuild).items()}
    cls = compiled_class(type(twin), {**state, "__slots__": ()}, laid_out_like(type(twin)))
    vars(object)["__class__"].__set__(module, cls)
    return module
