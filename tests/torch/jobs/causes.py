"""Faults in the loss, the gradients' sums, the loading of weights and the optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import CORRECT, SumBackward, SumForward, defect, inconclusive, job, sum_gradients
from torch import nn
from torch.distributed.device_mesh import init_device_mesh

SECRET = 173  # a token id, which no report may hold


class BareNorm(nn.Module):
    """Nothing of it is called eps."""

    def __init__(self, small):
        super().__init__()
        self.small = [small]

    def forward(self, x):
        return x * (x.square().mean(-1, keepdim=True) + self.small[0]).rsqrt()


class Tagger(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.words, self.hidden = nn.Embedding(200, 12), nn.Linear(12, 30)
        self.act = nn.LeakyReLU(0.3 if run.has("other_slope") else 0.1)
        self.norm, self.head = (
            BareNorm(0.04 if run.has("other_epsilon") else 0.01),
            nn.Linear(30, 200),
        )

    def forward(self, ids):
        return self.head(self.norm(self.act(self.hidden(self.words(ids)))))


def tagged(sequences):
    """Later sequences have more targets."""
    ids = torch.randint(200, (sequences, 7))
    ids[:, 5] = SECRET
    targets = ids.roll(-1, 1)
    return ids, targets.masked_fill(
        torch.arange(7) + torch.arange(sequences)[:, None] // 2 < 4, -100
    )


def summed_loss(logits, targets):
    return F.cross_entropy(logits.float().flatten(0, 1), targets.flatten(), reduction="sum")


def reduce_after_pass(run, model, is_last):
    for name, parameter in model.named_parameters():
        is_odd = name == "hidden.weight"
        if is_last or (is_odd and run.has("reduced_every_pass")):
            sum_gradients(run, [parameter])
        elif is_odd and run.has("overwritten"):
            parameter.grad = None
        elif is_odd and run.has("running_sum_halved"):
            parameter.grad /= 2


@job(
    2,
    ok=CORRECT,
    mean_of_means=defect(
        "loss", "token-weights", says="0.75 for the 12 tokens of micro-batch 2 of rank 1"
    ),
    both_in_pieces_mean_of_means=defect("loss", "token-weights"),
    loss_scaled=defect("loss", "wrong-scale", says="1.15"),
    other_targets=defect("loss", "inputs-differ", says="other targets"),
    padding_counted=defect("loss", "inputs-differ", says="that the reference's ignores"),
    token_ignored=defect("loss", "inputs-differ", says="ignores 8 tokens"),
    smoothed_labels=defect("loss", unnamed=True),
    overwritten=defect("hidden", "dropped-terms", says="micro-batch 1"),
    reduced_every_pass=defect("hidden", "double-count", says="micro-batch 1 added counts 2 times"),
    running_sum_halved=defect("hidden", "wrong-scale", says="0.5 times"),
    not_cleared=defect("hidden", "double-count", says="the step before"),
    rows_lost=defect("hidden", "dropped-terms", rows="rows 20 to 29"),
    rows_doubled=defect("hidden", "wrong-scale", rows="rows 20 to 29"),
    gradient_bent=defect("hidden", unnamed=True),
    secret_row_lost=defect("words", rows="1 of 200 rows"),
    other_epsilon=defect("norm", "wrong-epsilon", says="0.04, and the reference's with 0.01"),
    other_slope=defect("act", "inputs-differ", says="negative_slope is 0.3"),
    batch_not_divided=inconclusive("2.0 times as much data"),
)
def tagging(run):
    """Two ranks, each with two micro-batches."""
    model, (ids, targets) = Tagger(run).to(run.dtype), tagged(8)
    total, pieces = int((targets >= 0).sum()), 2 if run.sharded else 1
    if "both_in_pieces" in run.case:
        pieces = 2 if run.sharded else 4
    if run.has("batch_not_divided"):
        ids, targets = (torch.cat(pair) for pair in zip((ids, targets), tagged(8), strict=True))
    if run.has("other_targets"):
        targets = targets.where(targets != SECRET, 3)
    if run.has("padding_counted"):
        targets = targets.clamp(min=0)
    if run.has("token_ignored"):
        targets[:, 4] = -100
    changes = {"rows_lost": 0, "rows_doubled": 2}
    if run.sharded and run.case in changes:
        factors = torch.where(torch.arange(30)[:, None] >= 20, changes[run.case], 1)
        model.hidden.weight.register_hook(lambda gradient: gradient * factors)
    if run.has("gradient_bent"):
        model.hidden.weight.register_hook(lambda gradient: (20 * gradient).tanh() / 20)
    if run.has("secret_row_lost"):
        model.words.weight.register_hook(lambda g: g.index_fill(0, torch.tensor(SECRET), 0))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with run.capture(model):
        for _ in range(2):
            batches = zip(
                run.share(ids).chunk(pieces), run.share(targets).chunk(pieces), strict=True
            )
            for number, (x, y) in enumerate(batches):
                is_mean = run.sharded and "mean_of_means" in run.case
                logits = model(x)
                loss = summed_loss(logits, y) / (4 * int((y >= 0).sum()) if is_mean else total)
                if run.has("smoothed_labels"):
                    loss = loss - 0.001 * logits.float().log_softmax(-1)[y >= 0].mean(-1).sum()
                (loss * (1.15 if run.has("loss_scaled") else 1)).backward()
                reduce_after_pass(run, model, number + 1 == pieces)
            optimizer.step()
            stale = model.hidden.weight.grad
            optimizer.zero_grad()
            model.hidden.weight.grad = stale if run.has("not_cleared") else None


class Pair(nn.Module):
    def __init__(self, run):
        super().__init__()
        self.run, self.up, self.down = run, nn.Linear(10, 24, False), nn.Linear(24, 10, False)
        self.mix, self.gain, self.group = nn.Linear(10, 10), nn.LayerNorm(10), None

    def forward(self, x):
        if self.group is None:
            return self.gain(x + self.mix(self.down(self.up(x).tanh())))
        y = self.down(self.up(SumBackward.apply(x, self.group)).tanh())
        y = self.mix(y if self.run.has("unreduced") else SumForward.apply(y, self.group))
        y = x + y * (0 if self.run.has("branch_lost") else 1)
        y = y.tanh() if self.run.has("bent_with_both_reversed") else y
        return self.gain(y.flip(-1) if self.run.has("columns_reversed") else y)

    def shard(self, mesh):
        run, part, self.group = self.run, mesh["tp"].get_local_rank(), mesh.get_group("tp")
        up = self.up.weight.data.chunk(2)[1 - part if run.has("ranks_exchanged") else part]
        down = self.down.weight.data.chunk(2, 1)[part]
        if run.has("rows_reversed") or "both_reversed" in run.case:
            up = up.flip(0)
        if "both_reversed" in run.case:
            down = down.flip(1)
        self.up.weight, self.down.weight = nn.Parameter(up.clone()), nn.Parameter(down.clone())
        if run.has("transposed"):
            self.mix.weight.data = self.mix.weight.data.T.contiguous()


@job(
    4,
    ok=CORRECT,
    ok_both_reversed=CORRECT,
    unreduced=defect("0*", "missing-reduction", says="the mesh axis tp"),
    gain_unreduced=defect("1.gain", "missing-reduction", says="ranks 0, 2, the mesh axis dp"),
    ranks_exchanged=defect("0*", "shard-order", says="0.up.weight lie on ranks 1, 0"),
    rows_reversed=defect("0*", "shard-order", says="0.up.weight has the right values"),
    transposed=defect("0.mix", "shard-order", says="0.mix.weight is transposed"),
    branch_lost=defect("0", "dropped-terms", says="0.mix/output is not added"),
    columns_reversed=defect("0", "shard-order", says="in other columns"),
    bent_with_both_reversed=defect("0*", unnamed=True),
)
def two_by_two(run):
    model, x = nn.Sequential(Pair(run), Pair(run)).to(run.dtype), run.randn(12, 10)
    aim = torch.randn(12, 10)
    if run.sharded:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        x, aim = (t.chunk(2)[mesh["dp"].get_local_rank()] for t in (x, aim))
        for pair in model:
            pair.shard(mesh)
    with run.capture(model):
        (model(x).float() - aim).square().sum().backward()
        for name, parameter in model.named_parameters() if run.sharded else ():
            if not (run.has("gain_unreduced") and name == "1.gain.weight"):
                dist.all_reduce(parameter.grad, group=mesh.get_group("dp"))


@job(
    3,
    ok=CORRECT,
    other_rate=defect("optimizer", "wrong-update", says="lr is 0.0101", ranks=[2]),
    other_momentum=defect("optimizer", "wrong-update", says="momentum is 0.8", ranks=[2]),
    state_lost=defect("optimizer", "wrong-update", says="counted 0 steps", ranks=[2]),
    buffer_zeroed=defect("optimizer", "wrong-update", says="momentum_buffer is zero", ranks=[2]),
    left_out=defect("optimizer", "wrong-update", says="did not change", ranks=[2]),
    stepped_further=defect("optimizer", "wrong-update", says="changed 2 times", ranks=[2]),
    other_limit=defect("clip", "wrong-scale"),
)
def updates(run):
    model, (ids, targets) = Tagger(run).to(run.dtype), tagged(6)

    def on_last(case):
        return run.has(case) and run.rank == 2

    parameters = [
        p for p in model.parameters() if not (on_last("left_out") and p is model.hidden.weight)
    ]
    rate, momentum = (
        0.0101 if on_last("other_rate") else 0.01,
        0.8 if on_last("other_momentum") else 0.9,
    )
    optimizer = torch.optim.RMSprop(parameters, rate, eps=1e-3, momentum=momentum)
    with run.capture(model):
        for _ in range(2):
            model.zero_grad()
            summed_loss(model(run.share(ids)), run.share(targets)).backward()
            sum_gradients(run, model.parameters())
            # No operator of this clip changes a gradient in place.
            norm = torch.stack([p.grad.float().norm() for p in model.parameters()]).norm()
            for parameter in model.parameters():
                parameter.grad = parameter.grad * ((2 if run.has("other_limit") else 3) / norm).to(
                    run.dtype
                )
            before = model.hidden.weight.detach().clone()
            optimizer.step()
            if on_last("stepped_further"):
                model.hidden.weight.data += model.hidden.weight.data - before
            if on_last("state_lost"):
                optimizer.state.clear()
            if on_last("buffer_zeroed"):
                optimizer.state[model.head.weight]["momentum_buffer"].zero_()


class BiasedAttention(nn.Module):
    """The true gradient of the keys' bias is zero, so the real one is all noise."""

    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, x):
        return x + (self.q(x) @ self.k(x).mT / 4).softmax(-1) @ self.v(x)


@job(2, ok=CORRECT, early_gradient_larger=defect("0", "wrong-scale"))
def key_biases(run):
    model = nn.Sequential(nn.Linear(16, 16), BiasedAttention(), BiasedAttention()).to(run.dtype)
    x, aim = run.randn(4, 9, 16), torch.randn(4, 9, 16)
    if run.has("early_gradient_larger"):
        model[0].weight.register_hook(lambda gradient: gradient * 1.15)
    with run.capture(model):
        (model(run.share(x)).float() - run.share(aim)).square().sum().backward()
        sum_gradients(run, model.parameters())


@job(1, ok=CORRECT)
def shared_batch(run):
    """Both sides run the same batch, so their layers are compared element by element."""
    model, (ids, targets) = Tagger(run).to(run.dtype), tagged(8)
    if run.sharded:
        model.norm.register_forward_hook(lambda _module, _args, y: y * 3 / 3)
    with run.capture(model):
        summed_loss(model(ids), targets).backward()
