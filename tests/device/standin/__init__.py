"""A device that is not the CPU, and that behaves as CUDA does where a capture could notice.

Importing this package adds it to PyTorch for the rest of the process. Autograd gives it a backward
thread of its own. Its memory is the host's and the CPU does its arithmetic, so it shows which
operators are called, and with what shapes and dtypes. It says nothing of how a GPU rounds.
"""

from standin import (  # noqa: F401  (importing them registers their kernels)
    attention,
    autocast,
    batch_norm,
    cells,
    convolution,
    copies,
    ctc,
    nccl,
    nccl_pairs,
    norms,
    precision,
    rnn,
)
from standin.backend import DEVICE, NAME
from standin.kernels import borrow_the_rest

borrow_the_rest()

__all__ = ["DEVICE", "NAME"]
