"""NumPy's arrays, scalars and functions inside a compiled function."""

import copy

import numpy as np
import pytest
import torch

import pliant
from harness import assert_same, check, randn


def table(rows, dtype=np.float64):
    return (randn(rows, 4) * 5).numpy().astype(dtype)


def assert_alike(got, want):
    assert type(got) is type(want)
    if isinstance(want, tuple | list):
        for a, b in zip(got, want, strict=True):
            assert_alike(a, b)
    elif isinstance(want, np.ndarray | np.generic):
        np.testing.assert_array_equal(got, want, strict=True)
    else:
        assert_same(got, want)


def centre(a):
    return torch.from_numpy(a - a.sum(axis=0) / len(a)).float().tanh()


def write(a):
    a[0] = 7
    a += 1
    return a.shape, a.max()


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int32])
@pytest.mark.parametrize(
    "fn",
    [
        centre,
        write,
        lambda a: np.where(a > 0, a, 0).cumsum(0),
        lambda a: np.unique(a[:, 0] > 0, return_counts=True),
        lambda a: torch.as_tensor(a @ a.T) * 2,
        lambda a: np.linalg.norm(a, axis=1) * np.arange(len(a)),
        lambda a: torch.tensor(a).abs().numpy().mean(1),
    ],
)
def test_arrays(fn, dtype):
    compiled = pliant.compile(fn, fullgraph=True)
    for rows in (3, 7, 1, 4):
        ours = table(rows, dtype)
        theirs = copy.copy(ours)
        assert_alike((compiled(ours), ours), (fn(theirs), theirs))
    stats = pliant.stats(compiled)
    assert (stats.compiles, stats.eager_calls) == (1, 0)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: x / np.sqrt(x.size(0)),
        lambda x: x * np.log(2) * np.pi,
        lambda x: x.new_ones(int(np.prod(x.shape))),
        lambda x: x * np.ceil(len(x) / 2).item(),
    ],
)
def test_scalars_from_sizes(fn):
    check(fn, *((randn(rows, 2),) for rows in (4, 9, 1)))


def test_an_array_in_state_stays_live():
    weights = np.ones(3, np.float32)
    compiled = pliant.compile(lambda x: x * torch.from_numpy(weights), fullgraph=True)
    compiled(torch.ones(2, 3))
    weights[1] = 5
    assert compiled(torch.ones(1, 3)).tolist() == [[1, 5, 1]]
    assert pliant.stats(compiled).captures == 1


def write_through_a_view(a):
    a[1:][0] = 9
    return a.sum()


@pytest.mark.parametrize(
    ("fn", "prepare"),
    [
        (write_through_a_view, copy.copy),
        (lambda a: a[1:], copy.copy),
        (centre, lambda a: a.copy()[::-1]),
        (lambda a: a + np.random.rand() * 0, copy.copy),
    ],
)
def test_what_a_plan_cannot_show_is_left_to_numpy(fn, prepare):
    a = table(3)
    ours, theirs = prepare(a), prepare(a)
    with pytest.warns(pliant.FallbackWarning):
        got = pliant.compile(fn)(ours)
    want = fn(theirs)
    assert_alike((got, ours), (want, theirs))
    if isinstance(want, np.ndarray):
        assert np.shares_memory(got, ours) == np.shares_memory(want, theirs)


@pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")
@pytest.mark.parametrize("flatten", [np.ravel, np.ascontiguousarray, lambda a: a.reshape(-1)])
@pytest.mark.parametrize("order", [(2, 1, 3), (1, 2, 1)])
def test_sizes_decide_whether_numpy_gives_a_view(flatten, order):
    def fn(a):
        flatten(a)[0] = 9
        return a.sum()

    compiled = pliant.compile(fn)
    for rows in order:
        ours, theirs = np.zeros((rows, 8))[:, :4], np.zeros((rows, 8))[:, :4]
        assert_alike((compiled(ours), ours), (fn(theirs), theirs))
