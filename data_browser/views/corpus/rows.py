"""The rows of a page of documents: an excerpt of each, its figures, and for a removed one its counterpart."""

import functools
import itertools
import math
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import cachetools

from data_browser.excerpts import Piece, Span, excerpt
from data_browser.phrases import Phrase
from data_browser.store import UNREADABLE, why_unreadable
from data_browser.tables.counterparts import EXCERPT_CHARACTERS, Counterpart, find_counterparts
from data_browser.tables.errands import Errands
from data_browser.tables.search import Place
from data_browser.tables.sources import SourceTable
from data_browser.tables.table import Collection, Document, Layout, Turn
from marin.basics.formatting import byte_size, quantity
from marin.data.curation.step import REASONS

MOST_MARKS = 5000  # in one turn
FATE_LABELS = {"contaminated": "Evaluation overlap"}
_TURNS, _WINDOWS = 6, 3  # shown of a conversation, and of a turn with many matches
_SHARDS_AT_ONCE = 4


@dataclass(frozen=True)
class Row:
    """What a document itself tells. Its `turns` are cut down to their excerpts."""

    turns: list[tuple[Turn, list[Piece]]] = field(default_factory=list)
    values: Mapping[str, float] = field(default_factory=dict)
    origin: str = ""
    matches: int = 0
    hidden_turns: int = 0
    problem: str = ""


@dataclass(frozen=True)
class Details:
    """What is shown beside a document. `figures` has a text for each of its columns.

    For a source, the later steps are read for these, and until that is done they are `pending`.
    """

    figures: dict[str, str]
    fate: str
    counterpart: Counterpart | None
    pending: bool
    problem: str

    @property
    def is_removed(self) -> bool:
        return self.fate in REASONS


def fate_label(fate: str) -> str:
    return FATE_LABELS.get(fate) or fate.replace("_", " ").capitalize()


def values_of(document: Document) -> dict[str, float]:
    return {**document.values, "length": document.value("length")}


def matches_in(turn: Turn, phrase: Phrase) -> list[Span]:
    return list(itertools.islice(phrase.spans(turn.text), MOST_MARKS))


def _row(document: Document, phrase: Phrase) -> Row:
    spans = [matches_in(turn, phrase) for turn in document.turns]
    # Turns with a match come first, and then those at both ends: a question, and the answers to it.
    ranked = sorted(range(len(spans)), key=lambda index: (not spans[index], min(index, len(spans) - 2 - index)))
    length = EXCERPT_CHARACTERS if len(spans) == 1 else EXCERPT_CHARACTERS * 2 // 3
    shown = [(document.turns[index], spans[index]) for index in sorted(ranked[:_TURNS])]
    turns = [(replace(turn, text=""), excerpt(turn.text, some, "match", length, _WINDOWS)) for turn, some in shown]
    return Row(turns, values_of(document), document.origin, sum(map(len, spans)), len(spans) - len(turns))


_rows: cachetools.LRUCache = cachetools.LRUCache(1000)  # so that a page that updates itself reads nothing twice
_reading = threading.Lock()


def read_rows(collection: Collection, places: Sequence[Place], phrase: Phrase) -> dict[Place, Row]:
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
            found[name, number] = Row(problem=why_unreadable(error))
    with ThreadPoolExecutor(_SHARDS_AT_ONCE) as pool:
        for rows in pool.map(functools.partial(_read_shard, collection, phrase), wanted, wanted.values()):
            found |= rows
    with _reading:
        _rows.update({(collection.identity, *at, phrase.pattern): row for at, row in found.items() if not row.problem})
    return {place: found[place] for place in places}


def _read_shard(collection: Collection, phrase: Phrase, where: tuple[str, int], numbers: list[int]) -> dict[Place, Row]:
    (name, shard), numbers = where, sorted(numbers)
    try:
        table = collection.open(name)
        rows = [_row(each, phrase) for each in table.documents(shard, [table.locate(number)[1] for number in numbers])]
    except UNREADABLE as error:
        rows = [Row(problem=why_unreadable(error))] * len(numbers)
    return {(name, number): row for number, row in zip(numbers, rows, strict=True)}


def _read_labels(table: SourceTable, numbers: list[int]) -> Iterator[tuple[int, tuple[dict[str, float], str]]]:
    """The fate, topic and quality of some documents of one shard, and why any of those is missing."""
    columns, problem = {}, ""
    try:
        for name in ("fate", "topic", "quality") if "sort" in table.stages else ("fate",):
            columns[name] = table.column(table.locate(numbers[0])[0], name)
    except UNREADABLE as error:
        problem = why_unreadable(error)
    for number in numbers:
        yield number, ({name: float(column[table.locate(number)[1]]) for name, column in columns.items()}, problem)


_labels, _counterparts = Errands(_read_labels, _SHARDS_AT_ONCE), Errands(find_counterparts, 2)


def details_of(
    collection: Collection, own: Mapping[Place, Mapping[str, float]], deadline: float
) -> dict[Place, Details]:
    """The details of documents that have these values of their `own`, as far as they are known by the `deadline`."""
    shards: dict[tuple[SourceTable, int], dict[Place, int]] = defaultdict(dict)
    for name, number in own:
        if own[name, number] and isinstance(table := collection.open(name), SourceTable):
            shards[table, table.locate(number)[0]][name, number] = number
    labels = _labels.results([(table, numbers) for (table, _), numbers in shards.items()], deadline)
    known = {place: labels.get(place) or ({}, "") for place in own}
    layout, values = collection.layout, {place: {**own[place], **known[place][0]} for place in own}
    fates = {at: layout.fates[int(some["fate"])] for at, some in values.items() if layout.fates and "fate" in some}

    removed: dict[SourceTable, dict[Place, int]] = defaultdict(dict)
    for (table, _), numbers in shards.items():
        removed[table] |= {place: number for place, number in numbers.items() if fates.get(place) in REASONS}
    counterparts = _counterparts.results(removed.items(), deadline)
    pending = {place for results in (labels, counterparts) for place, result in results.items() if result is None}
    return {
        at: Details(_figures(layout, values[at]), fates.get(at, ""), counterparts.get(at), at in pending, known[at][1])
        for at in own
    }


def _figures(layout: Layout, values: Mapping[str, float]) -> dict[str, str]:
    def written(column: str, value: float) -> str:
        if column == "fate":
            return fate_label(layout.fates[int(value)])
        if column == "topic":
            return f"{int(value)}. {layout.topics[int(value) - 1]}"
        if column == "length":
            return byte_size(value)
        return f"{int(value):,}" if value == int(value) else quantity(value)

    return {name: written(name, values[name]) for name in layout.columns if math.isfinite(values.get(name, math.nan))}
