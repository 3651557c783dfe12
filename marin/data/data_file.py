"""Reading a data file: YAML in, a checked `DataSpec` out."""

import dataclasses
import difflib
import os
import types
import typing
from collections.abc import Collection
from pathlib import Path
from typing import Any

from marin.basics.yaml_text import load_yaml
from marin.data.spec import AUTO, PHASES, DataSpec, Source, Task
from marin.errors import MarinError

MAX_FILE_BYTES = 1_000_000
_GROUPS = ("sources", "eval", "extra_eval")
_TRAINING_SETTINGS = ("midtrain_only", "curate", "score_field")
_TASK_SETTINGS = ("task", "template", "shots", "examples", "letters", "seed")
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


def load_data_file(path: str | os.PathLike[str]) -> DataSpec:
    """Read and check a data file. Relative paths in it start at its folder."""
    file = Path(path).expanduser()
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        raise MarinError(f"Cannot read the data file {file}: {getattr(error, 'strerror', error)}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise MarinError(
            f"{file}: a data file is at most 1 MB. It lists the corpus's files, as `sources: {{web: {{url: ...}}}}`."
        )
    document = load_yaml(content, str(file), nulls=True)
    try:
        return _spec(document, file.absolute().parent)
    except MarinError as error:
        raise MarinError(f"{file}: {error}") from None


def _spec(document: Any, folder: Path) -> DataSpec:
    known = [field.name for field in dataclasses.fields(DataSpec) if field.name != "classifier"]
    given = _mapping(document, "the file", known)
    if not given.get("sources"):
        raise MarinError("`sources` is missing. List the corpus's files, as `sources: {web: {url: web/*.jsonl}}`.")
    settings = _scalars(DataSpec, {key: given[key] for key in given.keys() - {*_GROUPS, "mixture"}}, "")
    for group in _GROUPS:
        entries = _mapping(given.get(group), f"`{group}`")
        settings[group] = {name: _source(entry, group, name, folder) for name, entry in entries.items()}
    settings["mixture"] = {
        phase: {
            key: _scalar(weight, float, f"mixture.{phase}.{key}")
            for key, weight in _mapping(weights, f"`mixture.{phase}`").items()
        }
        for phase, weights in _mapping(given.get("mixture"), "`mixture`", PHASES).items()
        if weights is not None
    }
    for model in ("tokenizer", "embedding"):
        name = settings.get(model)
        if name and (name.startswith((".", "~")) or (folder / name).exists()):
            settings[model] = _located(name, folder)
    return DataSpec(**settings)


def _source(entry: Any, group: str, name: str, folder: Path) -> Source | Task:
    where = f"{group}.{name}"
    known = [f.name for f in dataclasses.fields(Source) if group == "sources" or f.name not in _TRAINING_SETTINGS]
    known += () if group == "sources" else _TASK_SETTINGS
    given = {"url": entry} if isinstance(entry, str) else _mapping(entry, f"`{where}`", known)
    kind: type[Source | Task] = Task if given.keys() & _TASK_SETTINGS else Source
    if kind is Task:
        _mapping(given, f"`{where}` is a task, and", ("url", *_TASK_SETTINGS, "format", "pin"))
        given = dict(given)  # YAML's aliases share one mapping
        shape = _scalar(given.pop("task", None) or AUTO, str, f"{where}.task").lower()
        given["shape"] = AUTO if _BOOLEANS.get(shape) else shape
    settings = _scalars(kind, {key: given[key] for key in given.keys() - {"template"}}, f"{where}.")
    if given.get("template") is not None:
        settings["template"] = given["template"]  # `Task` checks it
    if not settings.get("url", "").strip():
        raise MarinError(f"`{where}` has no `url`. Give a file, a folder or a pattern such as web/*.jsonl.gz.")
    try:
        settings |= {key: _located(settings[key], folder) for key in ("url", "examples") if settings.get(key)}
        origin = kind(**settings)
        # Which steps there are depends on this, so it cannot wait for the step that reads the files.
        if group != "sources" and kind is Source and settings.keys() <= {"url", "format"}:
            from marin.data.tasks.files import holds_task

            return Task(**settings) if holds_task(origin.url, origin.format) else origin
        return origin
    except MarinError as error:
        raise MarinError(f"in `{where}`, {error}") from None


def _located(url: str, folder: Path) -> str:
    return url if "://" in url else os.path.normpath(folder / os.path.expanduser(url))


def _mapping(value: Any, where: str, known: Collection[str] | None = None) -> dict[str, Any]:
    if value is None:
        return {}
    if not isinstance(value, dict) or not all(isinstance(key, str) for key in value):
        raise MarinError(f"{where} must consist of `name: value` entries.")
    for key in value:
        if known is not None and key not in known:
            close = difflib.get_close_matches(key.lower(), known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(known)}."
            raise MarinError(f"{where} has the unknown setting {key!r}. {remedy}")
    return value


def _scalars(owner: type, given: dict[str, Any], prefix: str) -> dict[str, Any]:
    """Convert each setting to the type that its field declares, or to the first of them."""
    hints = typing.get_type_hints(owner)
    kinds = {key: typing.get_args(h)[0] if isinstance(h, types.UnionType) else h for key, h in hints.items()}
    return {key: _scalar(value, kinds[key], prefix + key) for key, value in sorted(given.items()) if value is not None}


def _scalar(value: Any, kind: type, where: str) -> Any:
    if not isinstance(value, str):
        hint = " Put text that starts with `[` or `{` in quotes." if kind is str else ""
        raise MarinError(f"`{where}` must be one value: {_KINDS[kind]}.{hint}")
    try:
        return _BOOLEANS[value.lower()] if kind is bool else kind(value)
    except (KeyError, ValueError):
        raise MarinError(f"`{where}` is {value!r}, and must be {_KINDS[kind]}.") from None
