"""An estimate of the days and the disk that a whole experiment takes, from an empty store to its last step."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from marin import ExecutorStep, MarinError
from marin.basics.formatting import byte_size, table
from marin.data import DataSpec
from marin.executor.planning.declarations import declarations_of
from marin.model import OptimizerConfig
from marin.scaling.design import Design
from marin.train import RunSpec
from marin.train.config import TrainConfig

MARGIN = 0.15  # the share of a deadline that is left free, for restarts and for errors in the estimates

# What the data steps are assumed to cost. docs/hero.md says where each figure comes from.
_TEXT_BYTES_PER_TOKEN, _FETCHED_BYTES_PER_TOKEN, _STORED_BYTES_PER_TOKEN = 4.4, 2.7, 9
_FETCH_BYTES_PER_SECOND, _TEXT_BYTES_PER_CORE_SECOND = 100e6, 2e6
_CORES_PER_GPU, _MOST_CORES = 8, 512
_START_DAYS = 5 / 60 / 24  # a step on GPUs takes about five minutes to start and compile
_DAY = 86_400


@dataclass(frozen=True)
class Cost:
    days: float = 0
    disk_bytes: float = 0

    def __add__(self, other: Cost) -> Cost:
        return Cost(self.days + other.days, self.disk_bytes + other.disk_bytes)


def costs_text(steps: Iterable[ExecutorStep], data: DataSpec, deadline: float | None = None) -> str:
    """A table of what `steps` and all that they need will take, by stage. It is empty if none of them uses a GPU."""
    # Where a step's settings wait for a sweep's choice, the dearest outcome counts.
    everything = [
        max((each.identity.step for each in declared), key=lambda step: step.facts.get("gpu_hours", 0))
        for declared in declarations_of(list(steps)).values()
    ]
    runs = [step.config for step in everything if isinstance(step.config, TrainConfig) and step.resources.gpu]
    if not runs:
        return ""
    largest = max(runs, key=lambda run: run.total_flops)
    stages = {"data": _data_cost(data, largest), "smaller runs": Cost(), "largest run": Cost(), "the rest": Cost()}
    for step in everything:
        cost, stage = Cost(_START_DAYS * bool(step.resources.gpu), step.facts.get("export_bytes", 0)), "the rest"
        if isinstance(run := step.config, TrainConfig):
            cost += Cost(step.facts.get("days", 0), len(run.kept_steps) * _checkpoint_bytes(run))
            stage = "largest run" if run.total_flops == largest.total_flops else "smaller runs"
        stages[stage] += cost
    stages["largest run"] += Cost(disk_bytes=_checkpoint_bytes(largest))  # the rolling one, while it is replaced
    whole = sum(stages.values(), Cost())
    rows = [
        [stage, f"{cost.days:,.2f}", byte_size(cost.disk_bytes)]
        for stage, cost in (stages | {"whole graph": whole}).items()
        if cost != Cost()
    ]
    lines = [
        table([["estimate", "days", "disk"], *rows], right_aligned=range(1, 3)),
        f"The whole graph takes an estimated {whole.days:,.2f} days and {byte_size(whole.disk_bytes)} of disk, "
        "from an empty store and one step at a time.",
    ]
    if unstated := _without_size(data):
        lines.append(
            f"The data file gives no `tokens` for {', '.join(unstated)}, so this counts as much text as the largest "
            "run reads. If there is much more, give them."
        )
    if deadline and whole.days > deadline:
        lines.append(f"Warning: unless some of it is cached, that is past the deadline of {deadline:g} days.")
    elif deadline:
        lines.append(f"That leaves a margin of {1 - whole.days / deadline:.0%} of the deadline of {deadline:g} days.")
    return "\n".join(lines)


def hero_days_within(deadline: float, design: Design, data: DataSpec) -> float:
    """The days to give `design.for_days`, so that the data, the ladder and the hero leave `MARGIN` of `deadline`."""
    allowed = (1 - MARGIN) * deadline

    def overhead(design: Design) -> float:
        starts = 2 * (len(design.rungs) + 1) + 2  # two phases of each run, then scores and samples
        return _data_cost(data, design.hero_run).days + starts * _START_DAYS

    days = allowed
    # The hero's shape, and with it the ladder's cost, changes in jumps, so each candidate is checked.
    while days > 0:
        days = float(f"{0.995 * days:.3g}")
        try:
            sized = design.for_days(days)
        except MarinError as error:
            raise MarinError(f"No hero fits a deadline of {deadline:g} days on these GPUs. {error}") from None
        excess = overhead(sized) + sum(run.days for run in [*sized.rung_runs, sized.hero_run]) - allowed
        if excess <= 0:
            return days
        days = min(0.99 * days, days - excess)
    raise MarinError(
        f"No hero fits a deadline of {deadline:g} days: preparing the data and starting the runs take an estimated "
        f"{overhead(sized):.2f} days, and {MARGIN:.0%} is kept as a margin. "
        "Raise the deadline, or name less text with --data or a smaller --scale."
    )


def _data_cost(data: DataSpec, largest: RunSpec) -> Cost:
    tokens = sum(getattr(source, "tokens", None) or 0 for source in data.sources.values())
    if _without_size(data):
        tokens = max(tokens, largest.total_tokens)
    cores = min(_MOST_CORES, _CORES_PER_GPU * largest.operation.devices)
    fetching = _FETCHED_BYTES_PER_TOKEN / _FETCH_BYTES_PER_SECOND
    preparing = _TEXT_BYTES_PER_TOKEN / (cores * _TEXT_BYTES_PER_CORE_SECOND)
    return Cost(tokens * (fetching + preparing) / _DAY, tokens * _STORED_BYTES_PER_TOKEN)


def _without_size(data: DataSpec) -> list[str]:
    return [name for name, source in data.sources.items() if not getattr(source, "tokens", None)]


def _checkpoint_bytes(run: RunSpec) -> int:
    """Float32 weights and two moments. The recipe keeps a second moment only for the embedding and the head."""
    model = run.model
    with_second_moment = 2 * model.vocab_size * model.width if isinstance(run.optimizer, OptimizerConfig) else None
    return 8 * model.total_params + 4 * (with_second_moment or model.total_params)
