"""``torch.compile(backend="pliant")``, which finds this through the package's entry point.

Dynamo puts some calls into higher-order ops. Those are meant for a backend that traces them, and
give other gradients than the program's when they are run. So each becomes a plain call again.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils import checkpoint

from pliant._api import compile


def backend(graph: fx.GraphModule, example_inputs: object, **options: object) -> Callable[..., Any]:
    """Dynamo's graph is a module like any other. The options are for Inductor."""
    for module in graph.modules():
        if isinstance(module, fx.GraphModule):
            _restore_calls(module)
    return compile(graph)


def _restore_calls(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if isinstance(node.target, torch._ops.HigherOrderOperator):
            node.target = _CALLS.get(node.target.name(), node.target)
    module.recompile()
    _ = module.code  # Dynamo leaves `forward` to be generated on first use


def call_checkpoint(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    """The body returns whatever is used later, which only the form that is not reentrant allows."""
    options["use_reentrant"] = False
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint.checkpoint(body, *args, **options)


def call_body(body: fx.GraphModule, *args: Any, **kwargs: Any) -> Any:
    return body(*args, **kwargs)


def call_region(body: fx.GraphModule, identifier: str, *args: Any) -> Any:
    return body(*args)


def call_function(
    forward: fx.GraphModule, backward: fx.GraphModule, *args: Any, **indices: Sequence[int]
) -> Any:
    return TracedFunction.apply(forward, backward, indices, *args)


class TracedFunction(torch.autograd.Function):
    """An ``autograd.Function`` whose two halves Dynamo has traced."""

    @staticmethod
    def forward(
        ctx: Any, forward: Any, backward: Any, indices: dict[str, Sequence[int]], *args: Any
    ) -> Any:
        result, kept = forward(*args)
        ctx.run, ctx.positions = backward, list(indices["saved_for_backward_idx"])
        ctx.kept = [None if i in ctx.positions else value for i, value in enumerate(kept)]
        ctx.save_for_backward(*[kept[i] for i in ctx.positions])
        results = result if isinstance(result, tuple | list) else (result,)
        ctx.mark_dirty(*[results[i] for i in indices.get("dirty_idx", ())])
        ctx.mark_non_differentiable(*[results[i] for i in indices["non_differentiable_idx"]])
        return result

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        kept = list(ctx.kept)
        for i, saved in zip(ctx.positions, ctx.saved_tensors, strict=True):
            kept[i] = saved
        return None, None, None, *TracedBackward.apply(ctx.run, *gradients, *kept)


class TracedBackward(torch.autograd.Function):
    """Dynamo traces a backward under ``no_grad``, so what it detaches can no longer be told."""

    @staticmethod
    def forward(ctx: Any, run: Any, *args: Any) -> Any:
        return tuple(run(*args))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        raise NotImplementedError(
            "torch.compile has no second derivative of an autograd.Function. pliant.compile has."
        )


_CALLS: dict[str, Callable[..., Any]] = {
    "autograd_function_apply": call_function,
    "invoke_subgraph": call_region,
    "tag_activation_checkpoint": call_checkpoint,
    "wrap": call_body,
    "wrap_activation_checkpoint": call_checkpoint,
}
