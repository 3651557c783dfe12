"""What a file's name says: whether the file is read at all, its format and its compression.

A plan asks these questions too, so this module imports no reader.
"""

import itertools
import re
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError
from marin.executor.planning.file_names import NameRule

if TYPE_CHECKING:
    from upath import UPath

_FORMATS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".jsonlines", ".json"), "json"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".csv", ".tsv"), "csv"),
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
}
_COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".bz2": "bzip2", ".xz": "xz", ".zst": "zstd", ".zstd": "zstd"}
_LITTER = re.compile(r"(^|/)(\.|__MACOSX|_SUCCESS|_metadata|_common_metadata)")


def compression_of(name: str) -> str | None:
    suffix = PurePosixPath(name.lower()).suffix
    return suffix if suffix in _COMPRESSIONS else None


def format_of(name: str) -> str:
    if _ending(name) not in _FORMATS:
        raise MarinError(
            f"Cannot tell the format of {name}: the known endings are {', '.join(_FORMATS)}. Set the source's "
            "`format` to json, parquet, csv or text, or leave the file out with a pattern such as *.jsonl."
        )
    return _FORMATS[_ending(name)]


def without_litter(files: list["UPath"]) -> list["UPath"]:
    """Leaves out what git, Jupyter, Spark, the hub's client and file managers put in a folder."""
    by_name = {"/".join(file.parts): file for file in files}
    return [by_name[name] for name in _wanted(list(by_name))]


def _ending(name: str) -> str:
    return PurePosixPath(name.lower().removesuffix(compression_of(name) or "")).suffix


def _wanted(names: list[str]) -> list[str]:
    """The folders that hold all of the files are not judged, so a source may lie in `.cache/`."""
    if not any(map(_LITTER.search, names)):
        return names
    levels = zip(*(name.split("/")[:-1] for name in names), strict=False)
    shared = len(list(itertools.takewhile(lambda folders: len(set(folders)) == 1, levels)))
    return [name for name in names if not _LITTER.search(name.split("/", shared)[-1])] or names


def _decoding(config: Any, name: str) -> str:
    return f"{config.format or _FORMATS.get(_ending(name))} {_COMPRESSIONS.get(compression_of(name) or '')}"


# For a step function that reads its inputs' files by these rules, and whose config has a `format`.
reads_by_name = NameRule(_wanted, _decoding)
