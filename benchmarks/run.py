"""Measure pliant beside eager and torch.compile. docs/performance.md gives the method."""

import argparse
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import pliant
from workloads import WORKLOADS, Workload

ROUNDS = 9
SAMPLE_SECONDS = 0.1

Program = Callable[..., Any]


def one_pass(work: Workload, program: Program) -> list[Any]:
    with torch.set_grad_enabled(bool(work.parameters)):
        if work.parameters:
            return [torch.autograd.grad(program(*args), work.parameters) for args in work.calls]
        return [program(*args) for args in work.calls]


def seconds_per_pass(work: Workload, program: Program, at_least: float) -> float:
    passes, start = 0, time.perf_counter()
    while passes == 0 or time.perf_counter() - start < at_least:
        one_pass(work, program)
        passes += 1
    return (time.perf_counter() - start) / passes


def measure(name: str) -> str:
    """One row of the table."""
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    torch.manual_seed(0)
    work = WORKLOADS[name]()
    peers = work.workaround or work
    compiled = pliant.compile(work.program, fullgraph=True)
    programs: dict[str, tuple[Workload, Program]] = {
        "eager": (peers, peers.program),
        "pliant": (work, compiled),
        "torch": (peers, torch.compile(peers.program, dynamic=True)),
    }
    first = {key: seconds_per_pass(*program, 0) for key, program in programs.items()}
    wanted = one_pass(*programs["eager"])
    for program in programs.values():
        torch.testing.assert_close(one_pass(*program), wanted, rtol=1e-4, atol=1e-4)
    if not pick_vec_isa():
        raise RuntimeError("Inductor emits scalar code here, so it would not be a fair peer")

    rounds = [
        {key: seconds_per_pass(*program, SAMPLE_SECONDS) for key, program in programs.items()}
        for _ in range(ROUNDS)
    ]
    steady = {key: statistics.median(times[key] for times in rounds) for key in programs}
    cells = [f"{steady[peer] / steady['pliant']:.2f}x" for peer in ("eager", "torch")]
    cells += [f"{first[key] - steady[key]:.2f} s" for key in ("pliant", "torch")]
    return f"| {name} | {' | '.join(cells)} | {pliant.stats(compiled).compiles} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(WORKLOADS)}")
    names = parser.parse_args().names or list(WORKLOADS)
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print("| workload | v eager | v torch.compile | cold | torch.compile's cold | compiles |")
    print("|---|---|---|---|---|---|", flush=True)
    for name in names:
        # A new process with an empty cache, so that every cold time is cold.
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                print(process.submit(measure, name).result(), flush=True)


if __name__ == "__main__":
    main()
