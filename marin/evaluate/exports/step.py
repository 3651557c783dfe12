"""The export step: a checkpoint as one plain folder of safetensors, with its config, tokenizer and model card."""

from __future__ import annotations

import json
import math
import os
import shutil
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, Input, Resources
from marin.basics.stored import FORMAT
from marin.data import read_tokenizer
from marin.data.spec import MEGABYTE
from marin.data.stored.shards import write_json
from marin.data.tokens.tokenizer import TOKENIZER, load_tokenizer
from marin.errors import MarinError
from marin.evaluate.exports.config import DTYPES, ExportConfig
from marin.evaluate.exports.loading import CONFIG_FILE, OWN_LAYOUT
from marin.evaluate.scores import read_scores
from marin.executor.planning.corrections import StoredResult, corrected
from marin.executor.store.storage import is_local
from marin.executor.upkeep.catalog import find
from marin.model import LevanterModel
from marin.model.safetensors_files import INDEX_FILE
from marin.train.models import ModelLike, model_of
from marin.train.run_records import RunRecord, model_from
from marin.train.runs import run_name

if TYPE_CHECKING:
    from upath import UPath

    from marin.evaluate.exports.shards import Tensor

CARD_FILE = "README.md"

# A checkpoint's largest chunk, and how many copies of it are in memory while it is read.
_CHUNK_BYTES, _CHUNK_COPIES = 512 << 20, 3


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
    """Export the checkpoint of `run` at `step`, by default its last. The card has its scores from `evaluation`."""
    model = model_of(run, step)
    if model.training is None or model.weights.step is None:
        raise MarinError(f"{name}: an open model is in Hugging Face's layout already. Export a run or a checkpoint.")
    config = ExportConfig(
        checkpoint=model.weights,
        tokenizer=model.tokenizer,
        mixtures=tuple(dict.fromkeys(leg.mixture.step.output for leg in model.training.legs)),
        origin=model.origin,
        evaluation=evaluation.output if isinstance(evaluation, ExecutorStep) else None,
        label=None if evaluation is None else _label_in(evaluation, model.weights),
        dtype=dtype,
        shard_megabytes=shard_megabytes,
        title=run_name((run if isinstance(run, ExecutorStep) else model.weights.step).name) if title is None else title,
        license=license,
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


@corrected("verdict", "a model card left out the verdict and its caveats", affects=_follows_a_forecast)
def write_export(config: ExportConfig, ctx: Context) -> None:
    from marin.evaluate.exports.model_card import model_card
    from marin.evaluate.exports.shards import model_arrays
    from marin.train.history import read_history

    record = RunRecord(ctx.store, find(ctx.store, str(config.checkpoint.path)).attempts[-1])
    settings, tensors = _layout(record.shape, model_arrays(config.checkpoint.path), config.dtype, ctx)
    tokenizer = record.resolve(record.tokenizer, [config.tokenizer])
    markers = read_tokenizer(tokenizer)
    settings |= {"dtype": config.dtype, "bos_token_id": markers.bos_id, "eos_token_id": markers.eos_id}
    write_json(ctx.output / CONFIG_FILE, settings | {"marin": {"format": FORMAT, "model": record.shape}})
    _write_tokenizer(tokenizer, record.shape["context"], ctx.output)

    scores = read_scores(config.evaluation)[config.label] if config.evaluation and config.label else None
    run = read_history(config.checkpoint.path)
    card = model_card(config, record, run, scores, own_layout=settings["model_type"] == OWN_LAYOUT)
    (ctx.output / CARD_FILE).write_bytes(card.encode())
    write_weights(config.checkpoint.path, tensors, config.shard_megabytes * MEGABYTE, ctx)


def _layout(
    model: dict[str, Any], arrays: Mapping[str, Any], dtype: str, ctx: Context
) -> tuple[dict[str, Any], list[Tensor]]:
    """The settings that say how to read the tensors, and the tensors. Only Hugging Face's layout needs JAX."""
    from marin.evaluate.exports.shards import own_tensors

    if model["$class"] == LevanterModel.__name__:
        from marin.evaluate.exports.hf_layout import hf_layout
        from marin.model.levanter.hf_config import hf_config

        declared = model_from(model)
        assert isinstance(declared, LevanterModel)
        try:
            return hf_config(declared), hf_layout(declared, dtype)
        except MarinError as error:
            ctx.warn(f"{error} So the export is in Marin's own layout, which `load_export` reads.")
    return {"model_type": OWN_LAYOUT}, own_tensors(arrays, dtype)


def write_weights(folder: UPath, tensors: Sequence[Tensor], shard_bytes: float, ctx: Context) -> None:
    """Write the safetensors files and their index.

    Each file is a part, so a retry writes only those that are missing. Once all are there, they move into the output.
    """
    from marin.evaluate.exports.shards import into_shards, write_shard

    shards = into_shards(tensors, shard_bytes)
    sizes = [sum(tensor.bytes for tensor in shard) for shard in shards.values()]
    memory = max(sizes) + _CHUNK_COPIES * min(_CHUNK_BYTES, 2 * sum(sizes))
    tasks = {name: (folder, name, shard) for name, shard in shards.items()}
    ctx.map_parts(write_shard, tasks, resources=Resources(memory=memory))
    parts = ctx.parts
    storage, entry = ctx.store.storage, find(ctx.store, str(ctx.output))
    # An attempt that stopped while it copied may have left terabytes, in a folder that gc keeps with this result.
    stopped = [each.url for each in entry.attempts if each.number < ctx.attempt and each.status != "done"]
    storage.map(storage.delete, [f"{url}/{name}" for url in stopped for name in storage.names(url) if name in shards])
    storage.map(lambda name: _share(parts[name] / name, ctx.output / name), shards)
    for name in shards:
        ctx.prune(name)
    places = dict(sorted((tensor.name, name) for name, shard in shards.items() for tensor in shard))
    totals = {"total_parameters": sum(math.prod(tensor.shape) for tensor in tensors), "total_size": sum(sizes)}
    write_json(ctx.output / INDEX_FILE, {"metadata": totals, "weight_map": places})


def _share(source: UPath, target: UPath) -> None:
    """Copy a file without reading it here: a disk links it, and a bucket copies it by itself."""
    if not is_local(str(source)):
        source.fs.cp_file(source.path, target.path)
        return
    try:
        os.link(source.path, target.path)
    except OSError:  # a file system without links
        shutil.copyfile(source.path, target.path)


def _write_tokenizer(result: Input, context: int, folder: UPath) -> None:
    """Write the tokenizer so that it puts the start marker before a text, as training did, and adds nothing else."""

    tokenizer, markers = load_tokenizer(result), read_tokenizer(result)
    bos, eos = tokenizer.id_to_token(markers.bos_id), tokenizer.id_to_token(markers.eos_id)
    start, first, second = (
        {"SpecialToken": {"id": bos, "type_id": 0}},
        *({"Sequence": {"id": each, "type_id": 0}} for each in "AB"),
    )
    template = {
        "type": "TemplateProcessing",
        "single": [start, first],
        "pair": [start, first, second],
        "special_tokens": {bos: {"id": bos, "ids": [markers.bos_id], "tokens": [bos]}},
    }
    write_json(folder / TOKENIZER, json.loads(tokenizer.to_str()) | {"post_processor": template})
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": bos,
        "eos_token": eos,
        "model_max_length": context,
        "clean_up_tokenization_spaces": False,
    }
    write_json(folder / "tokenizer_config.json", settings)
