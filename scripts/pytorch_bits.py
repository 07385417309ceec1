#!/usr/bin/env python3
"""Checks that `shardiff run --backend cuda` has the bits of PyTorch's linear layer on this GPU.

pytorch_bits.py SHARDIFF [FLAG...]    The flags name the libraries. By default: --from-python
"""

import itertools
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

# Tokens, in and out. The first three are 16-byte aligned, as a real model's are, and so reach an
# H100's usual kernel. The skinny one is split along k.
SHAPES = [(384, 2048, 1024), (16, 8192, 1024), (16, 2056, 256), (384, 2050, 1024), (7, 26, 34)]
DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


def load(path: Path) -> dict[str, torch.Tensor]:
    """Reads safetensors, since a GPU node may have PyTorch and nothing else."""
    data = bytearray(path.read_bytes())
    start = 8 + int.from_bytes(data[:8], "little")
    return {
        name: torch.frombuffer(
            data[start + entry["data_offsets"][0] : start + entry["data_offsets"][1]],
            dtype=DTYPES[entry["dtype"]],
        )
        .reshape(entry["shape"])
        .to("cuda")
        for name, entry in json.loads(data[8:start]).items()
        if name != "__metadata__"
    }


def differing_tensors(shardiff: str, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [shardiff, "run", "column-linear", "--ranks", "1", "--backend", "cuda", *flags]
        subprocess.run([*command, "--save", folder], check=True, stdout=subprocess.DEVNULL)
        saved = load(Path(folder, "full.safetensors"))
    # Copies, since a tensor's alignment changes which kernels qualify.
    x, weight = (saved[name].clone().requires_grad_() for name in ("input", "weight"))
    output = torch.nn.functional.linear(
        x, weight, saved["bias"].clone() if "bias" in saved else None
    )
    grad_input, grad_weight = torch.autograd.grad(output, [x, weight], saved["grad_output"].clone())
    results = {"output": output, "grad_input": grad_input, "grad_weight": grad_weight}
    return [name for name, value in results.items() if not torch.equal(value, saved[name])]


def main() -> int:
    libraries = sys.argv[2:] or ["--from-python", sys.executable]
    failed = 0
    for (tokens, inputs, outputs), (dtype, bias) in itertools.product(
        SHAPES, [("bf16", "fused"), ("bf16", "none"), ("fp16", "fused"), ("fp32", "fused")]
    ):
        flags = f"--tokens {tokens} --in {inputs} --out {outputs} --dtype {dtype} --bias {bias}"
        differing = differing_tensors(sys.argv[1], flags.split() + libraries)
        outcome = f"{', '.join(differing)} differ" if differing else "same bits"
        print(f"{flags}: {outcome}", flush=True)
        failed += bool(differing)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
