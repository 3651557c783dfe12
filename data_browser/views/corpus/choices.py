"""What an address asks of a table: which result, which of its documents, and in what order."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from data_browser.phrases import LONGEST_PHRASE, Phrase
from data_browser.store import NotFound
from data_browser.tables.opening import open_collection
from data_browser.tables.search import Place, Query
from data_browser.tables.table import Collection, Layout
from data_browser.views.corpus.links import REMOVED
from data_browser.visit import Visit
from marin.basics.formatting import first_few
from marin.executor import Attempt

PARAMETERS = ("source", "q", "fate", "topic", "quality", "min_bytes", "max_bytes", "sort")


@dataclass(frozen=True)
class Choices:
    """`given` has the address's `PARAMETERS`, which a page's links hand on."""

    attempt: Attempt
    collection: Collection
    query: Query
    phrase: Phrase
    given: dict[str, str]

    @property
    def address(self) -> dict[str, Any]:
        return {"name": self.attempt.entry.name, "key": self.attempt.entry.key, **self.given}

    def link_to(self, visit: Visit, place: Place, position: int) -> str | None:
        """The page of the document that is in this `position` of the table, counted from 1."""
        name, number = place
        among = "all" if name and not self.given["source"] else ""
        return visit.link("document", **self.address | {"source": name}, row=number + 1, among=among, at=position)


def result_named(visit: Visit) -> Attempt:
    if visit.audience.published:
        raise NotFound("A published site has no documents. `marin browse` shows them.")
    entry = visit.entry()
    if entry is None or not entry.attempts:
        raise NotFound(f"This store has no record of {visit.text('name')!r}. Choose a source under Data.")
    if entry.result is None:
        raise NotFound(f"{entry.name} has not finished, so it has no documents yet.")
    return entry.result


def choices_of(visit: Visit, attempt: Attempt, usual_fate: str = "", *, hurried: bool = False) -> Choices:
    given = {name: visit.text(name) for name in PARAMETERS}
    given["fate"] = given["fate"] or usual_fate
    collection = open_collection(visit.store, attempt, hurried=hurried and not any(given.values()))
    layout = collection.layout
    given["q"] = " ".join(given["q"].split())
    if len(given["q"]) > LONGEST_PHRASE:
        raise NotFound(f"The search has {len(given['q']):,} characters. Shorten it to {LONGEST_PHRASE}.")
    if given["source"] and given["source"] not in collection.names:
        raise NotFound(f"{attempt.entry.name} has no source {given['source']!r}. {_among(collection.names)}")
    if given["fate"] == "kept" and not layout.fates:  # nothing is known to have been removed
        given["fate"] = ""
    sort = given["sort"].removeprefix("-")
    for name in filter(None, [sort, *(name for name in ("fate", "topic", "quality") if given[name])]):
        if name not in layout.columns:
            raise NotFound(f"The table of {attempt.entry.name} has no column {name!r}. {_among(layout.columns)}")
    ranges: list[tuple[str, float, float]] = [("fate", *_fates(layout, given["fate"]))] if given["fate"] else []
    ranges += [(name, visit.number(name), visit.number(name)) for name in ("topic", "quality") if given[name]]
    if given["min_bytes"] or given["max_bytes"]:
        most = visit.number("max_bytes") if given["max_bytes"] else math.inf
        ranges.append(("length", visit.number("min_bytes"), most))
    sources = (given["source"],) if given["source"] else tuple(collection.names)
    query = Query(sources, given["q"], tuple(ranges), sort, given["sort"].startswith("-"))
    return Choices(attempt, collection, query, Phrase(query.text), given)


def _fates(layout: Layout, fate: str) -> tuple[int, int]:
    if fate == REMOVED and "kept" in layout.fates:
        return 1, len(layout.fates) - 1
    if fate not in layout.fates:
        raise NotFound(f"No {layout.noun} has the fate {fate!r}. {_among(layout.fates)}")
    return layout.fates.index(fate), layout.fates.index(fate)


def _among(names: Sequence[str]) -> str:
    return f"It has: {first_few(names, 20)}." if any(names) else "Leave that out of the address."
