"""Work for a page that may outlast its visit. The page shows what is ready, and asks again when it updates itself."""

import concurrent.futures
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import cachetools

from data_browser.tables.table import Table

_MOST_REMEMBERED, _REMEMBERED_SECONDS = 1000, 600


class Errands[T: Table, R]:
    """Finds something out about documents, several at a time. `work` gives a result for each number."""

    def __init__(self, work: Callable[[T, list[int]], Iterable[tuple[int, R]]], at_once: int) -> None:
        self._work, self._pool, self._lock = work, ThreadPoolExecutor(at_once), threading.Lock()
        self._jobs: cachetools.TTLCache = cachetools.TTLCache(_MOST_REMEMBERED, _REMEMBERED_SECONDS)

    def results[K](self, groups: Iterable[tuple[T, Mapping[K, int]]], deadline: float) -> dict[K, R | None]:
        """By the caller's names for the documents, each one's result. It is None if not ready by the `deadline`."""
        jobs: dict[K, tuple[int, Future[dict[int, R]]]] = {}
        for table, numbers in groups:
            started = self._start(table, list(numbers.values()))
            jobs |= {name: (number, started[number]) for name, number in numbers.items()}
        done = concurrent.futures.wait([job for _, job in jobs.values()], max(deadline - time.monotonic(), 0)).done
        return {name: job.result()[number] if job in done else None for name, (number, job) in jobs.items()}

    def _start(self, table: T, numbers: Sequence[int]) -> dict[int, Future[dict[int, R]]]:
        with self._lock:
            jobs = {number: self._jobs.get((table.identity, number)) for number in numbers}
            if missing := [number for number, job in jobs.items() if job is None]:
                job = self._pool.submit(lambda: dict(self._work(table, missing)))
                self._jobs.update({(table.identity, number): job for number in missing})
            return {number: known or job for number, known in jobs.items()}
