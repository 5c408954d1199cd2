"""The parts of Python's `random` whose course depends on the numbers that they draw."""

import random
from collections.abc import Callable
from typing import Any

from pliant import _C


def below(self: random.Random, n: int) -> int:
    if type(self).getrandbits is not random.Random.getrandbits or n < 1 or n >= 1 << 62:
        _C.refuse("it draws an integer from a generator of its own, or from too wide a range")
    return _C.draw_below(self, n.__index__())


def permute(*args: object, **kwargs: object) -> None:
    _C.refuse("it shuffles or samples with Python's `random`")


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    vars(random.Random)["_randbelow_with_getrandbits"]: below,
    random.Random.shuffle: permute,
    random.Random.sample: permute,
}
