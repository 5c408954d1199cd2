"""Long-lived processes: the disk cache, forks, interrupts, memory, and another torch."""

import ctypes
import gc
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader

import pliant
from harness import assert_same, randn

WHOLE = bool(os.environ.get("PLIANT_TEST_ALL"))

SERVE = """
import torch, pliant
fn = lambda x: ((x.sin() @ x.T).softmax(-1) @ x).tanh()
compiled = pliant.compile(fn, fullgraph=True)
for x in torch.ones(40, 16).cumsum(0).cos().split([9, 31]):
    torch.testing.assert_close(compiled(x), fn(x))
print(pliant.stats(compiled).cache_hits, pliant._C.kernels_compiled())
"""


def run(code, **variables):
    environment = {k: v for k, v in os.environ.items() if k != "PLIANT_CACHE_DIR"} | variables
    return subprocess.run(
        [sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )


def serve(**variables):
    done = run(SERVE, **variables)
    assert done.returncode == 0, done.stderr
    return [int(word) for word in done.stdout.split()]


def test_a_second_process_generates_no_machine_code(tmp_path):
    with ThreadPoolExecutor(2) as pool:
        first = list(pool.map(lambda _: serve(XDG_CACHE_HOME=str(tmp_path)), range(2)))
    kernels = sum(first[0])
    assert serve(PLIANT_CACHE_DIR=str(tmp_path / "pliant")) == [kernels, 0]

    damaged = next(path for path in tmp_path.rglob("*") if path.is_file())
    damaged.write_bytes(damaged.read_bytes()[:-1] + b"?")
    assert serve(XDG_CACHE_HOME=str(tmp_path)) == [kernels - 1, 1]


def test_another_torch_is_refused_with_advice():
    done = run("import torch; torch.__version__ = '2.3.0+cpu'; import pliant")
    assert done.returncode == 1
    assert "ImportError" in done.stderr
    assert "torch 2.3.0+cpu is installed. Either run `pip install torch==" in done.stderr


def attend(x):
    return (x.sin() @ x.T).softmax(-1) @ x


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_in_the_workers_of_a_data_loader():
    warm, cold = pliant.compile(attend, fullgraph=True), pliant.compile(torch.cos, fullgraph=True)
    warm(randn(600, 32))
    batches = [randn(n, 32) for n in (300, 2, 77, 500)]

    def collate(x):
        return cold(warm(x)), pliant.stats(warm).captures

    loader = DataLoader(batches, None, num_workers=2, collate_fn=collate, timeout=60)
    assert_same([tuple(item) for item in loader], [(attend(x).cos(), 1) for x in batches], 1e-4)


def test_an_interrupt_during_capture_leaves_torch_as_it_was():
    def fn(x, log):
        with torch.no_grad(), torch.autocast("cpu"):
            log.append(x.add_(1))
            for _ in range(rounds[0]):
                pass
        return x * 2

    def state():
        keys = (
            torch._C._dispatch_tls_local_include_set(),
            torch._C._dispatch_tls_local_exclude_set(),
        )
        return str(keys), torch.is_grad_enabled(), sys.gettrace(), torch.compiler.is_compiling()

    compiled, before, x, log, rounds = pliant.compile(fn), state(), torch.zeros(3), [], [10**9]
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        with pytest.raises(KeyboardInterrupt):
            compiled(x, log)
    finally:
        signal.signal(signal.SIGALRM, previous)
    assert (state(), log, x.tolist()) == (before, [], [0, 0, 0])
    rounds[0] = 1
    for n in (2, 5):
        assert_same(compiled(torch.zeros(n), log), torch.full((n,), 2.0))


def megabytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def growth(step, rounds):
    for i in range(rounds // 10):
        step(rounds + i)
    before = megabytes()
    for i in range(rounds):
        step(i)
    return megabytes() - before


def test_memory_is_flat_over_calls():
    compiled = pliant.compile(lambda a, b: a.sin() * b.softmax(0).amax(), fullgraph=True)
    assert growth(lambda i: compiled(*(randn(1 + n) for n in divmod(i, 317))), 100_000) < 2


def test_memory_is_flat_over_compiling_and_dropping():
    def step(i):
        fn = eval(f"lambda x: (x * {i}.5).sum(0) + {i}")
        x = randn(3, 4, grad=True)
        pliant.compile(fn, fullgraph=True)(x).sum().backward()
        assert x.grad[0, 0] == i + 0.5

    rounds = 1000 if WHOLE else 200
    assert growth(step, rounds) < 1 + rounds / 500


def test_a_failed_allocation_raises():
    compiled = pliant.compile(lambda x: (x[:, None] * x).sin(), fullgraph=True)
    huge = torch.ones(1).expand(1 << 24)
    compiled(huge[:5])
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        compiled(huge)
    assert_same(compiled(huge[:3]), torch.ones(3, 3).sin())


def test_more_elements_than_32_bits_can_count():
    def fn(x, i):
        y = x + x.new_ones(())
        return y, y.sum(), y.view(-1)[i]

    compiled, rows = pliant.compile(fn, fullgraph=True), (1 << 21) + 1
    line = torch.arange(1024).to(torch.uint8) % 100
    compiled(line.expand(3, -1), torch.tensor([5]))
    y, total, last = compiled(line.expand(rows, -1), torch.tensor([rows * 1024 - 1]))
    assert_same((y[-1], total, last), (line + 1, (line + 1).sum() * rows, line[-1:] + 1))
    assert pliant.stats(compiled).eager_calls == 0
