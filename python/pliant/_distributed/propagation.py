"""Torch's sharding propagation, on symbolic sizes. Each size that it compares becomes a guard."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._op_schema import OpSchema
from torch.distributed.tensor._sharding_prop import ShardingPropagator
from torch.utils._pytree import tree_map

from pliant import _C
from pliant._distributed.internals import DISPATCHER
from pliant._distributed.layout import Layout


def run_on_meta(schema: OpSchema, number: Callable[[Any], Any]) -> Any:
    def convert(value: Any) -> Any:
        if isinstance(value, DTensorSpec) and (meta := value.tensor_meta) is not None:
            shape, stride = [*map(number, meta.shape)], [*map(number, meta.stride)]
            return torch.empty_strided(shape, stride, dtype=meta.dtype, device="meta")
        if isinstance(value, torch.device):
            return torch.device("meta")
        return number(value) if isinstance(value, torch.SymInt) else value

    def describe(x: Any) -> TensorMeta | None:
        return TensorMeta(x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else None

    args, kwargs = tree_map(convert, (schema.args_schema, schema.kwargs_schema))
    with enable_python_dispatcher():
        result = schema.op(*args, **kwargs)
    if isinstance(result, tuple | list):
        return type(result)(describe(x) for x in result)
    return describe(result)


class Propagator(ShardingPropagator):
    """Torch's own, with its tables. It finds a result's global sizes without FakeTensor."""

    def _propagate_tensor_meta_non_cached(self, op_schema: OpSchema) -> Any:
        try:
            return _C.run_unrecorded(lambda: run_on_meta(op_schema, lambda size: size))
        except (
            RuntimeError,
            TypeError,
            AttributeError,
        ):  # this op needs plain sizes, or is misused
            return _C.run_unrecorded(lambda: run_on_meta(op_schema, int))

    def _adjust_shape_and_stride_args(
        self, out_tensor_meta: TensorMeta, schema: OpSchema, spec: DTensorSpec
    ) -> OpSchema:
        position = self.op_to_shape_and_stride_idx[schema.op]
        if not isinstance(position, int):
            return super()._adjust_shape_and_stride_args(out_tensor_meta, schema, spec)
        args = list(schema.args_schema)
        args[position] = Layout.of(spec).local_shape(out_tensor_meta.shape)
        return OpSchema(schema.op, tuple(args), schema.kwargs_schema)


PROPAGATOR = copy.copy(DISPATCHER.sharding_propagator)
PROPAGATOR.__class__ = Propagator
