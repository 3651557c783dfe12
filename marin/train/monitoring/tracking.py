"""Weights & Biases: one group for each experiment, and one W&B run for both phases of a run and all its attempts.

Every call to W&B happens on a thread of its own, so that an outage can neither block nor fail training.
"""

from __future__ import annotations

import dataclasses
import hashlib
import logging
import os
import queue
import threading
from pathlib import Path
from typing import Any

from marin import Context
from marin.overrides.wandb import start_run
from marin.train.config import BRANCHES, TrainConfig
from marin.train.records.history import Evaluation, Run
from marin.train.records.runs import WANDB_FILE, run_name
from marin.train.tuning.spec import method_of

logger = logging.getLogger(__name__)

_MOST_TRAINING_ROWS = 1000  # a short run logs at most this many, or W&B would cost more than training
_LONG_RUN_TOKENS_PER_STEP = 2**16
_SECONDS_TO_CONNECT = 30
_SECONDS_TO_FINISH = 60


def choose_tracking_id(config: TrainConfig, ctx: Context, inherited: str | None) -> str:
    """The id of the W&B run that this step logs to.

    Midtraining continues its pretraining's W&B run, unless a midtraining on another mixture has already done so. A fork
    starts a run of its own.
    """
    branches = any(leg.kind in BRANCHES and leg.step == config.start_step for leg in config.legs)
    if inherited and config.legs[-1].kind == "midtrain" and not branches and not _has_predecessor(config, ctx):
        return inherited
    return hashlib.sha256(ctx.run_id.encode()).hexdigest()[:16]


def _has_predecessor(config: TrainConfig, ctx: Context) -> bool:
    """Whether another run of this step has already started from the same checkpoint."""
    assert config.start is not None
    attempts = [attempt for entry in ctx.store.entries(ctx.name) for attempt in entry.attempts]
    runs = {
        (attempt.entry.key, attempt.run)
        for attempt in attempts
        if attempt.start.inputs.get("start", {}).get("digest") == config.start.digest
    }
    return len(runs) > 1


def _losses(evaluation: Evaluation) -> dict[str, float]:
    losses = {"loss": evaluation.loss} | {f"{name}/loss": loss for name, loss in evaluation.losses.items()}
    return {f"eval/{name}": value for name, value in (losses | evaluation.figures).items()}


class WandbLog:
    """A W&B run whose x axis is `tokens`, so that the forecast can be drawn ahead of the curve.

    It is given the whole run, and leaves out what W&B has: the server says how much that is, and offline it is the
    first `logged_steps`. So a restart doubles no row on the server, and fills the gap that an outage left.
    """

    def __init__(self, config: TrainConfig, ctx: Context, tracking_id: str, logged_steps: int) -> None:
        self._config, self._ctx, self._id, self._logged_steps = config, ctx, tracking_id, logged_steps
        self._rows: queue.SimpleQueue[dict[str, Any] | None] = queue.SimpleQueue()
        self._failed = False
        short = config.batch * config.model.context < _LONG_RUN_TOKENS_PER_STEP
        self._every = max(1, -(-config.steps // _MOST_TRAINING_ROWS)) if short else 1
        self._thread = threading.Thread(target=self._deliver, name="wandb", daemon=True)
        self._thread.start()

    def log_forecast(self, forecast: dict[str, Any], total_tokens: int) -> None:
        for point in forecast["curve"] or [{"progress": 1.0, **forecast["final"]}]:
            band = {f"forecast/{name}": point[name] for name in ("loss", "low", "high")}
            self._put({"tokens": round(point["progress"] * total_tokens), **band})

    def log_rows(self, run: Run, after_step: int, speed: dict[str, float]) -> None:
        """Queue the updates after `after_step`.

        Every evaluation is logged, even where other updates are thinned out.
        """
        evaluations = {row.step: row for row in run.evaluations}
        for metric in run.metrics[after_step:]:
            evaluation = evaluations.get(metric.step)
            if evaluation is None and metric.step % self._every:
                continue
            known = vars(metric) | {"figures": None} | metric.figures
            figures = {f"train/{name}": value for name, value in known.items() if value is not None}
            row = {"step": figures.pop("train/step"), "tokens": figures.pop("train/tokens"), **figures}
            row |= {f"train/{name}": value for name, value in speed.items()}
            if metric.step == 1 and run.initial:
                self._put({"step": 0, "tokens": 0, **_losses(run.initial)})
            self._put(row | (_losses(evaluation) if evaluation else {}))

    def close(self, failed: bool) -> None:
        self._failed = failed
        self._rows.put(None)
        self._thread.join(_SECONDS_TO_FINISH)
        if self._thread.is_alive():
            logger.warning("W&B did not finish in %d s. The store has every row.", _SECONDS_TO_FINISH)

    def _put(self, row: dict[str, Any]) -> None:
        if self._thread.is_alive():
            self._rows.put(row)

    def _deliver(self) -> None:
        if self._config.operation.tracking.mode == "disabled" or os.environ.get("WANDB_MODE") == "disabled":
            return
        try:
            folder = self._ctx.scratch if self._ctx.logs.protocol not in ("", "file") else Path(self._ctx.logs.path)
            run = self._open(folder)
            if not run.offline and run.url:
                (self._ctx.logs / WANDB_FILE).write_text(run.url)
            last_step = self._logged_steps if run.offline else run.summary.get("step", 0)
            for row in iter(self._rows.get, None):
                if not last_step or row.get("step", 0) > last_step:
                    run.log(row)
            run.finish(exit_code=int(self._failed))
            if folder == self._ctx.scratch:
                self._keep_files(folder)
        except Exception:
            logger.warning("W&B failed, and training goes on without it. The store has every row.", exc_info=True)

    def _open(self, folder: Path) -> Any:
        config, tracking = self._config, self._config.operation.tracking
        run = start_run(
            mode=tracking.mode,
            folder=folder,
            timeout=_SECONDS_TO_CONNECT,
            id=self._id,
            project=tracking.project,
            entity=tracking.entity,
            group=self._ctx.experiment,
            name=run_name(self._ctx.name),
            config={
                "model": dataclasses.asdict(config.model),
                "optimizer": dataclasses.asdict(config.optimizer),
                "objective": config.objective and repr(config.objective),
                **({"method": dataclasses.asdict(method)} if (method := method_of(config)) else {}),
                **{name: getattr(config, name) for name in ("batch", "steps", "seed", "total_tokens")},
            },
        )
        for section in ("train", "eval", "forecast"):
            run.define_metric(f"{section}/*", step_metric="tokens")
        return run

    def _keep_files(self, folder: Path) -> None:
        """Copy the offline run's files from scratch space into the store, for a later `wandb sync`."""
        for file in folder.glob("wandb/*run-*/*.wandb"):
            target = self._ctx.logs / file.relative_to(folder).as_posix()
            target.fs.put_file(str(file), target.path)
