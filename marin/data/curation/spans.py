"""Ranges of keys, and the files of sorted rows that hold them. The search for duplicates divides its work by these."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from upath import UPath

ROW_BITS = 32  # a document's id is its shard's number in the high bits, and its row in these low ones
TABLE = "table.parquet"


@dataclass(frozen=True)
class TableFile:
    """A table that is sorted by `key`. If its keys are unevenly spread, `sample` has a few of them, drawn at random."""

    path: "UPath"
    rows: int
    part: str
    sample: Sequence[int] = ()


@dataclass(frozen=True)
class Span:
    """The files that hold every row with `first <= key <= last`."""

    first: int
    last: int
    files: Sequence[TableFile]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)
