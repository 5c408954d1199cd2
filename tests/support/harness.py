"""Compares a compiled function with eager on everything that a caller can see."""

import copy

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map

import pliant

GENERATORS = [torch]  # the modules whose random state is compared


def tensors(value):
    return [x for x in tree_leaves(value) if isinstance(x, torch.Tensor)]


def twin(args, device=None):
    """A copy with the same strides, aliasing and requires_grad, on this device if one is given."""
    storages, seen = {}, {}

    def duplicate(x):
        if not isinstance(x, torch.Tensor):
            return copy.copy(x)
        if x.layout != torch.strided:
            return x.detach().to(device, copy=True).requires_grad_(x.requires_grad)
        if id(x) not in seen:
            storage = x.untyped_storage()
            if storage._cdata not in storages:
                whole = torch.empty(0, dtype=torch.uint8, device=x.device).set_(storage)
                storages[storage._cdata] = whole.to(device, copy=True).untyped_storage()
            y = torch.empty(0, dtype=x.dtype, device=device or x.device)
            y.set_(storages[storage._cdata], x.storage_offset(), x.shape, x.stride())
            seen[id(x)] = y.requires_grad_(x.requires_grad)
        return seen[id(x)]

    return tree_map(duplicate, args)


def strides(x):
    """Those that are specified: of the dimensions that have a choice of index."""
    return [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel() > 0]


def aliasing(values):
    homes = [x.untyped_storage()._cdata if x.numel() else None for x in values]
    return [homes.index(home) for home in homes]


def assert_same(got, want, tolerance=None):
    (got, got_structure), (want, want_structure) = tree_flatten(got), tree_flatten(want)
    assert got_structure == want_structure
    limits = {} if tolerance is None else {"rtol": tolerance, "atol": tolerance}
    for a, b in zip(got, want, strict=True):
        assert type(a) is type(b)
        if isinstance(b, torch.Tensor | float):
            torch.testing.assert_close(a, b, equal_nan=True, **limits)
        else:
            assert a == b


def gradients(result, inputs):
    outputs = [y for y in tensors(result) if y.requires_grad]
    inputs = [x for x in inputs if x.requires_grad]
    if not outputs or not inputs:
        return []
    tangents = [
        torch.linspace(-1, 2, y.numel()).to(y.device, y.dtype).view(y.shape) for y in outputs
    ]
    found = torch.autograd.grad(outputs, inputs, tangents, allow_unused=True)
    # Whether an input with no elements gets an empty gradient or none is unspecified.
    return [g for g, x in zip(found, inputs, strict=True) if x.numel()]


def assert_call_matches(compiled, fn, args, tolerance=None, layouts=True):
    """Makes one call on each side. Returns whether eager raised."""
    ours, theirs = twin(args), twin(args)
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    outcomes = []
    for function, given in ((fn, theirs), (compiled, ours)):
        torch.manual_seed(1)
        try:
            outcomes.append((function(*given), [each.get_rng_state() for each in GENERATORS]))
        except pliant.CaptureError:
            raise
        except Exception as error:
            outcomes.append(error)
    want, got = outcomes
    if isinstance(want, Exception):
        assert type(got) is type(want), f"expected {want!r}, got {got!r}"
        assert_same(tensors(ours), tensors(theirs), tolerance)
        return True
    if isinstance(got, Exception):
        raise got
    assert_same((got, tensors(ours)), (want, tensors(theirs)), tolerance)
    seen, expected = tensors([ours, got[0]]), tensors([theirs, want[0]])
    assert [x.requires_grad for x in seen] == [x.requires_grad for x in expected]
    assert aliasing(seen) == aliasing(expected)
    if layouts:
        assert [strides(x) for x in seen] == [strides(x) for x in expected]
    wanted = gradients(want[0], tensors(theirs) + parameters)
    assert_same(gradients(got[0], tensors(ours) + parameters), wanted, tolerance)
    return False


def check(fn, *calls, compiles=1, captures=None, tolerance=None, **options):
    """Every call matches eager, and only the ones that raise run eagerly."""
    compiled = pliant.compile(fn, fullgraph=True, **options)
    raised = sum(assert_call_matches(compiled, fn, args, tolerance) for args in calls)
    stats = pliant.stats(compiled)
    assert raised < len(calls)
    assert stats.eager_calls == raised
    assert stats.compiles == compiles, pliant.explain(compiled)
    assert stats.captures == (compiles if captures is None else captures), pliant.explain(compiled)
    return compiled


def needs(owner, name):
    """Skips a test of something that the installed release of torch lacks."""
    reason = f"torch {torch.__version__} has no {name}"
    return pytest.mark.skipif(not hasattr(owner, name), reason=reason)


def needs_release(version, lack):
    return pytest.mark.skipif(
        torch.__version__ < version, reason=f"torch {torch.__version__}: {lack}"
    )


def randn(*shape, grad=False):
    return torch.randn(shape, requires_grad=grad)
