"""The report step: the hero against the forecast that it started under, as a page and as JSON."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.formatting import printable, short_factor
from marin.basics.stored import FORMAT, read_stored
from marin.data import Mixture, read_composition, read_epochs, read_mixture
from marin.evaluate import read_samples, read_scores
from marin.executor import Store
from marin.executor.planning.corrections import corrected
from marin.executor.upkeep.catalog import find
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.report.findings import ReportFindings
from marin.scaling import read_forecast
from marin.scaling.results import error_text
from marin.scaling.scores.outcomes import final_scores
from marin.train import read_run
from marin.train.records.run_records import RunRecord

PAGE_FILE = "report.html"
JSON_FILE = "report.json"


@dataclass(frozen=True)
class ReportConfig:
    title: str
    hero: Input
    forecast: Input
    evaluation: Input | None = None
    completions: Input | None = None
    mixtures: tuple[Input, ...] = ()
    composition: Input | None = None
    samples: bool = True  # of the corpus's documents


def _mixtures(config: ReportConfig) -> tuple[Mapping[str, Any], ...]:
    """Each mixture as it was planned, with the tokens and epochs that the hero really took from it."""
    planned = [read_mixture(mixture) for mixture in config.mixtures]
    trained = read_epochs(config.hero) if planned else []
    plans = {plan["phase"]: plan for plan in planned}
    return tuple([plans.get(phase["phase"], {}) | phase for phase in trained] or planned)


@corrected("caveats", "a report left out the run's settings, and gave a miss with two signs")
def write_report(config: ReportConfig, ctx: Context) -> None:
    from marin.drawing.images import write_chart
    from marin.report.page import draw_charts, render_page
    from marin.report.setup import describe_setup

    composition = read_composition(config.composition) if config.composition else None
    if composition and not config.samples:
        composition["cells"] = [cell | {"samples": []} for cell in composition["cells"]]
    hero, record = read_run(config.hero), RunRecord.latest(ctx.store, find(ctx.store, str(config.hero.path)))
    evaluation = find(ctx.store, str(config.evaluation.path)).result if config.evaluation else None
    scored = final_scores(ctx.store, record.attempt, [evaluation], ()) if record and evaluation else None
    findings = ReportFindings(
        final_scores=scored[1] if scored else None,
        title=config.title,
        hero=hero,
        setup=describe_setup(hero, record) if record else {},
        latest=read_forecast(config.forecast),
        scores=read_scores(config.evaluation) if config.evaluation else {},
        mixtures=_mixtures(config),
        composition=composition,
        completions=tuple(read_samples(config.completions)) if config.completions else (),
    )
    drawn = draw_charts(findings)
    for name, svg in drawn.items():
        write_chart(ctx.output, name, svg)
    (ctx.output / JSON_FILE).write_text(json.dumps(findings.to_json(), indent=1))
    (ctx.output / PAGE_FILE).write_text(render_page(findings, drawn), encoding="utf-8")


def report(
    name: str,
    *,
    hero: ExecutorStep,
    forecast: ExecutorStep,
    evaluation: ExecutorStep | None = None,
    samples: ExecutorStep | None = None,
    mixtures: Sequence[Mixture] = (),
    composition: ExecutorStep | None = None,
    quote_documents: bool = True,
    title: str | None = None,
) -> ExecutorStep:
    """A step that writes the report on a hero.

    `hero` is the run's last training step, and `mixtures` are those of its phases, in order. `samples` is a `sample`
    step. Without `quote_documents`, the page quotes no document of the corpus.
    """
    config = ReportConfig(
        title=title or hero.name.removesuffix("/midtrain"),
        hero=hero.output,
        forecast=forecast.output,
        evaluation=evaluation.output if evaluation else None,
        completions=samples.output if samples else None,
        mixtures=tuple(mixture.step.output for mixture in mixtures),
        composition=composition.output if composition else None,
        samples=quote_documents,
    )
    return ExecutorStep(name, write_report, config, version="1")


def read_report(result: Result, *, prefix: Prefix = None) -> dict[str, Any]:
    """The content of a report step's report.json."""
    return {"format": FORMAT, **read_stored(result_file(result, JSON_FILE, prefix))}


def closing_table(result: Result, *, prefix: Prefix = None) -> str:
    """The lines that end a run: forecast, outcome, error, the verdict with its caveats, and where the report is."""
    data = read_report(result, prefix=prefix)

    def interval(estimate: Mapping[str, float]) -> str:
        return f"{estimate['loss']:.4f}  (90% interval {estimate['low']:.4f} to {estimate['high']:.4f})"

    late = "" if data["forecast_on_record"] else ", not on record when the hero started"
    where = "inside" if data["inside_interval"] else "OUTSIDE"
    rows = {
        "Forecast": f"{interval(data['forecast'])}, {short_factor(data['extrapolation'])} beyond the ladder{late}",
        "Outcome": f"{data['final_loss']:.4f}  ({where} the interval)",
        "Error": f"{error_text(data['error'])}  (the forecast was too {'high' if data['error'] > 0 else 'low'})",
    }
    if refit := data["refit"]:
        how = f"by {refit['method']}, after the hero started"
        rows["Refit"] = f"{interval(refit)}, error {error_text(refit['error'])}, {how}"
    for kind in ("sets", "tasks"):
        if judged := [row for row in data.get(kind, {}).values() if row["outcome"] is not None]:
            rows[kind.capitalize()] = _score_line(judged)
    page, verdict = result_file(result, PAGE_FILE, prefix), data["verdict"]
    if "caveats" not in verdict:
        store = Store(result.content.prefix if isinstance(result, Input) else prefix)
        verdict = _judged_again(store, str(page), verdict)
    lines = [*rows.items(), ("Verdict", verdict["summary"]), *(("Caveat", text) for text in verdict["caveats"])]
    return "\n".join(f"{label:<10}{printable(text)}" for label, text in [*lines, ("Report", str(page))])


def _score_line(judged: Sequence[Mapping[str, Any]]) -> str:
    line = f"{sum(row['inside_interval'] for row in judged)} of {len(judged)} inside the interval"
    if at_chance := sum(row.get("at_chance", False) for row in judged):
        line += f"; {at_chance} at chance on every rung"
    if late := sum(not row["on_record"] for row in judged):
        line += f"; {late} not on record when the hero started"
    return line


def _judged_again(store: Store, page: str, stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """The verdict for a report of the first release, which stored no caveats, from the results that it was made of."""
    try:
        inputs = find(store, page).attempts[-1].start.inputs
        hero, latest = (store.resolve(inputs[name]) for name in ("hero", "forecast"))
        return ReportFindings("", read_run(hero), read_forecast(latest)).verdict.to_json()
    except (MarinError, OSError):
        unknown = "The run is no longer in the store, so see the report for its caveats."
        return {"summary": f"{stored['status'].capitalize()} at the end: {stored['reason']}.", "caveats": [unknown]}
