"""cuDNN's recurrent networks, and the way of nn.LSTM, nn.GRU and nn.RNN to them."""

import warnings
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch._C import DispatchKey

from standin.kernels import (
    accumulated,
    composite,
    device_kernel,
    is_on_device,
    kernel,
    operator,
    require,
    require_one_dtype,
)
from standin.rnn_weights import Layout

aten = torch.ops.aten
MODES = ("rnn_relu", "rnn_tanh", "lstm", "gru")  # in cuDNN's order
SEED_BYTES = 8
SCATTERED = "RNN module weights are not part of single contiguous chunk of memory."


@dataclass
class Network:
    """The arguments that the forward and backward kernels share, in their order."""

    mode: int
    hidden_size: int
    proj_size: int
    layers: int
    batch_first: bool
    dropout: float
    train: bool
    bidirectional: bool
    batch_sizes: list
    dropout_state: object

    def swapped(self, x):
        """The kernel's own tensors have time first."""
        return x.transpose(0, 1) if self.batch_first and not self.batch_sizes else x

    def run(self, x, h, c, weights, per_layer, seed):
        """With the CPU's plain operators. `x` has time first."""
        state = h if c is None else (h, c)
        options = weights, per_layer >= 4, self.layers, self.dropout, self.train, self.bidirectional
        function = getattr(torch, MODES[self.mode])
        with torch.backends.mkldnn.flags(False, allow_tf32=None), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(seed)
            if self.batch_sizes:
                return function(x, torch.tensor(self.batch_sizes), state, *options)
            return function(x, state, *options, False)


@kernel("_cudnn_rnn")
def forward(x, weights, per_layer, buffer, h, c, *settings):
    network, layout = Network(*settings), Layout(weights, per_layer)
    require_one_dtype(x, *weights, buffer, h, c)
    require(h.is_contiguous(), "rnn: hx is not contiguous")
    require((c is not None) == (MODES[network.mode] == "lstm"), "rnn: cx is for an LSTM only")
    # Given a buffer, cuDNN reads that and not the list.
    if buffer is None:
        warnings.warn(SCATTERED, stacklevel=1)
        buffer = layout.filled(weights)[0]
    x = network.swapped(x).contiguous()
    seed = torch.randint(1 << 31, (1,)) if network.dropout else torch.zeros(1, dtype=torch.int64)
    wide = *map(accumulated, (x, h, c)), layout.views(accumulated(buffer))
    y, *states = (t.to(x.dtype).contiguous() for t in network.run(*wide, per_layer, int(seed)))
    # cuDNN's reserve is opaque, and holds the activations. This one holds what gives them.
    reserve = torch.cat([seed.view(torch.uint8), x.flatten().view(torch.uint8)])
    reserve = reserve if network.train else reserve.new_empty(0)
    return (
        network.swapped(y),
        states[0],
        h.new_empty(0) if c is None else states[1],
        reserve,
        buffer,
    )


def with_autograd():
    """A kernel runs below autograd."""
    stack = ExitStack()
    for key in (DispatchKey.AutogradFunctionality, DispatchKey.ADInplaceOrView):
        stack.enter_context(torch._C._SetExcludeDispatchKeyGuard(key, False))
    stack.enter_context(torch.enable_grad())
    return stack


@kernel("_cudnn_rnn_backward")
def backward(x, weights, per_layer, buffer, h, c, y, dy, dh, dc, *rest):
    *settings, reserve, wanted = rest
    network, layout = Network(*settings), Layout(weights, per_layer)
    require(network.train, "cudnn RNN backward can only be called in training mode")
    require_one_dtype(x, buffer, h, c, y, dy, dh, dc)
    is_intact = len(reserve) == SEED_BYTES + x.nbytes and not reserve.eq(0xFF).all()
    require(is_intact, "the reserve is not as this forward pass left it")
    seed = int(reserve[:SEED_BYTES].view(torch.int64))
    x = reserve[SEED_BYTES:].view(x.dtype).view(network.swapped(x).shape).clone()
    reserve.fill_(0xFF)  # cuDNN writes it too, though the schema does not say so
    with with_autograd():
        given = (t for t in (x, buffer, h, c) if t is not None)
        leaves = [accumulated(t).detach().requires_grad_() for t in given]
        cell = None if c is None else leaves[3]
        results = network.run(leaves[0], leaves[2], cell, layout.views(leaves[1]), per_layer, seed)
        grads = None if dy is None else network.swapped(dy), dh, dc
        total = sum((r * g).sum() for r, g in zip(results, grads, strict=False) if g is not None)
        gradients = torch.autograd.grad(total, leaves, materialize_grads=True)
    dx, dbuffer, dh, *dc = (t.to(x.dtype).contiguous() for t in gradients)
    # With biases, the weights' gradients are views of one buffer that is laid out as theirs.
    dweights = [view if per_layer >= 4 else view.clone() for view in layout.views(dbuffer)]
    return network.swapped(dx), dh, dc[0] if dc else None, dweights if wanted[3] else []


@device_kernel("_cudnn_rnn_flatten_weight")
def flatten(weights, per_layer, *_):
    """It moves the weights into the buffer, though its schema does not say so."""
    buffer, views = Layout(weights, per_layer).filled(weights)
    for weight, view in zip(weights, views, strict=True):
        weight.set_(view)
    return buffer


def choose(op, mode, *args):
    if not torch.backends.cudnn.enabled:  # PyTorch then goes cell by cell
        return op._op_dk(DispatchKey.CompositeImplicitAutograd, *args)
    if op._overloadname == "data":
        x, sizes, state, weights, _, layers, dropout, train, bidirectional = args
        sizes, batch_first = sizes.tolist(), False
    else:
        x, state, weights, _, layers, dropout, train, bidirectional, batch_first = args
        sizes = []
    h, c = state if MODES[mode] == "lstm" else (state, None)
    hidden = (h if c is None else c).shape[2]
    projected = h.shape[2] if h.shape[2] != hidden else 0
    per_layer = len(weights) // (layers * (1 + bidirectional))
    buffer = Layout(weights, per_layer).buffer_under(weights)
    settings = mode, hidden, projected, layers, batch_first, dropout, train, bidirectional, sizes
    results = aten._cudnn_rnn(x, weights, per_layer, buffer, h, c, *settings, None)
    return results[: 2 if c is None else 3]


for mode, name in enumerate(MODES):
    for overload in (f"{name}.input", f"{name}.data"):
        composite(overload)(partial(choose, operator(overload), mode))


def flatten_parameters(module, original=nn.RNNBase.flatten_parameters):
    """PyTorch's own asks whether the weights are on CUDA. It leaves bf16 ones where they are."""
    weights = module._flat_weights
    if not all(weight is not None and is_on_device(weight) for weight in weights):
        return original(module)
    if torch.backends.cudnn.enabled and weights[0].dtype != torch.bfloat16:
        per_layer = len(weights) // (module.num_layers * (1 + module.bidirectional))
        sizes = module.input_size, MODES.index(module.mode.lower()), module.hidden_size
        rest = module.proj_size, module.num_layers, module.batch_first, module.bidirectional
        with torch.no_grad():
            torch._cudnn_rnn_flatten_weight(weights, per_layer, *sizes, *rest)
    return None


nn.RNNBase.flatten_parameters = flatten_parameters
