"""What the observer puts in place of calls that it cannot see."""

from typing import Any

from pliant import _C


class ByMethod:
    """Stands for ``x`` in ``x[key]`` if the method is in C, and calls that where it is observed."""

    def __init__(self, x: Any) -> None:
        self.x = x

    def __getitem__(self, key: Any) -> Any:
        return object.__getattribute__(self.x, "__getitem__")(key)

    def __setitem__(self, key: Any, value: Any) -> None:
        object.__getattribute__(self.x, "__setitem__")(key, value)

    def __delitem__(self, key: Any) -> None:
        object.__getattribute__(self.x, "__delitem__")(key)


class Unlocked:
    """Stands for a lock in a `with`. src/python/observer/locks.h says when that is allowed."""

    def __init__(self, sources_before: int) -> None:
        self.sources_before = sources_before

    def __enter__(self) -> bool:
        return True

    def __exit__(self, *_: object) -> None:
        _C.leave_lock(self.sources_before)
