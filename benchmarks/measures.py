"""How time and memory are taken."""

import ctypes
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

import torch

import pliant
from serve_once import megabytes
from workloads import Workload

Program = Callable[..., Any]
T = TypeVar("T")


def one_call(work: Workload, program: Program, args: tuple[Any, ...]) -> Any:
    with torch.set_grad_enabled(bool(work.parameters)):
        result = work.driver(program, *args)
        return torch.autograd.grad(result, work.parameters) if work.parameters else result


def seconds_per_pass(work: Workload, program: Program, at_least: float) -> float:
    passes, start = 0, time.perf_counter()
    with torch.set_grad_enabled(bool(work.parameters)):
        while passes == 0 or time.perf_counter() - start < at_least:
            for args in work.calls:
                result = work.driver(program, *args)
                if work.parameters:
                    torch.autograd.grad(result, work.parameters)
                del result
            passes += 1
    if not work.calls[0][0].is_cpu:
        torch.accelerator.synchronize()
    return (time.perf_counter() - start) / passes


def start_peak() -> float:
    """Gives back all freed memory, forgets the peak so far, and returns the resident set."""
    pliant._C.empty_pool()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return megabytes("VmRSS")


def peak_megabytes(work: Workload, program: Program) -> float:
    """How far two passes raise the resident set."""
    before = start_peak()
    for _ in range(2):
        seconds_per_pass(work, program, 0)
    return megabytes("VmHWM") - before


def in_new_process(function: Callable[..., T], *args: Any) -> T:
    """With empty caches, so that every cold time is cold."""
    with tempfile.TemporaryDirectory() as folder:
        for variable in ("TORCHINDUCTOR_CACHE_DIR", "PLIANT_CACHE_DIR", "CUDA_CACHE_PATH"):
            os.environ[variable] = f"{folder}/{variable}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(function, *args).result()
