"""Writes tests/data/folders: what training libraries leave on disk, from tiny seeded models.

make_saved_folders.py FOLDER [NAME...]

The committed folders were written with PyTorch 2.13.0, transformers 5.17.0, accelerate 1.13.0,
DeepSpeed 0.20.3, Lightning 2.6.6, PEFT 0.22.0, sentence-transformers 6.3.0 and diffusers 0.43.0.
Only model cards and DeepSpeed's copies of its conversion scripts are left out.
NAME-truth.safetensors has the full float32 weights that DeepSpeed held when it saved NAME, with
experts under their global numbers.
"""

import os
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import frameworks.deepspeed_jobs  # noqa: F401 (sets DeepSpeed up for a CPU)
import torch
import torch.distributed as dist
from make_checkpoints import on_ranks
from ranks import start_lone_group
from safetensors.torch import save_file
from torch import nn

LEFT_OUT = shutil.ignore_patterns("README.md", "zero_to_*.py")
WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
SIZES = {
    "vocab_size": len(WORDS),
    "hidden_size": 4,
    "intermediate_size": 6,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 8,
}


def perceptron(*widths):
    return nn.Sequential(*map(nn.Linear, widths, widths[1:]))


def llama(seed=0):
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(seed)
    return LlamaForCausalLM(LlamaConfig(**SIZES))


def lora():
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(
        task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False
    )
    return get_peft_model(llama(), config)


def save_lightning(run):
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Regression(lightning.LightningModule):
        def __init__(self, rate):
            super().__init__()
            self.save_hyperparameters()
            self.net = perceptron(3, 5, 2)

        def training_step(self, batch):
            loss = self.net(batch).square().mean()
            self.log("loss", loss)
            return loss

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), self.hparams.rate)

    # ModelCheckpoint resolves its folder, and would store the absolute path in each checkpoint.
    class RelativeCheckpoint(ModelCheckpoint):
        def setup(self, *arguments, **options):
            super().setup(*arguments, **options)
            self.dirpath = os.path.relpath(self.dirpath)

    trainer = lightning.Trainer(
        default_root_dir=run.case,
        accelerator="cpu",
        max_epochs=2,
        log_every_n_steps=1,
        callbacks=[RelativeCheckpoint(save_last=True, save_top_k=-1)],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Regression(0.01), torch.utils.data.DataLoader(torch.randn(4, 3), batch_size=2))


def save_adapter(run, **options):
    lora().save_pretrained(run.case, **options)


def save_trainer(run):
    """The final adapter is one step past that of checkpoint-2."""
    from transformers import Trainer, TrainerCallback, TrainingArguments

    class SaveOnce(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 2

    arguments = TrainingArguments(
        run.case,
        max_steps=3,
        per_device_train_batch_size=2,
        learning_rate=0.01,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(len(WORDS), (6, 4))]
    trainer = Trainer(lora(), arguments, train_dataset=rows, callbacks=[SaveOnce()])
    trainer.train()
    trainer.save_model()


def save_sentence_transformer(run):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
    from transformers import BertConfig, BertModel, BertTokenizer

    BertModel(BertConfig(**SIZES)).save_pretrained("bert")
    BertTokenizer({word: n for n, word in enumerate(WORDS)}).save_pretrained("bert")
    modules = [Transformer("bert"), Pooling(4), Dense(4, 3)]
    SentenceTransformer(modules=modules, device="cpu").save(run.case, create_model_card=False)


def save_pipeline(run):
    from diffusers import DDIMScheduler, LDMPipeline, UNet2DModel, VQModel

    sizes = {
        "in_channels": 1,
        "out_channels": 1,
        "block_out_channels": (2,),
        "norm_num_groups": 1,
    }
    unet = UNet2DModel(
        sample_size=4,
        down_block_types=("DownBlock2D",),
        up_block_types=("UpBlock2D",),
        mid_block_type=None,
        layers_per_block=1,
        **sizes,
    )
    vqvae = VQModel(latent_channels=1, num_vq_embeddings=4, mid_block_add_attention=False, **sizes)
    pipeline = LDMPipeline(vqvae=vqvae, unet=unet, scheduler=DDIMScheduler())
    pipeline.save_pretrained(run.case)
    unet.save_pretrained(f"{run.case}/unet", safe_serialization=False)
    pipeline.to(torch.float16).save_pretrained(run.case, variant="fp16")


def save_accelerate(run):
    """The models have the same parameter names, and different shapes."""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    for model in (perceptron(3, 5, 2), perceptron(3, 4, 1)):
        optimizer = torch.optim.AdamW(model.parameters(), 0.01)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        model, optimizer, scheduler = accelerator.prepare(model, optimizer, scheduler)
        accelerator.backward(model(torch.randn(2, 3)).square().mean())
        optimizer.step()
        scheduler.step()
    accelerator.save_state(run.case)


def save_twice(run, first, second):
    """Other weights over the first, with another limit on the size of a shard."""
    llama(0).save_pretrained(run.case, max_shard_size=first)
    llama(1).save_pretrained(run.case, max_shard_size=second)


class Mixture(nn.Module):
    """Each rank has two of the experts of each layer."""

    def __init__(self, rank, ep_size, layers):
        from deepspeed.moe.layer import MoE

        super().__init__()
        self.first = nn.Linear(3, 3)
        self.mixtures = nn.ModuleList(
            MoE(3, perceptron(3, 2, 3), 2 * ep_size, ep_size, drop_tokens=False, use_rts=False)
            for _ in range(layers)
        )
        self.first_expert = 2 * (rank % ep_size)
        # MoE starts all experts as copies of one.
        for layer, mixture in enumerate(self.mixtures):
            for number, expert in enumerate(mixture.deepspeed_moe.experts.deepspeed_experts):
                torch.manual_seed(100 * (1 + layer) + self.first_expert + number)
                expert.load_state_dict(perceptron(3, 2, 3).state_dict())

    def forward(self, x):
        x = self.first(x)
        for mixture in self.mixtures:
            x = x + mixture(x)[0]
        return x


def train_and_save(run, model, config, optimizer=None, first_expert=0):
    import deepspeed
    from deepspeed.utils import safe_get_full_fp32_param

    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, config={"train_micro_batch_size_per_gpu": 16} | config
    )
    torch.manual_seed(run.rank)
    for _ in range(2):
        inputs = torch.randn(16, 3).to(next(model.parameters()).dtype)
        engine.backward(engine(inputs).float().square().mean())
        engine.step()
    engine.save_checkpoint(run.case)

    own, everyone = {}, [None] * run.world
    for name, parameter in model.named_parameters():
        name = re.sub(r"(?<=deepspeed_experts\.)\d+", lambda n: str(first_expert + int(n[0])), name)
        full = safe_get_full_fp32_param(parameter) if engine.zero_optimization() else parameter
        own[name] = full.detach().clone()
    dist.all_gather_object(everyone, own)
    truth = {name: tensor for weights in everyone for name, tensor in weights.items()}
    assert all(torch.equal(tensor, truth[name]) for name, tensor in own.items())
    if run.rank == 0:
        save_file(truth, f"{run.case}-truth.safetensors")


def save_moe(run, stage, ep_size, layers=2, bf16=False):
    from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer

    start_lone_group(run)
    model = Mixture(run.rank, ep_size, layers)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"name": "dense", "params": list(model.parameters())}
    )
    config = {"zero_optimization": {"stage": stage}, "bf16": {"enabled": bf16}}
    train_and_save(run, model, config, torch.optim.AdamW(groups, 0.01), model.first_expert)


def save_muon(run, stage):
    """In stages 1 and 2 one matrix lies across two partitions, and both keep all its momentum."""
    start_lone_group(run)
    config = {
        "zero_optimization": {"stage": stage, "reduce_scatter": stage < 3},
        "optimizer": {"type": "Muon", "params": {"lr": 0.01, "torch_adam": True}},
    }
    train_and_save(run, perceptron(3, 5, 7, 3), config)


FOLDERS = {
    "lightning": (save_lightning, 1),
    "peft": (save_adapter, 1),
    "peft-bin": (partial(save_adapter, safe_serialization=False), 1),
    "peft-trainer": (save_trainer, 1),
    "sentence-transformers": (save_sentence_transformer, 1),
    "diffusers": (save_pipeline, 1),
    "accelerate": (save_accelerate, 1),
    "sharded-then-whole": (partial(save_twice, first=500, second="1GB"), 1),
    "whole-then-sharded": (partial(save_twice, first="1GB", second=500), 1),
    "moe-zero0-ep2": (partial(save_moe, stage=0, ep_size=2, layers=1), 2),
    "moe-zero1-ep1": (partial(save_moe, stage=1, ep_size=1, layers=1), 2),
    "moe-zero2-ep2": (partial(save_moe, stage=2, ep_size=2), 2),
    "moe-zero2-ep2-dp4-bf16": (partial(save_moe, stage=2, ep_size=2, layers=1, bf16=True), 4),
    "muon-zero2": (partial(save_muon, stage=2), 2),
    "muon-zero3": (partial(save_muon, stage=3), 2),
}


def main():
    os.environ.update(HF_HUB_DISABLE_TELEMETRY="1", HF_HUB_OFFLINE="1", TORCHDYNAMO_DISABLE="1")
    target = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch:
        # Libraries store the paths that they are given, so all of those are relative.
        os.chdir(scratch)
        for name in sys.argv[2:] or FOLDERS:
            function, world = FOLDERS[name]
            on_ranks(function, name, world, Path(scratch))
            shutil.rmtree(target / name, ignore_errors=True)
            shutil.copytree(name, target / name, ignore=LEFT_OUT)
            for truth in Path().glob(f"{name}-truth.safetensors"):
                shutil.copyfile(truth, target / truth)
        os.chdir(target)


if __name__ == "__main__":
    main()
