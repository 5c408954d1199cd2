"""Show that a jagged batch costs what its tokens cost, and that compile time is linear."""

import torch

import pliant
from measures import in_new_process, peak_megabytes, seconds_per_pass
from workloads import JAGGED, bert, sample_lengths

USUAL_ROWS = {"jagged_attention": 32, "jagged_pooling": 600}


def measure_batch(index: int, lengths: list[int]) -> tuple[float, float]:
    """Seconds for a call, and the peak of memory above what its inputs and its code take."""
    torch.manual_seed(0)
    work = JAGGED[index]([torch.tensor([50, 3]), torch.tensor(lengths)])
    compiled, call = pliant.compile(work.program, fullgraph=True), work.calls.pop()
    seconds_per_pass(work, compiled, 0)
    work.calls = [call]
    peak = peak_megabytes(work, compiled)
    return min(seconds_per_pass(work, compiled, 0.2) for _ in range(5)), peak


def measure_compile(layers: int) -> float:
    work = bert(layers)
    work.calls = work.calls[1:2]
    seconds_per_pass(work, work.program, 0)
    compiled = pliant.compile(work.program, fullgraph=True)
    seconds_per_pass(work, compiled, 0)
    return pliant.stats(compiled).compile_seconds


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
            seconds, peak = in_new_process(measure_batch, index, lengths)
            sizes = f"{sum(lengths):,} | {len(lengths) * max(lengths):,}"
            print(
                f"| {build.__name__} | {name} | {sizes} | {seconds * 1e3:.1f} ms | {peak:.0f} MB |"
            )

    print("\n| layers of BERT | capturing and compiling |\n|---|---|")
    for layers in (12, 40, 120):
        print(f"| {layers} | {in_new_process(measure_compile, layers):.2f} s |")


if __name__ == "__main__":
    main()
