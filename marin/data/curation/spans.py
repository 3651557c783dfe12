"""Ranges of keys, and the files of sorted rows that hold them. The search for duplicates divides its work by these."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from upath import UPath

ROW_BITS = 32  # a document's id is its shard's number, then its row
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
