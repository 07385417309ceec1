"""Three tiny models, each of which returns its loss, and a batch for each."""

import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence
from torch.utils.checkpoint import checkpoint

VOCABULARY, WIDTH, HEADS, PADDING = 24, 16, 2, 0
LENGTHS = [7, 6, 4, 3]


def padded_tokens():
    tokens = torch.randint(1, VOCABULARY, (4, 8), generator=torch.Generator().manual_seed(1))
    return tokens.where(torch.arange(8) <= torch.tensor(LENGTHS)[:, None], PADDING)


def images():
    generator = torch.Generator().manual_seed(1)
    return torch.randn(4, 3, 8, 8, generator=generator), torch.tensor([0, 1, 2, 3])


def next_token_loss(logits, tokens):
    targets = tokens[:, 1:].flatten()
    return F.cross_entropy(logits.float().flatten(0, 1), targets, ignore_index=PADDING)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(WIDTH, 1e-6), nn.LayerNorm(WIDTH)
        self.qkv, self.out = nn.Linear(WIDTH, 3 * WIDTH, bias=False), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.options = {}

    def forward(self, x, mask):
        q, k, v = self.qkv(self.norm1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        options = {"attn_mask": mask, "is_causal": mask is None} | self.options
        mixed = F.scaled_dot_product_attention(q, k, v, **options)
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class Transformer(nn.Module):
    def __init__(self, masks_padding=True, reentrant=None):
        """`reentrant` is the kind of checkpointing, if any."""
        super().__init__()
        self.masks_padding, self.reentrant = masks_padding, reentrant
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.block, self.head = Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x, mask = self.embedding(tokens[:, :-1]), None
        if self.masks_padding:
            mask = (tokens[:, None, None, :-1] != PADDING).expand(-1, 1, x.shape[1], -1).tril()
        if self.reentrant is None:
            x = self.block(x, mask)
        else:
            x = checkpoint(self.block, x, mask, use_reentrant=self.reentrant)
        return next_token_loss(self.head(x), tokens)


class ConvNet(nn.Module):
    def __init__(self, norm=nn.BatchNorm2d):
        super().__init__()
        self.stem, self.norm = nn.Conv2d(3, 8, 3, padding=1, bias=False), norm(8)
        self.depthwise = nn.Conv2d(8, 8, 3, padding=1, groups=8)
        self.head = nn.Linear(8, 5)

    def forward(self, x, labels):
        x = F.max_pool2d(F.relu(self.norm(self.stem(x))), 2)
        x = F.adaptive_avg_pool2d(F.silu(self.depthwise(x)), 1)
        return F.cross_entropy(self.head(x.flatten(1)).float(), labels)


class Recurrent(nn.Module):
    def __init__(self, kind, packs=False):
        super().__init__()
        self.packs = packs
        self.embedding = nn.Embedding(VOCABULARY, WIDTH)
        self.rnn, self.head = kind(WIDTH, 8, 2, batch_first=True), nn.Linear(8, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens[:, :-1])
        if self.packs:
            x = pack_padded_sequence(x, LENGTHS, batch_first=True)
        y = self.rnn(x)[0]
        y = pad_packed_sequence(y, batch_first=True)[0] if self.packs else y
        return next_token_loss(self.head(y), tokens)
