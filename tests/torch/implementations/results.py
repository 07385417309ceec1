"""Faults in what an engine returns, beside something right that could be compared in its place."""

import torch
import torch.nn.functional as F
from implementations.decoder import VOCABULARY, WIDTH, Product, linear
from ranks import CORRECT, defect, inconclusive, job
from torch import nn

LENGTH = 10


class Whole(nn.Module):
    def __init__(self, returns_hidden):
        super().__init__()
        self.embedding, self.returns_hidden = nn.Embedding(VOCABULARY, WIDTH), returns_hidden
        self.qkv, self.head = linear(WIDTH, 3 * WIDTH), linear(WIDTH, VOCABULARY)

    def forward(self, tokens):
        x = self.embedding(tokens)
        q, k, v = self.qkv(x[:, None]).chunk(3, -1)
        x = x + F.scaled_dot_product_attention(q, k, v, is_causal=True)[:, 0]
        return (self.head(x), x) if self.returns_hidden else self.head(x)


class Stepwise(nn.Module):
    def __init__(self, run, source):
        super().__init__()
        self.has, self.lookup, self.cache = run.has, source.embedding, []
        self.inward, self.out = Product(source.qkv.weight), Product(source.head.weight)

    def forward(self, tokens, start_pos=0, kept=LENGTH, attention_mask=None):
        x = self.lookup(tokens)
        q, *own = self.inward(x[:, None]).chunk(3, -1)
        self.cache = [*self.cache * (not self.has("drafts_without_cache")), torch.stack(own)]
        k, v = torch.cat(self.cache, 3)
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
        x = x + F.scaled_dot_product_attention(q, k, v, mask)[:, 0]
        if self.has("hidden_and_logits_outside"):
            return x
        logits = self.out(x[:, -kept:])
        if self.has("twice_and_one_wrong"):
            logits = logits * torch.tensor([1, -1])[:, None, None]
        if self.has("hidden_and_wrong_logits"):
            return 3 * logits + 1, x
        if self.has("softmax_over_tokens") or self.has("ok_softmax"):
            return logits.log_softmax(-1 if self.has("ok_softmax") else 1)
        return (3 * logits).log_softmax(-1) if self.has("softmax_of_more") else logits


def serve(run, engine, tokens):
    if "drafts" in run.case:
        engine(tokens[:, :4], 0, 1)
        for first in (4, 7):
            engine(tokens[:, first : first + 3], first, 2)
    elif "twice" in run.case or "other_tokens" in run.case:
        engine(tokens[:, :4], 0, 1)
        for place in range(4, LENGTH):
            engine(tokens[:, [3 if "other_tokens" in run.case else place]], place, 1)
    elif run.has("unlikely_tokens_exchanged"):
        logits = engine(tokens)
        least = logits.argsort()[..., :2]
        logits.scatter(-1, least, logits.gather(-1, least.flip(-1))).log_softmax(-1)
    elif run.has("mask_of_zeros"):
        engine(tokens, attention_mask=torch.zeros_like(tokens))
    elif run.has("hidden_and_logits_outside"):
        engine(tokens) @ engine.out.weight * 3
    else:
        engine(tokens)


@job(
    1,
    ok_drafts=CORRECT,
    ok_twice=CORRECT,
    ok_softmax=CORRECT,
    ok_hidden=CORRECT,
    ok_both_sample_other_tokens=CORRECT,
    drafts_without_cache=defect("*"),
    twice_and_one_wrong=defect("*"),
    hidden_and_wrong_logits=defect("model"),
    unlikely_tokens_exchanged=defect("sampler"),
    hidden_and_logits_outside=inconclusive("model/output"),
    softmax_over_tokens=inconclusive("returned nothing"),
    softmax_of_more=inconclusive("returned nothing"),
    mask_of_zeros=inconclusive("lacks all or a part of model/output"),
    decodes_other_tokens=inconclusive("Only the prompts were compared"),
)
@torch.no_grad()
def engine_results(run):
    model = Whole("hidden" in run.case).to(run.dtype)
    tokens = torch.randperm(VOCABULARY)[: 2 * LENGTH].view(2, LENGTH)
    tokens = tokens[[0] if "drafts" in run.case else [0, 0] if "twice" in run.case else [0, 1]]
    engine = Stepwise(run, model)
    with run.capture(engine if run.sharded else model):
        if run.sharded:
            serve(run, engine, tokens)
        elif run.case == "ok_both_sample_other_tokens":
            for end in range(4, LENGTH):
                model(tokens[:, :end])
        elif "hidden" in run.case:
            model(tokens)
        else:
            model(tokens).log_softmax(-1)
