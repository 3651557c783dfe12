"""The stored form of tokenized chats, pairs and prompts, and its one reader.

Each shard is a file of examples, one after another. An example is its sequences as int32, in which a token that is
trained on has its bits inverted, and then JSON with its place and record. A table for training and one for the held-out
part have a row for each example, source after source: its shard, its range of bytes and the length of each sequence.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import xxhash
from upath import UPath

from marin import Input
from marin.data.mixing.schedule import Interleaving, shuffled_windows
from marin.data.stored.arrays import offsets_of, read_array
from marin.data.stored.shards import Json, fetch_all, read_stats

EXAMPLES_FILE = "examples.bin"
TRAIN, HELD_OUT = "train", "held_out"
NOTHING_HELD_OUT = "Nothing is held out, so the run is evaluated on what it trains on. Give more data, or held_out=."
SHARD, START, END, LENGTHS = range(4)  # the columns of a table
IN_MEMORY_BYTES = 256_000_000


@dataclass(frozen=True)
class Example:
    """A chat or a prompt has one sequence, and a pair has the chosen and the rejected one.

    `trained` marks the tokens that are targets. `record` is a prompt's, as its file has it.
    """

    ids: tuple[np.ndarray, ...]
    trained: tuple[np.ndarray, ...]
    record: dict[str, Any]
    source: str
    where: str  # its file and line


class Span(NamedTuple):
    """Where one source's examples lie in a split. Its `weight` is its share of what `order` draws."""

    name: str
    first: int
    examples: int
    weight: float


def packed(sequences: Iterable[tuple[np.ndarray, np.ndarray]], where: str, record: dict[str, Any] | None) -> bytes:
    tokens = b"".join(np.where(trained, ~ids, ids).astype("<i4").tobytes() for ids, trained in sequences)
    return tokens + json.dumps([where, record]).encode()


class Split:
    """The examples to train on, or those that are held out. Of many, only the ones that are asked for are fetched."""

    def __init__(self, table: np.ndarray, sources: list[Span], files: list[tuple[str, UPath]], in_memory: bool) -> None:
        self.sources = sources
        self.lengths = table[:, LENGTHS:]  # [examples, sequences]
        self._table, self._files, self._in_memory = table, files, in_memory
        self._whole = functools.cache(lambda shard: files[shard][1].read_bytes())

    def __len__(self) -> int:
        return len(self._table)

    def __getitem__(self, index: int) -> Example:
        shard, start, end, *lengths = self._table[index].tolist()
        source, file = self._files[shard]
        data = self._whole(shard)[start:end] if self._in_memory else file.fs.cat_file(file.path, start=start, end=end)
        rows = np.split(np.frombuffer(data, "<i4", sum(lengths)), offsets_of(lengths)[1:-1])
        where, record = json.loads(data[4 * sum(lengths) :])
        ids, trained = tuple(np.maximum(row, ~row) for row in rows), tuple(row < 0 for row in rows)
        return Example(ids, trained, record or {}, source, where)

    def take(self, indices: Sequence[int] | np.ndarray) -> list[Example]:
        """Several examples, with many requests to a bucket under way at once."""
        return list((map if self._in_memory else fetch_all)(self.__getitem__, list(indices)))

    def order(self, seed: int, start: int, stop: int) -> np.ndarray:
        """The examples at these places of an endless row, which takes from the sources by their weights.

        Each source is shuffled anew whenever it has been gone through. Nothing is kept, so a run can resume anywhere.
        """
        names, firsts, sizes, weights = zip(*self.sources, strict=True)
        keys = np.array([xxhash.xxh3_64_intdigest(f"{seed}/{name}".encode()) for name in names], np.uint64)
        source, turn = Interleaving([weights]).locate(np.arange(start, stop))
        return np.array(firsts)[source] + shuffled_windows(turn, np.array(sizes)[source], keys[source], 1.0)


@dataclass(frozen=True)
class Examples:
    """`stats["sources"]` counts, for each source, what was kept, held out and left out."""

    train: Split
    held_out: Split
    stats: Json


def read_examples(result: Input, *, in_memory_bytes: int | None = None) -> Examples:
    """What the step of `tokenized` wrote. Examples of up to `in_memory_bytes` in all are kept once they are read."""
    stats, parts = read_stats(result), result.parts
    in_memory = stats["bytes"] <= (in_memory_bytes or IN_MEMORY_BYTES)
    files = [(shard["source"], parts[shard["part"]] / EXAMPLES_FILE) for shard in stats["shards"]]

    def split(name: str, counted: str) -> Split:
        present = [source for source in stats["sources"] if source[counted]]
        firsts = offsets_of([source[counted] for source in present]).tolist()
        weights = [source["weight"] if name == TRAIN else source[counted] for source in present]
        spans = [
            Span(source["name"], first, source[counted], weight / sum(weights))
            for source, first, weight in zip(present, firsts, weights, strict=False)
        ]
        return Split(read_array(result.path / f"{name}.npy"), spans, files, in_memory)

    return Examples(split(TRAIN, "examples"), split(HELD_OUT, "held_out"), stats)
