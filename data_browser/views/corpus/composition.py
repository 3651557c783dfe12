"""What the corpus is made of, what each phase draws from it, and what curation took out."""

from collections.abc import Callable, Mapping
from typing import Any

from data_browser.charts import with_tooltips
from data_browser.states import LaunchState, StepState, entry_of, result_of
from data_browser.store import UNREADABLE, NotFound, why_unreadable
from data_browser.views.corpus.launches import counts, has_data, launch_with, mixes
from data_browser.views.corpus.source import documents_table
from data_browser.visit import Shown, Visit
from marin import Input
from marin.data import read_composition, read_mixture
from marin.data.spec import PHASE_TITLES
from marin.data.stored.shards import STATS
from marin.data.topics.census import COMPOSITION_FILE
from marin.executor.config.encoding import child_path
from marin.report.charts import comparison_chart

_MIXTURE_FILE = "mixture.json"
_MOST_BARS = 12
REASONS = {
    "exact_duplicate": "Exact duplicates",
    "near_duplicate": "Near duplicates",
    "contaminated": "Overlap with evaluation",
    "held_out": "Held out",
}


def composition(visit: Visit) -> Shown:
    store = visit.store
    launch = visit.launch(has_data)
    if launch is None:
        return {"corpus": None, "mixtures": {}, "elsewhere": [], "tables": [], "problems": [], "live": True}
    counting, mixing = (visit.state(launch_with(visit, launch, steps)) for steps in (counts, mixes))
    problems: list[str] = []

    def read(state: LaunchState, file: str, reader: Callable[[Input], Any]) -> dict[str, Any]:
        found = {}
        for step in state.holding(file):
            try:
                found[step.name] = reader(result_of(store, step))
            except UNREADABLE as error:
                problems.append(why_unreadable(error))
        return found

    def inputs_of(step: StepState, field: str) -> frozenset[str]:
        inputs = entry_of(store, step).attempts[-1].start.inputs
        return frozenset(ref["step"] for path, ref in inputs.items() if path.startswith(field) and "step" in ref)

    # A launch may have several corpora. The page shows one, with the mixtures that draw on it.
    corpora, accounts = read(counting, COMPOSITION_FILE, read_composition), read(mixing, _MIXTURE_FILE, read_mixture)
    planned = len(accounts)
    counted = visit.text("name") or min(corpora, key=lambda name: (name.count("/"), name), default="")
    if counted and counted not in corpora:
        raise NotFound(f"This launch has no finished count of a corpus named {counted!r}.")
    corpus = corpora.get(counted)
    cells, reads = (inputs_of(counting.steps[counted], field) if corpus else () for field in ("cells", "read"))
    elsewhere = [name for name in accounts if corpus and not inputs_of(mixing.steps[name], "sources").issubset(cells)]
    stored = visit.state(launch).holding(STATS) if not visit.audience.published else []
    in_order = sorted(accounts, key=lambda name: (accounts[name]["phase"] != "pretrain", name.count("/")))
    accounts = {name: accounts[name] for name in in_order if name not in elsewhere}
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
        "elsewhere": [mixing.steps[name] for name in elsewhere],
        "counted": counting.steps.get(counted),
        "counted_in": counting.launch,
        "mixed_in": mixing.launch,
        "tables": [step for step in stored if step.name.endswith("/read") and step.stored_as not in reads],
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
        "live": visit.state(launch).live and not (corpus and planned >= len(mixes(launch))),
    }


def _shares_chart(mixtures: Mapping[str, Any], by: str, labels: Mapping[Any, str]) -> dict[str, Any]:
    """Bars for the sources, topics or quality levels that have the largest share in any phase, sorted by name."""
    rows = sorted((row for account in mixtures.values() for row in account[by]), key=lambda row: -row["share"])
    names = sorted(list(dict.fromkeys(row["name"] for row in rows))[:_MOST_BARS])
    shares = {}
    for phase, account in mixtures.items():
        own = {row["name"]: row["share"] for row in account[by]}
        shares[phase] = {labels.get(name, str(name)): own.get(name, 0) for name in names}
    chart = comparison_chart(shares, "Share of the phase's tokens", "%")
    if not mixtures.keys() <= set(PHASE_TITLES.values()):  # steps' names are too long to stand side by side
        chart["layer"][0]["encoding"]["color"]["legend"] |= {"columns": 1, "labelLimit": 200}
    return with_tooltips(chart)


def corpus_slice(visit: Visit) -> Shown:
    """One source, or a topic, a quality level or the cell where they cross, with its documents."""
    result = visit.store.entry(visit.text("name"), visit.text("key")).result
    if result is None or result.end is None or COMPOSITION_FILE not in result.end.files:
        raise NotFound(f"{visit.text('name')!r} with that key is not a finished count of a corpus.")
    corpus = read_composition(visit.store.output_of(result))
    topic, quality, source = visit.number("topic"), visit.number("quality"), visit.text("source")
    kind = "sources" if source else "cells" if topic and quality else "topics" if topic else "quality"
    wanted = {"name": source} if source else {"topic": topic or None, "quality": quality or None}
    row = next((row for row in corpus[kind] if all(row.get(key) == value for key, value in wanted.items())), None)
    if row is None:
        raise NotFound("This corpus has no such source, topic or quality level.")
    cells = [cell for cell in corpus["cells"] if topic in (0, cell["topic"]) and quality in (0, cell["quality"])]
    inputs = result.start.inputs
    stages = [child_path(field, source) for field in ("read", "removals", "cells")] if source else []
    documents = documents_table(visit, result)
    return {
        "table": documents,
        "live": bool(documents and documents["live"]),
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
