"""Which stored results something still needs, and why. The garbage collector deletes only what is left."""

import itertools
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.launches import Launch, list_launches, read_launch
from marin.executor.store.processes import has_died
from marin.executor.store.store import Store
from marin.executor.upkeep.catalog import label_of

DAY = 24 * 3600
# A driver that was killed on another host leaves its launch "running" for good.
ABANDONED_AFTER_DAYS = 30

Place = tuple[str, str]  # a step's name and key


class Need(NamedTuple):
    reason: str
    every_run: bool  # also the runs that a `--rerun` has replaced, which something may still be reading


def find_needs(
    store: Store, entries: Mapping[Place, Entry], keep_days: float, named: Collection[Place]
) -> dict[Place, Need]:
    """The reason to keep each entry that has one. `named` are the costly runs that the user is willing to lose."""
    needs = _Needs(entries)
    live = [attempt for entry in entries.values() for attempt in entry.attempts[-1:] if _is_live(attempt)]
    for attempt in live:
        needs.add_with_inputs(attempt.entry, "running", "which is running")
    for entry in entries.values():
        if entry.pinned:
            needs.add_with_inputs(entry, "pinned", "which is pinned and unfinished")
    for binding in store.bindings().values():
        if kept := entries.get((binding.name, binding.key)):
            needs.add_with_inputs(kept, f"--keep bound {binding.step} to it", "which --keep has bound")

    busy = {attempt.start.launch for attempt in live}
    for launch, need in _launches_that_count(_newest_first(store), busy, keep_days):
        needs.add_launch(launch, need)

    for place, entry in entries.items():
        if entry.unfinished and entry.costly and (place not in named or place in needs.found):
            needs.add_inputs(entry.unfinished, "which is costly and unfinished")
    needs.add_predecessors(place for place, entry in entries.items() if entry.costly and place not in named)
    return needs.found


def _is_live(attempt: Attempt) -> bool:
    """Whether an attempt may still be running. A silent one counts, because this host's clock may be wrong."""
    return attempt.end is None and not attempt.known_dead and not attempt.gone


def _newest_first(store: Store) -> Iterator[Launch]:
    """Every launch, a few at a time: a thousand launches of a large graph would take gigabytes."""
    for some in itertools.batched(reversed(list_launches(store.prefix).items()), 16):
        yield from filter(None, store.storage.map(lambda listed: read_launch(store.prefix, *listed), some))


def _launches_that_count(launches: Iterable[Launch], busy: set[str], keep_days: float) -> Iterator[tuple[Launch, Need]]:
    """The launches whose results must be kept. `launches` come newest first."""
    latest: dict[str, str] = {}
    # A launch that stopped early never learned some of its keys, so the last finished launch counts as well.
    latest_done: dict[str, str] = {}
    finished_whole: set[tuple[str, str | None, bool]] = set()
    for launch in launches:
        latest.setdefault(launch.series, launch.id)
        if launch.status == "done":
            latest_done.setdefault(launch.series, launch.id)
        experiment = launch.script, launch.scale, bool(launch.label)  # a labelled trial does not overtake its baseline
        overtaken = experiment in finished_whole  # so an old `--run_only` does not keep its results for ever
        if launch.status == "done" and launch.run_only is None:
            finished_whole.add(experiment)
        days = (time.time() - (launch.ended or launch.time)) / DAY
        title = f"{launch.experiment} ({launch.scale})" if launch.scale else launch.experiment
        alive = launch.status == "running" and not has_died(launch.driver)
        if launch.id in busy or (alive and days < ABANDONED_AFTER_DAYS):
            yield launch, Need(f"a launch of {title} is running", every_run=True)
        elif launch.id == latest[launch.series] and not overtaken:
            yield launch, Need(f"the latest launch of {title}", every_run=False)
        elif launch.id == latest_done.get(launch.series) and not overtaken:
            yield launch, Need(f"the latest finished launch of {title}", every_run=False)
        elif days < keep_days:
            yield launch, Need(f"a launch of {title} in the last {keep_days:g} days", every_run=False)


class _Needs:
    def __init__(self, entries: Mapping[Place, Entry]) -> None:
        self.found: dict[Place, Need] = {}
        self._entries = entries
        self._by_name: dict[str, list[Place]] = {}
        self._by_launch: dict[str, list[Place]] = {}
        for place, entry in entries.items():
            self._by_name.setdefault(entry.name, []).append(place)
            for attempt in entry.attempts:
                self._by_launch.setdefault(attempt.start.launch, []).append(place)

    def add(self, place: Place, need: Need) -> None:
        known = self.found.get(place)
        if place in self._entries and (known is None or need.every_run > known.every_run):
            self.found[place] = need

    def add_with_inputs(self, entry: Entry, reason: str, clause: str) -> None:
        self.add(entry.place, Need(reason, every_run=True))
        if entry.unfinished:
            self.add_inputs(entry.unfinished, clause)

    def add_inputs(self, attempt: Attempt, clause: str) -> None:
        reader = label_of(attempt.entry.name, attempt.entry.key)
        for ref in attempt.start.inputs.values():
            if "step" in ref:
                self.add((ref["step"], ref["key"]), Need(f"an input of {reader}, {clause}", every_run=True))

    def add_launch(self, launch: Launch, need: Need) -> None:
        for name, step in launch.steps.items():
            if step["key"]:
                self.add((step.get("stored_as") or name, step["key"]), need)
            elif need.every_run:  # it is still running, and may yet arrive at any stored key of this step
                for place in self._by_name.get(name, ()):
                    self.add(place, need)
        for place in self._by_launch.get(launch.id, ()):
            self.add(place, need)

    def add_predecessors(self, also: Iterable[Place]) -> None:
        """Keep what a kept run started `after`: later steps read it through the run, as a report reads the forecast."""
        queue = list(dict.fromkeys([*self.found, *also]))
        seen = set(queue)
        for place in queue:
            for attempt in self._entries[place].attempts:
                for ref in () if attempt.gone else attempt.start.after.values():
                    before = (ref["step"], ref["key"])
                    self.add(before, Need(f"{label_of(*place)} started after it", every_run=True))
                    if before in self._entries and before not in seen:
                        seen.add(before)
                        queue.append(before)
