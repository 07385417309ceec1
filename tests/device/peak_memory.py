"""Counts a step's peak memory on the test device: peak_memory.py [SHRINK]

The model is two layers of Llama 3 8B in bf16, with AdamW and 8,192 tokens. Every width, the
vocabulary and the tokens are divided by SHRINK, so each matrix has 1/SHRINK² of its elements. So
are the capture's own sizes, and the figures are scaled back up.
"""

import sys
import tempfile
import weakref
from contextlib import nullcontext

import shardiff
import torch
import torch.nn.functional as F
from shardiff.format import summaries
from shardiff.record import attention_math, graph, logits
from shardiff.shadow import checksums, parking
from standin import DEVICE, memory
from torch import nn

COUNT = {"now": 0, "peak": 0}


def count_storages():
    make = memory.device_storage

    def counted(backing):
        storage, size = make(backing), backing.nbytes()
        COUNT["now"] += size
        COUNT["peak"] = max(COUNT["peak"], COUNT["now"])
        weakref.finalize(storage, lambda: COUNT.update(now=COUNT["now"] - size))
        return storage

    memory.device_storage = counted


def shrink_sizes(times):
    parking.RESIDENT_BYTES //= times
    summaries.RUN = max(summaries.RUN // times // 251, 1) * 251
    graph.SMALL_RESULT //= times
    logits.ELEMENTS_AT_ONCE //= times
    logits.MOST_ROWS //= round(times**0.5)
    attention_math.SCORES_AT_ONCE //= times
    checksums.BLOCKS_AT_ONCE = 1


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.first, self.second = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.o, self.gate, self.up = (
            nn.Linear(width, int(width * times), bias=False)
            for times in (1, 0.25, 0.25, 1, 3.5, 3.5)
        )
        self.down = nn.Linear(int(3.5 * width), width, bias=False)

    def forward(self, x):
        y = self.first(x)
        q, k, v = (f(y).unflatten(2, (-1, 32)).transpose(1, 2) for f in (self.q, self.k, self.v))
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.o(mixed.transpose(1, 2).flatten(2))
        y = self.second(x)
        return x + self.down(F.silu(self.gate(y)) * self.up(y))


def peak_of(shrink, folder):
    """In GB at full size. With no folder, of a plain step."""
    torch.manual_seed(0)
    width, vocabulary = 4096 // shrink, 128256 // shrink
    blocks = [nn.Embedding(vocabulary, width), Block(width), Block(width), nn.RMSNorm(width, 1e-5)]
    model = nn.Sequential(*blocks, nn.Linear(width, vocabulary, bias=False))
    model.to(DEVICE, torch.bfloat16)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
    tokens = torch.randint(vocabulary, (1, 8192 // shrink)).to(DEVICE)
    COUNT["peak"] = 0
    with shardiff.capture(model, folder) if folder else nullcontext():
        for _ in range(2):
            optimizer.zero_grad()
            F.cross_entropy(model(tokens)[0].float(), tokens[0]).backward()
            optimizer.step()
    return COUNT["peak"] * shrink**2 / 1e9


if __name__ == "__main__":
    shrink = int(sys.argv[1]) if sys.argv[1:] else 32
    count_storages()
    shrink_sizes(shrink**2)
    print(f"plain: {peak_of(shrink, None):.1f} GB")
    with tempfile.TemporaryDirectory() as scratch:
        print(f"captured: {peak_of(shrink, scratch):.1f} GB")
