"""Ladders of small runs, their forecasts, comparisons and sweeps, and verdicts on a run against a forecast."""

from marin.scaling.costs import costs_text, hero_days_within
from marin.scaling.design import Design, Size
from marin.scaling.mixtures.results import MixtureFit
from marin.scaling.mixtures.search import MixtureSearch, read_mixture_fit, search_mixture
from marin.scaling.results import Estimate, Fit, Forecast, Method, Target, TaskEstimate
from marin.scaling.steps import fit, forecast, forecast_tasks, ladder, read_fit, read_forecast
from marin.scaling.trials.comparison import Comparison
from marin.scaling.trials.comparison_step import compare, read_comparison
from marin.scaling.trials.sweeps import Sweep, SweepResult, read_sweep, sweep
from marin.scaling.verdict import Verdict, judge_run

__all__ = [
    "Comparison",
    "Design",
    "Estimate",
    "Fit",
    "Forecast",
    "Method",
    "MixtureFit",
    "MixtureSearch",
    "Size",
    "Sweep",
    "SweepResult",
    "Target",
    "TaskEstimate",
    "Verdict",
    "compare",
    "costs_text",
    "fit",
    "forecast",
    "forecast_tasks",
    "hero_days_within",
    "judge_run",
    "ladder",
    "read_comparison",
    "read_fit",
    "read_forecast",
    "read_mixture_fit",
    "read_sweep",
    "search_mixture",
    "sweep",
]
