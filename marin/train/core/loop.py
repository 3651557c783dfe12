"""The training step's work: start or resume, then train, evaluate and save until the stretch is done."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import statistics
from collections.abc import Callable, Generator
from contextlib import closing
from typing import Any

from upath import UPath

from marin import Context, Preempted
from marin.errors import MarinError
from marin.model.network import Network
from marin.model.optimizers.schedules import Cooling, Linear
from marin.train.checkpoints.state import (
    Checkpointer,
    first_network,
    first_state,
    load_state,
    tracking_id_of,
    write_feed_files,
)
from marin.train.config import SLOW_SECONDS, TrainConfig
from marin.train.core.devices import join_ranks, model_mesh, on_any_rank
from marin.train.core.text_feed import TextFeed
from marin.train.core.trainer import Feed, updates
from marin.train.core.update import TrainState, objective_of
from marin.train.monitoring.monitor import Monitor
from marin.train.monitoring.tracking import choose_tracking_id
from marin.train.records.history import Evaluation, Join, Metric, Run, read_history, write_history
from marin.train.records.run_records import FEED, checkpoint_name, checkpoint_steps
from marin.train.sizing.start import ready_to_train


class _DivergedError(MarinError):
    step: int


def train_stretch(
    config: TrainConfig, ctx: Context, open_feed: Callable[[Any, Context, UPath | None], Feed] = TextFeed
) -> None:
    saved = checkpoint_steps(ctx.parts)
    resumed_from = ctx.parts[checkpoint_name(saved[-1])] if saved else None
    origin = resumed_from or (config.start.path if config.start else None)
    run = _history(config, ctx, origin)
    if run.step < config.stop_step:
        inherited = tracking_id_of(origin) if origin else None
        tracking_id = inherited if resumed_from and inherited else choose_tracking_id(config, ctx, inherited)
        with (
            Monitor(config, ctx, run, tracking_id, logged_steps=run.step if tracking_id == inherited else 0) as monitor,
            join_ranks(config.operation, ctx),
            model_mesh(config.model, config.operation) as mesh,
            Checkpointer(config, ctx, tracking_id, committed=monitor.saved) as checkpointer,
        ):
            stages = {steps: ready_to_train(config.at_batch(batch), ctx) for steps, batch in config.stages(run.step)}
            first = next(iter(stages.values()))
            state = load_state(first, origin, mesh) if origin else first_state(first, mesh)
            feed = open_feed(first, ctx, resumed_from / FEED if resumed_from else None)
            try:
                _train(config, stages, ctx, state, feed, run, monitor, checkpointer)
            except _DivergedError as error:  # every rank sees the same figures
                checkpointer.finish()
                if not config.may_diverge:
                    raise
                run.diverged_at = error.step
            finally:
                feed.close()
    if ctx.rank == 0:
        write_history(run, ctx.output)
        if (last := ctx.parts.get(checkpoint_name(run.step))) and (last / FEED).exists():
            write_feed_files({file.name: file.read_bytes() for file in (last / FEED).iterdir()}, ctx.output)


def _train(
    config: TrainConfig,
    stages: dict[range, TrainConfig],
    ctx: Context,
    state: TrainState,
    feed: Feed,
    run: Run,
    monitor: Monitor,
    checkpointer: Checkpointer,
) -> None:
    evaluation_steps, first_step = set(config.evaluation_steps), run.step + 1
    if config.first_weights and run.step == 0:
        run.initial = _evaluate(state.model, feed, run)
        ctx.allow(SLOW_SECONDS)
    else:
        feed.compile_ahead(state.model)

    with closing(_updates(stages, ctx, state, feed, monitor)) as results:
        for step, state, figures in results:
            _require_finite(step, {name: figures[name] for name in ("loss", "grad_norm")})
            run.metrics.append(Metric.of(step, config.tokens_at(step), figures))
            if run.metrics[-1].lr is None and step == first_step and config.schedule != Linear():
                ctx.warn(
                    f"{type(config.optimizer).__name__} does not apply the `schedule` that its build is given as it "
                    "is, so the run may not follow its schedule or cool down. No learning rate is recorded."
                )
            if step in evaluation_steps:
                ctx.allow(SLOW_SECONDS)
                run.evaluations.append(_evaluate(state.model, feed, run))
            monitor.stepped()

            # Clocks and notices differ between ranks, and all of them must save together.
            due, preempted = on_any_rank(checkpointer.is_due(step), ctx.preempted)
            if due or preempted:
                checkpointer.save(state, run, feed.files())
            if preempted:
                break
    checkpointer.finish()
    if run.step < config.stop_step:
        raise Preempted


def _updates(
    stages: dict[range, TrainConfig], ctx: Context, state: TrainState, feed: Feed, monitor: Monitor
) -> Generator[tuple[int, TrainState, dict[str, float]]]:
    """Each update's number, state and figures. Every size of batch has its own loader and compiled step."""
    for steps, stage in stages.items():
        ctx.allow(SLOW_SECONDS)
        state = dataclasses.replace(state, model=dataclasses.replace(state.model, kernels=stage.operation.kernels))
        objective = objective_of(stage, functools.partial(first_network, stage))
        with (
            feed.batches(stage, steps.start) as next_batch,
            monitor.watching(updates(stage, state, next_batch, objective), stage.batch * stage.row_tokens) as results,
        ):
            for step, (state, figures) in zip(steps, results, strict=False):
                yield step, state, figures | feed.figures()


def _evaluate(model: Network, feed: Feed, run: Run) -> Evaluation:
    losses, figures = feed.evaluate(model)
    _require_finite(run.step, {f"loss on {name}": loss for name, loss in losses.items()})
    progress, loss = run.tokens / run.total_tokens, statistics.fmean(losses.values())
    return Evaluation(run.step, run.tokens, progress, loss, losses, figures)


def _require_finite(step: int, figures: dict[str, float]) -> None:
    for name, value in figures.items():
        if not math.isfinite(value):
            error = _DivergedError(
                f"The run diverged: {name} is {value} at step {step}. Its committed checkpoints stand. "
                "Lower the learning rate, or fork from one of them and skip the batches."
            )
            error.step = step
            raise error


def _history(config: TrainConfig, ctx: Context, origin: UPath | None) -> Run:
    """The rows that `origin` holds, under this config's totals, which a fork may have changed."""
    model, total_tokens = config.model, config.total_tokens
    run = Run(
        params=model.active_params,
        total_params=model.total_params,
        flops_per_token=config.flops_per_token,
        total_steps=config.steps,
        total_tokens=total_tokens,
        joins=[Join(leg.step, config.tokens_at(leg.step), leg.kind) for leg in config.legs[1:]],
        forecast=_forecast_started_under(ctx),
    )
    if origin:
        earlier = read_history(origin)
        run.metrics, run.speeds, run.initial = earlier.metrics, earlier.speeds, earlier.initial
        run.evaluations = [dataclasses.replace(row, progress=row.tokens / total_tokens) for row in earlier.evaluations]
        # A longer context lowers the loss by itself, which would flatter the run against the forecast.
        as_forecast = earlier.total_tokens == total_tokens and all(
            leg.context == model.context for leg in config.legs[:1]
        )
        if run.forecast is None and as_forecast and not isinstance(config.schedule, Cooling):
            run.forecast = earlier.forecast
    return run


def _forecast_started_under(ctx: Context) -> dict[str, Any] | None:
    for result in ctx.after.values():
        if (file := result.path / "forecast.json").exists():
            return json.loads(file.read_text())
    return None
