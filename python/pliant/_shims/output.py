"""``print``, logging and warnings: what a capture runs in their place, and what a replay runs."""

import functools
import logging
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from pliant import _C

# Under a capture


def print_later(
    *values: object,
    sep: str | None = None,
    end: str | None = None,
    file: Any = None,
    flush: bool = False,
) -> None:
    file = sys.stdout if file is None else file
    if file is None:
        return
    pieces = []
    for position, value in enumerate(values):
        if position:
            pieces.append(" " if sep is None else sep)
        pieces.append(str(value))
    pieces.append("\n" if end is None else end)
    for piece in pieces:
        if not isinstance(piece, str):
            raise TypeError("sep and end must be None or strings")
        if not _C.defer_if_opaque(file, "write", piece):
            file.write(piece)
    if flush and not _C.defer_if_opaque(file, "flush"):
        file.flush()


def is_enabled_for(self: logging.Logger, level: int) -> bool:
    """The original fills a cache, under a lock."""
    return not self.disabled and self.manager.disable < level >= self.getEffectiveLevel()


def log_later(
    self: logging.Logger,
    level: int,
    msg: object,
    args: tuple[object, ...],
    exc_info: object = None,
    extra: dict[str, object] | None = None,
    stack_info: bool = False,
    stacklevel: int = 1,
) -> None:
    if exc_info or stack_info:
        _C.refuse("it logs an exception or its stack")
    content = _C.snapshot((str(msg), args, extra))
    if content is None:  # some argument shows itself by code of its own, which must run now
        is_mapping = len(args) == 1 and isinstance(args[0], dict)
        content = _C.snapshot((str(msg) % (args[0] if is_mapping else args), (), extra))
    if content is None:
        _C.refuse("it logs an object as `extra`")
    _C.defer(emit_record, self, level, *_C.logging_place(stacklevel), *content)


def get_logger(name: str | None = None) -> logging.Logger:
    if not name or name == logging.root.name:
        return logging.root
    logger = logging.Logger.manager.loggerDict.get(name)
    if not isinstance(logger, logging.Logger):
        _C.warm_up("it makes a logger")
    return logger


def basic_config(**options: object) -> None:
    _C.warm_up("it sets up logging")


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    logging.Logger.isEnabledFor: is_enabled_for,
    logging.Logger._log: log_later,
    logging.getLogger: get_logger,
    logging.basicConfig: basic_config,
}

# After each run


def call_method(receiver: object, name: str, *args: object) -> None:
    getattr(receiver, name)(*args)


def call_with(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    function(*args, **kwargs)


def format_value(conversion: int, value: object, specification: str = "") -> str:
    """One field of an f-string."""
    conversions: dict[int, Callable[[object], str]] = {1: str, 2: repr, 3: ascii}
    return format(conversions[conversion](value) if conversion else value, specification)


def join(*pieces: str) -> str:
    return "".join(pieces)


def as_printed(values: Tensor, history: Tensor | str | bool) -> Tensor:
    """The values, in a tensor that prints as one with this history does.

    The history is another tensor's, the name of an autograd node, or else ``requires_grad``.
    """
    if isinstance(history, nn.Parameter):
        return nn.Parameter(values, history.requires_grad)
    if isinstance(history, Tensor):
        history = type(history.grad_fn).__name__ if history.grad_fn else history.requires_grad
    if history is False:
        return values
    with torch.inference_mode(False), torch.enable_grad():
        leaf = values.clone().requires_grad_()
        return leaf if history is True else _node_named(history)(leaf)


@functools.cache
def _node_named(name: str) -> Callable[[Tensor], Tensor]:
    function: Any = type(name, (torch.autograd.Function,), {"forward": lambda ctx, x: x.clone()})
    function._backward_cls.__name__ = name.rpartition("::")[2]
    return function.apply  # type: ignore[no-any-return]


def emit_record(
    logger: logging.Logger,
    level: int,
    file: str,
    line: int,
    function: str,
    message: str,
    args: tuple[object, ...],
    extra: dict[str, object] | None,
) -> None:
    name = logger.name
    logger.handle(logger.makeRecord(name, level, file, line, message, args, None, function, extra))


def warn_from(
    message: str, category: type[Warning], outwards: int, file: str | None, *place: Any
) -> None:
    """Issue a warning from a line of the captured code, or else from one of its callers."""
    if file is None:
        warnings.warn(message, category, stacklevel=outwards + 1)
        return
    line, names = place
    registry = names.setdefault("__warningregistry__", {})
    module = names.get("__name__", "<string>")
    warnings.warn_explicit(message, category, file, line, module, registry)
