"""Saves one small model in every form that compare reads, with the real writers.

make_checkpoints.py FOLDER [frameworks]
"""

import dataclasses
import io
import json
import pickle
import sys
import types
from collections import namedtuple
from pathlib import Path

import numpy as np
import torch
import torch.distributed.checkpoint as dcp
from ranks import Run, finish, start_lone_group, start_ranks
from safetensors.torch import save_file
from torch import nn
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(slots=True)
class Slotted:
    value: torch.Tensor


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.q = nn.LayerNorm(8), nn.Linear(8, 16, bias=False)
        self.up, self.down = nn.Linear(16, 12), nn.Linear(12, 8)

    def forward(self, x):
        return x + self.down(self.up(self.q(self.norm(x))).tanh())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.layers = nn.Embedding(13, 8), nn.ModuleList(Layer() for _ in range(2))
        self.head = nn.Linear(8, 13, bias=False)
        self.register_buffer("table", torch.rand(3))

    def forward(self, ids):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x)
        return self.head(x)


def save_hugging_face(folder, weights, config=None):
    folder.mkdir()
    files = {name: f"model-0000{1 + n % 2}-of-00002.safetensors" for n, name in enumerate(weights)}
    for file in set(files.values()):
        own = {name: weights[name].contiguous().clone() for name in files if files[name] == file}
        save_file(own, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    if config:
        (folder / "config.json").write_text(json.dumps(config))


def save_from_mesh(run):
    """FSDP2 across tensor parallelism, or one process. Only the state moves, at a rate of 0."""
    model, root = Model(), run.folder.parent
    if run.world > 1:
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        for layer in model.layers:
            parallelize_module(
                layer, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()}
            )
        fully_shard(model, mesh=mesh["dp"])
    optimizer = torch.optim.AdamW(model.parameters(), 0, foreach=False)
    for parameter in model.parameters():
        parameter.grad = parameter.detach().clone()
    optimizer.step()
    weights, state = get_state_dict(model, optimizer)
    dcp.save(
        {"model": weights, "optim": state, "epoch": run.world},
        checkpoint_id=root / f"trained{run.world}",
    )
    if run.world == 1:
        return
    dcp.save(weights, checkpoint_id=root / "dcp")
    writer = dcp.FileSystemWriter(
        root / "dcp-safetensors", serialization_format=SerializationFormat.SAFETENSORS
    )
    dcp.save(weights | {"epoch": 3}, storage_writer=writer)
    dcp.save(
        weights,
        storage_writer=dcp.HuggingFaceStorageWriter(str(root / "dcp-hf"), save_distributed=True),
    )
    for name in ("dtensors", "drifted"):
        (root / name).mkdir(exist_ok=True)
        torch.save(weights, root / name / f"rank{run.rank}.pt")
        weights["layers.1.norm.bias"].to_local().add_(run.rank % 2)


def conversions(w):
    q, up = w["layers.1.q.weight"], w["layers.0.up.weight"]
    first, second = w["layers.0.down.weight"], w["layers.1.down.weight"]
    return {
        "shards": {"layers.1.q.weight": torch.cat(q.chunk(2)[::-1])},
        "sections": {"layers.0.up.weight": up[[*range(2, 9), 0, 1, *range(9, 12)]]},
        "rope": {"layers.1.q.weight": q.view(2, 2, 4, 8).transpose(1, 2).reshape(16, 8)},
        "transposed": {"layers.0.up.weight": up.T},
        "twice": {"layers.1.down.weight": first},
        "exchanged": {"layers.0.down.weight": second, "layers.1.down.weight": first},
        "padded": {"embed.weight": nn.functional.pad(w["embed.weight"], (0, 0, 0, 3))},
        "cast": {name: tensor.bfloat16() for name, tensor in w.items()},
        "widened": {"head.weight": w["head.weight"].half().float()},
        "retrained": {"layers.1.q.weight": q + torch.rand_like(q)},
    }


def save_conversions(root):
    weights = Model().state_dict()
    save_hugging_face(root / "hf", weights)
    for name, changes in conversions(weights).items():
        save_hugging_face(root / name, weights | changes)
    for name, changes in (
        ("renamed", {}),
        ("renamed-exchanged", conversions(weights)["exchanged"]),
    ):
        renamed = {
            key.replace("layers", "net.blocks").replace("down", "fc2"): t
            for key, t in (weights | changes).items()
        }
        save_hugging_face(root / name, renamed)
    save_hugging_face(root / "tied", weights | {"head.weight": weights["embed.weight"]})
    del weights["head.weight"]
    save_hugging_face(root / "headless", weights, {"tie_word_embeddings": False})
    save_hugging_face(root / "headless-tied", weights, {"tie_word_embeddings": True})


def save_objects(folder, t):
    """Each file has `t` in some place that is easy to overlook."""
    folder.mkdir()
    inner, layer = io.BytesIO(), nn.Linear(4, 1, bias=False)
    torch.save(t, inner)
    layer.weight.data = t[None]
    family = [types.SimpleNamespace() for _ in range(12)]
    for member in family:
        member.others = family
    family[5].value = t
    holders = {
        "family": family,
        "namedtuple": Pair(1, t),
        "dataclass": Slotted(t),
        "namespace": types.SimpleNamespace(cache=[types.SimpleNamespace(keys=t)]),
        "topk": t.topk(4),
        "numpy": np.asfortranarray(t.numpy().reshape(2, 2)),
        "stream": inner,
        "module": layer,
        "key": {t: 1},
        "fnuz": t.to(torch.float8_e4m3fnuz),
        "e8m0": t.to(torch.float8_e8m0fnu),
    }
    for name, holder in holders.items():
        torch.save({"same": torch.ones(2), "held": holder}, folder / f"{name}.pt")
    both = {"same": torch.ones(2), "held": t}
    torch.save(both, folder / "legacy.pt", _use_new_zipfile_serialization=False)
    for protocol in (2, 5):
        (folder / f"tensors{protocol}.pkl").write_bytes(pickle.dumps(both, protocol))
        (folder / f"arrays{protocol}.pkl").write_bytes(
            pickle.dumps([np.ones(2), t.numpy()], protocol)
        )
    with open(folder / "two.pt", "wb") as saved, open(folder / "two.npy", "wb") as arrays:
        for each in both.values():
            torch.save(each, saved)
            np.save(arrays, each.numpy())
    np.savez(folder / "objects.npz", same=np.ones(2), held={"inner": t.numpy()})
    np.savez(folder / "accent.npz", **{"entrée": t.numpy()})


def save_codes(root):
    codes = torch.arange(256, dtype=torch.uint8)
    kinds = (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu)
    narrow = {str(kind): codes.clone().view(kind) for kind in kinds}
    torch.save(narrow, root / "codes.pt")
    torch.save({name: tensor.float() for name, tensor in narrow.items()}, root / "decoded.pt")


def save_zero(run):
    import deepspeed
    import frameworks.deepspeed_jobs  # noqa: F401 (sets DeepSpeed up for a CPU)
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    start_lone_group(run)
    model = Model()
    model.head.weight, model.layers[0].q.weight.requires_grad = model.embed.weight, False
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == dims]} for dims in (1, 2)]
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "zero_optimization": {"stage": int(run.case[-1])},
    }
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=torch.optim.AdamW(groups), config=config
    )
    engine.backward(engine(torch.arange(13)).square().sum())
    engine.step()
    engine.save_checkpoint(run.folder.parent / run.case)
    if run.rank == 0:
        joined = get_fp32_state_dict_from_zero_checkpoint(run.folder.parent / run.case)
        joined.setdefault("layers.0.q.weight", Model().layers[0].q.weight.data)  # stage 1 drops it
        torch.save(joined, run.folder.parent / f"{run.case}.pt")


def save_megatron(run):
    from frameworks.megatron_jobs import build
    from megatron.core import dist_checkpointing
    from no_gpu import cuda_on_the_cpu

    with cuda_on_the_cpu():
        layers, sharded = [build(run, run.world)], {}
        layers.append(type(layers[0])(layers[0].config))
        for number, layer in enumerate(layers):
            for name in ("up", "down"):
                # As TransformerBlock does: one key for all layers, with the layer as a first axis.
                own = getattr(layer, name).sharded_state_dict(
                    f"decoder.layers.{name}.",
                    [(0, number, 2)],
                    {
                        "dp_cp_group": torch.distributed.new_group(
                            [run.rank], use_local_synchronization=True
                        )
                    },
                )
                sharded |= {f"{number}.{key}": value for key, value in own.items()}
        folder = run.folder.parent / run.case / "iter_0000007"
        folder.mkdir(parents=True, exist_ok=True)
        dist_checkpointing.save(sharded | {"iteration": 7}, str(folder))
    (folder.parent / "latest_checkpointed_iteration.txt").write_text("7\n")
    if run.world == 1:
        plain = nn.ModuleList(layers).state_dict(prefix="decoder.layers.")
        torch.save(
            {k: t for k, t in plain.items() if "norm" not in k and t is not None},
            run.folder.parent / "megatron.pt",
        )


def on_ranks(function, case, world, root):
    folder = root / f"{case}-ranks"
    folder.mkdir()
    runs = [Run(case, torch.float32, "sharded", rank, world, folder) for rank in range(world)]
    if not finish(start_ranks(function, runs)):
        raise SystemExit(f"{case} failed")


def main():
    root = Path(sys.argv[1]).resolve()
    if sys.argv[2:]:
        import frameworks.deepspeed_jobs
        import frameworks.megatron_jobs  # noqa: F401 (once here, and not in every rank)

        for stage in (1, 2, 3):
            on_ranks(save_zero, f"zero{stage}", 3, root)
        for world in (1, 2):
            on_ranks(save_megatron, f"megatron{world}", world, root)
        return
    for world in (1, 4):
        on_ranks(save_from_mesh, f"mesh{world}", world, root)
    save_conversions(root)
    save_codes(root)
    for name, last in (("a", 8.0), ("b", 16.0)):
        save_objects(root / name, torch.tensor([1, 2, 4, last]))


if __name__ == "__main__":
    main()
