"""Backtest the forecasts of sets and tasks on ladders whose large runs are known.

    python benchmarks/forecast_tasks.py CASES [--settings 40]

CASES is laid out as for forecast.py, and its tables also have the columns `loss.<name>` and `accuracy.<name>`.

The constants were chosen with such a ladder in view. The row "left out" draws settings of them at random, and scores
each set or task with the middle of the tenth that did best on the others. The other rows give the method less to go by.
"""

from __future__ import annotations

import argparse
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median
from typing import Any

from marin.cli.common import print_table
from marin.scaling import Estimate, Target
from marin.scaling.curves import Curve
from marin.scaling.forecaster import predict
from marin.scaling.ladder_table import read_table
from marin.scaling.law import Priors
from marin.scaling.scores.accuracy import TaskPriors
from marin.scaling.scores.forecasts import forecast_set, forecast_task
from marin.scaling.scores.set_loss import SetPriors

# Every value that was tried for a constant lies within its list.
CHOICES: dict[str, dict[str, tuple[float, ...]]] = {
    "loss": {"floor_share": (0, 0.1, 0.2, 0.3, 0.4, 0.5), "floor_spread": (0.1, 0.15, 0.2, 0.4)},
    "accuracy": {
        "width": (0.07, 0.1, 0.125, 0.15, 0.2),
        "width_spread": (0.25, 0.5, 0.7),
        "ceiling_spread": (0.05, 0.1, 0.15, 0.2),
        "drift": (0.01, 0.03, 0.05, 0.1),
    },
}

type Miss = tuple[float, bool, float]  # the error, whether the interval holds, and its half-width


@dataclass(frozen=True)
class Question:
    """One column of one target."""

    rungs: list[Curve]
    target: Curve
    general: Estimate
    column: str

    def miss(self, setting: Mapping[str, Any]) -> Miss:
        """In percent of a loss, or in points of accuracy."""
        family, _, name = self.column.partition(".")
        truth = self.target.points[-1].scores[self.column]
        if family == "loss":
            said, _ = forecast_set(self.rungs, self.column, self.target, self.general, Priors(), SetPriors(**setting))
            value, low, high, unit = said.loss, said.low, said.high, 100 / truth
        else:
            task, _ = forecast_task(self.rungs, name, self.general, TaskPriors(**setting))
            value, low, high, unit = task.accuracy, task.low, task.high, 100
        return unit * abs(value - truth), low <= truth <= high, unit * (high - low) / 2


def whole(ladder: list[Curve]) -> Iterator[list[Curve]]:
    yield ladder


def without_the_largest_size(ladder: list[Curve]) -> Iterator[list[Curve]]:
    yield [curve for curve in ladder if curve.params < max(other.params for other in ladder)]


def final_scores_of_one_ratio(ladder: list[Curve]) -> Iterator[list[Curve]]:
    """The ladders that an experiment has: a few rungs of equal tokens a parameter, scored at their end."""
    by_ratio: dict[int, list[Curve]] = {}
    for curve in ladder:
        ratio = round(4 * math.log(curve.tokens / curve.params))
        by_ratio.setdefault(ratio, []).append(replace(curve, points=curve.points[-1:]))
    yield from (rungs for rungs in by_ratio.values() if len(rungs) >= 3)


def questions(folder: Path, cut: Callable[[list[Curve]], Iterator[list[Curve]]]) -> Iterator[Question]:
    for file in sorted(folder.glob("*/ladder.csv")):
        for ladder in cut(read_table(str(file)).curves):
            for target in read_table(str(file.with_name("target.csv"))).curves:
                forecast = predict(ladder, Target(target.params, target.tokens, flops=target.flops))
                rungs = [rung.curve for rung in forecast.fit.rungs if rung.fitted and rung.curve.finished]
                yield from (Question(rungs, target, forecast.final, column) for column in target.points[-1].scores)


def left_out(asked: Sequence[Question], choices: Mapping[str, Sequence[float]], count: int) -> list[Miss]:
    draw = random.Random(0)
    settings = [{name: draw.choice(values) for name, values in choices.items()} for _ in range(count)]
    errors = [[question.miss(setting)[0] for question in asked] for setting in settings]
    misses = []
    for question in asked:
        others = [at for at, other in enumerate(asked) if other.column != question.column]
        best = sorted(range(count), key=lambda row: mean(errors[row][at] for at in others))[: max(count // 10, 1)]
        misses.append(question.miss({name: median(settings[row][name] for row in best) for name in choices}))
    return misses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--settings", type=int, default=40, help="how many to draw; 0 skips leaving columns out")
    arguments = parser.parse_args()
    if not any(arguments.cases.glob("*/ladder.csv")):
        parser.error(f"{arguments.cases} has no folder with a ladder.csv")

    rows = []
    for cut in (whole, without_the_largest_size, final_scores_of_one_ratio):
        asked = list(questions(arguments.cases, cut))
        for family, choices in CHOICES.items():
            own = [question for question in asked if question.column.startswith(f"{family}.")]
            results = {cut.__name__.replace("_", " "): [question.miss({}) for question in own]}
            if cut is whole and arguments.settings:
                results["left out"] = left_out(own, choices, arguments.settings)
            for label, misses in results.items():
                error, covered, width = (mean(map(float, column)) for column in zip(*misses, strict=True))
                rows.append([family, label, len(misses), f"{error:.2f}", f"{100 * covered:.0f}", f"{width:.2f}"])
    print_table(["Of", "Ladder", "Forecasts", "Error", "Covered", "Half-width"], sorted(rows, key=lambda row: row[0]))


if __name__ == "__main__":
    main()
