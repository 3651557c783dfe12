"""The report as one HTML page, with its charts inline and no script."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from markupsafe import Markup

from marin.basics.formatting import printable
from marin.data.spec import PHASE_TITLES
from marin.drawing.images import to_svg
from marin.evaluate import Scores
from marin.report import charts
from marin.report.findings import ReportFindings
from marin.report.templating import template_environment
from marin.scaling.verdict import HEALTH_LABELS

_MOST_BARS = 12
_CHECKPOINTS = {"pretrain": "Before midtraining", "midtrain": "After midtraining"}


def draw_charts(findings: ReportFindings) -> dict[str, str]:
    """The SVG of each chart on the page, by name."""
    hero, forecast, verdict = findings.hero, findings.forecast, findings.verdict
    midtrain = next((join.tokens / hero.total_tokens for join in hero.joins if join.kind == "midtrain"), None)
    specs = {
        "curve": charts.curve_chart(forecast, verdict, midtrain),
        "gap": charts.gap_chart(forecast, verdict, midtrain),
        "ladder": charts.ladder_chart(forecast, hero.final_loss),
    }
    if findings.outcomes["tasks"]:
        specs["tasks"] = charts.task_chart(findings.scores_forecast, findings.outcomes["tasks"])
    for check in verdict.latest_health:
        specs[check.figure] = charts.health_chart(verdict, check.figure, HEALTH_LABELS[check.figure])
    sets = {label: list(row.sets.items())[:_MOST_BARS] for label, row in _scores(findings).items() if row.sets}
    if sets:
        bits = {label: {name: score.bits_per_byte for name, score in rows} for label, rows in sets.items()}
        specs["evaluation"] = charts.comparison_chart(bits, "Bits per byte (lower is better)", "~f")
    if findings.mixtures:
        shares = {
            phase: {name: rows[name]["share"] if name in rows else 0 for name in _source_names(findings)[:_MOST_BARS]}
            for phase, rows in _sources_by_phase(findings).items()
        }
        specs["mixture"] = charts.comparison_chart(shares, "Share of the phase's tokens", "%")
    return {name: to_svg(spec) for name, spec in specs.items()}


def render_page(findings: ReportFindings, drawn: Mapping[str, str]) -> str:
    environment = template_environment("marin.report")
    environment.filters |= {
        "percent": "{:.0%}".format,
        "phase": _phase,
        "legible": _legible,
    }
    return environment.get_template("report.html").render(
        vars(findings),
        forecast=findings.forecast,
        judged=findings.judged(findings.forecast),
        refit=findings.refit,
        refit_judged=findings.refit and findings.judged(findings.refit),
        verdict=findings.verdict,
        outcomes=findings.outcomes,
        on_record=findings.on_record,
        health_labels=HEALTH_LABELS,
        scores=_scores(findings),
        sources_by_phase=_sources_by_phase(findings),
        sources=_source_names(findings),
        charts={name: Markup(svg) for name, svg in drawn.items()},  # Vega escapes the text that it draws.
    )


def _phase(mixture: Mapping[str, Any]) -> str:
    return PHASE_TITLES.get(mixture["phase"], mixture["phase"])


def _legible(text: str) -> str:
    """A model's text with its control characters escaped, since a page would hide or obey them."""
    return "\t".join(map(printable, text.split("\t")))


def _scores(findings: ReportFindings) -> dict[str, Scores]:
    has_midtraining = "midtrain" in findings.scores or any(join.kind == "midtrain" for join in findings.hero.joins)
    titles = _CHECKPOINTS if has_midtraining else {"pretrain": "After pretraining"}
    return {titles.get(label, label): scores for label, scores in findings.scores.items()}


def _sources_by_phase(findings: ReportFindings) -> dict[str, dict[str, Any]]:
    phases: dict[str, dict[str, Any]] = {}
    for number, mixture in enumerate(findings.mixtures, 1):
        title = _phase(mixture)  # a fork may change the mixture within a phase
        rows = {row["name"]: row for row in mixture["sources"]}
        phases[f"{title} (mixture {number})" if title in phases else title] = rows
    return phases


def _source_names(findings: ReportFindings) -> list[str]:
    """The sources' names, those with a large share in some phase first."""
    rows = [row for mixture in findings.mixtures for row in mixture["sources"]]
    return list(dict.fromkeys(row["name"] for row in sorted(rows, key=lambda row: -row["share"])))
