"""A model with a stack of blocks in each of the usual forms. It writes which of them were built."""

import json
from pathlib import Path

import torch
import transformers
from torch import nn

WIDTH = 16
ALLOCATED, PLACES = [], set()


class Block(nn.Module):
    def __init__(self, is_global=False, use_rope=1):
        super().__init__()
        self.use_rope = use_rope
        self.is_global, self.inner = is_global, nn.Linear(WIDTH, WIDTH, bias=False)
        self.experts = nn.ModuleList(nn.Sequential(nn.Tanh()) for _ in range(4))
        ALLOCATED.extend([self] * (not self.inner.weight.is_meta))

    def forward(self, x, place=None):
        x = x + sum(each(self.inner(x)) for each in self.experts) / 8
        PLACES.update([] if self.use_rope else [-1])
        if place is None:
            return x
        PLACES.add(place)
        return x, None


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "intermediate_size": 32, "head_dim": 8, "vocab_size": WIDTH}
        kinds = (["sliding_attention"] * 3 + ["full_attention"]) * 2
        config = transformers.Gemma3TextConfig(
            **sizes, num_hidden_layers=8, layer_types=kinds, sliding_window=3
        )
        self.gemma = transformers.Gemma3ForCausalLM(config)
        self.comprehension = nn.ModuleList([Block() for _ in range(6)])
        self.appended, self.by_name = nn.ModuleList(), nn.ModuleDict()
        for number in range(7):
            self.appended.append(Block(is_global=number == 4))
        self.sequential = nn.Sequential(*(Block() for _ in range(5)))
        for number in range(5):
            self.by_name[str(number)] = Block()
        self.wrapped = nn.ModuleList([Block(use_rope=int(i != 3)) for i in range(5)])
        for number, block in enumerate(self.wrapped):
            self.wrapped[number] = block
        for number in range(3):
            setattr(self, f"loose{number}", Block())
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, 0.0, "gelu")
        self.encoder = nn.TransformerEncoder(layer, 6, enable_nested_tensor=False)

    def forward(self, tokens):
        x = self.gemma(tokens).logits
        for number in range(len(self.wrapped)):
            x = self.wrapped[number](x)
        for number in range(3):
            x = getattr(self, f"loose{number}")(x)
        for number in range(6):
            x = self.comprehension[number](x)
        for number, block in enumerate(self.appended):
            x, _ = block(x, number)
        for block in self.by_name.values():
            x = block(x)
        return self.encoder(self.sequential(x))


model = Model()
model.load_state_dict(model.state_dict() | {"appended.6.inner.weight": torch.ones(1)})
model(torch.randint(1, WIDTH, (2, 8))).pow(3).sum().backward()
stacks = ["comprehension", "appended", "sequential", "by_name", "wrapped", "encoder.layers"]
built = {
    path: [name for name, _ in model.get_submodule(path).named_children()]
    for path in [*stacks, "gemma.model.layers"]
}
built |= {"experts": len(model.appended[0].experts), "allocated": len(ALLOCATED)}
Path("built.json").write_text(json.dumps(built | {"places": sorted(PLACES)}))
