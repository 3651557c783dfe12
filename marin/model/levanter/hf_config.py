"""A Hugging Face config.json, to and from one of Levanter's families.

Levanter converts them, but drops some settings without a word. Those are restored here, or refused.
"""

import dataclasses
import math
from typing import Any

from marin.errors import MarinError
from marin.model.levanter.families import config_type, levanter_config, plain_fields

# isort: split
from levanter.compat.hf_config import hf_rope_config
from levanter.layers.rotary import RotaryEmbeddingsConfig
from transformers import AutoConfig

# transformers' `model_type`, with Levanter's name for the family and transformers' for its class.
_FAMILIES = {
    "apertus": ("apertus", "ApertusForCausalLM"),
    "gemma": ("gemma", "GemmaForCausalLM"),
    "gemma2": ("gemma2", "Gemma2ForCausalLM"),
    "gpt2": ("gpt2", "GPT2LMHeadModel"),
    "llama": ("llama", "LlamaForCausalLM"),
    "mistral": ("mistral", "MistralForCausalLM"),
    "mixtral": ("mixtral", "MixtralForCausalLM"),
    "olmo2": ("olmo2", "Olmo2ForCausalLM"),
    "olmo3": ("olmo3", "Olmo3ForCausalLM"),
    "qwen2": ("qwen", "Qwen2ForCausalLM"),
    "qwen3": ("qwen3", "Qwen3ForCausalLM"),
    "qwen3_moe": ("qwen3_moe", "Qwen3MoeForCausalLM"),
}
# Settings that Levanter has no field for, and the one value at which it computes what transformers does.
_FIXED = {
    "add_cross_attention": False,
    "scale_attn_weights": True,
    "partial_rotary_factor": 1.0,
    "quantization_config": None,
    "use_bidirectional_attention": False,
}
_ROPE_SETTINGS = {"type", "rope_type", "rope_theta"}
# The tokenizer knows these.
_NO_MARKERS: dict[str, Any] = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
# They do not change what a loaded model computes.
_UNUSED = ("initializer_range", "max_window_layers", "use_sliding_window")
# These are for training, or Levanter ignores them, or they are written as they are used.
_NOT_IN_LOGITS = {
    *("lbl_coef", "rzl_coef", "router_aux_loss_coef", "dense_router_gradient"),
    *("head_dim", "query_pre_attn_scalar", "layer_types"),
}


def from_hf_config(settings: dict[str, Any]) -> dict[str, Any]:
    """The `family`, `fields` and `vocab_size` of the model that a config.json describes."""
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in _FAMILIES:
        code = " It needs its publisher's own code, which Marin never runs." if "auto_map" in settings else ""
        raise MarinError(f"its model_type is {kind!r}.{code} Marin loads {', '.join(_FAMILIES)}.")
    if "AutoModelForCausalLM" in (settings.get("auto_map") or ()):
        raise MarinError(
            f"it replaces {kind} with its publisher's own code (auto_map), which Marin never runs. "
            "If that code changes nothing, remove auto_map from a copy of the folder."
        )
    for name, value in _FIXED.items():
        if settings.get(name) not in (None, value):
            raise MarinError(f"its {name} is {settings[name]!r}, which Levanter's {kind} does not implement.")
    family = _FAMILIES[kind][0]
    try:
        original = AutoConfig.for_model(**settings | _NO_MARKERS)
        fields = plain_fields(_converted(family, original))
    except MarinError:
        raise
    except Exception as error:  # both libraries raise whatever a bad value leads to
        raise MarinError(f"Levanter cannot read its config.json as a {kind} ({error!r}).") from None
    unused = _UNUSED if family == "olmo3" else (*_UNUSED, "sliding_window")
    fields = {name: value for name, value in fields.items() if name not in unused}
    return {"family": family, "fields": fields, "vocab_size": original.vocab_size}


def _converted(family: str, original: Any) -> Any:
    restored: dict[str, Any] = {}
    if family == "gpt2":
        restored["mlp_scale"] = (original.n_inner or 4 * original.n_embd) // original.n_embd
        return dataclasses.replace(config_type(family).from_hf_config(original), **restored)

    theta, scaling = hf_rope_config(original)
    restored["rope"] = RotaryEmbeddingsConfig.from_hf_config(theta, scaling)
    for name in (scaling or {}).keys() - _ROPE_SETTINGS - vars(restored["rope"]).keys():
        if name != "attention_factor" or abs(scaling[name] - _yarn_factor(scaling)) > 1e-6:
            raise MarinError(f"its rotary embedding has the setting {name}, which Levanter does not implement.")
    if family == "gemma":  # Levanter looks for these where transformers 4 had them
        original.rope_theta, original.hidden_activation = theta, None
    if family == "mixtral":
        restored["rzl_coef"] = None  # a loss that transformers does not have
    if family == "gemma2":
        restored |= {name: getattr(original, name) for name in ("final_logit_softcapping", "attn_logit_softcapping")}
    if family in ("llama", "mistral", "mixtral", "apertus", "olmo3"):
        size = getattr(original, "head_dim", None)
        restored["head_dim"] = None if size == original.hidden_size // original.num_attention_heads else size
    config = config_type(family).from_hf_config(original)
    if (window := getattr(original, "sliding_window", None)) and family != "olmo3":
        # Levanter ignores the window, which is right only as long as a row fits in it.
        restored["max_seq_len"] = min(window, config.max_seq_len)
    config = dataclasses.replace(config, **restored)
    size = config.attention_config().head_size
    for name in ("head_dim", "query_pre_attn_scalar"):
        if (stated := getattr(original, name, None)) not in (None, size):
            raise MarinError(f"its {name} is {stated}, and Levanter's {family} would compute with {size}.")
    return config


def _yarn_factor(scaling: dict[str, Any]) -> float:
    return 1 + 0.1 * math.log(scaling.get("factor", 1.0))


def hf_config(model: Any) -> dict[str, Any]:
    """A config.json under which transformers computes what Marin does for this `LevanterModel`."""
    kind = next((kind for kind, (family, _) in _FAMILIES.items() if family == model.family), None)
    if kind is None:
        raise MarinError(f"transformers has no model that computes what Levanter's {model.family} does.")
    config = levanter_config(model.family, model.fields, model.context)
    try:
        settings = config.to_hf_config(model.vocab_size).to_diff_dict()
    except (AssertionError, ValueError) as error:
        raise MarinError(f"This {model.family} has no form in transformers: {error}") from None
    settings = {name: value for name, value in settings.items() if name != "transformers_version"}
    settings |= {"model_type": kind, "architectures": [_FAMILIES[kind][1]], "dtype": "float32", **_NO_MARKERS}
    if kind == "gpt2":
        settings |= {"n_inner": config.Mlp.size, "resid_pdrop": 0.0}
    else:
        settings["head_dim"] = config.attention_config().head_size
        settings["rope_parameters"] = _rope_parameters(config.rope)
    if kind == "gemma2":
        settings |= {"query_pre_attn_scalar": settings["head_dim"], "sliding_window": config.max_seq_len}
    elif kind not in ("gpt2", "olmo3"):
        settings["sliding_window"] = None
    ours, read_back = plain_fields(config), from_hf_config(settings)["fields"]
    if lost := [name for name in read_back if read_back[name] != ours[name] and name not in _NOT_IN_LOGITS]:
        raise MarinError(f"transformers' {kind} cannot have this model's {', '.join(lost)}.")
    return settings


def _rope_parameters(rope: Any) -> dict[str, Any]:
    theta, scaling = rope.to_hf_config()
    return {"rope_type": "linear" if scaling else "default", "rope_theta": theta, **(scaling or {})}
