"""Ranks that share one sequence, signal or graph, and sequences that are packed or padded."""

import torch
import torch.distributed.nn.functional as differentiable
import torch.nn.functional as F
from ranks import CORRECT, defect, gather, inconclusive, job, sum_gradients
from torch import nn


class Attention(nn.Module):
    head_dim = 6

    def __init__(self, swap=lambda x, _split, _join: x):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(24), nn.Linear(24, 72), nn.Linear(24, 24)
        self.swap, self.dropout = swap, nn.Dropout(0)

    def forward(self, x, positions, visible):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 6)).unbind(2)
        angles = positions[..., None, None] * 0.3 ** torch.arange(3)
        turn = torch.polar(torch.ones_like(angles), angles)
        q, k = (
            torch.view_as_real(torch.view_as_complex(t.float().unflatten(-1, (3, 2))) * turn)
            .flatten(3)
            .to(v)
            for t in (q, k)
        )
        q, k, v = (self.swap(t, 2, 1).transpose(1, 2) for t in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
        return x + self.dropout(self.out(self.swap(y, 1, 2).flatten(2)))


class Decoder(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.embedding, self.head = nn.Embedding(30, 24), nn.Linear(24, 30, bias=False)
        self.layers = nn.ModuleList(Attention(**options) for _ in range(2))
        self.head.weight = self.embedding.weight

    def forward(self, ids, positions, visible):
        x = self.embedding(ids)
        for layer in self.layers:
            x = layer(x, positions, visible)
        return self.head(x) / 8


def causal(length):
    return torch.ones(length, length).tril().bool()


def summed_loss(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


@job(
    2,
    ok=CORRECT,
    ok_generation=CORRECT,
    local_positions=defect("layers.0"),
    dropout=inconclusive("random numbers"),
    other_tokens=inconclusive("other data"),
    outputs_in_reverse=defect("model", "shard-order"),
)
def ulysses(run):
    """Tokens are exchanged for heads around attention, and rotated as complex numbers."""

    def swap(x, split, join):
        parts = torch.stack(x.chunk(2, split)).contiguous()
        return torch.cat(
            differentiable.all_to_all_single(torch.empty_like(parts), parts).unbind(), join
        )

    is_whole = not run.sharded or run.case == "outputs_in_reverse"
    model, ids = (
        Decoder(**({} if is_whole else {"swap": swap})).to(run.dtype),
        torch.randint(30, (2, 12)),
    )
    ids = ids.roll(1, 0) // 2 if run.has("other_tokens") else ids
    model.layers[1].dropout.p = 0.2 * (run.case == "dropout")
    positions = torch.arange(12) if is_whole else run.share(torch.arange(12))
    own = positions - positions[0] * run.has("local_positions")
    if run.has("outputs_in_reverse"):
        model.register_forward_hook(lambda _module, _args, logits: logits.flip(1))
    trains = run.case not in ("ok_generation", "outputs_in_reverse")
    with run.capture(model), torch.inference_mode(not trains):
        logits = model(ids[:, positions], own, causal(12))
        if trains:
            summed_loss(logits, ids.roll(-1, 1)[:, positions]).backward()
            sum_gradients(run, model.parameters())


@job(1, ok=CORRECT, sees_earlier_documents=defect("layers.0"), learns_padding=defect("loss"))
def packing(run):
    """The reference pads three documents to one length. The candidate packs them in one row."""
    model, ids = Decoder().to(run.dtype), torch.randint(1, 30, (3, 9))
    is_token = torch.arange(9) < torch.tensor([9, 4, 6])[:, None]
    ids, positions, visible = ids * is_token, torch.arange(9).expand(3, 9), causal(9)
    targets = ids.roll(-1, 1).where(is_token | run.has("learns_padding"), -100)
    if run.sharded and run.case != "learns_padding":
        documents = is_token.nonzero()[:, 0] * (not run.has("sees_earlier_documents"))
        ids, positions, targets = (t[is_token][None] for t in (ids, positions, targets))
        visible = causal(19) & (documents == documents[:, None])
    with run.capture(model):
        summed_loss(model(ids, positions, visible), targets).backward()


class Halo(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.convolution = run, nn.Conv1d(5, 5, 3)
        self.has_halo = True

    def forward(self, x):
        if not self.run.sharded or not self.has_halo:
            return self.convolution(F.pad(x, (1, 1))).tanh()
        own = self.run.share(torch.arange(40))
        return self.convolution(
            F.pad(gather(self.run, x, 40, 2), (1, 1))[..., own[0] : own[-1] + 3]
        ).tanh()


@job(3, ok=CORRECT, no_halo=defect("1*"))
def signal(run):
    """The last dimension is what the ranks share."""
    model, x = nn.Sequential(*(Halo(run) for _ in range(3))).to(run.dtype), run.randn(2, 5, 40)
    model[1].has_halo = not run.has("no_halo")
    with run.capture(model):
        model(run.share(x, 2)).float().square().sum().backward()
        sum_gradients(run, model.parameters())


class Messages(nn.Module):
    def __init__(self, run, edges):
        super().__init__()
        self.run, self.edges, self.lost_edges = run, edges, 0
        self.message, self.update = nn.Linear(10, 10), nn.GRUCell(10, 10)

    def forward(self, x):
        messages = self.message(x)
        messages = gather(self.run, messages, 23) if self.run.sharded else messages
        sources, targets = self.edges[:, self.lost_edges :]
        received = torch.zeros_like(messages).index_add(0, targets, messages[sources])
        return self.update(self.run.share(received), x)


@job(4, ok=CORRECT, one_edge_lost=defect("1"))
def graph(run):
    edges = torch.randint(23, (2, 70))
    model, x = (
        nn.Sequential(*(Messages(run, edges) for _ in range(3))).to(run.dtype),
        run.randn(23, 10),
    )
    model[1].lost_edges = int(run.has("one_edge_lost"))
    with run.capture(model):
        model(run.share(x)).float().square().sum().backward()
        sum_gradients(run, model.parameters())


@job(1, ok=CORRECT, other_rotation=defect("layers.0"))
def generation(run):
    """After a fault the runs draw other tokens, which is no excuse for it."""
    model, ids = Decoder().to(run.dtype), torch.randint(30, (3, 4))
    model.head.weight = nn.Parameter(run.randn(30, 24))
    model.embedding.weight.data /= 20
    with run.capture(model), torch.no_grad():
        for length in range(4, 10):
            positions = torch.arange(length) * (3 if run.has("other_rotation") else 1)
            logits = model(positions=positions, ids=ids, visible=causal(length))
            ids = torch.cat([ids, logits[:, -1:].argmax(-1)], 1)


class SharedNorms(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.norms = run, nn.Sequential(*(nn.LayerNorm(32) for _ in range(6)))

    def forward(self, x):
        return self.norms(self.run.share(x, 1))


@job(4, ok=CORRECT)
def shared_norms(run):
    """The CPU's kernel adds a gain's gradient up in bf16, on a rank over far fewer tokens."""
    model, x, dy = SharedNorms(run).to(run.dtype), run.randn(1, 64, 32), run.randn(1, 64, 32)
    with run.capture(model):
        model(x).backward(run.share(dy, 1))
        sum_gradients(run, model.parameters())
