"""What pliant raises and warns."""


class CaptureError(RuntimeError):
    """A function compiled with ``fullgraph=True`` does something that cannot be captured."""


class FallbackWarning(UserWarning):
    """A compiled function does something that cannot be captured, so it runs eagerly."""


class MarkError(ValueError):
    """A size is outside the range that its dimension was marked with."""


class SaveError(RuntimeError):
    """A compiled function does something that a file cannot carry."""


class LoadError(RuntimeError):
    """A file is not a saved model that this release can load."""


class GuardError(RuntimeError):
    """No trace of a loaded model serves a call."""
