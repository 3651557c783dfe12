"""Many clients, one sampler.

Everything here runs in the server's event loop, but for the sampler's steps, which have a thread of their own. Work
is added and dropped between two steps, so nothing needs a lock.
"""

from __future__ import annotations

import asyncio
import functools
import logging
from collections import deque
from collections.abc import AsyncIterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin.errors import MarinError
from marin.generate.requests import Completion, Request
from marin.generate.serving.protocol import ApiError

if TYPE_CHECKING:
    from marin.generate.sampler import Sampler
    from marin.generate.text_model import TextModel

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Progress:
    """A choice as it stood after a step. The sampler may since have added to the lists of `completion`."""

    index: int
    completion: Completion
    tokens: int
    text: str
    finish: str | None


class Job:
    """The choices of one request."""

    def __init__(self, requests: Sequence[Request]) -> None:
        self.waiting = deque(enumerate(requests))
        self.dropped = False
        self._unfinished = len(requests)
        self._news: dict[int, Progress] = {}  # only the latest of each choice, so a slow reader costs no memory
        self._error: ApiError | None = None
        self._changed = asyncio.Event()

    def report(self, progress: Progress) -> None:
        self._news[progress.index] = progress
        self._changed.set()

    def fail(self, error: ApiError) -> None:
        self._error = error
        self._changed.set()

    async def updates(self) -> AsyncIterator[Progress]:
        """Each choice whenever it has moved, until all have finished."""
        while self._unfinished:
            await self._changed.wait()
            self._changed.clear()
            if self._error:
                raise self._error
            news, self._news = self._news, {}
            for progress in news.values():
                self._unfinished -= progress.finish is not None
                yield progress


class Batcher:
    """Keeps the sampler's slots full. Waiting requests take turns, so one with many choices holds up no other."""

    def __init__(self, model: TextModel, slots: int | None, queue: int) -> None:
        self._model, self.slots, self.queue = model, slots or 0, queue
        self._sampler.run([Request([model.bos_id] * 2, max_tokens=1)])  # compiles before any client waits
        self.slots = self._sampler.slots
        self._queued: deque[Job] = deque()
        self._running: dict[int, tuple[Job, int, Completion]] = {}  # by the completion's id()
        self._thread = ThreadPoolExecutor(1, "sampler")
        self._driver: asyncio.Task[None] | None = None
        self._stopped: ApiError | None = None

    @functools.cached_property
    def _sampler(self) -> Sampler:
        return self._model.sampler(self.slots or None)

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def waiting(self) -> int:
        return sum(len(job.waiting) for job in self._queued)

    def submit(self, requests: Sequence[Request]) -> Job:
        if self._stopped:
            raise self._stopped
        if len(requests) > (most := self.slots + self.queue):
            raise ApiError(f"The request is for {len(requests)} choices, and this server holds {most}. Split it.")
        if self.running + self.waiting + len(requests) > most:
            message = f"The server is busy: its queue holds {self.queue:,} choices. Try again, or raise --queue."
            raise ApiError(message, 429, code="queue_full")
        self._queued.append(job := Job(requests))
        if self._driver is None or self._driver.done():
            self._driver = asyncio.create_task(self._drive())
        return job

    def drop(self, job: Job) -> None:
        """Gives up what is left of a job: its place in the queue at once, and its slots after the current step."""
        job.dropped = True
        if job in self._queued:
            self._queued.remove(job)

    def stop(self) -> None:
        self._stopped = ApiError("The server is shutting down.", 503)
        self._fail_all(self._stopped)

    def _fail_all(self, error: ApiError) -> None:
        for job in [*self._queued, *(job for job, _, _ in self._running.values())]:
            job.fail(error)
            self.drop(job)

    async def _drive(self) -> None:
        while self._running or self._queued:
            try:
                await self._step()
            except Exception as error:
                logger.error("The sampler failed: %s", error, exc_info=not isinstance(error, MarinError))
                cause = error if isinstance(error, MarinError) else "The server's log has the cause."
                self._fail_all(ApiError(f"The model failed. {cause}", 500))
                self._running.clear()
                vars(self).pop("_sampler", None)  # the step may have consumed its cache, so the next gets a new one

    async def _step(self) -> None:
        for key, (job, _, completion) in list(self._running.items()):
            if job.dropped:
                self._sampler.cancel(completion)
                del self._running[key]
        while self._queued and self.running < self.slots:
            self._start_next()
        if not self._running:
            return
        for completion in await asyncio.get_running_loop().run_in_executor(self._thread, self._sampler.step):
            job, index, _ = self._running[id(completion)]
            job.report(Progress(index, completion, len(completion.ids), completion.text, completion.finish))
            if completion.finish:
                del self._running[id(completion)]

    def _start_next(self) -> None:
        sampler, job = self._sampler, self._queued.popleft()
        index, request = job.waiting.popleft()
        try:
            completion = sampler.submit(request)
        except MarinError as error:
            job.fail(ApiError(str(error)))
            return
        self._running[id(completion)] = job, index, completion
        if job.waiting:
            self._queued.append(job)
