"""Watches the PTX that the simulated driver is given. NVIDIA's assembler takes all of it."""

import contextlib
import ctypes
import importlib.metadata
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor

ARCHITECTURES = ("sm_80", "sm_90")

loaded = []  # each text, as pliant made it
_verdicts = []
_assemblers = ThreadPoolExecutor(1)
_changes = []
_kept = []  # whatever the driver points to


def driver():
    return ctypes.CDLL(os.environ["_PLIANT_TEST_DRIVER"])


def complaint(text):
    """What ptxas has against it, spills included."""
    files = importlib.metadata.files("nvidia-cuda-nvcc")
    ptxas = next(file.locate() for file in files if file.name == "ptxas")
    for architecture in ARCHITECTURES:
        options = [f"-arch={architecture}", "--warn-on-spills", "--warning-as-error"]
        done = subprocess.run(
            [ptxas, *options, "-o", os.devnull, "/dev/stdin"],
            input=text,
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            return f"{architecture}: {done.stderr}\n{text}"
    return ""


def complaints():
    return [verdict.result() for verdict in _verdicts if verdict.result()]


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
def _see(given):
    text = given.decode()
    loaded.append(text)
    _verdicts.append(_assemblers.submit(complaint, text))
    if not _changes:
        return None
    _kept.append(ctypes.create_string_buffer(_changes[-1](text).encode()))
    return ctypes.addressof(_kept[-1])


def watch():
    driver().simulator_set_rewriter(_see)


@contextlib.contextmanager
def changed_by(change):
    """For good, in the kernels that are first loaded meanwhile."""
    _changes.append(change)
    try:
        yield
    finally:
        _changes.pop()
