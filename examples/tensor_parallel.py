"""Trains a tensor-parallel block on batches of changing length, in step with eager.

torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/tensor_parallel.py
"""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import pliant

WIDTH = 48


class GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gate, self.up = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(WIDTH, 4 * WIDTH)
        self.down = nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = x + self.down(F.silu(self.gate(x)) * self.up(x))
        return y


def main() -> None:
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    plan = {"gate": ColwiseParallel(), "up": ColwiseParallel(), "down": RowwiseParallel()}
    torch.manual_seed(0)  # every rank sees the same batches
    block = GatedBlock()
    eager = parallelize_module(copy.deepcopy(block), mesh, plan)
    compiled = pliant.compile(parallelize_module(block, mesh, plan), fullgraph=True)
    runs = [(model, torch.optim.SGD(model.parameters(), 0.5)) for model in (compiled, eager)]

    for step in range(60):
        x = torch.randn(int(torch.randint(1, 200, ())), WIDTH)
        losses = []
        for model, optimizer in runs:
            optimizer.zero_grad()
            loss = F.mse_loss(model(x), x.abs())
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        torch.testing.assert_close(losses[0], losses[1], rtol=1e-4, atol=0)
        if dist.get_rank() == 0 and step % 10 == 9:
            print(f"step {step + 1}: {len(x):3} tokens, loss {losses[0]:.4f}, as in eager")

    if dist.get_rank() == 0:
        print(f"compiles: {pliant.stats(compiled).compiles}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
