"""transformers' Llama in one process, against megatron-core's GPT with the same weights."""

import torch
import transformers
from no_gpu import cuda_on_the_cpu, skip_triton_kernels
from ranks import CORRECT, defect, job, start_lone_group

skip_triton_kernels("megatron")

from megatron.core import parallel_state  # noqa: E402
from megatron.core.models.gpt import GPTModel  # noqa: E402
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec  # noqa: E402
from megatron.core.tensor_parallel import random  # noqa: E402
from megatron.core.transformer import TransformerConfig  # noqa: E402

VOCABULARY, WIDTH, HIDDEN, HEADS, GROUPS, LENGTH = 64, 32, 48, 4, 2, 10


def llama(run):
    config = transformers.LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=WIDTH,
        intermediate_size=HIDDEN,
        num_hidden_layers=2,
        num_attention_heads=HEADS,
        num_key_value_heads=GROUPS,
        initializer_range=0.2,
        rms_norm_eps=1e-5,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=run.dtype)


def gpt(run):
    start_lone_group(run)
    parallel_state.initialize_model_parallel(run.world)
    random.get_cuda_rng_tracker().fork = torch.enable_grad  # there is no dropout to seed
    config = TransformerConfig(
        num_layers=2,
        hidden_size=WIDTH,
        ffn_hidden_size=HIDDEN,
        num_attention_heads=HEADS,
        num_query_groups=GROUPS,
        normalization="RMSNorm",
        gated_linear_unit=True,
        activation_func=torch.nn.functional.silu,
        add_bias_linear=False,
        hidden_dropout=0.0,
        attention_dropout=0.0,
        use_cpu_initialization=True,
        params_dtype=run.dtype,
        bf16=run.dtype == torch.bfloat16,
        tensor_model_parallel_size=run.world,
        rotary_interleaved=run.has("interleaved_rotary"),
    )
    layers = get_gpt_layer_local_spec(normalization="RMSNorm")
    return GPTModel(config, layers, VOCABULARY, LENGTH, position_embedding_type="rope").to(
        run.dtype
    )


@torch.no_grad()
def convert(run, source, target):
    target.embedding.word_embeddings.weight.copy_(run.share(source.model.embed_tokens.weight))
    target.output_layer.weight.copy_(run.share(source.lm_head.weight))
    for own, theirs in zip(source.model.layers, target.decoder.layers, strict=True):
        a, m = own.self_attn, own.mlp
        groups = [each.weight.view(GROUPS, -1, WIDTH) for each in (a.q_proj, a.k_proj, a.v_proj)]
        theirs.self_attention.linear_qkv.weight.copy_(run.share(torch.cat(groups, 1)).flatten(0, 1))
        theirs.self_attention.linear_proj.weight.copy_(run.share(a.o_proj.weight, 1))
        halves = [m.gate_proj.weight, m.up_proj.weight]
        halves = [torch.cat(halves)] if run.has("halves_cut_together") else halves
        theirs.mlp.linear_fc1.weight.copy_(torch.cat([run.share(each) for each in halves]))
        theirs.mlp.linear_fc2.weight.copy_(run.share(m.down_proj.weight, 1))


def train(run, model, loss_of):
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
    batches = torch.randint(VOCABULARY, (2, 3, LENGTH + 1), generator=torch.manual_seed(1))
    with run.capture(model):
        for batch in batches:
            optimizer.zero_grad()
            loss_of(batch[:, :-1].contiguous(), batch[:, 1:].contiguous()).backward()
            optimizer.step()


@job(
    2,
    ok=CORRECT,
    interleaved_rotary=defect("model.layers.0.self_attn", "wrong-positions"),
    halves_cut_together=defect("model.layers.0.mlp", "shard-order"),
    gradient_doubled=defect("model.layers.1.post_attention_layernorm", "wrong-scale"),
)
def port_to_megatron(run):
    source = llama(run)
    if not run.sharded:

        def loss_of(tokens, targets):
            logits = source(tokens).logits.float()
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

        return train(run, source, loss_of)
    with cuda_on_the_cpu():
        model = gpt(run)
        convert(run, source, model)
        # Its cache of angles asks for a GPU.
        model.rotary_pos_emb.forward = lambda length, **_: model.rotary_pos_emb.get_emb(length)
        if run.has("gradient_doubled"):
            model.decoder.layers[1].pre_mlp_layernorm.weight.register_hook(lambda each: 2 * each)
        positions = torch.arange(LENGTH).expand(3, -1)
        hidden = torch.ones(1, 1, LENGTH, LENGTH, dtype=torch.bool).triu(1)
        train(run, model, lambda x, y: model(x, positions, hidden, labels=y).mean())
