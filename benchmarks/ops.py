"""Time each entry of torch's ``op_db`` alone at a large size, and list those that lose to eager."""

import argparse
import ctypes
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_leaves, tree_map_only

import pliant

ELEMENTS = 1 << 20
SAMPLES = 3
# A shorter call is a view or the like. A longer one spends its time in a library anyway.
SHORTEST, LONGEST = 30e-6, 0.03
SLOW = 1.5
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def enlarged(args: Any, elements: int) -> Any:
    """Every size above 1 grows by one factor. Values repeat, so indices stay in range."""
    tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor) and x.numel() > 1]
    ranks = [sum(size > 1 for size in x.shape) for x in tensors]
    factor = min((elements / x.numel()) ** (1 / n) for x, n in zip(tensors, ranks, strict=True))

    def stretch(x: Tensor) -> Tensor:
        for dim, size in enumerate(x.shape):
            if size > 1:
                x = x.index_select(dim, torch.arange(size * max(1, round(factor))) % size)
        return x

    return tree_map_only(Tensor, stretch, args)


def seconds(function: Callable[..., Any], args: Any) -> float:
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def slowdown(op: Any, sample: Any) -> tuple[float, str] | None:
    """Compiled time over eager's, unless this sample cannot be enlarged or captured."""
    function = op.op

    def program(args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    compiled = pliant.compile(program, fullgraph=True)
    try:
        for elements in (ELEMENTS >> 6, ELEMENTS):
            args = enlarged(((sample.input, *sample.args), sample.kwargs), elements)
            if seconds(program, args) > LONGEST * (elements / ELEMENTS) ** 0.5:
                return None
        compiled(*args)
    except Exception:
        return None
    times = [(seconds(program, args), seconds(compiled, args)) for _ in range(5)]
    eager, ours = (min(column) for column in zip(*times, strict=True))
    shapes = tree_map_only(Tensor, lambda x: list(x.shape), args)
    return (ours / eager, f"{eager * 1e6:.0f} us, {shapes}") if ours > SHORTEST else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="entries of the table; all by default")
    names = parser.parse_args().names
    warnings.simplefilter("ignore")
    # Freed memory stays with the process, so that page faults decide nothing on either side.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 1 << 30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
    worst: dict[str, tuple[float, str]] = {}
    for op in op_db:
        if (names and op.full_name not in names) or not op.supports_dtype(torch.float32, "cpu"):
            continue
        torch.manual_seed(0)
        samples = list(op.sample_inputs("cpu", torch.float32))
        chosen = samples[:: max(1, len(samples) // SAMPLES)][-SAMPLES:]
        if found := [result for sample in chosen if (result := slowdown(op, sample))]:
            worst[op.full_name] = max(found)

    slow = sorted((found, name) for name, found in worst.items() if found[0] > SLOW)
    speed = statistics.geometric_mean(1 / ratio for ratio, _ in worst.values())
    print(f"{len(worst)} entries, {speed:.2f}x eager's speed in the geometric mean of their worst")
    print(f"{len(slow)} take over {SLOW} times as long as in eager")
    for (ratio, case), name in reversed(slow):
        print(f"  {ratio:5.1f}  {name}: {case[:110]}")


if __name__ == "__main__":
    main()
