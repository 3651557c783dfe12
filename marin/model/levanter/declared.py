"""A model of one of Levanter's families, declared and counted without importing Levanter."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from marin.errors import MarinError
from marin.model.config import ModelConfig
from marin.model.kernels import Kernels
from marin.model.levanter.questions import ask


@dataclass(frozen=True)
class Counts:
    """A model's sizes, parameters and FLOPs, counted as `ModelConfig` counts them."""

    width: int
    layers: int
    heads: int
    total_params: int
    active_params: int
    layer_params: int  # all that the largest layer stores
    layer_outputs: int  # the numbers that its matrices make from one token
    attention_flops: int  # of one token's forward pass


@dataclass(frozen=True)
class LevanterModel:
    """A family that Levanter registers, and the fields of its config. Those left out get Levanter's defaults.

    The field `max_seq_len` is the longest context that the model takes. Left out, it follows `context`.
    """

    family: str
    fields: Mapping[str, Any]
    vocab_size: int
    context: int

    def __post_init__(self) -> None:
        for name in ("vocab_size", "context"):
            if type(value := getattr(self, name)) is not int or value < 1:
                raise MarinError(f"The model's {name} is {value!r}. Make it a whole number above 0.")
        for name, value in self.fields.items():
            try:
                json.dumps(value, allow_nan=False)
            except (TypeError, ValueError, RecursionError):
                raise MarinError(
                    f"The model's {name} is {value!r}. Give finite numbers, strings, lists and dictionaries, "
                    "such as rope={'type': 'llama3', 'theta': 500000}."
                ) from None
        sizes = {"vocab_size": self.vocab_size, "context": self.context}
        answer = ask("describe", family=str(self.family), fields=dict(self.fields), **sizes)
        # Defaults count in a key too. The counts are no field, since they follow from those that are.
        object.__setattr__(self, "fields", answer["fields"])
        object.__setattr__(self, "_counts", Counts(**answer["counts"]))

    def __hash__(self) -> int:
        return hash((self.family, json.dumps(self.fields, sort_keys=True), self.vocab_size, self.context))

    @property
    def counts(self) -> Counts:
        return vars(self)["_counts"]

    @property
    def width(self) -> int:
        return self.counts.width

    @property
    def layers(self) -> int:
        return self.counts.layers

    @property
    def active_params(self) -> int:
        """Weights that one token is multiplied by, without the embedding, head, norms and biases."""
        return self.counts.active_params

    @property
    def total_params(self) -> int:
        """Every number that the model stores. A tied embedding counts once."""
        return self.counts.total_params

    @property
    def flops_per_token(self) -> int:
        """FLOPs of the forward and backward pass. Recomputation does not count."""
        return self.flops_per_token_without_head + 3 * 2 * self.width * self.vocab_size

    @property
    def flops_per_token_without_head(self) -> int:
        return 3 * (2 * self.active_params + self.counts.attention_flops)


type AnyModel = ModelConfig | LevanterModel


def levanter_model(family: str, /, *, vocab_size: int, context: int, **fields: Any) -> LevanterModel:
    """The model that Levanter registers as `family`, such as "llama" or "qwen3", with these fields of its config."""
    return LevanterModel(family, fields, vocab_size, context)


def uses_flash_attention(model: LevanterModel, kernels: Kernels) -> bool:
    """Whether to use flash attention.

    A model with capped scores does not, as Levanter's kernel gets their gradient wrong.
    """
    return kernels.attention != "plain" and not model.fields.get("attn_logit_softcapping")
