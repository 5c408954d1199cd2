"""The programs that are measured. Each comes with one pass of calls whose shapes keep changing."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclasses.dataclass
class Workload:
    program: Callable[..., Any]
    calls: list[tuple[Tensor, ...]]
    trains: bool = False  # each call is followed by a backward from its result


def small_tensors() -> Workload:
    """A few ops on a few numbers, which leaves only the cost of a call."""

    def program(x: Tensor, y: Tensor) -> Tensor:
        return (x * 0.5 - y).clamp(min=0)

    return Workload(program, [(torch.randn(n, 16), torch.randn(n, 16)) for n in (2, 9, 1, 30, 5)])


def norm_and_softmax() -> Workload:
    """A residual add, an RMS norm, a gate and a softmax over long rows: bound by memory."""

    def program(x: Tensor, skip: Tensor, gain: Tensor) -> tuple[Tensor, Tensor]:
        total = x + skip
        gate, value = F.rms_norm(total, gain.shape, gain, 1e-6).chunk(2, -1)
        return total, F.softmax(F.silu(gate) * value, -1)

    gain = torch.rand(1024) + 0.5
    shapes = [(6, 300, 1024), (1, 1200, 1024), (40, 55, 1024), (2, 2100, 1024), (20, 97, 1024)]
    return Workload(program, [(torch.randn(s), torch.randn(s), gain) for s in shapes])


def bert() -> Workload:
    """A transformers BertModel with 6 layers of width 384, on padded batches of short texts."""
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {"num_hidden_layers": 6, "hidden_size": 384, "intermediate_size": 1536}
    model = BertModel(BertConfig(**sizes)).eval()

    def program(ids: Tensor, mask: Tensor) -> Any:
        return model(ids, attention_mask=mask).last_hidden_state

    calls: list[tuple[Tensor, ...]] = []
    for rows, longest in [(6, 31), (1, 12), (14, 48), (3, 20), (9, 37), (2, 64)]:
        mask = (torch.arange(longest) < torch.randint(3, longest + 1, (rows, 1))).long()
        calls.append((torch.randint(1, model.config.vocab_size, mask.shape) * mask, mask))
    return Workload(program, calls)


def mlp_training() -> Workload:
    """The forward and backward of a narrow network with layer norms."""
    layers = (m for _ in range(3) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU()))
    model = nn.Sequential(*layers)

    def program(x: Tensor, target: Tensor) -> Any:
        return (model(x) - target).square().mean()

    calls: list[tuple[Tensor, ...]] = [
        (torch.randn(n, 64, requires_grad=True), torch.randn(n, 64)) for n in (700, 1, 3000, 90)
    ]
    return Workload(program, calls, trains=True)


WORKLOADS = {w.__name__: w for w in (small_tensors, norm_and_softmax, bert, mlp_training)}
