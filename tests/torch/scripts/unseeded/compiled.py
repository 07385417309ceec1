"""Compiled code, with dropout and noise. A fault is a pass that changes one operator's result."""

import os

import torch
import torch.nn.functional as F
from setting import CASE, RANK, WORLD, replicated
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch.distributed.fsdp import fully_shard

aten = torch.ops.aten
FAULTS = {
    "wrong_forward": aten.gelu.default,
    "wrong_backward": aten.gelu_backward.default,
    "wrong_update": aten.neg.default,
}


def compiler(module, _inputs):
    """Wrong on the last rank only."""
    for node in module.graph.nodes:
        if node.target is FAULTS.get(CASE) and RANK == WORLD - 1:
            with module.graph.inserting_after(node):
                scaled = module.graph.call_function(aten.mul.Tensor, (node, 1.002))
            node.replace_all_uses_with(scaled, lambda user, scaled=scaled: user is not scaled)
    module.recompile()
    return module


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(8, 40), nn.Linear(40, 8)

    def forward(self, x):
        return self.down(F.dropout(F.gelu(self.up(x)), 0.1))


backend = "inductor" if CASE == "inductor" else aot_autograd(fw_compiler=compiler)
blocks = [Block(), Block()]
model = nn.Sequential(*blocks)
if CASE == "other_weights_each_time":
    nn.init.constant_(blocks[0].up.bias, int.from_bytes(os.urandom(2), "big") / 65536)
if CASE in ("fsdp2", "wrong_backward"):
    for block in blocks:
        block.compile(backend=backend)
if CASE == "fsdp2" and WORLD > 1:
    for module in (*blocks, model):
        fully_shard(module)
else:
    model = replicated(model)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)


def train_step(x):
    F.mse_loss(model(x), x.sin()).backward()
    optimizer.step()
    optimizer.zero_grad()


if CASE in ("whole_step", "wrong_update"):
    train_step = torch.compile(train_step, backend=backend)
elif CASE not in ("fsdp2", "wrong_backward"):
    model = torch.compile(model, backend=backend)
for _ in range(20):
    train_step(torch.randn(16, 8))
