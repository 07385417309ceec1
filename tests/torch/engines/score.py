"""The reference: score.py MODEL. It scores the sequences in sampled.json, each in one pass."""

import json
import sys
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.bfloat16)
with torch.no_grad():
    for sequence in json.loads(Path("sampled.json").read_text()):
        model(torch.tensor([sequence])).logits.float().log_softmax(-1)
