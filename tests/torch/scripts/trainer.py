"""The usual transformers.Trainer script, on sequences of unequal lengths."""

import os
import sys

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments, set_seed

set_seed(0)
sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4}
model = LlamaForCausalLM(LlamaConfig(vocab_size=101, num_hidden_layers=2, **sizes))
examples = []
for length in torch.randint(3, 17, (64,)):
    tokens, is_text = torch.randint(101, (16,)), torch.arange(16) < length
    labels = tokens.where(is_text, -100)
    examples.append({"input_ids": tokens, "attention_mask": is_text.long(), "labels": labels})
arguments = TrainingArguments(
    "output",
    use_cpu=True,
    per_device_train_batch_size=4 // int(os.environ.get("WORLD_SIZE", 1)),
    gradient_accumulation_steps=2,
    average_tokens_across_devices="--mean-of-means" not in sys.argv,
    learning_rate=1e-3,
    report_to=[],
)
Trainer(model, arguments, train_dataset=examples).train()
