"""Import it first. It switches Triton's interpreter on, and gives it what a GPU would have."""

import os

import pytest

os.environ["TRITON_INTERPRET"] = "1"
pytest.importorskip("triton", reason="it needs Triton, which scripts/test installs")

import ml_dtypes
import numpy as np
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

numpy_dtype, as_argument = interpreter._get_np_dtype, interpreter._implicit_cvt


def dtype_with_bf16(dtype):
    """The interpreter would compute with bf16's bits as integers."""
    is_bf16 = not dtype.is_ptr() and dtype.scalar == tl.bfloat16
    return np.dtype(ml_dtypes.bfloat16) if is_bf16 else numpy_dtype(dtype)


def handle(values, dtype):
    return interpreter.TensorHandle(np.asarray(values).astype(dtype_with_bf16(dtype)), dtype.scalar)


def float_as_tensor(argument):
    is_float = isinstance(argument, float)
    return (
        interpreter.interpreter_semantic.to_tensor(argument) if is_float else as_argument(argument)
    )


interpreter._get_np_dtype, interpreter._implicit_cvt = dtype_with_bf16, float_as_tensor
interpreter.InterpreterBuilder.cast_impl = lambda _, source, dtype: handle(source.data, dtype)
interpreter.InterpreterBuilder.get_bf16 = lambda _, number: handle([number], tl.bfloat16)
libdevice.rsqrt = lambda x: tl.tensor(handle(x.handle.data**-0.5, x.dtype), x.type)
libdevice.tanh = lambda x: tl.tensor(handle(np.tanh(x.handle.data), x.dtype), x.type)
