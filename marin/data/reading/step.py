"""The first step of every source: its documents, as shards in the store."""

import os
import typing
from collections.abc import Callable
from dataclasses import dataclass, fields

from marin import Context, ExecutorStep, Input, source
from marin.data.reading.names import format_of, paperwork_in, reads_by_name
from marin.data.reading.step_files import split_pattern
from marin.data.spec import MEGABYTE, InstalledText, ReadConfig, Source, origin_of
from marin.data.stored.shards import write_stats
from marin.executor.planning.corrections import StoredResult, corrected


@dataclass(frozen=True)
class SnapshotConfig:
    """A snapshot of the installed packages' text.

    It has no input, so a store takes it once, whatever is installed later.
    """

    domain: str
    megabytes: float
    shard_megabytes: float


def _has_paperwork(stored: StoredResult) -> bool:
    names = stored.source_files
    return (len(names) > 1 and any(name.endswith("/README.md") for name in names)) or bool(
        paperwork_in(names, stored.config.format)
    )


def _has_format(wanted: str) -> Callable[[StoredResult], bool]:
    return lambda stored: any((stored.config.format or format_of(name)) == wanted for name in stored.source_files)


def _has_text_on_gcs(stored: StoredResult) -> bool:
    """Whether any file on GCS could have been cut short.

    A plan does not know objects' encodings, so every one counts but Parquet, which would have failed to read.
    """
    return any(name.startswith("gs://") and format_of(name) != "parquet" for name in stored.source_files)


@reads_by_name
@corrected("gcs-gzip", "a GCS object with Content-Encoding: gzip was cut short", affects=_has_text_on_gcs)
@corrected("paperwork", "a data set's card or licence was read as a document", affects=_has_paperwork)
@corrected("table-rows", "a table's header, delimiter and quoting were guessed", affects=_has_format("csv"))
@corrected("unmarked-utf-16", "text in UTF-16 without a byte-order mark could be garbled", affects=_has_format("text"))
def read_files(config: ReadConfig, ctx: Context) -> None:
    from marin.data.reading.ingest import ingest

    ingest(config, ctx)


def snapshot_installed_text(config: SnapshotConfig, ctx: Context) -> None:
    from marin.data.reading.installed_text import installed_documents
    from marin.data.stored.documents import write_documents

    documents = ((text, float("nan")) for text in installed_documents(config.domain, config.megabytes * MEGABYTE))
    write_stats(ctx.output, write_documents(ctx.output, documents, config.shard_megabytes * MEGABYTE))


def read(
    name: str, origin: Source | InstalledText | Input | str | os.PathLike[str], *, shard_megabytes: float = 32.0
) -> ExecutorStep:
    """A step that stores the documents of `origin`. `read_stats` gives their number and their bytes."""
    origin = typing.cast(Source | InstalledText, origin_of(origin, "sources", "source"))
    if isinstance(origin, InstalledText):
        snapshot = SnapshotConfig(origin.domain, origin.megabytes, shard_megabytes)
        return ExecutorStep(name, snapshot_installed_text, snapshot, version="1")
    files, pattern = split_pattern(origin.url if isinstance(origin.url, Input) else source(origin.url, pin=origin.pin))
    settings = {field.name: getattr(origin, field.name) for field in fields(ReadConfig) if hasattr(origin, field.name)}
    config = ReadConfig(**settings, files=files, pattern=pattern, shard_megabytes=shard_megabytes)
    facts = {"stated_tokens": origin.tokens} if origin.tokens else {}
    return ExecutorStep(name, read_files, config, version="1", facts=facts)
