"""Collectives on plain tensors: their values, their merging, and agreement among ranks."""

import datetime
import os
import time
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as collectives
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import pliant
from harness import assert_same
from pliant._releases import renamed
from ranks import Pool, check, may_fall_back, mesh_of, on_ranks, outcome, own_randn, seen, sent_by

all_gather_single = renamed(collectives, "all_gather_single", "all_gather_tensor")
reduce_scatter_single = renamed(collectives, "reduce_scatter_single", "reduce_scatter_tensor")
all_gather_into = renamed(dist, "all_gather_single", "all_gather_into_tensor")
reduce_scatter_into = renamed(dist, "reduce_scatter_single", "reduce_scatter_tensor")


def world():
    return dist.group.WORLD


def total(x):
    return collectives.all_reduce(x, "sum", world())


def gathered(x, dim=0):
    return all_gather_single(x, dim, world())


def functional(x):
    y = collectives.all_reduce(x.sin(), "sum", mesh_of()).wait()
    wide = gathered(x * 2, 1)
    part = reduce_scatter_single(wide.cos(), "sum", 1, (mesh_of(), 0))
    swapped = collectives.all_to_all_single(gathered(x) + dist.get_rank(), None, None, world())
    most = collectives.all_reduce(x.detach().t(), "max", world())
    first = collectives.broadcast(x.detach() + 1, 1, world())
    return y / dist.get_world_size(), wide, part, swapped, most, first, total(x.sum())


# The last size is too large to travel with the opening.
@pytest.mark.parametrize("bucket_bytes", [0, 100, 1 << 20])
@on_ranks(3)
def test_functional_collectives_and_their_gradients(bucket_bytes):
    calls = [(own_randn(n, 4, grad=True),) for n in (5, 1, 0, 2, 4000)]
    check(functional, *calls, bucket_bytes=bucket_bytes)


@on_ranks(3)
def test_collectives_that_write():
    group = mesh_of().get_group()

    def fn(x, counts):
        ranks = dist.get_world_size()
        dist.all_reduce(counts, dist.ReduceOp.MAX)
        y = x * 2
        work = dist.all_reduce(y, async_op=True)
        parts = [torch.empty_like(x) for _ in range(ranks)]
        dist.all_gather(parts, x)
        joined = x.new_empty(ranks * len(x), 3)
        all_gather_into(joined, x + 1, group=group)
        part, swapped = torch.empty_like(x), torch.empty_like(joined)
        reduce_scatter_into(part, joined * (1 + world().rank()))
        dist.all_to_all_single(swapped, joined + dist.get_rank())
        dist.broadcast(x, src=2)
        work.wait()
        return y + 1, parts, joined, part, swapped

    check(fn, *[(own_randn(n, 3), own_randn(2).mul(9).long()) for n in (4, 1, 7)])


@on_ranks(1)
def test_collectives_that_finish_at_once_on_two_of_gloos_threads():
    def fn(x):
        return [y + 1 for y in [(gathered if i % 2 else total)(x + i) for i in range(64)]]

    compiled = check(fn, (torch.ones(2),), bucket_bytes=0)
    for _ in range(1000):
        results = compiled(torch.ones(3))
    assert torch.stack(results).tolist() == [[i + 2] * 3 for i in range(64)]


@on_ranks(3)
def test_all_to_all_with_splits_from_data():
    def route(x):
        owner = (x[:, 0].detach().abs() * 5).long() % 3
        counts = (owner[:, None] == torch.arange(3)).sum(0)
        incoming = collectives.all_to_all_single(counts, None, None, world()).tolist()
        outgoing, order = counts.tolist(), owner.argsort(stable=True)
        tokens = collectives.all_to_all_single(x[order], incoming, outgoing, world())
        places = collectives.all_to_all_single(order, incoming, outgoing, world())
        back = collectives.all_to_all_single(tokens.tanh(), outgoing, incoming, world())
        return back, places

    sizes = [(9, 4, 7), (0, 1, 30), (1, 1, 1)]
    check(route, *[(own_randn(40, 4)[: n[dist.get_rank()]].requires_grad_(),) for n in sizes])


def many(xs, flag):
    """Each result is read at once, and a branch on local data lies among the collectives."""
    results = [total(x * 2) + 1 for x in xs[:4]]
    hits = (flag > 0).nonzero()
    scale = 3 if flag.sum() > 0 else -1
    results += [gathered(x * scale).sin() for x in xs[4:8]]
    results += [total(x.long()) * len(hits) for x in xs[8:]]
    return results, total(results[0])


def many_args(sign=1.0):
    return [own_randn(3 + i) * 4 for i in range(12)], torch.full((2 + dist.get_rank(),), sign)


@on_ranks(3)
def test_independent_collectives_merge():
    compiled = check(many, many_args(), many_args())
    # The opening carries the first, three buckets take the rest, and the last depends on the first.
    assert sent_by(compiled, *many_args())[1] == pliant.stats(compiled).collectives == 5
    assert sent_by(many, *many_args())[1] == 13

    alone = check(many, many_args(), many_args(), bucket_bytes=0)
    assert pliant.stats(alone).collectives == 13
    small = check(many, many_args(), many_args(), bucket_bytes=160)
    assert 5 < pliant.stats(small).collectives < 13
    with pytest.raises(ValueError, match="bucket_bytes"):
        pliant.compile(many, bucket_bytes=-1)


@on_ranks(3)
def test_a_first_call_sends_each_collective_once():
    assert sent_by(pliant.compile(many, fullgraph=True), *many_args())[1] == 13


@pytest.mark.parametrize("alone", ["recaptures", "falls back", "takes another branch"])
@on_ranks(3)
def test_ranks_agree_when_one(alone):
    def fn(xs, flag, refuses):
        first = total(xs[0].sin())
        if refuses:
            os.getpid()
        return first, many(xs, flag)

    compiled = pliant.compile(fn)
    for step in range(6):
        is_odd = step >= 2 and dist.get_rank() == step % 3
        xs, flag = many_args(-1.0 if is_odd and alone == "takes another branch" else 1.0)
        if is_odd and alone == "recaptures":
            flag = flag.double()
        args = ([x.requires_grad_() for x in xs], flag, is_odd and alone == "falls back")
        with may_fall_back():
            assert_same(outcome(compiled, args, []), outcome(fn, args, []), 1e-4)
    stats = pliant.stats(compiled)
    # A fallback also captures the lines before its cause, and those after.
    assert (stats.captures, stats.eager_calls > 0) == (
        (4, True) if alone == "falls back" else (2, False)
    )


@on_ranks(2)
def test_backwards_send_in_eagers_order():
    """The results have separate histories, whose collectives alternate and have one size."""

    def fn(a, b, refuses):
        if refuses:
            os.getpid()
        for _ in range(2):
            a, b = total(a * 2).sin(), total(b * 3).cos()
        return b, a

    compiled = pliant.compile(fn)
    for n in (3, 5):
        args = (own_randn(n, grad=True), own_randn(n, grad=True), dist.get_rank() == 0)
        with may_fall_back():
            assert_same(outcome(compiled, args, []), outcome(fn, args, []), 1e-4)
    assert pliant.stats(compiled).eager_calls == (2 if dist.get_rank() == 0 else 0)


@on_ranks(2)
def test_without_merging_a_rank_need_not_compile():
    fn = pliant.compile(functional, bucket_bytes=0) if dist.get_rank() == 0 else functional
    for n in (3, 6):
        args = (own_randn(n, 2, grad=True),)
        assert_same(outcome(fn, args, []), outcome(functional, args, []), 1e-4)


@on_ranks(2)
def test_other_communication_falls_back_and_happens_once():
    def fn(x):
        y, z = total(x), torch.zeros_like(x)
        dist.send(y * 2, 1) if dist.get_rank() == 0 else dist.recv(z, 0)
        dist.barrier()
        return total(z) + y

    compiled = pliant.compile(fn)
    for n in (3, 4):
        x = own_randn(n)
        with may_fall_back():
            assert_same(sent_by(compiled, x), sent_by(fn, x))
    assert pliant.stats(compiled).eager_calls == 2


@on_ranks(2)
def test_a_custom_operator_communicates_once():
    @torch.library.custom_op("pliant_test::shared_sum", mutates_args=())
    def shared_sum(x: torch.Tensor) -> torch.Tensor:
        y = x.clone()
        dist.all_reduce(y)
        return y

    def fn(x):
        return shared_sum(total(x) + dist.get_rank()).sin()

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (3, 4):
        x = own_randn(n)
        assert_same(sent_by(compiled, x), sent_by(fn, x))


@on_ranks(2)
def test_nothing_is_sent_after_an_error():
    def fn(x, index):
        return total(total(x)[index])

    compiled = check(fn, (own_randn(4), torch.tensor([1])))
    before = world()._get_sequence_number_for_group()
    with pytest.raises(IndexError):
        compiled(own_randn(4), torch.tensor([9]))
    assert world()._get_sequence_number_for_group() == before + 1
    x = own_randn(6)
    assert_same(compiled(x, torch.tensor([5])), seen(fn(x, torch.tensor([5]))))


@on_ranks(2)
def test_awaited_tensors_are_arguments_and_gradients():
    compiled = pliant.compile(lambda x: x.sin() * 2, fullgraph=True)

    def around(fn):
        return lambda x: total(fn(total(x)))

    for n in (3, 1, 5):
        args = (own_randn(n, grad=True),)
        assert_same(
            outcome(around(compiled), args, []), outcome(around(compiled.__wrapped__), args, [])
        )
    x = own_randn(4, grad=True)
    tangent = total(torch.ones(4))
    assert_same(torch.autograd.grad(compiled(x * 1), x, tangent)[0], x.detach().cos() * 4)
    assert pliant.stats(compiled).captures == 1


@on_ranks(2)
def test_a_second_derivative_sends_no_forward_again():
    def fn(x):
        return total(x.sin()).square()

    def derivatives(function, x):
        (first,) = torch.autograd.grad(function(x).sum(), x, create_graph=True)
        return first, torch.autograd.grad(first.sum(), x)

    compiled = pliant.compile(fn, fullgraph=True)
    for n in (3, 2):
        x = own_randn(n, grad=True)
        assert_same(sent_by(derivatives, compiled, x), sent_by(derivatives, fn, x))


def filled(collective, shape, *options):
    def fn(x, refuses):
        output = x.new_zeros(shape)
        if refuses:
            os.getpid()
        collective(output, x, *options)
        return output

    return fn


def gather_list(output, x):
    dist.all_gather(list(output.unbind()), x)


def in_place(collective, dtype, *options):
    return lambda output, x: collective(x.to(dtype), *options)


@on_ranks(2)
def test_all_to_all_may_change_the_shape_of_rows():
    def fn(x):
        flat, wide = x.new_empty(x.numel()), x.new_empty(2, x.numel() // 2)
        dist.all_to_all_single(flat, x)
        dist.all_to_all_single(wide, x, [1, 1])
        return flat, wide

    check(fn, (own_randn(4, 2),), (own_randn(6, 3),))
    x, mixed = own_randn(4, 2), filled(dist.all_to_all_single, [8])
    with may_fall_back():
        assert_same(pliant.compile(mixed)(x, dist.get_rank() == 0), mixed(x, False))


@on_ranks(2)
def test_arguments_that_torch_refuses_raise_its_error():
    x = own_randn(2, 3)
    misuses = [
        *[filled(all_gather_into, shape) for shape in [(2, 6), (12,), (2, 2, 3)]],
        *[filled(gather_list, shape) for shape in [(4, 3), (2, 6), (2, 3, 2)]],
        *[filled(reduce_scatter_into, shape) for shape in [(3,), (3, 1)]],
        filled(dist.all_to_all_single, (2, 3), [1, 2], [1, 1]),
        filled(lambda output, x: dist.all_to_all_single(output, x.t().contiguous().t()), (2, 3)),
        filled(lambda output, x: gathered(x.sum()), ()),
        filled(in_place(dist.all_reduce, torch.int16), ()),
        filled(in_place(dist.broadcast, torch.int16, 0), ()),
        filled(in_place(lambda x: gathered(x) + 1, torch.int16), ()),
    ]
    uneven = filled(dist.all_to_all_single, (3, 2))
    if torch.__version__ >= "2.14":
        misuses.append(uneven)
    else:  # it lets the rows be uneven
        for refuses in (False, True):
            with may_fall_back():
                assert_same(pliant.compile(uneven)(x, refuses), uneven(x, False))
    for fn in misuses:
        with pytest.raises((RuntimeError, ValueError, IndexError)) as expected:
            fn(x, False)
        for refuses in (False, True):
            with may_fall_back(), pytest.raises(expected.type):
                pliant.compile(fn)(x, refuses)
    check(total, (x,))  # the ranks are still in step


@on_ranks(2)
def test_a_warm_trace_checks_the_shape_of_an_output():
    def fn(output, x):
        all_gather_into(output, x)

    compiled = pliant.compile(fn)
    for rows in (2, 3):
        compiled(output := torch.empty(2 * rows, 4), x := own_randn(rows, 4))
        assert_same(output, seen(gathered(x)))
    with may_fall_back(), pytest.raises(RuntimeError, match="invalid tensor size"):
        compiled(torch.empty(2, 8), own_randn(2, 4))
    assert pliant.stats(compiled).eager_calls == 1


@pytest.mark.parametrize("bucket_bytes", [0, 1 << 20])
@on_ranks(2)
def test_a_collective_keeps_its_own_timeout(bucket_bytes):
    group, options = dist.new_group(), dist.AllreduceOptions()
    options.timeout = datetime.timedelta(milliseconds=100)
    if dist.get_rank() == 0:
        compiled = pliant.compile(
            lambda x: group.allreduce([x], options).wait(), bucket_bytes=bucket_bytes
        )
        with may_fall_back(), pytest.raises(RuntimeError, match="Timed out waiting 100ms"):
            compiled(torch.ones(2))
    dist.barrier()


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 8), nn.Linear(8, 2)

    def forward(self, x):
        y = self.up(x).relu()
        return self.down(y.sum(1) if y.is_nested else y)


def train_alike(wrap, batches, reference=None):
    runs = []
    for compile_model in (pliant.compile, None):
        torch.manual_seed(0)
        model = Pooled()
        call = wrap(model, compile_model or (lambda m: m))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        runs.append([])
        for batch in batches if compile_model else reference or batches:
            optimizer.zero_grad()
            call(batch).square().sum().backward()
            runs[-1].append(seen([p.grad.clone() for p in model.parameters()]))
            optimizer.step()
    assert_same(*runs, 1e-4)


@pytest.mark.parametrize("inside", [True, False])
@on_ranks(3)
def test_distributed_data_parallel(inside):
    def wrap(model, compile_model):
        if inside:
            return DistributedDataParallel(compile_model(model))
        return compile_model(DistributedDataParallel(model))

    with warnings.catch_warnings():
        warnings.simplefilter("error" if inside else "ignore", pliant.FallbackWarning)
        train_alike(wrap, [own_randn(9, 4)[: n + dist.get_rank()] for n in (3, 0, 6)])


@on_ranks(2)
def test_distributed_data_parallel_on_jagged_batches():
    class ByRows(nn.Module):
        """Eager has no derivative of a sum over the ragged dimension."""

        def __init__(self, model):
            super().__init__()
            self.model = model

        def forward(self, rows):
            return self.model.down(torch.stack([self.model.up(x).relu().sum(0) for x in rows]))

    def wrap(model, compile_model):
        compiled = compile_model(model)
        return DistributedDataParallel(ByRows(model) if compiled is model else compiled)

    lengths = [(2, 5, 1), (3,), (1, 0, 4, 2)]
    rows = [[own_randn(9, 4)[: n + dist.get_rank()] for n in batch] for batch in lengths]
    batches = [torch.nested.nested_tensor(batch, layout=torch.jagged) for batch in rows]
    train_alike(wrap, batches, rows)


@on_ranks(2)
def test_fully_shard_has_each_forward_compiled():
    made = []

    def wrap(model, compile_model):
        for module in (model.up, model.down, model):
            fully_shard(module, mesh=mesh_of())
        made.append(compile_model(model))
        return made[-1]

    with pytest.warns(pliant.FallbackWarning, match="fully_shard"):
        train_alike(wrap, [own_randn(n, 4) for n in (3, 1, 6)])
    text = pliant.explain(made[0])
    assert "matmul" in text and "_shims" not in text, text
    assert pliant.stats(made[0]).compiles == 2, text


def lose_a_peer(is_warm, exits):
    compiled = pliant.compile(many, fullgraph=True)
    if is_warm:
        compiled(*many_args())
    dist.barrier()
    if dist.get_rank() == 1:
        os._exit(0) if exits else time.sleep(60)
    with pytest.raises(RuntimeError, match=r"gloo|Timed out|Connection") as error:
        compiled(*many_args())
    assert not isinstance(error.value, pliant.CaptureError)
    assert pliant.stats(compiled).eager_calls <= 1


@pytest.mark.parametrize(("is_warm", "exits"), [(True, True), (False, True), (True, False)])
def test_a_lost_peer_is_torchs_own_error(is_warm, exits):
    pool = Pool(2, timeout=5)
    try:
        pool.run(lose_a_peer, {"is_warm": is_warm, "exits": exits}, survivors=1)
    finally:
        pool.close()
