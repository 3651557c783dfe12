"""Sources whose files a step has written: which of a result's files hold the documents."""

import re
from typing import TYPE_CHECKING

from fsspec.utils import glob_translate

from marin import Input
from marin.data.stored.shards import STATS, list_shards
from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

_STORED_DOCUMENTS = re.compile(r"documents-\d+\.parquet")


def split_pattern(written: Input) -> tuple[Input, str | None]:
    """`step.output / "*.jsonl"` as the whole result and the pattern, which the reading step applies."""
    if written.step is None or not re.search(r"[*?\[]", written.subpath):
        return written, None
    return Input(step=written.step, part=written.part), written.subpath


def written_files(result: Input, pattern: str | None) -> list["UPath"]:
    """The files of a step's output and of its parts. A pattern applies within each of those folders."""
    files = result.files
    if not files:
        raise MarinError(f"{result.label} is a source, but wrote no file. Write documents to `ctx.output` or to parts.")
    if pattern:
        folders, matches = {result.path, *result.parts.values()}, re.compile(glob_translate(pattern)).match
        names = {file: str(file.relative_to(next(up for up in file.parents if up in folders))) for file in files}
        if chosen := [file for file, name in names.items() if matches(name)]:
            return chosen
        listed = ", ".join(list(dict.fromkeys(names.values()))[:20])
        raise MarinError(f"No file of {result.label} matches {pattern}. Its files are: {listed}.")
    # Marin's own steps keep figures beside their documents, and list the shards in order.
    if result.path / STATS in files and any(_STORED_DOCUMENTS.fullmatch(file.name) for file in files):
        return [shard.path for shard in list_shards(result) if shard.documents]
    return files
