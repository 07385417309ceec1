"""Ranks with unequal parts of the batch, and the ways in which they share the optimizer."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from ranks import CORRECT, defect, gather, inconclusive, job, sum_gradients
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel


def perceptron(run):
    layers = [nn.Linear(12, 30), nn.LayerNorm(30), nn.GELU(), nn.Linear(30, 30), nn.LayerNorm(30)]
    return nn.Sequential(*layers, nn.Linear(30, 5)).to(run.dtype)


def classify(run, model, x, y, divisor):
    loss = F.cross_entropy(model(run.share(x)).float(), run.share(y), reduction="sum")
    (loss / divisor).backward()


@job(
    3,
    ok=CORRECT,
    mean_of_means=defect("loss", "token-weights"),
    local_batch_norm=defect("4"),
    other_images=inconclusive("other data"),
    batch_not_divided=inconclusive("3.0 times as much data"),
)
def convolutions(run):
    norm = nn.BatchNorm2d(6) if run.case == "local_batch_norm" else nn.GroupNorm(2, 6)
    layers = [nn.Conv2d(3, 8, 3), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Conv2d(8, 6, 3), norm]
    model = nn.Sequential(*layers, nn.SiLU(), nn.Flatten(), nn.Linear(150, 4)).to(run.dtype)
    x, y = run.randn(7, 3, 16, 16), torch.randint(4, (7,))
    x = run.randn(7, 3, 16, 16) if run.has("other_images") else x
    if run.has("batch_not_divided"):
        x, y = torch.cat([x, run.randn(14, 3, 16, 16)]), y.repeat(3)
    with run.capture(model):
        classify(run, model, x, y, 3 * len(run.share(y)) if run.has("mean_of_means") else 7)
        sum_gradients(run, model.parameters())


@job(
    3,
    ok=CORRECT,
    rate_on_a_rank=defect("optimizer", "wrong-update"),
    next_ranks_gradient=defect("*"),
    not_gathered=defect("optimizer"),
)
def flat_zero(run):
    """Each rank's Adam has a third of one flat, padded fp32 buffer."""
    model, x, y = perceptron(run), run.randn(8, 12), torch.randint(5, (8,))
    sizes = [p.numel() for p in model.parameters()]

    def flat(tensors):
        return F.pad(
            torch.cat([t.detach().float().flatten() for t in tensors]), (0, -sum(sizes) % 3)
        )

    own = nn.Parameter(run.share(flat(model.parameters())).clone())
    rate = 1e-2 * (1.001 if run.has("rate_on_a_rank") and run.rank == 2 else 1)
    optimizer = torch.optim.Adam([own] if run.sharded else model.parameters(), rate)
    with run.capture(model):
        for _ in range(3):
            model.zero_grad()
            classify(run, model, x, y, 8)
            if not run.sharded:
                optimizer.step()
                continue
            gradients = flat(p.grad for p in model.parameters())
            own.grad = torch.empty_like(own)
            dist.reduce_scatter_tensor(
                own.grad, gradients.roll(len(own) * run.has("next_ranks_gradient"))
            )
            optimizer.step()
            whole = flat(model.parameters())
            if run.has("not_gathered"):
                run.share(whole).copy_(own.detach())
            else:
                dist.all_gather_into_tensor(whole, own.detach())
            for parameter, values in zip(
                model.parameters(), whole[: sum(sizes)].split(sizes), strict=True
            ):
                parameter.data.copy_(values.view_as(parameter))


@job(
    2,
    ok=CORRECT,
    ok_fsdp1=CORRECT,
    ok_fsdp1_original=CORRECT,
    ok_redundancy=CORRECT,
    ok_scaler=CORRECT | {"dtype": "float32"},
    compressed={
        "verdicts": ["precision-loss"],
        "cause": "low-precision-reduction",
        "dtype": "float32",
    },
    clipped_harder=defect("clip"),
)
def wrappers(run):
    model, x, y = perceptron(run), run.randn(8, 12), torch.randint(5, (8,))
    if run.sharded and "fsdp1" in run.case:
        options = {"device_id": torch.device("cpu"), "use_orig_params": "original" in run.case}
        model[3] = FullyShardedDataParallel(model[3], **options)
        model = FullyShardedDataParallel(model, **options)
    elif run.sharded:
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
        hook = (
            default_hooks.fp16_compress_hook
            if run.has("compressed")
            else default_hooks.allreduce_hook
        )
        model.register_comm_hook(None, hook)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2, foreach=run.sharded)
    if run.has("ok_redundancy"):
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=1e-2)
    scaler = torch.amp.GradScaler("cpu", 256, enabled=run.has("ok_scaler"))
    clip = getattr(
        model, "clip_grad_norm_", lambda most: nn.utils.clip_grad_norm_(model.parameters(), most)
    )
    with run.capture(model):
        for _ in range(2):
            scaler.scale(F.cross_entropy(model(run.share(x)).float(), run.share(y))).backward()
            scaler.unscale_(optimizer)
            clip(0.4 if run.has("clipped_harder") else 0.5)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()


@job(2, ok=CORRECT, clipped_first=defect("clip", "missing-reduction", says="before they are"))
def flat_reduction(run):
    model, x, y = perceptron(run), run.randn(8, 12), torch.randint(5, (8,))
    parameters = list(model.parameters())
    optimizer = torch.optim.SGD(parameters, 0.1)
    with run.capture(model):
        F.cross_entropy(model(run.share(x)).float(), run.share(y)).backward()
        if run.has("clipped_first"):
            nn.utils.clip_grad_norm_(parameters, 0.1)
        if run.sharded:
            flat = torch.cat([each.grad.flatten() for each in parameters]) / run.world
            dist.all_reduce(flat)
            parts = flat.split([each.numel() for each in parameters])
            for each, part in zip(parameters, parts, strict=True):
                each.grad.copy_(part.view_as(each))
        if not run.has("clipped_first"):
            nn.utils.clip_grad_norm_(parameters, 0.1)
        optimizer.step()


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.Linear(10, 24), nn.Tanh(), nn.Linear(24, 16))
        self.right = nn.Sequential(nn.Linear(14, 24), nn.Tanh(), nn.Linear(24, 16))

    def forward(self, a, b):
        return F.normalize(self.left(a)), F.normalize(self.right(b))


@job(3, ok=CORRECT, local_negatives=defect("loss"), gathered_without_gradient=defect("loss"))
def contrastive(run):
    model, a, b = Towers().to(run.dtype), run.randn(10, 10), run.randn(10, 14)
    with run.capture(model):
        left, right = model(run.share(a), run.share(b))
        targets = run.share(torch.arange(10))
        if run.has("local_negatives"):
            targets = targets - targets[0]
        elif run.has("gathered_without_gradient"):
            right = gather(run, right.detach(), 10).index_copy(0, targets, right)
        elif run.sharded:
            right = gather(run, right, 10)
        (F.cross_entropy(5 * (left @ right.T).float(), targets, reduction="sum") / 10).backward()
        sum_gradients(run, model.parameters())


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.EmbeddingBag(40, 8, mode="mean")
        self.top = nn.Sequential(nn.Linear(8, 20), nn.ReLU(), nn.Linear(20, 1))

    def forward(self, bags):
        return self.top(self.items(bags))


@job(
    2,
    ok=CORRECT,
    averaged=defect("loss", "wrong-scale"),
    table_not_summed=defect("items", "missing-reduction"),
)
def recommender(run):
    """One logit for each sample, and gradient descent with no optimizer."""
    model, bags, clicks = (
        Recommender().to(run.dtype),
        torch.randint(40, (9, 4)),
        torch.rand(9, 1).round(),
    )
    with run.capture(model):
        for _ in range(2):
            logits = model(run.share(bags)).float()
            loss = F.binary_cross_entropy_with_logits(logits, run.share(clicks), reduction="sum")
            (loss / (18 if run.has("averaged") else 9)).backward()
            sum_gradients(run, (model.top if run.has("table_not_summed") else model).parameters())
            for parameter in model.parameters():
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None


@job(
    3,
    ok=CORRECT,
    summed=defect("loss", "wrong-scale"),
    doubled_gradient=defect("top.0", "wrong-scale"),
    mean_of_means=defect("loss", "token-weights"),
)
def one_logit(run):
    """Behind such a head, each row of a gradient is a multiple of every other."""
    model, bags = Recommender().to(run.dtype), torch.randint(40, (14, 4))
    clicks = torch.rand(14, 1).round()
    if run.has("doubled_gradient"):
        model.top[0].weight.register_hook(lambda gradient: 2 * gradient)
    with run.capture(model):
        logits = model(run.share(bags)).float()
        loss = F.binary_cross_entropy_with_logits(logits, run.share(clicks), reduction="sum")
        (loss / len(logits) if run.has("mean_of_means") else loss * run.world / 14).backward()
        sum_gradients(run, model.parameters())
        for parameter in () if run.has("summed") else model.parameters():
            parameter.grad /= run.world
