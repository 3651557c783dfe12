"""Has transformers save a random model of each family with its logits, or with "again" load them and compare."""

import json
import sys
from pathlib import Path

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SMALL = dict(hidden_size=32, intermediate_size=48, num_hidden_layers=4, num_attention_heads=4, num_key_value_heads=2)
SMALL |= dict(max_position_embeddings=64, pad_token_id=None)
LLAMA3 = dict(rope_type="llama3", factor=4.0, low_freq_factor=1.0, high_freq_factor=4.0)
YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=16)
SETTINGS = {
    "apertus": SMALL | dict(rope_parameters=LLAMA3 | dict(rope_theta=500.0, original_max_position_embeddings=16)),
    "gemma": SMALL | dict(head_dim=8, rope_theta=500.0),
    "gemma2": SMALL
    | dict(head_dim=8, query_pre_attn_scalar=8, final_logit_softcapping=2.0, attn_logit_softcapping=3.0),
    "gpt2": dict(n_embd=32, n_layer=2, n_head=4, n_positions=64, n_inner=64, scale_attn_by_inverse_layer_idx=True),
    "llama": SMALL
    | dict(head_dim=16, rope_parameters=LLAMA3 | dict(rope_theta=500.0, original_max_position_embeddings=16)),
    "mistral": SMALL | dict(sliding_window=16, rope_theta=500.0),
    "mixtral": SMALL | dict(num_local_experts=4, rope_theta=500.0),
    "olmo2": SMALL,
    "olmo3": SMALL | dict(sliding_window=4, rope_parameters=YARN | dict(rope_theta=500.0)),
    "qwen2": SMALL | dict(tie_word_embeddings=True),
    "qwen3": SMALL | dict(head_dim=16, rope_parameters=YARN | dict(rope_theta=500.0)),
    "qwen3_moe": SMALL | dict(head_dim=16, moe_intermediate_size=16, num_experts=4, num_experts_per_tok=2),
}


@torch.no_grad()
def main(folder, again):
    tokens, errors = torch.tensor(np.load(folder / "tokens.npy")).long(), {}
    torch.manual_seed(0)
    for kind, settings in SETTINGS.items():
        if again:
            model = AutoModelForCausalLM.from_pretrained(folder / kind, attn_implementation="eager")
        else:
            config = AutoConfig.for_model(kind, vocab_size=320, **settings)
            model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float()
            for weights in model.parameters():
                weights += 0.2 * torch.randn_like(weights)
            model.save_pretrained(folder / kind)
            model = AutoModelForCausalLM.from_pretrained(folder / kind, attn_implementation="eager")
            np.save(folder / kind / "logits.npy", model.eval()(tokens).logits.numpy())
        errors[kind] = float(np.abs(model.eval()(tokens).logits.numpy() - np.load(folder / kind / "logits.npy")).max())
    print(json.dumps(errors))


if __name__ == "__main__":
    main(Path(sys.argv[1]), again=sys.argv[2:] == ["again"])
