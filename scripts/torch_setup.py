"""Prints the NVIDIA libraries that this Python's PyTorch loads, and its workspace sizes in bytes.

`shardiff --from-python` holds a copy of this file, and gpu-check runs it.
"""

import os
import re
import tempfile
from pathlib import Path


def workspace_sizes(log: Path) -> dict[str, int]:
    import torch

    if not torch.cuda.is_available():
        return {}
    names = ("cublas_workspace", "cublaslt_workspace")
    if all(hasattr(torch.backends.cuda, f"{name}_size") for name in names):
        return {name: getattr(torch.backends.cuda, f"{name}_size")() for name in names}
    # An older PyTorch cannot be asked, but cuBLASLt logs the size that a linear layer gives it.
    x = torch.ones(64, 64, dtype=torch.float16, device="cuda")
    torch.nn.functional.linear(x, x, x[0])
    torch.cuda.synchronize()
    text = log.read_text() if log.exists() else ""
    given = re.search(r"\[Trace]\[cublasLtMatmul].* workSpaceSizeInBytes=(\d+)", text)
    return {"cublaslt_workspace": int(given[1])} if given else {}


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "gemms.log")
        os.environ.pop("CUBLASLT_LOG_LEVEL", None)
        os.environ.update(CUBLASLT_LOG_MASK="2", CUBLASLT_LOG_FILE=str(log))
        for name, size in workspace_sizes(log).items():
            print(f"{name}={size}")
    maps = Path("/proc/self/maps").read_text()
    print(*sorted(set(re.findall(r"/.*/lib(?:cublas|cublasLt|nccl)\.so.*", maps))), sep="\n")


if __name__ == "__main__":
    main()
