"""What the corpus is made of, what each phase draws from it, and what curation took out."""

from collections.abc import Callable, Mapping
from typing import Any

from data_browser.charts import with_tooltips
from data_browser.states import entry_of, result_of
from data_browser.store import UNREADABLE, NotFound, why_unreadable
from data_browser.visit import Shown, Visit
from marin import Input
from marin.data import read_composition, read_mixture
from marin.data.spec import PHASE_TITLES
from marin.executor import Launch
from marin.executor.config.encoding import child_path
from marin.report.charts import comparison_chart

_COMPOSITION_FILE, _MIXTURE_FILE = "composition.json", "mixture.json"
_MOST_BARS = 12
REASONS = {
    "exact_duplicate": "Exact duplicates",
    "near_duplicate": "Near duplicates",
    "contaminated": "Overlap with evaluation",
    "held_out": "Held out",
}


def composition(visit: Visit) -> Shown:
    store = visit.store
    launch = visit.launch(_mixes)
    if launch is None:
        return {"launch": None, "corpus": None, "mixtures": {}, "elsewhere": [], "problems": [], "live": True}
    state = visit.state(launch)
    problems: list[str] = []

    def read(file: str, reader: Callable[[Input], Any]) -> dict[str, Any]:
        found = {}
        for step in state.holding(file):
            try:
                found[step.name] = reader(result_of(store, step))
            except UNREADABLE as error:
                problems.append(why_unreadable(error))
        return found

    def cells_of(name: str, field: str) -> frozenset[str]:
        inputs = entry_of(store, state.steps[name]).attempts[-1].start.inputs
        return frozenset(ref["step"] for path, ref in inputs.items() if path.startswith(field) and "step" in ref)

    # A launch may have several corpora. The page shows one, with the mixtures that draw on it.
    corpora, accounts = read(_COMPOSITION_FILE, read_composition), read(_MIXTURE_FILE, read_mixture)
    planned = len(accounts)
    cells = {name: cells_of(name, "cells") for name in corpora}
    counted = visit.text("name") or min(corpora, key=lambda name: (name.count("/"), name), default="")
    if counted and counted not in corpora:
        raise NotFound(f"This launch has no finished count of a corpus named {counted!r}.")
    corpus = corpora.get(counted)
    elsewhere = [name for name in accounts if corpus and not cells_of(name, "sources") <= cells[counted]]
    accounts = {name: account for name, account in accounts.items() if name not in elsewhere}
    phases = [account["phase"] for account in accounts.values()]
    mixtures = {
        PHASE_TITLES.get(account["phase"], name) if phases.count(account["phase"]) == 1 else name: account
        for name, account in accounts.items()
    }
    topic_names = {row["topic"]: f"{row['topic']}. {row['name']}" for row in corpus["topics"]} if corpus else {}
    return {
        "launch": launch,
        "corpus": corpus,
        "corpora": list(corpora),
        "elsewhere": [state.steps[name] for name in elsewhere],
        "counted": state.steps.get(counted),
        "cells": {(cell["topic"], cell["quality"]): cell for cell in corpus["cells"]} if corpus else {},
        "mixtures": mixtures,
        "drawn": {phase: {row["name"]: row for row in account["sources"]} for phase, account in mixtures.items()},
        "charts": {
            "source": _shares_chart(mixtures, "sources", {}),
            "topic": _shares_chart(mixtures, "topics", topic_names),
            "quality": _shares_chart(mixtures, "quality", {level: f"Quality {level}" for level in range(1, 10)}),
        },
        "reasons": REASONS,
        "problems": problems,
        "live": state.live and not (corpus and planned >= len(_mixes(launch))),
    }


def _mixes(launch: Launch) -> list[str]:
    return [name for name, step in launch.steps.items() if "tokens_needed" in step["facts"]]


def _shares_chart(mixtures: Mapping[str, Any], by: str, labels: Mapping[Any, str]) -> dict[str, Any]:
    """Bars for the sources, topics or quality levels that have the largest share in any phase, sorted by name."""
    rows = sorted((row for account in mixtures.values() for row in account[by]), key=lambda row: -row["share"])
    names = sorted(list(dict.fromkeys(row["name"] for row in rows))[:_MOST_BARS])
    shares = {}
    for phase, account in mixtures.items():
        own = {row["name"]: row["share"] for row in account[by]}
        shares[phase] = {labels.get(name, str(name)): own.get(name, 0) for name in names}
    return with_tooltips(comparison_chart(shares, "Share of the phase's tokens", "%"))


def corpus_slice(visit: Visit) -> Shown:
    """One source, or a topic, a quality level or the cell where they cross."""
    result = visit.store.entry(visit.text("name"), visit.text("key")).result
    if result is None or result.end is None or _COMPOSITION_FILE not in result.end.files:
        raise NotFound(f"{visit.text('name')!r} with that key is not a finished count of a corpus.")
    corpus = read_composition(visit.store.output_of(result))
    topic, quality, source = visit.number("topic"), visit.number("quality"), visit.text("source")
    table = "sources" if source else "cells" if topic and quality else "topics" if topic else "quality"
    wanted = {"name": source} if source else {"topic": topic or None, "quality": quality or None}
    row = next((row for row in corpus[table] if all(row.get(key) == value for key, value in wanted.items())), None)
    if row is None:
        raise NotFound("This corpus has no such source, topic or quality level.")
    cells = [cell for cell in corpus["cells"] if topic in (0, cell["topic"]) and quality in (0, cell["quality"])]
    inputs = result.start.inputs
    stages = [child_path(field, source) for field in ("read", "removals", "cells")] if source else []
    return {
        "entry": result.entry,
        "row": row,
        "topic": topic,
        "quality": quality,
        "source": source,
        "topic_names": {each["topic"]: each["name"] for each in corpus["topics"]},
        "samples": [(cell, sample) for cell in cells for sample in cell["samples"] if source in ("", sample["source"])],
        "stages": [inputs[path] for path in stages if path in inputs],
        "reasons": REASONS,
    }
