"""The charts of comparisons and sweeps, in the manner of the report's."""

from __future__ import annotations

from dataclasses import asdict

from marin.drawing import vega
from marin.drawing.vega import BLUE, GREEN, GREY, ORANGE, RED, Spec, colors, dot, layer, layered, low_to_high
from marin.scaling.trials.comparison import NATS, Comparison
from marin.scaling.trials.sweeps import SweepResult

SHADES = [BLUE, ORANGE, GREEN, RED, "#8a5cc2", "#1596a8", "#b5892b", "#cc5fa0"]

_WORTH_TICKS = (
    [0.9, 0.95, 0.98, 1, 1.02, 1.05, 1.1],
    [0.5, 0.6, 0.7, 0.8, 0.9, 1, 1.1, 1.25, 1.5, 1.75, 2],
    [0.01, 0.03, 0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 100],
)


def worth_chart(comparison: Comparison) -> Spec:
    """Each variant's worth with its interval, at every rung and at the hero."""
    sizes = [rung.baseline.flops for variant in comparison.variants.values() for rung in variant.rungs.values()]
    x = _flops_axis([*sizes, comparison.hero_flops])
    # Variants stand a little apart, so that their intervals do not hide each other.
    apart = (max(*sizes, comparison.hero_flops) / min(sizes)) ** 0.018
    rungs: list[Spec] = []
    heroes: list[Spec] = []
    for index, (name, variant) in enumerate(comparison.variants.items()):
        shift = apart ** (index - (len(comparison.variants) - 1) / 2)
        rungs += [
            {"series": name, "flops": at.baseline.flops * shift, **asdict(at.worth)} for at in variant.rungs.values()
        ]
        heroes.append({"series": name, "flops": comparison.hero_flops * shift, **asdict(variant.hero.worth)})
    rows = rungs + heroes
    color = colors({name: SHADES[index % len(SHADES)] for index, name in enumerate(comparison.variants)}, rows)
    worths = [1, *(row[key] for row in rows for key in ("value", "low", "high") if row[key] is not None)]
    margin = max((max(worths) / min(worths)) ** 0.08, 1.02)
    ticks = next(ticks for ticks in _WORTH_TICKS if ticks[0] <= min(worths) and max(worths) <= ticks[-1])
    low, high = min(worths) / margin, max(worths) * margin
    y = vega.log_axis("value", "Worth in compute", low, high, values=ticks, labelExpr="datum.value + 'x'")
    bounded = [row for row in rows if row["low"] is not None]
    label = {"type": "text", "baseline": "top", "y": 0}
    return layered(
        [
            layer([{"value": 1}], {"type": "rule", "color": GREY, "strokeDash": [3, 4]}, y=y),
            layer(bounded, {"type": "rule", "strokeWidth": 2, "opacity": 0.55}, x=x, color=color, **low_to_high(y)),
            layer(rungs, {"type": "line", "strokeWidth": 1.2}, x=x, y=y, color=color),
            layer(rows, dot(70), x=x, y=y, color=color),
            layer([{"flops": comparison.hero_flops}], label | {"text": "Hero"}, x=x),
        ]
    )


def losses_chart(comparison: Comparison) -> Spec:
    """Every compared run's final loss against its own FLOPs, with a line through each ladder's means."""
    effects = {name: variant.rungs for name, variant in comparison.variants.items()}
    ladders = {comparison.baseline: {rung: at.baseline for rungs in effects.values() for rung, at in rungs.items()}}
    ladders |= {name: {rung: at.variant for rung, at in rungs.items()} for name, rungs in effects.items()}
    cells = [(name, seeds) for name, ladder in ladders.items() for seeds in ladder.values()]
    means = [{"series": name, "flops": seeds.flops, "loss": seeds.loss} for name, seeds in cells]
    runs: list[Spec] = [{"series": name, "flops": at.flops, "loss": loss} for name, at in cells for loss in at.losses]
    shades = {name: SHADES[index % len(SHADES)] for index, name in enumerate(comparison.variants)}
    color = colors({comparison.baseline: GREY} | shades, runs)
    x = _flops_axis([row["flops"] for row in runs])
    title = "Final loss" if comparison.unit == NATS else f"Final loss, in {comparison.unit}"
    y = vega.loss_axis(title, min(row["loss"] for row in runs), max(row["loss"] for row in runs))
    line = {"type": "line", "strokeWidth": 1.5}
    return layered([layer(means, line, x=x, y=y, color=color), layer(runs, dot(30), x=x, y=y, color=color)])


def sweep_chart(sweep: SweepResult) -> Spec:
    """The final loss at each value. One that diverged is marked at the top."""
    losses = [point.loss for point in sweep.points if point.loss is not None]
    y = vega.loss_axis("Final loss", min(losses), max(losses))
    x: Spec = {"field": "label", "type": "nominal", "title": sweep.field, "axis": {"labelAngle": 0}}
    x["scale"] = {"domain": [point.label for point in sweep.points]}
    if sweep.numeric:
        values = [float(point.value or 0) for point in sweep.points]
        scale = {"nice": False, "padding": 20, **({"type": "log"} if min(values) > 0 else {"zero": False})}
        axis = {"values": values, "labelExpr": "format(datum.value, '~g')", "labelFlush": False}
        x = vega.number_axis("value", sweep.field, scale=scale, axis=axis)
    rows: list[Spec] = [
        asdict(point) | {"series": "Best" if point.value == sweep.best else "Tried"}
        for point in sweep.points
        if point.loss is not None
    ]
    top = y["scale"]["domain"][1]
    diverged = [asdict(point) | {"loss": top, "series": "Diverged"} for point in sweep.points if point.loss is None]
    color = colors({"Best": GREEN, "Tried": BLUE, "Diverged": RED}, rows + diverged)
    arrow = {"type": "point", "shape": "triangle-up", "filled": True, "size": 110, "opacity": 1}
    return layered(
        [
            layer(rows if sweep.numeric else [], {"type": "line", "color": BLUE, "strokeWidth": 1.5}, x=x, y=y),
            layer(rows, dot(90), x=x, y=y, color=color),
            layer(diverged, arrow, x=x, y=y, color=color),
        ]
    )


def _flops_axis(flops: list[float]) -> Spec:
    return vega.flops_axis(flops, room_on_right=1.8, digits=(1,) if max(flops) > 100 * min(flops) else (1, 3))
