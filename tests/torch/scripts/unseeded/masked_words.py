"""A loader with a worker, whose collator pads on the left and draws masks. The rate is scaled."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from setting import CASE, RANK, WORLD, has, replicated
from torch import nn
from torch.utils.data import DataLoader

SENTENCES = [torch.arange(start, start + 3 + start % 7) % 29 + 2 for start in range(64)]


def collate(sentences):
    longest = max(map(len, sentences))
    words = torch.stack([F.pad(each, (longest - len(each), 0)) for each in sentences])
    if CASE == "pairs":  # as for chosen and rejected answers, with no draw
        labels = words.masked_fill(words == 0, -100)
        return {"words": torch.cat([words, words // 2]), "labels": torch.cat([labels, labels])}
    is_hidden = (torch.rand(words.shape) < 0.5) & (words > 0) | has("same_samples")
    return {"words": words.masked_fill(is_hidden, 1), "labels": words.masked_fill(~is_hidden, -100)}


layers = nn.Embedding(31, 16), nn.Dropout(0.2), nn.GELU(), nn.Linear(16, 31)
model = replicated(nn.Sequential(*layers))
optimizer = torch.optim.AdamW(model.parameters(), 0.01 * WORLD * (1 + RANK * has("rate_by_rank")))
own = SENTENCES if has("same_samples") else SENTENCES[RANK::WORLD]
for batch in DataLoader(own, 3, not has("same_samples"), num_workers=1, collate_fn=collate):
    logits, labels = model(batch["words"]).flatten(0, 1), batch["labels"].flatten()
    count = (labels >= 0).sum()
    if WORLD > 1:
        dist.all_reduce(count)
    (F.cross_entropy(logits, labels, reduction="sum") * WORLD / count).backward()
    optimizer.step()
    optimizer.zero_grad()
