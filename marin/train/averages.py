"""The average step: a model whose weights are the mean of several others'."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.numeric import is_number
from marin.data.spec import MEGABYTE
from marin.data.tokens.settings import corrected_for_settings
from marin.data.tokens.tokenizer import load_tokenizer
from marin.executor.config.encoding import encode_config
from marin.model.levanter.declared import AnyModel
from marin.model.safetensors_files import OWN_LAYOUT
from marin.train.models import Model, ModelLike, model_of, weight_differences

MOST_MODELS = 1000
_SHARD_BYTES = 500 * MEGABYTE


@dataclass(frozen=True)
class AverageConfig:
    members: tuple[Input, ...]
    weights: tuple[float, ...]
    model: AnyModel
    tokenizers: tuple[Input, ...]  # the last member's comes first

    def as_model(self, output: Input) -> Model:
        members = [model_of(member) for member in self.members]
        names = [member.about for member in members]
        if len(set(self.weights)) > 1:
            names = [f"{name} (weight {weight:g})" for name, weight in zip(names, self.weights, strict=True)]
        return dataclasses.replace(
            members[-1],
            weights=output,
            about=f"the mean of {'; '.join(names)}",
            origin=next((member.origin for member in members if member.origin), None),
            runs=max(member.runs for member in members),
            training=None,
        )


def average(name: str, models: Sequence[ModelLike], *, weights: Sequence[float] | None = None) -> ExecutorStep:
    """A step that makes one model from the mean of the weights of `models`. It has the last one's shape.

    It makes one file of the result at a time, so its memory does not grow with the models' size or their number.
    """
    if not isinstance(models, Sequence) or isinstance(models, str) or not 0 < len(models) <= MOST_MODELS:
        raise MarinError(f"{name}: give a list of 1 to {MOST_MODELS:,} models, such as checkpoint(run, step) for each.")
    weights = [1.0] * len(models) if weights is None else weights
    is_list = isinstance(weights, Sequence) and len(weights) == len(models)
    if not is_list or not all(is_number(weight) and weight > 0 for weight in weights) or math.isinf(sum(weights)):
        raise MarinError(f"{name}: weights is {weights!r}. Give a finite number above 0 for each of the models.")
    *others, last = members = [model_of(given) for given in models]
    for other in others:
        if problem := weight_differences(other.shape, last.shape):
            raise MarinError(
                f"{name}: {other.about} and {last.about} cannot be averaged: {problem}. "
                "Take checkpoints of one run, or of its forks and later phases."
            )
    tokenizers = tuple({member.tokenizer.label: member.tokenizer for member in reversed(members)}.values())
    config = AverageConfig(tuple(member.weights for member in members), tuple(weights), last.shape, tokenizers)
    return ExecutorStep(name, write_average, config, version="1", facts={"export_bytes": 4 * last.shape.total_params})


@corrected_for_settings(lambda stored: model_of(stored.config.members[-1]).origin is not None)
def write_average(config: AverageConfig, ctx: Context) -> None:
    """The result is a folder like an export's in Marin's own layout, without a card."""
    from marin.train.weights.folder import write_description, write_weights
    from marin.train.weights.layout import own_tensors
    from marin.train.weights.stored import StoredWeights, arrays_of, model_arrays

    tokenizer, *others = config.tokenizers
    for other in others:
        if load_tokenizer(other).get_vocab() != load_tokenizer(tokenizer).get_vocab():
            raise MarinError(f"{other.label} and {tokenizer.label} have different tokens. Average models of one.")
    arrays, total = arrays_of(config.model), math.fsum(config.weights)
    sources = []
    for member, weight in zip(config.members, config.weights, strict=True):
        if member.part and model_arrays(member.path) != arrays:
            raise MarinError(f"{member.label} has another shape than the script declares. Launch without --keep.")
        sources.append(StoredWeights.at(member.path, config.model, weight / total))
    settings = {"model_type": OWN_LAYOUT, "dtype": "float32"}
    write_description(settings, encode_config(config.model).tree, tokenizer, ctx.output)
    write_weights(sources, own_tensors(arrays, "float32"), _SHARD_BYTES, ctx)
