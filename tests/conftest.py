import os

import pytest
import torch

import pliant
import served

os.environ["PLIANT_CACHE_DIR"] = ""  # so that every run generates its kernels
# These need a GPU, or else a simulated one, which changes torch for the whole process.
collect_ignore = [] if os.environ.get("PLIANT_CUDA") else ["backend/cuda"]


@pytest.fixture(autouse=True)
def _seeded_and_verified():
    torch.manual_seed(0)
    pliant._C.set_debug_options(verify=True, reference=False)


@pytest.fixture(autouse=True)
def _served_by_plans():
    with served.by_plans():
        yield


@pytest.fixture(params=["fused", "aten"])
def backend(request):
    """Runs a test on generated kernels, and again on the plan of ATen calls alone."""
    pliant._C.set_debug_options(verify=True, reference=request.param == "aten")
    return request.param
