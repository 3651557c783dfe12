"""Synthetic ladders whose true outcome is known, as curves, as tables and as stand-ins for training steps."""

import json
from dataclasses import dataclass, replace

from marin import ExecutorStep
from marin.scaling import Target
from marin.scaling.curves import CHECKPOINTS, Curve, Point
from marin.scaling.ladder_table import write_table
from marin.train import Evaluation, Join, Metric, Run
from marin.train.records.history import write_history

SIZES = (5e7, 1.5e8, 4e8, 1e9)
HERO = Target(params=1e10, tokens=2e11, flops=1.2e22)
HERO_FLAGS = ["--params", "10B", "--tokens", "200B"]


def true_loss(params, tokens, progress=1.0):
    """Terms in size and in data above a floor, and a schedule that keeps the loss up until the end."""
    reducible = 40 / params**0.22 + 75 / (tokens * progress) ** 0.22
    return 1.6 + reducible * (1 + 0.1 * (1 - progress))


def run_curve(params, tokens=None, *, name=None, until=1.0, final_only=False, factor=1.0):
    tokens = tokens or 20 * params
    checkpoints = [1.0] if final_only else [progress for progress in CHECKPOINTS if progress <= until]
    points = tuple(Point(at, round(factor * true_loss(params, tokens, at), 5)) for at in checkpoints)
    return Curve(name or f"{params / 1e6:g}M-{tokens / params:g}", params, tokens, None, points)


def fixed_ratio(sizes=SIZES, **options):
    return [run_curve(params, **options) for params in sizes]


def hero_curve(**options):
    return run_curve(HERO.params, name="hero", **options)


def scaled(curve, factor, start=0.0, stop=2.0):
    """The curve with its losses multiplied between two points of progress."""
    points = (replace(at, loss=at.loss * factor) if start <= at.progress < stop else at for at in curve.points)
    return replace(curve, points=tuple(points))


def save(path, curves):
    path.write_text(write_table(curves), encoding="utf-8")
    return str(path)


def history(params, factor=1.0, forecast=None, steps=100):
    """A finished run as the trainer records it."""
    tokens = int(20 * params)
    run = Run(int(params), int(8 * params), int(6 * params), steps, tokens, forecast=forecast)
    for step in range(1, steps + 1):
        seen, progress = tokens * step // steps, step / steps
        loss = factor * true_loss(params, tokens, progress)
        run.metrics.append(Metric(step, seen, loss, (1e8 / params) ** 0.1 * (1 - progress / 2), 1.2, 0.0, 0.01))
        if step % (steps // 20) == 0:
            run.evaluations.append(Evaluation(step, seen, progress, loss, {"web": loss}))
    run.joins.append(Join(steps * 4 // 5, tokens * 4 // 5, "midtrain"))
    return run


@dataclass(frozen=True)
class RecordedRun:
    params: float
    factor: float = 1.0


def record_run(config, ctx):
    forecasts = [json.loads((result.path / "forecast.json").read_text()) for result in ctx.after.values()]
    write_history(history(config.params, config.factor, forecasts[0] if forecasts else None), ctx.output)


def recorded(name, params, factor=1.0, after=()):
    """A step whose output reads as a training step's does."""
    return ExecutorStep(name, record_run, RecordedRun(params, factor), after=after, version="1")


def recorded_rungs(last_factor=1.0):
    factors = [1.0] * (len(SIZES) - 1) + [last_factor]
    pairs = enumerate(zip(SIZES, factors, strict=True), start=1)
    return {f"rung{number}": recorded(f"toy/rung{number}", *pair) for number, pair in pairs}
