"""The theme and the pieces of Vega-Lite specifications, as plain dicts. Text from users only ever appears as data."""

from collections.abc import Mapping, Sequence
from typing import Any

type Spec = dict[str, Any]

BLUE, ORANGE, GREY, PALE, RED, GREEN = "#2563b0", "#d9730d", "#6b7686", "#b4bcc8", "#c62f3e", "#1f8a5b"
FONT = "Helvetica, Arial, Liberation Sans, sans-serif"
THEME: Spec = {
    "font": FONT,
    "view": {"stroke": None},
    "axis": {
        "domain": False,
        "ticks": False,
        "gridColor": "#8892a0",
        "gridOpacity": 0.18,
        "labelColor": GREY,
        "labelFontSize": 12,
        "labelPadding": 6,
        "titleColor": GREY,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titlePadding": 10,
    },
    "legend": {"orient": "top", "title": None, "labelColor": GREY, "labelFontSize": 12, "columnPadding": 16},
    "title": {"anchor": "start", "fontSize": 15, "offset": 10},
    "text": {"color": GREY, "fontSize": 12},
}


def side_by_side(charts: Mapping[str, Spec]) -> Spec:
    """One figure from several charts, by title."""
    panels = [
        {key: value for key, value in chart.items() if key not in ("$schema", "config")} | {"title": title}
        for title, chart in charts.items()
    ]
    return _themed({"hconcat": panels, "spacing": 40, "resolve": {"scale": {"color": "independent"}}})


def _themed(spec: Spec) -> Spec:
    return {"$schema": "https://vega.github.io/schema/vega-lite/v5.json", "config": THEME, **spec}


def layered(layers: list[Spec], height: int = 300) -> Spec:
    return _themed({"width": 440, "height": height, "layer": layers})


def layer(rows: Sequence[Mapping[str, Any]], mark: Spec, **encoding: Spec) -> Spec:
    values = [{key: _drawable(value) for key, value in row.items()} for row in rows]
    return {"data": {"values": values}, "mark": mark, "encoding": encoding}


def _drawable(value: Any) -> Any:
    """SVG cannot hold control characters."""
    return "".join(c if c.isprintable() else "\ufffd" for c in value) if isinstance(value, str) else value


def dot(size: int) -> Spec:
    return {"type": "circle", "size": size, "opacity": 1}


def low_to_high(y: Spec) -> dict[str, Spec]:
    return {"y": y | {"field": "low"}, "y2": {"field": "high"}}


def number_axis(field: str, title: str, **settings: Any) -> Spec:
    return {"field": field, "type": "quantitative", "title": title, **settings}


def log_axis(field: str, title: str, low: float, high: float, **axis: Any) -> Spec:
    return number_axis(field, title, scale={"type": "log", "domain": [low, high], "nice": False}, axis=axis)


def flops_axis(flops: Sequence[float], room_on_right: float, digits: Sequence[int] = (1,)) -> Spec:
    """A log axis that holds all of `flops`, with ticks at `digits` times each power of ten."""
    ticks = [digit * 10.0**power for power in range(6, 32) for digit in digits]
    low, high, label = min(flops) / 1.6, max(flops) * room_on_right, "replace(format(datum.value, '.0e'), '+', '')"
    return log_axis("flops", "Training FLOPs", low, high, values=ticks, labelExpr=label, labelFlush=False)


def loss_axis(title: str, low: float, high: float) -> Spec:
    """A log axis. Losses span less than a decade, where Vega's own log ticks are too few, so they are evenly spaced."""
    margin = max((high / low) ** 0.05, 1.005)
    low, high = low / margin, high * margin
    steps = (digit * 10.0**power for power in range(-6, 3) for digit in (1, 2, 5))
    step = next(step for step in steps if (high - low) / step <= 8)
    ticks = [round(step * index, 6) for index in range(int(low / step) + 1, int(high / step) + 1)]
    decimals = len(f"{step:f}".rstrip("0").split(".")[1])
    return log_axis("loss", title, low, high, values=ticks, labelExpr=f"format(datum.value, '.{decimals}f')")


def colors(palette: Mapping[str, str], rows: Sequence[Mapping[str, Any]]) -> Spec:
    """Colour by `series`, with only those in the legend that occur."""
    shown = [series for series in palette if any(row["series"] == series for row in rows)]
    return {
        "field": "series",
        "type": "nominal",
        "scale": {"domain": shown, "range": [palette[series] for series in shown]},
        "legend": {"symbolType": "circle", "symbolOpacity": 1},
    }
