"""cuDNN's CTC loss, which returns the gradient with the loss."""

import torch

from standin.kernels import kernel, require

aten = torch.ops.aten


@kernel("_cudnn_ctc_loss")
def loss_and_gradient(log_probs, targets, input_lengths, target_lengths, blank, _, zero_infinity):
    require(log_probs.dtype == torch.float32, "cuDNN's CTC loss takes only fp32")
    require(targets.dtype == torch.int32, "cuDNN's CTC loss takes only int32 targets")
    given = log_probs, targets, input_lengths, target_lengths
    losses, alphas = aten._ctc_loss(*given, blank, zero_infinity)
    ones = torch.ones_like(losses)
    return losses, aten._ctc_loss_backward(ones, *given, losses, alphas, blank, zero_infinity)
