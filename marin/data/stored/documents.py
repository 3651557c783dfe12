"""Documents in the store: Parquet files of `text`, `hash` and `score`, in row groups that fit in memory."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash
from upath import UPath

from marin.data.stored.arrays import Wanted, number_column, numbers_in, offsets_of, open_parquet, text_column, texts_in
from marin.data.stored.shards import Json, Shard, spread

BATCH_BYTES = 2_000_000
BATCH_DOCUMENTS = 4096
EXCERPT_CHARACTERS = 500
_SCHEMA = pa.schema({"text": pa.string(), "hash": pa.uint64(), "score": pa.float64()})

type Document = tuple[bytes, float]  # UTF-8 text, and the source's own score or NaN


@dataclass(frozen=True)
class Batch:
    texts: list[bytes]
    hashes: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, documents: Sequence[Document]) -> "Batch":
        texts = [text for text, _ in documents]
        hashes = np.array([xxhash.xxh3_64_intdigest(text) for text in texts], np.uint64)
        return cls(texts, hashes, np.array([score for _, score in documents], np.float64))

    def __len__(self) -> int:
        return len(self.texts)

    def __iter__(self) -> Iterator[Document]:
        return zip(self.texts, self.scores.tolist(), strict=True)

    @property
    def sizes(self) -> np.ndarray:
        return np.array([len(text) for text in self.texts], np.int64)

    def take(self, rows: np.ndarray) -> "Batch":
        return Batch([self.texts[row] for row in rows], self.hashes[rows], self.scores[rows])


def excerpt(text: bytes) -> str:
    return text[: 4 * EXCERPT_CHARACTERS].decode(errors="ignore")[:EXCERPT_CHARACTERS]


def in_batches(documents: Iterable[Document], batch_bytes: float = BATCH_BYTES) -> Iterator[Batch]:
    pending: list[Document] = []
    size = 0
    for document in documents:
        pending.append(document)
        size += len(document[0])
        if size >= batch_bytes or len(pending) == BATCH_DOCUMENTS:
            yield Batch.of(pending)
            pending, size = [], 0
    if pending:
        yield Batch.of(pending)


def write_documents(folder: UPath, documents: Iterable[Document], shard_bytes: float = math.inf) -> list[Json]:
    """Write the documents as shards of about `shard_bytes`, and describe those for `write_stats`."""
    shards: list[Json] = []
    batches = in_batches(documents, min(BATCH_BYTES, shard_bytes))
    folder.mkdir(parents=True, exist_ok=True)
    batch = next(batches, None)
    while batch:
        name, count, size = f"documents-{len(shards):05d}.parquet", 0, 0
        with (
            (folder / name).open("wb") as file,
            pq.ParquetWriter(file, _SCHEMA, compression="zstd", use_dictionary=False, write_statistics=False) as writer,
        ):
            while batch and size < shard_bytes:
                columns = [text_column(batch.texts), number_column(batch.hashes), number_column(batch.scores)]
                writer.write_table(pa.Table.from_arrays(columns, schema=_SCHEMA))
                count += len(batch)
                size += int(batch.sizes.sum())
                batch = next(batches, None)
        shards.append({"file": name, "documents": count, "bytes": size})
    return shards


def read_batches(shard: Shard, at_most: int | None = None) -> Iterator[Batch]:
    """A shard's documents in order; with `at_most`, only that many batches from all over it."""
    with open_parquet(
        shard.path, "whole" if shard.bytes <= BATCH_BYTES else "parts" if at_most else "stream"
    ) as reader:
        for group in spread(range(reader.num_row_groups), at_most or reader.num_row_groups):
            table = reader.read_row_group(group, use_threads=False)
            hashes, scores = numbers_in(table["hash"], np.uint64), numbers_in(table["score"], np.float64)
            yield Batch(texts_in(table["text"]), hashes, scores)


def read_column(shard: Shard, name: str) -> Iterator[pa.ChunkedArray]:
    """One column of a shard, a row group at a time."""
    wanted: Wanted = "parts" if name != "text" else "whole" if shard.bytes <= 2 * BATCH_BYTES else "stream"
    with open_parquet(shard.path, wanted) as reader:
        for group in range(reader.num_row_groups):
            yield reader.read_row_group(group, [name], use_threads=False)[name]


def read_hashes(shard: Shard) -> np.ndarray:
    return np.concatenate([numbers_in(column, np.uint64) for column in read_column(shard, "hash")])


def read_rows(shard: Shard, rows: Iterable[int]) -> Iterator[tuple[int, bytes]]:
    """These rows of a shard with their texts, in the shard's order. Only their row groups are read."""
    with open_parquet(shard.path, "whole" if shard.bytes <= 2 * BATCH_BYTES else "parts") as reader:
        starts = offsets_of([reader.metadata.row_group(group).num_rows for group in range(reader.num_row_groups)])
        for group, some in itertools.groupby(sorted(rows), lambda row: int(np.searchsorted(starts, row, "right")) - 1):
            texts = reader.read_row_group(group, ["text"], use_threads=False)["text"]
            yield from ((row, texts_in(texts.slice(row - starts[group], 1))[0]) for row in some)


def sample_documents(shards: Sequence[Shard], sample_bytes: float) -> Batch:
    """The distinct documents with the lowest hashes, in that order, until they come to `sample_bytes`.

    Of a large source only batches from all over it are considered, so the cost does not grow with its size.
    """
    batch_count = max(64, math.ceil(2 * sample_bytes / BATCH_BYTES))
    chosen = spread(shards, batch_count)
    sample, pending, pending_bytes = Batch.of([]), [], 0
    for shard in chosen:
        for batch in read_batches(shard, at_most=math.ceil(batch_count / len(chosen))):
            pending += list(_lowest(batch, sample_bytes))
            pending_bytes += min(int(batch.sizes.sum()), int(sample_bytes))
            if pending_bytes > sample_bytes:
                sample, pending, pending_bytes = _lowest(Batch.of([*sample, *pending]), sample_bytes), [], 0
    return _lowest(Batch.of([*sample, *pending]), sample_bytes)


def _lowest(batch: Batch, budget: float) -> Batch:
    _, rows = np.unique(batch.hashes, return_index=True)
    return batch.take(rows[: np.searchsorted(np.cumsum(batch.sizes[rows]), budget) + 1])


def sample_sources(sources: Sequence[Sequence[Shard]], sample_bytes: float) -> list[Batch]:
    """A sample of each source, in proportion to its size."""
    sizes = [sum(shard.bytes for shard in shards) for shards in sources]
    total = max(sum(sizes), 1)
    return [sample_documents(shards, sample_bytes * size / total) for shards, size in zip(sources, sizes, strict=True)]
