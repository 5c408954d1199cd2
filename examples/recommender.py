"""Train a causal recommender on jagged histories. Each position predicts the user's next item.

The histories are synthetic: a user mostly moves on to the item that follows the last one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import pliant

ITEMS, WIDTH, HEADS, STEPS = 200, 32, 2, 60


class Recommender(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.items = nn.Embedding(ITEMS, WIDTH)
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.scores = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, ITEMS))

    def forward(self, seen: Tensor, offsets: Tensor) -> Tensor:
        history = torch.nested.nested_tensor_from_jagged(seen, offsets)
        x = self.items(history[:, :-1])
        q, k, v = (y.unflatten(-1, (HEADS, -1)).transpose(1, 2) for y in self.qkv(x).chunk(3, -1))
        attended = F.scaled_dot_product_attention(q, k, v, dropout_p=0.1, is_causal=True)
        scores = self.scores(x + attended.transpose(1, 2).flatten(2))
        return F.cross_entropy(scores.values(), history[:, 1:].values())


def sample_users(count: int) -> tuple[Tensor, Tensor]:
    lengths = torch.empty(count).log_normal_(2.5, 1.0).long()  # a few are very long, or empty
    offsets = F.pad(lengths.cumsum(0), (1, 0))
    tokens = int(offsets[-1])
    steps = torch.where(torch.rand(tokens) < 0.9, 1, torch.randint(ITEMS, (tokens,)))
    return steps.cumsum(0) % ITEMS, offsets


if __name__ == "__main__":
    torch.manual_seed(0)
    model = pliant.compile(Recommender(), fullgraph=True)
    optimizer, losses = torch.optim.Adam(model.parameters(), 2e-2), []
    for step in range(STEPS):
        seen, offsets = sample_users(16 + step % 7 * 8)
        optimizer.zero_grad()
        loss = model(seen, offsets)
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        if step % 10 == 0:
            print(f"step {step:2}: {len(offsets) - 1} users, {len(seen):4} items, loss {loss:.3f}")
    print(f"loss: from {losses[0]:.2f} to {losses[-1]:.2f}")
    print(f"compile count: {pliant.stats(model).compiles}")
