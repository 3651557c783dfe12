"""A run as the forecaster sees it: its size, its budget, and its loss along the way."""

from __future__ import annotations

import bisect
import math
import statistics
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from marin.train import Run

CHECKPOINTS = tuple(number / 20 for number in range(1, 21))

# Token counts get rounded in tables, and to whole batches in training.
PROGRESS_SLACK = 0.005

HEALTH_FIGURES = ("grad_norm", "expert_imbalance")


@dataclass(frozen=True)
class Point:
    """One evaluation. The health figures, where known, are typical of the steps since the one before.

    `scores` are named as a table's columns are: `loss.<set>`, `accuracy.<task>`, `chance.<task>` and `items.<task>`.
    """

    progress: float
    loss: float
    grad_norm: float | None = None
    expert_imbalance: float | None = None
    scores: dict[str, float] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class Curve:
    """A run's evaluations.

    `tokens` and `flops` are the whole run's budget, however far it got. `flops` is None if the table gave none.
    """

    run: str
    params: float
    tokens: float
    flops: float | None
    points: tuple[Point, ...]

    @property
    def compute(self) -> float:
        return self.flops or 6 * self.params * self.tokens

    @property
    def progress(self) -> float:
        return self.points[-1].progress if self.points else 0.0

    @property
    def finished(self) -> bool:
        return self.progress >= 1 - PROGRESS_SLACK

    def loss_at(self, progress: float) -> float | None:
        """The loss at `progress`, interpolated on log axes. None before the first evaluation or after the last."""
        if not self.points[0].progress - PROGRESS_SLACK <= progress <= self.progress + PROGRESS_SLACK:
            return None
        return interpolate([(point.progress, point.loss) for point in self.points], progress)


def interpolate(pairs: list[tuple[float, float]], x: float) -> float:
    """A straight line on log axes between sorted pairs, and the nearest value beyond them."""
    index = bisect.bisect_left(pairs, (x,))
    if index in (0, len(pairs)):
        return pairs[min(index, len(pairs) - 1)][1]
    (x0, y0), (x1, y1) = pairs[index - 1 : index + 1]
    return y1 * (y0 / y1) ** (math.log(x1 / x) / math.log(x1 / x0))


def curve_of(name: str, run: Run) -> Curve:
    """The curve of a run that Marin trained."""
    steps, columns = run.column("step"), {name: run.column(name) for name in HEALTH_FIGURES}
    points, start = [], 0
    for evaluation in run.evaluations:
        end = bisect.bisect_right(steps, evaluation.step)
        known = {name: [x for x in column[start:end] if x is not None] for name, column in columns.items()}
        start = end
        health = {name: statistics.median(values) for name, values in known.items() if values}
        if evaluation.tokens:
            scores = {f"loss.{name}": loss for name, loss in evaluation.losses.items()}
            points.append(Point(evaluation.tokens / run.total_tokens, evaluation.loss, **health, scores=scores))
    return Curve(name, run.params, run.total_tokens, float(run.flops_per_token * run.total_tokens), tuple(points))
