"""Moves a local part from one layout to another, by the steps and the messages that torch uses.

Torch pads a shard only if its size is uneven. Here it is always padded, perhaps by nothing, so that
one graph serves every size.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.tensor import Partial, Shard, _redistribute
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _MaskPartial

from pliant import _C
from pliant._distributed.functional import move_parts
from pliant._distributed.groups import ops
from pliant._distributed.layout import Layout, chunk_of, chunk_size, cut


def pad(x: Tensor, dim: int, size: int) -> Tensor:
    missing = size - x.size(dim)
    if not _C.is_symbolic(missing) and missing == 0:
        return x
    return F.pad(x, [0, 0] * (x.dim() - 1 - dim) + [0, missing])


class Axis:
    """The ranks along one dimension of a mesh."""

    def __init__(self, spec: DTensorSpec, index: int) -> None:
        mesh = spec.mesh
        self.mesh, self.index, self.group = mesh, index, mesh._dim_group_names[index]
        self.ranks, self.rank = mesh.size(index), mesh.get_local_rank(index)
        self.shape = cut(spec.shape, mesh, spec.placements[:index])  # of what they share

    def pad_evenly(self, x: Tensor, dim: int) -> Tensor:
        return pad(x, dim, chunk_size(x.size(dim), self.ranks) * self.ranks)

    def own(self, size: int) -> tuple[int, int]:
        return chunk_of(size, self.ranks, self.rank)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """The result still has its padding."""
        x = pad(x, dim, chunk_size(self.shape[dim], self.ranks))
        return move_parts(ops.all_gather_into_tensor(x, self.ranks, self.group), self.ranks, 0, dim)

    def reduce_scatter(self, x: Tensor, op: str, dim: int) -> Tensor:
        parts = move_parts(self.pad_evenly(x, dim), self.ranks, dim, 0)
        total: Tensor = ops.reduce_scatter_tensor(parts, op, self.ranks, self.group)
        return total.narrow(dim, 0, self.own(x.size(dim))[1])

    def shard_partial(self, x: Tensor, source: Any, target: Shard) -> Tensor:
        """Each class of partial placement reduces in its own way. One that is not known here is
        left to do so, at the price of guards on the sizes."""
        shard: Tensor
        if type(source) is _NormPartial:
            powers = source._pre_reduce_transform(x)
            shard = source._post_reduce_transform(self.reduce_scatter(powers, "sum", target.dim))
        elif type(source) is _MaskPartial:
            source.mask_buffer.apply_mask(x)
            source.mask_buffer.release_mask()
            shard = self.reduce_scatter(x, source.reduce_op, target.dim)
        elif type(source) is Partial:
            shard = self.reduce_scatter(x, source.reduce_op, target.dim)
        else:
            shard = source._reduce_shard_value(x, self.mesh, self.index, target)
        return shard

    def move(self, x: Tensor, source: Any, target: Any) -> Tensor:
        moved: Tensor
        if source.is_partial() and isinstance(target, Shard):
            moved = self.shard_partial(x, source, target)
        elif source.is_partial() and target.is_replicate():
            moved = source._reduce_value(x, self.mesh, self.index)
        elif source.is_replicate() and isinstance(target, Shard):
            moved = x.narrow(target.dim, *self.own(x.size(target.dim))).clone()
        elif source.is_replicate():
            moved = target._partition_value(x, self.mesh, self.index)
        elif isinstance(source, Shard) and target.is_replicate():
            moved = self.gather(x, source.dim).narrow(source.dim, 0, self.shape[source.dim])
            moved = moved.clone(memory_format=torch.contiguous_format)
        elif isinstance(source, Shard) and isinstance(target, Shard):
            whole = self.gather(self.pad_evenly(x, target.dim), source.dim)
            each = chunk_size(x.size(target.dim), self.ranks)
            moved = whole.narrow(target.dim, each * self.rank, each)
            moved = moved.clone(memory_format=torch.contiguous_format)
            moved = moved.narrow(source.dim, 0, self.shape[source.dim])
            moved = moved.narrow(target.dim, 0, self.own(x.size(target.dim))[1])
        elif isinstance(source, Shard) and type(target) is Partial and target.reduce_op == "sum":
            moved = source._to_partial_tensor(x, self.mesh, self.index, list(self.shape))
        else:
            raise NotImplementedError(f"a DTensor is redistributed from {source} to {target}")
        return moved


def redistribute(x: Tensor, source: DTensorSpec, target: DTensorSpec) -> Tensor:
    if source.mesh != target.mesh:
        raise NotImplementedError("a DTensor is redistributed to another mesh")
    if source.placements == target.placements and source.shard_order == target.shard_order:
        return x
    for spec in (source, target):
        _redistribute.assert_no_mixed_partial_types(spec.placements)  # type: ignore[attr-defined]
    plan = _redistribute._gen_transform_infos_non_cached(source, target)
    steps = _redistribute._optimize_transform_infos(
        plan, source.mesh, source.placements, target.placements
    )
    is_usual = not any(isinstance(s, _redistribute._FlattenedTransformInfo) for s in steps)
    if not (is_usual and Layout.of(source).is_simple() and Layout.of(target).is_simple()):
        return _redistribute.redistribute_local_tensor(x, source, target)
    for step in steps:
        axis, (before, after) = Axis(source, step.mesh_dim), step.src_dst_placements
        if axis.ranks > 1 and before != after:
            x = axis.move(x, before, after)
    return x
