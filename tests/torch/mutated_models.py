"""Three architectures, each with its own kind of parallelism, whose operators a test changes."""

import models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import gather, sum_gradients
from torch import nn

TOKENS, WIDTH, HEADS = 12, 32, 4


def token_batch():
    generator = torch.Generator().manual_seed(1)
    tokens = torch.randint(models.VOCABULARY, (4, TOKENS + 1), generator=generator)
    return tokens[:, :-1], tokens[:, 1:]


class TensorParallelLlama:
    def build(self, run):
        model = models.Llama(bias=True).to(run.dtype)
        if run.sharded:
            models.shard_as_megatron(model)
        return model

    def loss(self, run, model):
        tokens, targets = token_batch()
        logits = model(tokens)
        return F.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def reduce(self, run, model):
        pass


class ResidualBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
        self.norm = nn.GroupNorm(2, 8)
        self.gate = nn.Linear(8, 8)

    def forward(self, x):
        y = self.first(x)
        y = self.norm(y)
        y = F.silu(y)
        y = self.second(y)
        means = y.mean((2, 3))
        weights = self.gate(means)
        weights = weights.sigmoid()
        y = y * weights[:, :, None, None]
        return x + y


class ConvNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 8, 3, padding=1)
        self.blocks = nn.ModuleList(ResidualBlock() for _ in range(2))
        self.head = nn.Linear(8 * 9, 10)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        x = F.avg_pool2d(x, 2)
        return self.head(x.flatten(1))


class DataParallelConvNet:
    def build(self, run):
        self.images, self.labels = run.randn(8, 3, 6, 6), torch.randint(10, (8,))
        return ConvNet().to(run.dtype)

    def loss(self, run, model):
        logits = model(run.share(self.images).to(model.head.weight.dtype))
        return F.cross_entropy(logits, run.share(self.labels))

    def reduce(self, run, model):
        for parameter in model.parameters() if run.sharded else ():
            dist.all_reduce(parameter.grad)
            parameter.grad /= run.world


class EncoderLayer(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run = run
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.first_norm, self.second_norm = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        if self.run.sharded:
            k, v = gather(self.run, k, TOKENS, 2), gather(self.run, v, TOKENS, 2)
        scores = q @ k.mT
        scores = scores / (WIDTH // HEADS) ** 0.5
        weights = scores.softmax(-1)
        mixed = weights @ v
        attended = self.out(mixed.transpose(1, 2).flatten(2))
        x = x + attended
        x = self.first_norm(x)
        hidden = self.up(x)
        hidden = F.gelu(hidden)
        hidden = self.down(hidden)
        x = x + hidden
        return self.second_norm(x)


class Encoder(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.words = nn.Embedding(models.VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(EncoderLayer(run) for _ in range(2))
        self.head = nn.Linear(WIDTH, models.VOCABULARY)

    def forward(self, tokens):
        x = self.words(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


class ContextParallelEncoder:
    def build(self, run):
        return Encoder(run).to(run.dtype)

    def loss(self, run, model):
        tokens, targets = (run.share(each, 1) for each in token_batch())
        logits = model(tokens)
        total = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction="sum")
        return total / (4 * TOKENS)

    def reduce(self, run, model):
        sum_gradients(run, model.parameters())


ARCHITECTURES = {
    "llama": TensorParallelLlama(),
    "conv": DataParallelConvNet(),
    "encoder": ContextParallelEncoder(),
}
