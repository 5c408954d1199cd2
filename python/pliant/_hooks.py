"""What the extension calls back, outside a capture."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import nn

from pliant import _pieces, _shims
from pliant._errors import CaptureError, FallbackWarning, MarkError
from pliant._marks import read_marks
from pliant._pieces import as_if_whole
from pliant._remedies import remedy_for

__all__ = ["CaptureError", "MarkError", "as_if_whole", "read_marks"]

logger = logging.getLogger("pliant")


def start_logging(setting: str) -> None:
    levels = {"1": logging.INFO, "info": logging.INFO, "debug": logging.DEBUG}
    if setting in ("", "0"):
        return
    if setting not in levels:
        warnings.warn(f"PLIANT_LOG should be 'info' or 'debug', and is {setting!r}", stacklevel=1)
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("pliant %(message)s"))
    # An application that sets up logging of its own would otherwise get each message twice.
    handler.addFilter(lambda _: not logging.getLogger().handlers)
    logger.addHandler(handler)
    logger.setLevel(levels.get(setting, logging.INFO))


def warn_of_fallback(name: str, reason: str) -> None:
    logger.info("runs %s eagerly: %s", name, reason)
    message = f"pliant runs {name} eagerly: {reason}. {remedy_for(reason)}"
    warnings.warn(message, FallbackWarning, stacklevel=2)


def identify(model: Callable[..., Any]) -> tuple[str, str, list[str]]:
    """A name, the file and line of the definition, and the names of the positional parameters."""
    function = model.forward if isinstance(model, nn.Module) else model
    name = type(model).__name__
    if not isinstance(model, nn.Module):
        name = str(getattr(model, "__name__", name))
    try:
        code = getattr(inspect.unwrap(function), "__code__", None)
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # a builtin may have no signature
        return name, name, []
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if isinstance(code, CodeType) and _pieces.is_piece(code):
        name = f"{name} from line {code.co_firstlineno}"
    return name, f"{code.co_filename}:{code.co_firstlineno}" if code else name, names


def split(
    frames: list[tuple[CodeType, int, bool]],
    called: object,
    cache: dict[tuple[int, int | None], tuple[CodeType, CodeType | None]],
) -> list[tuple[CodeType, CodeType]]:
    """The code to run in place of each function that a capture was in when it had to stop."""
    places: list[tuple[CodeType, int | None]] = [(c, line) for c, line, own in frames if own]
    forward = called.forward if isinstance(called, nn.Module) else None
    code = getattr(forward, "__code__", None)
    if hasattr(forward, "_torchdynamo_disable") or getattr(forward, "__func__", 0) in _shims.SHIMS:
        code = None  # a capture runs something else in its place
    if isinstance(code, CodeType) and not any(code is running for running, _, _ in frames):
        places.append((code, None))  # the cause is in a hook
    for code, line in places:
        if (id(code), line) not in cache:
            cache[id(code), line] = code, _pieces.split(code, line)
    found = (cache[id(code), line] for code, line in places)
    return [(code, other) for code, other in found if other is not None]


start_logging(os.environ.get("PLIANT_LOG", "").lower())
