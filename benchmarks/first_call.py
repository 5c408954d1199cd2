"""Show that a first call, which captures and compiles, needs about as much memory as eager's."""

import functools

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

import pliant
from measures import Program, in_new_process, one_call, start_peak
from serve_once import megabytes
from workloads import Workload, bert

ROWS, TOKENS, WIDTH = 16, 128, 384


def bert_inference(rows: int) -> Workload:
    work = bert()
    ids = torch.randint(1, 30_000, (rows, TOKENS))
    mask = (torch.arange(TOKENS) < torch.randint(3, TOKENS + 1, (rows, 1))).long()
    work.calls = [(ids * mask, mask)]
    return work


def checkpointed_training(rows: int) -> Workload:
    """A forward and a backward through 6 transformer layers, each of which is a checkpoint."""
    layer = functools.partial(nn.TransformerEncoderLayer, dropout=0.0, batch_first=True)
    layers = nn.ModuleList(layer(WIDTH, 12, 4 * WIDTH) for _ in range(6))

    def loss(x: Tensor) -> Tensor:
        for block in layers:
            x = checkpoint(block, x, use_reentrant=False)
        return x.square().mean()

    return Workload(loss, [(torch.randn(rows, TOKENS, WIDTH),)], list(layers.parameters()))


WORKLOADS = [bert_inference, checkpointed_training]


def measure(index: int, rows: int, compiles: bool) -> tuple[float, float]:
    """The peak of the process's resident set, and how far the first call has raised it."""
    torch.manual_seed(0)
    work = WORKLOADS[index](rows)
    program: Program = pliant.compile(work.program, fullgraph=True) if compiles else work.program
    before = start_peak()
    one_call(work, program, work.calls[0])
    return megabytes("VmHWM"), megabytes("VmHWM") - before


def main() -> None:
    print("| workload | rows | the process's peak | eager's | the call's own | eager's | ratio |")
    print("|---|---|---|---|---|---|---|")
    for index, build in enumerate(WORKLOADS):
        for rows in (ROWS, 10 * ROWS):
            ours, theirs = (in_new_process(measure, index, rows, flag) for flag in (True, False))
            figures = " | ".join(f"{x[i]:,.0f} MB" for i in (0, 1) for x in (ours, theirs))
            print(f"| {build.__name__} | {rows} | {figures} | {ours[1] / theirs[1]:.2f} |")


if __name__ == "__main__":
    main()
