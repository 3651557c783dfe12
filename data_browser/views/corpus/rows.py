"""The rows of a page of documents: an excerpt of each, its figures, and for a removed one its counterpart."""

import concurrent.futures
import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import cachetools

from data_browser.phrases import Phrase
from data_browser.store import UNREADABLE, why_unreadable
from data_browser.tables.counterparts import EXCERPT_CHARACTERS, Counterpart, seek_counterparts
from data_browser.tables.excerpts import Piece, Span, excerpt
from data_browser.tables.search import Place
from data_browser.tables.sources import SourceTable
from data_browser.tables.table import Collection, Document, Layout, Table, Turn
from marin.basics.formatting import byte_size, quantity
from marin.data.curation.step import REASONS

MOST_MARKS = 5000  # in one turn
FATE_LABELS = {"contaminated": "Evaluation overlap"}
_TURNS, _WINDOWS = 6, 3  # shown of a conversation, and of a turn with many matches
_SHARDS_AT_ONCE = 8


@dataclass(frozen=True)
class Row:
    """`turns` are cut down to their excerpts, and `figures` has a text for each column that the document has."""

    turns: list[tuple[Turn, list[Piece]]]
    figures: dict[str, str]
    fate: str = ""
    origin: str = ""
    matches: int = 0
    hidden_turns: int = 0
    problem: str = ""


def fate_label(fate: str) -> str:
    return FATE_LABELS.get(fate) or fate.replace("_", " ").capitalize()


def fate_of(layout: Layout, document: Document) -> str:
    return layout.fates[int(document.values["fate"])] if layout.fates and "fate" in document.values else ""


def figures_of(layout: Layout, document: Document) -> dict[str, str]:
    def written(column: str, value: float) -> str:
        if column == "fate":
            return fate_label(fate_of(layout, document))
        if column == "topic":
            return f"{int(value)}. {layout.topics[int(value) - 1]}"
        if column == "length":
            return byte_size(value)
        return f"{int(value):,}" if value == int(value) else quantity(float(value))

    values = {column: document.value(column) for column in layout.columns}
    return {column: written(column, value) for column, value in values.items() if math.isfinite(value)}


def matches_in(turn: Turn, phrase: Phrase) -> list[Span]:
    return list(itertools.islice(phrase.spans(turn.text), MOST_MARKS))


def _row(layout: Layout, document: Document, phrase: Phrase) -> Row:
    spans = [matches_in(turn, phrase) for turn in document.turns]
    # Turns with a match come first, and then those at both ends: a question, and the answers to it.
    ranked = sorted(range(len(spans)), key=lambda index: (not spans[index], min(index, len(spans) - 2 - index)))
    length = EXCERPT_CHARACTERS if len(spans) == 1 else EXCERPT_CHARACTERS * 2 // 3
    turns = [
        (Turn(turn.role, "", turn.side), excerpt(turn.text, spans[index], "match", length, _WINDOWS))
        for index in sorted(ranked[:_TURNS])
        for turn in [document.turns[index]]
    ]
    figures, fate, matches = figures_of(layout, document), fate_of(layout, document), sum(map(len, spans))
    return Row(turns, figures, fate, document.origin, matches, len(spans) - len(turns), document.problem)


_rows: cachetools.LRUCache = cachetools.LRUCache(1000)  # so that a page that updates itself reads nothing twice
_reading = threading.Lock()


def read_page(collection: Collection, places: Sequence[Place], phrase: Phrase) -> dict[Place, Row]:
    """The rows at these places, in their order. One that cannot be read says why."""
    found: dict[Place, Row] = {}
    wanted: dict[tuple[str, int], list[int]] = defaultdict(list)  # by table and shard
    for name, number in places:
        with _reading:
            known = _rows.get((collection.identity, name, number, phrase.pattern))
        try:
            if known:
                found[name, number] = known
            else:
                wanted[name, collection.open(name).locate(number)[0]].append(number)
        except UNREADABLE as error:
            found[name, number] = Row([], {}, problem=why_unreadable(error))
    with concurrent.futures.ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
        for rows in pool.map(functools.partial(_read_shard, collection, phrase), wanted, wanted.values()):
            found |= rows
    with _reading:
        _rows.update({(collection.identity, *at, phrase.pattern): row for at, row in found.items() if not row.problem})
    return {place: found[place] for place in places}


def _read_shard(collection: Collection, phrase: Phrase, where: tuple[str, int], numbers: list[int]) -> dict[Place, Row]:
    (name, shard), numbers = where, sorted(numbers)
    try:
        table: Table = collection.open(name)
        documents = table.documents(shard, [table.locate(number)[1] for number in numbers])
        rows = [_row(collection.layout, document, phrase) for document in documents]
    except UNREADABLE as error:
        rows = [Row([], {}, problem=why_unreadable(error))] * len(numbers)
    return {(name, number): row for number, row in zip(numbers, rows, strict=True)}


def counterparts_of(collection: Collection, fates: dict[Place, str], seconds: float) -> dict[Place, Counterpart | None]:
    """The counterpart of each removed document, or None if it has not been found within `seconds`."""
    removed = defaultdict(list)
    for (name, number), fate in fates.items():
        if fate in REASONS:
            removed[name].append(number)
    jobs = {}
    for name, numbers in removed.items():
        table = collection.open(name)
        assert isinstance(table, SourceTable)
        jobs |= {(name, number): job for number, job in seek_counterparts(table, numbers).items()}
    done = concurrent.futures.wait(jobs.values(), max(seconds, 0)).done
    return {place: job.result()[place[1]] if job in done else None for place, job in jobs.items()}
