"""What the extension calls back, outside a capture."""

import inspect
import logging
import os
import warnings
from collections.abc import Callable
from typing import Any

from torch import nn

from pliant._errors import CaptureError, FallbackWarning, MarkError
from pliant._marks import read_marks

__all__ = ["CaptureError", "MarkError", "read_marks"]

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
    warnings.warn(f"pliant runs {name} eagerly: {reason}", FallbackWarning, stacklevel=2)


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
    return name, f"{code.co_filename}:{code.co_firstlineno}" if code else name, names


start_logging(os.environ.get("PLIANT_LOG", "").lower())
