"""transformers' own engine: continuous_batching.py MODEL [fault]"""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, ContinuousBatchingConfig, GenerationConfig

PROMPTS = [[(5 * i + 2) % 250 for i in range(21)], [(13 * i + 7) % 250 for i in range(6)]]

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
if "fault" in sys.argv:
    model.model.layers[1].self_attn.scaling *= 1.001
results = model.generate_batch(
    PROMPTS,
    GenerationConfig(max_new_tokens=4, do_sample=False, eos_token_id=-1),
    ContinuousBatchingConfig(num_blocks=16, block_size=16, max_batch_tokens=16),
    progress_bar=False,
)
sequences = [each.prompt_ids + each.generated_tokens for each in results.values()]
Path("sampled.json").write_text(json.dumps(sequences))
