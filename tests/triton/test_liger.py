"""A Llama with Liger's kernels, interpreted, against the plain one. No GPU takes part."""

import interpreter  # noqa: F401

# isort: split
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import shardiff
import torch
import torch.distributed.tensor  # Liger uses it, and does not import it
import torch.nn.functional as F
from liger_kernel import ops
from one_layer import assert_exact
from support import report
from transformers import LlamaConfig, LlamaForCausalLM
from transformers.models.llama import modeling_llama as llama
from triton.language.semantic import TritonSemantic
from triton.runtime.interpreter import GridExecutor

KERNELS = {
    "_rms_norm_forward_kernel": "rms_norm.py",
    "_rms_norm_backward_kernel": "rms_norm.py",
    "_triton_rope": "rope.py",
    "_swiglu_forward_kernel": "swiglu.py",
    "_swiglu_backward_kernel": "swiglu.py",
    "liger_cross_entropy_kernel": "cross_entropy.py",
}


def norm(module, x):
    return ops.LigerRMSNormFunction.apply(x, module.weight, module.variance_epsilon)


def mlp(module, x):
    return module.down_proj(ops.LigerSiLUMulFunction.apply(module.gate_proj(x), module.up_proj(x)))


def plant_fault(kernel, cleanup):
    """All the floats that it stores are 1.000001 times too large."""
    run, store = GridExecutor.__call__, TritonSemantic.store

    def store_too_much(semantic, pointer, value, *rest):
        if value.dtype.is_floating():
            value = semantic.mul(value, semantic.to_tensor(1.000001), False)
        return store(semantic, pointer, value, *rest)

    def run_with_fault(executor, *args, **kwargs):
        is_faulty = executor.fn.__name__ == kernel
        with patch.object(TritonSemantic, "store", store_too_much if is_faulty else store):
            return run(executor, *args, **kwargs)

    cleanup.enter_context(patch.object(GridExecutor, "__call__", run_with_fault))


def capture(folder, with_liger, faulty_kernel=None):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    model = LlamaForCausalLM(LlamaConfig(**sizes, num_attention_heads=4, num_key_value_heads=2))
    model, tokens = model.bfloat16(), torch.randint(64, (2, 7))
    with ExitStack() as cleanup:
        if with_liger:
            cleanup.enter_context(patch.object(llama.LlamaRMSNorm, "forward", norm))
            cleanup.enter_context(patch.object(llama.LlamaMLP, "forward", mlp))
            cleanup.enter_context(
                patch.object(llama, "apply_rotary_pos_emb", ops.LigerRopeFunction.apply)
            )
            plant_fault(faulty_kernel, cleanup)
        with shardiff.capture(model, folder):
            logits = model(tokens[:, :-1], use_cache=False).logits.flatten(0, 1).float()
            labels = tokens[:, 1:].flatten()
            if with_liger:
                ops.LigerCrossEntropyFunction.apply(logits, labels, None)[0].backward()
            else:
                F.cross_entropy(logits, labels).backward()
    return folder


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return capture(tmp_path_factory.mktemp("plain"), False)


def test_it_passes(plain):
    assert_exact(report("check", plain, capture("liger", True)))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_fault_of_a_millionth_is_found_at_its_launch(plain, kernel):
    result = report("check", plain, capture("liger", True, kernel))
    assert result["verdict"] == "defect"
    assert result["source"][0]["file"] == f"liger_kernel/ops/{KERNELS[kernel]}"
    assert result["step"]["fault"]["line"]["operator"] == kernel
