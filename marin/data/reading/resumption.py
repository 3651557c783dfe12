"""Resuming the read of a pinned source after one of its files was repaired, as an error about a bad record asks.

Parts are known by their number, and a file of another size moves the later ones. So the parts before the first repaired
file are kept, and the rest are made under new names. The step prunes the old ones when it ends.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from upath import UPath

from marin import Context
from marin.data.reading.pieces import FilePiece
from marin.data.stored.shards import Json, map_shards


class Resumption:
    def __init__(self, ctx: Context, files: list[UPath], repairs: Mapping[UPath, Any]) -> None:
        self.ctx = ctx
        self._repairs = {file: repairs[file] for file in files if file in repairs} if repairs else {}
        self._later = set(itertools.dropwhile(lambda file: file not in repairs, files)) if repairs else set()
        if self._repairs:
            first = next(iter(self._repairs)).name
            ctx.warn(f"{first} has changed since this run began, so the source was read again from that file on.")

    def first_size(self, piece: FilePiece) -> int:
        return self._repairs[piece.original].first_size if piece.original in self._repairs else piece.size

    def before_repairs(self, tasks: Sequence[Sequence[FilePiece]]) -> int:
        """How many of these tasks read only files that come before the first repaired one."""
        return sum(task[-1].original not in self._later for task in tasks)

    def map_shards[T](
        self, fn: Callable[[T, UPath], Json], tasks: Sequence[T], stage: str, at_once: int | None, *, same: int
    ) -> Iterator[tuple[str, Json]]:
        """If there were repairs, only the first `same` tasks are what they were in earlier attempts."""
        if not self._repairs:
            return map_shards(self.ctx, fn, tasks, stage, at_once)
        state = repr([(str(file), *repair) for file, repair in self._repairs.items()])
        renamed, same = f"{stage}-{hashlib.sha256(state.encode()).hexdigest()[:8]}", max(same, 0)
        kept = map_shards(self.ctx, fn, tasks[:same], stage, at_once)
        return itertools.chain(kept, map_shards(self.ctx, fn, tasks[same:], renamed, at_once))
