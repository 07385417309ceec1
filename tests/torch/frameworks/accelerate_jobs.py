"""Models that the real Accelerate has offloaded, against the same models in memory."""

import accelerate
import torch
from ranks import CORRECT, defect, inconclusive, job
from torch import nn


class Gain(nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = nn.Parameter(torch.rand(16))
        self.register_buffer("shift", torch.rand(16))

    def forward(self, x):
        return x * self.gain + self.shift


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.gain = nn.Embedding(16, 16), Gain()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)
        self.head = nn.Linear(16, 16, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, ids):
        return self.head(self.second(self.first(self.gain(self.embedding(ids))).tanh()))


def reuse_an_address(model, weight):
    """Accelerate caches loaded tied weights by the address of the offloaded copy. This is the
    entry that stays behind when that copy is freed, and `second.weight` is read into its memory."""
    hook = model.second._hf_hook
    address = hook.weights_map["weight"].data_ptr()
    hook.tied_params_map[address] = {hook.execution_device: nn.Parameter(weight)}


@job(
    1,
    ok=CORRECT,
    ok_disk=CORRECT,
    stale_cache=defect("second", "aliased-weight", says="the values of embedding.weight"),
    other_gain=defect("gain", "inputs-differ"),
    trained=inconclusive("could not be read"),
)
def offload(run):
    model, ids = Tied().to(run.dtype), torch.randint(16, (2, 7))
    tied = model.embedding.weight.detach().clone()
    if run.has("other_gain"):
        model.gain.gain.data[3] *= 2
    if run.has("ok_disk"):
        accelerate.disk_offload(model, run.folder / "disk", "cpu", offload_buffers=True)
    elif run.sharded:
        places = {name: "cpu" if name == "first" else "disk" for name, _ in model.named_children()}
        accelerate.dispatch_model(model, places, "cpu", offload_dir=run.folder / "disk")
    if run.has("stale_cache"):
        hook = model.second._hf_hook
        hook.weights_map = {name: hook.weights_map[name] for name in ("weight", "bias")}
        reuse_an_address(model, tied)
    with run.capture(model), torch.set_grad_enabled(run.case == "trained"):
        outputs = [model(ids), model(ids.flip(1))]
        if run.case == "trained":
            sum(outputs).float().square().sum().backward()
