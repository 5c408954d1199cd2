"""A compiler for PyTorch programs whose shapes keep changing."""

from pliant import _compatibility  # noqa: F401  # before anything loads the extension
from pliant._api import Stats, allow_compiling, compile, explain, reset, stats
from pliant._errors import CaptureError, FallbackWarning, GuardError, LoadError, SaveError
from pliant._marks import mark_dynamic, mark_static
from pliant._saving import load, save

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "GuardError",
    "LoadError",
    "SaveError",
    "Stats",
    "allow_compiling",
    "compile",
    "explain",
    "load",
    "mark_dynamic",
    "mark_static",
    "reset",
    "save",
    "stats",
]
