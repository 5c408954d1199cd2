"""Operands for the matmul and attention kernels, and the settings that those run under."""

import contextlib
import ctypes
import itertools
import mmap

import torch

FLOATS = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
TOLERANCE = {torch.float32: 3e-6, torch.float64: 1e-13, torch.bfloat16: 3e-2, torch.float16: 4e-3}


def offsets_of(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)])


def assert_near(got, exact, dtype):
    """Within rounding of a float64 result, relative to its largest element."""
    assert (got.dtype, got.shape) == (dtype, exact.shape)
    finite = exact[exact.isfinite()].abs()
    limit = TOLERANCE[dtype] * max(finite.max().item() if finite.numel() else 0, 1)
    wrong = ~torch.isclose(got.double(), exact, rtol=0, atol=limit, equal_nan=True)
    assert not wrong.any(), f"{got[wrong]} for {exact[wrong]} at {wrong.nonzero()} of {got.shape}"


def fenced(x):
    """A contiguous copy that ends where memory does, so that a read past it crashes."""
    size = -(-max(x.nbytes, 1) // mmap.PAGESIZE) * mmap.PAGESIZE
    whole = torch.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), dtype=torch.uint8)
    fence = ctypes.c_void_p(whole.data_ptr() + size)
    assert ctypes.CDLL(None).mprotect(fence, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    return whole[size - x.nbytes : size].view(x.dtype).view(x.shape).copy_(x)


def spaced(x):
    """A copy with no stride of 1, and NaN between its elements."""
    wide = x.new_full((*x.shape[:-1], 3 * x.size(-1) + 1), torch.nan)
    return wide[..., 1::3].copy_(x)


LAYOUTS = {"rows": fenced, "columns": lambda x: fenced(x.mT).mT, "spaced": spaced}


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def on_one_thread():
    """The body of a fixture. Small references are far slower on threads of a busy machine."""
    with threads(1):
        yield
