"""A capture restores torch's thread-local state, but for what has been changed for real."""

import contextlib
import functools

import pytest
import torch
from torch.overrides import TorchFunctionMode

import pliant
from harness import randn

pytestmark = pytest.mark.filterwarnings("ignore::pliant.FallbackWarning")


class Passive(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def hooks():
    return torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x)


def thread_state():
    return (
        torch._C._len_torch_function_stack(),
        torch._C._is_torch_function_enabled(),
        torch._C._autograd._top_saved_tensors_default_hooks(True) is not None,
        torch.autograd._profiler_enabled(),
        torch.autograd.is_multithreading_enabled(),
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.get_autocast_dtype("cpu"),
    )


CONTEXTS = {
    "device": lambda: torch.device("cpu"),
    "mode": Passive,
    "hooks": hooks,
    "no_functions": torch._C.DisableTorchFunction,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast("cpu", torch.float16),
    "one_thread": lambda: torch.autograd.set_multithreading_enabled(False),
}


@pytest.mark.parametrize("name", CONTEXTS)
def test_a_capture_that_stops_inside_a_context_leaves_it(name):
    context = CONTEXTS[name]

    @functools.cache
    def scale():
        return 2

    def fn(x):
        with context():
            return x * scale() * bool(x.data_ptr())

    before, x = thread_state(), randn(3)
    assert (pliant.compile(fn)(x) == fn(x)).all()
    assert thread_state() == before


@pytest.mark.parametrize(
    "context", [CONTEXTS["device"], hooks, torch.no_grad, torch.autograd.profiler.profile]
)
def test_what_a_cached_function_enters_stays_entered(context):
    with context():
        expected = thread_state()

    with contextlib.ExitStack() as stack:

        @functools.cache
        def set_up():
            stack.enter_context(context())

        def fn(x):
            set_up()
            return x + 1

        x = randn(3)
        assert torch.equal(pliant.compile(fn)(x), x + 1)
        assert thread_state() == expected
