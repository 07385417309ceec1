"""Wide forms against PyTorch's math, called through the schemas of kernels that a CPU lacks."""

import math
import unittest

import torch
import torch.nn.functional as F
from shardiff.compat import unobserved
from shardiff.record import attention_math
from shardiff.shadow.operators import operator_of
from shardiff.shadow.run import ShadowRun
from shardiff.shadow.wide_forms import WIDE_FORMS, NoWideForm
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten
# The signatures of flash-attn 2.7 and 2.8.
OPTIONS = (
    "float dropout_p, float softmax_scale, bool causal, int window_size_left, "
    "int window_size_right, float softcap, Tensor? alibi_slopes"
)
PACKED = "Tensor cu_seqlens_q, Tensor cu_seqlens_k, int max_seqlen_q, int max_seqlen_k, "
LIBRARY = torch.library.Library("flash_attn", "DEF")
for name, packed in (("", ""), ("varlen_", PACKED)):
    LIBRARY.define(
        f"_flash_attn_{name}forward(Tensor q, Tensor k, Tensor v, {packed}{OPTIONS}, "
        "bool return_softmax=False, Tensor? block_table=None) -> (Tensor, Tensor, Tensor, Tensor)"
    )
    LIBRARY.define(
        f"_flash_attn_{name}backward(Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, "
        "Tensor softmax_lse, Tensor(a!)? dq, Tensor(b!)? dk, Tensor(c!)? dv, "
        f"{packed}{OPTIONS}, bool deterministic=False, Tensor? rng_state=None) -> Tensor"
    )


def wide(operator, *args, **kwargs):
    func = operator.default
    return WIDE_FORMS[func._schema.name].call(func, operator_of(func).bind(args, kwargs))


def randn(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=1e-12, atol=1e-13)


def by_math(q, k, v, dy, bias, scale=None):
    """The output, the log-sum-exp, and the gradients of q, k, v and the bias."""
    inputs = [t.clone().requires_grad_() for t in (q, k, v, bias)]
    with sdpa_kernel(SDPBackend.MATH):
        y = F.scaled_dot_product_attention(*inputs, scale=scale, enable_gqa=True)
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], 1).mT
    lse = (scores * (scale or q.shape[-1] ** -0.5) + bias).logsumexp(-1)
    return y.detach(), lse, torch.autograd.grad(y, inputs, dy)


def hiding(visible):
    return torch.zeros(visible.shape, dtype=torch.float64).masked_fill(~visible, -math.inf)


class WideForms(unittest.TestCase):
    def setUp(self):
        torch.manual_seed(0)
        attention_math.SCORES_AT_ONCE = 200  # several runs of queries
        self.q, self.k, self.v = randn(2, 4, 5, 8), randn(2, 2, 7, 8), randn(2, 2, 7, 8)
        self.dy, self.none = randn(2, 4, 5, 8), torch.empty(0)

    def test_flash_aligns_its_mask_at_the_last_key(self):
        qkv = self.q, self.k, self.v
        y, lse, gradients = by_math(*qkv, self.dy, hiding(torch.ones(5, 7).tril(2).bool()), 0.3)
        same(wide(aten._scaled_dot_product_flash_attention, *qkv, 0, True, scale=0.3), (y, lse))
        rest = None, None, 5, 7, 0, True, self.none, self.none
        backward = aten._scaled_dot_product_flash_attention_backward
        same(wide(backward, self.dy, *qkv, y, lse, *rest, scale=0.3), gradients[:3])

    def test_efficient_pads_its_log_sum_exp_and_gives_the_bias_a_gradient(self):
        qkv, bias = (self.q, randn(2, 4, 7, 8), randn(2, 4, 7, 8)), randn(2, 4, 5, 7)
        y, lse, gradients = by_math(*qkv, self.dy, bias + hiding(torch.ones(5, 7).tril().bool()))
        out, padded = wide(aten._scaled_dot_product_efficient_attention, *qkv, bias, True, 0, True)
        meta = aten._scaled_dot_product_efficient_attention(
            *(t.to("meta") for t in (*qkv, bias)), True
        )
        self.assertEqual(padded.shape, meta[1].shape)
        same((out, padded[..., :5]), (y, lse))
        rest = self.none, self.none, 0, [True] * 4, True
        backward = aten._scaled_dot_product_efficient_attention_backward
        same(wide(backward, self.dy, *qkv, bias, y, padded, *rest), gradients)

    def test_cudnn_gives_zero_to_a_query_that_sees_nothing(self):
        qkv, bias = (self.q, self.k, self.v), hiding(torch.ones(5, 7).tril(-1).bool())
        y, lse, gradients = by_math(*qkv, self.dy, bias)
        same(wide(aten._scaled_dot_product_cudnn_attention, *qkv, bias, True), (y, lse[..., None]))
        rest = self.none, self.none, bias, None, None, 5, 7, 0, False
        backward = aten._scaled_dot_product_cudnn_attention_backward
        same(wide(backward, self.dy, *qkv, y, lse[..., None], *rest), gradients[:3])

    def test_the_kernels_under_sdpa_with_packed_sequences(self):
        q, dy = randn(2, 2, 7, 8), randn(2, 2, 7, 8)
        y, lse, gradients = by_math(q, self.k, self.v, dy, hiding(torch.ones(7, 7).tril().bool()))
        q, k, v, dy, y, *gradients = (
            t.transpose(1, 2).flatten(0, 1) for t in (q, self.k, self.v, dy, y, *gradients[:3])
        )
        packed, none = (torch.tensor([0, 7, 14]),) * 2 + (7, 7), self.none
        total = lse.transpose(0, 1).flatten(1)
        same(wide(aten._flash_attention_forward, q, k, v, *packed, 0, True, False), (y, total))
        given = dy, q, k, v, y, total
        same(wide(aten._flash_attention_backward, *given, *packed, 0, True, none, none), gradients)
        if hasattr(aten, "_cudnn_attention_forward"):
            same(
                wide(aten._cudnn_attention_forward, q, k, v, None, *packed, True, 0, True),
                (y, total),
            )
            same(
                wide(aten._cudnn_attention_backward, *given, none, none, none, *packed, 0, True),
                gradients,
            )

        qkv = q[None], k[None], v[None]
        out, padded = wide(aten._efficient_attention_forward, *qkv, None, *packed, 0, 1, True)
        same((out[0], padded[..., :7]), (y, lse))
        rest = *packed, padded, 0, none, none, 1, False
        found = wide(aten._efficient_attention_backward, dy[None], *qkv, None, out, *rest)
        same([each[0] for each in found], gradients)

    def test_scaled_groups(self):
        a, b, ends = randn(6, 4), randn(2, 4, 3), torch.tensor([2, 6])
        rows, columns = randn(6), randn(2, 3)
        if not hasattr(aten, "_scaled_grouped_mm"):
            self.skipTest("this PyTorch has no _scaled_grouped_mm")
        expected = torch.cat([a[:2] @ b[0] * columns[0], a[2:] @ b[1] * columns[1]]) * rows[:, None]
        same(wide(aten._scaled_grouped_mm, a, b, rows, columns, ends), expected)
        c, rows = randn(6, 3), randn(2, 4)
        parts = torch.stack([a[:2].T @ c[:2], a[2:].T @ c[2:]])
        found = wide(aten._scaled_grouped_mm, a.T, c, rows.flatten(), columns.flatten(), ends)
        same(found, parts * rows[..., None] * columns[:, None])

    def test_flash_attn_with_a_window_alibi_and_packed_sequences(self):
        slopes, ahead = torch.rand(4).double(), torch.arange(7) - torch.arange(2, 7)[:, None]
        bias = hiding((ahead <= 0) & (ahead >= -3)) - slopes[:, None, None] * ahead.abs()
        y, lse, gradients = by_math(self.q, self.k, self.v, self.dy, bias, 0.4)
        options, operators = (0, 0.4, True, 3, -1, 0, slopes), torch.ops.flash_attn
        for name in ("", "varlen_"):
            packed = (torch.tensor([0, 5, 10]), torch.tensor([0, 7, 14]), 5, 7) if name else ()
            q, k, v, dy, out, *expected = (
                t.transpose(1, 2).flatten(0, 1) if name else t.transpose(1, 2)
                for t in (self.q, self.k, self.v, self.dy, y, *gradients[:3])
            )
            total = lse.transpose(0, 1).flatten(1) if name else lse
            same(
                wide(getattr(operators, f"_flash_attn_{name}forward"), q, k, v, *packed, *options),
                (out, total),
            )
            written = [torch.empty_like(t) for t in (q, k, v)]
            backward = getattr(operators, f"_flash_attn_{name}backward")
            wide(backward, dy, q, k, v, out, total, *written, *packed, *options)
            same(written, expected)
        with self.assertRaises(NoWideForm):
            wide(operators._flash_attn_varlen_forward, q, k, v, *packed, *options, False, self.none)

    def test_a_soft_cap_has_its_own_slope(self):
        q, k, v = (randn(1, 2, 6, 4).requires_grad_() for _ in range(3))
        y, dy = (2 * (q @ k.mT / 2 / 2).tanh()).softmax(-1) @ v, randn(1, 2, 6, 4)
        attention = attention_math.Attention(q.detach(), k.detach(), v.detach(), softcap=2)
        out, lse = attention.forward()
        same([out, *attention.backward(dy, out, lse)], [y, *torch.autograd.grad(y, (q, k, v), dy)])

    def test_a_kernel_that_writes_raw_memory_keeps_its_twin(self):
        def kernel(q, *_):
            return (
                torch.ones_like(q),
                q.new_ones(2, 4, 5).float(),
                q.new_empty(0),
                torch.zeros(2).long(),
            )

        LIBRARY.impl("_flash_attn_forward", kernel, "CPU")
        qkv, shadow = [t.bfloat16() for t in (self.q, self.k, self.v)], ShadowRun()
        with shadow.active():
            out = torch.ops.flash_attn._flash_attn_forward(
                *(t.transpose(1, 2) for t in qkv), 0, 0.3, False, -1, -1, 0, None
            )[0]
            with unobserved():
                twin = shadow.twin(out).transpose(1, 2).clone()
        same(twin, by_math(*(t.double() for t in qkv), self.dy, randn(5, 7) * 0, 0.3)[0])
        self.assertEqual({event.kind for event in shadow.events}, {"earlier", "fused-attention"})

    def test_scales_for_the_tensor_for_rows_and_for_blocks(self):
        a, b, bias = randn(3, 200), randn(200, 130), randn(130)
        same(
            wide(aten._scaled_mm, a, b, randn(()) * 0 + 2, randn(1) * 0 + 3, bias), 6 * a @ b + bias
        )
        rows, columns = randn(3, 1), randn(1, 130)
        same(wide(aten._scaled_mm, a, b, rows, columns), rows * (a @ b) * columns)
        left, right = randn(3, 2), randn(2, 2)
        expected = sum(
            left[:, i, None] * (a[:, run] @ b[run]) * right[i, torch.arange(130) // 128]
            for i, run in enumerate((slice(128), slice(128, None)))
        )
        same(wide(aten._scaled_mm, a, b, left, right), expected)
        with self.assertRaises(NoWideForm):
            wide(aten._scaled_mm, a, b, randn(512), randn(1024))

    def test_groups_along_each_dimension(self):
        ends = torch.tensor([8, 8, 24], dtype=torch.int32)
        for shapes, offsets in (
            (((24, 16), (3, 16, 8)), ends),
            (((3, 8, 16), (16, 24)), ends),
            (((8, 24), (24, 16)), ends),
            (((3, 8, 16), (3, 16, 8)), None),
        ):
            a, b = (torch.randint(-4, 5, shape).float() for shape in shapes)
            same(
                wide(aten._grouped_mm, a.double(), b.double(), offsets),
                aten._grouped_mm(a, b, offsets).double(),
            )

    def test_an_lstm_has_the_twins_of_its_fp64_form(self):
        lstm, x, shadow = (
            torch.nn.LSTM(4, 3, 2, bidirectional=True),
            torch.randn(5, 2, 4),
            ShadowRun(),
        )

        def gradients(x):
            y, (h, c) = lstm(x)
            return torch.autograd.grad(y.square().sum() + (h * c).sum(), [x, *lstm.parameters()])

        with shadow.active():
            results = gradients(x.requires_grad_())
            with unobserved():
                twins = [shadow.twin(result).clone() for result in results]
        lstm.double()
        same(twins, gradients(x.double()))


if __name__ == "__main__":
    unittest.main()
