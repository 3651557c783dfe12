"""Loading a model to use on this machine: an export or an average, a run's checkpoint, or an open model.

Everything that can be refused is refused before JAX is imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin import Input
from marin.basics.machine import free_memory
from marin.basics.numeric import is_count
from marin.basics.stored import without_format
from marin.data import read_tokenizer
from marin.data.tokens.settings import SETTINGS_FILES, in_folder, stop_ids
from marin.data.tokens.tokenizer import TOKENIZER, TOKENIZER_FILES, checked_tokenizer, hub_file
from marin.errors import MarinError
from marin.evaluate.config import OPEN_CONTEXT
from marin.executor.store.storage import absolute, storage_for, to_path
from marin.model.levanter.declared import AnyModel
from marin.model.safetensors_files import CONFIG_FILE, INDEX_FILE, SINGLE_FILE, shard_names
from marin.train.models import at_context
from marin.train.open_models import described
from marin.train.records.run_records import RunRecord, model_from

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from upath import UPath

    from marin.executor.store.records import PartRecord
    from marin.generate.text_model import TextModel

_HUB_NAME = re.compile(r"(?P<scheme>hf://)?(?P<model>(?P<repository>\w[\w.-]*/[\w.-]+)(@(?P<revision>[\w.-]+))?)")
_COPIES_OF_WEIGHTS = 2  # as read and on the device, and later on the device and by layer for the sampler


def load_export(
    folder: str | os.PathLike[str] | UPath | Input, *, parts: Sequence[Any] = (), context: int | None = None
) -> TextModel:
    """The model of an export, an average or an open model, with its tokenizer.

    An open model is a folder that transformers wrote, the result of its fetch, or its name on the hub.
    `parts` are the classes of any own parts. `context` is the most tokens that it sees, if not its own number.
    """
    given = str(folder.path if isinstance(folder, Input) else folder)
    storage_for(url := absolute(hub_folder(given, parts) or given))  # refuses a scheme that nothing installed can open
    weights = words = to_path(url)
    if (weights / "weights" / CONFIG_FILE).is_file():
        weights, words = weights / "weights", weights / "tokenizer"
    if weights == words and _is_marins(weights):
        return _load_marins(weights, parts, context)
    model = described(weights / CONFIG_FILE, url, parts)
    tokenizer, markers = checked_tokenizer(in_folder(words), url, model.vocab_size, padded=True)
    shape = dataclasses.replace(model, context=min(model.context, OPEN_CONTEXT))
    return _load(_seeing(shape, context), weights, words, tokenizer, markers.bos_id, markers.eos_id)


def hub_folder(name: str, parts: Sequence[Any] = ()) -> str | None:
    """The folder of the hub's model `owner/name[@revision]` on this machine, or None if `name` is no such model.

    Only `hf://owner/name` downloads it, so that a misspelt run or folder is never looked for on the network.
    """
    if not (found := _HUB_NAME.fullmatch(name)) or os.path.exists(name):
        return None
    if found["scheme"]:
        return str(_downloaded(found["model"], parts))
    from huggingface_hub import try_to_load_from_cache

    for file in (SINGLE_FILE, INDEX_FILE):
        with contextlib.suppress(ValueError):  # a name that the hub would not allow
            if isinstance(path := try_to_load_from_cache(found["repository"], file, revision=found["revision"]), str):
                return os.path.dirname(path)
    return None


def _downloaded(model: str, parts: Sequence[Any]) -> Path:
    def fetched(model: str, name: str, *, optional: bool) -> Path | None:
        return hub_file(model, name, optional=optional, offline="the model's folder")

    if (config := fetched(model, CONFIG_FILE, optional=False)) is None:
        raise MarinError(f"The hub's {model} has no {CONFIG_FILE}. Name a model that transformers can load.")
    require_memory(described(config, model, parts))  # before its weights are downloaded
    pinned = f"{model.partition('@')[0]}@{config.parent.name}"  # the hub's cache names the folder after the commit
    for name in {*TOKENIZER_FILES, *SETTINGS_FILES}:
        fetched(pinned, name, optional=name != TOKENIZER)
    index = fetched(pinned, INDEX_FILE, optional=True)
    for name in shard_names(index) if index else [SINGLE_FILE]:
        fetched(pinned, name, optional=False)
    return config.parent


def _load_marins(path: UPath, parts: Sequence[Any], context: int | None) -> TextModel:
    try:
        config = _read_config(path)
        model = model_from(config["marin"]["model"], parts)
        markers = config["bos_token_id"], config["eos_token_id"]
        if not all(type(marker) is int and 0 <= marker < model.vocab_size for marker in markers):
            raise ValueError("bos_token_id and eos_token_id must be ids of the vocabulary")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"{path / CONFIG_FILE} is damaged ({error!r}). Copy or export the model again.") from None
    tokenizer = _read_tokenizer(path)
    return _load(_seeing(model, context), path, path, tokenizer, *markers)


def _is_marins(folder: UPath) -> bool:
    """Whether Marin wrote the folder.

    An unreadable one counts too, so that `_load_marins` says what is wrong with it.
    """
    try:
        return "marin" in json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return True


def load_checkpoint(
    record: RunRecord, part: PartRecord, *, parts: Sequence[Any] = (), context: int | None = None
) -> TextModel:
    model = _seeing(model_from(record.shape, parts), context)
    result = record.resolve(record.tokenizer)
    tokenizer, markers, entry = _read_tokenizer(result.path), read_tokenizer(result), record.attempt.entry
    if problems := entry.reread().part_damage([part]).get(part.name):
        raise MarinError(f"The checkpoint {part.name} of {entry.name} is damaged: {problems[0]}. Choose another step.")
    return _load(model, entry.part_content(part).path, result.path, tokenizer, markers.bos_id, markers.eos_id)


def _seeing(model: AnyModel, context: int | None) -> AnyModel:
    if context is None:
        return model
    if not is_count(context, 2):
        raise MarinError(f"The context is {context!r}. Make it a whole number of tokens, 2 or more.")
    return at_context(model, context)


def _load(model: AnyModel, weights: UPath, words: UPath, tokenizer: Tokenizer, bos_id: int, eos_id: int) -> TextModel:
    """`words` is the folder of the tokenizer's files."""
    require_memory(model)
    end_ids = stop_ids(words)
    from marin.evaluate.exports.network import load_here
    from marin.generate.text_model import TextModel

    return TextModel(*load_here(model, weights), tokenizer, bos_id, eos_id, end_ids=end_ids, folder=words)


def _read_config(folder: UPath) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except OSError:
        raise MarinError(
            f"{folder} is not an export: it has no readable {CONFIG_FILE}. `marin path STEP` gives an export's folder."
        ) from None
    without_format(config["marin"], f"The export {folder}")
    return config


def _read_tokenizer(folder: UPath) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(json.dumps(json.loads((folder / TOKENIZER).read_bytes())))
    except Exception as error:  # the library raises nothing more specific
        raise MarinError(f"{folder / TOKENIZER} cannot be read ({error}). Copy or export the model again.") from None


def require_memory(model: AnyModel) -> None:
    needed, free = _COPIES_OF_WEIGHTS * 4 * model.total_params, free_memory()
    if needed > free:
        raise MarinError(
            f"Loading this model takes about {needed / 1e9:,.1f} GB of memory, and this machine has {free / 1e9:,.1f} "
            "free. Use a larger machine, or a `sample` step, which runs on the machines that the run trained on."
        )
