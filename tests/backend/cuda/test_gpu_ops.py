"""Torch's table of ops and the random programs on a GPU. `PLIANT_TEST_ALL=1` runs all of them."""

import os
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db

from gpu_kit import DEVICE
from op_survey import REFUSED, TOLERANCES, survey
from random_programs import check_program

EVERYTHING = bool(os.environ.get("PLIANT_TEST_ALL"))
# Samples are made on the CPU and moved, which does not suit these.
LEFT_OUT = ("jiterator", "sparse", "to_sparse", "torch.ops.aten._")
FALL_BACK = {*REFUSED, "index_fill"}

pytestmark = pytest.mark.filterwarnings("ignore")


def entries(dtypes, count):
    pairs = [
        (op, dtype)
        for dtype in dtypes
        for op in op_db
        if dtype in op.supported_dtypes("cpu") & op.supported_dtypes("cuda")
        and not op.name.startswith(LEFT_OUT)
    ]
    return pairs if EVERYTHING else random.Random(0).sample(pairs, count)


def test_float32_at_sizes_from_0_to_large(subtests, capsys):
    outcomes = []
    for op, dtype in entries([torch.float32], 60):
        with subtests.test(op.full_name):
            torch.manual_seed(0)
            outcome = survey(op, dtype, rescale=True, device=DEVICE)
            outcomes += [outcome] * outcome.runs
            assert not outcome.refusal or op.full_name in FALL_BACK, outcome.refusal
    generated = sum(outcome.gpu_kernels for outcome in outcomes)
    fused = sum(o.gpu_kernels and o.library_calls == 0 for o in outcomes)
    views = sum(not (o.gpu_kernels or o.library_calls or o.refusal) for o in outcomes)
    if EVERYTHING:
        with capsys.disabled():
            print(
                f"\nop_db on {DEVICE}: {len(outcomes)} run, {generated} with generated kernels,",
                f"{fused} of those with no library call, {views} with neither",
            )
    assert fused >= 0.25 * len(outcomes)


@pytest.mark.parametrize(
    ("op", "dtype"),
    entries([dtype for dtype in TOLERANCES if dtype is not torch.float32], 120),
    ids=lambda value: getattr(value, "full_name", None) or str(value).removeprefix("torch."),
)
def test_other_dtypes(op, dtype):
    outcome = survey(op, dtype, device=DEVICE)
    if not outcome.runs:
        pytest.skip("eager runs no sample")
    assert not outcome.refusal or op.full_name in FALL_BACK, outcome.refusal


@pytest.mark.parametrize("seed", range(2000 if EVERYTHING else 80))
def test_a_random_program(seed):
    check_program(seed, DEVICE, [0, 1, 1, 3, 8, 9, 20, 132])
