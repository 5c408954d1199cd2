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
    if work.trains:
        return [torch.autograd.grad(program(*args), args[0]) for args in work.calls]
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
    torch.set_grad_enabled(work.trains)
    programs: dict[str, Program] = {
        "eager": work.program,
        "pliant": pliant.compile(work.program, fullgraph=True),
        "torch": torch.compile(work.program, dynamic=True),
    }
    first = {key: seconds_per_pass(work, program, 0) for key, program in programs.items()}
    wanted = one_pass(work, work.program)
    for program in programs.values():
        torch.testing.assert_close(one_pass(work, program), wanted, rtol=1e-4, atol=1e-4)
    if not pick_vec_isa():
        raise RuntimeError("Inductor emits scalar code here, so it would not be a fair peer")

    rounds = [
        {key: seconds_per_pass(work, program, SAMPLE_SECONDS) for key, program in programs.items()}
        for _ in range(ROUNDS)
    ]
    steady = {key: statistics.median(times[key] for times in rounds) for key in programs}
    cells = [f"{steady[peer] / steady['pliant']:.2f}x" for peer in ("eager", "torch")]
    cells += [f"{first[key] - steady[key]:.2f} s" for key in ("pliant", "torch")]
    return f"| {name} | {' | '.join(cells)} | {pliant.stats(programs['pliant']).compiles} |"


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
