"""Levanter's registered configs, to and from the plain fields that a `LevanterModel` holds."""

import dataclasses
import difflib
import functools
import typing
from collections.abc import Mapping
from typing import Any

import draccus
import equinox as eqx
import jax

import marin.overrides.levanter  # noqa: F401
from marin.errors import MarinError
from marin.overrides.haliax import without_axis_mapping

# isort: split
import haliax as hax
from levanter.layers.rotary import RotaryEmbeddingsConfig
from levanter.models.lm_model import LmConfig, LmHeadModel

_UNFIT = {
    "gpt2_hyena": "its convolutions read across the documents that share a row",
    "snowball": "it ignores the mask between the documents that share a row. The recipe's own model is of its kind",
    "modernbert": "it sees the tokens that it is to predict",
    "whisper": "it transcribes audio",
}
# Fields that say how a model is computed, which `Kernels` decides, or where Levanter would download one from.
_NOT_THE_MODELS = {
    *("upcast_attn", "use_flash_attention", "attn_backend", "flash_attention_block_size"),
    *("gradient_checkpointing", "scan_layers", "reference_checkpoint", "tokenizer", "vocab_size"),
}
_DROPOUTS = {"embed_pdrop", "resid_pdrop", "attn_pdrop", "attention_dropout"}
_SIZES = ("_dim", "_layers", "_heads", "_len", "_routed_experts", "num_experts", "_per_tok", "mlp_scale")


def config_type(family: str) -> Any:
    # A class that a script registers would be neither in the run's key nor on its workers.
    known = {
        name: kind for name, kind in LmConfig.get_known_choices().items() if kind.__module__.startswith("levanter")
    }
    if family in _UNFIT:
        raise MarinError(f"Levanter's {family} cannot be trained to predict the next token here: {_UNFIT[family]}.")
    if family not in known:
        families = ", ".join(sorted(known.keys() - _UNFIT.keys()))
        raise MarinError(f"Levanter has no model family {family!r}. Choose from {families}.")
    return known[family]


def levanter_config(family: str, fields: Mapping[str, Any], context: int, **computing: Any) -> Any:
    """Levanter's config for a family and its fields.

    `computing` sets those of `_NOT_THE_MODELS` that the family has.
    """
    kind = config_type(family)
    types = _field_types(kind)
    known = sorted(types.keys() - _NOT_THE_MODELS - _DROPOUTS)
    for name in fields.keys() - set(known):
        if name in _DROPOUTS:
            raise MarinError(f"Marin trains without dropout. Remove {name}.")
        if name in _NOT_THE_MODELS:
            raise MarinError(f"{name} is no part of a model's shape. Remove it; the run's kernels say how to compute.")
        nearest = "".join(f" Did you mean {other}?" for other in difflib.get_close_matches(name, known, 1))
        raise MarinError(f"Levanter's {family} has no field {name}.{nearest} Its fields are {', '.join(known)}.")
    values = {"max_seq_len": context} | {name: _decoded(name, types[name], value) for name, value in fields.items()}
    if context > values["max_seq_len"]:
        raise MarinError(
            f"The context is {context:,} tokens, and this {family} takes at most {values['max_seq_len']:,}. Shorten it."
        )
    return kind(**values, **{name: value for name, value in computing.items() if name in types})


def plain_fields(config: Any) -> dict[str, Any]:
    """The fields that decide what the model computes, as JSON."""
    kind: Any = type(config)
    types = _field_types(kind)
    names = sorted(types.keys() - _NOT_THE_MODELS - _DROPOUTS)
    return {name: _encoded(types[name], getattr(config, name)) for name in names}


@functools.cache
def _field_types(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind)}


def _encoded(kind: Any, value: Any) -> Any:
    if isinstance(value, RotaryEmbeddingsConfig):
        return draccus.encode(_decoded("rope", kind, draccus.encode(value, kind)), kind)  # 10000 becomes 10000.0
    if isinstance(value, list | tuple):
        return list(value)
    return float(value) if kind is float else draccus.encode(value)


def _decoded(name: str, kind: Any, value: Any) -> Any:
    if value is None and name == "sliding_window":  # as transformers says that there is none
        return None
    if isinstance(value, list) and name in ("layer_types", "mlp_only_layers"):
        return tuple(value)  # a config is hashed when its model is compiled
    if kind is RotaryEmbeddingsConfig and isinstance(value, dict):
        value = {"type": "default", **value}
    is_size = name.endswith(_SIZES) and name != "max_window_layers" and value is not None
    if is_size and (type(value) is not int or value < 1):
        raise MarinError(f"The model's {name} is {value!r}. Make it a whole number above 0.")
    try:
        decoded = draccus.decode(kind, value)
    except Exception as error:  # draccus lets its types' own errors through
        raise MarinError(f"The model's {name} cannot be {value!r}: {error}") from None
    if decoded is None and type(None) not in typing.get_args(kind):
        raise MarinError(f"The model's {name} cannot be None. Leave it out for Levanter's default.")
    return decoded


@functools.cache
def skeleton(config: Any, vocab_size: int) -> LmHeadModel:
    """The model with shapes in place of its arrays."""
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())), without_axis_mapping():
        return eqx.filter_eval_shape(lambda: config.build(hax.Axis("vocab", vocab_size), key=jax.random.PRNGKey(0)))


def weights_of(model: Any) -> dict[str, Any]:
    """A model's arrays, by names such as "transformer.layers.stacked.mlp.up_proj.weight"."""
    return {_name(path): leaf for path, leaf in jax.tree.leaves_with_path(model, _is_named) for leaf in _arrays(leaf)}


def with_weights[M](model: M, weights: Mapping[str, Any]) -> M:
    def fill(path: tuple[Any, ...], leaf: Any) -> Any:
        return jax.tree.map(lambda _: weights[_name(path)], leaf) if _arrays(leaf) else leaf

    return jax.tree.map_with_path(fill, model, is_leaf=_is_named)


def modules_of(model: Any, *kinds: type) -> dict[str, Any]:
    """The outermost modules of these kinds, by the start of their weights' names."""
    found = jax.tree.leaves_with_path(model, lambda node: isinstance(node, kinds))
    return {_name(path): node for path, node in found if isinstance(node, kinds)}


def _name(path: tuple[Any, ...]) -> str:
    return jax.tree_util.keystr(path, simple=True, separator=".")


def _is_named(node: Any) -> bool:
    return isinstance(node, hax.NamedArray)


def _arrays(leaf: Any) -> list[Any]:
    return [array for array in jax.tree.leaves(leaf) if hasattr(array, "shape")]
