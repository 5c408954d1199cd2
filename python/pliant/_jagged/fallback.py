"""The layer on real nested tensors, so that a fallback means what a compiled call does."""

import inspect
import os
from typing import Any

import torch
from torch import Tensor
from torch.nested._internal import nested_tensor as nested
from torch.utils._pytree import keystr, tree_leaves, tree_leaves_with_path, tree_map
from torch.utils.weak import WeakTensorKeyDictionary

from pliant import _C
from pliant._jagged.rows import Rows, ops
from pliant._jagged.tensor import RULES, Jagged, RaggedNumber, StandIn, Unsupported, run

TORCHS_OWN: Any = vars(nested.NestedTensor)["__torch_function__"]
# These act on the nested tensor itself, and not on its rows.
LEFT_TO_TORCH = ("requires_grad_", "detach_")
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


class Conversion:
    """From the arguments of one op to stand-ins, and from its results back."""

    def __init__(self, arguments: dict[str, Any]) -> None:
        self.arguments = arguments
        self.rows: dict[tuple[int, int], Rows] = {}
        self.real: dict[int, Tensor] = {}

    def rows_of(self, offsets: Tensor, lengths: Tensor | None, cache: Any) -> Rows:
        key = id(offsets), id(lengths)
        if key not in self.rows:
            self.rows[key] = Rows(offsets, lengths, cache, origin_of(offsets, self.arguments))
        return self.rows[key]

    def stand_in(self, x: Any) -> Any:
        if is_ragged_size(x):
            source = next(k for k, n in nested._tensor_symint_registry.items() if same_size(n, x))
            known = (r for r in self.rows.values() if source is r.offsets or source is r.lengths)
            number = RaggedNumber(next(known, None) or self.rows_of(source, None, {}))
            factor = x.node.nested_int_coeff()
            return number if factor == 1 else RaggedNumber(number.rows, number.by_row() * factor)
        if type(x) is not nested.NestedTensor:
            return x
        values = x.values() if x.requires_grad else x._values.detach()
        ops._check_rows(values, x._ragged_idx - 1, x._offsets, x._lengths)
        batch = Jagged(
            values, self.rows_of(x._offsets, x._lengths, x._metadata_cache), x._ragged_idx
        )
        self.real[id(batch)] = x
        return batch

    def rebuilt(self, x: Any) -> Any:
        if not isinstance(x, StandIn) or id(x) in self.real:
            return self.real.get(id(x), x)
        function, *arguments = x.rebuilt_by()
        return function(*arguments)


def is_ragged_size(x: Any) -> bool:
    return isinstance(x, torch.SymInt) and x.node.is_nested_int()


def same_size(a: Any, b: Any) -> bool:
    return bool(a.node.nested_int() == b.node.nested_int())


def torch_function(cls: Any, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    arguments, name = _C.fallback_arguments(), getattr(function, "__name__", "")
    if arguments is not None and name == "_nested_view_from_jagged" and args[0].is_cpu:
        ops._check_rows(args[0].detach(), args[4] - 1, args[1], args[3])
        built_at[args[1]] = users_line()
    if arguments is not None and name in RULES and name not in LEFT_TO_TORCH:
        with torch._C.DisableTorchFunctionSubclass():
            leaves = tree_leaves((args, kwargs))
            is_ours = all(x.is_cpu for x in leaves if isinstance(x, Tensor))
            conversion = Conversion(arguments)
            given = tree_map(conversion.stand_in, (args, kwargs or {})) if is_ours else None
        try:
            if given is not None:
                return tree_map(conversion.rebuilt, run(function, *given[0], **given[1]))
        except Unsupported:
            pass
    return TORCHS_OWN.__func__(cls, function, types, args, kwargs)


REPLACED = ((nested.NestedTensor, "__torch_function__", TORCHS_OWN, classmethod(torch_function)),)
