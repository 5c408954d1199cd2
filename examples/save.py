"""Save an encoder after one batch, with eager's answers to the others for cpp/serve.cpp to check.

It is the demo's, padded and jagged, or the real all-MiniLM-L6-v2.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor, nn

import pliant
from measure import Batch, text_batches

Forms = list[tuple[str, list[Batch]]]  # eager takes the first


def demo() -> tuple[nn.Module, Forms]:
    from demo import Encoder, padded_and_jagged

    torch.manual_seed(0)
    return Encoder(), list(zip(("padded", "jagged"), padded_and_jagged(), strict=True))


def minilm() -> tuple[nn.Module, Forms]:
    from minilm import SentenceEncoder, tokenized

    return SentenceEncoder(), [("padded", tokenized())]


def for_cpp(x: Tensor) -> Tensor | tuple[Tensor, Tensor]:
    return (x.values(), x.offsets()) if x.is_nested else x  # type: ignore[attr-defined]


@torch.no_grad()
def save(model: nn.Module, forms: Forms, folder: Path) -> None:
    compiled, answers = pliant.compile(model.eval(), fullgraph=True), []
    for form, (first, *others) in forms:
        compiled(**first)
        for texts, batch, same in zip(text_batches()[1:], others, forms[0][1][1:], strict=True):
            arguments = {name: for_cpp(x) for name, x in batch.items()}
            answers.append((f"{len(texts):3} texts, {form}", arguments, model(**same)))
    pliant.save(compiled, folder / "encoder.pliant")
    torch.save(answers, folder / "answers.pt")


if __name__ == "__main__":
    models = {"demo": demo, "minilm": minilm}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=models)
    parser.add_argument("folder", type=Path)
    given = parser.parse_args()
    save(*models[given.model](), given.folder)
