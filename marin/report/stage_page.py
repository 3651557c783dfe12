"""The report on post-training as one HTML page, with its charts inline and no script."""

from __future__ import annotations

import itertools
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

from markupsafe import Markup

from marin.basics.formatting import printable
from marin.drawing import vega
from marin.drawing.images import to_svg
from marin.posttrain import Rollout
from marin.report.charts import comparison_chart
from marin.report.templating import template_environment
from marin.train import Run
from marin.train.tuning.spec import NOT_HELD_OUT, TITLES

_MOST_POINTS = 100
# For each kind of run, the figures to draw and their titles.
_CURVES = {
    "text": {"loss": "Loss"},
    "sft": {"loss": "Loss on the answers"},
    "dpo": {"margin": "Margin of the chosen answer", "accuracy": "Share of pairs ranked rightly"},
    "rl": {
        "reward": "Reward",
        "no_signal": "Share of groups without signal",
        "length": "Tokens in an answer",
        "entropy": "Entropy, in nats a token",
        "kl": "KL from the start, in nats a token",
        "logprob_gap": "Gap between sampler and trainer",
    },
}


def stage_page(
    findings: Mapping[str, Any], runs: Sequence[tuple[str, str, Run]], rollouts: Mapping[str, list[Rollout]]
) -> str:
    """`runs` has each run's label, kind and history."""
    accuracies = {
        title: {stage["name"]: stage[key] for stage in findings["stages"]}
        for title, key in (("Greedy", "accuracy"), ("Sampled", "sampled_accuracy"))
    }
    sections = [
        {
            "label": label,
            "title": TITLES.get(kind, "Training on text"),
            "kind": kind,
            "run": run,
            "charts": {title: _drawn(_curve(run, kind, figure, title)) for figure, title in _CURVES[kind].items()},
            "groups": _first_and_last(rollouts.get(label, [])),
        }
        for label, kind, run in runs
    ]
    environment = template_environment("marin.report")
    environment.filters |= {"printable": printable, "points": lambda share: f"{100 * share:+.1f}"}
    bars = _drawn(comparison_chart(accuracies, "Accuracy on held-out problems", "%"))
    return environment.get_template("stages.html").render(findings, bars=bars, sections=sections)


def _drawn(chart: vega.Spec) -> Markup:
    return Markup(to_svg(chart))  # Vega escapes the text that it draws.


def _curve(run: Run, kind: str, figure: str, title: str) -> vega.Spec:
    """One figure over the updates, averaged over neighbours if they are many, with its held-out values."""

    def value(row: Any) -> float | None:
        return row.loss if figure == "loss" else row.figures.get(figure)

    known = [(row.step, found) for row in run.metrics if (found := value(row)) is not None]
    trained = [
        {"step": some[-1][0], "value": statistics.fmean(found for _, found in some), "series": "Training"}
        for some in itertools.batched(known, max(1, math.ceil(len(known) / _MOST_POINTS)))
    ]
    held_out = [
        {"step": row.step, "value": value(row), "series": "Held out"}
        for row in filter(None, [run.initial, *run.evaluations])
        if value(row) is not None and (kind == "text" or NOT_HELD_OUT not in row.losses)
    ]
    axes = {
        "x": vega.number_axis("step", "Updates", axis={"tickCount": 5, "tickMinStep": 1}),
        "y": vega.number_axis("value", title, scale={"zero": kind != "text"}, axis={"tickCount": 5, "format": ".3~g"}),
        "color": vega.colors({"Training": vega.BLUE, "Held out": vega.ORANGE}, trained + held_out),
    }
    line = vega.layer(trained, {"type": "line", "strokeWidth": 1.5}, **axes)
    return vega.layered([line, vega.layer(held_out, vega.dot(50), **axes)], height=170)


def _first_and_last(rollouts: list[Rollout]) -> list[list[Rollout]]:
    """The groups that the first and the last update kept."""
    ends = [each for each in rollouts if each.step in (rollouts[0].step, rollouts[-1].step)]
    return [list(group) for _, group in itertools.groupby(ends, key=lambda each: (each.step, each.where))]
