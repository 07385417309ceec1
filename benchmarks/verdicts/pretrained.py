"""Every linear and norm layer of pretrained models, with its operands on real text."""

import importlib
from collections.abc import Iterator
from typing import Any

import torch
from layers import Layer
from torch import Tensor, nn

MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2")
TEXT = (
    "A river does not run straight for long. Water that moves a little faster along one bank "
    "wears it away, and drops the sand on the other side, where the current is slow. Over 200 "
    "years the bend grows into a loop, until one spring flood cuts across its neck and leaves a "
    "curved lake behind. What would a map drawn in 1820 show?"
)


def layer_of(module: Any, x: Tensor, gradient: Tensor, label: str) -> Layer:
    name = type(module).__name__
    weight = module.weight.T if name == "Conv1D" else module.weight
    operands = {"input": x.flatten(0, -2), "grad_output": gradient.flatten(0, -2), "weight": weight}
    if getattr(module, "bias", None) is not None:
        operands["bias"] = module.bias
    kind = {"LayerNorm": "layernorm", "Linear": "linear", "Conv1D": "linear"}.get(name, "rmsnorm")
    eps = getattr(module, "eps", getattr(module, "variance_epsilon", 1e-5))
    return Layer(kind, {n: t.detach().contiguous() for n, t in operands.items()}, label, eps)


def pretrained_layers(model_name: str, dtype: torch.dtype) -> Iterator[Layer]:
    transformers = importlib.import_module("transformers")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_name, dtype=dtype)
    tokens = transformers.AutoTokenizer.from_pretrained(model_name)(
        TEXT, return_tensors="pt"
    ).input_ids
    seen: dict[nn.Module, tuple[Tensor, Tensor]] = {}

    def keep(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        seen[module] = (inputs[0], output)

    names = {
        m: n
        for n, m in model.named_modules()
        if type(m).__name__.endswith(("Linear", "Conv1D", "Norm"))
    }
    for module in names:
        module.register_forward_hook(keep)
    loss = model(tokens, labels=tokens).loss
    gradients = torch.autograd.grad(loss, [output for _, output in seen.values()])
    for (module, (x, _)), gradient in zip(seen.items(), gradients, strict=True):
        yield layer_of(module, x, gradient, f"{model_name} {names[module]} {dtype}")
