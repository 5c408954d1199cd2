"""Questions about groups and meshes, and the collectives that write to their arguments."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import distributed_c10d as c10d
from torch.distributed.device_mesh import DeviceMesh

from pliant import _C
from pliant._releases import renamed

Group = dist.ProcessGroup | None
SUM = dist.ReduceOp.SUM
ops = torch.ops._c10d_functional

_C.add_distributed_class("mesh", DeviceMesh)
for value_class in (dist.ProcessGroup, dist.ReduceOp, dist.ReduceOp.RedOpType):
    _C.add_value_class(value_class)


def asked(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose answer holds for as long as the default group lives."""

    def shim(*args: Any, **kwargs: Any) -> Any:
        c10d.is_initialized()  # which guards that group
        return _C.ask(function, args, kwargs)

    return shim


class SlicedMesh:
    """Stands for ``mesh`` in ``mesh[names]``, which would pass the shim by."""

    def __init__(self, mesh: DeviceMesh) -> None:
        self.mesh = mesh

    def __getitem__(self, names: Any) -> DeviceMesh:
        return DeviceMesh.__getitem__(self.mesh, names)


class Finished:
    """Stands for the ``Work`` of an asynchronous collective."""

    def wait(self, timeout: object = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True


def resolve(group: Group) -> dist.ProcessGroup:
    group = c10d._get_default_group() if group is None else group
    if not isinstance(group, dist.ProcessGroup):
        _C.refuse("it calls a collective of a group that this rank is not in")
    return group


def name_of(op: Any) -> str:
    name: str = getattr(op, "op", op).name
    return name.lower()


def require(fits: object) -> None:
    """Comes before anything is sent, since torch is then left to do what it does with the rest."""
    if not fits:
        _C.refuse("the tensors of a collective do not fit each other")


def require_joins(whole: Tensor, count: int, part: Tensor) -> None:
    require(whole.dtype == part.dtype and whole.dim() == part.dim() > 0)
    require(whole.size(0) == count * part.size(0) and whole.shape[1:] == part.shape[1:])


def elements_by_rank(x: Tensor, rows: list[int] | None, ranks: int) -> list[int]:
    require(x.dim() > 0 and x.is_contiguous())
    rows = rows or [x.size(0) // ranks] * ranks
    require(len(rows) == ranks and sum(rows) == x.size(0))
    return [count * math.prod(x.shape[1:]) for count in rows]


def deliver(outputs: Sequence[Tensor], result: Tensor, async_op: bool) -> Finished | None:
    """Torch's collectives write behind autograd's back, and so does this."""
    rows = result.view(len(outputs), outputs[0].numel())
    for i, output in enumerate(outputs):
        output.data.copy_(rows[i].view(output.shape))
    return Finished() if async_op else None


def all_reduce(
    tensor: Tensor, op: Any = SUM, group: Group = None, async_op: bool = False
) -> Finished | None:
    result = ops.all_reduce(tensor.detach(), name_of(op), resolve(group).group_name)
    return deliver([tensor], result, async_op)


def broadcast(
    tensor: Tensor,
    src: int | None = None,
    group: Group = None,
    async_op: bool = False,
    group_src: int | None = None,
) -> Finished | None:
    group = resolve(group)
    root = c10d._canonicalize_group_rank(group, src, group_src, return_global=False)
    return deliver([tensor], ops.broadcast(tensor.detach(), root, group.group_name), async_op)


def all_gather(
    tensor_list: list[Tensor], tensor: Tensor, group: Group = None, async_op: bool = False
) -> Finished | None:
    group = resolve(group)
    require(isinstance(tensor_list, list) and len(tensor_list) == group.size())
    for output in tensor_list:
        require(output.dtype == tensor.dtype and output.shape == tensor.shape)
    result = ops.all_gather_into_tensor(tensor.detach().flatten(), group.size(), group.group_name)
    return deliver(tensor_list, result, async_op)


def all_gather_single(
    output_tensor: Tensor, input_tensor: Tensor, group: Group = None, async_op: bool = False
) -> Finished | None:
    group = resolve(group)
    require_joins(output_tensor, group.size(), input_tensor)
    result = ops.all_gather_into_tensor(input_tensor.detach(), group.size(), group.group_name)
    return deliver([output_tensor], result, async_op)


def reduce_scatter_single(
    output: Tensor, input: Tensor, op: Any = SUM, group: Group = None, async_op: bool = False
) -> Finished | None:
    group = resolve(group)
    require_joins(input, group.size(), output)
    flat = input.detach().flatten()
    result = ops.reduce_scatter_tensor(flat, name_of(op), group.size(), group.group_name)
    return deliver([output], result, async_op)


def all_to_all_single(
    output: Tensor,
    input: Tensor,
    output_split_sizes: list[int] | None = None,
    input_split_sizes: list[int] | None = None,
    group: Group = None,
    async_op: bool = False,
) -> Finished | None:
    group = resolve(group)
    received = elements_by_rank(output, output_split_sizes, group.size())
    sent = elements_by_rank(input, input_split_sizes, group.size())
    require(output.dtype == input.dtype and received[group.rank()] == sent[group.rank()])
    result = ops.all_to_all_single(input.detach().flatten(), received, sent, group.group_name)
    return deliver([output], result, async_op)


QUESTIONS: tuple[Callable[..., Any], ...] = (
    c10d.get_backend,
    c10d.get_global_rank,
    c10d.get_group_rank,
    c10d.get_process_group_ranks,
    c10d.get_rank,
    c10d.get_world_size,
    c10d._get_group_size_by_name,
    DeviceMesh.__getitem__,
    DeviceMesh.get_all_groups,
    DeviceMesh.get_group,
    DeviceMesh.get_local_rank,
    DeviceMesh.size,
)
SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    **{question: asked(question) for question in QUESTIONS},
    c10d.all_gather: all_gather,
    renamed(c10d, "all_gather_single", "all_gather_into_tensor"): all_gather_single,
    c10d.all_reduce: all_reduce,
    c10d.all_to_all_single: all_to_all_single,
    c10d.broadcast: broadcast,
    renamed(c10d, "reduce_scatter_single", "reduce_scatter_tensor"): reduce_scatter_single,
}
