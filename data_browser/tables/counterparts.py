"""What a removed document was removed for: the copy that was kept, or the evaluation text that it shares."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from data_browser.excerpts import Piece, Span, excerpt
from data_browser.store import UNREADABLE, why_unreadable
from data_browser.tables.comparing import differing_spans, shared_spans
from data_browser.tables.sources import ShardTable, SourceTable, attempt_of, input_of
from data_browser.tables.table import Address
from marin.data.curation import fates
from marin.data.curation.fates import EvaluationSet, find_quoted
from marin.data.stored.documents import Batch, read_batches, read_hashes
from marin.data.tasks.step import read_items

EXCERPT_CHARACTERS = 320
_MOST_LINKS = 50  # that are followed along a chain of duplicates
_DUPLICATES = (fates.EXACT_DUPLICATE, fates.NEAR_DUPLICATE)
_CAPTIONS = {
    fates.KEPT: "The copy that was kept",
    fates.HELD_OUT: "No copy was kept: the first one was held out for evaluation",
    fates.CONTAMINATED: "No copy was kept: the first one overlaps with evaluation",
    **dict.fromkeys(_DUPLICATES, "An earlier copy, which repeats yet another"),
}


@dataclass(frozen=True)
class Counterpart:
    """Another document, and how it bears on the removed one. If it cannot be found, `caption` says why.

    `mark` says whether the two are compared by what is "shared" or by what "differs". `through` has the removed copies
    that lie between them in a chain of duplicates.
    """

    caption: str
    table: ShardTable | None = None
    number: int = 0
    mark: str = ""
    through: Sequence[tuple[Address, int]] = ()
    own_excerpt: list[Piece] = field(default_factory=list)
    excerpt: list[Piece] = field(default_factory=list)

    def spans(self, removed: str, other: str) -> tuple[list[Span], list[Span]]:
        if not self.mark or removed == other:
            return [], []
        return (shared_spans if self.mark == "shared" else differing_spans)(removed, other)


def find_counterparts(table: SourceTable, numbers: list[int]) -> Iterator[tuple[int, Counterpart]]:
    """For removed documents. One pass over the evaluation sets serves all those that overlap with them."""
    sets = functools.cache(lambda: _evaluation_sets(table))
    quoting = [number for number in numbers if _fate(table, number) == fates.CONTAMINATED]
    quoted = functools.cache(lambda: _quoted(table, quoting, sets()))
    for number in numbers:
        try:
            if number in quoting:
                found = quoted()[number]
            else:
                found = _copy(table, number) if _fate(table, number) in _DUPLICATES else _held(table, number, sets())
            yield number, _with_excerpts(found, table.text(number))
        except UNREADABLE as error:
            yield number, Counterpart(why_unreadable(error))


def _fate(table: SourceTable, number: int) -> int:
    shard, row = table.locate(number)
    return int(table.fates(shard)[row])


def _with_excerpts(found: Counterpart, removed: str) -> Counterpart:
    if found.table is None:
        return found
    texts = removed, found.table.text(found.number)
    pairs = zip(texts, found.spans(*texts), strict=True)
    own, other = (excerpt(text, spans, found.mark, EXCERPT_CHARACTERS) for text, spans in pairs)
    return replace(found, own_excerpt=own, excerpt=other)


def _copy(table: SourceTable, number: int) -> Counterpart:
    """Follows a duplicate to the first copy, since the one that it repeats may have been removed in its turn."""
    chain = [table.earlier_copy(number)]
    while _fate(*chain[-1]) in _DUPLICATES and len(chain) < _MOST_LINKS:
        chain.append(SourceTable.earlier_copy(*chain[-1]))
    table, number = chain.pop()
    caption = _CAPTIONS[_fate(table, number)] if "screen" in table.stages else "An earlier copy, not yet screened"
    return Counterpart(caption, table, number, "differs", [(each.address, place) for each, place in chain])


def _evaluation_sets(table: SourceTable) -> list[tuple[ShardTable, bool]]:
    """The sets that the source was screened against, each with whether it is a task."""
    store = table.store
    index, sets = attempt_of(store, table.stages["screen"].start.inputs["evaluation"]), []
    for path, ref in index.start.inputs.items():
        entry = attempt_of(store, ref).entry
        address = Address(entry.name, entry.key, ref["subpath"])
        sets.append((ShardTable(store, address, input_of(store, ref)), path.startswith("tasks")))
    return sorted(sets, key=lambda each: each[0].address.source != table.source_name)  # its own part is the likeliest


def _held(table: SourceTable, number: int, sets: list[tuple[ShardTable, bool]]) -> Counterpart:
    wanted = Batch.of([(table.text(number).encode(), 0.0)]).hashes[0]
    for evaluation, _ in sets:
        for shard, first in enumerate(evaluation.starts[:-1].tolist()):
            if len(rows := np.flatnonzero(read_hashes(evaluation.shard(shard)) == wanted)):
                return Counterpart("The same document, in an evaluation set", evaluation, first + int(rows[0]))
    return Counterpart("It is in none of the evaluation sets that the store has now.")


def _quoted(table: SourceTable, numbers: list[int], sets: list[tuple[ShardTable, bool]]) -> dict[int, Counterpart]:
    def batches(evaluation: ShardTable) -> Iterator[Batch]:
        return (batch for shard in range(len(evaluation.counts)) for batch in read_batches(evaluation.shard(shard)))

    searched = [
        EvaluationSet(
            functools.partial(batches, each), functools.partial(read_items, each.result) if is_task else tuple
        )
        for each, is_task in sets
    ]
    found = dict.fromkeys(numbers, Counterpart("None of the evaluation sets that the store has now shares a passage."))
    for unicode in (True, False):  # an older result split its words by the first release's rule
        missing = [number for number in numbers if found[number].table is None]
        texts = [table.text(number).encode() for number in missing]
        for number, place in zip(missing, find_quoted(texts, searched, unicode=unicode) if texts else (), strict=True):
            if place:
                evaluation, is_task = sets[place[0]]
                caption = "The task's item that it gives away" if is_task else "The evaluation passage that it shares"
                found[number] = Counterpart(caption, evaluation, place[1], "shared")
    return found
