"""What the search and the pages need to know of any table of documents."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import cachetools
import numpy as np
import pyarrow as pa

from marin.data.stored.arrays import offsets_of, text_column
from marin.data.stored.documents import in_batches

# Of one collection. A corpus may have hundreds of sources, and a page of rows may need fifty at once.
_OPEN_TABLES = 64


@dataclass(frozen=True)
class Turn:
    """A message of a conversation, or a note beside it. A plain document is one turn without a role.

    In a preference pair, `side` is "chosen" or "rejected" from where the two conversations part.
    """

    role: str
    text: str
    side: str = ""


@dataclass(frozen=True)
class Document:
    """`values` has those of the layout's columns that are stored with the document."""

    turns: list[Turn]
    values: dict[str, float] = field(default_factory=dict)
    origin: str = ""  # such as its file and line

    @property
    def searched(self) -> bytes:
        """All its text. No phrase reaches from one turn into the next."""
        return b"\0".join(turn.text.encode(errors="replace") for turn in self.turns)

    def value(self, column: str) -> float:
        return len(self.searched) - len(self.turns) + 1 if column == "length" else self.values.get(column, np.nan)


@dataclass(frozen=True)
class Tokens:
    """One sequence of a document. `read(start, stop)` gives those of its ids."""

    label: str
    tokenizer: str  # the URL of its file
    count: int
    read: Callable[[int, int], list[int]]
    trained: Sequence[bool] = ()


@dataclass(frozen=True)
class Layout:
    """The columns of a table. The value of `fate` is a place in `fates`, and topics and quality levels count from 1."""

    noun: str
    columns: tuple[str, ...] = ("length",)
    fates: Sequence[str] = ()
    topics: Sequence[str] = ()


@dataclass(frozen=True)
class Address:
    """Where a table is: a step's result, and the table's name if the result has several."""

    name: str
    key: str
    source: str = ""


class Table(ABC):
    """Documents in shards. A `row` counts within its shard, and a `number` through the whole table, both from 0."""

    def __init__(self, address: Address, counts: list[int]) -> None:
        self.address, self.counts, self.starts = address, counts, offsets_of(counts)
        self.total = int(self.starts[-1])
        self.identity = object()  # stands for it in caches, which must not keep it alive

    def locate(self, number: int) -> tuple[int, int]:
        shard = int(np.searchsorted(self.starts, number, "right")) - 1
        return shard, number - int(self.starts[shard])

    def document(self, number: int) -> Document:
        shard, row = self.locate(number)
        (found,) = self.documents(shard, [row])
        return found

    @abstractmethod
    def documents(self, shard: int, rows: Sequence[int]) -> Iterator[Document]:
        """The documents in these rows, which are in rising order."""

    def texts(self, shard: int) -> Iterable[pa.ChunkedArray]:
        """What is searched of each document of a shard, a few megabytes at a time."""
        every = ((document.searched, 0.0) for document in self.documents(shard, range(self.counts[shard])))
        return (pa.chunked_array([text_column(batch.texts)]) for batch in in_batches(every))

    def column(self, shard: int, name: str) -> np.ndarray:
        """Each document's value, which is NaN where it has none."""
        return np.array([document.value(name) for document in self.documents(shard, range(self.counts[shard]))], float)

    def tokens(self, number: int) -> list[Tokens]:
        return []


class Collection:
    """The tables of one result, by name: a corpus's sources, say. Each is opened when it is first needed."""

    def __init__(
        self,
        layout: Layout,
        openers: Mapping[str, Callable[[], Table]],
        totals: Mapping[str, int] | None = None,
        *,
        is_provisional: bool = False,
    ) -> None:
        self.layout, self.names, self._totals = layout, list(openers), dict(totals or {})
        self.identity, self.is_provisional = object(), is_provisional
        once = cachetools.cached(cachetools.LRUCache(_OPEN_TABLES), condition=threading.Condition())
        self.open: Callable[[str], Table] = once(lambda name: openers[name]())

    def total(self, name: str) -> int:
        if name not in self._totals:
            self._totals[name] = self.open(name).total
        return self._totals[name]
