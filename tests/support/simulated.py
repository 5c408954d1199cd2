"""Loads the simulated GPUs, which torch knows as the device "sim".

Loading is for good, and makes "sim" the accelerator of the process. It must come before the first
backward, as that is when torch starts a thread for each device.
"""

import ctypes
import os
import types
from pathlib import Path

import torch

DEVICES = 2
CAPACITY = 8 << 30  # of each, to begin with
BUILT = Path(__file__).parents[2] / "build" / "libpliant_simulator.so"

_library = None


def load(path=None):
    """Does nothing the second time."""
    global _library
    if _library is not None:
        return
    _library = ctypes.CDLL(str(path or os.environ.get("_PLIANT_TEST_DRIVER") or BUILT))
    _library.pliant_simulator_launches.restype = ctypes.c_int64
    _library.pliant_simulator_waits.restype = ctypes.c_int64
    _library.pliant_simulator_generator_state.restype = ctypes.POINTER(ctypes.c_uint64 * 2)
    torch.utils.rename_privateuse1_backend("sim")
    torch._register_device_module("sim", _device_module())
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)


def launches():
    """How many generated kernels have run."""
    return _library.pliant_simulator_launches()


def waits():
    """How often the host would have waited for a GPU."""
    return _library.pliant_simulator_waits()


def set_capacity(size=CAPACITY):
    """The bytes that each device has, counting those in use."""
    for device in range(DEVICES):
        _library.pliant_simulator_set_capacity(device, ctypes.c_size_t(size))


def set_capturing_graph(is_capturing):
    _library.pliant_simulator_set_capturing_graph(ctypes.c_bool(is_capturing))


def _index(device):
    if isinstance(device, str | torch.device):
        device = torch.device(device).index
    if device is None or device < 0:
        return torch.accelerator.current_device_index()
    if device >= DEVICES:
        raise RuntimeError("sim error: invalid device ordinal")
    return device


def _state(device):
    """The seed and offset of a default generator, in place."""
    return _library.pliant_simulator_generator_state(_index(device)).contents


def _get_rng_state(device="sim"):
    return torch.frombuffer(bytearray(_state(device)), dtype=torch.uint8)


def _set_rng_state(state, device="sim"):
    _state(device)[:] = state.view(torch.uint64).tolist()


def _manual_seed(seed, device=None):
    _state(device)[:] = seed, 0


def _manual_seed_all(seed):
    for device in range(DEVICES):
        _manual_seed(seed, device)


def _device_module():
    """What `torch.cuda` is to CUDA."""
    module = types.ModuleType("torch.sim")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,  # without it a checkpoint does not keep the generator's state
        _is_in_bad_fork=lambda: False,
        _lazy_init=lambda: None,  # without it torch 2.11 skips `synchronize`
        device_count=lambda: DEVICES,
        current_device=torch.accelerator.current_device_index,
        set_device=lambda device: torch.accelerator.set_device_index(_index(device)),
        device=lambda device: torch.accelerator.device_index(_index(device)),
        synchronize=torch.accelerator.synchronize,
        Stream=torch.Stream,
        Event=torch.Event,
        current_stream=torch.accelerator.current_stream,
        set_stream=torch.accelerator.set_stream,
        stream=lambda stream: stream,
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
        get_rng_state=_get_rng_state,
        set_rng_state=_set_rng_state,
        initial_seed=lambda: _state(None)[0],
        manual_seed=_manual_seed,
        manual_seed_all=_manual_seed_all,
    )
    return module
