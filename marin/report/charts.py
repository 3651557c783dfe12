"""The charts of a forecast, of a run against it, and of its data and scores."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from marin.drawing import vega
from marin.drawing.vega import BLUE, GREEN, GREY, ORANGE, PALE, RED, Spec, colors, dot, layer, layered, low_to_high
from marin.scaling.results import Forecast, forecast_error
from marin.scaling.scores.outcomes import ScoreOutcome
from marin.scaling.verdict import AHEAD, BEHIND, ON_TRACK, TOO_EARLY, Verdict

_MOST_LABELS = 8
_MOST_TASKS = 30
_PROGRESS = vega.number_axis(
    "progress", "Share of the run", scale={"domain": [0, 1]}, axis={"format": "%", "tickCount": 5}
)


def ladder_chart(forecast: Forecast, outcome: float | None = None) -> Spec:
    """The rungs' final losses against FLOPs on log axes, the trend with its interval, and the target."""
    rungs: list[Spec] = [
        {
            "flops": rung.curve.compute,
            "loss": rung.final_loss,
            "run": rung.curve.run,
            "series": "Off trend" if rung.off_trend else "Rung" if rung.curve.finished else "Stopped early",
        }
        for rung in forecast.fit.rungs
        if rung.final_loss
    ]
    target: Spec = {"flops": forecast.target.flops, **asdict(forecast.final), "series": "Forecast, 90% interval"}
    ends = [target] if outcome is None else [target, {"flops": target["flops"], "loss": outcome, "series": "Outcome"}]
    trend = [asdict(point) for point in forecast.trend]
    palette = {"Rung": GREY, "Stopped early": PALE, "Off trend": RED, "Forecast, 90% interval": BLUE, "Outcome": ORANGE}
    color = colors(palette, rungs + ends)

    losses = [row[key] for row in rungs + ends + trend for key in ("loss", "low", "high") if key in row]
    x = vega.flops_axis([row["flops"] for row in rungs + ends], room_on_right=2.2)
    figure = {"field": "loss", "type": "quantitative", "format": ".3f"}
    y = vega.loss_axis("Final loss", min(losses), max(losses))
    layers = [
        *_band(trend, x, y),
        layer([target], {"type": "rule", "color": BLUE, "strokeWidth": 2}, x=x, **low_to_high(y)),
        layer(rungs + ends, dot(90 if len(rungs) < 30 else 30), x=x, y=y, color=color),
        layer([target], {"type": "text", "align": "left", "dx": 10, "color": BLUE}, x=x, y=y, text=figure),
    ]
    if len(rungs) <= _MOST_LABELS:
        label = {"type": "text", "align": "left", "dx": 8, "dy": -10, "limit": 140}
        layers.append(layer(rungs, label, x=x, y=y, text={"field": "run"}))
    return layered(layers)


def curve_chart(forecast: Forecast, verdict: Verdict | None = None, midtrain: float | None = None) -> Spec:
    """The forecast band over the run and, with a verdict, the run's own curve in it. `midtrain` is a progress."""
    band = [{**asdict(point), "series": "Forecast, 90% interval"} for point in forecast.curve]
    start = band[0]["progress"] * 0.9 if band else 0
    points = verdict.checkpoints if verdict else []
    run = [{"progress": at.progress, "loss": at.loss, "series": "Run"} for at in points if at.progress >= start]
    color = colors({"Forecast, 90% interval": BLUE, "Run": ORANGE}, band + run)
    losses = [row[key] for row in band + run for key in ("loss", "low", "high") if key in row] or [forecast.final.loss]
    y = vega.loss_axis("Held-out loss", min(losses), max(losses))
    return layered(
        [
            *_band(band, _PROGRESS, y),
            *_boundary(midtrain),
            layer(band + run, {"type": "line", "strokeWidth": 2}, x=_PROGRESS, y=y, color=color),
            layer(run, dot(40 if len(run) < 50 else 12), x=_PROGRESS, y=y, color=color),
        ]
    )


def gap_chart(forecast: Forecast, verdict: Verdict, midtrain: float | None = None) -> Spec:
    """The forecast's error at each checkpoint, coloured by status. A higher loss lies higher, as on the run's curve."""
    band = [
        {"progress": at.progress, "loss": 0}
        | {"low": forecast_error(at.loss, at.high), "high": forecast_error(at.loss, at.low)}
        for at in forecast.curve
    ]
    run = [
        {"progress": at.progress, "loss": at.error, "series": at.status.capitalize()}
        for at in verdict.checkpoints
        if at.forecast
    ]
    statuses = {ON_TRACK: ORANGE, AHEAD: GREEN, BEHIND: RED, TOO_EARLY: PALE}
    color = colors({status.capitalize(): shade for status, shade in statuses.items()}, run)
    y = vega.number_axis("loss", "Error of the forecast", scale={"reverse": True})
    y_axis = y | {"axis": {"labelExpr": "datum.value ? format(datum.value, '+~%') : '0'", "tickCount": 6}}
    return layered(
        [
            *_band(band, _PROGRESS, y_axis),
            *_boundary(midtrain),
            layer(run, {"type": "line", "color": PALE, "strokeWidth": 1.5}, x=_PROGRESS, y=y),
            layer(run, dot(60 if len(run) < 50 else 24), x=_PROGRESS, y=y, color=color),
        ]
    )


def health_chart(verdict: Verdict, figure: str, title: str) -> Spec:
    """One health figure of the run, over the range of the rungs'."""
    rows = [asdict(check) for check in verdict.health if check.figure == figure]
    y = vega.number_axis("value", title, axis={"tickCount": 5})
    rungs, run = ([{**row, "series": series} for row in rows] for series in ("Range of the rungs", "Run"))
    color = colors({"Range of the rungs": PALE, "Run": ORANGE}, rungs + run)
    layers = [
        layer(rungs, {"type": "area", "opacity": 0.5}, x=_PROGRESS, color=color, **low_to_high(y)),
        layer(run, {"type": "line", "strokeWidth": 2}, x=_PROGRESS, y=y, color=color),
    ]
    return layered(layers, height=170)


def task_chart(forecast: Forecast, outcomes: Mapping[str, ScoreOutcome] | None = None) -> Spec:
    """For each task, the rungs' accuracies, the forecast with its interval, and the outcome if there is one."""
    tasks = dict(list(forecast.tasks.items())[:_MOST_TASKS])
    finals = [rung.curve.points[-1].scores for rung in forecast.fit.rungs if rung.fitted]
    rungs: list[Spec] = [
        {"name": name, "accuracy": scores[column], "series": "Rung"}
        for name in tasks
        for scores in finals
        if (column := f"accuracy.{name}") in scores
    ]
    said = [{"name": name, **asdict(task), "series": "Forecast, 90% interval"} for name, task in tasks.items()]
    reached: list[Spec] = [
        {"name": name, "accuracy": row.outcome, "series": "Outcome"}
        for name, row in (outcomes or {}).items()
        if name in tasks and row.outcome is not None
    ]
    color = colors({"Rung": PALE, "Forecast, 90% interval": BLUE, "Outcome": ORANGE}, rungs + said + reached)
    x = vega.number_axis("accuracy", "Accuracy", scale={"domain": [0, 1]}, axis={"format": "%", "tickCount": 5})
    y = {"field": "name", "type": "nominal", "title": None, "sort": None, "axis": {"labelLimit": 140}}
    band = {"type": "rule", "color": BLUE, "strokeWidth": 12, "opacity": 0.2}
    layers = [
        layer(said, band, x=x | {"field": "low"}, x2={"field": "high"}, y=y),
        *(layer(rows, dot(size), x=x, y=y, color=color) for rows, size in ((rungs, 30), (said, 110), (reached, 60))),
    ]
    return layered(layers, height=max(32 * len(tasks), 64))


def comparison_chart(values: Mapping[str, Mapping[str, float]], title: str, number_format: str) -> Spec:
    """Bars side by side: `values[series][name]`, such as each source's share in each phase."""
    rows = [{"series": series, "name": name, "value": row[name]} for series, row in values.items() for name in row]
    shades = [PALE, BLUE, ORANGE, GREEN, RED, GREY]
    color = colors({series: shades[index % len(shades)] for index, series in enumerate(values)}, rows)
    position: dict[str, Spec] = {
        "x": vega.number_axis("value", title, axis={"format": number_format, "tickCount": 5}),
        "y": {"field": "name", "type": "nominal", "title": None, "sort": None, "axis": {"labelLimit": 140}},
        "yOffset": {"field": "series", "sort": None},
    }
    names = len({row["name"] for row in rows})
    bars = layer(rows, {"type": "bar", "cornerRadiusEnd": 2}, color=color, **position)
    return layered([bars], height=max(names * (14 * len(values) + 14), 80))


def _band(rows: Sequence[Mapping[str, Any]], x: Spec, y: Spec) -> list[Spec]:
    return [
        layer(rows, {"type": "area", "color": BLUE, "opacity": 0.13}, x=x, **low_to_high(y)),
        layer(rows, {"type": "line", "color": BLUE, "strokeWidth": 1.5}, x=x, y=y),
    ]


def _boundary(progress: float | None) -> list[Spec]:
    if progress is None:
        return []
    rows = [{"progress": progress}]
    label = {"type": "text", "text": "Midtraining", "align": "left", "baseline": "top", "dx": 6, "y": 2}
    return [
        layer(rows, {"type": "rule", "color": GREY, "strokeDash": [3, 4]}, x=_PROGRESS),
        layer(rows, label, x=_PROGRESS),
    ]
