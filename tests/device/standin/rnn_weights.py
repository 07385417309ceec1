"""cuDNN's one buffer for all the weights of a recurrent network."""

import torch


class Layout:
    """The matrices of every layer and direction come first, and then the biases.

    The biases have their room even in a network without any, and are zero there.
    """

    def __init__(self, weights, per_layer):
        """`weights` are w_ih, w_hh, [b_ih, b_hh], [w_hr], for each layer and direction in turn."""
        self.shapes = [weight.shape for weight in weights]
        self.starts, self.size = [0] * len(weights), 0
        for is_bias in (False, True):
            for number, shape in enumerate(self.shapes):
                if (len(shape) == 1) == is_bias:
                    self.starts[number], self.size = self.size, self.size + shape.numel()
        if per_layer < 4:
            self.size += len(weights) // per_layer * 2 * self.shapes[0][0]

    def views(self, buffer):
        pairs = zip(self.starts, self.shapes, strict=True)
        return [buffer[start : start + shape.numel()].view(shape) for start, shape in pairs]

    def filled(self, weights, dtype=None):
        """A new buffer with the weights' values, and their views of it."""
        buffer = torch.zeros(self.size, dtype=dtype or weights[0].dtype, device=weights[0].device)
        # Each piece is a tensor of its own to autograd, as it is when cuDNN points at it.
        pieces = [buffer.new_empty(0).set_(view) for view in self.views(buffer)]
        return buffer, [piece.copy_(w) for piece, w in zip(pieces, weights, strict=True)]

    def buffer_under(self, weights):
        """The buffer that the weights are views of, or None if they lie elsewhere."""
        storage = weights[0].untyped_storage()
        places = [(w.untyped_storage()._cdata, w.storage_offset()) for w in weights]
        if places != [(storage._cdata, start) for start in self.starts]:
            return None
        buffer = torch.empty(0, dtype=weights[0].dtype, device=weights[0].device).set_(storage)
        return buffer if len(buffer) == self.size else None
