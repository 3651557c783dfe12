"""The recipe's model for `transformers`. An export carries copies of this folder's two modules.

They need PyTorch, and Marin never imports them.
"""

from importlib import resources
from typing import Any, TypeGuard

from upath import UPath

from marin.model import ModelConfig
from marin.model.levanter.declared import AnyModel

MODEL_FILE = "modeling_marin.py"
_FILES = ("configuration_marin.py", MODEL_FILE)


def has_definition(shape: AnyModel) -> TypeGuard[ModelConfig]:
    """Whether the modules compute this model. The user's own parts exist only in JAX."""
    return isinstance(shape, ModelConfig) and not shape.own_parts


def write_definition(shape: ModelConfig, folder: UPath) -> dict[str, Any]:
    """Copy the modules, and return what config.json must say to use them, in the words that other tools look for."""
    for name in _FILES:
        (folder / name).write_bytes(resources.files(__name__).joinpath(name).read_bytes())
    return {
        "architectures": ["MarinForCausalLM"],
        "auto_map": {
            "AutoConfig": "configuration_marin.MarinConfig",
            "AutoModelForCausalLM": "modeling_marin.MarinForCausalLM",
        },
        "vocab_size": shape.vocab_size,
        "hidden_size": shape.width,
        "intermediate_size": shape.dense_width if shape.dense else shape.expert_width,
        "num_hidden_layers": shape.layers,
        "num_attention_heads": shape.heads,
        "max_position_embeddings": shape.context,
        "sliding_window": shape.window,
        "layer_types": ["full_attention" if shape.is_global(i) else "sliding_attention" for i in range(shape.layers)],
        "tie_word_embeddings": False,
    }
