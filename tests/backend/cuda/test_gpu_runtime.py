"""What a plan owes to torch on a GPU: its device, stream, memory, generator and waits."""

import contextlib
import subprocess
import sys
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attend
from torch.utils.checkpoint import checkpoint

import pliant
import ptx
import simulated
from gpu_kit import DEVICE, IS_SIMULATED, counting_waits, gpus, only_simulated, randint, randn
from harness import assert_call_matches, assert_same, check

SIZES = (5, 1, 40)
two_gpus = pytest.mark.skipif(gpus.device_count() < 2, reason="it needs two GPUs")


def waits_of(fn, *args):
    with counting_waits() as waits:
        fn(*args)
    return waits.count


def writes_rows(x, ids):
    x[ids[:1]] = x.sum(0)
    return x


def trains(x, ids):
    x = x.detach().requires_grad_()
    F.cross_entropy(F.dropout(x, 0.3), ids % x.size(1)).backward()
    return x.grad


@pytest.mark.parametrize(
    ("fn", "waits"),
    [
        (lambda x, ids: x[ids].softmax(1) @ x.t(), 0),
        (writes_rows, 0),
        (trains, 0),
        (lambda x, ids: x * torch.tensor([1.0, 2, 3], device=x.device), 0),
        (lambda x, ids: x + torch.arange(x.size(1)).to(x.device), 0),
        (lambda x, ids: x[: ids.max().item()] * 2, 1),
        (lambda x, ids: x * 2 if x.isfinite().all() else x, 1),
        (lambda x, ids: x[x > 0].sum(), 1),
        (lambda x, ids: x * sum(x[0].tolist()), 1),
        (lambda x, ids: x.masked_fill_(x > 0, 0), 0),
    ],
)
def test_the_host_waits_only_where_eager_does(fn, waits):
    compiled = check(fn, *[(randn(n, 3), randint(n, 7 if fn is not trains else n)) for n in SIZES])
    args = randn(9, 3), randint(9, 9)
    assert waits_of(compiled, *args) == waits <= waits_of(fn, *args)
    assert pliant.stats(compiled).eager_calls == 0


def test_a_read_stays_after_the_copy_that_it_waits_for():
    def fn(x, scale):
        x.add_(1)
        return x.to("cpu", non_blocking=True), scale.item()

    steps = pliant.explain(check(fn, *[(randn(n), randn()) for n in SIZES])).split("plan:")[1]
    assert steps.index("_to_copy") < steps.index("waits for the GPU")


def test_a_read_on_the_host_stays_after_a_wait():
    def fn(x, host):
        return x.add_(1).sum().item(), host.item()

    steps = pliant.explain(check(fn, *[(randn(n), torch.randn(())) for n in SIZES]))
    first, second = (line for line in steps.split("plan:")[1].splitlines() if "bind(" in line)
    assert "waits for the GPU" in first and "waits for the GPU" not in second


@pytest.mark.parametrize(
    "make",
    [lambda: torch.zeros(3, pin_memory=True), lambda: torch.tensor([1, 2], pin_memory=True)],
)
def test_pinned_memory_is_left_to_eager(make):
    with pytest.warns(pliant.FallbackWarning, match="pinned"):
        assert pliant.compile(lambda: make().add_(1))().is_pinned()


def test_autocast_widens_an_interpolation():
    calls = [(randn(1, 2, n, 3, dtype=torch.float16),) for n in SIZES]
    with torch.autocast(DEVICE.type):
        check(lambda x: F.interpolate(x, scale_factor=2), *calls)


def test_a_write_to_an_input_on_another_gpu_than_the_current_one():
    last = torch.device(DEVICE.type, gpus.device_count() - 1)
    check(lambda x: x.mul_(2) + 1, *[(randn(n).to(last),) for n in SIZES])


def test_explain_names_the_device_and_each_wait():
    compiled = check(lambda x: x.exp() * x.sum().item(), *[(randn(n),) for n in SIZES])
    assert "on gpu for [x.size(0)]" in pliant.explain(compiled)
    assert pliant.explain(compiled).count("waits for the GPU") == 1


MIXED = {
    "scalar": lambda x, host: x * host.sum() + 1,
    "scalar_first": lambda x, host: torch.where(x > 0, host.mean(), x),
    "indices": lambda x, host: x[(host.detach() > 0).long() * (len(x) - 1)],
    "there_and_back": lambda x, host: ((x + host.to(x.device)).exp().cpu() * host).sum(),
    "side_by_side": lambda x, host: (x.sin(), host.sin(), x.cos(), host.cos()),
    "factories": lambda x, host: (torch.ones(len(x)), torch.ones(len(x), device=x.device)),
    "like": lambda x, host: (torch.ones_like(x, device="cpu"), host.new_zeros(3, device=x.device)),
    "copy": lambda x, host: (x.clone().copy_(host * 2), host.clone().copy_(x * 2)),
    "numbers": lambda x, host: x * torch.tensor([len(x), 2], device=x.device).sum(),
    "new_tensor": lambda x, host: (x.new_tensor(2.5), x.new_tensor([1, 2]), host.new_tensor([3])),
    "mask": lambda x, host: x.detach().clone().index_put_((host > 0,), x.new_zeros(())),
    "draws": lambda x, host: torch.rand_like(x) + torch.rand(len(x)).to(x.device),
    "sorted": lambda x, host: (x.cumprod(0), host.cumprod(0)),
}


@pytest.mark.parametrize("name", MIXED)
def test_programs_that_mix_devices(name, backend):
    calls = [(randn(n, grad=True), torch.randn(n, requires_grad=True)) for n in SIZES]
    check(MIXED[name], *calls)


def test_tensors_on_different_devices_raise_as_in_eager():
    def fn(x, y):
        return x + y

    compiled = pliant.compile(fn)
    assert not assert_call_matches(compiled, fn, (randn(3), randn(3)))
    assert assert_call_matches(compiled, fn, (randn(3), torch.randn(3)))


def test_each_device_has_a_trace():
    calls = [(x,) for n in SIZES for x in (randn(n), torch.randn(n))]
    compiled = check(lambda x: x.tanh() * 2, *calls, compiles=2)
    assert f"x.device should be {DEVICE}, and is cpu" in pliant.explain(compiled)


@two_gpus
def test_it_runs_where_its_tensors_are_and_makes_new_ones_on_the_current_gpu():
    def fn(x):
        return x.softmax(0), torch.zeros(len(x), device=DEVICE.type).device

    compiled, other = pliant.compile(lambda x: x.softmax(0)), torch.device(DEVICE.type, 1)
    for x in (randn(4), randn(5).to(other), randn(6), randn(7).to(other)):
        assert_same(compiled(x), x.softmax(0))
    assert (pliant.stats(compiled).captures, pliant.stats(compiled).eager_calls) == (2, 0)

    compiled = pliant.compile(lambda n: torch.ones(n, device=DEVICE.type) * 2)
    for index in (0, 1, 0):
        with gpus.device(index):
            assert compiled(3 + index).device.index == index
    with pytest.warns(pliant.FallbackWarning, match="it uses both"):
        assert pliant.compile(fn)(randn(3).to(other))[1] == DEVICE


def test_forward_and_backward_follow_the_current_stream():
    """The simulated driver refuses a launch on any other."""

    def fn(x):
        return (x.tanh() @ x.t()).softmax(1)

    compiled = check(fn, (randn(4, 3, grad=True),))
    with torch.Stream(DEVICE):
        for n in SIZES:
            assert_call_matches(compiled, fn, (randn(n, 8, grad=True),))
    assert (pliant.stats(compiled).compiles, pliant.stats(compiled).eager_calls) == (1, 0)


def test_threads_that_have_never_used_the_gpu():
    compiled, results = pliant.compile(lambda x: (x * 3).log_softmax(0)), {}
    inputs = {n: randn(n) for n in range(1, 400, 50)}
    threads = [
        threading.Thread(target=lambda n=n: results.update({n: compiled(inputs[n])}))
        for n in inputs
    ]
    compiled(inputs[1])
    for step in (threading.Thread.start, threading.Thread.join):
        for thread in threads:
            step(thread)
    assert_same([results[n] for n in inputs], [(x * 3).log_softmax(0) for x in inputs.values()])


def test_a_failed_check_undoes_writes_and_draws():
    def fn(x, state, sign):
        state.add_(F.dropout(x, 0.5))
        state[:1] += torch.rand(1, device=x.device)
        return state.sin() if sign.sum() > 0 else torch.randn_like(state)

    calls = [(randn(n), randn(n), randn(1).abs() * s) for n in SIZES for s in (1, -1)]
    check(fn, *calls, compiles=2)


def test_a_draw_that_another_thread_has_followed_is_made_again():
    theirs = []

    @torch.library.custom_op("gpu_runtime::let_others_draw", mutates_args=())
    def let_others_draw(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=lambda: theirs.append(torch.rand(4, device=DEVICE)))
        thread.start()
        thread.join()
        return x.clone()

    def fn(x, sign):
        y = let_others_draw(F.dropout(x, 0.5))
        return y + torch.rand_like(x) if sign > 0 else y

    calls = [(randn(n), randn().abs() * s) for n in SIZES for s in (1, -1)]
    check(fn, *calls, compiles=2)
    assert_same(theirs[::2], theirs[1::2])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_autocast_inside_and_around_a_call(dtype):
    model = nn.Sequential(nn.Linear(8, 16), nn.LayerNorm(16), nn.GELU(), nn.Linear(16, 4))
    model.to(DEVICE)
    calls = [(randn(2, n, 8, grad=True),) for n in SIZES]

    def fn(x):
        with torch.autocast(DEVICE.type, dtype):
            return model(x)

    check(fn, *calls, tolerance=3e-2)
    compiled = pliant.compile(model, fullgraph=True)
    for lower in (None, torch.float16, torch.bfloat16):
        with torch.autocast(DEVICE.type, lower, enabled=lower is not None):
            assert compiled(*calls[0]).dtype == (lower or torch.float32)


ATTENTIONS = {
    "plain": lambda q, k, bias: attend(q, k, k * 2),
    "causal": lambda q, k, bias: attend(q, k, k, is_causal=True, scale=0.3),
    "dropout": lambda q, k, bias: attend(q, k, k, bias.detach() > -1, dropout_p=0.4),
    "bias": lambda q, k, bias: attend(q, k, k, bias),
    "query_alone": lambda q, k, bias: attend(q.detach(), k, k.detach()),
    "grouped": lambda q, k, bias: attend(q, k[:, :1], k[:, 1:], enable_gqa=True),
    "written_after": lambda q, k, bias: attend(y := q * 2, k, k) + y.sin(),
    "formula": lambda q, k, bias: attend(q.double(), *[k.double()] * 2).mul_(2),
    "chosen_inside": sdpa_kernel(SDPBackend.MATH)(lambda q, k, _: attend(q, k, k, dropout_p=0.2)),
    "checkpoint": lambda q, k, bias: checkpoint(attend, q, k, k, None, 0.3, use_reentrant=False),
}


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("name", ATTENTIONS)
def test_attention_is_torchs_at_every_length(name, grad):
    shapes = [[(b, 2, n, 8), (b, 2, n, 8), (n, n)] for b, n in [(2, 5), (1, 16), (3, 1)]]
    calls = [[randn(*shape, grad=grad) for shape in call] for call in shapes]
    check(ATTENTIONS[name], *calls, tolerance=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_attention_has_a_second_derivative_where_eagers_has(dtype):
    compiled = pliant.compile(lambda x: attend(x, x.sin(), x).square().sum(), fullgraph=True)
    for n in (3, 6):
        x, found = randn(1, 2, n, 3, dtype=dtype, grad=True), []  # no fused kernel has this width
        for function in (compiled, compiled.__wrapped__):
            (first,) = torch.autograd.grad(function(x), x, create_graph=True)
            found.append((first, *torch.autograd.grad(first.square().sum(), x)))
        assert_same(*found, 1e-3 if dtype is torch.float32 else None)


def test_a_second_derivative_and_a_hook():
    def fn(x):
        y = x.sin()
        y.register_hook(lambda gradient: gradient * 2)
        return (y * y).sum()

    compiled = pliant.compile(fn, fullgraph=True)
    for n in SIZES:
        x, found = randn(n, grad=True), []
        for function in (compiled, fn):
            (first,) = torch.autograd.grad(function(x), x, create_graph=True)
            found.append((first, *torch.autograd.grad(first.sum(), x)))
        assert_same(*found)


def test_batch_norm_keeps_its_statistics():
    ours, theirs = (nn.Sequential(nn.BatchNorm2d(3), nn.ReLU()).to(DEVICE) for _ in range(2))
    compiled = pliant.compile(ours, fullgraph=True)
    for n in (2, 5, 3):
        x = randn(n, 3, 4, n)
        assert_same(compiled(x), theirs(x), 1e-5)
    assert_same(ours.state_dict(), theirs.state_dict(), 1e-5)


def test_out_of_memory_is_torchs_own_error_and_loses_nothing():
    def fn(x, total):
        total.add_(1)
        return x[:, None] * x

    compiled, total = pliant.compile(fn), torch.zeros(1, device=DEVICE)
    compiled(randn(4), total)
    with pytest.raises(torch.OutOfMemoryError):
        compiled(randn(1 << 20), total)
    x = randn(9)
    assert_same(compiled(x, total), x[:, None] * x)
    assert total.item() == 3


def test_a_bad_index_is_an_error():
    """On hardware that ends the process's use of the GPU, as it does in eager."""
    program = f"""if True:
        import sys
        sys.path = {sys.path}
        import pliant, torch
        from gpu_kit import DEVICE
        compiled = pliant.compile(lambda x, ids: x[ids] * 2)
        x = torch.ones(3, device=DEVICE)
        print(compiled(x, torch.tensor([2], device=DEVICE)).item(), flush=True)
        print(compiled(x, torch.tensor([0, 3], device=DEVICE)).tolist())
    """
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stdout == "2.0\n"
    assert ("out of bounds" if IS_SIMULATED else "device-side assert") in done.stderr


@contextlib.contextmanager
def capturing_graph():
    if not IS_SIMULATED:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            yield
        graph.replay()
        return
    simulated.set_capturing_graph(True)
    try:
        yield
    finally:
        simulated.set_capturing_graph(False)


@pytest.mark.parametrize("is_warm", [False, True])
def test_a_cuda_graph_gets_eagers_kernels(is_warm):
    compiled, x = pliant.compile(lambda x: x.cos() + 1), randn(5)
    want = compiled(x) if is_warm else x.cos() + 1
    with pytest.warns(pliant.FallbackWarning, match="CUDA graph"), capturing_graph():
        got = compiled(x)
    assert_same(got, want)
    for _ in range(3):
        compiled(x)
    assert pliant.stats(compiled).compiles == 1


@only_simulated
@pytest.mark.parametrize("function", ["cuLaunchKernel", "cuCtxGetCurrent", "cuStreamIsCapturing"])
def test_an_error_of_the_driver_is_named_and_eager_takes_over(function):
    compiled, x = pliant.compile(lambda x: x.sin() - 1), randn(5)
    compiled(x)
    ptx.driver().simulator_fail_next(function.encode(), 1)
    with pytest.warns(pliant.FallbackWarning, match=f"{function} gave CUDA_ERROR_INVALID_VALUE"):
        assert_same(compiled(x), x.sin() - 1)
