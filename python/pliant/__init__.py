"""A compiler for PyTorch programs whose shapes keep changing."""

from pliant import _compatibility  # noqa: F401  # before anything loads the extension
from pliant._api import Stats, allow_compiling, compile, explain, reset, stats
from pliant._errors import CaptureError, FallbackWarning
from pliant._marks import mark_dynamic, mark_static

__all__ = [
    "CaptureError",
    "FallbackWarning",
    "Stats",
    "allow_compiling",
    "compile",
    "explain",
    "mark_dynamic",
    "mark_static",
    "reset",
    "stats",
]
