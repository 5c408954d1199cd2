"""``from_local``, ``to_local`` and ``redistribute``, in place of torch's autograd Functions.

Each shim is observed, and gives `_C.convert` three functions that are not: the step on traced
tensors, its derivative, and torch's own step for the tape.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._api import _FromTorchTensor, _ToTorchTensor
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._redistribute import Redistribute
from torch.distributed.tensor._utils import compute_global_tensor_info
from torch.distributed.tensor.placement_types import _StridedShard

from pliant import _C
from pliant._distributed.internals import symbolic_torch
from pliant._distributed.layout import Layout, Shape, traced_dtensor
from pliant._distributed.redistribution import redistribute
from pliant._releases import redistribution_dtypes

Placements = tuple[Placement, ...]

_C.add_distributed_class("dtensor", DTensor)
for placement_class in (Shard, Replicate, Partial, _StridedShard):
    _C.add_value_class(placement_class)


def join(
    mesh: DeviceMesh, placements: Placements, shape: Any, stride: Any, local: Tensor
) -> DTensor:
    if shape is None or stride is None:
        found_shape, stride = compute_global_tensor_info(local, mesh, placements)
        shape = found_shape if shape is None else shape
    meta = TensorMeta(torch.Size(shape), tuple(stride), local.dtype)
    return traced_dtensor(torch.ops.aten.alias(local), DTensorSpec(mesh, placements, meta))


def move(placements: Placements, through: Any, dtype: Any, x: DTensor) -> DTensor:
    source = Layout.of(x).spec(x.shape, x._spec.stride, through or x.dtype)
    local, target = x._local_tensor.to(through or x.dtype), source
    if placements != source.placements:
        target = DTensorSpec(source.mesh, placements, source.tensor_meta)
        with symbolic_torch():
            local = redistribute(local, source, target)
    return traced_dtensor(local.to(dtype or x.dtype), target)


def local_in(placements: Placements, x: DTensor) -> Tensor:
    local: Tensor = torch.ops.aten.alias(move(placements, None, None, x)._local_tensor)
    return local


def move_back(source: Placements, through: Any, dtype: Any, gradient: DTensor) -> DTensor:
    """A gradient is never made partial: it is worth as much whole, and costs no more."""
    pairs = zip(gradient.placements, source, strict=True)
    target = (
        Replicate() if old.is_partial() and not now.is_partial() else old for now, old in pairs
    )
    return move(tuple(target), through, dtype, gradient)


def whole(placements: Placements) -> Placements:
    return tuple([Replicate() if p.is_partial() else p for p in placements])


def join_for_real(
    mesh: DeviceMesh, placements: Placements, of_gradient: Any, local: Tensor, *numbers: int
) -> Any:
    shape, stride = torch.Size(numbers[: local.dim()]), numbers[local.dim() :]
    given = (shape, stride) if numbers else (None, None)
    optional = () if of_gradient is None else (of_gradient,)
    return _FromTorchTensor.apply(local, mesh, placements, False, *given, *optional)


def from_local(
    local: Tensor,
    mesh: DeviceMesh,
    placements: Placements,
    run_check: bool,
    shape: Shape | None = None,
    stride: Shape | None = None,
    of_gradient: Placements | None = None,
) -> Tensor:
    if run_check:
        _C.refuse("it calls DTensor.from_local with run_check")
    if bool(shape) != bool(stride):
        raise RuntimeError("from_local takes both a shape and a stride, or neither")
    return _C.convert(
        local,
        partial(join, mesh, placements, shape or None, stride or None),
        partial(local_in, of_gradient or whole(placements)),
        partial(join_for_real, mesh, placements, of_gradient),
        (*(shape or ()), *(stride or ())),
    )


def to_local_for_real(of_gradient: Any, x: DTensor) -> Any:
    return _ToTorchTensor.apply(x, of_gradient)


def to_local(x: DTensor, of_gradient: Placements | None) -> Tensor:
    of_gradient = of_gradient and tuple(of_gradient)
    return _C.convert(
        x,
        partial(local_in, x.placements),
        partial(join, x.device_mesh, of_gradient or whole(x.placements), x.shape, None),
        partial(to_local_for_real, of_gradient),
        (),
    )


def move_for_real(mesh: DeviceMesh, placements: Placements, dtypes: Any, x: DTensor) -> Any:
    return Redistribute.apply(x, mesh, placements, False, *dtypes)


def redistributed(
    x: DTensor, mesh: DeviceMesh, placements: Placements, async_op: bool, *dtypes: Any
) -> Tensor:
    if mesh != x.device_mesh:
        _C.refuse("it redistributes a DTensor to another mesh")
    through, dtype, back_through, back_dtype = redistribution_dtypes(x.dtype, *dtypes)
    return _C.convert(
        x,
        partial(move, placements, through, dtype),
        partial(move_back, x.placements, back_through, back_dtype),
        partial(move_for_real, mesh, placements, dtypes),
        (),
    )


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    _FromTorchTensor: from_local,
    _ToTorchTensor: to_local,
    Redistribute: redistributed,
}
