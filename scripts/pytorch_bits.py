#!/usr/bin/env python3
"""Check that `shardiff run --backend cuda` has the bits of PyTorch's linear layer on this GPU."""

import itertools
import subprocess
import sys
import tempfile

import torch
from safetensors.torch import load_file

SHAPES = [(7, 26, 34), (384, 2050, 1024)]


def differing_tensors(shardiff: str, flags: list[str]) -> list[str]:
    with tempfile.TemporaryDirectory() as folder:
        command = [shardiff, "run", "column-linear", "--ranks", "1", "--backend", "cuda", *flags]
        subprocess.run(
            [*command, "--from-python", sys.executable, "--save", folder],
            check=True,
            stdout=subprocess.DEVNULL,
        )
        saved = load_file(f"{folder}/full.safetensors", device="cuda")
    # Copies, since a tensor's alignment changes which kernels qualify.
    x, weight = (saved[name].clone().requires_grad_() for name in ("input", "weight"))
    output = torch.nn.functional.linear(
        x, weight, saved["bias"].clone() if "bias" in saved else None
    )
    grad_input, grad_weight = torch.autograd.grad(output, [x, weight], saved["grad_output"].clone())
    results = {"output": output, "grad_input": grad_input, "grad_weight": grad_weight}
    return [name for name, value in results.items() if not torch.equal(value, saved[name])]


def main() -> int:
    failed = 0
    for (tokens, inputs, outputs), (dtype, bias) in itertools.product(
        SHAPES, [("bf16", "fused"), ("bf16", "none"), ("fp16", "fused"), ("fp32", "fused")]
    ):
        flags = f"--tokens {tokens} --in {inputs} --out {outputs} --dtype {dtype} --bias {bias}"
        differing = differing_tensors(sys.argv[1], flags.split())
        print(f"{flags}: {', '.join(differing) + ' differ' if differing else 'same bits'}")
        failed += bool(differing)
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
