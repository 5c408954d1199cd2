"""A call may take several attempts. The caller, and other threads, see the effects of one."""

import itertools
import random
import signal
import threading

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import pliant
from harness import assert_call_matches, check, randn

operator_names = (f"transactions::op{i}" for i in itertools.count())


def custom_op(fn, mutates=()):
    return torch.library.custom_op(next(operator_names), mutates_args=mutates)(fn)


def allocated_bytes(run):
    """What torch's own allocator gives out, as it does for every copy that ATen makes."""
    with torch.profiler.profile(profile_memory=True) as profile:
        run()
    return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events())


def plan_of(compiled):
    return str(pliant.explain(compiled)).split("plan")[-1]


WRITES = {
    "slice": lambda cache, i, row: cache[:, int(i) : int(i) + 1].copy_(row[:, None]),
    "select": lambda cache, i, row: cache[:, int(i)].add_(row),
    "index_put": lambda cache, i, row: cache.__setitem__((slice(None), i), row[:, None]),
    "index_add": lambda cache, i, row: cache.index_add_(1, i, row[:, None]),
    "index_copy_in_view": lambda cache, i, row: cache[1].index_copy_(0, i, row[:1]),
    "index_put_in_reshape": lambda cache, i, row: cache.view(-1, 4).index_put_((i,), row[0]),
    "scatter": lambda cache, i, row: cache.scatter_(1, i.expand(2, 1, 4), row[:, None]),
    "index_reduce": lambda cache, i, row: cache.index_reduce_(1, i, row[:, None], "amax"),
    "put": lambda cache, i, row: cache.put_(i, row[0, :1]),
    "random_fill": lambda cache, i, row: cache[:, int(i)].uniform_(),
    "mask": lambda cache, i, row: cache.masked_fill_((torch.arange(6) == i)[:, None], 5.0),
}


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", WRITES)
def test_a_write_is_undone_when_a_later_check_fails(name, backend):
    def fn(cache, i, row):
        before = cache[:, :2].sum(1)
        WRITES[name](cache, i, row)
        total = cache.sum(1)
        return total - before if row.sum() > 0 else total * before

    calls = [
        (randn(2, 6, 4), torch.tensor([i]), sign * randn(2, 4).abs())
        for i, sign in [(0, 1), (1, -1), (5, 1), (1, -1), (3, 1)]
    ]
    check(fn, *calls, compiles=2)


@pytest.mark.filterwarnings("ignore:index_reduce")
@pytest.mark.parametrize("name", WRITES)
def test_only_the_elements_written_are_touched(name):
    """Another writer changes the rest in the middle of each attempt, that fails or not."""
    cache, ticks = torch.zeros(2, 6, 4), []
    elsewhere = cache.numpy()[:, 5]

    def tick(x: torch.Tensor) -> torch.Tensor:
        ticks.append(1)
        elsewhere[:] += 1
        return x.clone()

    op = custom_op(tick)

    def fn(i, row):
        WRITES[name](cache, i, row)
        return row + 1 if op(row).sum() > 0 else row

    compiled = pliant.compile(fn, fullgraph=True)
    for i, sign in [(0, 1), (1, -1), (2, 1), (3, -1)]:
        compiled(torch.tensor([i]), sign * torch.ones(2, 4))
    assert len(ticks) == 4
    assert cache[:, 5].unique().tolist() == [4]
    assert pliant.stats(compiled).eager_calls == 0


def test_threads_that_write_different_rows_keep_them():
    buffer = torch.zeros(2, 100_000)
    compiled = pliant.compile(lambda row: buffer[row].add_(1).sum().item(), fullgraph=True)
    threads = [
        threading.Thread(target=lambda row=row: [compiled(row) for _ in range(50)])
        for row in (0, 1)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert buffer.unique().tolist() == [50]
    assert pliant.stats(compiled).eager_calls == 0


def test_a_token_into_a_cache_copies_no_more_than_the_token():
    keys = torch.zeros(2, 2, 4096, 8)

    def decode(q, position):
        keys[:, :, position : position + 1] = q
        seen = keys[:, :, : position + 1]
        return F.scaled_dot_product_attention(q, seen, seen)

    compiled = pliant.compile(decode, fullgraph=True)
    compiled(randn(2, 2, 1, 8), 0)
    for position in range(1, 4):
        q = randn(2, 2, 1, 8)
        assert allocated_bytes(lambda: compiled(q, position)) < keys.nbytes / 10  # noqa: B023
        assert torch.equal(keys[:, :, position], q[:, :, 0])
    assert pliant.stats(compiled).compiles == 1


@pytest.mark.parametrize("into_input", [False, True])
def test_a_scan_writes_one_row_at_each_step(into_input, backend):
    def scan(x):
        h = x if into_input else torch.zeros_like(x)
        for t in range(1, 6):
            h[t] = 0.5 * h[t - 1] + x[t] if t % 2 else h[t - 1]
        return h

    compiled = check(scan, (randn(6, 3),), (randn(9, 1),), (randn(7, 0),))
    if backend == "fused":
        assert plan_of(compiled).count("for [x.size(0)") == (0 if into_input else 1)


def test_an_input_that_is_replaced_whole_is_written_by_its_kernel():
    def fn(x, y):
        x.mul_(2).add_(y)
        y.sub_(1)

    compiled = check(fn, (randn(3, 4), randn(3, 4)), (randn(1, 9), randn(1, 9)))
    x, y = randn(300, 300), randn(300, 300)
    with torch.profiler.profile() as profile:
        compiled(x, y)
    assert "aten::copy_" not in {event.name for event in profile.events()}


STATEMENTS = """
    a[i] = b[j]; a[i] += a[j]; a[:, j] = b[:, i] * a[:, j]; a[1:] = a[:-1].clone(); a.mul_(2)
    a.t()[j].neg_(); kept.append(a[i] * 2); kept.append(a.clone()); kept.append(a[index])
    kept.append(a.sum(0)); kept.append(a[j]); a[i] = kept[-1].flatten()[:4]; a.copy_(b)
    a.index_add_(0, index, a[index]); a[index] = b[:2]; a[i].index_copy_(0, index, b[j, :2])
    a[:2] = a[:2] @ b; a[i].cumsum_(0); a.masked_fill_(b > 0, 1); a[j].uniform_()
    a.copy_(a.index_fill(1, index, 3)); kept.append(a.index_fill(0, index, 2)); a[:] = a.t() * 1
    a.scatter_add_(1, index.expand(4, 2), b); kept.append(a + 1 if a[i, j] > 0 else a - 1)
    a[i] = a[j].flip(0); a[i] = a[:, j].sum() - a[i]; a[i] = a[index].sum(0)
    kept.append(a[:, index + j])
"""


@pytest.mark.parametrize("seed", range(60))
def test_random_writes_match_eager(seed):
    rng = random.Random(seed)
    statements = [s.strip() for line in STATEMENTS.strip().splitlines() for s in line.split(";")]
    lines = ["def fn(a, b, index):", "kept = [a * 1]"]
    for _ in range(rng.randint(2, 9)):
        i, j = rng.sample(range(4), 2)
        lines += [f"i, j = {i}, {j}", rng.choice(statements)]
        lines += rng.choice([[], [], ["a, b = b, a"], ["b = b * 1"]])
    scope = {}
    exec("\n    ".join([*lines, "return kept"]), scope)
    layout = rng.choice(
        [lambda: randn(4, 4), lambda: randn(4, 4).t(), lambda: randn(4, 9)[:, 1::2]]
    )
    compiled = pliant.compile(scope["fn"], fullgraph=True)
    raised = sum(
        assert_call_matches(compiled, scope["fn"], (layout(), layout(), torch.tensor(index)), 1e-4)
        for index in ([0, 2], [1, 0], [3, 1], [2, 7], [0, 1])
    )
    assert pliant.stats(compiled).eager_calls == raised


def test_views_that_take_turns_in_a_buffer_do_not_overlap():
    def fn(k, v, h):
        k.copy_(h)
        return h + v

    buffers = [randn(n, 2, 4) for n in (3, 5, 2)]
    check(fn, *[(kv[:, 0], kv[:, 1], randn(len(kv), 4)) for kv in buffers])
    kv = randn(3, 8)
    with pytest.raises(pliant.CaptureError, match="overlaps another"):
        pliant.compile(fn, fullgraph=True)(kv[:, :4], kv[:, 3:7], randn(3, 4))


@pytest.mark.parametrize("write", [lambda x: x.mul_(2), lambda x: x[1].neg_()])
def test_as_strided_shows_the_storage_of_a_written_input(write):
    def fn(x):
        write(x)
        return x.as_strided((2, 3), (x.stride(0), 1), 1) + 0

    check(fn, (randn(4, 6)[1:, :2],), (randn(3, 8)[1:, :2],))


def test_a_write_to_an_expanded_input_raises_as_in_eager():
    check(lambda x: x.mul_(2).sum(), (randn(2, 5),), (randn(5).expand(4, 5),), captures=2)


def test_lazy_clones_are_kept_apart():
    for size in (3, 100_000):
        result = pliant.compile(lambda x: x + 1, fullgraph=True)(torch.zeros(size))
        clone = result._lazy_clone()
        write = pliant.compile(lambda x: x[:2].add_(1), fullgraph=True)
        write(torch.zeros(size))
        write(result)
        assert (result[0], clone[0]) == (2, 1)
        assert pliant.stats(write).captures == 1


def test_data_has_a_version_of_its_own():
    def fn(x):
        y = x * 2
        data = x.data
        return data, data[1:], x.detach(), y, y.data

    compiled = check(fn, (randn(3),), (randn(5),))
    for position in range(5):
        versions = []
        for function in (fn, compiled):
            x = randn(4)
            results = function(x)
            results[position].add_(1)
            versions.append([t._version for t in (x, *results)])
        assert versions[0] == versions[1]


def test_the_gradient_of_a_written_view_counts_later_uses():
    def fn(x):
        x.mul_(2)
        return (x * x).sum()

    compiled = pliant.compile(fn, fullgraph=True)
    for size in (4, 7):
        found = []
        for function in (fn, compiled):
            leaf = torch.arange(float(size), requires_grad=True)
            x = leaf.clone()[1:]
            found.append(torch.autograd.grad(function(x) + x.sum(), (x, leaf)))
        torch.testing.assert_close(*found)
    assert pliant.stats(compiled).compiles == 1


def test_a_custom_operator_runs_once_however_the_call_is_served():
    generator, runs = torch.Generator(), []

    def noise(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        return x + torch.rand(x.shape, generator=generator) + torch.rand(())

    op = custom_op(noise)

    def fn(x, index):
        y = op(x * torch.rand(())).mul_(2)
        z = y[index] + torch.rand(())
        return op(z) if x.sum() > 0 else z

    calls = [(1, 3, 0), (1, 5, 1), (-1, 4, 0), (1, 2, 1), (1, 2, 9), (-1, 6, 5), (1, 3, 2)]
    compiled, outcomes = pliant.compile(fn, fullgraph=True), []
    for function in (fn, compiled):
        torch.manual_seed(0), generator.manual_seed(0), runs.clear()
        outcomes.append([])
        for sign, size, index in calls:
            try:
                outcomes[-1].append(function(sign * torch.ones(size), torch.tensor([index])))
            except IndexError:
                outcomes[-1].append(torch.zeros(()))
            outcomes[-1].append(len(runs))
    torch.testing.assert_close(*outcomes)
    assert pliant.stats(compiled).eager_calls == 1


def test_a_custom_operator_that_raises_runs_once():
    runs = []

    def positive(x: torch.Tensor) -> torch.Tensor:
        runs.append(1)
        if x.sum() < 0:
            raise KeyError("negative")
        return x.clone()

    op = custom_op(positive)
    compiled = pliant.compile(lambda x: op(x) + 1, fullgraph=True)
    for count, sign in enumerate([-1, 1, -1], 1):
        if sign > 0:
            assert compiled(torch.ones(2)).tolist() == [2, 2]
        else:
            with pytest.raises(KeyError, match="negative"):
                compiled(-torch.ones(2))
        assert len(runs) == count


@pytest.mark.parametrize("target", ["input", "input that was read", "own"])
def test_a_custom_operator_writes_once(target):
    def append(cache: torch.Tensor, row: torch.Tensor) -> None:
        cache[int(row[0].abs())] += row

    op = custom_op(append, mutates=["cache"])

    def fn(cache, row):
        before = cache.sum(0) if target == "input that was read" else row
        cache = cache * 2 if target == "own" else cache
        op(cache, row)
        cache[0] += 1
        return cache[:3].sum(0) + before if cache[0, 1] > 0 else before

    calls = [
        (torch.full((n, 2), 10.0 * sign), torch.tensor([i, 1.0]))
        for n, i, sign in [(40, 1, 1), (50, 2, -1), (30, 0, 1), (3, 1, -1)]
    ]
    compiled = check(fn, *calls, compiles=2)
    if target == "input":
        cache = torch.ones(100_000, 2)
        assert allocated_bytes(lambda: compiled(cache, torch.ones(2))) < cache.nbytes / 10


def test_no_attempt_rewinds_the_draws_of_another_thread():
    theirs = []

    def meanwhile(x: torch.Tensor) -> torch.Tensor:
        thread = threading.Thread(target=lambda: theirs.append(torch.rand(3)))
        thread.start()
        thread.join()
        return x.clone()

    op = custom_op(meanwhile)

    def fn(x):
        y = F.dropout(op(x + torch.randn(x.shape)))
        return y * torch.rand(()) if x.sum() > 0 else y

    compiled, outcomes = pliant.compile(fn, fullgraph=True), []
    for function in (fn, compiled):
        torch.manual_seed(0), theirs.clear()
        ours = [function(sign * torch.ones(n)) for sign, n in [(1, 5), (-1, 3), (1, 40), (-1, 1)]]
        outcomes.append((ours, list(theirs), torch.rand(2)))
    torch.testing.assert_close(*outcomes)
    assert pliant.stats(compiled).eager_calls == 0


def test_a_signal_ends_a_long_plan_and_undoes_its_writes():
    steps = []

    def slow(x: torch.Tensor) -> torch.Tensor:
        steps.append(1)
        return x.clone()

    op, weight = custom_op(slow), torch.eye(300)

    def fn(count, x):
        count[0] += 1
        for _ in range(300):
            x = (x @ weight).tanh()
        return op(x)

    compiled, count = pliant.compile(fn, fullgraph=True), torch.zeros(2)
    compiled(count, torch.ones(2, 300))
    before = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            x = torch.ones(20_000, 300)
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            compiled(count, x)
    finally:
        signal.signal(signal.SIGVTALRM, before)
    assert (len(steps), count[0]) == (1, 1)
    assert pliant.stats(compiled).eager_calls == 0


def test_a_checkpoints_result_is_kept_and_not_computed_again():
    def fn(x):
        for _ in range(3):
            x = x + checkpoint(lambda x: x[:, None].mul(x).tanh().sum(1), x, use_reentrant=False)
        return x

    compiled = check(fn, *[(randn(n, grad=True),) for n in (4, 7)], tolerance=1e-4)
    backward = pliant.explain(compiled).split("backward graph:")[1].split("backward plan:")[0]
    assert backward.count("reduce_add") == 3 * 2  # each block's two gradients, and no forward's sum


def test_a_backward_keeps_the_rows_that_were_read_and_not_the_cache():
    cache = torch.zeros(4096, 8)

    def fn(x, places):
        with torch.no_grad():
            cache[places] = x
        return x * cache[places - 1]

    compiled = pliant.compile(fn, fullgraph=True)
    compiled(randn(2, 8, grad=True), torch.tensor([4, 5]))
    x, places = randn(3, 8, grad=True), torch.tensor([7, 8, 9])
    assert allocated_bytes(lambda: compiled(x, places)) < cache.nbytes / 10
    assert torch.equal(torch.autograd.grad(compiled(x, places).sum(), x)[0], cache[6:9])
    assert pliant.stats(compiled).eager_calls == 0


def test_an_optimizers_step_updates_its_tensors_where_they_are():
    ours, theirs = ([torch.ones(4096, requires_grad=True) for _ in range(3)] for _ in range(2))
    steps = [torch.optim.Adam(parameters).step for parameters in (ours, theirs)]
    for parameter in ours + theirs:
        parameter.grad = torch.linspace(-1, 1, 4096)
    compiled = pliant.compile(steps[0], fullgraph=True)
    for _ in range(3):
        compiled(), steps[1]()
    assert allocated_bytes(compiled) < ours[0].nbytes
    steps[1]()
    torch.testing.assert_close(ours, theirs)
    assert pliant.stats(compiled).eager_calls == 0
