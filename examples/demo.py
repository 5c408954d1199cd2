"""Embed real text of many lengths with a small encoder, padded and then jagged.

The encoder has random weights, so there is nothing to fetch.
"""

import re
import zlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from measure import Batch, compare, mean_pool, text_batches

VOCABULARY, MAX_LENGTH, WIDTH, HEADS, LAYERS = 8192, 256, 128, 4, 3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.gated = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH))
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor | None) -> Tensor:
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, mask)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gated(x).chunk(2, dim=-1)
        return torch.add(x, self.down(F.silu(gate) * up))


class Encoder(nn.Module):
    """It takes ids that are padded with zeros, or jagged ones."""

    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, input_ids: Tensor) -> Tensor:
        real = input_ids != 0
        x = self.words(input_ids) + self.positions(real.cumsum(1))
        for block in self.blocks:
            x = block(x, None if input_ids.is_nested else real[:, None, None, :])
        return mean_pool(x, real)


def tokenize(text: str) -> Tensor:
    """Hash each word to an id above zero."""
    words = re.findall(r"\w+|\S", text.lower())
    return torch.tensor([1 + zlib.crc32(word.encode()) % (VOCABULARY - 1) for word in words])


def padded_and_jagged() -> tuple[list[Batch], list[Batch]]:
    texts = [list(map(tokenize, batch)) for batch in text_batches()]
    return (
        [{"input_ids": nn.utils.rnn.pad_sequence(t, batch_first=True)} for t in texts],
        [{"input_ids": torch.nested.nested_tensor(t, layout=torch.jagged)} for t in texts],
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    model, (padded, jagged) = Encoder().eval(), padded_and_jagged()
    print("Padded")
    compare(model, padded)
    print("\nJagged, against eager on the padded batches")
    compare(model, padded, jagged)
