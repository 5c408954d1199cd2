"""What the examples share: real text, and a comparison of a compiled encoder with eager."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn

import pliant

BATCH_SIZES = (8, 1, 16, 3, 12, 2, 5, 24)

Batch = Mapping[str, Tensor]


def text_batches() -> list[list[str]]:
    """Sentences from the language reference that ships with Python, in batches of many sizes."""
    paragraphs = (p for name in sorted(topics) for p in topics[name].split("\n\n"))
    prose = (" ".join(p.split()) for p in paragraphs if p[:1].isupper() and p.endswith("."))
    sentences = (s for paragraph in prose for s in paragraph.split(". ") if len(s) < 300)
    return [[next(sentences) for _ in range(size)] for size in BATCH_SIZES]


@torch.inference_mode()
def compare(model: nn.Module, batches: Sequence[Batch], own: Sequence[Batch] = ()) -> None:
    """Check the compiled model against eager on every batch, and print what it costs.

    The compiled model gets ``own``, if the same texts are given there in another form.
    """
    compiled, own = pliant.compile(model, fullgraph=True), own or batches
    for batch, same in zip(batches, own, strict=True):
        got, want = compiled(**same), model(**batch)
        torch.testing.assert_close(got, want, rtol=1e-4, atol=1e-4)
        rows, length = batch["input_ids"].shape
        print(f"{rows:3} texts of up to {length:3} tokens: within {(got - want).abs().max():.0e}")

    def seconds(run: Callable[..., Tensor], inputs: Sequence[Batch]) -> float:
        start = time.perf_counter()
        for batch in inputs:
            run(**batch)
        return time.perf_counter() - start

    rounds = [(seconds(compiled, own), seconds(model, batches)) for _ in range(7)]
    ours, eager = (statistics.median(times) for times in zip(*rounds, strict=True))
    stats = pliant.stats(compiled)
    print(f"compile time:  {stats.compile_seconds:.2f} s")
    print(f"compile count: {stats.compiles}, for {len(batches)} shapes")
    print(f"speed:         {eager / ours:.2f}x eager ({ours * 1e3:.1f} ms v {eager * 1e3:.1f} ms)")


def mean_pool(states: Tensor, mask: Tensor) -> Tensor:
    """One unit vector for each text, from the states of its real tokens."""
    weights = mask[..., None].to(states.dtype)
    return nn.functional.normalize((states * weights).sum(1) / weights.sum(1), dim=-1)
