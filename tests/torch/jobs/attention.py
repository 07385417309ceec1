"""Faults between the projections of attention, each beside others that it could be taken for."""

import torch
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, gather, job, sum_gradients
from torch import nn

LENGTH, WIDTH, HEADS, KEY_HEADS, FEATURES = 14, 20, 8, 4, 12


def rotate(x, positions, base=100):
    """Only the first 8 of a head's features turn, with a table that was rounded to x's dtype."""
    angles = positions[:, None] * base ** -(torch.arange(4) / 4)
    cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
    left, right, rest = x.split([4, 4, FEATURES - 8], -1)
    return torch.cat([left * cos - right * sin, right * cos + left * sin, rest], -1)


def plain_attention(q, k, v, visible, scale):
    scores = ((q * scale) @ k.mT).masked_fill(~visible, -torch.inf)
    return scores.softmax(-1) @ v


class GroupedAttention(nn.Module):
    head_dim = FEATURES

    def __init__(self, run):
        super().__init__()
        self.run, self.norm = run, nn.RMSNorm(WIDTH, 1e-5)
        self.q, self.o = (
            nn.Linear(WIDTH, HEADS * FEATURES),
            nn.Linear(HEADS * FEATURES, WIDTH, False),
        )
        self.k, self.v = (nn.Linear(WIDTH, KEY_HEADS * FEATURES, False) for _ in range(2))

    def heads(self, x):
        return (
            f(x).unflatten(-1, (-1, FEATURES)).transpose(1, 2) for f in (self.q, self.k, self.v)
        )

    def attend(self, q, k, v, visible):
        scale = FEATURES**-0.5 * (1.5 if self.run.has("other_scale") else 1)
        k, v = (t.repeat_interleave(2, 1) for t in (k, v))
        if self.run.has("keys_of_other_heads"):
            k = k.roll(2, 1)
        if self.run.has("other_heads") or self.run.has("plain_other_heads"):
            k, v = k.roll(1, 1), v.roll(1, 1)
        if self.run.sharded and "plain" in self.run.case:
            y = plain_attention(q, k, v, visible, scale)
        else:
            y = F.scaled_dot_product_attention(q, k, v, visible, scale=scale)
        return self.o(y.transpose(1, 2).flatten(2))


def window(queries, keys, size=6):
    behind = queries[:, None] - keys
    return (behind >= 0) & (behind < size)


class HeadsOnRanks(GroupedAttention):
    def shard(self):
        for layer in (self.q, self.k, self.v):
            for name, parameter in layer.named_parameters():
                setattr(layer, name, nn.Parameter(self.run.share(parameter.data).clone()))
        self.o.weight = nn.Parameter(self.run.share(self.o.weight.data, 1).clone())

    def forward(self, x):
        run, positions = self.run, torch.arange(LENGTH)
        q, k, v = self.heads(SumBackward.apply(self.norm(x)) if run.sharded else self.norm(x))
        early = 3 * (run.has("early_keys") or run.has("plain_early_keys")) * run.rank
        base = 300 if run.has("other_base") else 100
        q, k = rotate(q, positions, base), rotate(k, positions - early, base)
        if run.has("bent_values"):
            v = v.tanh()
        if run.has("bent_keys"):
            k = k.tanh()
        size = 5 if run.sharded and "short_window" in run.case else 6
        y = self.attend(q, k, v, window(positions, positions, size))
        return x + (SumForward.apply(y) if run.sharded else y)


def language_model(run, block):
    layers = [nn.Embedding(9, WIDTH), block(run), block(run), nn.Linear(WIDTH, 40)]
    return nn.Sequential(*layers).to(run.dtype)


def summed_loss(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


@job(
    2,
    ok=CORRECT,
    ok_plain=CORRECT,
    early_keys=defect(
        "1", "wrong-positions", says="keys match the reference's, rotated 3 positions further back"
    ),
    plain_early_keys=defect("1", "wrong-positions", says="3 positions further back"),
    other_base=defect("1", "wrong-positions", says="by other angles"),
    short_window=defect(
        "1", "wrong-mask", says="sees keys 1 to 5. In the reference it sees keys 0 to 5"
    ),
    plain_short_window=defect("1", "wrong-mask"),
    other_heads=defect("1", "head-mapping", says="query head 0 reads the values of head 1"),
    plain_other_heads=defect("1", "head-mapping"),
    keys_of_other_heads=defect("1", "head-mapping", says="reads the keys of head 1"),
    other_scale=defect("1", "wrong-scale", says="1.5 times"),
    bent_values=defect("1", unnamed=True),
    bent_keys=defect("1", unnamed=True),
)
def grouped_heads(run):
    """With nine token ids, the first layer has many equal queries, keys and values."""
    model, ids = language_model(run, HeadsOnRanks), torch.randint(9, (2, LENGTH))
    for block in model[1:3] if run.sharded else ():
        block.shard()
    with run.capture(model):
        summed_loss(model(ids), ids.roll(-1, 1)).backward()


class TokensOnRanks(GroupedAttention):
    def forward(self, x):
        run, everywhere = self.run, torch.arange(LENGTH)
        own = run.share(everywhere)
        q, k, v = self.heads(self.norm(x))
        positions = own - own[0] * run.has("local_positions")
        q, k = rotate(q, positions), rotate(k, positions)
        if run.sharded:
            k, v = (gather(run, t, LENGTH, 2) for t in (k, v))
        if run.has("values_reversed"):
            v = v.flip(2)
        visible = window(own, everywhere, LENGTH)
        if run.has("own_keys_only"):
            visible &= everywhere >= own[0]
        if run.has("sees_everything"):
            visible |= True
        if run.has("keys_of_other_sequence"):
            k, v = (torch.cat([t, t.flip(0)], 2) for t in (k, v))
            visible = visible.repeat(1, 2)
        y = (
            self.ring(q, k, v, visible)
            if run.sharded and "ring" in run.case
            else self.attend(q, k, v, visible)
        )
        return x + (y.flip(1) if run.has("tokens_reversed") else y)

    def ring(self, q, k, v, visible):
        """Each half of the keys has its own kernel, and the results are joined by their weights."""
        k, v = (t.repeat_interleave(2, 1) for t in (k, v))
        results, weights = [], []
        for keys in torch.arange(LENGTH).chunk(2)[: self.run.rank + 1]:
            seen = visible[:, keys]
            results.append(F.scaled_dot_product_attention(q, k[:, :, keys], v[:, :, keys], seen))
            scores = (q @ k[:, :, keys].mT * FEATURES**-0.5).masked_fill(~seen, -torch.inf)
            weights.append(scores.logsumexp(-1, keepdim=True))
        shares = (torch.stack(weights) * (not self.run.has("ring_of_equal_weights"))).softmax(0)
        return self.o((torch.stack(results) * shares).sum(0).transpose(1, 2).flatten(2))


@job(
    2,
    ok_ring=CORRECT,
    ring_of_equal_weights=defect("1", unnamed=True),
    local_positions=defect("1", "wrong-positions", says="7 positions further back"),
    own_keys_only=defect(
        "1", "wrong-mask", says="sees key 7. In the reference it sees keys 0 to 7"
    ),
    sees_everything=defect("1", "wrong-mask", says="sees keys 0 to 13"),
    keys_of_other_sequence=defect("1", "wrong-mask"),
    values_reversed=defect("1", "shard-order", says="keys and its values"),
    tokens_reversed=defect("1", "shard-order", says="each to another token"),
)
def split_tokens(run):
    model, ids = language_model(run, TokensOnRanks), torch.randint(9, (2, LENGTH))
    with run.capture(model):
        summed_loss(model(run.share(ids, 1)), run.share(ids.roll(-1, 1), 1)).backward()
        sum_gradients(run, model.parameters())


class LearnedPositions(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.places = nn.Embedding(50, 8), nn.Embedding(32, 8)
        self.head = nn.Linear(8, 50)

    def forward(self, ids, positions):
        return self.head((self.words(ids) + self.places(positions)).tanh())


@job(
    3,
    ok=CORRECT,
    late=defect("places", "wrong-positions", says="on rank 2 lie 2 positions further on"),
    other_table=defect("places", "inputs-differ"),
)
def learned_positions(run):
    model, ids = LearnedPositions().to(run.dtype), torch.randint(50, (2, 12))
    positions = run.share(torch.arange(12)) + 2 * (run.has("late") and run.rank == 2)
    if run.has("other_table"):
        model.places.weight.data *= 2
    with run.capture(model):
        summed_loss(model(run.share(ids, 1), positions), run.share(ids, 1)).backward()
        sum_gradients(run, model.parameters())
