"""A trainer's side of reinforcement learning: it scores the tokens that sampler.py has drawn."""

import json
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

VOCABULARY, WIDTH, HEADS, LONGEST = 500, 64, 4, 32
TEMPERATURE = 0.7
LOGITS_DTYPE = torch.bfloat16


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x: Tensor) -> Tensor:
        normed = self.norm(x)
        q, k, v = (
            layer(normed).unflatten(2, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        result: Tensor = x + self.out(mixed.transpose(1, 2).flatten(2))
        return result


class Policy(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(LONGEST, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCABULARY)
        nn.init.constant_(self.head.bias, 8)  # a trained model's logits are large too

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.blocks(self.tokens(tokens) + self.places(torch.arange(tokens.shape[1])))
        return logits_of(x, self.head)


def logits_of(x: Tensor, head: nn.Linear) -> Tensor:
    return F.linear(*(each.to(LOGITS_DTYPE) for each in (x, head.weight, head.bias)))


def load_policy() -> Policy:
    torch.manual_seed(0)
    return Policy().bfloat16()


@torch.no_grad()
def main() -> None:
    rollouts = json.loads(Path("rollouts.json").read_text())
    tokens, sampled = torch.tensor(rollouts["tokens"]), torch.tensor(rollouts["log_probs"])
    logits = load_policy()(tokens)[:, :-1].float()
    log_probs = logits.log_softmax(-1)
    own = log_probs.gather(2, tokens[:, 1:, None])[:, -sampled.shape[1] :, 0]
    print(f"The log-probabilities differ by {(own - sampled).abs().mean():.4f} on average")


if __name__ == "__main__":
    main()
