"""Sees to it that a test of compiled code runs compiled code.

Eager passes any comparison with eager. So each call must be served by a plan, unless it raises or
the test has expected a `FallbackWarning`. One that it does not expect is an error by itself.
"""

import contextlib
import functools
from unittest import mock

import pliant

warned = []


def note_and_warn(name, reason, warn=pliant._hooks.warn_of_fallback):
    warned.append(name)
    warn(name, reason)


with mock.patch.object(pliant._hooks, "warn_of_fallback", note_and_warn):
    pliant._C.set_hooks(pliant._hooks)


def really(compile):
    """As `compile`, but it fails unless what it returns has pliant's counters."""

    @functools.wraps(compile)
    def checked(model=None, **options):
        compiled = compile(model, **options)
        if model is None:
            return functools.partial(checked, **options)
        if not options.get("disable"):
            is_descriptor = isinstance(compiled, staticmethod | classmethod)
            pliant.stats(compiled.__func__ if is_descriptor else compiled)
        return compiled

    return checked


@contextlib.contextmanager
def by_plans():
    warned.clear()
    before = pliant._C.eager_returns()
    with mock.patch.object(pliant, "compile", really(pliant.compile)):
        yield
    count = pliant._C.eager_returns() - before
    assert warned or not count, f"{count} calls ran eagerly, and neither raised nor warned"
