"""Ops in which no token depends on another. They run on the dense tensor as it is."""

import functools
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from pliant._jagged.dispatch import Unsupported, rule
from pliant._jagged.rows import Rows, along, require
from pliant._jagged.sizes import RaggedNumber
from pliant._jagged.tensor import OPERATORS, Jagged

WRITABLE = """
    abs absolute acos acosh add addcdiv addcmul arccos arcsin arctan asin asinh atan atan2 atanh
    bernoulli bitwise_and bitwise_left_shift bitwise_not bitwise_or bitwise_right_shift bitwise_xor
    ceil celu clamp clamp_max clamp_min clip conj_physical copy copysign cos cosh deg2rad detach
    digamma div divide dropout elu eq erf erfc erfinv exp exp2 expm1 fill fix float_power floor
    floor_divide fmod frac gcd ge greater gt hardsigmoid hardswish hardtanh heaviside hypot i0
    igamma igammac lcm ldexp le leaky_relu lerp less lgamma log log10 log1p log2 logical_and
    logical_not logical_or logical_xor logit lt masked_fill mish mul multiply mvlgamma nan_to_num ne
    neg negative nextafter normal polygamma pow rad2deg reciprocal relu relu6 remainder
    requires_grad round rrelu rsqrt selu sgn sigmoid sign silu sin sinc sinh sqrt square sub
    subtract tan tanh threshold true_divide trunc uniform xlogy zero
"""
PURE = """
    _threshold alpha_dropout angle bfloat16 bool byte cdouble cfloat chalf char complex conj
    double empty_like float fmax fmin frexp full_like gelu half hardshrink imag int
    isclose isfinite isinf isnan isneginf isposinf isreal log_sigmoid logaddexp logaddexp2 long
    maximum minimum ones_like polar positive rand_like randint_like randn_like real rsub short
    signbit softplus softshrink softsign tanhshrink zeros_like
"""
SPECIAL = [name for name in dir(vars(torch._C)["_special"]) if name.startswith("special_")]
NOT_POINTWISE = ("special_softmax", "special_log_softmax", "special_logsumexp")
IN_PLACE = {
    *(f"{name}_" for name in WRITABLE.split() if name not in ("detach", "requires_grad")),
    *(name for name in OPERATORS if name.startswith("__i") and name != "__invert__"),
}
RANDOM = {"alpha_dropout", "bernoulli", "dropout", "normal", "rrelu", "uniform"}
# These have finite slopes. Some return their operand or a view of it, and others need a 0-d value.
NEVER_MUTED = {
    *[
        "bfloat16",
        "cdouble",
        "cfloat",
        "chalf",
        "conj",
        "conj_physical",
        "double",
        "float",
        "half",
        "imag",
        "real",
    ],
    *[
        "__pos__",
        "alpha_dropout",
        "detach",
        "detach_",
        "dropout",
        "fill",
        "masked_fill",
        "positive",
    ],
    *["requires_grad_", "where"],
}

# What a GPU's autocast runs in float32, of the ops that the layer takes apart.
WIDENED_ON_GPU = "cumsum layer_norm linalg_vector_norm log_softmax logsumexp prod softmax sum"


def is_widened(op: str, x: Tensor) -> bool:
    if x.is_cpu or x.dtype not in (torch.float16, torch.bfloat16):
        return False
    return op in WIDENED_ON_GPU.split() and torch.is_autocast_enabled(x.device.type)


def by_token(lead: Jagged, x: Tensor, rank: int) -> Tensor:
    """A dense operand that broadcasts against a batch of this rank, as one against its tokens."""
    ragged = lead.ragged - (rank - x.dim())
    if x.dim() > rank:
        raise Unsupported
    is_full = x.dim() == rank
    if ragged < 0 or (not is_full and x.size(ragged) == 1):
        return x
    flat_rows, tokens = lead.packed().rows, lead.packed().tokens()
    x = x[(None,) * (rank - x.dim())].movedim(lead.ragged, 1)
    x = x.expand(flat_rows.count(), *x.shape[1:])
    # Holes get ones: a division by zero there would put NaN in a gradient.
    if x.size(1) == 1:
        return lead.unflat(x[:, 0].index_select(0, flat_rows.owners(tokens)), rest=1).dense
    # Eager takes an operand of full rank as padded. Any other must fit every row.
    lengths, width = flat_rows.on_host().sizes(), x.size(1)
    fits = (F.pad(lengths, (0, 1)).max() == width) | (width == tokens)
    require(fits if is_full else lengths == width, lambda: _does_not_broadcast(width, lead))
    return lead.unflat(x[flat_rows.owners(tokens), flat_rows.positions(tokens)], rest=1).dense


def _does_not_broadcast(size: int, lead: Jagged) -> RuntimeError:
    return RuntimeError(f"a size of {size} does not broadcast to the rows of {lead.rows.origin}")


def number_types(number: RaggedNumber, operands: list[Any]) -> tuple[torch.dtype, torch.dtype]:
    """The dtype that a Python number would give the result, and one that can hold the number."""
    tensors = [x for x in operands if isinstance(x, Tensor | Jagged) and x.dim() > 0]
    common = functools.reduce(torch.promote_types, [x.dtype for x in tensors], torch.bool)
    like = 0.0 if number.by_row().is_floating_point() else 0
    narrow = torch.result_type(torch.empty(1, dtype=common), like)
    is_whole = not narrow.is_floating_point and not narrow.is_complex
    return narrow, torch.promote_types(narrow, torch.int64 if is_whole else torch.float32)


@rule(" ".join([WRITABLE, *(f"{name}_" for name in WRITABLE.split()), PURE, *OPERATORS]))
@rule(" ".join(name for name in SPECIAL if name not in NOT_POINTWISE))
def pointwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    if kwargs.get("layout") is torch.jagged:
        del kwargs["layout"]
    name, operands = function.__name__, [*args, *kwargs.values()]
    lead = next((x for x in operands if type(x) is Jagged), None)
    if lead is not None and kwargs.get("device") is not None:  # before any number is drawn
        lead.require_own_device(lead.dense.new_empty(0, device=kwargs["device"]))
    if lead is None or not (name in IN_PLACE or kwargs.get("inplace")):
        return on_dense(function, lead, args, kwargs)
    if args[0] is not lead:
        raise RuntimeError(f"{name}: a dense tensor cannot take a jagged result")
    if lead.is_tight():
        return on_dense(function, lead, args, kwargs)

    # What lies outside the rows is not the batch's to write.
    is_random = name.removesuffix("_") in RANDOM  # eager draws for the holes too
    copy = lead.like(lead.dense.clone()) if is_random else lead.packed()
    on_dense(function, copy, [copy if x is lead else x for x in args], kwargs)
    lead.dense.index_copy_(lead.ragged - 1, lead.rows.packed()[1], copy.packed().dense)
    return lead


def on_dense(function: Any, lead: Jagged | None, args: Any, kwargs: dict[str, Any]) -> Any:
    """With no batch to `lead`, a ragged size meets a tensor that has one entry for each row."""
    name, operands = function.__name__, [*args, *kwargs.values()]
    writes = name in IN_PLACE or kwargs.get("inplace")
    numbers = [x for x in operands if type(x) is RaggedNumber]
    narrow, wide = number_types(numbers[0], operands) if numbers else (None, None)

    def convert(x: Any) -> Any:
        if type(x) is RaggedNumber:
            by_row = x.by_row().to(wide)
            if lead is None:
                return beside_rows(by_row, operands)
            if x.rows is not lead.rows:
                lead.rows.require_same(x.rows, name)
            x = along(by_row, lead.dim())
        if lead is None or not isinstance(x, Tensor | Jagged):
            return x
        x = (
            aligned(lead, x, name)
            if type(x) is Jagged
            else by_token(lead, cast("Tensor", x), lead.dim())
        )
        return x if writes or name in NEVER_MUTED else lead.muted(x)

    result = function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
    if numbers and not writes and result.dtype is wide:
        result = result.to(narrow)
    return result if lead is None else wrapped(lead, result)


def aligned(lead: Jagged, x: Jagged, op: str) -> Tensor:
    if (x.dim(), x.ragged) != (lead.dim(), lead.ragged):
        raise RuntimeError(
            f"{op}: dimension {lead.ragged} of {lead.dim()} is ragged in {lead.rows.origin}, "
            f"but dimension {x.ragged} of {x.dim()} in {x.rows.origin}"
        )
    return lead.align(x, op).dense


def beside_rows(by_row: Tensor, operands: list[Any]) -> Tensor:
    rank = max([x.dim() for x in operands if isinstance(x, Tensor)], default=0)
    if rank == 0:
        raise RuntimeError("a ragged size differs from row to row, so it is not one number")
    return along(by_row, rank)


def wrapped(x: Jagged, result: Any, ragged: int | None = None) -> Any:
    if isinstance(result, Tensor):
        return x.like(result, ragged)
    if not isinstance(result, tuple):
        return result
    return type(result)([x.like(part, ragged) for part in result])


@rule("where")
def where(function: Any, *args: Any, **kwargs: Any) -> Any:
    if len(args) + len(kwargs) == 1:
        raise Unsupported
    return pointwise(function, *args, **kwargs)


@rule("clone contiguous")
def copy(function: Any, x: Jagged, **kwargs: Any) -> Jagged:
    """As in eager, a contiguous copy has no holes."""
    wanted = function.__name__ == "contiguous" or torch.contiguous_format in kwargs.values()
    if wanted and x.rows.lengths is not None:
        rows = Rows.of_lengths(x.rows.sizes(), x.rows.origin)
        x = Jagged(x.packed().dense, rows, x.ragged, learnt=("min_seqlen", "max_seqlen"))
    return x.like(function(x.dense, **kwargs))


@rule("to type type_as cpu cuda")
def convert(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(y.dense if type(y) is Jagged else y for y in args)
    if type(x) is not Jagged:
        return function(x, *args, **kwargs)
    return wrapped(x, function(x.dense, *args, **kwargs))


@rule("new_zeros new_ones new_empty new_full")
def new(function: Any, x: Jagged, size: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(size, tuple | list) or not any(type(n) is RaggedNumber for n in size):
        return function(x.dense, size, *args, **kwargs)
    if size[x.ragged] != x.size(x.ragged):
        raise Unsupported
    sizes = [x.tokens() if type(n) is RaggedNumber else n for n in size[1:]]
    return x.like(function(x.dense, sizes, *args, **kwargs))


def on_tokens(x: Any, trailing: int, apply: Any, skips_holes: bool = False) -> Jagged:
    """An op that is linear in parameters on the last dimensions.

    It runs on holes as eager does, unless eager refuses a batch with `lengths`.
    """
    if type(x) is not Jagged or x.ragged >= x.dim() - trailing:
        raise Unsupported
    if skips_holes and x.rows.lengths is not None:
        return x.unflat(apply(x.flat()[0]))
    return x.like(apply(finite_outside_rows(x)))


def finite_outside_rows(x: Jagged) -> Tensor:
    """A parameter's gradient multiplies each hole by its zero gradient."""
    if not (torch.is_grad_enabled() and x.is_floating_point()) or x.is_tight():
        return x.dense
    return torch.where(x.in_rows() | x.dense.isfinite(), x.dense, 0)


def learn_as_if_padded(x: Jagged) -> None:
    """Eager pads for some ops over the ragged dimension, and caches the longest length for that."""
    if x.ragged == 1 and x.rows.lengths is None:
        x.learn("max_seqlen")


@rule("linear")
def linear(function: Any, x: Any, weight: Any, bias: Any = None) -> Jagged:
    return on_tokens(x, 1, lambda dense: function(dense, weight, bias), skips_holes=True)


@rule("layer_norm rms_norm")
def norm(function: Any, x: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    is_layer_norm, count = function.__name__ == "layer_norm", len(normalized_shape)
    names = ("weight", "bias", "eps", "cudnn_enable") if is_layer_norm else ("weight", "eps")
    kwargs.update(zip(names, args, strict=False))
    if type(x) is not Jagged:
        raise Unsupported
    if x.ragged < x.dim() - count and (not torch.is_grad_enabled() or x.is_tight()):
        return x.like(function(x.dense, normalized_shape, **kwargs))
    weight, bias = kwargs.pop("weight", None), kwargs.pop("bias", None)
    if x.ragged < x.dim() - count:  # step by step, so that holes stay out of each gradient
        normed = x.like(function(x.muted(), normalized_shape, **kwargs))
        result = normed if weight is None else normed * weight
        return (result if bias is None else result + bias).to(normed.dtype)
    if not is_layer_norm or weight is not None or bias is not None or count >= x.dim():
        raise Unsupported
    learn_as_if_padded(x)
    x = x.float() if is_widened("layer_norm", x.dense) else x
    dims = list(range(x.dim() - count, x.dim()))
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + kwargs.get("eps", 1e-5)).rsqrt()


@rule("embedding")
def embedding(function: Any, ids: Any, *args: Any, **kwargs: Any) -> Jagged:
    if function is not F.embedding:
        raise Unsupported
    return on_tokens(ids, 0, lambda dense: function(dense, *args, **kwargs), skips_holes=True)


@rule("mse_loss l1_loss huber_loss smooth_l1_loss")
@rule("binary_cross_entropy binary_cross_entropy_with_logits")
def loss(function: Any, x: Any, target: Any, **kwargs: Any) -> Any:
    weights = [value for value in kwargs.values() if isinstance(value, Tensor | Jagged)]
    if type(x) is not Jagged or type(target) is not Jagged or x.ragged != target.ragged or weights:
        raise Unsupported
    losses = function(x.flat()[0], x.align(target, function.__name__).flat()[0], **kwargs)
    return losses if losses.dim() == 0 else x.unflat(losses)


@rule("one_hot")
def one_hot(function: Any, ids: Jagged, *args: Any, **kwargs: Any) -> Jagged:
    return ids.unflat(function(ids.flat()[0], *args, **kwargs))


@rule("embedding_bag")
def embedding_bag(function: Any, ids: Any, weight: Tensor, **kwargs: Any) -> Any:
    if type(ids) is not Jagged or ids.dim() != 2 or kwargs.get("offsets") is not None:
        raise Unsupported
    flat, rows = ids.flat()
    kwargs.update(offsets=rows.offsets.to(flat.dtype), include_last_offset=True)
    if kwargs.get("per_sample_weights") is not None:
        weights = ids.align(kwargs["per_sample_weights"], "embedding_bag")
        kwargs["per_sample_weights"] = weights.flat()[0]
    return function(flat, weight, **kwargs)


@rule("prelu")
def prelu(function: Any, x: Jagged, weight: Tensor) -> Any:
    if weight.numel() == 1:
        return x.like(function(finite_outside_rows(x), weight))
    if x.ragged == 1:
        raise Unsupported
    return x.like(function(finite_outside_rows(x)[None], weight)[0])


@rule("pad")
def pad(function: Any, x: Jagged, pad: Any, mode: str = "constant", value: Any = None) -> Jagged:
    if mode != "constant":
        raise Unsupported
    return on_tokens(x, len(pad) // 2, lambda dense: function(dense, pad, mode, value))


@rule("glu")
def glu(function: Any, x: Jagged, dim: int = -1) -> Jagged:
    return x.like(function(x.muted(), x.inner(dim)))


@rule("sort argsort")
def sort(function: Any, x: Jagged, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    return wrapped(x, function(x.dense, x.inner(dim), *args, **kwargs))


@rule("topk")
def topk(function: Any, x: Jagged, k: int, dim: int = -1, *args: Any, **kwargs: Any) -> Any:
    return wrapped(x, function(x.dense, k, x.inner(dim), *args, **kwargs))


@rule("gather")
def gather(function: Any, x: Any, dim: int, index: Any) -> Jagged:
    if type(x) is not Jagged or type(index) is not Jagged or x.ragged != index.ragged:
        raise Unsupported
    inner = x.inner(dim)
    flat, places = x.flat()[0], x.align(index, "gather").flat()[0]
    return x.unflat(function(flat, inner + (inner < x.ragged - 1), places))
