"""A sampler for the model in trainer.py, with its own modules, a fused projection and a cache."""

import json
from pathlib import Path

import torch
from torch import Tensor, nn
from trainer import HEADS, TEMPERATURE, VOCABULARY, WIDTH, Block, Policy, load_policy, logits_of


class Layer(nn.Module):
    def __init__(self, block: Block) -> None:
        super().__init__()
        self.ln, self.qkv, self.wo = block.norm, nn.Linear(WIDTH, 3 * WIDTH), block.out
        parts = block.query, block.key, block.value
        self.qkv.weight = nn.Parameter(torch.cat([each.weight for each in parts]))
        self.qkv.bias = nn.Parameter(torch.cat([each.bias for each in parts]))
        self.cache: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        fused = self.qkv(self.ln(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        self.cache.append(fused[1:])
        keys, values = torch.cat(self.cache, 3)
        scores = fused[0] @ keys.mT * keys.shape[-1] ** -0.5
        is_later = torch.ones_like(scores, dtype=torch.bool).triu(keys.shape[2] - x.shape[1] + 1)
        mixed = scores.masked_fill(is_later, -torch.inf).softmax(-1) @ values
        result: Tensor = x + self.wo(mixed.transpose(1, 2).flatten(2))
        return result


class Engine(nn.Module):
    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.wte, self.wpe, self.unembed = policy.tokens, policy.places, policy.head
        self.h = nn.Sequential(*(Layer(each) for each in policy.blocks if isinstance(each, Block)))

    def forward(self, tokens: Tensor, start_pos: int) -> Tensor:
        x = self.h(self.wte(tokens) + self.wpe(start_pos + torch.arange(tokens.shape[1])))
        return logits_of(x[:, -1], self.unembed)


@torch.no_grad()
def main() -> None:
    engine = Engine(load_policy())
    tokens, log_probs, fed = torch.randint(VOCABULARY, (16, 6)), [], 0
    for _ in range(8):
        logits, fed = engine(tokens[:, fed:], fed), tokens.shape[1]
        distribution = (logits.float() / TEMPERATURE).log_softmax(-1)
        drawn = torch.multinomial(distribution.exp(), 1)
        tokens = torch.cat([tokens, drawn], 1)
        log_probs.append(distribution.gather(1, drawn))
    rollouts = {"tokens": tokens.tolist(), "log_probs": torch.cat(log_probs, 1).tolist()}
    Path("rollouts.json").write_text(json.dumps(rollouts))


if __name__ == "__main__":
    main()
