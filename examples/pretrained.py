"""Check unmodified transformers models against eager. Their weights (1.4 GB) are downloaded."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer

import pliant
from measure import text_batches


def tokenized(name: str) -> list[Mapping[str, Tensor]]:
    tokenizer: Any = AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    batches = [tokenizer(texts, padding=True, return_tensors="pt") for texts in text_batches()[:4]]
    return [*batches, {key: x[:1, :1] for key, x in batches[0].items()}]


def images(*sizes: tuple[int, int, int]) -> list[Mapping[str, Tensor]]:
    return [{"pixel_values": torch.rand(n, 3, height, width)} for n, height, width in sizes]


def report(name: str, compiled: Any, outcome: str, most_compiles: int = 2) -> None:
    stats = pliant.stats(compiled)
    print(f"{name}: {outcome}; {stats.compiles} compiles in {stats.compile_seconds:.1f} s")
    assert stats.compiles <= most_compiles and stats.eager_calls == 0


def check(name: str, batches: Sequence[Mapping[str, Tensor]]) -> None:
    model = AutoModel.from_pretrained(name).eval()
    compiled, worst = pliant.compile(model, fullgraph=True), 0.0
    for batch in batches:
        got, want = compiled(**batch).last_hidden_state, model(**batch).last_hidden_state
        torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-3)
        worst = max(worst, float((got - want).abs().max() / want.abs().max()))
    report(name, compiled, f"{len(batches)} shapes, within {worst:.0e} of the largest value")


def check_generation(name: str) -> None:
    model: Any = AutoModelForCausalLM.from_pretrained(name).eval()
    tokenizer: Any = AutoTokenizer.from_pretrained(name, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    prompts = [tokenizer(texts, padding=True, return_tensors="pt") for texts in text_batches()[:2]]
    options = {"max_new_tokens": 20, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    wanted = [model.generate(**prompt, **options) for prompt in prompts]
    model.forward = pliant.compile(model.forward, fullgraph=True)
    for prompt, want in zip(prompts, wanted, strict=True):
        assert torch.equal(model.generate(**prompt, **options), want)
    # The prompt and later steps, each with a mask and without: `generate` drops one of all ones.
    report(name, model.forward, "generates eager's tokens", most_compiles=4)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    for text_model in (
        "sentence-transformers/all-MiniLM-L6-v2",
        "FacebookAI/roberta-base",
        "distilbert/distilgpt2",
    ):
        check(text_model, tokenized(text_model))
    check("google/vit-base-patch16-224", images((2, 224, 224), (1, 224, 224), (3, 224, 224)))
    check("microsoft/resnet-50", images((2, 224, 224), (1, 160, 200), (5, 97, 64)))
    check_generation("distilbert/distilgpt2")
