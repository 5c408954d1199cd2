"""The GPU that tests run on: the simulated one if its driver is named, and else CUDA's."""

import contextlib
import os
import types
import warnings

import pytest
import torch

import harness
import simulated

IS_SIMULATED = "_PLIANT_TEST_DRIVER" in os.environ
if IS_SIMULATED:
    simulated.load()
elif not torch.cuda.is_available():
    pytest.exit("these tests need a GPU, and torch finds none", 1)

DEVICE = torch.device("sim" if IS_SIMULATED else "cuda", 0)
gpus = torch.get_device_module(DEVICE)
harness.GENERATORS.append(gpus)

only_simulated = pytest.mark.skipif(not IS_SIMULATED, reason="it drives the simulator")


def randn(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape).to(DEVICE, dtype).requires_grad_(grad)


def randint(high, *shape):
    return torch.randint(high, shape).to(DEVICE)


@contextlib.contextmanager
def counting_waits():
    """Afterwards `.count` is how often the host has waited for the GPU."""
    waits = types.SimpleNamespace()
    if IS_SIMULATED:
        before = simulated.waits()
        yield waits
        waits.count = simulated.waits() - before
        return
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", "called a synchronizing")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield waits
        finally:
            torch.cuda.set_sync_debug_mode("default")
    waits.count = sum("called a synchronizing" in str(each.message) for each in caught)
