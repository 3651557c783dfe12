"""Committing and pruning the parts of a running attempt. A step may have millions, so no call looks at them all."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
import time
import weakref
from collections import OrderedDict
from collections.abc import Collection, Iterable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from marin.basics.outages import Outage
from marin.errors import MarinError
from marin.executor.step import check_part_name
from marin.executor.store import records
from marin.executor.store.content import Manifest, digest_of
from marin.executor.store.entry import PART_SUFFIX, Attempt, Entry
from marin.executor.store.records import PartRecord
from marin.executor.store.storage import storage_for, to_path
from marin.executor.worker.stopping import Stopped

if TYPE_CHECKING:
    from upath import UPath

_BATCH = 1000  # parts that are read or deleted together
_HOLDS_FRESH_SECONDS = 1.0


class Parts:
    """One attempt's view of its parts. In a gang every rank keeps one, and only the leader's writes to the store."""

    def __init__(self, attempt: Attempt, *, leader: bool) -> None:
        self._attempt = attempt
        self._entry = attempt.entry
        self._leader = leader
        self._lock = threading.RLock()  # training commits from a thread of its own
        self._tries: dict[str, int] = {}
        self._commits = 0
        self._mapped: set[str] = set()
        self._views: weakref.WeakValueDictionary[int, PartFolders] = weakref.WeakValueDictionary()
        self._listed_at = -math.inf
        self.held = attempt.entry.held_parts  # as of the last listing
        # Records are kept encoded, in a third of the memory. The oldest part is first.
        self.committed: OrderedDict[str, bytes] = OrderedDict()
        self.pruned: dict[str, bytes] = {}  # no longer in the result, but not yet deleted
        for batch in itertools.batched(attempt.start.adopted.values(), _BATCH):
            self.committed.update((name, records.encode(part)) for name, part in attempt.load_parts(batch).items())

    def url(self, folder: str) -> str:
        return f"{self._entry.url}/{folder}"

    def folders(self) -> PartFolders:
        with self._lock:
            view = PartFolders(self._entry.url, self.committed)
            self._views[id(view)] = view
        return view

    def _before_change(self) -> None:
        """Leave the views that the step still holds with the parts as they were."""
        if self._views:
            self.committed = self.committed.copy()
            self._views.clear()

    def missing(self, names: Collection[str]) -> list[str]:
        """For `map_parts`: those of its parts that are still to be made."""
        self._mapped.update(names)
        return [name for name in names if name not in self.committed]

    def begin(self, name: str) -> str:
        """The folder to write a part in.

        Each try gets a new one, since the worker of an earlier try may still be writing.
        """
        check_part_name(name)
        if name in self.pruned and self._can_delete(name):
            self._delete([name])
        if name in self.committed or name in self.pruned:
            raise MarinError(f"The part {name} is already committed, and cannot change. Skip those in ctx.parts.")
        tries = self._tries[name] = self._tries.get(name, 0) + 1
        return f"{self._attempt.number}.parts/{name}" + (f"~{tries}" if tries > 1 else "")

    def abandon(self, folder: str) -> None:
        if self._leader:
            with contextlib.suppress(OSError, Outage):
                storage_for(self._entry.url).delete(self.url(folder))

    def commit(self, finished: Mapping[str, tuple[str, Manifest]], unchecked: str | None) -> None:
        """Commit each name's folder and manifest. Raises `Stopped` if the attempt has been superseded."""
        parts = [
            PartRecord(name, folder, digest_of(files), files, self._attempt.number, order, time.time(), unchecked)
            for order, (name, (folder, files)) in enumerate(finished.items(), self._commits)
        ]
        self._commits += len(parts)
        if self._leader:
            storage_for(self._entry.url).map(lambda part: records.create(_record_url(self._entry, part), part), parts)
            self._require_lease()
        with self._lock:
            self._before_change()
            self.committed.update((part.name, records.encode(part)) for part in parts)
        for name in finished:
            if self._tries.get(name) == 1:  # no other worker has had its folder, so there is nothing to remember
                del self._tries[name]
        self._delete(list(self.pruned))

    def _require_lease(self) -> None:
        if f"{self._attempt.number}.end.json" in self._list_entry().names:
            raise Stopped("lost")

    def _list_entry(self) -> Entry:
        entry = self._entry.reread()
        self.held, self._listed_at = entry.held_parts, time.monotonic()
        return entry

    def prune(self, name: str) -> bool:
        """Drop a part from the result, unless another step consumes it.

        One from `map_parts` stays in the store until the next commit or the end, so that after a kill it is not made
        again.
        """
        if name not in self.committed:
            raise MarinError(f"Cannot prune the part {name}: it is not in ctx.parts.")
        deferred = name in self._mapped
        if not deferred or time.monotonic() - self._listed_at > _HOLDS_FRESH_SECONDS:
            self._list_entry()
        if name in self.held:
            return False
        with self._lock:
            self._before_change()
            self.pruned[name] = self.committed.pop(name)
        if not deferred and self._can_delete(name):
            self._delete([name])
        return True

    def _can_delete(self, name: str) -> bool:
        """Whether this attempt has committed a newer part, which a successor can resume from in this one's place.

        A successor lists parts after it has ended this attempt, so it sees any that was committed before our last look
        for that end.
        """
        if not self.committed:
            return False
        part, newest = _decode(self.pruned[name]), _decode(next(reversed(self.committed.values())))
        return newest.attempt == self._attempt.number and (part.attempt, part.order) < (newest.attempt, newest.order)

    def _delete(self, names: list[str]) -> None:
        for batch in itertools.batched(names, _BATCH):
            held: set[str] = set()
            if self._leader:
                self._require_lease()
                held = delete_parts(self._entry, [_decode(self.pruned[name]) for name in batch])
            with self._lock:
                for name in batch:
                    record = self.pruned.pop(name)
                    if name in held:
                        self._before_change()
                        self.committed[name] = record
                        self.committed.move_to_end(name, last=False)


class PartFolders(MutableMapping[str, "UPath"]):
    """`ctx.parts`: behaves as a new dict of folders, but makes a path only when it is asked for."""

    def __init__(self, url: str, parts: Mapping[str, bytes]) -> None:
        self._url = url
        self._items: Any = parts  # shared with `Parts` until this mapping is changed
        self._shared = True

    def __getitem__(self, name: str) -> UPath:
        item = self._items[name]
        return to_path(f"{self._url}/{_decode(item).folder}") if isinstance(item, bytes) else item

    def __contains__(self, name: object) -> bool:
        return name in self._items

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[str]:
        yield from self._items  # as a generator, it keeps this view alive

    def __reversed__(self) -> Iterator[str]:
        yield from reversed(self._items)

    def __setitem__(self, name: str, folder: UPath) -> None:
        self._own_items()[name] = folder

    def __delitem__(self, name: str) -> None:
        del self._own_items()[name]

    def _own_items(self) -> dict:
        if self._shared:
            self._items, self._shared = dict(self._items), False
        return self._items

    def copy(self) -> dict[str, UPath]:
        return {name: self[name] for name in self}

    def keys(self) -> Any:
        return dict.fromkeys(self._items).keys()

    def values(self) -> Any:
        return self.copy().values()

    def items(self) -> Any:
        return self.copy().items()

    def popitem(self) -> tuple[str, UPath]:
        name = next(reversed(self), "")
        return name, self.pop(name)

    def __or__(self, other: Mapping) -> dict:
        return {**self, **other}

    def __ror__(self, other: Mapping) -> dict:
        return {**other, **self}

    def __reduce__(self) -> tuple:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return repr(self.copy())


def delete_parts(entry: Entry, parts: Iterable[PartRecord]) -> set[str]:
    """Delete these, but for those that a launch holds, whose names are returned.

    A launch creates its hold and then looks for the record. We do the reverse, so one of the two sees the other.
    """
    storage, held = storage_for(entry.url), entry.reread().held_parts
    free = [part for part in parts if part.name not in held]
    storage.map(storage.delete_file, [_record_url(entry, part) for part in free])
    held |= entry.reread().held_parts
    for part in free:
        if part.name in held:
            records.create(_record_url(entry, part), part)
    storage.map(storage.delete, [f"{entry.url}/{part.folder}" for part in free if part.name not in held])
    return held


def _decode(record: bytes) -> PartRecord:
    return records.decode(PartRecord, "of a part", record)


def _record_url(entry: Entry, part: PartRecord) -> str:
    return f"{entry.url}/{part.attempt}.parts/{part.name}{PART_SUFFIX}"
