"""The real megatron-core on a CPU: its parallel layers, its DDP and its optimizers."""

import logging

import torch
import torch.nn.functional as F
from no_gpu import cuda_on_the_cpu, skip_triton_kernels
from ranks import CORRECT, defect, inconclusive, job, start_lone_group
from torch import nn

skip_triton_kernels("megatron")
logging.getLogger("megatron").setLevel(logging.ERROR)

from megatron.core import distributed, optimizer, parallel_state, tensor_parallel  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402


class Regressor(nn.Module):
    """Its tensors are [tokens, batch, features], with the tokens split outside the two linears."""

    def __init__(self, config):
        super().__init__()
        self.config, self.norm = config, nn.LayerNorm(16, dtype=config.params_dtype)
        self.norm.weight.sequence_parallel = config.sequence_parallel
        self.norm.bias.sequence_parallel = config.sequence_parallel
        shared = {"config": config, "init_method": config.init_method, "skip_bias_add": False}
        self.up = tensor_parallel.ColumnParallelLinear(16, 40, **shared)
        self.down = tensor_parallel.RowParallelLinear(
            40, 16, bias=False, input_is_parallel=True, **shared
        )

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))[0]))[0]


def build(run, tensor_ranks):
    start_lone_group(run)
    parallel_state.initialize_model_parallel(tensor_ranks)
    config = TransformerConfig(
        num_layers=1,
        hidden_size=16,
        num_attention_heads=2,
        init_method_std=0.2,
        use_cpu_initialization=True,
        params_dtype=run.dtype,
        bf16=run.dtype == torch.bfloat16,
        tensor_model_parallel_size=tensor_ranks,
        sequence_parallel=tensor_ranks > 1,
    )
    return Regressor(config)


def wrap(run, model):
    is_distributed = run.sharded and "distributed" in run.case
    late = {"overlap_param_gather": run.sharded and "overlapped" in run.case}
    layout = distributed.DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=is_distributed,
        overlap_grad_reduce=late["overlap_param_gather"],
        **late,
    )
    wrapped = distributed.DistributedDataParallel(model.config, layout, model)
    settings = optimizer.OptimizerConfig(
        lr=1e-2,
        bf16=model.config.bf16,
        params_dtype=run.dtype,
        clip_grad=0.1,
        use_distributed_optimizer=is_distributed,
        adam_eps=1e-6 if run.has("distributed_other_eps") else 1e-8,
        **late,
    )
    return wrapped, optimizer.get_megatron_optimizer(settings, [wrapped])


@job(
    4,
    ok=CORRECT,
    ok_distributed=CORRECT,
    ok_distributed_again=CORRECT,
    ok_distributed_overlapped=CORRECT,
    unmarked_bias=defect("norm", "missing-reduction", says="the mesh axis tp"),
    distributed_other_eps=defect("optimizer", "wrong-update", says="eps is 1e-06"),
    distributed_without_step=inconclusive("could not be read"),
)
def megatron(run):
    """Tensor and sequence parallelism on pairs of ranks, and data parallelism across the pairs."""
    with cuda_on_the_cpu():
        model = build(run, 2 if run.sharded else 1)
        batches = run.randn(2, 8, 4, 16)
        if run.sharded:
            batches = batches.chunk(2, 1)[run.rank % 2].chunk(2, 2)[run.rank // 2]
        if run.has("unmarked_bias"):
            model.norm.bias.sequence_parallel = False
        wrapped, adam = wrap(run, model)
        with run.capture(model):
            for x in batches:
                wrapped.zero_grad_buffer()
                adam.zero_grad()
                # Megatron sums over the tensor-parallel ranks, and averages over the others.
                (wrapped(x.contiguous()).float().square().sum() / x.shape[1]).backward()
                distributed.finalize_model_grads([wrapped])
                if "without_step" in run.case:
                    break
                adam.step()
