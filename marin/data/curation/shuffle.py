"""Regrouping sorted tables in rounds, so that no task opens more than a few hundred files, however many there are."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context
from marin.data.stored.shards import Json, map_shards

if TYPE_CHECKING:
    from upath import UPath

FAN_IN = 256
ROWS_IN_MEMORY = 2_000_000
TABLE = "table.parquet"


@dataclass(frozen=True)
class TableFile:
    path: "UPath"
    rows: int
    part: str


@dataclass(frozen=True)
class Span:
    """The files that hold every row with `first <= key <= last`."""

    first: int
    last: int
    files: Sequence[TableFile]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    def cut(self, rows: int) -> list[tuple[int, int]]:
        """Ranges of keys, so many that `rows` spread evenly over them fit in a worker's memory."""
        width = self.last - self.first + 1
        count = min(max(1, math.ceil(rows / ROWS_IN_MEMORY)), width)
        return [(self.first + width * i // count, self.first + width * (i + 1) // count - 1) for i in range(count)]


def table_files(ctx: Context, summaries: list[tuple[str, Json]]) -> list[TableFile]:
    """The table that each of these parts wrote."""
    parts = ctx.parts
    return [TableFile(parts[part] / TABLE, summary["rows"], part) for part, summary in summaries]


def regroup(ctx: Context, whole: Span, columns: Sequence[str], stage: str) -> list[Span]:
    """The same rows as narrower spans of at most `FAN_IN` files. Rows with one key keep their order."""
    spans, rounds = [whole], itertools.count(1)
    while any(len(span.files) > FAN_IN for span in spans):
        tasks, planned = [], []
        for span in spans:
            chunks = [Span(span.first, span.last, files) for files in itertools.batched(span.files, FAN_IN)]
            for first, last in span.cut(max(chunk.rows for chunk in chunks)):
                tasks += [(Span(first, last, chunk.files), columns) for chunk in chunks]
                planned.append((first, last, len(chunks)))
        merged = iter(table_files(ctx, list(map_shards(ctx, _merge, tasks, f"{stage}{next(rounds)}"))))
        spans = [Span(first, last, list(itertools.islice(merged, count))) for first, last, count in planned]
    return spans


def _merge(task: tuple[Span, Sequence[str]], folder: "UPath") -> Json:
    from marin.data.curation.sorted_tables import read_span, write_sorted

    return {"rows": write_sorted(folder / TABLE, read_span(*task))}
