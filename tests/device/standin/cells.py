"""The fused LSTM and GRU cells, which PyTorch itself chooses on this device as on CUDA.

Each returns its gates as a workspace, in the input's dtype, for its backward pass.
"""

import torch

from standin.kernels import accumulated, kernel, require_one_dtype


def with_bias(gates, bias):
    return accumulated(gates) if bias is None else accumulated(gates) + bias


def narrowed(like, *tensors):
    return tuple(None if t is None else t.to(like.dtype) for t in tensors)


@kernel("_thnn_fused_lstm_cell")
def lstm(from_input, from_hidden, c, input_bias=None, hidden_bias=None):
    require_one_dtype(from_input, from_hidden, c, input_bias, hidden_bias)
    summed = with_bias(from_input, input_bias) + with_bias(from_hidden, hidden_bias)
    i, f, g, o = summed.chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * c + i * g
    return narrowed(c, o * cell.tanh(), cell, torch.cat([i, f, g, o], 1))


@kernel("_thnn_fused_lstm_cell_backward_impl")
def lstm_backward(dh, dcell, c, cell, workspace, has_bias):
    require_one_dtype(dh, dcell, c, cell, workspace)
    i, f, g, o = accumulated(workspace).chunk(4, 1)
    dh, dcell = (0 if t is None else accumulated(t) for t in (dh, dcell))
    squashed = accumulated(cell).tanh()
    dcell = dcell + dh * o * (1 - squashed.square())
    di, df = dcell * g * i * (1 - i), dcell * c * f * (1 - f)
    dgates = torch.cat([di, df, dcell * i * (1 - g.square()), dh * squashed * o * (1 - o)], 1)
    return narrowed(c, dgates, dcell * f, dgates.sum(0) if has_bias else None)


@kernel("_thnn_fused_gru_cell")
def gru(from_input, from_hidden, h, input_bias=None, hidden_bias=None):
    require_one_dtype(from_input, from_hidden, h, input_bias, hidden_bias)
    xr, xz, xn = with_bias(from_input, input_bias).chunk(3, 1)
    hr, hz, hn = with_bias(from_hidden, hidden_bias).chunk(3, 1)
    r, z = (xr + hr).sigmoid(), (xz + hz).sigmoid()
    n = (xn + r * hn).tanh()
    return narrowed(h, n + z * (h - n), torch.cat([r, z, n, accumulated(h), hn], 1))


@kernel("_thnn_fused_gru_cell_backward")
def gru_backward(grad, workspace, has_bias):
    require_one_dtype(grad, workspace)
    r, z, n, h, hn = accumulated(workspace).chunk(5, 1)
    dn = grad * (1 - z) * (1 - n.square())
    dr, dz = dn * hn * r * (1 - r), grad * (h - n) * z * (1 - z)
    dinput, dhidden = torch.cat([dr, dz, dn], 1), torch.cat([dr, dz, dn * r], 1)
    biases = (dinput.sum(0), dhidden.sum(0)) if has_bias else (None, None)
    return narrowed(grad, dinput, dhidden, grad * z, *biases)
