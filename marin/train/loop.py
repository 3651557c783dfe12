"""The training step's work: start or resume, then train, evaluate and save until the stretch is done."""

from __future__ import annotations

import dataclasses
import json
import math
import statistics
from collections.abc import Generator
from contextlib import closing
from typing import Any

from upath import UPath

from marin import Context, Preempted
from marin.data.mixing.dataset import open_training_data
from marin.data.stored.token_cache import read_token_documents
from marin.errors import MarinError
from marin.model.network import Network
from marin.model.optimizers.schedules import Cooling, Linear
from marin.train.checkpoints.state import Checkpointer, first_state, load_state, tracking_id_of
from marin.train.config import SLOW_SECONDS, TrainConfig, sequences_of, shuffle_seed
from marin.train.devices import join_ranks, model_mesh, on_any_rank
from marin.train.history import Evaluation, Join, Metric, Run, read_history, write_history
from marin.train.monitoring.monitor import Monitor
from marin.train.monitoring.tracking import choose_tracking_id
from marin.train.run_records import checkpoint_name, checkpoint_steps
from marin.train.scoring import Windows, total_nats
from marin.train.sizing.start import ready_to_train
from marin.train.trainer import batches_of, updates
from marin.train.update import TrainState


class _DivergedError(MarinError):
    step: int


def train_stretch(config: TrainConfig, ctx: Context) -> None:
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
            try:
                _train(config, stages, ctx, state, run, monitor, checkpointer)
            except _DivergedError as error:  # every rank sees the same figures
                checkpointer.finish()
                if not config.may_diverge:
                    raise
                run.diverged_at = error.step
    if ctx.rank == 0:
        write_history(run, ctx.output)


def _train(
    config: TrainConfig,
    stages: dict[range, TrainConfig],
    ctx: Context,
    state: TrainState,
    run: Run,
    monitor: Monitor,
    checkpointer: Checkpointer,
) -> None:
    held_out = {
        name: Windows.of(read_token_documents(documents), config.model.context).sample(config.eval_tokens)
        for name, documents in config.eval_sets.items()
    }
    evaluation_steps, first_step = set(config.evaluation_steps), run.step + 1
    if config.first_weights and run.step == 0:
        run.initial = _evaluate(state.model, held_out, run, config.eval_tokens)
        ctx.allow(SLOW_SECONDS)

    with closing(_updates(config, stages, ctx, state, monitor)) as results:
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
                run.evaluations.append(_evaluate(state.model, held_out, run, config.eval_tokens))
            monitor.stepped()

            # Clocks and notices differ between ranks, and all of them must save together.
            due, preempted = on_any_rank(checkpointer.is_due(step), ctx.preempted)
            if due or preempted:
                checkpointer.save(state, run)
            if preempted:
                break
    checkpointer.finish()
    if run.step < config.stop_step:
        raise Preempted


def _updates(
    config: TrainConfig, stages: dict[range, TrainConfig], ctx: Context, state: TrainState, monitor: Monitor
) -> Generator[tuple[int, TrainState, dict[str, float]]]:
    """Each update's number, state and figures. Every size of batch has its own loader and compiled step."""
    phases = [(leg.sequence, leg.mixture, leg.context) for leg in config.legs]
    dataset = open_training_data(phases=phases, seed=shuffle_seed(config.seed, config.phase), share=config.data_share)
    for steps, stage in stages.items():
        ctx.allow(SLOW_SECONDS)
        state = dataclasses.replace(state, model=dataclasses.replace(state.model, kernels=stage.operation.kernels))
        with (
            batches_of(dataset, stage.batch, sequences_of(config.legs, steps.start).start) as next_batch,
            monitor.watching(updates(stage, state, next_batch), stage.batch * stage.model.context) as results,
        ):
            for step, (state, figures) in zip(steps, results, strict=False):
                yield step, state, figures


def _evaluate(model: Network, held_out: dict[str, Windows], run: Run, tokens: int) -> Evaluation:
    losses = {name: total_nats(model, windows, tokens) / windows.targets for name, windows in held_out.items()}
    _require_finite(run.step, {f"loss on {name}": loss for name, loss in losses.items()})
    return Evaluation(run.step, run.tokens, run.tokens / run.total_tokens, statistics.fmean(losses.values()), losses)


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
        as_forecast = earlier.total_tokens == total_tokens and model.context == config.legs[0].context
        if run.forecast is None and as_forecast and not isinstance(config.schedule, Cooling):
            run.forecast = earlier.forecast
    return run


def _forecast_started_under(ctx: Context) -> dict[str, Any] | None:
    for result in ctx.after.values():
        if (file := result.path / "forecast.json").exists():
            return json.loads(file.read_text())
    return None
