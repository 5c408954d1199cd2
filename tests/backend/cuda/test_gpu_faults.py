"""Faults are planted, and the simulator or the first use's trial must find each."""

import os
import re
import subprocess
import sys

import pytest

import pliant
import ptx
from gpu_kit import only_simulated, randn

pytestmark = only_simulated


def without_barrier(position):
    def change(text):
        start, end = list(re.finditer(r"bar\.sync\s+0;", text))[position].span()
        return text[:start] + text[end:]

    return change


def with_inclusive_bounds(text):
    return re.sub(
        r"setp\.(lt|ge)\.s64", lambda m: f"setp.{'le' if m[1] == 'lt' else 'gt'}.s64", text
    )


# Each program is one that no other test loads, since its kernel stays faulty.
@pytest.mark.parametrize(
    ("fn", "change", "finding"),
    [
        (lambda x: x.atan().softmax(1), without_barrier(0), "race|not been written"),
        (lambda x: x.asinh().softmax(1), without_barrier(-1), "race|not been written"),
        (lambda x: x.atan().asinh() * x, with_inclusive_bounds, "ILLEGAL_ADDRESS"),
        (lambda x: x.asinh().atan() * x, lambda text: text + "}", "cuModuleLoadDataEx"),
    ],
    ids=["barrier in a reduction", "barrier between loops", "bound", "syntax"],
)
def test_a_faulty_kernel_is_caught(fn, change, finding):
    pliant.compile(lambda x: x + 1)(randn(1))  # the trial is over
    with ptx.changed_by(change), pytest.raises(pliant.CaptureError, match=finding):
        pliant.compile(fn, fullgraph=True)(randn(3, 1000))


def test_ptxas_objects_to_a_spill():
    pliant.compile(lambda x: x.cosh().sinh().softmax(1))(randn(3, 8).double())
    text = ptx.loaded[-1]
    assert ptx.complaint(text) == ""
    assert "spill" in ptx.complaint(re.sub(r"\.maxntid.*\n.*", ".maxnreg 24", text))


def run(program, **variables):
    start = f"import sys; sys.path = {sys.path}\nimport pliant, ptx, torch\nfrom gpu_kit import *\n"
    command, environment = [sys.executable, "-c", start + program], os.environ | variables
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_a_host_read_of_the_gpus_memory_faults():
    """A kernel for the CPU is given what lies on the GPU."""
    done = run(
        "x = randn(5)\n"
        "storage = torch._C._construct_storage_from_data_pointer(x.data_ptr(), torch.device('cpu'), 20)\n"
        "print('ready', flush=True)\n"
        "pliant.compile(lambda x: x * 2)(torch.empty(0).set_(storage))"
    )
    assert (done.stdout, done.returncode) == ("ready\n", -11)


DRAWS = """
def fn(x):
    return (x + torch.rand(5, device=DEVICE)).softmax(0)

x = randn(5)
results = [torch.manual_seed(0) and f(x) for f in (fn, pliant.compile(fn))]
print(torch.equal(*results))
"""


def test_kernels_that_fail_their_trial_are_not_used():
    wrong = "ptx.watch()\nptx._changes.append(lambda text: text.replace('div.rn', 'mul.rn'))\n"
    done = run(wrong + DRAWS)
    assert done.stdout == "True\n"
    assert "failed their trial on sim:0: a result differs from ATen's" in done.stderr


def test_the_back_end_is_used_only_if_asked_for():
    done = run(
        DRAWS
        + "print(torch.manual_seed(0) and torch.equal(pliant.compile(lambda: torch.rand(5, device=DEVICE))(), torch.manual_seed(0) and torch.rand(5, device=DEVICE)))",
        PLIANT_CUDA="0",
    )
    assert done.stdout == "True\nTrue\n"
    assert "PLIANT_CUDA=1" in done.stderr
