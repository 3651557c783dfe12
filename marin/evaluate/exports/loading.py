"""Loading a model to use on this machine: an export or an average, a run's checkpoint, or an open model.

Everything that can be refused is refused before JAX is imported.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin import Input
from marin.basics.stored import without_format
from marin.data import read_tokenizer
from marin.data.tokens.tokenizer import TOKENIZER, checked_tokenizer
from marin.errors import MarinError
from marin.evaluate.config import OPEN_CONTEXT
from marin.executor.store.storage import absolute, storage_for, to_path
from marin.model.levanter.declared import AnyModel
from marin.model.safetensors_files import CONFIG_FILE
from marin.train.open_models import described
from marin.train.run_records import RunRecord, model_from

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from upath import UPath

    from marin.executor.store.records import PartRecord
    from marin.generate.text_model import TextModel

_COPIES_OF_WEIGHTS = 2  # loading holds the weights twice: as read, and on the device


def load_export(folder: str | os.PathLike[str] | UPath | Input, *, parts: Sequence[Any] = ()) -> TextModel:
    """The model of an export or an average, with its tokenizer. `parts` are the classes of any own parts."""
    url = absolute(str(folder.path if isinstance(folder, Input) else folder))
    storage_for(url)  # refuses a scheme that nothing installed can open
    path = to_path(url)
    try:
        config = _read_config(path)
        model = model_from(config["marin"]["model"], parts)
        markers = config["bos_token_id"], config["eos_token_id"]
        if not all(type(marker) is int and 0 <= marker < model.vocab_size for marker in markers):
            raise ValueError("bos_token_id and eos_token_id must be ids of the vocabulary")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"{path / CONFIG_FILE} is damaged ({error!r}). Copy or export the model again.") from None
    tokenizer = _read_tokenizer(path)
    return _load(model, path, path, tokenizer, *markers)


def load_folder(url: str, *, parts: Sequence[Any] = ()) -> TextModel:
    """The model in an export or an average, in a folder that transformers wrote, or in an open model's fetch."""
    storage_for(url := absolute(url))
    weights = words = to_path(url)
    if (weights / "weights" / CONFIG_FILE).is_file():
        weights, words = weights / "weights", weights / "tokenizer"
    if weights == words and _is_marins(weights):
        return load_export(url, parts=parts)
    model = described(weights / CONFIG_FILE, url, parts)
    tokenizer, markers = checked_tokenizer(
        lambda name: file if (file := words / name).is_file() else None, url, model.vocab_size, padded=True
    )
    shape = dataclasses.replace(model, context=min(model.context, OPEN_CONTEXT))
    return _load(shape, weights, words, tokenizer, markers.bos_id, markers.eos_id)


def _is_marins(folder: UPath) -> bool:
    """Whether Marin wrote the folder.

    An unreadable one counts too, so that `load_export` says what is wrong with it.
    """
    try:
        return "marin" in json.loads((folder / CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError, RecursionError):
        return True


def load_checkpoint(record: RunRecord, part: PartRecord, *, parts: Sequence[Any] = ()) -> TextModel:
    model = model_from(record.shape, parts)
    result = record.resolve(record.tokenizer)
    tokenizer, markers, entry = _read_tokenizer(result.path), read_tokenizer(result), record.attempt.entry
    if problems := entry.reread().part_damage([part]).get(part.name):
        raise MarinError(f"The checkpoint {part.name} of {entry.name} is damaged: {problems[0]}. Choose another step.")
    return _load(model, entry.part_content(part).path, result.path, tokenizer, markers.bos_id, markers.eos_id)


def _load(model: AnyModel, weights: UPath, words: UPath, tokenizer: Tokenizer, bos_id: int, eos_id: int) -> TextModel:
    """`words` is the folder of the tokenizer's files."""
    require_memory(model)
    from marin.evaluate.exports.network import load_here
    from marin.generate.text_model import TextModel

    return TextModel(*load_here(model, weights), tokenizer, bos_id, eos_id, folder=words)


def _read_config(folder: UPath) -> dict[str, Any]:
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
    except OSError:
        raise MarinError(
            f"{folder} is not an export: it has no readable {CONFIG_FILE}. `marin path STEP` gives an export's folder."
        ) from None
    if "marin" not in config:
        raise MarinError(f"{folder} was not exported by Marin. To score or train it, use `open_model`.")
    without_format(config["marin"], f"The export {folder}")
    return config


def _read_tokenizer(folder: UPath) -> Tokenizer:
    from tokenizers import Tokenizer

    try:
        return Tokenizer.from_str(json.dumps(json.loads((folder / TOKENIZER).read_bytes())))
    except Exception as error:  # the library raises nothing more specific
        raise MarinError(f"{folder / TOKENIZER} cannot be read ({error}). Copy or export the model again.") from None


def require_memory(model: AnyModel) -> None:
    needed, free = _COPIES_OF_WEIGHTS * 4 * model.total_params, _free_memory()
    if needed > free:
        raise MarinError(
            f"Loading this model takes about {needed / 1e9:,.1f} GB of memory, and this machine has {free / 1e9:,.1f} "
            "free. Use a larger machine, or a `sample` step, which runs on the machines that the run trained on."
        )


def _free_memory() -> int:
    import psutil

    free = psutil.virtual_memory().available
    with contextlib.suppress(OSError, ValueError):  # a container sees its host's memory, but may use only this much
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
