"""Test doubles for the CPU kernels that vLLM's wheel lacks. Import this before vllm.

Like C++, they compute in fp32 and write where no dispatch mode sees it. Their cache keeps keys
transposed, as the real one does, so a wide form cannot rely on its layout. FAULT plants one.
"""

import os
import sys
import types

import torch
import torch.nn.functional as F

os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", VLLM_HOST_IP="127.0.0.1")
os.environ.update(VLLM_TARGET_DEVICE="cpu", VLLM_CPU_OMP_THREADS_BIND="nobind", HF_HUB_OFFLINE="1")
LIBRARY = torch.library.Library("_C", "FRAGMENT")
FAULT = os.environ.get("FAULT")


def kernel(arguments, result="()", is_raw=True):
    def define(function):
        def raw(*given):
            with torch._C._DisableTorchDispatch():
                return function(*given)

        LIBRARY.define(f"{function.__name__}({arguments}) -> {result}")
        LIBRARY.impl(function.__name__, raw if is_raw else function, "CompositeExplicitAutograd")

    return define


@kernel("int[] nodes")
def init_cpu_memory_env(_nodes):
    pass


@kernel(
    "int a, int b, int c, int d, Tensor e, ScalarType f, Tensor g, bool h, int i, str j, bool k, "
    "Tensor? l, str m",
    "Tensor",
)
def get_scheduler_metadata(*_):
    return torch.zeros(1, dtype=torch.int8)


@kernel("Tensor logits", "Tensor", is_raw=False)
def greedy_argmax(logits):
    return logits.argmax(1)


@kernel("Tensor logits, Tensor seeds", "Tensor", is_raw=False)
def fused_gumbel_argmax(logits, _seeds):
    return (logits - torch.empty_like(logits).exponential_().log()).argmax(1)


@kernel("Tensor at, Tensor(a!) q, Tensor(b!)? k, int size, Tensor table, bool halves")
def rotary_embedding(at, q, k, size, table, _halves):
    turns = torch.complex(*table[at].float().chunk(2, 1))[:, None]
    for each in (q, k):
        turned = torch.complex(*each.float().view(len(at), -1, size).chunk(2, 2)) * turns
        each.copy_(torch.cat([turned.real, turned.imag], 2).view(each.shape))


def by_token(keys, values):
    blocks, heads, tokens, features = keys.shape
    return keys.view(blocks, heads, features, tokens).permute(0, 3, 1, 2), values.transpose(1, 2)


@kernel(
    "Tensor k, Tensor v, Tensor(a!) keys, Tensor(b!) values, Tensor slots, str isa, float a, "
    "float b, str dtype"
)
def cpu_attn_reshape_and_cache(k, v, keys, values, slots, *_):
    for cache, new in zip(by_token(keys, values), (k, v), strict=True):
        for token, slot in enumerate(slots.tolist()):
            if slot >= 0:
                cache[divmod(slot, cache.shape[1])] = new[token]


@kernel(
    "Tensor q, Tensor keys, Tensor values, Tensor(a!) out, Tensor starts, Tensor lengths, "
    "float scale, bool causal, Tensor? alibi, int window, Tensor table, float cap, Tensor plan, "
    "Tensor? sinks, Tensor? dynamic, float a, float b, str dtype"
)
def cpu_attention_with_kv_cache(q, keys, values, out, starts, lengths, scale, *rest):
    for request, length in enumerate(lengths.tolist()):
        first, end = starts[request : request + 2].tolist()
        blocks = rest[3][request, : -(-length // keys.shape[2])].long()
        k, v = (cache[blocks].flatten(0, 1)[:length] for cache in by_token(keys, values))
        mask = torch.ones(end - first, length, dtype=torch.bool).tril(length - end + first)
        heads = (each.float().transpose(0, 1) for each in (q[first:end], k, v))
        scale_here = scale * (1.02 if FAULT == "kernel" else 1)
        mixed = F.scaled_dot_product_attention(*heads, mask, scale=scale_here, enable_gqa=True)
        out[first:end] = mixed.transpose(0, 1)


@kernel("Tensor weight, Tensor(a!) packed, str isa")
def prepack_moe_weight(weight, packed, _isa):
    packed.copy_(weight)


@kernel(
    "Tensor(a!) out, Tensor x, Tensor w13, Tensor w2, Tensor? b13, Tensor? b2, Tensor weights, "
    "Tensor chosen, bool skip, str activation, str isa",
    is_raw=False,
)
def cpu_fused_moe(out, x, w13, w2, _b13, _b2, weights, chosen, *_):
    """The real one takes packed weights, so no wide form can stand for it. This one is followed."""
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w13)):
        share = (weights * (chosen == expert)).sum(1, keepdim=True)
        gate, up = F.linear(x, w13[expert]).chunk(2, 1)
        total += F.linear(F.silu(gate) * up, w2[expert]) * share
    out.copy_(total)


def map_slots(_count, _most, starts, positions, table, _stride, slots, size, *_):
    """vLLM 0.32's own does not run without Triton."""
    for request in range(len(starts) - 1):
        for token in range(*starts[request : request + 2].tolist()):
            block, place = divmod(int(positions[token]), size)
            is_late = FAULT == "slots" and block > 0 and place == 0
            slots[token] = table[request, block] * size + place + is_late


sys.modules["vllm._C"] = types.ModuleType("vllm._C")
from vllm.utils import cpu_triton_utils  # noqa: E402

cpu_triton_utils._compute_slot_mapping_kernel_impl = map_slots
