"""transformers' side of ../generation.py, in an environment of its own. It answers each line of JSON with one."""

import json
import sys
import time

import torch
from transformers import AutoModelForCausalLM

model = AutoModelForCausalLM.from_pretrained(sys.argv[1], dtype=torch.float32).eval()
model.generation_config.eos_token_id = None  # every sequence gets all its tokens, as on Marin's side
clock = getattr(time, sys.argv[2])

for line in sys.stdin:
    asked = json.loads(line)
    prompts = torch.tensor(asked["prompts"])
    drawing = {"temperature": asked["temperature"], "top_p": asked["top_p"], "top_k": 0} if asked["temperature"] else {}
    started = clock()
    with torch.inference_mode():
        ids = model.generate(
            prompts,
            attention_mask=torch.ones_like(prompts),
            max_new_tokens=asked["new"],
            do_sample=bool(drawing),
            **drawing,
        )
    print(json.dumps({"seconds": clock() - started, "ids": ids[:, prompts.shape[1] :].tolist()}), flush=True)
