"""Train a small language model on real text, compiled and eagerly, and compare every loss."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pliant
from measure import text_batches

WIDTH, CONTEXT, PASSES = 64, 4, 5


class NextByte(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(256, WIDTH)
        self.layers = nn.Sequential(
            nn.Linear(CONTEXT * WIDTH, WIDTH),
            nn.LayerNorm(WIDTH),
            nn.GELU(),
            nn.Dropout(0.1),
            nn.Linear(WIDTH, 256),
        )

    def forward(self, text: Tensor) -> Tensor:
        windows = F.pad(text, (CONTEXT, 0)).unfold(1, CONTEXT, 1)[:, :-1]
        real = text != 0  # how many there are depends on the data
        return F.cross_entropy(self.layers(self.bytes(windows[real]).flatten(1)), text[real])


def train(model: nn.Module, batches: list[Tensor]) -> list[float]:
    torch.manual_seed(1)
    optimizer, losses = torch.optim.AdamW(model.parameters(), 3e-3), []
    for batch in batches * PASSES:
        optimizer.zero_grad()
        loss = model(batch)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


if __name__ == "__main__":
    torch.manual_seed(0)
    rows = [[torch.tensor(list(text.encode())) for text in texts] for texts in text_batches()]
    batches = [nn.utils.rnn.pad_sequence(texts, batch_first=True) for texts in rows]
    model = NextByte()
    compiled = pliant.compile(copy.deepcopy(model), fullgraph=True)
    ours, eager = train(compiled, batches), train(model, batches)
    for step in range(0, len(ours), len(batches) // 2):
        print(f"step {step:2}: loss {ours[step]:.5f}, and in eager {eager[step]:.5f}")
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=0)
    print(f"all {len(ours)} steps agree; compile count: {pliant.stats(compiled).compiles}")
