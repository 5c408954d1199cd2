"""Measure pliant beside its peers. docs/performance.md gives the method."""

import argparse
import dataclasses
import statistics
import time
import warnings
from pathlib import Path

import torch

import pliant
from measures import Program, in_new_process, one_call, peak_megabytes, seconds_per_pass
from real_models import REAL_MODELS
from runtimes import RUNTIMES, exported
from workloads import WORKLOADS, Workload

ROUNDS = 9
SAMPLE_SECONDS = 0.1
REST_SECONDS = 0.05  # the threads of the contender before go on spinning for a while
PEERS = ("eager", "torch.compile", *RUNTIMES)
ALL = REAL_MODELS | WORKLOADS


@dataclasses.dataclass
class Result:
    speeds: dict[str, float]  # each peer's time over pliant's
    cold: dict[str, float]
    megabytes: dict[str, float]
    compiles: int

    def row(self, name: str) -> str:
        cells = [f"{self.speeds[peer]:.2f}x" if peer in self.speeds else "" for peer in PEERS]
        cells += [f"{self.cold['pliant']:.2f} s", f"{self.cold['torch.compile']:.0f} s"]
        cells += [f"{self.megabytes[key]:.0f} MB" for key in ("pliant", "eager")]
        return f"| {name} | {' | '.join(cells)} | {self.compiles} |"


def measure(name: str) -> Result:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    work = ALL[name]()
    peers = work.workaround or work
    compiled = pliant.compile(work.program, fullgraph=True)
    programs: dict[str, tuple[Workload, Program]] = {
        "eager": (peers, peers.program),
        "pliant": (work, compiled),
        "torch.compile": (peers, torch.compile(peers.program, dynamic=True)),
    }
    first = {key: seconds_per_pass(*program, 0) for key, program in programs.items()}
    if work.varying:
        programs |= {key: (work, program) for key, program in exported(work).items()}
    for job, program in programs.values():
        judge = peers if work.is_equivalent else job
        limit = max(work.tolerance, job.tolerance)
        for args, judges_args in zip(job.calls, judge.calls, strict=True):
            wanted = one_call(judge, judge.program, judges_args)
            torch.testing.assert_close(one_call(job, program, args), wanted, rtol=limit, atol=limit)
    if not pick_vec_isa():
        raise RuntimeError("Inductor emits scalar code here, so it would not be a fair peer")

    def sample(job: Workload, program: Program) -> float:
        time.sleep(REST_SECONDS)
        return seconds_per_pass(job, program, SAMPLE_SECONDS)

    rounds = [{key: sample(*p) for key, p in programs.items()} for _ in range(ROUNDS)]
    steady = {key: statistics.median(times[key] for times in rounds) for key in programs}
    return Result(
        speeds={key: steady[key] / steady["pliant"] for key in programs if key != "pliant"},
        cold={key: first[key] - steady[key] for key in first},
        megabytes={key: peak_megabytes(*programs[key]) for key in ("eager", "pliant")},
        compiles=pliant.stats(compiled).compiles,
    )


def plot(results: dict[str, Result], file: Path) -> None:
    from matplotlib import pyplot, ticker

    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False}
    figure, axes = pyplot.subplots(figsize=(7, 4.8), layout="constrained")
    for peer, marker in zip(PEERS, "os^v", strict=True):
        points = [(r.speeds[peer], name) for name, r in results.items() if peer in r.speeds]
        if points:
            axes.plot(*zip(*points, strict=True), marker, label=peer)
    axes.axvline(1, color="grey")
    axes.set(xscale="log", xlabel="the peer's time over pliant's")
    axes.set_xticks([1, 1.5, 2, 3, 5, 10, 20], ["1", "1.5", "2", "3", "5", "10", "20"])
    axes.xaxis.set_minor_locator(ticker.NullLocator())
    axes.invert_yaxis()
    axes.grid(color="0.9")
    axes.legend(loc="lower right")
    figure.savefig(file, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(ALL)}")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the speeds in")
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    titles = ["workload", *(f"v {peer}" for peer in PEERS)]
    titles += ["cold", "torch.compile's", "memory", "eager's", "compiles"]
    print(f"| {' | '.join(titles)} |\n{'|---' * len(titles)}|", flush=True)
    results = {}
    for name in options.names or ALL:
        results[name] = in_new_process(measure, name)
        print(results[name].row(name), flush=True)
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
