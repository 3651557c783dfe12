"""Reading a data file: YAML in, a checked `DataSpec` out."""

import dataclasses
import os
from pathlib import Path
from typing import Any

from marin.basics.yaml_text import load_yaml
from marin.data.settings import as_mapping
from marin.data.spec import GROUPS, DataSpec
from marin.errors import MarinError

MAX_FILE_BYTES = 1_000_000
_EXAMPLE = "A data file is YAML that you write to say where your text is, as `sources: {web: my_folder}`."


def load_data_file(path: str | os.PathLike[str]) -> DataSpec:
    """Read and check a data file. Relative paths in it start at its folder."""
    file = Path(os.path.expanduser(path))
    try:
        with file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise MarinError(f"Cannot read the data file {file}: {reason}. {_EXAMPLE}") from None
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
    """Make the paths in a data file absolute, and hand its values to `DataSpec`, which converts and checks them."""
    known = [field.name for field in dataclasses.fields(DataSpec) if field.name != "classifier"]
    given = as_mapping(document, "the file", known)
    for group in GROUPS:
        entries = as_mapping(given.get(group), f"`{group}`")
        given[group] = {name: _with_paths_from(folder, entry) for name, entry in entries.items()}
    for model in ("tokenizer", "embedding"):
        name = given.get(model)
        if name and isinstance(name, str) and (name.startswith((".", "~")) or os.path.exists(folder / name)):
            given[model] = _located(name, folder)
    return DataSpec(**given)


def _with_paths_from(folder: Path, entry: Any) -> Any:
    entry = {"url": entry} if isinstance(entry, str) else entry
    if not isinstance(entry, dict):
        return entry
    paths = [key for key in ("url", "examples") if isinstance(entry.get(key), str) and entry[key].strip()]
    return entry | {key: _located(entry[key], folder) for key in paths}


def _located(url: str, folder: Path) -> str:
    return url if "://" in url else os.path.normpath(folder / os.path.expanduser(url))
