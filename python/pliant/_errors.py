"""What pliant raises and warns."""


class CaptureError(RuntimeError):
    """A function compiled with ``fullgraph=True`` does something that cannot be captured."""


class FallbackWarning(UserWarning):
    """A compiled function does something that cannot be captured, so it runs eagerly."""


class MarkError(ValueError):
    """A size is outside the range that its dimension was marked with."""
