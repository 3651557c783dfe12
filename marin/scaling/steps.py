"""A ladder, its fit and its forecasts as steps of an experiment. They run the same code as `marin forecast`."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from marin import Context, ExecutorStep, Input, MarinError
from marin.data import Mixture
from marin.evaluate.scores import read_scores
from marin.executor.planning.corrections import corrected
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.scaling.curves import curve_of
from marin.scaling.ladder_table import write_table
from marin.scaling.results import Fit, Forecast, Method, Target
from marin.scaling.scores.outcomes import with_scores
from marin.scaling.tables import read_text
from marin.scaling.vocabulary import head_share, vocabulary_warning
from marin.train import RunSpec, midtrain, pretrain, read_run
from marin.train.models import is_training, model_of

LADDER_FILE = "ladder.csv"
FIT_FILE = "fit.json"
FORECAST_FILE = "forecast.json"


@dataclass(frozen=True)
class FitConfig:
    rungs: dict[str, Input]
    method: Method = field(default_factory=Method)

    def __post_init__(self) -> None:
        if len(self.rungs) < 3:
            raise MarinError(f"A fit needs at least 3 rungs, and was given {len(self.rungs)}. Add rungs.")


@dataclass(frozen=True)
class ForecastConfig:
    fit: Input
    target: Target
    max_backtest_error: float | None = None

    def __post_init__(self) -> None:
        if self.target.flops is None:
            raise MarinError("The forecast's target needs flops: its FLOPs a token, times its tokens.")
        if self.max_backtest_error is not None and not 0 < self.max_backtest_error < 1:
            raise MarinError(f"max_backtest_error={self.max_backtest_error} is not a fraction. For 3%, give 0.03.")


@dataclass(frozen=True)
class TaskForecastConfig:
    forecast: Input
    scores: Input


@corrected(
    "bend",
    "the default method could forecast too high, with too narrow an interval",
    affects=lambda stored: stored.config.method.name == "default",
)
def run_fit(config: FitConfig, ctx: Context) -> None:
    from marin.scaling.estimator import Estimator
    from marin.scaling.fitting import fit_ladder

    curves, shares = [], {}
    for name, rung in config.rungs.items():
        run = read_run(rung)
        curves.append(curve_of(name, run))
        if width := run.config.get("model.width") or run.config.get("model.fields.hidden_dim"):  # ours, or Levanter's
            shares[name] = head_share(run.config["model.vocab_size"], width, run.flops_per_token)
    if swamped := vocabulary_warning(shares):
        ctx.warn(swamped)
    (ctx.output / LADDER_FILE).write_text(write_table(curves), encoding="utf-8")
    fitted = fit_ladder(curves, Estimator.of(config.method), [swamped] if swamped else [])
    (ctx.output / FIT_FILE).write_text(json.dumps(fitted.to_json(), indent=1))


def run_forecast(config: ForecastConfig, ctx: Context) -> None:
    from marin.scaling.estimator import Estimator
    from marin.scaling.forecaster import extrapolate

    fitted = read_fit(config.fit)
    if config.max_backtest_error is not None:
        check_backtest(fitted, config.max_backtest_error)
    result = extrapolate(fitted, config.target, Estimator.of(fitted.method, fitted.revision))
    (ctx.output / FORECAST_FILE).write_text(json.dumps(result.to_json(), indent=1))


def run_task_forecast(config: TaskForecastConfig, ctx: Context) -> None:
    from marin.scaling.estimator import Estimator
    from marin.scaling.scores.forecasts import with_sets_and_tasks

    outlook, scores = read_forecast(config.forecast), read_scores(config.scores)
    fitted, tasks = outlook.fit, (task for model in scores.values() for task in model.tasks.items())
    unbounded = sorted({name for name, task in tasks if task.written and not task.written.is_share})
    notes = [f"There is no forecast of the metric of {name}, which is not a share from 0 to 1." for name in unbounded]
    rungs = [replace(at, curve=with_scores(at.curve, scores.get(at.curve.run), unbounded)) for at in fitted.rungs]
    fitted = replace(fitted, rungs=rungs, notes=[*fitted.notes, *notes])
    priors = Estimator.of(fitted.method, fitted.revision).priors
    result = with_sets_and_tasks(replace(outlook, fit=fitted), priors)
    (ctx.output / LADDER_FILE).write_text(write_table(rung.curve for rung in rungs), encoding="utf-8")
    (ctx.output / FORECAST_FILE).write_text(json.dumps(result.to_json(), indent=1))


def check_backtest(fitted: Fit, max_error: float) -> None:
    """Raise unless the smaller rungs forecast the largest one to within `max_error`."""
    remedy = "Mend or add rungs, or raise max_backtest_error to go ahead anyway."
    if not (test := fitted.backtest):
        raise MarinError(f"The ladder has too few rungs to backtest itself, so the forecast is withheld. {remedy}")
    if abs(test.error) > max_error:
        raise MarinError(
            f"The ladder's backtest is poor, so the forecast is withheld. {test.summary} "
            f"Either way, the limit is {max_error:.2%}. {remedy}"
        )


def ladder(
    name: str, runs: Iterable[RunSpec], pretraining: Mixture, midtraining: Mixture, eval_sets: Mapping[str, Input]
) -> dict[str, ExecutorStep]:
    """`<name>/rung<N>/pretrain` and `/midtrain` for each run. Returns each rung's last step, for `fit`."""
    rungs = {}
    for number, run in enumerate(runs, start=1):
        last = pretrain(f"{name}/rung{number}/pretrain", run, pretraining, eval_sets)
        if run.pretrain_steps < run.steps:
            last = midtrain(f"{name}/rung{number}/midtrain", last, midtraining)
        rungs[f"rung{number}"] = last
    return rungs


def fit(name: str, rungs: Mapping[str, ExecutorStep], *, method: Method | None = None) -> ExecutorStep:
    """Fit a ladder. `rungs` gives each rung's last training step, by the name to show for it."""
    config = FitConfig({label: step.output for label, step in rungs.items()}, method or Method())
    return ExecutorStep(name, run_fit, config, version="1", facts={"method": str(config.method)})


def forecast(
    name: str, fitted: ExecutorStep, target: Target, *, max_backtest_error: float | None = None
) -> ExecutorStep:
    """Forecast a run. With `max_backtest_error` the step fails on a poor ladder, and what runs `after` it waits."""
    return ExecutorStep(name, run_forecast, ForecastConfig(fitted.output, target, max_backtest_error), version="1")


def forecast_tasks(name: str, outlook: ExecutorStep, scores: ExecutorStep) -> ExecutorStep:
    """The forecast `outlook`, with every task and set that `scores` has for its rungs. It stands in for `outlook`.

    `scores` is `evaluate(name, rungs, sets)`, with the `rungs` that were given to `fit`.
    """
    if not isinstance(getattr(outlook, "config", None), ForecastConfig):
        raise MarinError(f"{name}: {outlook!r} is not a forecast. Pass what `forecast` returned.")
    subjects = getattr(getattr(scores, "config", None), "subjects", None)
    if subjects is None:
        raise MarinError(f"{name}: the scores are {scores!r}. Pass what `evaluate` returned for the rungs.")
    scored, fitted = {subject.label: subject.checkpoint for subject in subjects}, outlook.config.fit.step
    for label, rung in getattr(fitted and fitted.config, "rungs", {}).items():
        if label not in scored or (is_training(rung.step) and scored[label] != model_of(rung.step).weights):
            raise MarinError(
                f"{name}: {scores.name} does not score the last checkpoint of {label} under that name. "
                "Give `evaluate` the same rungs as `fit`."
            )
    return ExecutorStep(name, run_task_forecast, TaskForecastConfig(outlook.output, scores.output), version="1")


def read_fit(result: Result, *, prefix: Prefix = None) -> Fit:
    return Fit.from_json(json.loads((result_file(result, FIT_FILE, prefix)).read_text()))


def read_forecast(result: Result, *, prefix: Prefix = None) -> Forecast:
    return Forecast.from_json(json.loads((result_file(result, FORECAST_FILE, prefix)).read_text()))


def load_forecast(path: str) -> Forecast:
    """A forecast that a user saved from `marin forecast --json`."""
    try:
        return Forecast.from_json(json.loads(read_text(path)))
    except (ValueError, KeyError, TypeError, RecursionError):
        raise MarinError(f"{path} is not a forecast. Save one with `marin forecast ... --json > FILE`.") from None
