"""Captures correct and faulty models on 2 and 4 Gloo ranks, without twins, a folder each."""

import copy
import json
import os
import random
import sys
from pathlib import Path

import models
import torch
import torch.distributed as dist
import torch.multiprocessing as mp
import torch.nn.functional as F
from shardiff_capture import capture
from torch.distributed.device_mesh import init_device_mesh

WEIGHT_FAULTS = ["shard-order", "duplicate-shard", "aliased-weight", "inputs-differ"]
# Which layers of a hand-sharded model each fault can be planted in.
MEGATRON_FAULTS = [
    ("missing-reduction", models.COLUMN),
    ("missing-reduction", models.ROW),
    ("bias-per-rank", models.ROW),
    ("wrong-scale", models.ROW),
    ("low-precision-reduction", models.ROW),
    ("low-precision-operands", models.COLUMN),
    ("wrong-epsilon", ("norm1", "norm2")),
    ("replicas-disagree", ("norm1", "norm2")),
]


def step(model, autocast=False):
    tokens = torch.randint(models.VOCABULARY, (2, 17), generator=torch.Generator().manual_seed(1))
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(tokens[:, :-1])
    F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten()).backward()
    return logits


def results_of(model, logits):
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    model.zero_grad()
    return [logits.detach().clone()] + [getattr(g, "_local_tensor", g) for g in gradients]


def captured_step(model, folder, autocast=False, clip=False, **options):
    plain = results_of(model, step(model, autocast))
    with capture(model, folder, shadow=False, **options) as recorder:
        logits = step(model, autocast)
        if clip:
            watched = [logits.detach().clone()] + [
                p.grad.clone() for p in model.parameters() if p.grad is not None
            ]
            recorder.clip(lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01), 0.01)
    after = results_of(model, logits)
    unchanged = all(
        torch.equal(a, b) for a, b in zip(plain, watched if clip else after, strict=True)
    )
    assert unchanged, f"capturing changed the results of {folder}"


def plant_in_weight(fault, whole, sharded, layer):
    rank, last = dist.get_rank(), dist.get_world_size() - 1
    source = whole.get_submodule(layer[:-1] + "v" if fault == "aliased-weight" else layer).weight
    held = {"shard-order": last - rank, "duplicate-shard": min(rank, last - 1)}.get(fault, rank)
    weight = sharded.get_submodule(layer).weight
    local = getattr(weight, "_local_tensor", weight)
    local.data.copy_(models.own_chunk(source, 0, held) + (0.05 if fault == "inputs-differ" else 0))


def plant(fault, whole, sharded, layer):
    module = sharded.get_submodule(layer)
    if fault in WEIGHT_FAULTS:
        plant_in_weight(fault, whole, sharded, layer)
    elif fault == "wrong-epsilon":
        module.variance_epsilon = 0.1
    elif fault == "replicas-disagree":
        module.weight.data[0] += dist.get_rank()
    elif fault == "jump":
        module.causal = False
    else:
        module.fault = fault


def make_case(root, mesh, style, dtype, fault=None, names=("q", "k"), autocast=False):
    name = f"{style}-{dtype}-{mesh.size()}-{fault}-{names[0]}{'-autocast' if autocast else ''}"
    dice = random.Random(name)
    layer = f"layers.{dice.randrange(3)}" + ("" if fault == "jump" else f".{dice.choice(names)}")
    torch.manual_seed(dice.randrange(1000))
    whole = models.Llama(bias=style == "megatron").to(getattr(torch, dtype))
    sharded = copy.deepcopy(whole)
    if style == "megatron":
        models.shard_as_megatron(sharded)
    else:
        models.shard_with_dtensor(sharded, mesh, sequence=style == "sequence")
    if fault:
        plant(fault, whole, sharded, layer)
    captured_step(whole, root / name / "full", autocast, sharded=False)
    captured_step(sharded, root / name / "sharded", autocast)
    if dist.get_rank() == 0:
        (root / name / "case.json").write_text(json.dumps({"fault": fault, "layer": layer}))


def run_rank(rank, world, root):
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", init_method=f"file://{root}/store{world}", rank=rank, world_size=world
    )
    mesh = init_device_mesh("cpu", (world,))
    make_case(root, mesh, "megatron", "float32", autocast=True)
    for dtype in ("float32", "bfloat16"):
        for style in ("dtensor", "sequence", "megatron"):
            make_case(root, mesh, style, dtype)
        for fault in WEIGHT_FAULTS:
            make_case(root, mesh, "dtensor" if dtype == "float32" else "megatron", dtype, fault)
        for fault, names in MEGATRON_FAULTS:
            if dtype == "float32" or not fault.startswith("low-precision"):
                make_case(root, mesh, "megatron", dtype, fault, names)
        make_case(root, mesh, "dtensor", dtype, "jump")
    dist.destroy_process_group()


def main():
    root = Path(sys.argv[1]).resolve()
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.manual_seed(0)
    odd = models.OddLayers()
    captured_step(odd, root / "odd-layers" / "full")
    captured_step(odd, root / "odd-layers" / "clipped", clip=True)
    captured_step(odd, root / "odd-layers" / "only", only="con*")
    hook = odd.conv.weight.register_hook(lambda grad: 2 * grad)
    captured_step(odd, root / "odd-layers" / "hooked", clip=True)
    hook.remove()
    with capture(odd, root / "odd-layers" / "freed", shadow=False):
        step(odd)
        odd.offloaded.weight.grad.untyped_storage().resize_(0)
        odd.conv.weight.grad = odd.conv.weight.grad.to_sparse()
    odd.zero_grad()
    models.offload(odd.offloaded)
    captured_step(odd, root / "odd-layers" / "sharded")
    for world in (2, 4):
        mp.spawn(run_rank, (world, root), nprocs=world)


if __name__ == "__main__":
    main()
