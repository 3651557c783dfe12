"""Open models: Hugging Face checkpoints or exports, copied into the store so that workers and reruns need no hub."""

from __future__ import annotations

import dataclasses
import functools
import json
import os
import re
import shutil
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, Input
from marin.basics.stored import without_format, write_stored
from marin.data.tokens.settings import (
    SETTINGS_FILES,
    TEMPLATE_FILE,
    TOKENIZER_CONFIG,
    WHOLE_TOKENIZER,
    corrected_for_settings,
    in_folder,
    read_object,
)
from marin.data.tokens.tokenizer import TOKENIZER, TOKENIZER_FILES, folder_files, hub_file, is_folder, model_tokenizer
from marin.errors import MarinError
from marin.executor.planning.file_names import NameRule
from marin.executor.store.storage import to_path
from marin.model import LevanterModel
from marin.model.config import check_overrides
from marin.model.levanter.declared import AnyModel
from marin.model.levanter.questions import ask
from marin.model.safetensors_files import CONFIG_FILE, INDEX_FILE, OWN_LAYOUT, SINGLE_FILE, shard_names
from marin.train.records.run_records import model_from

if TYPE_CHECKING:
    from upath import UPath

ORIGIN_FILE = "origin.json"

_OPTIONAL = {INDEX_FILE, *TOKENIZER_FILES, *SETTINGS_FILES} - {CONFIG_FILE, TOKENIZER}
_MOST_CONFIG_BYTES = 2**20
_PLAN_OFFLINE = "its shape as `open_model(..., model=)`"
_NO_SAFETENSORS = (
    f"has neither {SINGLE_FILE} nor {INDEX_FILE}. Marin reads no pytorch_model.bin: "
    "load the model with transformers, and `save_pretrained` it."
)


@dataclass(frozen=True)
class OpenModel:
    """An open model, as `open_model` declared it. The context of `model` is the longest that it can read."""

    model: AnyModel
    weights: Input  # config.json and safetensors
    tokenizer: Input  # for `prepare`
    origin: Input  # a JSON file with the hub's `name` and `commit`, which are null for a folder

    def at_context(self, context: int, **fields: Any) -> AnyModel:
        """The shape to give a run whose sequences have `context` tokens, with other `fields` such as `rope`."""
        if isinstance(self.model, LevanterModel):
            fields = {"fields": {**self.model.fields, **fields}}
        check_overrides(type(self.model), fields)
        return dataclasses.replace(self.model, context=context, **fields)


@dataclass(frozen=True)
class FetchConfig:
    """Where to copy a model from: either a hub's `name` or `name@revision`, or a folder's `files` and `tensors`."""

    name: str | None
    files: Input | None
    tensors: Input | None
    model: AnyModel


def open_model(name: str, location: str, *, model: AnyModel | None = None) -> OpenModel:
    """Declare the steps `<name>/fetch` and `<name>/tokenizer`, which copy a model into the store.

    `location` is a hub's `name` or `name@revision`, a folder or a bucket's URL. Its config.json is read at once. To
    plan without the hub, state the shape as `model`, which the fetch then checks. An export of Marin's whose model
    has parts of your own needs its shape stated too.
    """
    location = os.path.expanduser(str(location))
    if is_folder(location):
        folder = location.rstrip("/") or "/"
        try:
            model = model or described(to_path(folder) / CONFIG_FILE, folder)
            has_weights = any((to_path(folder) / file).exists() for file in (SINGLE_FILE, INDEX_FILE))
        except (OSError, ValueError) as error:
            raise MarinError(f"Cannot read the model's folder ({error}). Check its path.") from None
        if not has_weights:
            raise MarinError(f"{folder} {_NO_SAFETENSORS}")
        config = FetchConfig(None, folder_files(folder, ".j*"), folder_files(folder, ".safetensors"), model)
    else:
        model = model or described(hub_file(location, CONFIG_FILE, cached_first=True, offline=_PLAN_OFFLINE), location)
        config = FetchConfig(location, None, None, model)
    facts = {"total_params": model.total_params}
    return fetched_by(ExecutorStep(f"{name}/fetch", fetch, config, version="1", facts=facts))


def fetched_by(step: ExecutorStep) -> OpenModel:
    files, model = step.output, step.config.model
    tokenizer = model_tokenizer(f"{step.name.removesuffix('/fetch')}/tokenizer", files / "tokenizer", model.vocab_size)
    return OpenModel(model, files / "weights", tokenizer.output, files / ORIGIN_FILE)


def publishes_template(tokenizer: Input) -> bool:
    """Whether this is the tokenizer of an open model that has a chat template. It looks where the model comes from.

    The hub is asked only until its cache has the tokenizer's settings. From then on the cache alone decides, so that a
    plan is quick, and the same with or without a network.
    """
    files = getattr(tokenizer.step and tokenizer.step.config, "files", None)
    if not (isinstance(files, Input) and files.step and isinstance(config := files.step.config, FetchConfig)):
        return False
    if config.files:
        label = re.sub(r"\[(.)\]", r"\1", str(config.files.url).rpartition("/")[0])  # without the escapes of a pattern
        find = in_folder(to_path(label))
    else:
        label, offline = str(config.name), "a folder that holds the model, in place of its name"
        find = functools.partial(hub_file, label, cached_only=True)
        if not find(TOKENIZER_CONFIG):
            for name in (TOKENIZER_CONFIG, TEMPLATE_FILE):
                hub_file(label, name, cached_first=True, optional=name == TEMPLATE_FILE, offline=offline)
    return bool(read_object(find(TOKENIZER_CONFIG), label).get("chat_template") or find(TEMPLATE_FILE))


_model_files = NameRule(
    wanted=lambda _, names: [name for name in names if name.endswith((".json", ".safetensors", TEMPLATE_FILE))],
    meaning=lambda _, name: "",
    added=(WHOLE_TOKENIZER, TEMPLATE_FILE),
)


@_model_files
@corrected_for_settings()
def fetch(config: FetchConfig, ctx: Context) -> None:
    from marin.train.weights.stored import StoredWeights

    repository = commit = None
    find: Callable[[str], Any]
    if config.files and config.tensors:
        label = str(config.files.path)
        find = {file.name: file for file in config.files.files + config.tensors.files}.get
    else:
        label, repository = str(config.name), str(config.name).partition("@")[0]
        # The hub's cache names a folder after the commit. All files come from that one, whatever is pushed meanwhile.
        if settings := _from_hub(label, CONFIG_FILE):
            commit = settings.parent.name
        find = functools.partial(_from_hub, f"{repository}@{commit or ''}")

    parts = [value for value in vars(config.model).values() if dataclasses.is_dataclass(value)]
    _require_same(config.model, described(find(CONFIG_FILE), label, parts), label)
    index = find(INDEX_FILE)
    shards = shard_names(index) if index else [SINGLE_FILE]
    wanted = [("tokenizer", file) for file in TOKENIZER_FILES]
    wanted += [("tokenizer", file) for file in SETTINGS_FILES if ctx.may_correct(WHOLE_TOKENIZER)]
    wanted += [("weights", file) for file in (CONFIG_FILE, INDEX_FILE, *shards)]
    for done, (folder, name) in enumerate(wanted, start=1):
        if file := find(name):
            _copy(file, ctx.output / folder / name)
        elif name not in _OPTIONAL:
            lack = f"has no {name}. transformers' `save_pretrained` writes it, for a model and for its tokenizer."
            raise MarinError(f"{label} {_NO_SAFETENSORS if name == SINGLE_FILE else lack}")
        ctx.progress(done, len(wanted))
    try:
        StoredWeights.at(ctx.output / "weights", config.model).open()
    except MarinError as error:
        raise MarinError(f"{label} cannot be loaded. {error}") from None
    write_stored(ctx.output / ORIGIN_FILE, {"name": repository, "commit": commit})


def _from_hub(model: str, name: str) -> Path | None:
    return hub_file(model, name, optional=name in _OPTIONAL, offline=_PLAN_OFFLINE)


def _copy(file: Path | UPath, target: UPath) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with file.open("rb") as reader, target.open("wb") as writer:
        shutil.copyfileobj(reader, writer, 2**24)


def described(file: Path | UPath | None, label: str, parts: Sequence[Any] = ()) -> AnyModel:
    """The shape that a config.json describes. `parts` are the user's own, for an export of Marin's that has any."""
    if file is None or not file.is_file():
        raise MarinError(f"{label} has no {CONFIG_FILE}. Name a model as transformers' `save_pretrained` writes it.")
    try:
        settings = json.loads(file.read_bytes()) if file.stat().st_size <= _MOST_CONFIG_BYTES else None
    except (ValueError, RecursionError) as error:
        raise MarinError(f"The {CONFIG_FILE} of {label} is not JSON ({error}). Download it again.") from None
    if not isinstance(settings, dict):
        raise MarinError(f"The {CONFIG_FILE} of {label} is not a JSON object of at most 1 MiB.")
    try:
        if settings.get("model_type") == OWN_LAYOUT:
            return model_from(without_format(settings["marin"], "This export")["model"], parts)
        found = ask("from_hf_config", settings=settings)
        return LevanterModel(**found, context=found["fields"]["max_seq_len"])
    except (KeyError, TypeError, AttributeError, RecursionError) as error:
        raise MarinError(f"The {CONFIG_FILE} of {label} is damaged ({error!r}). Copy or export it again.") from None
    except MarinError as error:
        raise MarinError(f"{label} cannot be loaded: {error}") from None


def _require_same(declared: AnyModel, found: AnyModel, label: str) -> None:
    if differences := model_differences(declared, found):
        raise MarinError(
            f"{label} is not the model that was planned: {differences}. Correct `model=`, if you gave it. "
            "Otherwise the hub's model has changed since it was cached: run again."
        )


def model_differences(given: AnyModel, wanted: AnyModel, ignoring: Collection[str] = ()) -> str:
    """In words, how two shapes differ apart from their context. It is empty if they do not."""

    def fields_of(model: AnyModel) -> dict[str, Any]:
        if isinstance(model, LevanterModel):
            return {"family": model.family, "vocab_size": model.vocab_size, **model.fields}
        return {"family": "the recipe's", **vars(model)}

    ours, theirs = fields_of(given), fields_of(wanted)
    names = [name for name in theirs if ours.get(name) != theirs[name] and name not in ("context", *ignoring)]
    names = ["family"] if "family" in names else names
    return ", ".join(f"{name} is {theirs[name]!r} and not {ours.get(name)!r}" for name in names)
