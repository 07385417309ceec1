"""The names that the user's mesh or framework gives to groups of ranks."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from shardiff.compat import parameters_in, process_groups
from shardiff.frameworks.megatron import axis_name
from shardiff.record.names import Names
from shardiff.rendezvous.store import has_process_group

NAMELESS_GROUPS = ("default_pg", "undefined", "mesh_default")


def named_axes(names: Names) -> list[dict[str, Any]]:
    """Those that this rank lies on. Asking takes no communication."""
    if not has_process_group():
        return []
    parameters = (p for _, module in names.modules for p in parameters_in(module).values())
    meshes = {mesh for p in parameters if (mesh := getattr(p, "device_mesh", None)) is not None}
    groups = [
        (name, mesh.get_group(name))
        for mesh in meshes
        if mesh.get_coordinate() is not None
        for name in mesh.mesh_dim_names or ()
    ]
    groups += [
        (axis_name(group.group_desc.removeprefix("mesh_")), group)
        for group in process_groups()
        if group.group_desc not in NAMELESS_GROUPS
    ]
    axes = dict.fromkeys((name, tuple(dist.get_process_group_ranks(g))) for name, g in groups)
    return [{"name": name, "ranks": ranks} for name, ranks in axes if name and len(ranks) > 1]
