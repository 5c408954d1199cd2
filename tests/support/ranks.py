"""Runs a test's function on several ranks, which talk over loopback and serve many tests."""

import datetime
import functools
import inspect
import multiprocessing.connection
import os
import tempfile
import traceback
import warnings

import torch
import torch.distributed as dist
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.utils._pytree import tree_leaves, tree_map

import pliant
import served
from harness import assert_same, strides

SECONDS = 60
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["torch.distributed.tensor", "torch._dynamo", "pliant"])


def serve(rank, count, store, timeout, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", pliant.FallbackWarning)
    pliant._C.set_debug_options(verify=True, reference=False)
    limit = datetime.timedelta(seconds=timeout)
    dist.init_process_group("gloo", f"file://{store}", limit, count, rank)
    while True:
        function, kwargs = pipe.recv()
        torch.manual_seed(0)
        try:
            with served.by_plans(), warnings.catch_warnings():
                inspect.unwrap(function)(**kwargs)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Pool:
    def __init__(self, count, timeout=SECONDS):
        self.folder = tempfile.TemporaryDirectory()
        self.pipes, self.processes = [], []
        for rank in range(count):
            ours, theirs = CONTEXT.Pipe()
            args = (rank, count, f"{self.folder.name}/store", timeout, theirs)
            self.processes.append(CONTEXT.Process(target=serve, args=args, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)

    def run(self, function, kwargs, survivors=None):
        for pipe in self.pipes:
            pipe.send((function, kwargs))
        pending = self.pipes[:survivors]
        while pending:
            ready = multiprocessing.connection.wait(pending, SECONDS)
            assert ready, "the ranks hang"
            for pipe in ready:
                failure = pipe.recv()
                assert failure is None, failure
                pending.remove(pipe)

    def close(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.folder.cleanup()


pools = {}


def on_ranks(count):
    """A test that fails takes its ranks with it, since they may be anywhere."""

    def decorate(function):
        @functools.wraps(function)
        def test(**kwargs):
            pool = pools.pop(count, None) or Pool(count)
            try:
                pool.run(test, kwargs)
            except BaseException:
                pool.close()
                raise
            pools[count] = pool

        return test

    return decorate


def may_fall_back():
    """For a call that falls back on some ranks or in some rounds. Its counters say which."""
    return warnings.catch_warnings(action="ignore", category=pliant.FallbackWarning)


@functools.cache
def mesh_of(*shape):
    names = ("a", "b")[: len(shape) or 1]
    return init_device_mesh("cpu", shape or (dist.get_world_size(),), mesh_dim_names=names)


def own_randn(*shape, grad=False):
    """Differs by rank, and leaves the generators in step."""
    return torch.randn(dist.get_world_size(), *shape)[dist.get_rank()].clone().requires_grad_(grad)


def spread(x, placements, mesh=None, grad=False):
    spread = distribute_tensor(x, mesh or mesh_of(), placements, src_data_rank=None)
    return spread.requires_grad_(grad)


def seen(value):
    """Plain values that show all that matters of DTensors and of awaited tensors."""

    def plain(x):
        if isinstance(x, DTensor):
            local = plain(x._local_tensor.detach())
            return [str(x.placements), x.shape, strides(x), x.requires_grad, local]
        return x.wait() if isinstance(x, AsyncCollectiveTensor) else x

    return tree_map(plain, value)


def outcome(function, args, parameters):
    """The results, the arguments afterwards, and the gradients of a loss that reads every rank."""
    args = tree_map(
        lambda x: x.detach().clone().requires_grad_(x.requires_grad) if torch.is_tensor(x) else x,
        args,
    )
    torch.manual_seed(1)
    results = function(*args)
    leaves = [x for x in [*tree_leaves(args), *parameters] if getattr(x, "requires_grad", False)]
    outputs = [y for y in tree_leaves(results) if getattr(y, "requires_grad", False)]
    wholes = [y.full_tensor() if isinstance(y, DTensor) else y for y in outputs]
    if wholes:
        sum(y.sin().sum() for y in wholes).backward()
    gradients = [x.grad for x in leaves]
    for x in leaves:
        x.grad = None
    return seen([results, args, gradients])


def check(fn, *calls, compiles=1, **options):
    """Every call matches eager on this rank, and none runs eagerly."""
    compiled = pliant.compile(fn, fullgraph=True, **options)
    parameters = list(fn.parameters()) if isinstance(fn, torch.nn.Module) else []
    for args in calls:
        assert_same(outcome(compiled, args, parameters), outcome(fn, args, parameters), 1e-4)
    stats = pliant.stats(compiled)
    assert stats.eager_calls == 0
    assert compiles is None or stats.compiles == compiles, pliant.explain(compiled)
    return compiled


def sent_by(function, *args):
    """The result, and how many operations the default group was given meanwhile."""
    before = dist.group.WORLD._get_sequence_number_for_group()
    result = seen(function(*args))
    return result, dist.group.WORLD._get_sequence_number_for_group() - before
