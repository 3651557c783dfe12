"""The charts that only the browser has, as Vega-Lite specifications. The others come from `marin.report`."""

import math
from collections.abc import Iterable, Mapping, Sequence

from marin.drawing.vega import GREEN, GREY, RED, THEME, Spec, layer, number_axis
from marin.scaling.trials.charts import SHADES
from marin.train import Run

MOST_POINTS = 400
PALETTE = [*SHADES, GREY]
_AXES = {
    "flops": ("Training FLOPs", "~e"),
    "progress": ("Share of the run", "~%"),
    "position": ("Tokens of context, up to", "~s"),
}
_BLOWN_UP = 1.25  # times the loss of an untrained model
_EVENT_COLORS = {"Restart": RED, "Fork": GREEN}

type Line = Sequence[tuple[float, float]]


def lines_chart(lines: Mapping[str, Line], measure: str, y_title: str, *, log_x: bool = False) -> Spec:
    rows = [
        {"series": name, "x": x, "y": y}
        for name, line in lines.items()
        for x, y in _thinned(line)
        if math.isfinite(y) and (x > 0 or not log_x)
    ]
    x_title, number_format = _AXES[measure]
    axis: Spec = {"tickCount": 4, "labelOverlap": True, "labelSeparation": 8, "labelFlush": False}
    axis["labelExpr"] = f"replace(replace(format(datum.value, '{number_format}'), 'G', 'B'), '+', '')"
    positions = [x for line in lines.values() for x, _ in (*line[:1], *line[-1:]) if x > 0]
    if log_x and positions and max(positions) > 30 * min(positions):
        axis["values"] = [10.0**power for power in range(32)]
    encoding = {
        "x": number_axis("x", x_title, scale={"type": "log" if log_x else "linear", "nice": False}, axis=axis),
        "y": number_axis("y", y_title, scale={"zero": False}),
        "color": {
            "field": "series",
            "type": "nominal",
            "title": None,
            "sort": None,
            "scale": {"range": PALETTE},
            "legend": {"symbolType": "circle"} if len(lines) > 1 else None,
        },
        "tooltip": [
            {"field": "series", "title": "Line"},
            number_axis("x", x_title, format=".4" + number_format),
            number_axis("y", y_title, format=".5~g"),
        ],
    }
    few = all(len(line) <= 40 for line in lines.values())
    mark = {"type": "line", "strokeWidth": 1.8 if few else 1.3, "point": {"size": 22, "opacity": int(few)}}
    return {"config": THEME, "height": 260, "data": {"values": rows}, "mark": mark, "encoding": encoding}


def runs_chart(runs: Mapping[str, Run], axis: str) -> Spec:
    """The held-out loss of several runs, against "flops" or "progress"."""
    lines = {}
    for name, run in runs.items():
        per_token = float(run.flops_per_token) if axis == "flops" else 1 / run.total_tokens
        lines[name] = [(row.tokens * per_token, row.loss) for row in run.evaluations]
    chart = lines_chart(lines, axis, "Held-out loss", log_x=axis == "flops")
    # A run that blows up is cut off at the top, or it would flatten all the others.
    ceiling = _BLOWN_UP * math.log(max(run.config.get("model.vocab_size") or math.inf for run in runs.values()))
    losses = [row["y"] for row in chart["data"]["values"]]
    if losses and min(losses) < ceiling < max(losses):
        chart["encoding"]["y"]["scale"]["domainMax"] = ceiling
        chart["mark"]["clip"] = chart["mark"]["point"]["clip"] = True
    return chart


def _thinned(line: Line) -> Line:
    """A long line with fewer points. Each stretch keeps its lowest and its highest, so that spikes still show."""
    if len(line) <= MOST_POINTS:
        return line
    width = math.ceil(2 * len(line) / MOST_POINTS)
    stretches = (line[start : start + width] for start in range(0, len(line), width))
    ends = (pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max))
    return sorted({*ends, line[-1]})


def with_events(chart: Spec, events: Iterable[tuple[str, float]]) -> Spec:
    """Mark restarts and forks, each a kind and a progress, on a chart over the run."""
    layers, events = [], list(events)
    for row, (kind, color) in enumerate(_EVENT_COLORS.items(), 1):
        if rows := [{"progress": progress} for event, progress in events if event == kind]:
            x = {"field": "progress", "type": "quantitative"}
            rule = {"type": "rule", "color": color, "strokeDash": [2, 3]}
            label = {"type": "text", "text": kind, "color": color, "align": "left", "dx": 5, "y": 8 + 15 * row}
            layers += [layer(rows, rule, x=x), layer(rows[:1], label, x=x)]
    return chart | {"layer": [*chart["layer"], *layers]}


def with_tooltips(chart: Spec) -> Spec:
    """Add tooltips to the points and bars of one of the report's charts, which are made for paper and have none."""

    def hoverable(layer: Spec) -> Spec:
        if layer["mark"]["type"] not in ("circle", "bar"):
            return layer
        encoding = layer["encoding"]
        tips = [
            {key: encoding[axis][key] for key in ("field", "type", "title")}
            | ({"format": ".4~g"} if encoding[axis]["type"] == "quantitative" else {"title": "Name"})
            for axis in ("x", "y")
        ]
        return layer | {"encoding": encoding | {"tooltip": [{"field": "series", "title": "Series"}, *tips]}}

    return chart | {"layer": [hoverable(each) for each in chart["layer"]]}
