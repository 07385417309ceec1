"""The real DeepSpeed on a CPU, against plain PyTorch."""

import logging
import os
import sys

import torch
import torch.nn.functional as F
from ranks import CORRECT, defect, inconclusive, job, start_lone_group
from torch import nn

os.environ.update(DS_ACCELERATOR="cpu", MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
# It finds ninja, which builds its kernels, on the path.
os.environ["PATH"] += os.pathsep + os.path.dirname(sys.executable)

import deepspeed
from deepspeed.ops.adam import DeepSpeedCPUAdam

deepspeed.utils.logger.setLevel(logging.ERROR)
# Shared-memory collectives are for inference, and slow to compile.
sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None

# On a CPU, offloading passes the norm through torch.FloatTensor, which rounds its twin too. Adam
# may magnify that.
ROUNDED_NORM = CORRECT | {"sensitivity": 0.1}


def tagger(run):
    """Its sizes divide by no number of ranks, and its first and last weights are tied."""
    layers = [nn.Embedding(23, 11), nn.Linear(11, 17), nn.LayerNorm(17), nn.GELU()]
    model = nn.Sequential(*layers, nn.Linear(17, 11), nn.Linear(11, 23, bias=False))
    model[5].weight = model[0].weight
    return model.to(run.dtype)


def groups_of(model):
    matrices = [p for p in model.parameters() if p.dim() == 2]
    vectors = [p for p in model.parameters() if p.dim() == 1]
    return [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]


def loss_of(model, ids):
    return F.cross_entropy(model(ids).float().flatten(0, 1), ids.flip(1).flatten())


def train_plainly(run, model, batches, most):
    optimizer = torch.optim.AdamW(groups_of(model), 1e-2)
    with run.capture(model):
        for ids in batches:
            optimizer.zero_grad()
            loss_of(model, ids).backward()
            if most:
                nn.utils.clip_grad_norm_(model.parameters(), most)
            if "without_step" in run.case:
                break
            optimizer.step()


@job(
    3,
    ok_stage1=CORRECT,
    ok_stage2=CORRECT,
    ok_stage2_clipped=CORRECT,
    ok_stage3=CORRECT,
    ok_stage3_clipped=CORRECT,
    ok_stage3_accumulated=CORRECT,
    ok_stage2_cpu_adam=CORRECT,
    ok_stage2_cpu_adam_clipped=ROUNDED_NORM,
    ok_stage3_cpu_adam=CORRECT,
    ok_stage3_cpu_adam_clipped=ROUNDED_NORM,
    stage2_cpu_adam_coupled_decay=defect(
        "optimizer", "wrong-update", says="decoupled_weight_decay"
    ),
    stage2_cpu_adam_misbuilt=defect("optimizer", "wrong-update", dtype="float32"),
    stage3_other_beta=defect("optimizer", "wrong-update", says="betas[1] is 0.99 where"),
    stage3_doubled_gain=defect("2", "wrong-scale"),
    stage2_without_step=inconclusive("could not be read"),
    stage3_without_step=inconclusive("could not be read"),
)
def zero(run):
    model, batches = tagger(run), torch.randint(23, (2, 6, 5))
    most = 0.3 * ("clipped" in run.case)
    if not run.sharded:
        return train_plainly(run, model, batches, most)
    start_lone_group(run)
    pieces = 2 if "accumulated" in run.case else 1
    sharding = {"stage": int(run.case.partition("stage")[2][0]), "reduce_bucket_size": 300}
    sharding |= {"allgather_bucket_size": 300, "stage3_param_persistence_threshold": 20}
    settings = {"lr": 1e-2, "betas": (0.9, 0.99 if "other_beta" in run.case else 0.999)}
    if "cpu_adam" in run.case:
        sharding["offload_optimizer"] = {"device": "cpu"}
        is_coupled = "coupled" in run.case or "misbuilt" in run.case
        optimizer = DeepSpeedCPUAdam(groups_of(model), **settings, adamw_mode=not is_coupled)
        # The Python object then claims another formula than its kernel computes.
        optimizer.adam_w_mode |= "misbuilt" in run.case
    else:
        optimizer = torch.optim.AdamW(groups_of(model), **settings)
    config = {
        "train_micro_batch_size_per_gpu": 2 // pieces,
        "gradient_accumulation_steps": pieces,
        "gradient_clipping": most,
        "zero_optimization": sharding,
        "bf16": {"enabled": run.dtype == torch.bfloat16},
    }
    if "doubled_gain" in run.case:
        model[2].weight.register_hook(lambda gradient: 2 * gradient)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    with run.capture(engine):
        for ids in batches:
            for piece in run.share(ids).chunk(pieces):
                engine.backward(loss_of(engine, piece))
                if "without_step" in run.case:
                    return None
                engine.step()
