"""serve_with_vllm.py MODEL RANKS [TEMPERATURE]"""

import json
import os
import sys
from pathlib import Path

import vllm_doubles
from vllm import LLM, SamplingParams

PROMPTS = [[(5 * i + 2) % 250 for i in range(37)], [(13 * i + 7) % 250 for i in range(6)]]


def main():
    changes = {"norm_topk_prob": False} if vllm_doubles.FAULT == "router" else {}
    engine = LLM(
        sys.argv[1],
        tensor_parallel_size=int(sys.argv[2]),
        enforce_eager=True,
        skip_tokenizer_init=True,
        block_size=32,
        max_model_len=128,
        max_num_seqs=4,
        kv_cache_memory_bytes=int(os.environ.get("CACHE_MB", "16")) << 20,
        hf_overrides=changes,
    )
    temperature = float(sys.argv[3]) if sys.argv[3:] else 0
    how = SamplingParams(
        temperature=temperature, max_tokens=4, logprobs=1, ignore_eos=True, detokenize=False
    )
    results = engine.generate([{"prompt_token_ids": each} for each in PROMPTS], how)
    sequences = [[*each.prompt_token_ids, *each.outputs[0].token_ids] for each in results]
    Path("sampled.json").write_text(json.dumps(sequences))


if __name__ == "__main__":
    main()
