"""Which formula a norm layer computes."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor


@cache
def default_epsilon(dtype: torch.dtype) -> float:
    """What nn.RMSNorm adds when it is given no epsilon.

    For a 16-bit input that is the dtype's own in PyTorch 2.6, and fp32's in newer versions. The
    norm of a small number shows which: it comes out under 0.5 with the first, and near 1 otherwise.
    """
    if dtype not in (torch.float16, torch.bfloat16):
        return torch.finfo(torch.float64 if dtype == torch.float64 else torch.float32).eps
    small = torch.full((1,), 2.0**-7, dtype=dtype, device="cpu")
    uses_own = float(torch.nn.functional.rms_norm(small, (1,))) < 0.5
    return torch.finfo(dtype if uses_own else torch.float32).eps


def norm_form(
    kind: str, x: Tensor, y: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[str, Tensor | None]:
    """The kind and the gain that give a norm's output, from some of its rows.

    A class's name does not say whether it subtracts the mean, or multiplies by 1 + weight.
    """
    width = x.shape[-1]
    fits = all(t is None or t.shape == (width,) for t in (weight, bias))
    if x.shape != y.shape or x.numel() == 0 or not fits:
        return kind, weight
    x, y = (t.reshape(-1, width) for t in (x, y))
    x, y = (t[:: -(-len(t) // 256)].double() for t in (x, y))
    y = y if bias is None else y - bias.double()

    def misfit(form: tuple[str, Tensor | None]) -> float:
        centred = x - x.mean(-1, keepdim=True) if form[0] == "layernorm" else x
        unit = centred * (centred.square().mean(-1, keepdim=True) + eps).rsqrt()
        return float((y - (unit if form[1] is None else unit * form[1].double())).square().nansum())

    def clearly_best(*forms: tuple[str, Tensor | None]) -> tuple[str, Tensor | None]:
        best = min(forms, key=misfit)
        return best if misfit(best) < misfit(forms[0]) / 4 else forms[0]

    other = "rmsnorm" if kind == "layernorm" else "layernorm"
    if weight is None:
        return clearly_best((kind, None), (other, None))
    # Some add the 1 in fp32, and some in the weight's own dtype.
    wide = weight.to(torch.promote_types(weight.dtype, torch.float32)) + 1
    own = (weight + 1).to(wide.dtype)
    one_plus = min(wide, own, key=lambda gain: min(misfit((k, gain)) for k in (kind, other)))
    return clearly_best(*((k, gain) for k in (kind, other) for gain in (weight, one_plus)))
