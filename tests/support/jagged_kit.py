"""Batches and their rows, for the tests of jagged tensors."""

import time

import pytest
import torch
import torch.nn.functional as F
from torch.nested import nested_tensor_from_jagged as from_jagged

import pliant

LENGTHS = [(3, 1, 2), (2, 5), (1, 1, 4, 2)]

either_way = pytest.mark.parametrize(
    "falls_back",
    [False, pytest.param(True, marks=pytest.mark.filterwarnings("ignore::pliant.FallbackWarning"))],
)


def offsets_of(lengths):
    return F.pad(torch.tensor(lengths).cumsum(0), (1, 0))


def batch_of(lengths, width=2, grad=False):
    values = torch.randn(sum(lengths), width, dtype=torch.float64, requires_grad=grad)
    return from_jagged(values, offsets_of(lengths))


def rows_of(x):
    if not x.is_nested:
        return list(x)
    starts = x.offsets().tolist()
    lengths = (x.offsets().diff() if x.lengths() is None else x.lengths()).tolist()
    values = x.values()
    return [values.narrow(x._ragged_idx - 1, s, n) for s, n in zip(starts, lengths, strict=False)]


def compile_to(fn, falls_back):
    """A compiled function that plans serve, or one that always falls back."""
    if falls_back:
        return pliant.compile(lambda *args: time.time() and fn(*args))
    return pliant.compile(fn, fullgraph=True)


def assert_served(compiled, falls_back):
    stats = pliant.stats(compiled)
    assert stats.eager_calls == (stats.calls if falls_back else 0)
    assert stats.compiles == (0 if falls_back else 1), pliant.explain(compiled)
