"""Measure pliant on a GPU beside eager and torch.compile, by the method of run.py."""

import statistics
import warnings
from collections.abc import Callable

import torch

import pliant
from measures import Program, in_new_process, one_call, seconds_per_pass
from workloads import WORKLOADS

NAMES = ["small_tensors", "norm_and_softmax", "bert", "mlp_training", "jagged_attention"]
ROUNDS = 5
SAMPLE_SECONDS = 0.05


def inductor(program: Program) -> Program:
    return torch.compile(program, dynamic=True)


def measure(name: str, device: str = "cuda", peer: Callable[[Program], Program] = inductor) -> str:
    """A row of the table. Each peer's time is over pliant's."""
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    with torch.device(device):
        work = WORKLOADS[name]()
    peers = work.workaround or work
    compiled = pliant.compile(work.program, fullgraph=True)
    programs = [(peers, peers.program), (work, compiled), (peers, peer(peers.program))]
    first = [seconds_per_pass(*program, 0) for program in programs]
    for job, program in programs[1:]:
        for args, peers_args in zip(job.calls, peers.calls, strict=True):
            wanted = one_call(peers, peers.program, peers_args)
            torch.testing.assert_close(one_call(job, program, args), wanted, rtol=1e-4, atol=1e-4)

    rounds = [[seconds_per_pass(*p, SAMPLE_SECONDS) for p in programs] for _ in range(ROUNDS)]
    eager, ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    cells = [name, f"{eager / ours:.2f}x", f"{theirs / ours:.2f}x"]
    cells += [f"{ours / len(work.calls) * 1e6:.0f} us", f"{first[1] - ours:.2f} s"]
    cells += [f"{first[2] - theirs:.0f} s", str(pliant.stats(compiled).compiles)]
    return f"| {' | '.join(cells)} |"


if __name__ == "__main__":
    print("| workload | v eager | v torch.compile | a call | cold | its cold | compiles |")
    print("|---|---|---|---|---|---|---|", flush=True)
    for name in NAMES:
        print(in_new_process(measure, name), flush=True)
