"""The training runs of a launch, read as that launch left them, with what happened on the way."""

import functools
from dataclasses import dataclass
from typing import Any

from data_browser.histories import History, history_of
from data_browser.states import ACTIVE, FINISHED, TROUBLED, LaunchState, StepState, entry_of
from data_browser.store import UNREADABLE, ConfinedStore, why_unreadable
from marin import MarinError
from marin.executor import Attempt, Launch
from marin.executor.upkeep.catalog import label_of
from marin.train import Run
from marin.train.records.run_records import RunRecord, checkpoint_steps, settings_of
from marin.train.records.runs import LIVE_FILE, group_runs, run_name, wandb_url

STOPPED = (*TROUBLED, "interrupted", "cancelled", "preempted")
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


def main_runs(launch: Launch) -> list[str]:
    """The largest of the runs that wait for a forecast, or else the largest of all. A sweep has several."""

    def rank(steps: list[str]) -> tuple[bool, float]:
        described = [launch.steps[name] for name in steps]
        return any(step["after"] for step in described), sum(step["facts"].get("flops", 0) for step in described)

    ranks = {name: rank(steps) for name, steps in runs_of(launch).items()}
    highest = max(ranks.values(), default=None)
    return [name for name in ranks if ranks[name] == highest]


class LaunchedRun:
    """One run of one launch. Its `phases` are its training steps."""

    def __init__(self, store: ConfinedStore, state: LaunchState, name: str) -> None:
        self.name = name
        self.launch = state.launch
        self.phases = [state.steps[step] for step in runs_of(state.launch)[name]]
        self._entries = {step.name: entry_of(store, step) for step in self.phases if step.run}
        self._store, self._steps = store, state.steps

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

    @property
    def labels(self) -> list[str]:
        """NAME:KEY for each phase whose key is known. Unlike the name, these mean this run after any later launch."""
        return [label_of(self.name, step.key) for step in self.phases if step.key]

    @functools.cached_property
    def attempt(self) -> Attempt:
        """The attempt that holds the run as far as it has come."""
        if (record := RunRecord.latest(self._store, self._entries[self.phase.name])) is None:
            raise MarinError(f"{self.phase.name} is not a training step, so it has no run to show.")
        return record.attempt

    def history(self, *, whole: bool = True) -> History | str:
        """The run's history, or why there is none to show. `whole` is as for `history_of`."""
        if damaged := next((step for step in self.phases if step.state == "damaged"), None):
            return f"{damaged.name} cannot be read. {damaged.error}"
        if not self.started:
            return f"{self.name} has not started."
        if self.phase.state == "collected":
            return f"The output of {self.phase.name} was collected. Run its experiment to rebuild it."
        try:
            if self._is_before_first_update():
                training = self.phase.state in ACTIVE
                return f"{self.name} {'is starting' if training else 'stopped before it reported an update'}."
            return history_of(self._store, self.attempt, whole=whole)
        except MarinError as error:
            return str(error)
        except UNREADABLE as error:
            return f"{self.name} cannot be read. {why_unreadable(error)}"

    def _is_before_first_update(self) -> bool:
        attempt = self.attempt
        if attempt.status == "done" or "start" in attempt.start.inputs or attempt.part_records():
            return False
        return self._store.storage.info(f"{attempt.logs_url}/{LIVE_FILE}") is None

    @functools.cached_property
    def settings(self) -> dict[str, Any]:
        """Its settings by dotted name, which are on record from its start."""
        try:
            return settings_of(self.attempt.start) if self.started else {}
        except UNREADABLE:  # `history` says why
            return {}

    def size(self, run: Run | None) -> dict[str, float]:
        """The whole run's active `params`, `tokens` and `flops`. Without its history, they are as declared."""
        if run:
            flops = float(run.total_tokens * run.flops_per_token)
            return {"params": run.params, "tokens": run.total_tokens, "flops": flops}
        facts = [self.launch.steps[step.name]["facts"] for step in self.phases]
        sums = {name: sum(each.get(name, 0) for each in facts) for name in ("tokens", "flops")}
        return {"params": facts[-1]["active_params"], **sums}

    @property
    def stopped(self) -> list[StepState]:
        return [step for step in self.phases if step.state in STOPPED]

    @property
    def blockers(self) -> list[StepState]:
        """The steps that have stopped short, of all those that the rest of the run needs."""
        needed = {step.name for step in self.phases if step.state not in FINISHED}
        for name, step in reversed(self.launch.steps.items()):
            if name in needed:
                needed.update(step["inputs"], step["after"])
        return [step for name, step in self._steps.items() if name in needed and step.state in STOPPED]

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


def _restart(attempt: Attempt) -> Event:
    start, before = attempt.start, attempt.entry.attempt(attempt.number - 1)
    first = start.inputs.get("start", {}).get("part") or ""
    step = max(checkpoint_steps([*start.adopted, first]), default=0)
    about = f"Attempt {attempt.number} of {attempt.entry.name} took over: the one before ended as {before.status}."
    return Event("Restart", step, about, before.end.error if before.end else None)
