"""How far a launch has come, step by step."""

import functools
import math
import time
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from data_browser.store import UNREADABLE, ConfinedStore, why_unreadable
from marin import Input
from marin.basics.formatting import duration
from marin.executor import Attempt, Entry, Launch
from marin.executor.store.processes import has_died
from marin.executor.store.records import Beat
from marin.executor.upkeep.catalog import attempt_state

FINISHED = ("done", "cached", "collected")
ACTIVE = ("running", "queued")
TROUBLED = ("failed", "lost", "silent", "damaged")
_SILENT_AFTER_SECONDS = 600
_ENDINGS = {
    "failed": "It failed.",
    "lost": "It died before it could finish.",
    "preempted": "It gave way to a notice of preemption.",
    "interrupted": "Its launch was interrupted.",
    "cancelled": "It was cancelled.",
}


@dataclass(frozen=True)
class StepState:
    """One step as one launch saw it. `seconds` and the hours add up all the attempts of its `run`.

    `run` is None until it has an attempt. Only a step that is alive has `seconds_left`, `waiting_for` and `figures`.
    """

    name: str
    stored_as: str
    key: str | None = None
    state: str = "waiting"
    run: int | None = None
    seconds: float = 0.0
    gpu_hours: float = 0.0
    cpu_hours: float = 0.0
    time: float = 0.0
    share: float | None = None
    seconds_left: float | None = None
    waiting_for: str | None = None
    cause: str | None = None  # why it stopped short, in words that may be published
    error: str | None = None  # the recorded message, which is as private as a log
    figures: dict[str, Any] = field(default_factory=dict)
    # The names at the top of its result, by which views recognise what kind of step it is.
    files: frozenset[str] = frozenset()


@dataclass(frozen=True)
class LaunchState:
    """A launch with the state of each of its steps."""

    launch: Launch
    steps: dict[str, StepState]

    @functools.cached_property
    def counts(self) -> Counter[str]:
        return Counter(step.state for step in self.steps.values())

    @property
    def finished(self) -> int:
        return sum(self.counts[state] for state in FINISHED)

    @property
    def troubled(self) -> list[StepState]:
        return [step for step in self.steps.values() if step.state in TROUBLED]

    @property
    def last_sign(self) -> float:
        return max(self.launch.time, *(step.time for step in self.steps.values()), 0)

    @property
    def state(self) -> str:
        """The launch's status, unless that says "running" although its driver has died or fallen silent."""
        if self.launch.status != "running" or any(self.counts[state] for state in ACTIVE):
            return self.launch.status
        if has_died(self.launch.driver):
            return "lost"
        # A driver that is alive ends a silent step's attempt, and starts another.
        is_silent = self.counts["silent"] or time.time() - self.last_sign > _SILENT_AFTER_SECONDS
        return "silent" if is_silent else "running"

    @property
    def live(self) -> bool:
        return self.state in ("running", "silent") or any(self.counts[state] for state in (*ACTIVE, "silent"))

    @property
    def seconds(self) -> float:
        return (self.launch.ended or (time.time() if self.state == "running" else self.last_sign)) - self.launch.time

    def total(self, figure: str) -> float:
        return sum(getattr(step, figure) for step in self.steps.values())

    def holding(self, file: str) -> list[StepState]:
        return [step for step in self.steps.values() if file in step.files]


def result_of(store: ConfinedStore, step: StepState) -> Input:
    """What a finished step gave its launch, also if it has been run again since."""
    return store.output_of(entry_of(store, step).attempts[-1])


def entry_of(store: ConfinedStore, step: StepState) -> Entry:
    """The step's entry, with only the attempts of the run that the launch saw."""
    assert step.key and step.run
    entry = store.entry(step.stored_as, step.key)
    entry.attempts = entry.run_attempts(step.run)
    return entry


def title_of(launch: Launch) -> str:
    return " \u00b7 ".join(filter(None, [launch.experiment, launch.scale, launch.label]))


def state_of(attempt: Attempt) -> str:
    state = attempt_state(attempt)
    return "collected" if state == "deleted" else state


def live_beat(attempt: Attempt) -> Beat | None:
    """The heartbeat of an attempt that is alive. A dead one leaves its last, with a time left that is not true."""
    return attempt.beat if state_of(attempt) in ACTIVE else None


def cause_of(attempt: Attempt) -> str | None:
    """Why an attempt stopped short, without its recorded message. None while it is alive, and once it is done."""
    if attempt.end:
        return _ENDINGS.get(attempt.status)
    if attempt.known_dead:
        who = "Its process" if has_died(attempt.start.owner) else "Its launch's driver"
        return f"{who} died without recording an end: it was killed, ran out of memory or crashed."
    if state_of(attempt) == "silent":
        return f"It has sent no heartbeat for {duration(attempt.seconds_silent)}, so it is dead or cut off."
    return None


def launch_state(store: ConfinedStore, launch: Launch) -> LaunchState:
    # What began after a launch's end is no part of it. A killed one records no end, so its start has to do.
    until = launch.ended or (launch.time if has_died(launch.driver) else math.inf)
    read = store.storage.map(lambda name: _recorded(store, launch, name, until), launch.steps)
    steps = dict(zip(launch.steps, read, strict=True))
    for name, step in steps.items():  # in dependency order
        if step.state != "waiting":
            continue
        needs = [steps[other] for other in (*launch.steps[name]["inputs"], *launch.steps[name]["after"])]
        if step.key is None and launch.status == "running" and all(need.state != "waiting" for need in needs):
            steps[name] = step = _unrecorded(store, launch, step, until)
        if step.state == "waiting" and (cause := _why_blocked(needs, is_over=until < math.inf)):
            steps[name] = replace(step, state="blocked", cause=cause)
    found = LaunchState(launch, steps)
    if found.live:
        return found
    return LaunchState(
        launch,
        {name: replace(step, state="not run") if step.state == "waiting" else step for name, step in steps.items()},
    )


def _why_blocked(needs: list[StepState], *, is_over: bool) -> str | None:
    """The failure that keeps a step from starting. A launch that is not over tries a lost step again."""
    for need in needs:
        if need.state == "blocked":
            return need.cause
        if need.state == "failed" or (need.state == "lost" and is_over):
            return f"It needs {need.name}, which {'failed' if need.state == 'failed' else 'died'}."
    return None


def _recorded(store: ConfinedStore, launch: Launch, name: str, until: float) -> StepState:
    described = launch.steps[name]
    step = StepState(name, described.get("stored_as", name), described["key"])
    if "error" in described:
        return replace(step, state="failed", cause="It could not start.", error=described["error"])
    try:
        return _read(step, store.entry(step.stored_as, step.key), launch, until) if step.key else step
    except UNREADABLE as error:  # one bad record must not hide the other steps
        return replace(step, state="damaged", cause="Its records cannot be read.", error=why_unreadable(error))


def _unrecorded(store: ConfinedStore, launch: Launch, step: StepState, until: float) -> StepState:
    """Find a step that has started although its key is not on record: a driver writes keys only every few seconds."""
    for entry in store.entries(step.name):
        if any(attempt.start.launch == launch.id for attempt in entry.attempts):
            return _read(replace(step, key=entry.key), entry, launch, until)
    return step


_settled: dict[tuple[str, str, str, float], tuple[set[str], StepState]] = {}
_MOST_SETTLED = 50_000


def _read(step: StepState, entry: Entry, launch: Launch, until: float) -> StepState:
    """A step's state, cached while nothing runs and the entry's listing is the same, since records never change."""
    if not entry.attempts:
        return step
    subject = (launch.id, step.name, entry.url, until)
    names, known = _settled.get(subject, (None, step))
    if names == entry.names:
        return known
    found = _describe(step, entry, launch, until)
    if entry.attempts[-1].end:
        if len(_settled) >= _MOST_SETTLED:
            _settled.clear()
        _settled[subject] = entry.names, found
    return found


def _describe(step: StepState, entry: Entry, launch: Launch, until: float) -> StepState:
    own = [attempt for attempt in entry.attempts if attempt.start.launch == launch.id]
    attempt = own[-1] if own else _found_in_place(entry, until)
    if attempt is None:
        return step
    state = state_of(attempt)
    run = [each for each in entry.run_attempts(attempt.run) if each.number <= attempt.number]
    beat, reached = live_beat(attempt), None if attempt.end else attempt.beat
    # The end of a lost attempt is recorded by whoever finds it, which may be days later.
    last_sign = (None if attempt.status == "lost" else attempt.end) or attempt.beat or attempt.start
    return replace(
        step,
        state="cached" if state == "done" and not own else state,
        run=attempt.run,
        seconds=sum(each.seconds for each in run),
        gpu_hours=sum(each.gpu_hours for each in run),
        cpu_hours=sum(map(cpu_hours, run)),
        time=last_sign.time,
        share=min(reached.done / reached.total, 1) if reached and reached.done is not None and reached.total else None,
        seconds_left=beat.seconds_left if beat else None,
        waiting_for=beat.waiting_for if beat else None,
        figures=beat.figures if beat else {},
        cause=cause_of(attempt),
        error=attempt.end.error if attempt.end else None,
        files=frozenset(name for name in attempt.end.files if "/" not in name) if attempt.end else frozenset(),
    )


def _found_in_place(entry: Entry, until: float) -> Attempt | None:
    """The result or living attempt that a launch found, of those that had begun by the time `until`."""
    known = [attempt for attempt in entry.attempts if attempt.start.time <= until]
    done = [attempt for attempt in known if attempt.status == "done"]
    alive = [attempt for attempt in known[-1:] if attempt.end is None and not attempt.known_dead]
    return next(reversed(done or alive), None)


def cpu_hours(attempt: Attempt) -> float:
    """The hours of the cores that an attempt reserved, whether or not it used them."""
    resources = attempt.start.resources
    return (resources.get("cpu") or 0) * resources.get("nodes", 1) * attempt.seconds / 3600
