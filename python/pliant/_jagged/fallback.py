"""The layer on real nested tensors, so that a fallback means what a compiled call does."""

import functools
import inspect
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as nested
from torch.utils import checkpoint
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from pliant import _C
from pliant._jagged.dispatch import RULES, Unsupported, run
from pliant._jagged.results import cache_extremes
from pliant._jagged.rows import Rows
from pliant._jagged.sizes import RaggedNumber, is_size
from pliant._jagged.tensor import Jagged

TORCHS_OWN: Any = vars(nested.NestedTensor)["__torch_function__"]
TORCHS_CHECKPOINT: Any = vars(checkpoint.CheckpointFunction)["forward"]
TORCHS_FRAME: Any = checkpoint._CheckpointFrame.__init__
SIZE_GETTERS = (Tensor.size, vars(torch._C.TensorBase)["shape"].__get__)
# These act on the nested tensor itself, and not on its rows.
LEFT_TO_TORCH = ("requires_grad_", "detach_")
# These may give a gathered view, which shares no memory with its source.
SLICING = ("__getitem__", "narrow", "split", "split_with_sizes", "chunk")
LIBRARIES = (os.path.dirname(torch.__file__), os.path.dirname(os.path.dirname(__file__)))

built_at: Any = WeakTensorKeyDictionary()  # by offsets


def users_line() -> str:
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(LIBRARIES):
        frame = frame.f_back
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame else "an unknown line"


def origin_of(offsets: Tensor, arguments: dict[str, Any]) -> str:
    if offsets in built_at:
        return f"the jagged tensor built at {built_at[offsets]}"
    for name, argument in arguments.items():
        for path, x in tree_leaves_with_path(argument):
            if type(x) is nested.NestedTensor and x._offsets is offsets:
                return f"`{name}{keystr(path)}`"
    return "a jagged tensor that is not an argument"


def host_copy_of(rows: Rows) -> Rows:
    """The ops of one fallback share it, until a version shows a write."""
    state, offsets, lengths = _C.fallback_state(), rows.offsets, rows.lengths
    lists = [offsets] if lengths is None else [offsets, lengths]
    if state is None or any(x.is_inference() for x in lists):
        return rows.host_copy or rows.fetched()
    copies = state.setdefault("host copies", WeakTensorKeyDictionary()).setdefault(offsets, {})
    versions = [x._version for x in lists]
    if id(lengths) not in copies or copies[id(lengths)][0] != versions:
        copies[id(lengths)] = versions, rows.host_copy or rows.fetched(), lengths  # to keep its id
    copy: Rows = copies[id(lengths)][1]
    return copy


class LastingRows(Rows):
    """Rows that outlive an op, so their offsets may have been written since."""

    def on_host(self) -> Rows:
        return self if self.offsets.is_cpu else host_copy_of(self)


def rows_for_one_op(offsets: Tensor, lengths: Tensor | None, cache: Any, origin: str) -> Rows:
    rows = Rows(offsets, lengths, cache, origin)
    if not offsets.is_cpu:
        rows.host_copy = host_copy_of(rows)
    return rows


def is_served(x: Tensor) -> bool:
    lengths = x._lengths if type(x) is nested.NestedTensor else None
    return _C.compiles_for(x.device) and (lengths is None or lengths.device == x.device)


class Conversion:
    """From the arguments of one op to stand-ins, and from its results back."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.rows: dict[tuple[int, int], Rows] = {}
        self.real: dict[int, tuple[Jagged, Tensor]] = {}

    def rows_of(self, offsets: Tensor, lengths: Tensor | None, cache: Any) -> Rows:
        key = id(offsets), id(lengths)
        if key not in self.rows:
            origin = origin_of(offsets, self.arguments)
            self.rows[key] = rows_for_one_op(offsets, lengths, cache, origin)
        return self.rows[key]

    def stand_in(self, x: Any) -> Any:
        if type(x) is torch.Size:
            return torch.Size([self.stand_in(n) for n in x])
        if type(x) is torch.SymInt and is_size(x):
            source = next(k for k, n in nested._tensor_symint_registry.items() if same_size(n, x))
            known = (r for r in self.rows.values() if source is r.offsets or source is r.lengths)
            number = RaggedNumber(next(known, None) or self.rows_of(source, None, {}))
            factor = x.node.nested_int_coeff()  # type: ignore[attr-defined]
            return number if factor == 1 else RaggedNumber(number.rows, number.by_row() * factor)
        if type(x) is not nested.NestedTensor:
            return x
        values, rows = _C.values_of(x), self.rows_of(x._offsets, x._lengths, x._metadata_cache)
        rows.check(values, x._ragged_idx - 1)
        batch = Jagged(values, rows, x._ragged_idx)
        self.real[id(batch)] = batch, x
        return batch

    def rebuilt(self, is_view: bool, x: Any) -> Any:
        if type(x) is not Jagged:
            return x
        if id(x) in self.real:
            return self.real[id(x)][1]
        if x.rows.host_copy is not None:
            host_copy_of(x.rows)  # which keeps it for the next op
        sources = (batch.dense for batch, _ in self.real.values())
        is_shared = is_view or any(
            x.dense.untyped_storage() is y.untyped_storage() for y in sources
        )
        function, *arguments = x.rebuilt_by()
        return function(*arguments, is_shared)

    def finish(self, name: str, results: Any) -> Any:
        for batch, real in self.real.values():
            cache_extremes(real, batch.learnt)
        return tree_map(functools.partial(self.rebuilt, name in SLICING), results)


def same_size(a: Any, b: Any) -> bool:
    return bool(a.node.nested_int() == b.node.nested_int())


def with_our_size(sizes: Any, x: Any, arguments: dict[str, Any]) -> Any:
    """Torch's ragged size turns into an arbitrary number when it meets a dense tensor."""
    if type(sizes) is torch.Size:
        return torch.Size([with_our_size(n, x, arguments) for n in sizes])
    state = _C.fallback_state()
    if state is None or not is_size(sizes):
        return sizes
    key = id(x._offsets), id(x._lengths)
    if key not in state:  # one Rows for the call, since it keeps what has been assumed of them
        state[key] = LastingRows(x._offsets, x._lengths, {}, origin_of(x._offsets, arguments))
    return RaggedNumber(state[key])


def with_torchs_size(x: Any) -> Any:
    if type(x) is torch.Size:
        return torch.Size([with_torchs_size(n) for n in x])
    return torch.SymInt(x.node) if type(x) is RaggedNumber else x


def torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    arguments, name = _C.fallback_arguments(), getattr(function, "__name__", "")
    if arguments is None:
        return TORCHS_OWN.__func__(cls, function, types, args, kwargs)
    if function in SIZE_GETTERS:
        sizes = TORCHS_OWN.__func__(cls, function, types, args, kwargs)
        is_for_torch = sys._getframe(1).f_code.co_filename.startswith(LIBRARIES)
        return sizes if is_for_torch else with_our_size(sizes, args[0], arguments)
    if name == "_nested_view_from_jagged" and _C.compiles_for(args[0].device):
        line = users_line()
        rows_for_one_op(args[1], args[3], {}, line).check(args[0].detach(), args[4] - 1)
        built_at[args[1]] = line
    if name in RULES and name not in LEFT_TO_TORCH:
        with torch._C.DisableTorchFunctionSubclass():
            leaves = tree_leaves((args, kwargs))
            is_ours = all(is_served(x) for x in leaves if isinstance(x, Tensor))
            conversion = Conversion(arguments)
            given = tree_map(conversion.stand_in, (args, kwargs or {})) if is_ours else None
        try:
            if given is not None:
                return conversion.finish(name, run(function, *given[0], **given[1]))
        except Unsupported:
            pass
    if len(args) > 1 or kwargs:
        args, kwargs = tree_map(with_torchs_size, (args, kwargs))
    return TORCHS_OWN.__func__(cls, function, types, args, kwargs)


def in_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    """A checkpoint runs its function again in the backward, where that must mean the same."""
    is_in_fallback = _C.fallback_arguments() is not None
    return functools.partial(_C.call_in_layer, function) if is_in_fallback else function


def reentrant_checkpoint(context: Any, function: Any, *args: Any) -> Any:
    return TORCHS_CHECKPOINT.__func__(context, in_layer(function), *args)


def checkpoint_frame(self: Any, recompute: Any, *args: Any, **kwargs: Any) -> None:
    TORCHS_FRAME(self, in_layer(recompute), *args, **kwargs)


# The class, the name, torch's method and ours, which is in place while any fallback runs.
REPLACED = (
    (nested.NestedTensor, "__torch_function__", TORCHS_OWN, classmethod(torch_function)),
    (
        checkpoint.CheckpointFunction,
        "forward",
        TORCHS_CHECKPOINT,
        staticmethod(reentrant_checkpoint),
    ),
    (checkpoint._CheckpointFrame, "__init__", TORCHS_FRAME, checkpoint_frame),
)
