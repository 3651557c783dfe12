"""What a run has measured, and its files: `run.json` (the run and its evaluations), `metrics.jsonl` and `speed.jsonl`.

A training step's output and each of its checkpoints hold these files, for the whole run so far: a step that starts from
a checkpoint carries its history on. Rows are committed with the weights, so a restart neither loses nor doubles one.
Timings have a file of their own so that the other two are the same whenever a run is repeated.
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import TYPE_CHECKING, Any

from marin.basics.stored import FORMAT, from_plain, without_format
from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

RUN_FILE = "run.json"
METRICS_FILE = "metrics.jsonl"
SPEED_FILE = "speed.jsonl"  # runs of the first release have none


@dataclass(frozen=True)
class Evaluation:
    """Held-out loss after `step` updates. `loss` is the plain mean of the sets' `losses`."""

    step: int
    tokens: int
    progress: float
    loss: float
    losses: dict[str, float]
    figures: dict[str, float] = field(default_factory=dict)  # post-training's others, such as "accuracy"


@dataclass(frozen=True)
class Metric:
    """The figures of the `step`-th update. `loss` is the batch's cross-entropy before that update."""

    step: int
    tokens: int
    loss: float
    grad_norm: float
    expert_imbalance: float | None  # None for a model without routed experts
    dropped: float | None
    lr: float | None  # as applied to the matrices. None if an optimizer of the user's hides it
    figures: dict[str, float | None] = field(default_factory=dict, hash=False)  # the user's, such as "router/loss"

    @classmethod
    def of(cls, step: int, tokens: int, figures: dict[str, float]) -> Metric:
        """The row for all that an update reports. A figure that is not finite becomes None."""
        own: dict[str, Any] = {name: value if math.isfinite(value) else None for name, value in figures.items()}
        usual = {name: own.pop(name) for name in cls.__dataclass_fields__ if name in own}
        return cls(step, tokens, **usual, figures=own)


@dataclass(frozen=True)
class Speed:
    """How fast the updates went since the row before, up to the `step`-th. Evaluations and saves are left out."""

    step: int
    tokens_per_second: float
    utilisation: float | None  # the model's FLOPs as a share of the cards' peak; None on a CPU


@dataclass(frozen=True)
class Join:
    """Where a run's course changed. `kind` is "midtrain", "fork", "cooldown", or "ramp" for a larger batch."""

    step: int
    tokens: int
    kind: str


@dataclass
class Run:
    """A run from its first update on, across its phases and forks. `params` are the active ones.

    `forecast` is the one that the run started under, as `marin forecast --json` prints it. `config` has the
    settings of its last training step by their dotted names, such as "optimizer.lr".
    """

    params: int
    total_params: int
    flops_per_token: int
    total_steps: int
    total_tokens: int
    evaluations: list[Evaluation] = field(default_factory=list)
    joins: list[Join] = field(default_factory=list)
    forecast: dict[str, Any] | None = None
    metrics: list[Metric] = field(default_factory=list)
    initial: Evaluation | None = None  # of the model that the run began with, before any update
    diverged_at: int | None = None
    name: str = field(default="", compare=False)
    config: dict[str, Any] = field(default_factory=dict, compare=False)
    speeds: list[Speed] = field(default_factory=list, compare=False)

    def __repr__(self) -> str:
        outcome = f"at step {self.step:,} of {self.total_steps:,}"
        if self.finished:
            outcome = f"final loss {self.final_loss:.4f}"
        elif self.diverged_at is not None:
            outcome = f"diverged at step {self.diverged_at:,}"
        title = f"Run {self.name}".strip()
        return f"<{title}: {self.params:,} active parameters, {self.total_tokens:,} tokens, {outcome}>"

    @property
    def step(self) -> int:
        return self.metrics[-1].step if self.metrics else 0

    @property
    def tokens(self) -> int:
        return self.metrics[-1].tokens if self.metrics else 0

    @property
    def state(self) -> str:
        """One of "finished", "diverged" and "unfinished"."""
        return "finished" if self.finished else "unfinished" if self.diverged_at is None else "diverged"

    @property
    def finished(self) -> bool:
        return self.diverged_at is None and bool(self.evaluations) and self.evaluations[-1].step == self.total_steps

    @property
    def final_loss(self) -> float:
        if self.diverged_at is not None:
            raise MarinError(f"The run diverged at step {self.diverged_at}, so it has no final loss.")
        if not self.finished:
            raise MarinError(f"The run is at step {self.step} of {self.total_steps}, so it has no final loss yet.")
        return self.evaluations[-1].loss

    def column(self, name: str) -> list[Any]:
        """One field of `Metric` for every update, such as "loss"."""
        if isinstance(self.metrics, list):
            return [getattr(row, name) for row in self.metrics]
        return self.metrics.column(name)  # they are `MetricColumns`

    def copy(self) -> Run:
        """The run as it stands, for a thread to write while training adds rows to this one."""
        return replace(self, metrics=[*self.metrics], evaluations=[*self.evaluations], speeds=[*self.speeds])

    def row(self) -> dict[str, Any]:
        """The run as one row of a table. Until it has finished, its final losses are None."""
        last = self.evaluations[-1] if self.evaluations else None
        losses = {"": last.loss} | {f".{name}": loss for name, loss in last.losses.items()} if last else {"": None}
        figures = last.figures if last else {}
        return {
            "run": self.name,
            "state": self.state,
            "params": self.params,
            "total_params": self.total_params,
            "total_tokens": self.total_tokens,
            "total_flops": float(self.flops_per_token * self.total_tokens),
            **{f"final_loss{suffix}": loss if self.finished else None for suffix, loss in losses.items()},
            "evaluated_at": last.progress if last else None,
            "latest_loss": losses[""],
            "diverged_at": self.diverged_at,
            **{f"final_{name}": value if self.finished else None for name, value in figures.items()},
            **self.config,
        }

    def rows(self) -> list[dict[str, Any]]:
        """A row for each evaluation."""
        return [
            {"run": self.name, "step": at.step, "tokens": at.tokens, "progress": at.progress, "loss": at.loss}
            | {f"loss.{name}": loss for name, loss in at.losses.items()}
            | at.figures
            for at in filter(None, [self.initial, *self.evaluations])
        ]


def run_from(summary: dict[str, Any], metrics: Iterable[dict[str, Any]]) -> Run:
    run = from_plain(Run, without_format(summary, "This run"))
    return replace(run, metrics=[Metric(**row) for row in metrics])


def stored_row(row: Metric | Speed | Evaluation) -> dict[str, Any]:
    """A row as it is stored. Empty `figures` are left out, so that such a run has the same bytes in every release."""
    return {name: value for name, value in vars(row).items() if name != "figures" or value}


def write_history(run: Run, folder: UPath) -> None:
    (folder / RUN_FILE).write_text(json.dumps(summary_of(run), indent=1))
    for name, rows in ((METRICS_FILE, run.metrics), (SPEED_FILE, run.speeds)):
        (folder / name).write_text("".join(json.dumps(stored_row(row)) + "\n" for row in rows))


def read_history(folder: UPath, *, metrics: bool = True) -> Run:
    summary = json.loads((folder / RUN_FILE).read_text())
    if not metrics:
        return run_from(summary, [])
    with (folder / METRICS_FILE).open("rb") as rows:  # a row at a time: a long run's file has 70 MB
        run = run_from(summary, map(json.loads, rows))
    run.speeds = read_speeds(folder)
    return run


def read_speeds(folder: UPath) -> list[Speed]:
    try:
        return [Speed(**json.loads(row)) for row in (folder / SPEED_FILE).read_text().splitlines()]
    except FileNotFoundError:
        return []


def summary_of(run: Run) -> dict[str, Any]:
    """The content of `run.json`. The name and the config are in the store's records."""
    fields = {name: value for name, value in vars(run).items() if name not in ("metrics", "speeds", "name", "config")}
    lists = {"evaluations": [*map(stored_row, run.evaluations)], "joins": [*map(asdict, run.joins)]}
    return {"format": FORMAT, **fields, **lists, "initial": run.initial and stored_row(run.initial)}
