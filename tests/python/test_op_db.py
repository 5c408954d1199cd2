"""Torch's own table of ops and samples. `PLIANT_TEST_ALL=1` runs all of it, and not a slice."""

import contextlib
import os
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

import pliant
from harness import assert_call_matches, tensors

EVERYTHING = bool(os.environ.get("PLIANT_TEST_ALL"))
SAMPLES = 10
# Looser than a single op needs, because sums are taken in another order than eager's.
TOLERANCES = {
    torch.float32: 2e-4,
    torch.float64: 1e-9,
    torch.bfloat16: 4e-2,
    torch.float16: 5e-3,
    torch.int64: None,  # exact, or the default of a float result
    torch.uint8: None,
    torch.bool: None,
}
# What these return is whatever the memory held.
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted", "resize_", "resize_as_"}
UNINITIALIZED |= {"new_empty", "new_empty_strided"}


def entries():
    found = [
        pytest.param(op, dtype, id=f"{op.full_name}-{str(dtype).removeprefix('torch.')}")
        for op in op_db
        for dtype in TOLERANCES
        if dtype in op.supported_dtypes("cpu") and op.name not in UNINITIALIZED
    ]
    return found if EVERYTHING else random.Random(0).sample(found, 250)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("op", "dtype"), entries())
def test_matches_eager_or_is_refused(op, dtype):
    function = op.op

    def fn(args, kwargs):
        return function(*args, **kwargs)

    grad = op.supports_autograd and dtype in (torch.float32, torch.float64)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=grad))
    compiled, compared = pliant.compile(fn, fullgraph=True), 0
    for sample in random.Random(0).sample(samples, min(len(samples), SAMPLES)):
        args = ((sample.input, *sample.args), sample.kwargs)
        if any(x.layout != torch.strided or x.is_complex() for x in tensors(args)):
            continue
        with contextlib.suppress(pliant.CaptureError):
            assert_call_matches(compiled, fn, args, TOLERANCES[dtype])
            compared += 1
    if not compared:
        pytest.skip("no sample is captured")
