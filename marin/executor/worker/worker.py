"""Running one attempt in this process."""

from __future__ import annotations

import contextlib
import inspect
import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.records import Status
from marin.executor.store.storage import rely_on
from marin.executor.worker import logs, scratch
from marin.executor.worker.context import Context, Rank, ShardRunner
from marin.executor.worker.inputs import InputWatch
from marin.executor.worker.job import Ending, Job
from marin.executor.worker.lease import claim
from marin.executor.worker.parts import Parts
from marin.executor.worker.progress import Progress
from marin.executor.worker.shipping import loaded_code
from marin.executor.worker.stopping import Lost, Preempted, Signals, Stopped

# Gives the step's function and config. It may import the user's modules, and so may fail like the step itself.
type Unpack = Callable[[], tuple[Callable[[Any, Context], object], Any]]

_INTERRUPTED = "its driver was interrupted"
STOP_CAUSES = {"lost": "its attempt was ended from outside", "cancelled": "it was cancelled"}


def run_attempt(job: Job, unpack: Unpack, run_shards: ShardRunner, *, in_driver: bool) -> None:
    """Claim the job's attempt and see it through. What came of it is in the store."""
    rely_on(job.places)
    lease = claim(job)
    if lease is None:
        return
    call = Call(job, Rank(), run_shards, may_exit=not in_driver)

    def beat_fields() -> dict[str, Any]:
        # In the driver, a step that stands still is more likely at a breakpoint.
        if job.watchdog and not in_driver and call.is_stalled(job.watchdog):
            lease.attempt.close("lost", stalled_cause(job.watchdog))  # the next heartbeat then stops it
        return call.progress.beat_fields()

    lease.keep_alive(beat_fields, call.signals.stop)
    ending = call.run(lease.attempt, unpack)
    try:
        lease.end(ending)
    except outages.Outage:
        if not (call.signals.terminated or ending.status == "interrupted"):
            raise  # else the next launch finds that this process has gone
    if call.signals.terminated:
        signal.raise_signal(signal.SIGTERM)  # now for the handler that we held it back from
    if ending.status == "interrupted" and in_driver:
        raise KeyboardInterrupt


def close_interrupted(job: Job) -> bool:
    """End the attempt that this job is running, if there is one."""
    with contextlib.suppress(outages.Outage):  # the next launch finds that its process has gone
        last = Entry(job.prefix, job.name, job.key).last
        if last and last.end is None and last.start.launch == job.launch:
            return last.close("interrupted", _INTERRUPTED)
    return False


def stalled_cause(seconds: float) -> str:
    return f"it made no progress for {seconds:g} seconds"


class Call:
    """One call of a step's function. Other threads may read its progress and send it signals."""

    def __init__(self, job: Job, rank: Rank, run_shards: ShardRunner, *, may_exit: bool) -> None:
        self.progress = Progress()
        self.signals = Signals(may_exit=may_exit)
        self._job = job
        self._rank = rank
        self._run_shards = run_shards

    def is_stalled(self, seconds: float) -> bool:
        return self.signals.is_listening and self.progress.seconds_stalled > seconds

    def run(self, attempt: Attempt, unpack: Unpack) -> Ending:
        stream = f"rank-{self._rank.rank}" if self._rank.rank else "step"
        with contextlib.ExitStack() as cleanup:
            try:
                cleanup.enter_context(logs.capture(attempt.logs_url, stream))
                cleanup.enter_context(outages.announcing(print))
                cleanup.enter_context(contextlib.chdir(os.getcwd()))  # this process will run other steps
                with self.signals.listening():
                    return self._call(attempt, unpack, cleanup)
            except BaseException as error:
                ending = self._ending_for(error)
                with contextlib.suppress(OSError):
                    print(ending.traceback or f"Stopped: {ending.error}", file=sys.stderr)
                return ending

    def _call(self, attempt: Attempt, unpack: Unpack, cleanup: contextlib.ExitStack) -> Ending:
        leader = self._rank.rank == 0
        inputs = InputWatch(self._job, attempt) if leader else None
        scratch.remove_abandoned(again=self._job.number > 1)
        fn, config = unpack()
        self._job.code_check.verify_constants()
        parts = Parts(attempt, leader=leader)
        ctx = Context(
            self._job, attempt, self._rank, parts, inputs, self.progress, self.signals, self._run_shards, cleanup
        )
        returned = fn(config, ctx)
        if inspect.iscoroutine(returned) or inspect.isgenerator(returned) or inspect.isasyncgen(returned):
            raise MarinError("The step's function is async or a generator, so its body never ran. Use a plain def.")
        self.signals.raise_if_stopped()
        if inputs:
            inputs.finish()
        loaded = loaded_code() if self._job.code_check.has_user_code else {}
        return Ending("done", warnings=tuple(ctx.warnings), pruned=frozenset(parts.pruned), loaded=loaded)

    def _ending_for(self, error: BaseException) -> Ending:
        if self.signals.terminated:
            return Ending("lost", "its worker was terminated")
        if stopped := self.signals.stopped or (error.status if isinstance(error, Stopped) else None):
            return Ending(stopped, STOP_CAUSES[stopped])
        if isinstance(error, KeyboardInterrupt):
            return Ending("interrupted", _INTERRUPTED)
        if isinstance(error, Preempted):
            return Ending("preempted", str(error) or "it saved and gave way after a notice of preemption")
        status: Status = "lost" if isinstance(error, Lost) else "failed"
        return Ending(status, describe(error), "".join(traceback.format_exception(error)))


def describe(error: BaseException) -> str:
    if isinstance(error, SystemExit):
        return f"The step exited with status {error.code or 0} instead of returning."
    return str(error) if isinstance(error, MarinError | Lost) else f"{type(error).__name__}: {error}"
