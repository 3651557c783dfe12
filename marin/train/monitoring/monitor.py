"""Showing a run while it trains: the step's progress, the live rows in its logs, and W&B."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from types import TracebackType

from marin import Context
from marin.train.config import SLOW_SECONDS, TrainConfig
from marin.train.core.background import Errand
from marin.train.monitoring.speed import profiled, timed, utilisation_of
from marin.train.monitoring.tracking import WandbLog
from marin.train.records.history import Run, Speed
from marin.train.records.runs import write_live

_SECONDS_BETWEEN_REPORTS = 2.0  # a bucket allows one rewrite of an object a second
_SECONDS_BETWEEN_ROWS = 600  # of the history's speeds, which also get a row at each evaluation
PROFILE = "profile"  # a folder of the attempt's logs


class Monitor:
    """Reports the rows that are added to `run`. Only rank 0 writes, and a failure to write never stops training."""

    def __init__(self, config: TrainConfig, ctx: Context, run: Run, tracking_id: str, logged_steps: int) -> None:
        self._config, self._ctx, self._run = config, ctx, run
        self._wandb = WandbLog(config, ctx, tracking_id, logged_steps) if ctx.rank == 0 else None
        self._saved_step = run.step
        self._reported_step = 0
        self._live = Errand("write the live rows")
        self._since_report: list[float] = []  # the seconds that each update took for a token
        self._since_row: list[float] = []
        self._reported_at = self._row_at = time.monotonic()
        self._speed: dict[str, float] = {}

    def __enter__(self) -> Monitor:
        self._show_progress()
        self._ctx.allow(SLOW_SECONDS)  # until the first update
        if self._wandb and self._run.forecast:
            self._wandb.log_forecast(self._run.forecast, self._run.total_tokens)
        self._send_rows()
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        self._send_rows()
        if self._wandb:
            self._wandb.close(failed=error is not None)

    @contextmanager
    def watching[T](self, results: Iterator[T], tokens: int) -> Iterator[Iterator[T]]:
        """Pass the updates' results through, timing them and, if wanted, profiling them.

        Each update has `tokens` tokens.
        """

        def counted(timings: Iterator[tuple[T, float]]) -> Iterator[T]:
            for count, (result, seconds) in enumerate(timings):
                if count:  # the first update includes compiling, and says nothing about speed
                    self._since_report.append(seconds / tokens)
                    self._since_row.append(seconds / tokens)
                yield result

        wanted = self._config.operation.profile and self._ctx.rank == 0
        with closing(profiled(timed(results), self._ctx.logs / PROFILE) if wanted else timed(results)) as timings:
            yield counted(timings)

    def stepped(self) -> None:
        """Call this after each update, once its rows are in the run."""
        run, now = self._run, time.monotonic()
        is_evaluated = bool(run.evaluations) and run.evaluations[-1].step == run.step
        ends_row = is_evaluated or run.step == self._config.stop_step or now - self._row_at >= _SECONDS_BETWEEN_ROWS
        if self._since_row and ends_row:
            run.speeds.append(self._speed_of(self._since_row))
            self._since_row, self._row_at = [], now
        if not self._since_report:
            self._reported_at = now
        elif now - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._send_rows()
            self._write_live()
        self._show_progress()

    def saved(self, step: int) -> None:
        """The checkpoint of `step` is committed, so the live rows need only begin there."""
        self._saved_step = step

    def _speed_of(self, seconds: list[float]) -> Speed:
        tokens_per_second = 1 / statistics.fmean(seconds)
        return Speed(self._run.step, tokens_per_second, utilisation_of(self._config, tokens_per_second))

    def _show_progress(self) -> None:
        config, run = self._config, self._run
        loss = {"loss": run.metrics[-1].loss} if run.metrics else {}
        self._ctx.progress(run.step - config.start_step, config.stop_step - config.start_step, **loss, **self._speed)

    def _send_rows(self) -> None:
        if self._since_report:
            speed = vars(self._speed_of(self._since_report))
            self._speed = {name: value for name, value in speed.items() if name != "step" and value is not None}
        self._since_report, self._reported_at = [], time.monotonic()
        if self._wandb:
            self._wandb.log_rows(self._run, after_step=self._reported_step, speed=self._speed)
        self._reported_step = self._run.step

    def _write_live(self) -> None:
        if self._ctx.rank == 0:
            so_far, saved_step = self._run.copy(), self._saved_step
            self._live.start_if_idle(lambda: write_live(so_far, saved_step, self._ctx.logs))
