"""Uses an export in each way that transformers offers, and prints what came of it. It runs where PyTorch is."""

import json
import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

folder, half_folder, saved, ids = *sys.argv[1:4], json.loads(sys.argv[4])
torch.set_grad_enabled(False)
model, report = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, output_loading_info=True)
assert not any(report.values()), report
row = torch.tensor([ids])

cache, pieces = None, []
for piece in row.split([2, 1, 1, 6] + [1] * (len(ids) - 10), dim=1):
    output = model(piece, past_key_values=cache)
    cache = output.past_key_values
    pieces.append(output.logits[0])
padded = torch.tensor([[5] * 3 + ids, ids + [5] * 3])
both = model(padded, attention_mask=torch.tensor([[0] * 3 + [1] * len(ids), [1] * len(ids) + [0] * 3])).logits
packed = model(torch.tensor([ids[:6] + ids]), position_ids=torch.tensor([[*range(6), *range(len(ids))]])).logits
logits = {
    "whole": model(row, use_cache=False).logits[0],
    "cached": torch.cat(pieces),
    "left padding": both[0, 3:],
    "right padding": both[1, :-3],
    "packed": packed[0, 6:],
}

widths = []
hook = model.embedding_norm.register_forward_hook(lambda module, inputs, output: widths.append(output.shape[1]))
prompts, mask = torch.tensor([[0] * 5 + ids[:2], ids[:7]]), torch.tensor([[0] * 5 + [1] * 2, [1] * 7])
settings = dict(attention_mask=mask, max_new_tokens=8, eos_token_id=None, pad_token_id=0, do_sample=False)
greedy = model.generate(prompts, **settings)[:, 7:].tolist()
hook.remove()
beams = {
    way: model.generate(prompts, num_beams=3, use_cache=way == "cached", **settings).tolist()
    for way in ("cached", "plain")
}

half = AutoModelForCausalLM.from_pretrained(half_folder, trust_remote_code=True, dtype="auto")
assert half.head.dtype == torch.bfloat16
assert half.bias is None or torch.equal(half.bias, model.bias)
written = pipeline("text-generation", model=folder, trust_remote_code=True)("The", max_new_tokens=4)
assert written[0]["generated_text"].startswith("The")
with torch.enable_grad():
    model(row, labels=row).loss.backward()
assert model.get_input_embeddings().weight.grad.abs().sum() > 0
model.save_pretrained(saved)
AutoTokenizer.from_pretrained(folder, trust_remote_code=True).save_pretrained(saved)

found = dict(greedy=greedy, widths=widths, beams=beams, bfloat16=half(row).logits[0].float().tolist())
print(json.dumps(found | {"logits": {way: each.tolist() for way, each in logits.items()}}))
