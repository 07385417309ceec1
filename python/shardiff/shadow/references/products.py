"""Wide forms of scaled and grouped matrix products."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from shardiff.shadow.wide_forms import NoWideForm, register

BLOCK = 128


def dequantised(matrix: Tensor, scale: Tensor) -> Tensor:
    """One scale for the matrix, for each row or column, or for each block of 128."""
    if scale.numel() == 1:
        return matrix * scale.reshape(())
    if scale.dim() != 2:  # swizzled scales, as of MXFP8
        raise NoWideForm
    for dim, extent in enumerate(matrix.shape):
        if scale.shape[dim] not in (1, extent):
            if scale.shape[dim] != -(-extent // BLOCK):
                raise NoWideForm
            scale = scale.repeat_interleave(BLOCK, dim).narrow(dim, 0, extent)
    return matrix * scale


@register("aten::_scaled_mm", "aten::_scaled_mm_v2")
def scaled_mm(
    self: Tensor, mat2: Tensor, scale_a: Any, scale_b: Any, bias: Tensor | None, **rest: Any
) -> Tensor:
    if isinstance(scale_a, list):
        if len(scale_a) != 1 or len(scale_b) != 1 or any([*rest["swizzle_a"], *rest["swizzle_b"]]):
            raise NoWideForm
        scale_a, scale_b = scale_a[0], scale_b[0]
    if rest.get("scale_result") is not None:  # whether it is applied depends on the device
        raise NoWideForm
    product = dequantised(self, scale_a) @ dequantised(mat2, scale_b)
    product = product if bias is None else product + bias
    out: Tensor | None = rest.get("out")
    return product if out is None else out.copy_(product)


@register("aten::_grouped_mm")
def grouped_mm(
    self: Tensor, mat2: Tensor, offs: Tensor | None, bias: Tensor | None, **_: Any
) -> Tensor:
    """`offs` ends each group along the dimension that a 2-D operand has in place of a batch."""
    if bias is not None:
        raise NoWideForm
    if offs is None:
        return self @ mat2
    ends = offs.tolist()
    runs = [slice(*pair) for pair in zip([0, *ends], ends, strict=False)]
    if self.dim() == 2 and mat2.dim() == 2:
        return torch.stack([self[:, run] @ mat2[run] for run in runs])
    result = self.new_zeros(self.shape[-2], mat2.shape[-1])
    for group, run in enumerate(runs):
        if self.dim() == 2:
            result[run] = self[run] @ mat2[group]
        else:
            result[:, run] = self[group] @ mat2[:, run]
    return result


@register("aten::_scaled_grouped_mm", "aten::_scaled_grouped_mm_v2")
def scaled_grouped_mm(
    self: Tensor, mat2: Tensor, scale_a: Any, scale_b: Any, **rest: Any
) -> Tensor:
    """With a scale for each row and column. Two matrices have a run of those for each group."""
    if isinstance(scale_a, list):
        if len(scale_a) != 1 or any([*rest["swizzle_a"], *rest["swizzle_b"]]):
            raise NoWideForm
        scale_a, scale_b = scale_a[0], scale_b[0]
    if rest.get("scale_result") is not None or scale_a.dim() != self.dim() - 1:
        raise NoWideForm
    if self.dim() == 2 and mat2.dim() == 2:
        product = grouped_mm(self, mat2, **rest)
        rows, columns = (scale.reshape(len(product), -1) for scale in (scale_a, scale_b))
        return product.mul(rows[:, :, None]).mul(columns[:, None, :])
    return grouped_mm(self * scale_a[..., None], mat2 * scale_b[..., None, :], **rest)


@register("aten::_weight_int8pack_mm")
def int8_weight_mm(self: Tensor, mat2: Tensor, scales: Tensor) -> Tensor:
    return self @ mat2.to(self.dtype).T * scales
