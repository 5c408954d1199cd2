"""All that a DTensor's spec says, apart from its sizes and its dtype."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

from pliant import _C
from pliant._distributed.internals import symbolic_torch

Shape = tuple[int, ...]


def chunk_size(size: int, ranks: int) -> int:
    return (size + ranks - 1) // ranks


def chunk_of(size: int, ranks: int, rank: int) -> tuple[Any, Any]:
    """The start and the length of a rank's shard, by one formula for even and uneven sizes."""
    each = chunk_size(size, ranks)
    start = torch.sym_min(size, each * rank)
    return start, torch.sym_min(size, each * (rank + 1)) - start


def cut(shape: Sequence[int], mesh: DeviceMesh, placements: Sequence[Placement]) -> Shape:
    """This rank's sizes, after as many of the mesh's dimensions as there are placements."""
    sizes = list(shape)
    for i, placement in enumerate(placements):
        if isinstance(placement, Shard):
            _, length = chunk_of(sizes[placement.dim], mesh.size(i), mesh.get_local_rank(i))
            sizes[placement.dim] = length
    return tuple(sizes)


@dataclasses.dataclass(frozen=True)
class Layout:
    mesh: DeviceMesh
    placements: tuple[Placement, ...]
    shard_order: Any = None
    strides_give_order: bool | None = None

    @classmethod
    def of(cls, x: DTensor | DTensorSpec) -> "Layout":
        spec = x._spec if isinstance(x, DTensor) else x
        if not spec.mesh._is_current_rank_part_of_mesh():
            raise NotImplementedError("this rank is not in a DTensor's mesh")
        return cls(
            spec.mesh, spec.placements, spec.shard_order, spec.use_strided_shard_as_shard_order
        )

    def __str__(self) -> str:
        return f"{self.placements} over {self.mesh._dim_group_names}"

    def describes(self, x: DTensor) -> bool:
        return Layout.of(x) == self

    def of_gradient(self) -> "Layout":
        placements = tuple(Replicate() if p.is_partial() else p for p in self.placements)
        return dataclasses.replace(self, placements=placements)

    def is_simple(self) -> bool:
        """Whether a rank's part is one block, cut along the mesh's dimensions in their order."""
        blocks = all(
            p.is_replicate() or p.is_partial() or type(p) is Shard for p in self.placements
        )
        return blocks and DTensorSpec.is_default_device_order(self.shard_order)

    def local_shape(self, shape: Shape) -> Shape:
        if self.is_simple():
            return cut(shape, self.mesh, self.placements)
        with symbolic_torch():
            return compute_local_shape_and_global_offset(shape, self.mesh, self.placements, True)[0]

    def spec(self, shape: Shape, stride: Shape, dtype: torch.dtype) -> DTensorSpec:
        meta = TensorMeta(torch.Size(shape), tuple(stride), dtype)
        return DTensorSpec(
            self.mesh, self.placements, meta, self.shard_order, self.strides_give_order
        )

    @functools.cached_property
    def known_spec(self) -> Any:
        """A spec takes longer to make than a small plan takes to run."""
        return functools.lru_cache(64)(dataclasses.replace(self).spec)

    def wrap(self, local: Tensor, shape: Shape, stride: Shape) -> DTensor:
        return DTensor(local, self.known_spec(shape, stride, local.dtype), requires_grad=False)


def traced_dtensor(local: Tensor, spec: DTensorSpec) -> DTensor:
    return _C.make_dtensor(local, Layout.of(spec), spec.shape, spec.stride)
