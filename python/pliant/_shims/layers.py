"""What a capture runs in place of the parts of torch.nn that choose how attention is computed."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import attention
from torch.nn.modules import module as modules

from pliant import _C
from pliant._releases import without_shim

BACKENDS = [
    (
        getattr(attention.SDPBackend, member),
        getattr(torch._C, f"_get_{name}_sdp_enabled"),
        getattr(torch._C, f"_set_sdp_use_{name}"),
    )
    for name, member in attention._backend_names.items()
]

COMPILES_FOR_GPUS = os.environ.get("PLIANT_CUDA") == "1"

torchs_encoder = without_shim(nn.TransformerEncoder.forward)


def choose_backends(backends: Any, set_priority: bool = False) -> Iterator[dict[Any, Any]]:
    """The body of ``sdpa_kernel``. A CPU ignores the priority."""
    if set_priority and COMPILES_FOR_GPUS:
        _C.refuse("it sets the priority of attention's back ends")
    chosen = backends if isinstance(backends, list) else [backends]
    before = [get() for _, get, _ in BACKENDS]
    for choice in chosen:
        if not any(choice is backend for backend, _, _ in BACKENDS):
            _C.refuse("it gives sdpa_kernel something other than a member of SDPBackend")
    try:
        for backend, _, use in BACKENDS:
            use(any(choice is backend for choice in chosen))
        yield {}
    finally:
        for i, (_, _, use) in enumerate(BACKENDS):
            use(before[i])


def may_drop_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """Torch's conditions for running the layers on a nested tensor, but for those on the masks."""
    first: Any = encoder.layers[0]
    if not (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not first.training
        and src.dim() == 3
        and not torch.is_autocast_enabled()
    ):
        return False
    tensors = [src, first.self_attn.in_proj_weight, first.self_attn.in_proj_bias]
    for part in (first.self_attn.out_proj, first.norm1, first.norm2, first.linear1, first.linear2):
        tensors += [part.weight, part.bias]
    if torch.overrides.has_torch_function(tensors):
        return False
    _C.needs_grad_mode()
    return not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))


def could_see_rows(layer: nn.Module) -> bool:
    """Whether anything but torch's fused kernel would be given the nested tensor."""
    return (
        type(layer) is not nn.TransformerEncoderLayer
        or "forward" in vars(layer)
        or layer.training
        or bool(modules._global_forward_hooks or modules._global_forward_pre_hooks)
        or any(part._forward_hooks or part._forward_pre_hooks for part in layer.modules())
        or (torch.is_grad_enabled() and any(x.requires_grad for x in layer.parameters()))
    )


def encode(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """In inference torch cuts each row to its length, and pads the result with zeros."""
    padding = src_key_padding_mask
    if padding is None or mask is not None or not may_drop_padding(self, src):
        return torchs_encoder(self, src, mask, padding, is_causal)
    is_mask = padding.dtype == torch.bool or padding.is_floating_point()
    if not is_mask or padding.shape != src.shape[:2]:
        _C.refuse("the padding mask of a TransformerEncoder does not fit its input")
    if getattr(self, "mask_check", True) and not is_left_aligned(src, padding.logical_not()):
        return torchs_encoder(self, src, mask, padding, is_causal)

    lengths = padding.logical_not().sum(1, keepdim=True)
    if any(could_see_rows(layer) for layer in self.layers) or not lengths.any():
        _C.refuse("a TransformerEncoder runs its layers on a strided nested tensor")
    dropped = torch.arange(src.size(1), device=src.device) >= lengths
    output = src.masked_fill(dropped[..., None], 0)
    for layer in self.layers:
        output = layer(output, src_key_padding_mask=dropped)
    output = output.masked_fill(dropped[..., None], 0).contiguous()
    return output if self.norm is None else self.norm(output)


def is_left_aligned(src: Tensor, kept: Tensor) -> bool:
    """``torch._nested_tensor_from_mask_left_aligned``, as a branch on the mask."""
    if kept.dtype != torch.bool or src.dim() != 3 or kept.shape != src.shape[:2] or not src.size(1):
        _C.refuse("the padding mask of a TransformerEncoder does not fit its input")
    positions = torch.arange(kept.size(1), device=kept.device)
    return bool((kept == (positions < kept.sum(1, keepdim=True))).all())


SHIMS: dict[Callable[..., Any], Callable[..., Any]] = {
    vars(attention.sdpa_kernel)["__wrapped__"]: choose_backends,
    nn.TransformerEncoder.forward: encode,
}
