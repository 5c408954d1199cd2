"""Collectives and DTensor beside eager and torch.compile. Run it with ``torchrun``, on 2 ranks."""

import datetime
import os
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
import torch._inductor.config
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._pytree import tree_map_only

import pliant

ROUNDS, CALLS = 15, 20
Program = Callable[..., Any]


def shared_metrics(mesh: DeviceMesh) -> tuple[Program, list[tuple[Any, ...]]]:
    """24 small collectives, with a size between them that depends on each rank's data."""

    def share(i: int, metric: Tensor) -> Any:
        if i % 3 == 0:
            return collectives.all_gather_single(metric.abs(), 0, mesh)
        return collectives.all_reduce(metric.square(), "sum", mesh)

    def program(scores: Tensor, metrics: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        shared = [share(i, metric) for i, metric in enumerate(metrics[:12])]
        best = scores[scores > 0]
        shared += [share(i, metric) for i, metric in enumerate(metrics[12:])]
        return best / shared[0].sum(), [x.sqrt() for x in shared]

    sizes = (30, 200, 7, 90)
    return program, [(torch.randn(n), [torch.randn(5 + i) for i in range(24)]) for n in sizes]


def parallel_mlp(mesh: DeviceMesh) -> tuple[Program, list[tuple[Any, ...]]]:
    """The forward of a column-parallel layer and a row-parallel one, on up to 32 tokens."""
    model = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64))
    parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    return lambda x: x + model(x), [(torch.randn(n, 64),) for n in (8, 1, 32, 19)]


def waited(result: Any) -> Any:
    return tree_map_only(collectives.AsyncCollectiveTensor, lambda x: x.wait(), result)


def measure(build: Callable[[DeviceMesh], Any], mesh: DeviceMesh) -> str:
    program, calls = build(mesh)
    programs = {
        "eager": program,
        "torch": torch.compile(program, dynamic=True, fullgraph=True),
        "pliant": pliant.compile(program, fullgraph=True),
    }
    group: Any = mesh.get_group()
    sent = {}
    for name, function in programs.items():
        for args in calls:
            torch.testing.assert_close(waited(function(*args)), waited(program(*args)))
        before = group._get_sequence_number_for_group()
        waited(function(*calls[0]))
        sent[name] = group._get_sequence_number_for_group() - before

    seconds: dict[str, list[float]] = {name: [] for name in programs}
    for _ in range(ROUNDS):
        for name, function in programs.items():
            dist.barrier()
            for args in calls * (CALLS // len(calls)):
                start = time.perf_counter()
                function(*args)
                seconds[name].append(time.perf_counter() - start)

    def ratios(average: Callable[[list[float]], float]) -> list[str]:
        ours = average(seconds["pliant"])
        return [f"{average(seconds[peer]) / ours:.2f}x" for peer in ("eager", "torch")]

    medians, means = ratios(statistics.median), ratios(statistics.mean)
    cells = [f"{median} ({mean})" for median, mean in zip(medians, means, strict=True)]
    return f"| {build.__name__} | {' | '.join(cells)} | {', '.join(map(str, sent.values()))} |"


def main() -> None:
    warnings.simplefilter("ignore")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch._inductor.config.bucket_all_reduces_fx = "all"
    torch._inductor.config.bucket_all_gathers_fx = "all"
    dist.init_process_group("gloo", timeout=datetime.timedelta(minutes=5))
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    torch.manual_seed(0)
    rows = [measure(build, mesh) for build in (shared_metrics, parallel_mlp)]
    if dist.get_rank() == 0:
        print(
            "| workload | v eager | v torch.compile | collectives: eager, torch.compile, pliant |"
        )
        print("|---|---|---|---|", *rows, sep="\n")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
