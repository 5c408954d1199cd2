"""Activation checkpoints. The function runs once, and the compiled backward computes it again."""

import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import checkpoint

from pliant import _C, _releases

RECOMPUTES = (
    checkpoint.CheckpointPolicy.MUST_RECOMPUTE,
    checkpoint.CheckpointPolicy.PREFER_RECOMPUTE,
)


class Policy:
    """Stands for the contexts of a selective checkpoint. Only a product is worth its question."""

    def __init__(self, policy_fn_or_list: Any, allow_cache_entry_mutation: bool = False) -> None:
        self.policy = policy_fn_or_list

    def keeps_products(self) -> bool:
        mm, addmm = torch.ops.aten.mm.default, torch.ops.aten.addmm.default
        if isinstance(self.policy, list):
            return any(op is mm or op is addmm for op in self.policy)
        context = checkpoint.SelectiveCheckpointContext(is_recompute=False)
        x = torch.zeros(1, 1)
        answers = [self.policy(context, mm, x, x), self.policy(context, addmm, x, x, x)]
        return any(answer is not False and answer not in RECOMPUTES for answer in answers)


def keeps_nothing() -> bool:
    return False


def run_checkpoint(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    *,
    use_reentrant: bool | None = None,
    preserve_rng_state: bool = True,
    context_fn: Callable[..., Any] = checkpoint.noop_context_fn,
    **_: object,
) -> Any:
    keeps_products: Callable[[], bool] = keeps_nothing
    if context_fn is not checkpoint.noop_context_fn:
        policy = context_fn()
        if use_reentrant is not False or not isinstance(policy, Policy):
            _C.refuse("a checkpoint has a context_fn other than a selective one")
        keeps_products = policy.keeps_products
    if use_reentrant is None:
        warnings.warn("torch.utils.checkpoint: pass use_reentrant explicitly", stacklevel=3)
    if use_reentrant is False:
        if not torch.is_grad_enabled():
            return function(*args, **kwargs)
        return _C.run_checkpoint(function, args, kwargs, preserve_rng_state, keeps_products)

    # This form is one autograd.Function, which sees only the tensors at the top of either side.
    if kwargs:
        raise ValueError("Unexpected keyword arguments: " + ",".join(kwargs))
    checkpoint.check_backward_validity(args)
    if not torch.is_grad_enabled() or not any(getattr(x, "requires_grad", 0) for x in args):
        with torch.no_grad():
            return function(*args)
    result = _C.run_checkpoint(function, args, kwargs, preserve_rng_state, keeps_products)
    for x in result if isinstance(result, tuple) else (result,):
        if x is not None and not (isinstance(x, Tensor) and x.requires_grad):
            _C.refuse("a reentrant checkpoint returns something that has no gradient")
    return result


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    checkpoint.create_selective_checkpoint_contexts: Policy,
    **_releases.checkpoint_shims(run_checkpoint),
}
