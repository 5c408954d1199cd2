"""Ops in which no token depends on another. They run on the dense tensor as it is."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from pliant._jagged.rows import along, require
from pliant._jagged.tensor import OPERATORS, Jagged, RaggedNumber, Unsupported, rule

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
    cpu double empty_like float fmax fmin frexp full_like gelu half hardshrink imag int
    isclose isfinite isinf isnan isneginf isposinf isreal log_sigmoid logaddexp logaddexp2 long
    maximum minimum ones_like polar positive rand_like randint_like randn_like real rsub short
    signbit softplus softshrink softsign tanhshrink zeros_like
"""
SPECIAL = [name for name in dir(vars(torch._C)["_special"]) if name.startswith("special_")]
NOT_POINTWISE = ("special_softmax", "special_log_softmax", "special_logsumexp")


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
    lengths, width = flat_rows.sizes(), x.size(1)
    fits = (F.pad(lengths, (0, 1)).max() == width) | (width == tokens)
    require(fits if is_full else lengths == width, lambda: _does_not_broadcast(width, lead))
    return lead.unflat(x[flat_rows.owners(tokens), flat_rows.positions(tokens)], rest=1).dense


def _does_not_broadcast(size: int, lead: Jagged) -> RuntimeError:
    return RuntimeError(f"a size of {size} does not broadcast to the rows of {lead.rows.origin}")


def as_operand(number: RaggedNumber, beside: Tensor) -> Tensor:
    """By row, in the dtype that a Python number would take."""
    by_row = number.by_row()
    return by_row.to(torch.result_type(beside, 0.0 if by_row.is_floating_point() else 0))


@rule(" ".join([WRITABLE, *(f"{name}_" for name in WRITABLE.split()), PURE, *OPERATORS]))
@rule(" ".join(name for name in SPECIAL if name not in NOT_POINTWISE))
def pointwise(function: Any, *args: Any, **kwargs: Any) -> Any:
    operands = [*args, *kwargs.values()]
    batches = [x for x in operands if type(x) is Jagged]
    if kwargs.get("layout") is torch.jagged:
        del kwargs["layout"]
    if not batches:  # a ragged size beside a tensor with one entry for each row
        beside = next(x for x in operands if isinstance(x, Tensor))
        return function(*[_by_row(x, beside) for x in args], **kwargs)
    lead, name = batches[0], function.__name__

    def convert(x: Any) -> Any:
        if type(x) is RaggedNumber:
            if x.rows is not lead.rows:
                lead.rows.require_same(x.rows, name)
            x = along(as_operand(x, lead.dense), lead.dim())
        if type(x) is not Jagged:
            return by_token(lead, x, lead.dim()) if isinstance(x, Tensor) else x
        if (x.dim(), x.ragged) != (lead.dim(), lead.ragged):
            raise RuntimeError(
                f"{name}: dimension {lead.ragged} of {lead.dim()} is ragged in {lead.rows.origin}, "
                f"but dimension {x.ragged} of {x.dim()} in {x.rows.origin}"
            )
        return lead.align(x, name).dense

    writes = name.startswith("__i") or name[-1] == "_" != name[0]
    if writes and args[0] is not lead:
        raise RuntimeError(f"{name}: a dense tensor cannot take a jagged result")
    result = function(*map(convert, args), **{k: convert(v) for k, v in kwargs.items()})
    return wrapped(lead, result)


def _by_row(x: Any, beside: Tensor) -> Any:
    if type(x) is not RaggedNumber:
        return x
    if beside.dim() == 0:
        raise RuntimeError("a ragged size differs from row to row, so it is not one number")
    return along(as_operand(x, beside), beside.dim())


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
    x = x.packed() if wanted and x.rows.lengths is not None else x
    return x.like(function(x.dense, **kwargs))


@rule("to type type_as")
def convert(function: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
    args = tuple(y.dense if type(y) is Jagged else y for y in args)
    if type(x) is not Jagged:
        return function(x, *args, **kwargs)
    result = function(x.dense, *args, **kwargs)
    if isinstance(result, Tensor) and not result.is_cpu:
        raise Unsupported
    return wrapped(x, result)


@rule("new_zeros new_ones new_empty new_full")
def new(function: Any, x: Jagged, size: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(size, tuple | list) or not any(type(n) is RaggedNumber for n in size):
        return function(x.dense, size, *args, **kwargs)
    if size[x.ragged] != x.size(x.ragged):
        raise Unsupported
    sizes = [x.tokens() if type(n) is RaggedNumber else n for n in size[1:]]
    return x.like(function(x.dense, sizes, *args, **kwargs))


def on_tokens(x: Any, trailing: int, apply: Any) -> Jagged:
    """An op with parameters on the last dimensions. What holes hold must not reach a gradient."""
    if type(x) is not Jagged or x.ragged >= x.dim() - trailing:
        raise Unsupported
    return x.like(apply(x.dense)) if x.rows.lengths is None else x.unflat(apply(x.flat()[0]))


@rule("linear")
def linear(function: Any, x: Any, weight: Any, bias: Any = None) -> Jagged:
    return on_tokens(x, 1, lambda dense: function(dense, weight, bias))


@rule("layer_norm rms_norm")
def norm(function: Any, x: Any, normalized_shape: Any, *args: Any, **kwargs: Any) -> Any:
    count = len(normalized_shape)
    if x.ragged < x.dim() - count:
        return on_tokens(x, count, lambda y: function(y, normalized_shape, *args, **kwargs))
    if function is not F.layer_norm or kwargs["weight"] is not None or kwargs["bias"] is not None:
        raise Unsupported
    dims = list(range(x.dim() - count, x.dim()))
    centred = x - x.mean(dims, keepdim=True)
    return centred * (centred.square().mean(dims, keepdim=True) + kwargs["eps"]).rsqrt()


@rule("embedding")
def embedding(function: Any, ids: Any, *args: Any, **kwargs: Any) -> Jagged:
    if function is not F.embedding:
        raise Unsupported
    return on_tokens(ids, 0, lambda dense: function(dense, *args, **kwargs))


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
        return x.like(function(x.dense, weight))
    if x.ragged == 1:
        raise Unsupported
    return x.like(function(x.dense[None], weight)[0])


@rule("pad")
def pad(function: Any, x: Jagged, pad: Any, mode: str = "constant", value: Any = None) -> Jagged:
    if mode != "constant":
        raise Unsupported
    return on_tokens(x, len(pad) // 2, lambda dense: function(dense, pad, mode, value))


@rule("glu")
def glu(function: Any, x: Jagged, dim: int = -1) -> Jagged:
    return x.like(function(x.dense, x.inner(dim)))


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
