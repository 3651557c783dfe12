"""The training runs of a launch, read as that launch left them, with what happened on the way."""

import functools
from dataclasses import dataclass

from data_browser.states import FINISHED, LaunchState, StepState, entry_of
from data_browser.store import ConfinedStore
from marin import MarinError
from marin.executor import Attempt, Launch
from marin.train import Run, read_run
from marin.train.run_records import RunRecord, checkpoint_steps
from marin.train.runs import group_runs, run_name, run_of, wandb_url

_JOINS = {
    "midtrain": ("Midtraining", "The mixture changes."),
    "fork": ("Fork", "This run left its parent."),
    "cooldown": ("Cooldown", "This run left its parent, and its learning rate falls to nothing."),
    "ramp": ("Larger batch", "The batch grows."),
}


@dataclass(frozen=True)
class Event:
    """Something that happened to a run after `step` updates. `kind` is "Restart", or one of `_JOINS`."""

    kind: str
    step: int
    about: str = ""
    error: str | None = None
    other_run: str | None = None


def runs_of(launch: Launch) -> dict[str, list[str]]:
    """Each run's training steps, in order. Both phases of "local/hero" are one run."""
    trained = {name: step for name, step in launch.steps.items() if {"active_params", "tokens"} <= step["facts"].keys()}
    # A launch does not record whether a step forks its parent, so only a step of the same run's name continues it.
    parents = {
        name: next((parent for parent in step["parts"] if run_name(parent) == run_name(name)), None)
        for name, step in trained.items()
    }
    return dict(sorted(group_runs(parents).items(), key=lambda run: list(trained).index(run[1][0])))


def main_run(launch: Launch) -> str:
    """The largest of the runs that wait for a forecast, or else the largest of all."""

    def rank(steps: list[str]) -> tuple[bool, float]:
        described = [launch.steps[name] for name in steps]
        return any(step["after"] for step in described), sum(step["facts"].get("flops", 0) for step in described)

    runs = runs_of(launch)
    return max(runs, key=lambda name: rank(runs[name]))


class LaunchedRun:
    """One run of one launch. Its `phases` are its training steps."""

    def __init__(self, store: ConfinedStore, state: LaunchState, name: str) -> None:
        self.name = name
        self.launch = state.launch
        self.phases = [state.steps[step] for step in runs_of(state.launch)[name]]
        self._entries = {step.name: entry_of(store, step) for step in self.phases if step.run}
        self._store = store

    @property
    def started(self) -> bool:
        return bool(self._entries)

    @property
    def phase(self) -> StepState:
        """The latest phase that has started, or else the first."""
        return next((step for step in reversed(self.phases) if step.name in self._entries), self.phases[0])

    @property
    def state(self) -> str:
        """The state of the first phase that has not finished, or else of the last."""
        return next((step.state for step in self.phases if step.state not in FINISHED), self.phases[-1].state)

    def read(self) -> Run:
        """The run's history. Raises `MarinError`, with the reason, if there is nothing to read."""
        if (record := RunRecord.latest(self._store, self._entries[self.phase.name])) is None:
            raise MarinError(f"{self.phase.name} is not a training step, so it has no run to show.")
        attempt = record.attempt
        parts = [part.url for part in attempt.content.parts.values()] if attempt.status != "done" else []
        for folder in (attempt.url, attempt.logs_url, *parts):
            self._store.check_folder(folder)
        if attempt.status == "done":
            entry = attempt.entry
            return _finished_run(entry.prefix, entry.name, entry.key, attempt.number, attempt.content.digest)
        return run_of(self._store, attempt, self.phase.name)

    @functools.cached_property
    def attempts(self) -> list[Attempt]:
        """The attempts of every phase, oldest first."""
        return [each for entry in self._entries.values() for each in entry.attempts]

    @property
    def wandb(self) -> str | None:
        for attempt in reversed(self.attempts):
            self._store.check_folder(attempt.logs_url)
            if (url := wandb_url(attempt)) and url.startswith(("https://", "http://")):
                return url
        return None

    @property
    def planned_boundary(self) -> float | None:
        """The share of the run at which midtraining will begin."""
        tokens = [self.launch.steps[step.name]["facts"]["tokens"] for step in self.phases]
        return tokens[0] / sum(tokens) if len(tokens) > 1 else None

    @property
    def tokens_per_second(self) -> float | None:
        """The speed that the run last reported, while it trains."""
        return self.phase.figures.get("tokens_per_second") if self.phase.state == "running" else None

    @property
    def mean_tokens_per_second(self) -> float | None:
        """The speed of the finished phases, counting their start-up, their evaluations and any lost work."""
        done = [step for step in self.phases if step.state in ("done", "cached")]
        seconds = sum(step.seconds for step in done)
        return sum(self.launch.steps[step.name]["facts"]["tokens"] for step in done) / seconds if seconds else None

    def events(self, run: Run) -> list[Event]:
        events = [Event(kind, join.step, about) for join in run.joins for kind, about in [_JOINS[join.kind]]]
        events += [_restart(attempt) for attempt in self.attempts if attempt.number > attempt.run]
        for other, steps in runs_of(self.launch).items():
            wanted = self.launch.steps[steps[0]]["parts"]
            points = checkpoint_steps(part for phase in self.phases for part in wanted.get(phase.name, []))
            events += [Event("Fork", step, other_run=other) for step in points if other != self.name]
        return sorted(events, key=lambda event: event.step)


@functools.lru_cache(maxsize=16)
def _finished_run(prefix: str, name: str, key: str, attempt: int, digest: str) -> Run:
    """A finished run's history, cached because a live page is made every few seconds.

    `digest` is only for the cache: a store that was deleted and built again may hold another run under the same key.
    """
    return read_run(ConfinedStore(prefix).resolve({"step": name, "key": key, "attempt": attempt}))


def _restart(attempt: Attempt) -> Event:
    start, before = attempt.start, attempt.entry.attempt(attempt.number - 1)
    first = start.inputs.get("start", {}).get("part") or ""
    step = max(checkpoint_steps([*start.adopted, first]), default=0)
    about = f"Attempt {attempt.number} of {attempt.entry.name} took over: the one before ended as {before.status}."
    return Event("Restart", step, about, before.end.error if before.end else None)
