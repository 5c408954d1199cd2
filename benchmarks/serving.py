"""Start to serve all-MiniLM-L6-v2 from a file, beside ONNX Runtime and AOTInductor."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

import pliant
import serve_once
from measures import in_new_process
from real_models import minilm
from runtimes import dynamic_shapes, write_onnx
from workloads import Workload

STARTS = 5


def write_pliant(work: Workload, file: str) -> None:
    compiled = pliant.compile(work.program, fullgraph=True)
    compiled(*work.calls[0])
    pliant.save(compiled, file)


def write_aot_inductor(work: Workload, file: str) -> None:
    from torch._inductor import aoti_compile_and_package

    model: Any = work.program
    program = torch.export.export(model, work.calls[0], dynamic_shapes=dynamic_shapes(work))
    aoti_compile_and_package(program, package_path=file)


WRITERS = {
    "pliant": (write_pliant, "model.pliant"),
    "ONNX Runtime": (write_onnx, "model.onnx"),
    "AOTInductor": (write_aot_inductor, "model.pt2"),
}


@torch.no_grad()
def seconds_to_write(runtime: str, file: str) -> float:
    work, start = minilm(), time.perf_counter()
    WRITERS[runtime][0](work, file)
    return time.perf_counter() - start


def files_of(file: str) -> list[Path]:
    """ONNX has its weights in a second one."""
    return list(Path(file).parent.glob(Path(file).name + "*"))


def start_server(runtime: str, file: str, answers: str) -> list[float]:
    """With its file on disk and not in the page cache, and with no machine code from before."""
    for path in files_of(file):
        with path.open("rb") as opened:
            os.fsync(opened)
            os.posix_fadvise(opened.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    command = [sys.executable, serve_once.__file__, runtime, file, answers]
    with tempfile.TemporaryDirectory() as empty:
        output = subprocess.check_output(command, env=os.environ | {"PLIANT_CACHE_DIR": empty})
    return list(json.loads(output.splitlines()[-1]))


@torch.no_grad()
def main(folder: str) -> None:
    work, answers = minilm(), f"{folder}/answers.pt"
    model: Any = work.program
    weights = sum(p.nbytes for p in model.parameters()) / 2**20
    torch.save([(args, model(*args)) for args in work.calls], answers)
    files = {runtime: f"{folder}/{name}" for runtime, (_, name) in WRITERS.items()}
    writing = {name: in_new_process(seconds_to_write, name, file) for name, file in files.items()}
    rounds = [
        {name: start_server(name, file, answers) for name, file in files.items()}
        for _ in range(STARTS)
    ]

    print(f"The weights take {weights:.0f} MB.")
    print("| runtime | export | file | load | first answer | memory | later | private | a pass |")
    print("|---|---|---|---|---|---|---|---|---|")
    for name, file in files.items():
        size = sum(x.stat().st_size for x in files_of(file)) / 2**20
        load, first, *memory, private, later = map(
            statistics.median, zip(*(r[name] for r in rounds), strict=True)
        )
        shares = " | ".join(f"{x:.0f} MB, {x / weights:.2f}x" for x in memory)
        print(
            f"| {name} | {writing[name]:.1f} s | {size:.0f} MB | {load:.2f} s | {first:.2f} s "
            f"| {shares} | {private:.0f} MB | {later * 1e3:.0f} ms |"
        )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
