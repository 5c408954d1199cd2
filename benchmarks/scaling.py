"""Show that the cost of a jagged batch follows its tokens, and not its rows times the longest."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch

import pliant
from run import one_pass, seconds_per_pass
from workloads import JAGGED, sample_lengths

USUAL_ROWS = {"jagged_attention": 32, "jagged_pooling": 600}


def megabytes(field: str) -> float:
    return int(re.findall(field + r":\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(index: int, lengths: list[int]) -> tuple[float, float]:
    """Seconds for a call, and the peak of memory above what its inputs and its code take."""
    torch.manual_seed(0)
    work = JAGGED[index]([torch.tensor([50, 3]), torch.tensor(lengths)])
    compiled, call = pliant.compile(work.program, fullgraph=True), work.calls.pop()
    one_pass(work, compiled)
    work.calls = [call]
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak so far
    before = megabytes("VmRSS")
    one_pass(work, compiled)
    peak = megabytes("VmHWM") - before
    return min(seconds_per_pass(work, compiled, 0.2) for _ in range(5)), peak


def main() -> None:
    print("| workload | batch | tokens | rows x longest | time | peak memory |")
    print("|---|---|---|---|---|---|")
    for index, build in enumerate(JAGGED):
        torch.manual_seed(0)
        usual = sample_lengths(USUAL_ROWS[build.__name__]).tolist()
        batches = {
            "usual": usual,
            "10 times the rows": usual * 10,
            "and one row 10 times as long": [10 * max(usual), *usual * 10],
        }
        for name, lengths in batches.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(measure, index, lengths).result()
            sizes = f"{sum(lengths):,} | {len(lengths) * max(lengths):,}"
            print(
                f"| {build.__name__} | {name} | {sizes} | {seconds * 1e3:.1f} ms | {peak:.0f} MB |"
            )


if __name__ == "__main__":
    main()
