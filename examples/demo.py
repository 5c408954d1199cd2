"""Embed real text of many lengths with a small encoder. It has random weights: nothing to fetch."""

import re
import zlib

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from measure import compare, mean_pool, text_batches

VOCABULARY, MAX_LENGTH, WIDTH, HEADS, LAYERS = 8192, 256, 128, 4, 3


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.gated = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH))
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(q, k, v, mask[:, None, None, :])
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        gate, up = self.gated(x).chunk(2, dim=-1)
        change: Tensor = self.down(F.silu(gate) * up)
        return x + change


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words = nn.Embedding(VOCABULARY, WIDTH)
        self.positions = nn.Embedding(MAX_LENGTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(LAYERS))

    def forward(self, input_ids: Tensor) -> Tensor:
        mask = input_ids != 0
        x = self.words(input_ids) + self.positions(torch.arange(input_ids.size(1)))
        for block in self.blocks:
            x = block(x, mask)
        return mean_pool(x, mask)


def tokenize(texts: list[str]) -> dict[str, Tensor]:
    """Hash each word to an id. Zero is padding."""
    words = (re.findall(r"\w+|\S", text.lower()) for text in texts)
    rows = [torch.tensor([1 + zlib.crc32(w.encode()) % (VOCABULARY - 1) for w in r]) for r in words]
    return {"input_ids": nn.utils.rnn.pad_sequence(rows, batch_first=True)}


if __name__ == "__main__":
    torch.manual_seed(0)
    compare(Encoder().eval(), [tokenize(texts) for texts in text_batches()])
