"""Writes the small models that the scripts here load: checkpoints.py FOLDER"""

import sys

import torch
import transformers

SIZES = {"vocab_size": 250, "hidden_size": 128, "intermediate_size": 192, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
SIZES |= {"initializer_range": 0.08, "tie_word_embeddings": False}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64, "head_dim": 32}
CONFIGS = {
    "dense": transformers.LlamaConfig(**SIZES),
    "experts": transformers.Qwen3MoeConfig(**SIZES, **EXPERTS, norm_topk_prob=True),
}

for name, config in CONFIGS.items():
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for key, parameter in model.named_parameters():
        if "input_layernorm" in key:
            parameter.data.uniform_(0.5, 1.5)
    model.bfloat16().save_pretrained(f"{sys.argv[1]}/{name}")
