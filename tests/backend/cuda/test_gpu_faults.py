"""Faults are planted, and the simulator or the first use's trial must find each."""

import os
import re
import signal
import subprocess
import sys
from pathlib import Path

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


HOST_READ = """
x = randn(5)
memory = torch._C._construct_storage_from_data_pointer(x.data_ptr(), torch.device("cpu"), 20)
print("ready", flush=True)
pliant.compile(lambda x: x * 2)(torch.empty(0).set_(memory))
"""


def test_a_host_read_of_the_gpus_memory_faults():
    done = run(HOST_READ)
    assert (done.stdout, done.returncode) == ("ready\n", -signal.SIGSEGV)


DRAWS = """
def fn():
    return torch.rand(5, device=DEVICE).softmax(0)

print(torch.equal(*[torch.manual_seed(0) and f() for f in (fn, pliant.compile(fn))]))
"""
WRONG_DIVISION = """
ptx.watch()
fault = ptx.changed_by(lambda text: text.replace("div.rn", "mul.rn"))
fault.__enter__()
"""


def test_kernels_that_fail_their_trial_are_not_used():
    done = run(WRONG_DIVISION + DRAWS)
    assert done.stdout == "True\n"
    assert "failed their trial on sim:0: a result differs from ATen's" in done.stderr


def test_a_driver_that_cannot_be_used_leaves_the_call_to_eager():
    done = run("ptx.driver().simulator_fail_next(b'cuInit', 100)" + DRAWS)
    assert done.stdout == "True\n"
    assert "cuInit gave" in done.stderr


def test_the_back_end_is_used_only_if_asked_for():
    done = run(DRAWS, PLIANT_CUDA="0")
    assert done.stdout == "True\n"
    assert "PLIANT_CUDA=1" in done.stderr


def test_the_command_for_hardware_fails_without_it():
    script = Path(__file__).parents[3] / "scripts" / "test-gpu"
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run([script, sys.executable], capture_output=True, text=True, env=environment)
    assert (done.returncode, done.stderr) == (
        1,
        "test-gpu needs an NVIDIA GPU, and torch finds none\n",
    )
