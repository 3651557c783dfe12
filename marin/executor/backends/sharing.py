"""`ctx.map_parts` in a gang: the ranks share the parts out, through a board that the supervisor keeps."""

from __future__ import annotations

import hashlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from marin.errors import MarinError
from marin.executor.step import Resources
from marin.executor.store.content import Manifest
from marin.executor.worker.context import Finished, ShardFunction, fill_part
from marin.executor.worker.job import Job
from marin.executor.worker.parts import Parts
from marin.executor.worker.worker import describe

_POLL_SECONDS, _POLLS_A_SECOND = 0.2, 100  # of one idle rank, and at most of a whole gang
_RESERVED_SECONDS = 20.0  # for how long a rank's first part waits for it. A step may call `map_parts` on rank 0 alone

type _Made = tuple[str, str, Manifest]  # a part's name, folder and files


@dataclass(frozen=True)
class BoardVisit:
    """A rank's message to the board: the part that it has just made, or its error."""

    call: str  # equal for the ranks that map the same names
    count: int
    rank: int
    seen: int  # how many finished parts it has heard of
    made: _Made | None = None
    error: str | None = None
    at_once: int | None = None


@dataclass
class _Call:
    reserved: dict[int, int]  # rank -> the index of its first part
    free: deque[int]
    opened: float = field(default_factory=time.monotonic)
    taken: int = 0
    made: list[_Made] = field(default_factory=list)
    error: str | None = None
    led: bool = False  # whether rank 0, which commits, has taken part


class Board:
    """Hands each part to one rank, as the ranks become free, and tells every rank what the others have made."""

    def __init__(self, ranks: int) -> None:
        self.ended: set[int] = set()  # the ranks whose function has returned
        self._ranks = ranks
        self._calls: dict[str, _Call] = {}
        self._lock = threading.Lock()

    def visit(self, visit: BoardVisit) -> tuple[int | None, list[_Made], str | None]:
        """The index of the rank's next part if there is one, the parts that are new to it, and any rank's error."""
        with self._lock:
            if visit.call not in self._calls:
                first = min(self._ranks, visit.count)
                self._calls[visit.call] = _Call({rank: rank for rank in range(first)}, deque(range(first, visit.count)))
            call = self._calls[visit.call]
            call.made += [visit.made] if visit.made else []
            call.error = call.error or visit.error
            call.led = call.led or visit.rank == 0
            overdue = time.monotonic() - call.opened > _RESERVED_SECONDS
            for rank in [rank for rank in call.reserved if rank != visit.rank and (overdue or rank in self.ended)]:
                call.free.append(call.reserved.pop(rank))
            index = None
            if call.taken - len(call.made) < (visit.at_once or self._ranks):
                index = call.reserved.pop(visit.rank, None)
                index = call.free.popleft() if index is None and call.free else index
                call.taken += index is not None
            return index, call.made[visit.seen :], call.error

    def uncommitted(self) -> list[str]:
        """The parts that other ranks have made in calls that rank 0 never joined."""
        with self._lock:
            return [name for call in self._calls.values() if not call.led for name, _, _ in call.made]


class SharedShards:
    """A rank's `ShardRunner`. It yields the parts of every rank, so rank 0 commits them and `ctx.parts` is whole."""

    def __init__(self, rank: int, visit: Callable[[BoardVisit], Any]) -> None:
        self._rank = rank
        self._visit = visit
        self._calls: dict[bytes, int] = {}

    def __call__(
        self, job: Job, parts: Parts, fn: ShardFunction, arguments: Mapping[str, Any], _: Resources, at_once: int | None
    ) -> Iterator[Finished]:
        names = sorted(arguments)
        digest = hashlib.sha256("/".join(names).encode()).digest()
        self._calls[digest] = self._calls.get(digest, 0) + 1  # the same names come again if they were pruned
        call, seen, made = f"{digest.hex()}-{self._calls[digest]}", 0, None
        while seen < len(names):
            index, news, error = self._visit(BoardVisit(call, len(names), self._rank, seen, made, None, at_once))
            seen, made = seen + len(news), None
            if news:
                yield {name: (folder, files) for name, folder, files in news}
            if error:
                raise MarinError(error)
            if index is None:
                time.sleep(max(_POLL_SECONDS, job.resources.nodes / _POLLS_A_SECOND) * (seen < len(names)))
                continue
            name = names[index]
            try:
                folder = parts.begin(name)
                made = name, folder, fill_part(fn, arguments[name], parts.url(folder))
            except Exception as problem:
                error = f"The part {name} failed on rank {self._rank}: {describe(problem)}"
                self._visit(BoardVisit(call, len(names), self._rank, seen, None, error))
                raise
