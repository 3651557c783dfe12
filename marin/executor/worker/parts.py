"""Committing and pruning the parts of a running attempt."""

from __future__ import annotations

import contextlib
import time
from collections import Counter
from collections.abc import Mapping

from marin.basics.outages import Outage
from marin.errors import MarinError
from marin.executor.step import check_part_name
from marin.executor.store import records
from marin.executor.store.content import Manifest, digest_of
from marin.executor.store.entry import PART_SUFFIX, Attempt, Entry
from marin.executor.store.records import PartRecord
from marin.executor.store.storage import storage_for
from marin.executor.worker.stopping import Stopped


class Parts:
    """In a gang every rank keeps this view, in step with the others, and only the leader writes."""

    def __init__(self, attempt: Attempt, *, leader: bool) -> None:
        self._attempt = attempt
        self._entry = attempt.entry
        self._leader = leader
        self._tries: Counter[str] = Counter()
        self._commits = 0
        self.committed: dict[str, PartRecord] = (
            attempt.load_parts(attempt.start.adopted.values()) if attempt.start.adopted else {}
        )
        self.pruned: dict[str, PartRecord] = {}  # no longer in the result, but not yet deleted

    def url(self, folder: str) -> str:
        return f"{self._entry.url}/{folder}"

    def begin(self, name: str) -> str:
        """A new folder for each try, because the worker of an earlier try may still be writing."""
        check_part_name(name)
        if name in self.committed or name in self.pruned:
            raise MarinError(f"The part {name} is already committed, and cannot change. Skip those in ctx.parts.")
        self._tries[name] += 1
        return f"{self._attempt.number}.parts/{name}" + (f"~{self._tries[name]}" if self._tries[name] > 1 else "")

    def abandon(self, folder: str) -> None:
        if self._leader:
            with contextlib.suppress(OSError, Outage):
                storage_for(self._entry.url).delete(self.url(folder))

    def commit(self, finished: Mapping[str, tuple[str, Manifest]]) -> None:
        """Commit each name's folder and manifest. Raises `Stopped` if the attempt has been superseded."""
        parts = [
            PartRecord(name, folder, digest_of(files), files, self._attempt.number, order, time.time())
            for order, (name, (folder, files)) in enumerate(finished.items(), self._commits)
        ]
        self._commits += len(parts)
        if self._leader:
            storage_for(self._entry.url).map(lambda part: records.create(_record_url(self._entry, part), part), parts)
            self._require_lease()
        self.committed |= {part.name: part for part in parts}
        self._delete_pruned()

    def _require_lease(self) -> None:
        if f"{self._attempt.number}.end.json" in self._entry.reread().names:
            raise Stopped("lost")

    def prune(self, name: str) -> bool:
        if name not in self.committed:
            raise MarinError(f"Cannot prune the part {name}: it is not in ctx.parts.")
        if name in self._entry.reread().held_parts:
            return False
        self.pruned[name] = self.committed.pop(name)
        self._delete_pruned()
        return True

    def _delete_pruned(self) -> None:
        """A successor lists parts after it has ended this attempt, so it sees any that was committed before our last
        look for that end. Only a part older than such a one is safe to delete. The rest go once we have published."""
        if not self.pruned:
            return
        newest = max(((part.attempt, part.order) for part in self.committed.values()), default=(0, 0))
        if newest[0] != self._attempt.number:
            return
        for name, part in list(self.pruned.items()):
            if (part.attempt, part.order) < newest:
                if self._leader:
                    self._require_lease()
                if not self._leader or delete_part(self._entry, part):
                    del self.pruned[name]
                else:
                    self.committed = {name: self.pruned.pop(name)} | self.committed


def delete_part(entry: Entry, part: PartRecord) -> bool:
    """Unless a launch holds it. A launch holds and then looks for the record; we do the reverse, so one of us sees."""
    storage, record = storage_for(entry.url), _record_url(entry, part)
    if part.name in entry.reread().held_parts:
        return False
    storage.delete(record)
    if part.name in entry.reread().held_parts:
        records.create(record, part)
        return False
    storage.delete(f"{entry.url}/{part.folder}")
    return True


def _record_url(entry: Entry, part: PartRecord) -> str:
    return f"{entry.url}/{part.attempt}.parts/{part.name}{PART_SUFFIX}"
