"""Writes tests/data/checkpoints: a tiny model in each form, for tests that need no PyTorch.

make_small_checkpoints.py FOLDER
"""

import shutil
import sys
import tempfile
from pathlib import Path

import frameworks.deepspeed_jobs  # noqa: F401 (sets DeepSpeed up for a CPU)
import make_checkpoints as full
import torch
import torch.distributed.checkpoint as dcp
from ranks import start_lone_group
from torch import nn
from torch.distributed.fsdp import fully_shard


def tiny():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 5), nn.Linear(5, 2))
    model.register_buffer("table", torch.rand(3))
    return model


def save_shards(run):
    weights, root = fully_shard(tiny()).state_dict(), run.folder.parent
    dcp.save(weights | {"epoch": 1}, checkpoint_id=root / "dcp")
    form = full.SerializationFormat.SAFETENSORS
    dcp.save(
        weights | {"epoch": 1},
        storage_writer=dcp.FileSystemWriter(root / "dcp-safetensors", serialization_format=form),
    )
    dcp.save(
        weights,
        storage_writer=dcp.HuggingFaceStorageWriter(str(root / "dcp-hf"), save_distributed=True),
    )
    (root / "dtensors").mkdir(exist_ok=True)
    torch.save(weights, root / "dtensors" / f"rank{run.rank}.pt")


def save_zero(run):
    import deepspeed

    start_lone_group(run)
    model = tiny()
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": int(run.case[-1])},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(model.parameters(), 0), config=config
    )
    engine.backward(engine(torch.ones(1, 3)).sum())
    engine.step()
    engine.save_checkpoint(run.folder.parent, run.case)


def main():
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch)
        for function, case in (
            (save_shards, "shards"),
            (save_zero, "zero2"),
            (save_zero, "zero3"),
            (full.save_megatron, "stacked"),
        ):
            full.on_ranks(function, case, 2, root)
        (root / "stacked" / "iter_0000007").rename(root / "megatron")
        full.save_hugging_face(root / "hf", tiny().state_dict())
        full.save_objects(root / "objects", torch.tensor([1.0, 2, 4, 8]))
        for name in (
            "hf",
            "dcp",
            "dcp-safetensors",
            "dcp-hf",
            "dtensors",
            "zero2",
            "zero3",
            "megatron",
            "objects",
        ):
            shutil.copytree(root / name, Path(sys.argv[1]) / name)


if __name__ == "__main__":
    main()
