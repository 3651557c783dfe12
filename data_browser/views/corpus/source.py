"""All the documents of a source, a corpus or a set of conversations, as one table."""

import functools
import time
from typing import Any

from data_browser.tables.search import MOST_HELD, find
from data_browser.tables.stages import config_name
from data_browser.views.corpus.choices import Choices, choices_of, result_named
from data_browser.views.corpus.links import REMOVED, document_link, has_documents, label_of, own_fate
from data_browser.views.corpus.rows import details_of, fate_label, read_rows
from data_browser.visit import Shown, Visit
from marin.data.selection import QUALITY_LEVELS
from marin.executor import Attempt

ROWS = 25
# From the start of a visit, how long the page waits for the search and for the rows' details. It then updates itself.
_SEARCH_SECONDS, _PAGE_SECONDS = 0.45, 0.75
_ORDERS = {"length": ("Shortest first", "Longest first"), "topic": ("By topic", "By topic, reversed")}
_ORDERS |= {"fate": ("By fate", "By fate, reversed"), "tokens": ("Fewest tokens first", "Most tokens first")}
_ORDERS |= {name: (f"First {name} first", f"Last {name} first") for name in ("step", "item")}


def all_documents(visit: Visit) -> Shown:
    began = time.monotonic()
    choices = choices_of(visit, result_named(visit), hurried=True)
    table = _table(visit, choices, visit.number("start"), began)
    entry, is_corpus = choices.attempt.entry, config_name(choices.attempt) == "CompositionConfig"
    return {
        "entry": entry,
        "title": "The whole corpus" if is_corpus else entry.name,
        "table": table,
        "live": table["live"],
    }


def documents_table(visit: Visit, attempt: Attempt) -> Shown | None:
    """The first page of a result's table, for another page to show with table.html. None if it has no table."""
    if not has_documents(visit, attempt):
        return None
    began = time.monotonic()
    return _table(visit, choices_of(visit, attempt, own_fate(attempt)), 0, began)


def _table(visit: Visit, choices: Choices, start: int, began: float) -> Shown:
    collection, layout, start = choices.collection, choices.collection.layout, start - start % ROWS
    found = find(collection, choices.query, start, start + ROWS, max(began + _SEARCH_SECONDS - time.monotonic(), 0.1))
    rows = read_rows(collection, found.places, choices.phrase)
    details = details_of(collection, {place: row.values for place, row in rows.items()}, began + _PAGE_SECONDS)
    problems = [*found.problems, *(rows[place].problem or details[place].problem for place in rows)]
    listed = min(found.count, MOST_HELD) if choices.query.sort else found.count

    def link(**changes: Any) -> str | None:
        return visit.link("source", **choices.address | changes)

    return {
        "layout": layout,
        "address": choices.address,
        "given": choices.given,
        "options": _options(choices),
        "found": found,
        "is_narrowed": bool(choices.query.text or choices.query.ranges),
        "names_sources": len(choices.query.sources) > 1,
        "start": start,
        "size": ROWS,
        "listed": listed,
        "rows": rows,
        "details": details,
        "problems": list(dict.fromkeys(filter(None, problems))),
        "link": link,
        "open_row": functools.partial(choices.link_to, visit),
        "open_other": functools.partial(document_link, visit),
        "label_of": label_of,
        "live": found.running or collection.is_provisional or any(each.pending for each in details.values()),
    }


def _options(choices: Choices) -> dict[str, dict[str, str]]:
    """For each list of the form, its values and their labels. The first leaves the table as it is."""
    layout, names = choices.collection.layout, choices.collection.names
    fates = [*layout.fates[:1], REMOVED, *layout.fates[1:]] if "kept" in layout.fates else layout.fates
    orders = {"": "As stored"}
    for column in layout.columns:
        rising, falling = _ORDERS.get(column, (f"Lowest {column} first", f"Highest {column} first"))
        orders |= {column: rising, f"-{column}": falling}
    levels = range(1, QUALITY_LEVELS + 1) if layout.topics else ()
    lists = {
        "source": {name: name for name in names if len(names) > 1},
        "fate": {fate: fate_label(fate) for fate in fates},
        "topic": {str(number): f"{number}. {name}" for number, name in enumerate(layout.topics, 1)},
        "quality": {str(n): f"{n}{' (lowest)' * (n == 1)}{' (highest)' * (n == QUALITY_LEVELS)}" for n in levels},
    }
    return {name: {"": "All"} | options for name, options in lists.items() if options} | {"sort": orders}
