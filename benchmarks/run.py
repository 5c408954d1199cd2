"""Measure pliant beside eager and torch.compile. docs/performance.md gives the method."""

import argparse
import dataclasses
import statistics
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch

import pliant
from measures import Program, in_new_process, one_call, peak_megabytes, seconds_per_pass
from workloads import WORKLOADS, Workload

ROUNDS = 9
SAMPLE_SECONDS = 0.1


@dataclasses.dataclass
class Result:
    speeds: dict[str, float]  # each peer's time over pliant's
    cold: dict[str, float]
    megabytes: dict[str, float]
    compiles: int

    def row(self, name: str) -> str:
        cells = [f"{self.speeds[peer]:.2f}x" for peer in ("eager", "torch.compile")]
        cells += [f"{self.cold['pliant']:.2f} s", f"{self.cold['torch.compile']:.0f} s"]
        cells += [f"{self.megabytes[key]:.0f} MB" for key in ("pliant", "eager")]
        return f"| {name} | {' | '.join(cells)} | {self.compiles} |"


def onnx_runtime(work: Workload) -> Program:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    shapes = [{0: torch.export.Dim.DYNAMIC, 1: torch.export.Dim.DYNAMIC}] * len(work.calls[0])
    with tempfile.TemporaryDirectory() as folder:
        file = f"{folder}/model.onnx"
        model: Any = work.program
        torch.onnx.export(model.eval(), work.calls[0], file, dynamic_shapes=shapes, verbose=False)
        session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    names = [given.name for given in session.get_inputs()]

    def run(*args: torch.Tensor) -> torch.Tensor:
        feed = {name: x.numpy() for name, x in zip(names, args, strict=True)}
        return torch.from_numpy(session.run(None, feed)[0])

    return run


def measure(name: str) -> Result:
    from torch._inductor.cpu_vec_isa import pick_vec_isa

    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    work = WORKLOADS[name]()
    peers = work.workaround or work
    compiled = pliant.compile(work.program, fullgraph=True)
    programs: dict[str, tuple[Workload, Program]] = {
        "eager": (peers, peers.program),
        "pliant": (work, compiled),
        "torch.compile": (peers, torch.compile(peers.program, dynamic=True)),
    }
    first = {key: seconds_per_pass(*program, 0) for key, program in programs.items()}
    if name == "bert":
        programs["ONNX Runtime"] = (work, onnx_runtime(work))
    for job, program in programs.values():
        for args, peers_args in zip(job.calls, peers.calls, strict=True):
            wanted = one_call(peers, peers.program, peers_args)
            torch.testing.assert_close(one_call(job, program, args), wanted, rtol=1e-4, atol=1e-4)
    if not pick_vec_isa():
        raise RuntimeError("Inductor emits scalar code here, so it would not be a fair peer")

    rounds = []
    for _ in range(ROUNDS):
        rounds.append({key: seconds_per_pass(*p, SAMPLE_SECONDS) for key, p in programs.items()})
        if "ONNX Runtime" in programs:  # its idle threads spin for a while, and would slow the next
            seconds_per_pass(*programs["eager"], 0)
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
    figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
    for peer, marker in {"eager": "o", "torch.compile": "s", "ONNX Runtime": "^"}.items():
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
    parser.add_argument("names", nargs="*", help=f"some of: {', '.join(WORKLOADS)}")
    parser.add_argument("--plot", type=Path, help="an SVG file to draw the speeds in")
    options = parser.parse_args()
    if unknown := set(options.names) - set(WORKLOADS):
        parser.error(f"no such workload: {', '.join(sorted(unknown))}")

    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads\n")
    print(
        "| workload | v eager | v torch.compile | cold | its cold | memory | eager's | compiles |"
    )
    print("|---|---|---|---|---|---|---|---|", flush=True)
    results = {}
    for name in options.names or WORKLOADS:
        results[name] = in_new_process(measure, name)
        print(results[name].row(name), flush=True)
    if "bert" in results:
        print(f"\nbert v ONNX Runtime: {results['bert'].speeds['ONNX Runtime']:.2f}x")
    if options.plot:
        plot(results, options.plot)


if __name__ == "__main__":
    main()
