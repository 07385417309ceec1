"""Steps on two ranks of the device, against one process on the CPU."""

import threading
from functools import partial

import pytest
import torch
import torch.distributed as dist
from comparing import (
    BF16,
    FP16,
    FP32,
    assert_correct,
    assert_defect,
    cases,
    checked,
    loss_of,
    on_cpu,
    on_device,
)
from forks import RANKS, on_ranks, run_forked
from models import ConvNet, Recurrent, Transformer, images
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from training import train

SYNC_NORM = [
    f"batch_norm_{part}"
    for part in ("stats", "gather_stats_with_counts", "elemt", "backward_reduce", "backward_elemt")
]


def share(tensor):
    return tensor.chunk(RANKS)[dist.get_rank()]


def capture_both(make, batch, whole, sharded, reaches=(), dtype=BF16):
    run_forked(lambda: on_cpu(make, *batch, step=whole, dtype=dtype))
    on_ranks(lambda: on_device(make, *batch, step=sharded, reaches=reaches, dtype=dtype))


def mlp():
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 4))


def plain_step(model, x):
    loss_of(model(x)).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def capture_reduced_by(reduce):
    def step(model, x):
        loss_of(model(share(x))).backward()
        reduce([weight.grad for weight in model.parameters()])
        torch.optim.SGD(model.parameters(), 0.1).step()

    capture_both(mlp, [torch.randn(8, 8)], plain_step, step)


def blocking(gradients):
    for gradient in gradients:
        assert dist.all_reduce(gradient, dist.ReduceOp.AVG) is None


def asynchronous(gradients):
    works = [dist.all_reduce(gradient, async_op=True) for gradient in gradients]
    for work, gradient in zip(works, gradients, strict=True):
        work.wait()
        gradient.div_(RANKS)


def coalesced(gradients):
    with dist._coalescing_manager():
        for gradient in gradients:
            dist.all_reduce(gradient, dist.ReduceOp.AVG)


def scattered_and_gathered(gradients, async_op=False):
    def finish(work):
        return work.wait() if async_op else None

    for gradient in gradients:
        part = gradient.new_empty(gradient.numel() // RANKS)
        flat = gradient.view(-1)
        finish(dist.reduce_scatter_tensor(part, flat, dist.ReduceOp.AVG, async_op=async_op))
        finish(dist.all_gather_into_tensor(flat, part, async_op=async_op))


def all_to_all(gradients):
    for gradient in gradients:
        both = gradient.new_empty(RANKS, *gradient.shape)
        dist.all_to_all_single(both, torch.stack([gradient] * RANKS))
        gradient.copy_(both.mean(0))


def premultiplied(gradients, as_tensor):
    for gradient in gradients:
        factor = gradient.new_full((1,), 1 / RANKS) if as_tensor else 1 / RANKS
        dist.all_reduce(gradient, dist._make_nccl_premul_sum(factor))


def exchanged(gradients, batched):
    """Tensors of one size go together, as in a pipeline, so a freed one's memory is soon taken."""
    peer, others = 1 - dist.get_rank(), [torch.empty_like(gradient) for gradient in gradients]
    calls = [(dist.isend, t) for t in gradients] + [(dist.irecv, t) for t in others]
    if batched:
        works = dist.batch_isend_irecv([dist.P2POp(call, t, peer) for call, t in calls])
    else:
        works = [call(t, peer) for call, t in calls]
    for work in works:
        work.wait()
    for gradient, other in zip(gradients, others, strict=True):
        gradient.add_(other).div_(RANKS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "reduce",
    cases(
        blocking=blocking,
        asynchronous=asynchronous,
        coalesced=coalesced,
        reduce_scatter=scattered_and_gathered,
        asynchronous_reduce_scatter=partial(scattered_and_gathered, async_op=True),
        all_to_all=all_to_all,
        premul_sum=partial(premultiplied, as_tensor=False),
        premul_sum_by_a_tensor=partial(premultiplied, as_tensor=True),
        isend_irecv=partial(exchanged, batched=False),
        batch_isend_irecv=partial(exchanged, batched=True),
    ),
)
def test_averaging_gradients(reduce):
    capture_reduced_by(reduce)
    assert_correct()


def test_an_all_reduce_on_the_backward_thread():
    def reduce(weight):
        assert threading.current_thread() is not threading.main_thread()
        dist.all_reduce(weight.grad, dist.ReduceOp.AVG)

    def step(model, x):
        for weight in model.parameters():
            weight.register_post_accumulate_grad_hook(reduce)
        plain_step(model, share(x))

    capture_both(mlp, [torch.randn(8, 8)], plain_step, step)
    assert_correct()


def data_parallel(model, *batch, **options):
    train(DistributedDataParallel(model), *map(share, batch), **options)


def unpadded_tokens():
    """With padding, the mean of the ranks' losses would not be the batch's."""
    return [torch.randint(1, 24, (4, 8))]


@pytest.mark.parametrize(
    ("make", "dtype", "options"),
    [
        pytest.param(Transformer, BF16, {"clip": 0.1, "fused": True}, id="transformer"),
        pytest.param(partial(Recurrent, nn.LSTM), FP32, {}, id="lstm"),
    ],
)
def test_distributed_data_parallel(make, dtype, options):
    steps = partial(train, **options), partial(data_parallel, **options)
    capture_both(make, unpadded_tokens(), *steps, dtype=dtype)
    assert_correct()


@pytest.mark.parametrize(
    ("norm", "dtype", "options"),
    [
        pytest.param({}, FP32, {"autocast": FP16}, id="defaults"),
        pytest.param({"affine": False, "momentum": None}, BF16, {}, id="no-weights"),
        pytest.param({"track_running_stats": False, "eps": 1e-3}, FP32, {}, id="no-statistics"),
    ],
)
def test_sync_batch_norm(norm, dtype, options):
    make = partial(ConvNet, partial(nn.SyncBatchNorm, **norm))
    steps = partial(train, **options), partial(data_parallel, **options)
    capture_both(make, images(), *steps, reaches=SYNC_NORM, dtype=dtype)
    assert_correct()


def test_batch_norm_that_is_not_synchronised_is_a_defect():
    capture_both(ConvNet, images(), train, data_parallel, dtype=FP32)
    assert_defect("norm")


def test_a_missing_all_reduce_is_a_defect():
    capture_reduced_by(lambda gradients: blocking(gradients[1:]))
    assert_defect("0", "missing-reduction")


def test_a_sum_for_a_mean_is_a_defect():
    capture_reduced_by(lambda gradients: [dist.all_reduce(gradient) for gradient in gradients])
    assert_defect(cause="wrong-scale")


def test_an_all_reduce_that_is_not_waited_for_never_passes():
    """The twins are right, since a capture waits for its own collectives. Real values are not."""

    def reduce(gradients):
        blocking(gradients[1:])
        dist.all_reduce(gradients[0], dist.ReduceOp.AVG, async_op=True)

    capture_reduced_by(reduce)
    checked("defect", "precision-loss")
