"""A compiled module: the same state, in a subclass whose calls are compiled."""

import contextlib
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
    forward = module._pliant_plain_forward()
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
        vars(module)["forward"] = value

    def __delete__(self, module: "CompiledModule") -> None:
        if vars(module).pop("forward", self) is self:
            raise AttributeError("forward")


class PassesOn(type):
    """The metaclass. What a module does with `type(self)` is done with its own class."""

    def __call__(cls, /, *args: Any, **kwargs: Any) -> Any:
        return cls.__bases__[-1](*args, **kwargs)

    def __setattr__(cls, name: str, value: Any) -> None:
        is_bookkeeping = name in ("__abstractmethods__", "_abc_impl")
        type.__setattr__(cls if is_bookkeeping else cls.__bases__[-1], name, value)


class CompiledModule:
    """Comes before the module's own class, so that its methods run compiled code."""

    __slots__ = ()
    _pliant_function: _C.CompiledFunction
    _pliant_forward: list[Any]  # the last that was made
    _pliant_methods: dict[Callable[..., Any], Callable[..., Any]]
    _pliant_rebuild: Callable[..., nn.Module]
    _pliant_plain_forward: Callable[[], Callable[..., Any]]

    forward = Forward()

    def __init_subclass__(cls) -> None:
        """The module's class is not told of a subclass that is no new kind of model."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        own: Any = cls.__bases__[-1] if isinstance(cls, PassesOn) else cls
        return own.__new__(own, *args, **kwargs)


class Wrapper(CompiledModule):
    """Shares the module's ``__dict__``, and so its parameters and attributes."""

    __slots__ = ()
    _pliant_original: nn.Module

    def _pliant_plain_forward(self) -> Callable[..., Any]:
        return self._pliant_original.forward

    # A parametrization works by replacing the module's class.
    @property
    def __class__(self) -> type:
        return self._pliant_original.__class__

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


class InPlace(CompiledModule):
    """The module itself. It is called as ever, so its own hooks run natively around `forward`."""

    __slots__ = ()

    def _pliant_plain_forward(self) -> Callable[..., Any]:
        forward = vars(self).get("forward") or cast("Any", super(CompiledModule, self)).forward
        return cast("Callable[..., Any]", forward)

    @property
    def __class__(self) -> type:
        return type(self).__bases__[-1]

    @__class__.setter
    def __class__(self, value: type) -> None:
        take_over(cast("nn.Module", self), value, self._pliant_function, self._pliant_rebuild)

    def __getattr__(self, name: str) -> Any:
        return with_compiled_parts(self, cast("Any", super()).__getattr__(name))

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        make, args, *rest = cast("tuple[Any, ...]", super().__reduce_ex__(2))
        args = tuple(self.__class__ if arg is type(self) else arg for arg in args)
        return made_in_place, (self._pliant_rebuild, make, args), *rest


def made_in_place(rebuild: Callable[..., Any], make: Callable[..., Any], args: Any) -> Any:
    """Pickles refer to this by name."""
    return rebuild(make(*args), inplace=True)


def compiled_class(original: type, attributes: dict[str, Any], *first: type) -> type:
    names = {name for base in original.__mro__ for name in vars(base)} - set(dir(nn.Module))
    body = {
        name: Method(name)
        for name in names
        if not name.startswith("__") and inspect.isfunction(inspect.getattr_static(original, name))
    }
    with contextlib.suppress(KeyError):  # fx wraps a class again unless it has this of its own
        body["_wrapped_call"] = vars(original)["_wrapped_call"]
    body.update(attributes, __module__=cast("Any", original.__module__))
    metaclass = type("PassesOn", (PassesOn, type(original)), {})
    options = {"metaclass": metaclass}
    return types.new_class(original.__name__, (*first, original), options, lambda x: x.update(body))


def laid_out_like(cls: Any) -> type:
    """An empty class. An object may change to a class whose first base is laid out like its own."""
    while cls.__dictoffset__:
        cls = cls.__base__
    return type(cls)("Layout", (cls,), {"__orig_bases__": ()})  # type: ignore[no-any-return]


def state_for(function: _C.CompiledFunction, rebuild: Any) -> dict[str, Any]:
    return {
        "_pliant_function": function,
        "_pliant_forward": [None],
        "_pliant_methods": {},
        "_pliant_rebuild": rebuild,
    }


def slot_of_original(slot: Any) -> property:
    return property(
        lambda wrapper: slot.__get__(wrapper._pliant_original),
        lambda wrapper, value: slot.__set__(wrapper._pliant_original, value),
        lambda wrapper: slot.__delete__(wrapper._pliant_original),
    )


def wrap_module(module: M, function: _C.CompiledFunction, rebuild: Callable[..., Any]) -> M:
    state, cls = {"_pliant_original": module, **state_for(function, rebuild)}, module.__class__
    attributes: dict[str, Any] = {
        name: slot_of_original(value)
        for base in cls.__mro__
        for name, value in vars(base).items()
        if inspect.ismemberdescriptor(value)
    }
    if hasattr(cls, "__del__"):
        attributes["__del__"] = lambda wrapper: None
    wrapper: object = object.__new__(
        compiled_class(cls, {**attributes, "__slots__": tuple(state)}, Wrapper)
    )
    for name, value in {**state, "__dict__": vars(module)}.items():
        object.__setattr__(wrapper, name, value)
    return cast("M", wrapper)


def take_over(module: M, cls: type, function: _C.CompiledFunction, rebuild: Any) -> M:
    """An object cannot gain slots, so its new class holds the state."""

    def compiling(duplicate: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args: rebuild(duplicate(*args), inplace=True)

    body: dict[str, Any] = {k: staticmethod(x) for k, x in state_for(function, rebuild).items()}
    for name in ("__copy__", "__deepcopy__"):
        if hasattr(cls, name):
            body[name] = compiling(getattr(cls, name))
    compiled = compiled_class(cls, {**body, "__slots__": ()}, laid_out_like(cls), InPlace)
    vars(object)["__class__"].__set__(module, compiled)
    return module
