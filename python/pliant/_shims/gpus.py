"""Questions about a GPU. Their answers depend only on which one it is, and that gets a guard."""

from collections.abc import Callable
from typing import Any

from torch import cuda

from pliant import _C


def get_device_capability(device: Any = None) -> Any:
    index = cuda._utils._get_device_index(device, optional=True)
    return _C.ask(cuda.get_device_capability, (index,), {})


def is_bf16_supported(including_emulation: bool = True) -> Any:
    if not cuda.is_available():
        return False
    cuda.current_device()
    return _C.ask(cuda.is_bf16_supported, (including_emulation,), {})


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    cuda.get_device_capability: get_device_capability,
    cuda.is_bf16_supported: is_bf16_supported,
}
