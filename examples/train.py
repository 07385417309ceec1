"""Trains a tiny transformer on the CPU, with tensor parallelism under torchrun.

It has a bug, which docs/tutorial-loss.md finds and fixes. It knows nothing of shardiff.
"""

import os

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

VOCABULARY, WIDTH, HEAD_SIZE, LAYERS = 96, 64, 16, 2


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.q, self.k, self.v, self.out = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(4))
        self.q_norm = nn.RMSNorm(HEAD_SIZE, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        def heads(projection: nn.Module) -> Tensor:
            projected: Tensor = projection(x)
            return projected.view(*x.shape[:2], -1, HEAD_SIZE).transpose(1, 2)

        q, k, v = self.q_norm(heads(self.q)), heads(self.k), heads(self.v)
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        output: Tensor = self.out(mixed.transpose(1, 2).flatten(2))
        return output


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, eps=1e-6), nn.RMSNorm(WIDTH, eps=1e-6)
        self.attention = Attention()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attention(self.norm1(x))
        x = x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)))), 0.1)
        return x


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.Sequential(*(Block() for _ in range(LAYERS)))
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: Tensor) -> Tensor:
        """The loss of predicting each token from those before it."""
        logits = self.head(self.layers(self.embedding(tokens[:, :-1])))
        return F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())


def shard(model: Transformer, ranks: int) -> None:
    """Gives each rank a part of the heads and a part of the MLP."""
    mesh = init_device_mesh("cpu", (ranks,), mesh_dim_names=("tp",))
    for block in model.layers:
        by_column = ["attention.q", "attention.k", "attention.v", "up"]
        parallelize_module(block, mesh, {name: ColwiseParallel() for name in by_column})
        by_row = ["attention.out", "down"]
        parallelize_module(block, mesh, {name: RowwiseParallel() for name in by_row})


def share_randomness() -> None:
    """Tensor-parallel ranks need the same weights, batches and dropout masks."""
    state = torch.get_rng_state()
    dist.broadcast(state, 0)
    torch.set_rng_state(state)


def main() -> None:
    ranks = int(os.environ.get("WORLD_SIZE", "1"))
    if ranks > 1:
        dist.init_process_group("gloo")
        share_randomness()
    model = Transformer().bfloat16()
    if ranks > 1:
        shard(model, ranks)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, foreach=False)
    sequences = torch.randint(1, 4, (120, 17)).cumsum(1) % VOCABULARY
    loader = DataLoader(TensorDataset(sequences), batch_size=4, shuffle=True)
    for step, (tokens,) in enumerate(loader, 1):
        loss = model(tokens)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 10 == 0 and os.environ.get("RANK", "0") == "0":
            print(f"step {step}  loss {loss.item():.4f}")
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
