"""The device itself. The other tests mean little if it is just the CPU under another name."""

import threading

import pytest
import torch
from comparing import cases
from standin import DEVICE, probes

aten = torch.ops.aten


def ones(*shape, dtype=torch.float32):
    return torch.ones(shape, dtype=dtype, device=DEVICE)


def test_backward_has_its_own_thread():
    x, threads = ones(2).requires_grad_(), []
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threads != [threading.get_ident()]


@pytest.mark.parametrize(
    "read",
    cases(
        item=lambda x: x[0].item(),
        int=lambda x: int(x[0]),
        bool=lambda x: bool(x[0]),
        tolist=lambda x: x.tolist(),
        cpu=lambda x: x.cpu(),
        copy=lambda x: torch.empty(3).copy_(x),
        upload=lambda x: torch.tensor([1.0], device=x.device),
        equal=lambda x: x.equal(x),
        nonzero=lambda x: x.nonzero(),
        mask=lambda x: x[x > 0],
    ),
)
def test_the_host_waits_once_for(read):
    x = ones(3)
    with probes.counting(probes.WAITS) as waits:
        read((x + 1).double())
    assert waits.total() == 1


def test_a_copy_that_does_not_block_arrives_at_the_next_wait():
    copy = ones(3).to("cpu", non_blocking=True)
    assert copy.sum() == 0
    torch.standin.synchronize()
    assert copy.sum() == 3


def halves():
    return [ones(1, 1, 8, 8, dtype=torch.float16)] * 3


def doubles():
    return [t.double() for t in halves()]


@pytest.mark.parametrize(
    "call",
    cases(
        two_devices=lambda: ones(2) + torch.ones(2),
        integer_product=lambda: ones(2).long().dot(ones(2).long()),
        flash_fp32=lambda: aten._scaled_dot_product_flash_attention(*[ones(1, 1, 8, 8)] * 3),
        flash_fp64=lambda: aten._scaled_dot_product_flash_attention(*doubles()),
        efficient_fp64=lambda: aten._scaled_dot_product_efficient_attention(*doubles(), None, True),
        cudnn_fp64=lambda: aten._scaled_dot_product_cudnn_attention(*doubles(), None, True),
        softmax_fp64=lambda: aten._softmax(doubles()[0], 0, True),
        mixed_layer_norm=lambda: torch.layer_norm(halves()[0], [8], ones(8)),
    ),
)
def test_it_refuses(call):
    with pytest.raises(RuntimeError):
        call()


def test_recurrent_weights_share_one_buffer():
    lstm = torch.nn.LSTM(3, 4, 2).to(DEVICE)
    in_memory = sorted(lstm.named_parameters(), key=lambda pair: pair[1].data_ptr())
    assert len({weight.untyped_storage().data_ptr() for _, weight in in_memory}) == 1
    assert [name.split("_")[0] for name, _ in in_memory] == ["weight"] * 4 + ["bias"] * 4
