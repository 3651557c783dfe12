"""Deletes the data of results that nothing needs. Their records stay, so plans can still explain and rebuild them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from marin.errors import MarinError
from marin.executor.store import records
from marin.executor.store.content import Manifest
from marin.executor.store.entry import COSTLY_GPU_HOURS, PART_SUFFIX, Attempt, Entry
from marin.executor.store.processes import has_died, this_process
from marin.executor.store.storage import is_local, storage_for
from marin.executor.store.store import Store
from marin.executor.upkeep.catalog import all_entries, find_all, label_of
from marin.executor.upkeep.needs import DAY, Need, Place, find_needs

DEFAULT_KEEP_DAYS = 7.0


@dataclass
class GcVerdict:
    """What `gc` will do with one key's data, and why."""

    entry: Entry
    reason: str
    through: int = 0  # the data of attempts 1 to `through` goes; with 0, nothing does
    awaits_name: bool = False  # it would go if it were not costly
    named: bool = False  # the user named it with --costly, but it is still needed
    files: dict[str, int] = field(default_factory=dict)  # what goes: URL -> size


def preview(store: Store, keep_days: float = DEFAULT_KEEP_DAYS, costly: Sequence[str] = ()) -> list[GcVerdict]:
    """A verdict on every key that still has data. `costly` names the costly runs that may go. Writes nothing."""
    return _preview(store, keep_days, _named_runs(store, keep_days, costly))


def _preview(store: Store, keep_days: float, named: Collection[Place]) -> list[GcVerdict]:
    verdicts = _judge(store, keep_days, named, {})
    doomed = [verdict for verdict in verdicts if verdict.through]
    for verdict, files in zip(doomed, store.storage.map(_files_to_delete, doomed), strict=True):
        verdict.files = files
    return [verdict for verdict in verdicts if verdict.files or not verdict.entry.attempts[-1].gone]


def collect(store: Store, keep_days: float = DEFAULT_KEEP_DAYS, costly: Sequence[str] = ()) -> list[GcVerdict]:
    """Delete what `preview` would: mark it, judge it again, and delete what is still not needed.

    A launch records its keys and then looks for marks, so if one starts meanwhile, either it or we see the other.
    """
    with _only_collector(store):
        named = _named_runs(store, keep_days, costly)
        verdicts = _preview(store, keep_days, named)
        doomed = [verdict for verdict in verdicts if verdict.through]
        # For each key that gets a new mark, how many of its attempts had been deleted before.
        marked = {v.entry.place: v.entry.gone_through for v in doomed if v.through > v.entry.gone_through}
        second_look: dict[Place, GcVerdict] = {}
        try:
            store.storage.map(lambda verdict: verdict.entry.mark_gone(verdict.through), doomed)
            second_look = {verdict.entry.place: verdict for verdict in _judge(store, keep_days, named, marked)}
        finally:
            for verdict in doomed:
                again = second_look.get(verdict.entry.place)
                if again is None or again.through < verdict.through:
                    if verdict.entry.place in marked:
                        verdict.entry.withdraw_mark(verdict.through)
                    verdict.through, verdict.files, verdict.reason = 0, {}, again.reason if again else verdict.reason
        for verdict in doomed:
            _delete(verdict)
    return verdicts


def _named_runs(store: Store, keep_days: float, targets: Sequence[str]) -> set[Place]:
    if not targets:
        return set()
    waiting = {verdict.entry.place for verdict in _judge(store, keep_days, set(), {}) if verdict.awaits_name}
    named = set()
    for target in targets:
        places = [entry.place for entry in find_all(store, target)]
        places = places if len(places) == 1 else [place for place in places if place in waiting]
        if len(places) > 1:
            choices = ", ".join(label_of(*place) for place in places)
            raise MarinError(f"{target} could be any of these costly runs: {choices}. Name each one that may go.")
        named.update(places)
    return named


def _judge(store: Store, keep_days: float, named: Collection[Place], marked: Mapping[Place, int]) -> list[GcVerdict]:
    entries = {entry.place: entry for entry in all_entries(store)}
    for place in marked.keys() & entries.keys():  # judge as if our own marks were not there
        entries[place].gone_through = marked[place]
    needs = find_needs(store, entries, keep_days, named)
    return [_verdict(entry, needs.get(place), place in named, keep_days) for place, entry in entries.items()]


def _verdict(entry: Entry, need: Need | None, named: bool, keep_days: float) -> GcVerdict:
    if need is None:
        through = entry.attempts[-1].number
        reason = (
            "no launch that is kept needs it" if entry.result else "unfinished, and no launch that is kept needs it"
        )
    elif need.every_run:
        return GcVerdict(entry, need.reason, named=named)
    else:
        through, reason = _replaced_through(entry, keep_days), "earlier attempts, which a newer result replaced"
        if through <= entry.gone_through and not entry.attempts[-1].gone:
            return GcVerdict(entry, need.reason, named=named)
    runs = {attempt.run for attempt in entry.attempts if attempt.number <= through and not attempt.gone}
    hours = max(map(entry.gpu_hours_of, runs), default=0.0)
    if hours > COSTLY_GPU_HOURS and not named:
        return GcVerdict(entry, f"costly ({hours:,.1f} GPU-hours): {reason}", awaits_name=True)
    return GcVerdict(entry, reason, through)


def _replaced_through(entry: Entry, keep_days: float) -> int:
    """The last attempt that a rerun has made obsolete, once the new result is `keep_days` old and undamaged."""
    result = entry.result
    if result and result.end and result.run - 1 > entry.gone_through:
        settled = time.time() - result.end.time >= keep_days * DAY
        if settled and not result.damage():
            return result.run - 1
    return entry.gone_through


def _files_to_delete(verdict: GcVerdict) -> dict[str, int]:
    """URL -> size. In a folder with a manifest only the listed files go, and whatever someone has added stays."""
    files = {}
    for attempt in verdict.entry.attempts:
        if attempt.number > verdict.through:
            break
        output, parts, logs = _folders(attempt)
        in_parts = _listing(parts)
        committed = attempt.load_parts(
            f"{attempt.number}.parts/{n}" for n in in_parts if n.endswith(PART_SUFFIX) and "/" not in n
        )
        written = {f"{attempt.entry.url}/{part.folder}": _names_in(part.files) for part in committed.values()}
        for name, size in in_parts.items():
            folder, _, inside = name.partition("/")
            if inside in written.get(f"{parts}/{folder}", {inside}):
                files[f"{parts}/{name}"] = size
        own = _names_in(attempt.end.files) if attempt.end and attempt.status == "done" else None
        files |= {f"{output}/{name}": size for name, size in _listing(output).items() if own is None or name in own}
        files |= {f"{logs}/{name}": size for name, size in _listing(logs).items()}
    return files


def _folders(attempt: Attempt) -> tuple[str, str, str]:
    return attempt.url, f"{attempt.url}.parts", attempt.logs_url


def _names_in(manifest: Manifest) -> set[str]:
    """A manifest's files and the folders above them, since a step may have made one of those folders a link."""
    names = set()
    for name in manifest:
        while name and name not in names:
            names.add(name)
            name = name.rpartition("/")[0]
    return names


def _listing(folder: str) -> dict[str, int]:
    """Relative name -> size. Links are listed and never followed: what they point to is not ours to delete."""
    if not is_local(folder):
        return {name: info.size for name, info in storage_for(folder).files(folder).items()}
    found = {}
    for parent, folders, files in () if os.path.islink(folder) else os.walk(folder):
        links = [name for name in folders if os.path.islink(os.path.join(parent, name))]
        for path in (os.path.join(parent, name) for name in files + links):
            with contextlib.suppress(FileNotFoundError):
                found[os.path.relpath(path, folder)] = os.lstat(path).st_size
    return found


def _delete(verdict: GcVerdict) -> None:
    storage = storage_for(verdict.entry.url)
    # The parts' records go last: if this is interrupted, the next collection still knows which files were Marin's.
    for last in (False, True):
        storage.map(storage.delete, [url for url in verdict.files if url.endswith(PART_SUFFIX) == last])
    if is_local(verdict.entry.url):
        for attempt in verdict.entry.attempts:
            for folder in _folders(attempt) if attempt.number <= verdict.through else ():
                for parent, _, _ in () if os.path.islink(folder) else os.walk(folder, topdown=False):
                    with contextlib.suppress(OSError):  # not empty
                        os.rmdir(parent)


@dataclass
class _Collector:
    process: dict
    time: float


@contextlib.contextmanager
def _only_collector(store: Store) -> Iterator[None]:
    """Refuse a second `gc` at the same time, which could withdraw the mark under which the first is deleting."""
    url = f"{store.prefix}/_gc.json"
    holder = records.load(_Collector, url)
    if holder and has_died(holder.process):
        store.storage.delete(url)
    if not records.create(url, _Collector(this_process(), time.time())):
        raise MarinError(f"Another `marin gc` is deleting from this store. If none is, delete {url} and try again.")
    try:
        yield
    finally:
        store.storage.delete(url)
