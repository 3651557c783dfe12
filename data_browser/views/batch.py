"""The batch of one update as text, drawn again by the reader that gave it to the run. `marin batch` prints the same."""

from __future__ import annotations

import functools
from collections import Counter
from typing import TYPE_CHECKING

from data_browser.histories import address_of, addressed_record, history_of
from data_browser.store import UNREADABLE, ConfinedStore, NotFound, why_unreadable
from data_browser.visit import Shown, Visit
from marin import Input, MarinError
from marin.posttrain import read_rollouts
from marin.posttrain.tracing import trace_rows
from marin.train.config import Leg, sequences_of, shuffle_seed
from marin.train.records.run_records import RunRecord, checkpoint_name, checkpoint_steps

if TYPE_CHECKING:  # the readers of tokens load TensorStore, which a server needs only once a batch is asked for
    from marin.data.mixing.sequences import Sequences

ROWS = 16
_USUAL_UPDATES = 50  # before the one shown, whose median it is compared with


def batch(visit: Visit) -> Shown:
    record, step = addressed_record(visit), visit.number("step")
    history = history_of(visit.store, record.attempt)
    run = history.run
    last = record.config["stop_step"]  # and not the last on record, since an update that diverges leaves none
    if not 1 <= step <= last:
        raise NotFound(f"{record.attempt.entry.name} has the updates 1 to {last:,}, and no update {step:,}.")
    kind = record.method["kind"] if record.method else "text"
    shown: Shown = {"rows": [], "sources": {}, "total": 0, "problem": None, "kept": []}
    try:
        shown |= {"text": _text, "rl": _rollouts}.get(kind, _conversations)(visit, record, step)
    except UNREADABLE as error:  # the data was collected or damaged, and the update's figures still stand
        shown["problem"] = why_unreadable(error)
    earlier = history.columns[max(step - 1 - _USUAL_UPDATES, 0) : step - 1]

    def page(step: int, source: str = "", start: int = 0) -> str | None:
        """A published site has one page of a few batches, and not one for each of a run's."""
        if visit.audience.published or not 1 <= step <= last:
            return None
        return visit.link("batch", **address_of(record.attempt), step=step, source=source, start=start)

    return shown | {
        "run": run,
        "entry": record.attempt.entry,
        "kind": kind,
        "step": step,
        "update": run.metrics[step - 1] if step <= run.step else None,
        "usual": earlier.medians(),
        "is_spike": any(spike.step == step for spike in history.spikes),
        "page": page,
        "start": visit.number("start"),
        "page_rows": ROWS,
    }


def _on_page(visit: Visit, sources: list[set[str]]) -> tuple[Shown, list[int]]:
    """The counts of a batch whose rows have these sources, and the numbers of the rows that the page shows."""
    wanted, start = visit.text("source"), visit.number("start")
    matching = [row for row, names in enumerate(sources) if not wanted or wanted in names]
    counts = dict(Counter(name for names in sources for name in sorted(names)).most_common())
    return {"sources": counts, "size": len(sources), "total": len(matching)}, matching[start : start + ROWS]


def _text(visit: Visit, record: RunRecord, step: int) -> Shown:
    from marin.data.mixing.provenance import trace_sequences

    attempt = record.attempt
    legs, sequences, tokenizer = _reader(visit.store.prefix, *attempt.entry.place, attempt.number, attempt.start.token)
    indices = sequences_of(legs, step)
    origins = [sequences.origin(index) for index in indices]
    shown, rows = _on_page(visit, [{source} for (source, _), _ in origins])
    if not visit.audience.samples:
        return shown
    for cache in {cache for row in rows for cache, _, _ in origins[row][1]}:
        visit.store.check_folder(str(cache), deep=True)
    try:
        traced = list(trace_sequences(sequences, [indices[row] for row in rows], tokenizer))
    except (OSError, ValueError) as error:
        raise MarinError("Its tokens are deleted or damaged. `marin verify` finds damage.") from error
    return shown | {"rows": list(zip(rows, traced, strict=True))}


@functools.lru_cache(maxsize=2)
def _reader(prefix: str, name: str, key: str, attempt: int, token: str) -> tuple[tuple[Leg, ...], Sequences, Input]:
    """A run's sequences, which take a pass over every source's tables to set up. `token` is only for the cache."""
    from marin.data.mixing.sequences import Sequences

    store = ConfinedStore(prefix)
    record = RunRecord(store, store.entry(name, key).attempt(attempt))
    legs, tokenizer = record.legs_with_data(), record.resolve(record.tokenizer)
    for result in (tokenizer, *(each for leg in legs for each in (leg.mixture.plan, *leg.mixture.sources.values()))):
        store.check_folder(str(result.path))
    phases = [(leg.sequence, leg.mixture, leg.context) for leg in legs]
    seed = shuffle_seed(record.config["seed"], record.config.get("phase", 0))
    return legs, Sequences(phases, seed=seed, share=record.config["data_share"]), tokenizer


def _conversations(visit: Visit, record: RunRecord, step: int) -> Shown:
    for reference in (record.tokenizer, record.inputs["lessons.examples"]):
        visit.store.check_folder(record.producer(reference).entry.url, deep=True)
    traced = list(trace_rows(record, step, None))
    shown, rows = _on_page(visit, [{chat["source"] for chat in row["conversations"]} for row in traced])
    return shown | {"rows": [(row, traced[row]) for row in rows if visit.audience.samples]}


def _rollouts(visit: Visit, record: RunRecord, step: int) -> Shown:
    """`rl` trains on its own answers, which cannot be drawn again. It keeps a few, at some of its updates."""
    attempt = record.attempt
    content = attempt.content
    if attempt.status != "done":
        if not (saved := checkpoint_steps(content.parts)):
            raise MarinError("Its rollouts can be read once it has saved a checkpoint.")
        content = content.parts[checkpoint_name(saved[-1])]
    visit.store.check_folder(content.url, deep=True)
    rollouts = read_rollouts(Input(producer=attempt.entry.name, content=content))
    rows = [each for each in rollouts if each.step == step and visit.audience.samples]
    return {"rows": rows, "kept": sorted({each.step for each in rollouts})}
