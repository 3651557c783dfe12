"""Loading a model to use on this machine: from an export, or from a run's checkpoint.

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
from marin.data.tokens.tokenizer import TOKENIZER
from marin.errors import MarinError
from marin.evaluate.exports.run_records import RunRecord
from marin.executor.config.encoding import encode_config
from marin.executor.store.storage import absolute, storage_for, to_path
from marin.model import LevanterModel, ModelConfig
from marin.model.levanter.declared import AnyModel

if TYPE_CHECKING:
    from tokenizers import Tokenizer
    from upath import UPath

    from marin.evaluate.generation import TextModel
    from marin.executor.store.records import PartRecord

CONFIG_FILE = "config.json"
OWN_LAYOUT = "marin"  # the `model_type` of an export that is not in Hugging Face's layout

_COPIES_OF_WEIGHTS = 2  # as they are read, and on the device


def load_export(folder: str | os.PathLike[str] | UPath | Input, *, parts: Sequence[Any] = ()) -> TextModel:
    """The model of an export, with its tokenizer. `parts` are the classes of the user's own parts, if it has any."""
    url = absolute(str(folder.path if isinstance(folder, Input) else folder))
    storage_for(url)  # refuses a scheme that nothing installed can open
    path = to_path(url)
    try:
        config = _read_config(path)
        model = model_from(config["marin"]["model"], parts)
        own_layout = config["model_type"] == OWN_LAYOUT
        markers = config["bos_token_id"], config["eos_token_id"]
        if not all(type(marker) is int and 0 <= marker < model.vocab_size for marker in markers):
            raise ValueError("bos_token_id and eos_token_id must be ids of the vocabulary")
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"{path / CONFIG_FILE} is damaged ({error!r}). Copy or export the model again.") from None
    tokenizer = _read_tokenizer(path)
    require_memory(model)
    from marin.evaluate.exports.network import load_here

    return load_here(model, path, tokenizer, *markers, own_layout=own_layout)


def load_checkpoint(record: RunRecord, part: PartRecord, *, parts: Sequence[Any] = ()) -> TextModel:
    model = model_from(record.config["model"], parts)
    result = record.resolve(record.tokenizer)
    tokenizer, markers, entry = _read_tokenizer(result.path), read_tokenizer(result), record.attempt.entry
    require_memory(model)
    if problems := entry.reread().part_damage([part]).get(part.name):
        raise MarinError(f"The checkpoint {part.name} of {entry.name} is damaged: {problems[0]}. Choose another step.")
    from marin.evaluate.exports.network import load_here

    return load_here(model, entry.part_content(part).path, tokenizer, markers.bos_id, markers.eos_id)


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


def own_parts(tree: dict[str, Any]) -> dict[str, str]:
    """The class of each part that the user wrote, by the field of the encoded model that holds it."""
    return {name: value["$class"] for name, value in tree.items() if isinstance(value, dict) and "$class" in value}


def model_from(tree: dict[str, Any], parts: Sequence[Any] = ()) -> AnyModel:
    """A model from its encoding in a key. A class is only ever taken from `parts`: a file cannot name code to run."""
    classes = {kind.__name__: kind for kind in parts if isinstance(kind, type)}
    objects = [part for part in parts if not isinstance(part, type)]

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "$class" not in value:
            if any(key.startswith("$") for key in value):
                raise MarinError(
                    "A part of this model has a field that JSON cannot hold. Give the part, not its class."
                )
            return {key: decode(item) for key, item in value.items()}
        if same := [part for part in objects if encode_config(part).tree == value]:
            return same[0]
        if (name := value["$class"]) not in classes:
            raise MarinError(
                f"This model uses its author's own class {name!r}, and Marin runs no code that a stored file names. "
                "Give the class: `load_export(folder, parts=[TheClass])`, or `marin generate --parts FILE.py`."
            )
        known = {field.name for field in dataclasses.fields(classes[name]) if field.init}
        if unknown := sorted(value.keys() - known - {"$class"}):
            raise MarinError(f"The class {name} has no field {unknown[0]!r}. Give it as it was when the model trained.")
        return classes[name](**{key: decode(item) for key, item in value.items() if key != "$class"})

    fields = {name: value for name, value in tree.items() if name != "$class"}
    if tree["$class"] == LevanterModel.__name__:
        return LevanterModel(**fields)
    return ModelConfig(**decode(fields))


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
