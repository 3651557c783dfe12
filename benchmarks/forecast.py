"""Backtest the forecasting methods on ladders whose large runs are known.

    python benchmarks/forecast.py CASES [--settings 300]

CASES holds a folder for each case, with `ladder.csv` (the small runs) and `target.csv` (the large ones). Cases whose
names agree up to the first underscore come from one source, and each source counts once.

The default method's constants were chosen with such ladders in view, so its plain score flatters it. The rows "left
out" forget them, and score each source with constants that the other sources chose:

- The bend is the one under which their ladders are likeliest, which takes no target. In the rows "by error" it is
  drawn and ranked with the other constants instead.
- The other constants are the best of many random settings, or the middle of the best tenth.
- The interval is the narrowest that holds all their targets. Fewer than nine sources cannot place a 90% bound lower.
"""

from __future__ import annotations

import argparse
import functools
import random
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean, median

import numpy as np

from marin.cli.common import print_table
from marin.scaling import Fit, Method, Target
from marin.scaling.curves import PROGRESS_SLACK, Curve
from marin.scaling.estimator import Estimator, sizes_of
from marin.scaling.fitting import fit_ladder
from marin.scaling.forecaster import extrapolate
from marin.scaling.ladder_table import read_table
from marin.scaling.law import Priors, predict_losses
from marin.scaling.verdict import JUDGED_FROM

METHODS = [Method(), Method("first"), Method("fixed-floor", floor=1.5), Method("free-floor"), Method("chinchilla")]
FIGURES = ("final", "curve", "covered", "half_width")

BENDS = (0, 0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.08)
# Every value that was tried for a constant lies within its list. A floor_spread of 10 means no prior on the floor.
CHOICES = {
    "exponent": (0.08, 0.1, 0.12, 0.15),
    "exponent_spread": (0.15, 0.3, 0.5),
    "floor_share": (0.45, 0.5, 0.55, 0.6),
    "floor_spread": (0.08, 0.1, 0.15, 10),
    "floor_growth": (0, 0.025, 0.05),
    "sharpness": (0.3, 0.5, 0.8),
    "best_ratio": (10, 20, 40),
    "best_ratio_spread": (0.5, 1),
    "drift": (0.005, 0.01, 0.015, 0.025, 0.04),
    "bend": BENDS,
}
WIDTHS_PER_DROP = tuple(step * 0.025 for step in range(13))

type Scores = dict[str, float]


@dataclass(frozen=True)
class Case:
    name: str
    ladder: list[Curve]
    targets: list[Curve]

    @property
    def source(self) -> str:
        return self.name.split("_")[0]


def score(case: Case, estimator: Estimator) -> Scores:
    """Mean errors and widths over the case's targets, in percent of the true loss."""
    if min(curve.points[-1].loss for curve in case.ladder) <= (estimator.method.floor or 0):
        return {}  # A fixed floor cannot forecast losses below it.
    fitted = fit_ladder(case.ladder, estimator)
    figures = defaultdict(list)
    for run in case.targets:
        forecast = extrapolate(fitted, Target(run.params, run.tokens, flops=run.flops), estimator)
        if run.finished:
            final, truth = forecast.final, run.points[-1].loss
            figures["final"].append(abs(final.loss / truth - 1))
            figures["covered"].append(final.low <= truth <= final.high)
            figures["half_width"].append((final.high - final.low) / 2 / truth)
        if len(run.points) > 1:
            judged = [point for point in run.points if point.progress >= JUDGED_FROM - PROGRESS_SLACK / 10]
            figures["curve"] += [abs(forecast.at(point.progress).loss / point.loss - 1) for point in judged]
    return {name: 100 * mean(values) for name, values in figures.items()}


def by_source(values: Iterable[tuple[Case, float]]) -> float:
    sources = defaultdict(list)
    for case, value in values:
        sources[case.source].append(value)
    return mean(map(mean, sources.values())) if sources else float("nan")


def summary(cases: list[Case], scores: Mapping[str, Scores]) -> list[str]:
    means = [by_source((case, scores[case.name][at]) for case in cases if at in scores[case.name]) for at in FIGURES]
    worst = max(figures.get("final", 0) for figures in scores.values())
    cases_covered = mean(figures["covered"] for figures in scores.values() if "covered" in figures)
    return [f"{value:.2f}" for value in (means[0], worst, *means[1:], cases_covered)]


def fitted_rungs(fitted: Fit) -> tuple[np.ndarray, np.ndarray]:
    rungs = [rung for rung in fitted.rungs if rung.fitted]
    return sizes_of([rung.curve for rung in rungs]), np.array([rung.final_loss for rung in rungs])


def final_misses(case: Case, fitted: Fit, estimator: Estimator) -> tuple[np.ndarray, np.ndarray]:
    """Errors and half-widths of the final losses, in log loss. Without the curve, this is quick enough to search."""
    (sizes, losses), runs = fitted_rungs(fitted), [run for run in case.targets if run.finished]
    forecast, widths = estimator.estimate(sizes, losses, sizes_of(runs), losses.min())
    return np.abs(np.log(forecast / [run.points[-1].loss for run in runs])), widths


class Search:
    """Chooses constants on all the sources but one."""

    def __init__(self, cases: list[Case], count: int) -> None:
        draw = random.Random(0)
        self.drawn = [Priors(**{name: draw.choice(values) for name, values in CHOICES.items()}) for _ in range(count)]
        ended = [case for case in cases if any(run.finished for run in case.targets)]
        self.fits = [(case, fit_ladder(case.ladder, Estimator())) for case in ended]
        self.errors = functools.cache(self._errors)

    def _errors(self, priors: Priors) -> list[tuple[Case, float]]:
        return [(case, final_misses(case, fitted, Estimator(priors=priors))[0].mean()) for case, fitted in self.fits]

    def likeliest_bend(self, without: str) -> float:
        def evidence(fitted: Fit, bend: float) -> float:
            sizes, losses = fitted_rungs(fitted)
            return predict_losses(sizes, losses, sizes[:1], Priors(bend=bend), losses.min()).evidence

        others = [(case, fitted) for case, fitted in self.fits if case.source != without]
        return max(BENDS, key=lambda bend: by_source((case, evidence(fitted, bend)) for case, fitted in others))

    def choose(self, without: str, best: int, bend: float | None) -> Estimator:
        """The middle of the `best` settings, which all have this `bend` if one is given, and an interval for it."""
        settings = self.drawn if bend is None else [replace(priors, bend=bend) for priors in self.drawn]
        ranked = sorted(settings, key=lambda at: by_source(p for p in self.errors(at) if p[0].source != without))
        priors = Priors(**{name: median(getattr(setting, name) for setting in ranked[:best]) for name in CHOICES})
        for width in WIDTHS_PER_DROP:
            estimator = Estimator(priors=priors, width_per_drop=width)
            misses = (final_misses(case, fit, estimator) for case, fit in self.fits if case.source != without)
            if all((error <= allowed).all() for error, allowed in misses):
                break
        return estimator


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", type=Path)
    parser.add_argument("--settings", type=int, default=300, help="how many to draw; 0 skips leaving sources out")
    arguments = parser.parse_args()
    cases = [
        Case(file.parent.name, read_table(str(file)).curves, read_table(str(file.with_name("target.csv"))).curves)
        for file in sorted(arguments.cases.glob("*/ladder.csv"))
    ]
    if not cases:
        parser.error(f"{arguments.cases} has no folder with a ladder.csv")

    results = {str(method): {case.name: score(case, Estimator.of(method)) for case in cases} for method in METHODS}
    sources = {case.source for case in cases}
    search = Search(cases, arguments.settings) if arguments.settings and len(sources) > 2 else None
    if search:
        likeliest = {source: search.likeliest_bend(source) for source in sorted(sources)}
        print("The likeliest bend without each source:", likeliest, end="\n\n")
        tenth = max(arguments.settings // 10, 1)
        for rule, bends in {"left out": likeliest, "left out, by error": {}}.items():
            for label, best in {"best tenth": tenth, "best": 1}.items():
                chosen = {source: search.choose(source, best, bends.get(source)) for source in sources}
                results[f"{rule}: {label}"] = {case.name: score(case, chosen[case.source]) for case in cases}

    def errors(figures: Scores) -> str:
        return " / ".join(f"{figures[name]:.2f}" if name in figures else "-" for name in ("final", "curve"))

    rows = [[case.name, *(errors(scores[case.name]) for scores in results.values())] for case in cases]
    print_table(["Final / curve error, %", *results], rows)
    print()
    rows = [[label, *summary(cases, scores)] for label, scores in results.items()]
    print_table(["Method", "Final", "Worst final", "Curve", "Covered", "Half-width", "Covered, by case"], rows)
    if search:
        typical = 100 * median(by_source(search.errors(priors)) for priors in search.drawn)
        print(f"\nThe median of the {arguments.settings} random settings has a final error of {typical:.2f}%.")


if __name__ == "__main__":
    main()
