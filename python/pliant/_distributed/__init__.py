"""What captures need of torch.distributed. Each part is loaded once a program could use it."""

import importlib
import sys

import torch.distributed as dist
from torch import Tensor

from pliant import _shims

# Each part, by the module of torch that it stands beside.
_unloaded = {
    "torch.distributed.distributed_c10d": "groups",
    "torch.distributed._functional_collectives": "functional",
    "torch.distributed.tensor": "conversions",
}


def load() -> None:
    if not _unloaded or not dist.is_available() or not dist.is_initialized():
        return
    for module in [name for name in _unloaded if name in sys.modules]:
        if part := _unloaded.pop(module, None):
            _shims.SHIMS.update(importlib.import_module(f"{__name__}.{part}").SHIMS)


class Arrived:
    """Stands for ``x`` in ``x.wait()``. A plan waits for a result when it first reads it."""

    def __init__(self, x: Tensor) -> None:
        self.x = x

    def wait(self) -> Tensor:
        return self.x

    trigger_wait = wait
