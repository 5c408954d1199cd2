"""The programs that are measured. Each comes with one pass of calls whose shapes keep changing."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nested import nested_tensor_from_jagged as from_jagged


@dataclasses.dataclass
class Workload:
    program: Callable[..., Any]
    calls: list[tuple[Tensor, ...]]
    # If there are any, each call is followed by a backward from its result to these.
    parameters: list[Tensor] = dataclasses.field(default_factory=list)
    # The same job in the form that suits the peers, such as without jagged tensors.
    workaround: "Workload | None" = None
    # Whether that gives the same results. If not, each form is checked against its own in eager.
    is_equivalent: bool = True
    # Takes the program and the arguments of a call, if a call is more than calling the one.
    driver: Callable[..., Any] = lambda program, *args: program(*args)
    # If it can be exported: the dimensions of its arguments that change.
    varying: tuple[int, ...] = ()
    tolerance: float = 1e-4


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


class HiddenStates(nn.Module):
    def __init__(self, encoder: nn.Module) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        return self.encoder(ids, attention_mask=mask).last_hidden_state


def bert(layers: int = 6) -> Workload:
    """A transformers BertModel with 6 layers of width 384, on padded batches of short texts."""
    from transformers import BertConfig, BertModel

    sizes: dict[str, Any] = {
        "num_hidden_layers": layers,
        "hidden_size": 384,
        "intermediate_size": 1536,
    }
    model = BertModel(BertConfig(**sizes)).eval()

    calls: list[tuple[Tensor, ...]] = []
    for rows, longest in [(6, 31), (1, 12), (14, 48), (3, 20), (9, 37), (2, 64)]:
        mask = (torch.arange(longest) < torch.randint(3, longest + 1, (rows, 1))).long()
        calls.append((torch.randint(1, model.config.vocab_size, mask.shape) * mask, mask))
    return Workload(HiddenStates(model), calls, varying=(0, 1))


def llama() -> Workload:
    """Greedy decoding of 8 tokens by a transformers Llama of 4 layers, with grouped heads."""
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes: dict[str, Any] = {"hidden_size": 256, "intermediate_size": 704, "vocab_size": 4000}
    heads: dict[str, Any] = {"num_attention_heads": 8, "num_key_value_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=4, **sizes, **heads)).eval()

    def decode(step: Callable[..., Any], ids: Tensor, mask: Tensor) -> Tensor:
        cache, scores = None, []
        for _ in range(8):
            output = step(ids, attention_mask=mask, past_key_values=cache, logits_to_keep=1)
            cache, ids = output.past_key_values, output.logits.argmax(-1)
            mask = F.pad(mask, (0, 1), value=1)
            scores.append(output.logits.amax(-1))
        return torch.cat(scores, 1)

    calls: list[tuple[Tensor, ...]] = []
    for rows, longest in [(3, 40), (2, 15), (6, 52), (4, 23)]:
        mask = (torch.arange(longest) >= torch.arange(rows)[:, None] * 3).long()
        calls.append((torch.randint(4000, mask.shape), mask))
    return Workload(model, calls, driver=decode)


def experts() -> Workload:
    """Each token goes to two of six gated experts, so their sizes depend on the data."""
    router = nn.Linear(192, 6)
    layers = [(nn.Linear(192, 512), nn.Linear(192, 512), nn.Linear(512, 192)) for _ in range(6)]

    def program(x: Tensor) -> Tensor:
        scores, picks = router(x).topk(2)
        shares, total = scores.softmax(-1), torch.zeros_like(x)
        for number, (gate, up, down) in enumerate(layers):
            row, rank = (picks == number).nonzero(as_tuple=True)
            taken = x[row]
            total.index_add_(
                0, row, down(F.silu(gate(taken)) * up(taken)) * shares[row, rank, None]
            )
        return total

    return Workload(program, [(torch.randn(n, 192),) for n in (120, 1, 700, 9, 350, 40)])


def detections() -> Workload:
    """Keeps the confident boxes, and drops each whose centre is near that of a better one."""

    def program(boxes: Tensor, logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.sigmoid().amax(1)
        boxes, scores = boxes[scores > 0.9], scores[scores > 0.9]
        scores, order = scores.sort(descending=True, stable=True)
        x, y, width, height = boxes[order].unbind(1)
        is_near = ((x[:, None] - x).abs() < width.exp()) & ((y[:, None] - y).abs() < height.exp())
        is_first = ~is_near.tril(-1).any(1)
        return order[is_first], scores[is_first]

    sizes = (5000, 900, 14000, 30, 8000)
    return Workload(program, [(torch.randn(n, 4) - 2, torch.randn(n, 12) - 0.6) for n in sizes])


def mlp_training() -> Workload:
    """The forward and backward of a narrow network with layer norms."""
    layers = (m for _ in range(3) for m in (nn.Linear(64, 64), nn.LayerNorm(64), nn.SiLU()))
    model = nn.Sequential(*layers)

    def program(x: Tensor, target: Tensor) -> Any:
        return (model(x) - target).square().mean()

    calls: list[tuple[Tensor, ...]] = [
        (torch.randn(n, 64), torch.randn(n, 64)) for n in (700, 1, 3000, 90)
    ]
    return Workload(program, calls, list(model.parameters()))


def sample_lengths(rows: int) -> Tensor:
    """Mostly short, with a long tail."""
    return torch.empty(rows).log_normal_(3.3, 0.9).long().clamp(1, 400)


def jagged_attention(batches: list[Tensor] | None = None) -> Workload:
    """Two transformer layers of width 128 and a mean over each row. Peers pad, and use a mask."""
    layers = [(nn.Linear(128, 384), nn.Linear(128, 512), nn.Linear(512, 128)) for _ in range(2)]

    def encode(x: Tensor, mask: Tensor | None) -> Tensor:
        for qkv, up, down in layers:
            parts = qkv(F.layer_norm(x, [128])).chunk(3, -1)
            q, k, v = (y.unflatten(-1, (4, 32)).transpose(1, 2) for y in parts)
            x = x + F.scaled_dot_product_attention(q, k, v, mask).transpose(1, 2).flatten(2)
            x = x + down(F.gelu(up(F.layer_norm(x, [128]))))
        return x

    def padded(x: Tensor, real: Tensor) -> Tensor:
        return (encode(x, real[:, None, None]) * real[..., None]).sum(1) / real.sum(1, True)

    def padding_of(x: Tensor) -> tuple[Tensor, ...]:
        dense = nn.utils.rnn.pad_sequence(list(x.unbind()), batch_first=True)
        return dense, dense[..., 0] != 0

    lengths = batches or [sample_lengths(rows) for rows in (12, 1, 30, 5, 20)]
    values = [torch.randn(int(n.sum()), 128) for n in lengths]
    inputs = [from_jagged(x, lengths=n) for x, n in zip(values, lengths, strict=True)]
    workaround = None if batches else Workload(padded, [padding_of(x) for x in inputs])
    return Workload(lambda x: encode(x, None).mean(1), [(x,) for x in inputs], [], workaround)


def jagged_pooling(batches: list[Tensor] | None = None) -> Workload:
    """Training a softmax-weighted sum of each row's embeddings. Peers scatter by row numbers."""
    table, score = nn.Embedding(5000, 48), nn.Linear(48, 1, bias=False)

    def program(ids: Tensor, offsets: Tensor) -> Tensor:
        x = from_jagged(F.layer_norm(table(ids), [48]), offsets)
        pooled: Tensor = (score(x).softmax(1) * x).sum(1)
        return pooled.sin().mean()

    def flat(ids: Tensor, offsets: Tensor) -> Tensor:
        row = torch.repeat_interleave(offsets.diff(), output_size=len(ids))
        x, zeros = F.layer_norm(table(ids), [48]), torch.zeros(len(offsets) - 1, 48)
        scores = score(x)[:, 0]
        peak = zeros[:, 0].scatter_reduce(0, row, scores.detach(), "amax", include_self=False)
        weights = (scores - peak[row]).exp()
        weights = weights / zeros[:, 0].index_add(0, row, weights)[row]
        return zeros.index_add(0, row, weights[:, None] * x).sin().mean()

    calls: list[tuple[Tensor, ...]] = [
        (torch.randint(5000, (int(n.sum()),)), F.pad(n.cumsum(0), (1, 0)))
        for n in batches or [sample_lengths(rows) for rows in (300, 1, 90, 600)]
    ]
    parameters = [table.weight, score.weight]
    return Workload(program, calls, parameters, Workload(flat, calls, parameters))


DENSE: list[Callable[[], Workload]] = [
    small_tensors,
    norm_and_softmax,
    bert,
    llama,
    experts,
    detections,
    mlp_training,
]
JAGGED = [jagged_attention, jagged_pooling]
WORKLOADS = {w.__name__: w for w in [*DENSE, *JAGGED]}
