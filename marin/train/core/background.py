"""Requests to the store that training must not wait for."""

import itertools
import logging
import threading
from collections import deque
from collections.abc import Callable, Iterator

logger = logging.getLogger(__name__)


def pauses() -> Iterator[float]:
    """The seconds to leave between looks at work in the background: few while it may be quick, and one at most."""
    return (min(0.005 * count, 1.0) for count in itertools.count(1))


class Errand:
    """Runs one task at a time on a thread. During a bucket's outage tasks are skipped, and a failure is only logged."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._thread: threading.Thread | None = None

    def start_if_idle(self, task: Callable[[], None]) -> None:
        if self._thread is None or not self._thread.is_alive():
            self._thread = threading.Thread(target=self._attempt, args=(task,), daemon=True)
            self._thread.start()

    def _attempt(self, task: Callable[[], None]) -> None:
        try:
            task()
        except Exception:
            logger.warning("Could not %s. Training goes on.", self._what, exc_info=True)


class Backlog:
    """Runs every task in order, behind its caller. Once one fails the rest are dropped, and the caller gets its error.

    The threads are daemons, unlike a `ThreadPoolExecutor`'s, so that Ctrl-C need not wait for a bucket that is down.
    """

    def __init__(self) -> None:
        self.given_up = threading.Event()  # a task that waits for long should watch this
        self._threads: deque[threading.Thread] = deque()
        self._error: BaseException | None = None

    def add(self, task: Callable[[], None]) -> None:
        before = self._threads[-1] if self._threads else None
        self._threads.append(threading.Thread(target=self._attempt, args=(task, before), daemon=True))
        self._threads[-1].start()

    def unfinished(self) -> int:
        """How many tasks are running or waiting. It raises the error of one that has failed."""
        while self._threads and not self._threads[0].is_alive():
            self._threads.popleft()
        if self._error:
            raise self._error
        return len(self._threads)

    def give_up(self, after_seconds: float) -> None:
        """Start no further task, once the present ones have ended or that time has passed."""
        if self._threads:
            self._threads[-1].join(after_seconds)
        self.given_up.set()

    def _attempt(self, task: Callable[[], None], before: threading.Thread | None) -> None:
        if before:
            before.join()
        try:
            if not (self._error or self.given_up.is_set()):
                task()
        except BaseException as error:  # a step that was cancelled learns it from one that is no Exception
            self._error = error
