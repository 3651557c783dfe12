"""What the scheduler asks of a back end, and the simplest one."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

from marin.executor.step import Resources
from marin.executor.worker.context import run_shards_here
from marin.executor.worker.job import Job
from marin.executor.worker.worker import describe, run_attempt


@dataclass(frozen=True)
class Report:
    """A job is over. What came of its attempt is in the store, unless one of these kept it from being written."""

    job: Job
    crash: str | None = None  # its process died
    error: str | None = None  # the executor's own code raised


class Backend(Protocol):
    def shortfall(self, needs: Resources) -> str | None:
        """What the cluster lacks and will never have, for a step with these needs."""

    def has_room(self, needs: Resources) -> bool: ...

    def submit(self, job: Job, fn: Callable, config: Any) -> None: ...

    def wait(self, seconds: float) -> list[Report]: ...

    def interrupt(self) -> list[Job]:
        """Stop the jobs that end with this driver. Returns those that go on without it."""


class InlineBackend:
    """Runs one step at a time in the driver, whatever resources it declares."""

    def __init__(self, after_step: Callable[[], None] = lambda: None) -> None:
        self._after_step = after_step
        self._submitted: tuple[Job, Callable, Any] | None = None

    def shortfall(self, needs: Resources) -> str | None:
        return None

    def has_room(self, needs: Resources) -> bool:
        return self._submitted is None

    def submit(self, job: Job, fn: Callable, config: Any) -> None:
        self._submitted = job, fn, config

    def wait(self, seconds: float) -> list[Report]:
        if self._submitted is None:
            time.sleep(seconds)
            return []
        (job, fn, config), self._submitted = self._submitted, None
        try:
            run_attempt(job, lambda: (fn, config), run_shards_here, in_driver=True)
        except Exception as error:
            return [Report(job, error=describe(error))]
        finally:
            self._after_step()
        return [Report(job)]

    def interrupt(self) -> list[Job]:
        return []
