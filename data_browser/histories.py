"""A training attempt's history, read once and kept: pages ask for it again every few seconds."""

import functools
from dataclasses import dataclass, replace

from data_browser.store import ConfinedStore, NotFound
from data_browser.visit import Visit
from marin.executor import Attempt
from marin.scaling import Forecast, Verdict, judge_run
from marin.scaling.verdict import find_spikes
from marin.train import Run
from marin.train.records.columns import MetricColumns, read_columns
from marin.train.records.run_records import RunRecord
from marin.train.records.runs import run_name, run_of


@dataclass(frozen=True)
class LossSpike:
    step: int
    loss: float
    usual: float


@dataclass(frozen=True)
class History:
    """A run, with what takes a pass over all its updates to work out."""

    run: Run

    @functools.cached_property
    def columns(self) -> MetricColumns:
        return MetricColumns.of(self.run.metrics)

    @functools.cached_property
    def spikes(self) -> list[LossSpike]:
        """The spikes that a verdict counts, highest first. The loss of `rl` wanders about zero, so it has none."""
        if self.run.config.get("method.kind") == "rl":
            return []
        found = find_spikes(list(zip(self.run.column("step"), self.run.column("loss"), strict=True)))
        spikes = [LossSpike(int(spike.progress), spike.loss, spike.usual) for spike in found]
        return sorted(spikes, key=lambda spike: spike.usual - spike.loss)

    def verdict(self, forecast: Forecast) -> Verdict:
        """The verdict by the forecast that the run started under, or else by this one."""
        return self._verdict_on_record or judge_run(self.run, forecast)

    @functools.cached_property
    def _verdict_on_record(self) -> Verdict | None:
        return judge_run(self.run, Forecast.from_json(self.run.forecast)) if self.run.forecast else None


def history_of(store: ConfinedStore, attempt: Attempt, *, whole: bool = True) -> History:
    """Unless `whole`, a finished run comes without its metrics, which are most of the work."""
    entry = attempt.entry
    parts = [part.url for part in attempt.content.parts.values()] if attempt.status != "done" else []
    for folder in (attempt.url, attempt.logs_url, *parts):
        store.check_folder(folder)
    if attempt.status != "done" or attempt.gone:
        return History(_read(store, attempt))
    place = entry.prefix, entry.name, entry.key, attempt.number, attempt.content.digest
    return summary if not whole and (summary := _summary(*place)).run.finished else _whole(*place)


def _read(store: ConfinedStore, attempt: Attempt, *, metrics: bool = True) -> Run:
    return run_of(store, attempt, run_name(attempt.entry.name), metrics=metrics, read=read_columns)


def _stored(prefix: str, name: str, key: str, attempt: int, digest: str, *, metrics: bool) -> History:
    """`digest` is only for the caches: a store that was built again may hold another run under the same key."""
    store = ConfinedStore(prefix)
    return History(_read(store, store.entry(name, key).attempt(attempt), metrics=metrics))


_whole = functools.lru_cache(maxsize=16)(functools.partial(_stored, metrics=True))
_summary = functools.lru_cache(maxsize=2048)(functools.partial(_stored, metrics=False))


def address_of(attempt: Attempt) -> dict[str, str | int]:
    """The parameters by which the views of one run's curves and batches name it."""
    return {"name": attempt.entry.name, "key": attempt.entry.key, "attempt": attempt.number}


def addressed_record(visit: Visit) -> RunRecord:
    """The training step that `address_of` names. Without `key` or `attempt`, it is the latest."""
    entry, number = visit.entry(), visit.number("attempt")
    if (record := RunRecord.latest(visit.store, entry)) is None or entry is None:
        raise NotFound(f"This store has no training step named {visit.text('name')!r}.")
    if number and entry.attempt(number) not in entry.attempts:
        raise NotFound(f"{entry.name} has no attempt {number}.")
    return replace(record, attempt=entry.attempt(number)) if number else record
