"""CUDA's three attention kernels, and its choice among them."""

import math

import torch
import torch.nn.functional as F
from torch.backends import cuda

from standin.kernels import HALVES, composite, kernel, require, require_one_dtype

aten = torch.ops.aten
# Older releases give cuDNN's log-sum-exp no fourth dimension.
CUDNN_SUMS = {"dimensions": 4}


class Scores:
    """Attention in fp32. Tensors are [batch, heads, tokens, features]."""

    def __init__(self, q, k, v, bias, scale, diagonal, dropout, seed):
        """`diagonal` is that of the causal mask, or None."""
        require_one_dtype(q, k, v, bias)
        require(q.dim() == 4 and q.stride(-1) == 1, "expected 4 dimensions, the last contiguous")
        self.dtype, self.group = q.dtype, q.shape[1] // k.shape[1]
        self.scale = q.shape[-1] ** -0.5 if scale is None else scale
        self.q = q.float()
        self.k, self.v = (t.float().repeat_interleave(self.group, 1) for t in (k, v))
        self.scores = self.q @ self.k.mT * self.scale + (0 if bias is None else bias.float())
        if diagonal is not None:
            hidden = torch.ones(self.scores.shape[-2:], dtype=torch.bool).triu(diagonal + 1)
            self.scores.masked_fill_(hidden, -math.inf)
        self.kept = 1
        if dropout:
            generator = torch.Generator().manual_seed(int(seed))
            self.kept = (torch.rand(self.scores.shape, generator=generator) >= dropout) / (
                1 - dropout
            )

    def stored(self, tensor):
        """The kernels keep tokens before heads in memory."""
        return tensor.to(self.dtype).transpose(1, 2).contiguous().transpose(1, 2)

    def forward(self, unseeing):
        """`unseeing` is the log-sum-exp of a query that sees no key."""
        sums = self.scores.logsumexp(-1)
        sums = sums.masked_fill(sums == -math.inf, unseeing)
        return self.stored((self.weights(sums) * self.kept) @ self.v), sums

    def weights(self, sums):
        return (self.scores - sums[..., None]).exp()

    def backward(self, grad, out, sums):
        """The gradients of the queries, keys, values and bias."""
        require(sums.dtype == torch.float32, "the log-sum-exp must be fp32")
        grad, weights = grad.float(), self.weights(sums.flatten(2)[..., : out.shape[2]])
        dscores = weights * (grad @ self.v.mT * self.kept - (grad * out).sum(-1, keepdim=True))
        dk, dv = dscores.mT @ self.q * self.scale, (weights * self.kept).mT @ grad
        dk, dv = (t.unflatten(1, (-1, self.group)).sum(2) for t in (dk, dv))
        return *map(self.stored, (dscores @ self.k * self.scale, dk, dv)), dscores.to(self.dtype)


def draw_seed(dropout):
    return torch.randint(1 << 31, ()) if dropout else torch.zeros((), dtype=torch.int64)


def flash_scores(q, k, v, dropout, causal, scale, seed):
    require(q.dtype in HALVES, "FlashAttention only supports fp16 and bf16")
    require(q.shape[-1] % 8 == 0, "the head size must be a multiple of 8")
    # Its causal mask ends in the bottom right corner. The others' start in the top left.
    return Scores(q, k, v, None, scale, k.shape[2] - q.shape[2] if causal else None, dropout, seed)


@kernel("_scaled_dot_product_flash_attention")
def flash(q, k, v, dropout=0.0, causal=False, debug=False, *, scale=None):
    seed = draw_seed(dropout)
    out, sums = flash_scores(q, k, v, dropout, causal, scale, seed).forward(math.inf)
    state, unused = seed.repeat(2).to(torch.uint64), torch.zeros((), dtype=torch.uint64)
    return out, sums, None, None, q.shape[2], k.shape[2], state, unused, q.new_empty(0)


@kernel("_scaled_dot_product_flash_attention_backward")
def flash_backward(grad, q, k, v, out, sums, *rest, scale=None):
    dropout, causal, state, _ = rest[4:]
    scores = flash_scores(q, k, v, dropout, causal, scale, state[0].long())
    return scores.backward(grad, out, sums)[:3]


def efficient_scores(q, k, v, bias, dropout, causal, scale, seed):
    require(q.dtype != torch.float64, "cutlassF: no kernel found to launch")
    require(q.shape[1] == k.shape[1], "queries and keys must have as many heads")
    if bias is not None:
        require(bias.shape == (*q.shape[:3], k.shape[2]), "attn_bias has the wrong shape")
        require(is_aligned(bias), "attn_bias is not correctly aligned")
    return Scores(q, k, v, bias, scale, 0 if causal else None, dropout, seed)


def is_aligned(bias):
    return bias.stride(-1) == 1 and all(step % 8 == 0 for step in bias.stride()[:-1])


@kernel("_scaled_dot_product_efficient_attention")
def efficient(q, k, v, bias, with_sums, dropout=0.0, causal=False, *, scale=None):
    seed, offset = draw_seed(dropout), draw_seed(0)
    seed.stays_on_host = offset.stays_on_host = True
    out, sums = efficient_scores(q, k, v, bias, dropout, causal, scale, seed).forward(0)
    sums = F.pad(sums, (0, -sums.shape[-1] % 32), value=math.inf)
    return out, sums if with_sums else sums.new_empty(*sums.shape[:2], 0), seed, offset


@kernel("_scaled_dot_product_efficient_attention_backward")
def efficient_backward(
    grad, q, k, v, bias, out, sums, seed, offset, dropout, wanted, causal=False, *, scale=None
):
    scores = efficient_scores(q, k, v, bias, dropout, causal, scale, seed)
    *gradients, dbias = scores.backward(grad, out, sums)
    # The bias's gradient is a slice of a buffer with aligned rows.
    keys = k.shape[2]
    return *gradients, F.pad(dbias, (0, -keys % 16))[..., :keys] if wanted[3] else None


def cudnn_scores(q, k, v, bias, dropout, causal, scale, seed):
    require(q.dtype in HALVES, "cuDNN attention only supports fp16 and bf16")
    return Scores(q, k, v, bias, scale, 0 if causal else None, dropout, seed)


@kernel("_scaled_dot_product_cudnn_attention")
def cudnn(q, k, v, bias, with_sums, dropout=0.0, causal=False, debug=False, *, scale=None):
    seed = draw_seed(dropout)
    out, sums = cudnn_scores(q, k, v, bias, dropout, causal, scale, seed).forward(0)
    sums = sums[..., None] if CUDNN_SUMS["dimensions"] == 4 else sums
    lengths = q.shape[2], k.shape[2]
    return out, sums if with_sums else None, None, None, *lengths, seed, draw_seed(0), None


@kernel("_scaled_dot_product_cudnn_attention_backward")
def cudnn_backward(grad, q, k, v, out, sums, seed, offset, bias, *rest, scale=None):
    dropout, causal = rest[4:]
    return cudnn_scores(q, k, v, bias, dropout, causal, scale, seed).backward(grad, out, sums)[:3]


@composite("scaled_dot_product_attention")
def choose(q, k, v, mask=None, dropout=0.0, causal=False, *, scale=None, enable_gqa=False):
    """The first kernel that takes the arguments, of those that sdpa_kernel has left on."""
    if mask is not None and mask.dtype == torch.bool:
        mask = torch.where(
            mask, 0.0, torch.scalar_tensor(-math.inf, dtype=q.dtype, device=q.device)
        )
    with_sums = torch.is_grad_enabled() and any(t.requires_grad for t in (q, k, v))
    is_fusable = q.dim() == 4 and q.dtype != torch.float64
    is_half = is_fusable and q.dtype in HALVES
    is_plain = mask is None and (not causal or q.shape[2] == k.shape[2])
    if cuda.flash_sdp_enabled() and is_half and is_plain and q.shape[-1] == v.shape[-1]:
        size = q.shape[-1]
        padded = (F.pad(t, (0, -size % 8)) if size % 8 else t for t in (q, k, v))
        scale = 1 / math.sqrt(size) if scale is None else scale
        out = aten._scaled_dot_product_flash_attention(*padded, dropout, causal, scale=scale)[0]
        return out[..., :size] if size % 8 else out
    if cuda.mem_efficient_sdp_enabled() and is_fusable and q.shape[1] == k.shape[1]:
        if mask is not None:
            keys = mask.shape[-1]
            mask = mask if is_aligned(mask) else F.pad(mask, (0, 8 - keys % 8))[..., :keys]
            mask = mask.expand(*q.shape[:3], k.shape[2])
        run = aten._scaled_dot_product_efficient_attention
        return run(q, k, v, mask, with_sums, dropout, causal, scale=scale)[0]
    if cuda.math_sdp_enabled():
        run = aten._scaled_dot_product_attention_math
        return run(q, k, v, mask, dropout, causal, scale=scale, enable_gqa=enable_gqa)[0]
    require(cuda.cudnn_sdp_enabled() and is_half, "No available kernel")
    run = aten._scaled_dot_product_cudnn_attention
    return run(q, k, v, mask, with_sums, dropout, causal, scale=scale)[0]
