"""Sweeps: one run for each value of a field, and steps that are declared for whichever value turns out best."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import asdict, dataclass

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.formatting import table
from marin.basics.numeric import is_number
from marin.basics.stored import from_plain, read_stored, write_stored
from marin.data import Mixture
from marin.executor.planning.choices import CHOICE_FILE, choose
from marin.executor.planning.graph import as_steps
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.train import RunSpec, read_run
from marin.train.steps import whole_run

SWEEP_FILE = "sweep.json"

_EQUAL_COMPUTE = 1.05  # rounding to whole steps and batches moves a run's FLOPs by less than this factor

type Value = float | int | str | bool | None


@dataclass(frozen=True)
class SweepPoint:
    """One value of a sweep, and how its run ended. `loss` is the final held-out loss, or None if the run diverged."""

    value: Value
    label: str
    loss: float | None
    diverged_at: int | None
    flops: float


@dataclass(frozen=True)
class SweepResult:
    field: str
    points: list[SweepPoint]  # numbers in rising order, other values by label
    best: Value
    warnings: list[str]

    @property
    def numeric(self) -> bool:
        return all(is_number(point.value) for point in self.points)

    def table(self) -> str:
        least = min(point.loss for point in self.points if point.loss is not None)

        def outcome(point: SweepPoint) -> tuple[str, str]:
            if point.loss is None:
                return "", f"diverged at step {point.diverged_at}"
            return f"{point.loss:.4f}", "best" if point.label == _label(self.best) else f"{point.loss - least:+.4f}"

        rows = [(self.field, "loss", ""), *((point.label, *outcome(point)) for point in self.points)]
        return "\n".join([table(rows), *(f"Warning: {warning}" for warning in self.warnings)])


@dataclass(frozen=True)
class Sweep[V: Value]:
    """A declared sweep. Its `step` chooses the best of `values`, and writes what `read_sweep` reads."""

    step: ExecutorStep
    values: tuple[V, ...]

    def then(self, declare: Callable[[V], Iterable[ExecutorStep]]) -> list[ExecutorStep]:
        """The steps that `declare` gives for the best value. It is called now, once for each value."""
        return choose(self.step, {_label(value): as_steps(declare(value)) for value in self.values})


@dataclass(frozen=True)
class SweepConfig:
    field: str
    values: dict[str, Value]  # both are keyed by each value's label
    points: dict[str, Input]


def sweep[V: Value](
    name: str,
    field: str,
    runs: Mapping[V, RunSpec],
    pretraining: Mixture,
    midtraining: Mixture,
    eval_sets: Mapping[str, Input],
) -> Sweep[V]:
    """`<name>/<field>=<value>` trains each run through both phases, and `<name>/best` picks the lowest final loss."""
    values: dict[str, Value] = {_label(value): value for value in runs}
    if len(values) < max(2, len(runs)):
        raise MarinError(f"The sweep {name} needs at least 2 values, all different. It was given {list(runs)}.")
    if len({run.model.context for run in runs.values()}) > 1:
        raise MarinError(
            f"The runs of the sweep {name} differ in context, and a longer one lowers the held-out loss by itself. "
            "Train them as runs of their own, and evaluate them at one context."
        )
    if len({run.eval_tokens for run in runs.values()}) > 1:
        raise MarinError(f"The runs of the sweep {name} would be scored on different text. Give them one eval_tokens.")
    for first, second in itertools.combinations(runs, 2):
        if runs[first] == runs[second]:
            raise MarinError(
                f"In the sweep {name}, a {field} of {first} and of {second} give the same run, so there is nothing to "
                "choose between them. Spread the values further, or sweep a run on which the field has an effect."
            )
    points = {
        _label(value): whole_run(
            f"{name}/{field}={_label(value)}",
            dataclasses.replace(run, may_diverge=True),
            pretraining,
            midtraining,
            eval_sets,
        ).output
        for value, run in runs.items()
    }
    return Sweep(ExecutorStep(f"{name}/best", pick_best, SweepConfig(field, values, points), version="1"), tuple(runs))


def pick_best(config: SweepConfig, ctx: Context) -> None:
    points = []
    for label, value in config.values.items():
        run = read_run(config.points[label])
        loss = run.final_loss if run.diverged_at is None else None
        points.append(SweepPoint(value, label, loss, run.diverged_at, float(run.total_tokens * run.flops_per_token)))
    result = judge_sweep(config.field, points)
    for warning in result.warnings:
        ctx.warn(warning)
    write_stored(ctx.output / SWEEP_FILE, asdict(result))
    (ctx.output / CHOICE_FILE).write_bytes(_label(result.best).encode())


def judge_sweep(field: str, points: list[SweepPoint]) -> SweepResult:
    numeric = all(is_number(point.value) for point in points)
    points = sorted(points, key=lambda point: float(point.value or 0) if numeric else point.label)
    finished = [point for point in points if point.loss is not None]
    if not finished:
        ends = ", ".join(f"{point.label} at step {point.diverged_at}" for point in points)
        raise MarinError(f"Every value of {field} diverged ({ends}), so there is none to choose. Add gentler values.")
    best = min(finished, key=lambda point: point.loss or 0)
    warnings = []
    if len(tied := [point.label for point in finished if point.loss == best.loss]) > 1:
        warnings.append(f"{' and '.join(tied)} gave the very same loss, so {field} had no effect between them.")
    elif numeric and best in (points[0], points[-1]):
        side, beyond = ("lowest", "below") if best is points[0] else ("highest", "above")
        warnings.append(
            f"The best {field}, {best.label}, is the {side} that was tried, so the optimum may lie beyond it. "
            f"Add a value {beyond} it."
        )
    least, most = (extreme(point.flops for point in finished) for extreme in (min, max))
    if most > _EQUAL_COMPUTE * least:
        warnings.append(
            f"The dearest point used {most / least:.2f} times the FLOPs of the cheapest, and the choice goes by loss "
            "alone. To charge for compute, compare ladders."
        )
    return SweepResult(field, points, best.value, warnings)


def read_sweep(result: Result, *, prefix: Prefix = None) -> SweepResult:
    return from_plain(SweepResult, read_stored(result_file(result, SWEEP_FILE, prefix)))


def _label(value: object) -> str:
    """The text that stands for a value in step names. It is the same for 2 and 2.0, so they are one point."""
    if not (value is None or isinstance(value, int | float | str)):
        raise MarinError(f"A sweep's values are numbers, words, booleans or None. Give {value!r} a name, and use that.")
    return str(value) if value is None or not is_number(value) else str(float(value)).removesuffix(".0")
