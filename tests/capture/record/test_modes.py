"""Torch's thread-local and global state, set around a compiled call or inside it."""

import contextlib
import time

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import pliant
from harness import assert_same, check, needs, randn


@contextlib.contextmanager
def switched(setter, inside, outside):
    setter(inside)
    try:
        yield
    finally:
        setter(outside)


def settings():
    return (
        torch.is_grad_enabled(),
        torch.get_default_dtype(),
        torch.is_autocast_enabled("cpu"),
        [torch.get_autocast_dtype(device) for device in ("cpu", "cuda")],
        torch.is_autocast_cache_enabled(),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.nn.attention._cur_sdpa_kernel_backends(with_priority=True),
        torch._C._get_mkldnn_enabled(),
        torch.get_float32_matmul_precision(),
        torch._C._is_view_replay_enabled(),
    )


def under_autocast(x):
    with torch.autocast("cpu"):
        return x @ x.t(), torch.is_autocast_cache_enabled()


def turning_autocast_on(x):
    with switched(lambda on: torch.set_autocast_enabled("cpu", on), True, False):
        return x @ x.t()


def attend(x):
    return F.scaled_dot_product_attention(*[x[None, None]] * 3)


AROUND = {
    "autocast dtype": (under_autocast, lambda: torch.autocast("cpu", torch.half, enabled=False)),
    "unread dtype": (turning_autocast_on, lambda: torch.autocast("cpu", torch.half, enabled=False)),
    "autocast cache": (under_autocast, lambda: torch.autocast("cpu", None, False, False)),
    "dtype of a GPU": (
        lambda x: x.to(torch.get_autocast_dtype("cuda")),
        lambda: switched(lambda d: torch.set_autocast_dtype("cuda", d), torch.bfloat16, torch.half),
    ),
    "default dtype": (
        lambda x: torch.ones(len(x)),
        lambda: switched(torch.set_default_dtype, torch.double, torch.float),
    ),
    "deterministic": (torch.sin, lambda: switched(torch.use_deterministic_algorithms, True, False)),
    "attention": (attend, lambda: sdpa_kernel(SDPBackend.MATH)),
    "mkldnn": (torch.sin, lambda: switched(torch._C._set_mkldnn_enabled, False, True)),
    "torch function": (torch.sin, torch._C.DisableTorchFunctionSubclass),
}


@pytest.mark.parametrize("name", AROUND)
def test_a_setting_around_the_call_is_guarded(name):
    fn, setting = AROUND[name]
    compiled = pliant.compile(fn, fullgraph=True)
    for rows in (3, 5):
        x = randn(rows, 4)
        assert_same(compiled(x), fn(x))
        with setting():
            assert_same(compiled(x), fn(x))
    assert pliant.stats(compiled).captures == 2


def test_kernels_flush_denormals_when_torch_does():
    compiled, x = pliant.compile(lambda x: x * 1e-10, fullgraph=True), torch.full((3,), 1e-30)
    kept = compiled(x)
    with switched(torch.set_flush_denormal, True, False):
        flushed = compiled(x)
    assert kept.all() and not flushed.any()


def root_of_zero(x):
    return x.relu().sqrt() * 0


def leaving_no_grad(x):
    with torch.enable_grad():
        return root_of_zero(x)


def leaving_by_inference_mode(x):
    with torch.inference_mode(False):
        return root_of_zero(x)


GRADIENTS_ON = [(root_of_zero, True), (leaving_no_grad, False), (leaving_by_inference_mode, False)]


@pytest.mark.filterwarnings("ignore:Error detected")
@pytest.mark.parametrize(("fn", "grad"), GRADIENTS_ON)
def test_anomaly_mode_finds_its_nan(fn, grad):
    compiled, x = pliant.compile(fn), torch.tensor([-1.0, 1.0], requires_grad=True)
    with torch.set_grad_enabled(grad):
        compiled(x)
    with torch.autograd.set_detect_anomaly(True):
        with torch.set_grad_enabled(grad), pytest.warns(pliant.FallbackWarning, match="anomaly"):
            y = compiled(x)
        with pytest.raises(RuntimeError, match="SqrtBackward0' returned nan"):
            y.sum().backward()


@pytest.mark.parametrize(("fn", "grad"), GRADIENTS_ON)
@pytest.mark.parametrize(
    ("hooks", "falls_back"),
    [
        (lambda note: torch.autograd.graph.saved_tensors_hooks(note, lambda x: x), False),
        pytest.param(
            getattr(torch.autograd.graph, "node_creation_hook", None),
            True,
            marks=needs(torch.autograd.graph, "node_creation_hook"),
        ),
    ],
)
def test_autograds_hooks_see_what_they_do_in_eager(fn, grad, hooks, falls_back):
    def count(function):
        seen = []
        with torch.set_grad_enabled(grad), hooks(seen.append):
            function(x)
        return len(seen)

    compiled, x = pliant.compile(fn), randn(3, grad=True)
    with torch.set_grad_enabled(grad):
        compiled(x)
    warns = pytest.warns(pliant.FallbackWarning, match="hook is active")
    with warns if falls_back else contextlib.nullcontext():
        assert count(compiled) == count(fn) > 0


@torch.no_grad()
def test_a_call_without_gradients_is_compiled_under_anomaly_mode():
    with torch.autograd.set_detect_anomaly(True):
        check(root_of_zero, (randn(2),), (randn(5),))


@pytest.mark.parametrize("backends", [SDPBackend.MATH, [SDPBackend.FLASH_ATTENTION]])
def test_attention_back_ends_can_be_chosen_inside(backends):
    def fn(x):
        with sdpa_kernel(backends, set_priority=True):
            return attend(x), torch.backends.cuda.math_sdp_enabled()

    before = settings()
    check(fn, (randn(3, 4),), (randn(6, 4),))
    decorated = pliant.compile(sdpa_kernel(backends)(attend), fullgraph=True)
    for x in (randn(3, 4), randn(6, 4)):
        assert_same(decorated(x), attend(x))
    assert settings() == before


def test_a_capture_that_gives_up_puts_the_settings_back():
    def fn():
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", torch.half):
            torch.set_autocast_dtype("cuda", torch.bfloat16)
            time.time()

    before = settings()
    with pytest.raises(pliant.CaptureError, match="time"):
        pliant.compile(fn, fullgraph=True)()
    assert settings() == before


@pytest.mark.parametrize(
    ("setter", "changed", "usual"),
    [
        (lambda dtype: torch.set_autocast_dtype("cpu", dtype), torch.half, torch.bfloat16),
        (lambda dtype: torch.set_autocast_dtype("cuda", dtype), torch.bfloat16, torch.half),
        (torch.set_autocast_cache_enabled, False, True),
        (torch.backends.cuda.enable_flash_sdp, False, True),
        (torch.backends.cuda.enable_cudnn_sdp, False, True),
        (torch.set_default_dtype, torch.double, torch.float),
        (torch.set_anomaly_enabled, True, False),
        (torch.set_float32_matmul_precision, "medium", "highest"),
        (torch._C._set_deterministic_algorithms, True, False),
    ],
)
def test_a_setting_that_the_call_changes_stays_changed(setter, changed, usual):
    with switched(setter, changed, usual):
        expected = settings()
    compiled = pliant.compile(lambda: setter(changed))
    with pytest.warns(pliant.FallbackWarning):
        for start in (changed, usual, usual):
            with switched(setter, start, usual):
                compiled()
                assert settings() == expected


def padded(*lengths, size=None):
    size = size or max(lengths)
    return randn(len(lengths), size, 8), torch.arange(size) >= torch.tensor(lengths)[:, None]


def encoder(**options):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    return nn.TransformerEncoder(layer, 2, **options).eval()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@pytest.mark.parametrize(
    ("options", "grad"),
    [
        ({}, False),
        ({}, True),
        ({"norm": nn.LayerNorm(8)}, False),
        ({"mask_check": False}, False),
        ({"enable_nested_tensor": False}, False),
    ],
)
def test_an_encoder_gives_eagers_values_at_padded_positions(options, grad):
    model = encoder(**options)
    compiled = pliant.compile(model, fullgraph=True)
    x, padding = padded(2, 4)
    calls = [(x, padding), padded(5, 1, 3, size=7), (x, padding.flip(1)), (x, padding * -1e9)]
    if not grad and options.get("enable_nested_tensor", True):
        calls += [padded(3, 0), (x.masked_fill(padding[..., None], torch.nan), padding)]
    with torch.set_grad_enabled(grad):
        for x, padding in calls:
            assert_same(compiled(x, None, padding), model(x, None, padding), 1e-4)
    assert pliant.stats(compiled).captures <= 3  # aligned or not, and a mask of floats


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested")
@torch.no_grad()
def test_a_hook_in_an_encoder_is_given_eagers_nested_tensor():
    model, seen, (x, padding) = encoder(), [], padded(2, 4)
    model.layers[1].register_forward_hook(lambda module, inputs, y: seen.append(y.is_nested))
    with pytest.warns(pliant.FallbackWarning, match="nested tensor"):
        assert_same(pliant.compile(model)(x, None, padding), model(x, None, padding), 1e-4)
    assert seen == [True, True]


def test_a_hook_that_is_always_called_is_called_after_an_error():
    class Failing(nn.Module):
        def forward(self, x):
            raise LookupError

    def fn(x):
        try:
            return module(x)
        except LookupError:
            return x + 1

    module, log = Failing(), []
    module.register_forward_hook(lambda *_: log.append("called"), always_call=True)
    compiled = pliant.compile(fn, fullgraph=True)
    assert [compiled(torch.zeros(n)).tolist() for n in (1, 2)] == [[1], [1, 1]]
    assert log == ["called"] * 2


@pytest.mark.filterwarnings("ignore:.*is deprecated")
def test_the_program_itself_sees_that_it_is_compiled():
    def fn():
        return torch.compiler.is_compiling(), torch._utils.is_compiling()

    assert pliant.compile(fn, fullgraph=True)() == (True, True)


@pytest.mark.filterwarnings("ignore:.*CUDA is not available")
def test_a_program_may_ask_about_gpus():
    def fn(x):
        with torch.autocast("cuda", torch.bfloat16):
            return x * torch.cuda.is_available() + torch.cuda.is_bf16_supported()

    check(fn, (randn(3),), (randn(5),))
