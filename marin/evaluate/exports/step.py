"""The export step: a model as one plain folder of safetensors, with its config, tokenizer and model card."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, Input
from marin.data.spec import MEGABYTE
from marin.data.tokens.settings import corrected_for_settings
from marin.data.tokens.tokenizer import TOKENIZER
from marin.errors import MarinError
from marin.evaluate.exports.config import DTYPES, ExportConfig
from marin.evaluate.exports.pytorch import MODEL_FILE, has_definition, write_definition
from marin.evaluate.scores import read_scores
from marin.executor.config.encoding import encode_config
from marin.executor.planning.corrections import StoredResult, corrected
from marin.executor.upkeep.catalog import find
from marin.model import LevanterModel
from marin.model.safetensors_files import OWN_LAYOUT
from marin.train.models import ModelLike, model_of
from marin.train.records.run_records import RunRecord, model_from, own_parts
from marin.train.records.runs import run_name

if TYPE_CHECKING:
    from marin.train.weights.layout import Tensor

CARD_FILE = "README.md"


def export(
    name: str,
    run: ModelLike,
    *,
    step: int | None = None,
    evaluation: ExecutorStep | None = None,
    dtype: str = "float32",
    shard_megabytes: float = 5000,
    title: str | None = None,
    license: str | None = None,
) -> ExecutorStep:
    """Export any model: of a training step, the checkpoint at `step`, by default its last.

    The card has the model's scores from `evaluation`.
    """
    model = model_of(run, step)
    legs = model.training.legs if model.training else ()
    named = run.name if isinstance(run, ExecutorStep) else model.weights.producer or ""
    config = ExportConfig(
        checkpoint=model.weights,
        tokenizer=model.tokenizer,
        mixtures=tuple(dict.fromkeys(leg.mixture.step.output for leg in legs)),
        origin=model.origin,
        evaluation=evaluation.output if isinstance(evaluation, ExecutorStep) else None,
        label=None if evaluation is None else _label_in(evaluation, model.weights),
        dtype=dtype,
        shard_megabytes=shard_megabytes,
        title=run_name(named).removesuffix("/fetch") if title is None else title,
        license=license,
        model=None if model.training else model.shape,
        about=None if model.training else model.about,
    )
    facts = {"export_bytes": model.shape.total_params * DTYPES[dtype]}
    return ExecutorStep(name, write_export, config, version="1", facts=facts)


def _label_in(evaluation: ExecutorStep, weights: Input) -> str:
    """The label under which an evaluate step scores these weights."""
    subjects = getattr(getattr(evaluation, "config", None), "subjects", None)
    if subjects is None:
        raise MarinError(f"An export's evaluation is {evaluation!r}. Pass what `evaluate` returned.")
    if labels := [subject.label for subject in subjects if subject.checkpoint == weights]:
        return labels[0]
    raise MarinError(f"{evaluation.name} does not score {weights.label}, which is to be exported. Add it there.")


def _follows_a_forecast(stored: StoredResult) -> bool:
    """Whether a step that the exported run is declared with waits for another, as a hero does for its forecast."""
    step = stored.config.checkpoint.step
    while step and not step.after:
        start = getattr(step.config, "start", None)
        step = start.step if isinstance(start, Input) else None
    return step is not None


def _lacks_definition(stored: StoredResult) -> bool:
    return has_definition(model_of(stored.config.checkpoint).shape) and MODEL_FILE not in stored.end.files


@corrected("pytorch", "transformers could not load an export of the recipe's model", affects=_lacks_definition)
@corrected_for_settings(lambda stored: stored.config.origin is not None)
@corrected("verdict", "a model card left out the verdict and its caveats", affects=_follows_a_forecast)
def write_export(config: ExportConfig, ctx: Context) -> None:
    from marin.evaluate.exports.model_card import Loader, card_without_run, model_card
    from marin.evaluate.exports.tuned_card import tuned_card
    from marin.train.records.history import read_history
    from marin.train.tuning.lineage import stages_before
    from marin.train.weights.folder import write_description, write_weights
    from marin.train.weights.stored import StoredWeights, arrays_of, model_arrays
    from marin.train.weights.tokenizer_files import stop_at_end_of_turn, warn_unless_whole

    folder, record = config.checkpoint.path, None
    if config.model is None:
        record = RunRecord(ctx.store, find(ctx.store, str(folder)).attempts[-1])
        shape, tokenizer = record.shape, record.resolve(record.tokenizer, [config.tokenizer])
        if (tokenizer.path / TOKENIZER).read_bytes() == (config.tokenizer.path / TOKENIZER).read_bytes():
            tokenizer = config.tokenizer  # which may have gained its settings since the run
        source, arrays = StoredWeights(folder), model_arrays(folder)
    else:
        shape, tokenizer = encode_config(config.model).tree, config.tokenizer
        source, arrays = StoredWeights.at(folder, config.model), arrays_of(config.model)
    if config.origin:
        warn_unless_whole(tokenizer, ctx)
    settings, tensors = _layout(shape, arrays, config.dtype, ctx)
    write_description(settings | {"dtype": config.dtype}, shape, tokenizer, ctx.output)

    scores = read_scores(config.evaluation)[config.label] if config.evaluation and config.label else None
    loader: Loader = "transformers"
    if settings["model_type"] == OWN_LAYOUT:
        loader = "remote code" if "auto_map" in settings else "marin"
    if record:
        card_of = tuned_card if record.method else model_card
        card, is_tuned = card_of(config, record, read_history(folder), scores, loader=loader), bool(record.method)
    else:
        stages = stages_before(ctx.store, find(ctx.store, str(folder)).attempts[-1])
        card, is_tuned = card_without_run(config, shape, stages, scores, loader=loader), bool(stages)
    if is_tuned:
        stop_at_end_of_turn(tokenizer, ctx.output)
    (ctx.output / CARD_FILE).write_bytes(card.encode())
    write_weights([source], tensors, config.shard_megabytes * MEGABYTE, ctx)


def _layout(
    model: dict[str, Any], arrays: Mapping[str, Any], dtype: str, ctx: Context
) -> tuple[dict[str, Any], list[Tensor]]:
    """The settings that say how to read the tensors, and the tensors. Only Hugging Face's layout needs JAX."""
    from marin.train.weights.layout import own_tensors

    if model["$class"] == LevanterModel.__name__:
        from marin.evaluate.exports.hf_layout import hf_layout
        from marin.model.levanter.hf_config import hf_config

        declared = model_from(model)
        assert isinstance(declared, LevanterModel)
        try:
            return hf_config(declared), hf_layout(declared, dtype)
        except MarinError as error:
            ctx.warn(f"{error} So the export is in Marin's own layout, which `load_export` reads.")
    settings = {"model_type": OWN_LAYOUT}
    if not own_parts(model) and has_definition(shape := model_from(model)):
        settings |= write_definition(shape, ctx.output)
    return settings, own_tensors(arrays, dtype)
