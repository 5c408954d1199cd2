"""What a capture has in place of `RemovableHandle`, whose class counts the hooks ever added."""

from collections.abc import Callable
from typing import Any

from torch.utils.hooks import RemovableHandle


class Key:
    """Differs from every other key, as the count would."""


class Handle:
    """Takes a hook out of the dicts that its caller puts it in."""

    def __init__(self, hooks_dict: Any, *, extra_dict: Any = None) -> None:
        extra = [extra_dict] if isinstance(extra_dict, dict) else extra_dict or []
        self.id, self.dicts = Key(), (hooks_dict, *extra)

    def remove(self) -> None:
        for hooks in self.dicts:
            hooks.pop(self.id, None)

    def __enter__(self) -> "Handle":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def add(hooks: dict[object, Callable[..., Any]], hook: Callable[..., Any]) -> Handle:
    handle = Handle(hooks)
    hooks[handle.id] = hook
    return handle


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {RemovableHandle: Handle}
