"""Runs one op on traced DTensors, as ops on their local parts."""

from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.distributed.tensor import _random
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpInfo, OutputSharding
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.utils._pytree import tree_leaves, tree_unflatten

from pliant import _C
from pliant._distributed.internals import DISPATCHER, HANDLERS, symbolic_torch
from pliant._distributed.layout import traced_dtensor
from pliant._distributed.propagation import PROPAGATOR
from pliant._distributed.redistribution import redistribute

aten = torch.ops.aten


def is_default(parameter: Any, value: Any) -> bool:
    if not parameter.has_default_value() or any(map(_C.is_symbolic, tree_leaves(value))):
        return False
    default = parameter.default_value
    return type(default) is type(value) and bool(default == value)


def arrange(op: OpOverload, values: list[Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Leaves out the defaults, since some of torch's rules count the arguments."""
    given = list(zip(op._schema.arguments, values, strict=True))
    positional = [(p, value) for p, value in given if not p.kwarg_only]
    while positional and is_default(*positional[-1]):
        positional.pop()
    keywords = {p.name: value for p, value in given if p.kwarg_only and not is_default(p, value)}
    return tuple(value for _, value in positional), keywords


def run_locally(op: OpOverload, info: OpInfo, sharding: OutputSharding) -> Any:
    args = list(info.local_args)
    if sharding.needs_redistribute and (wanted := sharding.redistribute_schema) is not None:
        op = wanted.op
        targets = tree_leaves(wanted.args_schema) if info.args_tree_spec else wanted.args_schema
        for i, (source, target) in enumerate(zip(info.flat_args_schema, targets, strict=False)):
            if isinstance(source, DTensorSpec):
                args[i] = redistribute(args[i], source, target)  # type: ignore[arg-type]
            elif sharding.use_val_from_redistribute_schema:
                args[i] = target
        if sharding.use_val_from_redistribute_schema:
            args += targets[len(args) :]
    if info.args_tree_spec:
        args = tree_unflatten(args, info.args_tree_spec)
    return op(*args, **info.local_kwargs)


def wrap(local: Any, spec: Any) -> Any:
    if isinstance(local, tuple | list):
        return type(local)(wrap(*pair) for pair in zip(local, spec, strict=True))
    return traced_dtensor(local, spec) if isinstance(local, Tensor) and spec is not None else local


def is_reduced_when_saved(spec: Any) -> bool:
    """Autograd saves a detached result, and to detach a partial norm or product is a collective."""
    placements = spec.placements if isinstance(spec, DTensorSpec) else ()
    return any(type(p) is _NormPartial or p.is_partial("product") for p in placements)


def run(op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    if op is aten.is_same_size.default:
        return bool(args[0].shape == args[1].shape)
    draws = op in DISPATCHER._random_ops and _random._rng_tracker is not None
    has_out = any(parameter.is_out for parameter in op._schema.arguments)
    if op in HANDLERS or draws or has_out or torch.Tag.inplace_view in op.tags:
        raise NotImplementedError(f"{op} is not captured for DTensors")

    info = DISPATCHER.unwrap_to_op_info(op, args, kwargs)
    assert info.schema is not None
    try:
        sharding = PROPAGATOR.propagate_op_sharding_non_cached(info.schema)
    except NotImplementedError:
        if not op._can_decompose():
            raise
        return op.decompose(*args, **kwargs)

    is_differentiated = any(getattr(x, "requires_grad", False) for x in tree_leaves(args))
    is_reduced = any(map(is_reduced_when_saved, tree_leaves(sharding.output_spec)))
    if is_reduced and is_differentiated and torch.is_grad_enabled():
        raise NotImplementedError(f"it needs the gradient of a partial result of {op}")
    local = run_locally(op, info, sharding)
    if not info.schema.is_inplace_op():
        return wrap(local, sharding.output_spec)
    spec = sharding.output_spec
    if isinstance(spec, DTensorSpec) and spec.placements != args[0].placements:
        raise NotImplementedError(f"{op} changes the placements of a DTensor")
    return args[0]


def dispatch(name: str, overload: str, values: list[Any]) -> tuple[Any, ...]:
    """Takes every argument of the op's schema, and gives each of its results."""
    space, _, short_name = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, space), short_name), overload or "default")
    with symbolic_torch():
        result = run(op, *arrange(op, values))
    count = len(op._schema.returns)
    return (result,)[:count] if count <= 1 else tuple(result)
