"""Torch's own tables of ops and samples. `PLIANT_TEST_ALL=1` runs all of them, and not a slice."""

import os
import random

import pytest
import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.definitions.nested import njt_op_db

import jagged_survey
from op_survey import REFUSED, TOLERANCES, survey, unseeded

EVERYTHING = bool(os.environ.get("PLIANT_TEST_ALL"))

pytestmark = pytest.mark.filterwarnings("ignore")


def entries(dtype):
    return [op for op in op_db if dtype in op.supported_dtypes("cpu")]


def some(items, count):
    return items if EVERYTHING else random.Random(0).sample(items, count)


def name_of(value):
    return getattr(value, "full_name", None) or str(value).removeprefix("torch.")


OTHER_DTYPES = [(op, t) for t in TOLERANCES if t is not torch.float32 for op in entries(t)]


@pytest.mark.parametrize(("op", "dtype"), some(OTHER_DTYPES, 200), ids=name_of)
def test_no_result_is_wrong(op, dtype):
    outcome = survey(op, dtype)
    if not outcome.runs:
        pytest.skip("eager runs no sample")
    assert not outcome.refusal or op.full_name in REFUSED, outcome.refusal


def test_float32_is_captured_whole_reused_and_fused(subtests, capsys):
    outcomes = {}
    for op in some(entries(torch.float32), 80):
        with subtests.test(op.full_name):
            torch.manual_seed(0)
            outcome = survey(op, torch.float32, rescale=True)
            if outcome.runs:
                outcomes[op.full_name] = outcome
            assert bool(outcome.refusal) == (op.full_name in REFUSED), outcome.refusal
    whole = [outcome for outcome in outcomes.values() if not outcome.refusal]
    reused = sum("larger" not in outcome.recompiled for outcome in whole)
    tiny = sum(not outcome.recompiled for outcome in whole)
    fused = sum(outcome.library_calls == 0 for outcome in whole)
    if EVERYTHING:
        with capsys.disabled():
            print(
                f"\nop_db: {len(outcomes)} run, {len(whole)} whole, {reused} reused,",
                f"{tiny} at sizes 0 and 1 too, {fused} fused",
            )
    causes = {name: outcome.recompiled for name, outcome in outcomes.items() if outcome.recompiled}
    assert len(whole) >= 0.97 * len(outcomes)
    assert reused >= 0.9 * len(outcomes), causes
    assert tiny >= 0.8 * len(outcomes), causes
    assert fused >= 0.35 * len(outcomes)


def test_jagged_samples_are_right_and_captured_whole(subtests, capsys):
    supported = [op for op in njt_op_db if op.supports_njt]
    samples = refused = 0
    for op in some([op for op in supported if torch.float32 in op.supported_dtypes("cpu")], 20):
        with subtests.test(op.full_name), unseeded():
            torch.manual_seed(0)
            outcome = jagged_survey.survey(op, stride=1 if EVERYTHING else 5)
            samples, refused = samples + outcome.samples, refused + len(outcome.refusals)
    if EVERYTHING:
        with capsys.disabled():
            print(f"\nnjt_op_db: {samples} samples run, {samples - refused} whole")
    assert refused <= 0.05 * samples
