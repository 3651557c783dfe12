"""One document or conversation, whole and with its tokens. A removed one stands beside what it was removed for."""

import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Sequence
from typing import Any

from data_browser.excerpts import Piece, Span, marked
from data_browser.store import UNREADABLE, NotFound, why_unreadable
from data_browser.tables.search import Query, find
from data_browser.tables.table import Table, Turn
from data_browser.views.corpus.choices import Choices, choices_of, result_named
from data_browser.views.corpus.links import document_link, label_of
from data_browser.views.corpus.rows import details_of, matches_in, values_of
from data_browser.views.corpus.source import ROWS
from data_browser.visit import Shown, Visit

CHARACTERS, TOKENS = 1_000_000, 10_000  # on a page. Links lead to the rest.
_DETAILS_SECONDS = 5


def one_document(visit: Visit) -> Shown:
    choices = choices_of(visit, result_named(visit))
    collection, layout = choices.collection, choices.collection.layout
    name, number = choices.query.sources[0], (visit.number("row") or 1) - 1
    table = collection.open(name)
    if number >= table.total:
        raise NotFound(f"There is no {layout.noun} {number + 1:,}: the table has {table.total:,}.")
    if visit.text("among") or not choices.given["source"]:  # it was opened from a table of all the sources
        query = dataclasses.replace(choices.query, sources=tuple(collection.names))
        choices = dataclasses.replace(choices, query=query, given=choices.given | {"source": ""})
    shown = table.document(number)
    (details,) = details_of(
        collection, {(name, number): values_of(shown)}, time.monotonic() + _DETAILS_SECONDS
    ).values()
    counterpart = details.counterpart
    spans, mark, beside = [matches_in(turn, choices.phrase) for turn in shown.turns], "match", None
    matches = sum(map(len, spans))
    if counterpart and counterpart.table:
        other = counterpart.table.document(counterpart.number).turns
        own_spans, other_spans = counterpart.spans(shown.turns[0].text, other[0].text)
        beside = _part(other, [other_spans], counterpart.mark, 0)
        if not matches:
            spans, mark = [own_spans], counterpart.mark

    def link(**changes: Any) -> str | None:
        return visit.link("document", **dict(visit.query) | changes)

    return {
        "entry": choices.attempt.entry,
        "layout": layout,
        "source": name,
        "number": number,
        "document": shown,
        "details": details,
        "text": _part(shown.turns, spans, mark, visit.number("part")),
        "phrase": choices.query.text,
        "matches": matches,
        "counterpart": counterpart,
        "beside": beside,
        "page_link": link,
        "open_other": functools.partial(document_link, visit),
        "label_of": label_of,
        **_tokens(table, number, visit.number("tokens")),
        **_neighbours(visit, choices, name, number),
        "live": details.pending,
    }


def _part(turns: Sequence[Turn], spans: Sequence[Sequence[Span]], mark: str, part: int) -> Shown:
    """The `part`-th `CHARACTERS` of a document, counted from 1. Part 0 is the one that has the first mark."""
    starts = list(itertools.accumulate((len(turn.text) for turn in turns), initial=0))
    parts = max(math.ceil(starts[-1] / CHARACTERS), 1)
    first_mark = next((start + some[0][0] for start, some in zip(starts, spans, strict=False) if some), 0)
    part = min(part, parts) or first_mark // CHARACTERS + 1
    shown: list[tuple[Turn, list[Piece]]] = []
    for turn, start, some in zip(turns, starts, spans, strict=False):
        first, end = (part - 1) * CHARACTERS - start, part * CHARACTERS - start
        if first <= len(turn.text) and end > 0:
            shown.append((turn, marked(turn.text, some, mark, max(first, 0), end)))
    return {"turns": shown, "part": part, "parts": parts}


def _tokens(table: Table, number: int, start: int) -> Shown:
    from data_browser.viewers.tokens import token_pieces  # tensorstore is large, and most visits do without it

    try:
        sequences = [
            (tokens, list(token_pieces(tokens.tokenizer, tokens.read(start, start + TOKENS))))
            for tokens in table.tokens(number)
        ]
    except UNREADABLE as error:
        return {"sequences": [], "tokens_problem": why_unreadable(error)}
    return {"sequences": sequences, "tokens_problem": "", "first_token": start, "tokens_shown": TOKENS}


def _neighbours(visit: Visit, choices: Choices, name: str, number: int) -> Shown:
    """Links to the documents before and after this one in the table that it was opened from, and back to that."""
    at = visit.number("at")
    if not at:  # it was opened from elsewhere, so its neighbours are those of its own source
        choices = dataclasses.replace(choices, query=Query((name,)), given={"source": name})
        at = number + 1

    def link(position: int) -> str | None:
        places = find(choices.collection, choices.query, position - 1, position, 0.2).places if position else []
        return choices.link_to(visit, places[0], position) if places else None

    return {
        "previous": link(at - 1),
        "next": link(at + 1),
        "back": visit.link("source", **choices.address, start=at - 1 - (at - 1) % ROWS),
    }
