"""The report on a search for a mixture: predicted against actual, the weights, and what they are worth."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.stored import write_stored
from marin.data.selection import read_weights
from marin.drawing import vega
from marin.drawing.vega import Spec
from marin.report.step import JSON_FILE, PAGE_FILE
from marin.scaling import Comparison, MixtureFit, MixtureSearch, read_comparison, read_mixture_fit
from marin.scaling.mixtures.objective import listed
from marin.scaling.mixtures.results import Validation
from marin.scaling.trials.charts import SHADES, losses_chart, worth_chart
from marin.scaling.trials.comparison import BETTER, HEADINGS, NOISE_UNKNOWN, WITHIN_NOISE, WORSE, times
from marin.scaling.trials.comparison_step import CompareConfig

_MOST_BARS = 20
_LEAST_SHOWN = 0.0005  # a smaller share is shown as 0.0%
_VERDICTS = {
    BETTER: "The chosen weights are better than {} ones",
    WORSE: "The chosen weights are worse than {} ones",
    WITHIN_NOISE: "The difference between the chosen weights and {} ones is within noise",
    NOISE_UNKNOWN: "There are too few runs to tell the chosen weights from {} ones",
}


@dataclass(frozen=True)
class MixtureReportConfig:
    title: str
    fit: Input
    comparison: Input
    unseen: bool  # whether the comparison is on the half of the held-out text that the search left alone


def mixture_report(name: str, *, search: MixtureSearch, comparison: ExecutorStep) -> ExecutorStep:
    """A step that writes the report on a search. `comparison` has the ladder on the chosen weights as its last."""
    if not isinstance(search, MixtureSearch) or not isinstance(getattr(comparison, "config", None), CompareConfig):
        raise MarinError(f"{name}: give what `search_mixture` returned as search, and `compare`'s step as comparison.")
    texts = [each.data for scores in comparison.config.scores.values() for each in scores.step.config.sets.values()]
    unseen = bool(texts) and set(texts) <= {each.data for each in search.unseen.values()}
    config = MixtureReportConfig(name.removesuffix("/report"), search.step.output, comparison.output, unseen)
    return ExecutorStep(name, write_mixture_report, config, version="1")


def write_mixture_report(config: MixtureReportConfig, ctx: Context) -> None:
    from markupsafe import Markup

    from marin.drawing.images import to_svg, write_chart
    from marin.report.charts import comparison_chart
    from marin.report.templating import template_environment

    proposed, comparison = read_mixture_fit(config.fit), read_comparison(config.comparison)
    weights = read_weights(config.fit)
    fit = as_trained(proposed, weights)
    label, variant = list(comparison.variants.items())[-1]
    sources = sorted(fit.sources, key=lambda name: -fit.best.weights[name])
    mixtures = {fit.reference_name: fit.reference.weights, "Chosen": fit.best.weights}
    bars = {series: {name: weights[name] for name in sources[:_MOST_BARS]} for series, weights in mixtures.items()}
    counted = sorted(fit.objective, key=lambda name: -fit.objective[name])[: len(SHADES)]
    specs = {
        "predicted": _validation_chart({"Objective": fit.validation}),
        "predicted_sets": _validation_chart({name: fit.sets[name] for name in counted}),
        "weights": comparison_chart(bars, "Share of the phase's tokens", "%") | {"width": 860},
        "worth": worth_chart(comparison),
        "ladders": losses_chart(comparison),
    }
    drawn = {name: to_svg(spec) for name, spec in specs.items()}
    for name, svg in drawn.items():
        write_chart(ctx.output, name, svg)

    summary = _summary(comparison, label)
    found = {"summary": summary, "verdict": variant.ladder.verdict, "weights": weights}
    write_stored(ctx.output / JSON_FILE, found | {"fit": asdict(proposed), "comparison": asdict(comparison)})
    environment = template_environment("marin.report")
    environment.filters["times"] = times
    page = environment.get_template("mixture.html").render(
        title=config.title,
        summary=summary,
        unseen=config.unseen,
        fit=fit,
        sources=sources,
        strongest=_strongest_worths(fit),
        comparison=comparison,
        variant=variant,
        headings=HEADINGS,
        cells=comparison.cells(label),
        charts={name: Markup(svg) for name, svg in drawn.items()},  # Vega escapes the text that it draws.
    )
    (ctx.output / PAGE_FILE).write_text(page, encoding="utf-8")


def as_trained(fit: MixtureFit, weights: Mapping[str, float]) -> MixtureFit:
    """The fit with the `weights` that are trained on, which lack any that were too small to get a sequence."""
    notes = list(fit.notes)
    if dropped := [name for name, share in fit.best.weights.items() if share > _LEAST_SHOWN and name not in weights]:
        notes.append(
            f"The best mixture has too little of {listed(dropped)} to fill a short run's sequences. The chosen weights "
            "leave that out, and the predicted losses include it."
        )
    return replace(
        fit, best=replace(fit.best, weights={name: weights.get(name, 0) for name in fit.sources}), notes=notes
    )


def _summary(comparison: Comparison, label: str) -> str:
    effect = comparison.variants[label].ladder
    low, high = effect.worth.low, effect.worth.high
    interval = "" if low is None or high is None else f" (90% interval {times(low)} to {times(high)})"
    verdict = _VERDICTS[effect.verdict].format(comparison.baseline)
    return f"{verdict}: on the ladder they are worth {times(effect.worth.value)} the compute{interval}."


def _strongest_worths(fit: MixtureFit) -> dict[str, float]:
    """Each set's largest worth, up or down, against which its column is shaded."""
    return {name: max(abs(worth[name]) for worth in fit.worth.values()) or 1 for name in fit.sets}


def _validation_chart(series: Mapping[str, Validation]) -> Spec:
    """A dot for each run, at its loss and at what a fit without it predicted. On the line the two are equal."""
    rows = [
        {"series": name, "actual": actual, "predicted": predicted}
        for name, test in series.items()
        for actual, predicted in zip(test.actual, test.predicted, strict=True)
        if actual is not None
    ]
    losses = [loss for test in series.values() for loss in (*test.actual, *test.predicted) if loss is not None]
    margin = 0.05 * (max(losses) - min(losses))
    ends = [min(losses) - margin, max(losses) + margin]
    x, y = (
        vega.number_axis(
            field, f"{field.capitalize()} loss", scale={"domain": ends, "nice": False}, axis={"tickCount": 6}
        )
        for field in ("actual", "predicted")
    )
    line = {"type": "line", "color": vega.GREY, "strokeDash": [3, 4], "strokeWidth": 1}
    color = vega.colors(dict(zip(series, SHADES, strict=False)), rows)
    return vega.layered(
        [
            vega.layer([{"actual": end, "predicted": end} for end in ends], line, x=x, y=y),
            vega.layer(rows, vega.dot(45) | {"opacity": 0.8}, x=x, y=y, color=color),
        ]
    )
