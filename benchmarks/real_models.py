"""Models with their published weights, loaded and called as their manuals show."""

import random
import re
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageClassification,
    AutoModelForSequenceClassification,
    AutoTokenizer,
)

from workloads import Workload

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"


def padded_texts(name: str, *sizes: int) -> list[tuple[Tensor, ...]]:
    """Batches of sentences from Python's language reference, in no order of length."""
    prose = re.sub(r"\s+", " ", " ".join(topics.values()))
    pool = sorted(set(re.findall(r"[A-Z][a-z]* [^.]{15,500}\.", prose)))
    tokenizer, draw = AutoTokenizer.from_pretrained(name), random.Random(1)
    batches = [tokenizer(draw.sample(pool, n), padding=True, return_tensors="pt") for n in sizes]
    return [(batch["input_ids"], batch["attention_mask"]) for batch in batches]


class MeanOfTokens(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.encoder = AutoModel.from_pretrained(ENCODER)

    def forward(self, ids: Tensor, mask: Tensor) -> Any:
        states = self.encoder(ids, attention_mask=mask).last_hidden_state
        return (states * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *args: Tensor) -> Any:
        return self.model(*args).logits


def minilm() -> Workload:
    """Sentence embeddings for padded batches."""
    calls = padded_texts(ENCODER, 12, 1, 32, 5, 20)
    return Workload(MeanOfTokens().eval(), calls, varying=(0, 1))


def minilm_training() -> Workload:
    """The forward and backward of a classifier. Dropout is off, so that peers can be checked."""
    rates: dict[str, Any] = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    model = Logits(AutoModelForSequenceClassification.from_pretrained(ENCODER, **rates)).train()

    def loss(ids: Tensor, mask: Tensor) -> Any:
        return -model(ids, mask).log_softmax(-1)[:, 0].mean()

    return Workload(loss, padded_texts(ENCODER, 16, 6, 10), list(model.parameters()))


def minilm_int8() -> Workload:
    """By torchao. Peers run torch's older dynamic quantization, which is quicker for them."""
    from torchao import quantization  # type: ignore[import-untyped]

    def direction(program: Callable[..., Any], *args: Tensor) -> Tensor:
        return nn.functional.normalize(program(*args))

    work = minilm()
    model, calls = work.program, work.calls
    # With one scale for a whole tensor, a change in a weight's last bit moves a result by 0.02.
    coarse = torch.ao.quantization.quantize_dynamic(model, {nn.Linear})
    older = Workload(coarse, calls, driver=direction, tolerance=0.1)
    quantization.quantize_(model, quantization.Int8DynamicActivationInt8WeightConfig())
    return Workload(
        model, calls, workaround=older, is_equivalent=False, driver=direction, tolerance=0.03
    )


def smollm() -> Workload:
    """A prompt and 12 steps in bfloat16. The steps follow the text, so rounding changes no path."""
    name, steps = "HuggingFaceTB/SmolLM2-135M-Instruct", 12
    ((ids, mask),) = padded_texts(name, 8)
    text = ids[mask == 1]

    def decode(model: Callable[..., Any], ids: Tensor) -> Tensor:
        cache, chances = None, []
        for end in range(ids.size(1) - steps, ids.size(1) + 1):
            new = ids[:, :end] if cache is None else ids[:, end - 1 : end].clone()
            output = model(new.contiguous(), past_key_values=cache, logits_to_keep=1)
            cache = output.past_key_values
            chances.append(output.logits.float().softmax(-1).amax(-1))
        return torch.cat(chances, 1)

    calls: list[tuple[Tensor, ...]] = [(text[:72].view(3, 24),), (text[:60].view(2, 30),)]
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    return Workload(model, calls, driver=decode, tolerance=0.1)


def resnet50() -> Workload:
    """Classification at changing batch sizes and resolutions."""
    model = Logits(AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")).eval()
    shapes = [(2, 3, 192, 160), (1, 3, 224, 224), (4, 3, 112, 144), (1, 3, 256, 320)]
    return Workload(model, [(torch.randn(s),) for s in shapes], varying=(0, 2, 3), tolerance=2e-3)


REAL_MODELS = {w.__name__: w for w in (minilm, minilm_training, minilm_int8, smollm, resnet50)}
