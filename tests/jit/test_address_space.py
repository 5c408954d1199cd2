"""Processes that hold much memory, or that may not make any executable."""

import mmap
import os
import re
import subprocess
import sys
import textwrap

import pytest
import torch

import pliant

slow = pytest.mark.skipif("PLIANT_TEST_ALL" not in os.environ, reason="it takes up to 9 GB")

PAST_INT32 = 2**31 + 1000


def warmed(fn, *small):
    """Captures at a small size, so that the large call is a replay."""
    compiled = pliant.compile(fn, fullgraph=True)
    compiled(*small)

    def call(*args):
        result = compiled(*args)
        stats = pliant.stats(compiled)
        assert (stats.compiles, stats.eager_calls) == (1, 0)
        return result

    return call


def marked(size, dtype=torch.int8):
    """Zeros, but for 1 to 5 on both sides of the 32-bit limit."""
    places = torch.tensor([0, 2**31 - 1, 2**31, 2**31 + 1, size - 1])
    x = torch.zeros(size, dtype=dtype)
    x[places] = torch.arange(1, 6).to(dtype)
    return x, places


def small(*shape, dtype=torch.int8):
    return torch.ones(shape, dtype=dtype)


@slow
def test_pointwise_and_cat_past_two_to_the_31():
    x, places = marked(PAST_INT32)
    y = warmed(lambda x: (x * 2).flip(0), small(9))(x)
    assert y[PAST_INT32 - 1 - places].tolist() == [2, 4, 6, 8, 10]
    assert y.count_nonzero() == 5
    del y
    y = warmed(lambda a, b: torch.cat([a + 1, b * 3]), small(9), small(4))(x, small(7))
    assert y[places].tolist() == [2, 3, 4, 5, 6]
    assert y[PAST_INT32:].tolist() == [3] * 7


@slow
def test_reductions_past_two_to_the_31():
    x, _ = marked(PAST_INT32)
    reduce = warmed(lambda x: ((x + 1).sum(), x.amax(), x.argmax(), (x == 0).sum()), small(9))
    assert [y.item() for y in reduce(x)] == [PAST_INT32 + 15, 5, PAST_INT32 - 1, PAST_INT32 - 5]
    grid = x[-8 * (PAST_INT32 // 8) :].view(8, -1)
    for dim in (0, 1):
        got = warmed(lambda x, dim=dim: x.amax(dim), small(3, 4))(grid)
        assert torch.equal(got, grid.amax(dim))


@slow
def test_gather_and_scatter_past_two_to_the_31():
    x, places = marked(PAST_INT32)
    index = torch.tensor([1, 2])
    assert warmed(lambda x, i: x[i] + 1, small(9), index)(x, places).tolist() == [2, 3, 4, 5, 6]
    # A 32-bit index is in range, though the offset that it stands for is not.
    rows = torch.tensor([2**28, PAST_INT32 // 8 - 1], dtype=torch.int32)
    select = warmed(lambda x, i: x.index_select(0, i) * 2, small(3, 4), index.int())
    assert torch.equal(select(x.view(-1, 8), rows), x.view(-1, 8)[rows] * 2)
    add = warmed(lambda x, i, v: x.index_add(0, i, v), small(9), index, small(2))
    y = add(x, places, small(5))
    assert y[places].tolist() == [2, 3, 4, 5, 6]
    assert y.count_nonzero() == 5


@slow
def test_a_product_with_an_operand_past_two_to_the_31():
    # Pages that are never written take no memory.
    a = torch.frombuffer(mmap.mmap(-1, (2**21 + 8) * 4096, mmap.MAP_PRIVATE), dtype=torch.float32)
    a = a.view(-1, 1024)
    a[0], a[-9:] = torch.randn(1024), torch.randn(9, 1024)
    w, v = torch.randn(1024, 3), torch.randn(len(a), 3)
    got = warmed(lambda a, w: (a @ w).relu(), torch.ones(5, 4), torch.ones(4, 3))(a, w)
    for rows in (slice(0, 2), slice(-12, None)):
        torch.testing.assert_close(got[rows], (a[rows] @ w).relu(), rtol=1e-4, atol=1e-4)
    got = warmed(lambda a, v: v.T @ a, torch.ones(5, 4), torch.ones(5, 3))(a, v)
    torch.testing.assert_close(got, v[:1].T @ a[:1] + v[-9:].T @ a[-9:], rtol=1e-4, atol=1e-4)


@slow
def test_a_model_of_over_four_gibibytes():
    layers = [m for _ in range(17) for m in (torch.nn.Linear(8192, 8192), torch.nn.Tanh())]
    model = torch.nn.Sequential(*layers)
    compiled = pliant.compile(model, fullgraph=True)
    with torch.no_grad():
        for rows in (1, 5, 40):
            x = torch.randn(rows, 8192)
            torch.testing.assert_close(compiled(x), model(x))
    stats = pliant.stats(compiled)
    assert (stats.compiles, stats.eager_calls) == (1, 0)


SANDBOXED = """
import ctypes, warnings, torch, pliant

def forbid_executable_memory():
    set_mdwe, refuse_exec_gain = 65, 1
    if ctypes.CDLL(None).prctl(set_mdwe, *map(ctypes.c_ulong, (refuse_exec_gain, 0, 0, 0))):
        raise SystemExit(77)

def expect_fallback(compiled, fn, *args):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        for _ in range(2):
            torch.testing.assert_close(compiled(*args), fn(*args))
    assert ["executable" in str(w.message) for w in seen] == [True], [w.message for w in seen]
"""


def run_sandboxed(program):
    command = [sys.executable, "-c", SANDBOXED + textwrap.dedent(program)]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode == 77:
        pytest.skip("Linux can forbid executable memory from 6.3 on")
    assert done.returncode == 0, done.stderr


def test_without_executable_memory_a_call_runs_eagerly():
    run_sandboxed("""
        forbid_executable_memory()
        for fn in (lambda x: x.sin() + 1, lambda x: x @ x):
            expect_fallback(pliant.compile(fn), fn, torch.randn(40, 40, requires_grad=True))
    """)


def test_executable_memory_may_be_lost_after_the_first_calls():
    run_sandboxed("""
        add, product = (lambda x, y: x + y), (lambda x, y: x @ y)
        warm_add, warm_product = pliant.compile(add), pliant.compile(product)
        x = torch.randn(48, 48)
        warm_add(x, x + 1), warm_product(x, x + 1)
        forbid_executable_memory()
        torch.testing.assert_close(warm_add(x, x * 2), x * 3)
        assert pliant.stats(warm_add).eager_calls == 0
        expect_fallback(warm_add, add, x, torch.randn(48, 1))
        expect_fallback(warm_product, product, torch.randn(1, 48), torch.randn(48, 37))
    """)


def test_the_extension_needs_only_torch_and_what_every_linux_has():
    table = subprocess.check_output(["readelf", "-d", pliant._C.__file__], text=True)
    needed = {name.split(".")[0] for name in re.findall(r"NEEDED.*\[(.*)\]", table)}
    torchs = {"libtorch_cpu", "libtorch_python", "libc10"}
    system = {"libc", "libm", "libdl", "librt", "libpthread", "libstdc++", "libgcc_s", "libz"}
    assert {name for name in needed - system if not name.startswith("ld-linux")} == torchs
