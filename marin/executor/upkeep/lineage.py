"""What a result was made from, and what was made from a result or a source, by the attempts' own records."""

import fnmatch
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from marin.errors import MarinError
from marin.executor.store.entry import Entry
from marin.executor.store.storage import absolute
from marin.executor.store.store import Store
from marin.executor.upkeep.catalog import all_entries, find, find_all, shown_attempt, summary

Row = dict[str, Any]


def is_step(store: Store, target: str) -> bool:
    try:
        return bool(find_all(store, target))
    except MarinError:
        return False


def upstream(store: Store, target: str) -> list[Row]:
    """The results and sources behind a result, nearest first."""
    rows: list[Row] = []
    seen = set()
    queue = [(shown_attempt(find(store, target)), 1)]
    for attempt, distance in queue:
        for ref in attempt.start.inputs.values():
            identity = (ref["step"], ref["key"], ref["attempt"]) if "step" in ref else (ref["url"], ref["digest"])
            if identity in seen:
                continue
            seen.add(identity)
            place = {"distance": distance, "via": attempt.entry.name}
            if "step" not in ref:
                rows.append({"name": ref["url"], "key": None, "state": "source", "digest": ref["digest"], **place})
            elif (entry := store.entry(ref["step"], ref["key"])).attempts:
                rows.append({**summary(entry), **place})
                queue.append((entry.attempt(ref["attempt"]), distance + 1))
            else:
                rows.append(dict(name=entry.name, key=entry.key, state="missing", digest=ref["digest"], **place))
    return rows


def downstream(store: Store, target: str) -> list[Row]:
    """Everything that ever read the target, directly or not. A bare name covers all of that step's keys."""
    entries = all_entries(store)
    readers: dict[tuple[str, str], dict[Entry, None]] = {}
    for entry in entries:
        for attempt in entry.attempts:
            for ref in attempt.start.inputs.values():
                origin = (ref["step"], ref["key"]) if "step" in ref else ("", _source_url(ref))
                readers.setdefault(origin, {})[entry] = None

    same_bytes = _same_bytes(entries)
    sources = [origin for origin in readers if not origin[0] and _covers(origin[1], absolute(target))]
    try:
        origins = [origin for entry in find_all(store, target) for origin in same_bytes(entry)]
    except MarinError as error:
        if not sources:
            raise MarinError(f"No step has read a source at {absolute(target)}, and: {error}") from None
        origins = sources

    rows: list[Row] = []
    seen = set(origins)
    queue = [(origin, 1) for origin in dict.fromkeys(origins)]
    listed = set()
    for origin, distance in queue:
        for entry in readers.get(origin, ()):
            if entry not in listed:
                listed.add(entry)
                rows.append({**summary(entry), "distance": distance, "via": origin[0] or origin[1]})
                queue += [(twin, distance + 1) for twin in same_bytes(entry) if twin not in seen]
                seen.update(same_bytes(entry))
    return rows


def _same_bytes(entries: Iterable[Entry]) -> Callable[[Entry], list[tuple[str, str]]]:
    """A function from an entry to all the keys of its step that have the same result.

    When a new key gives the old bytes, the steps that read it stay cached, and their records still name the old key.
    """

    def content(entry: Entry) -> tuple[str, str | None]:
        return entry.name, entry.result.end.digest if entry.result and entry.result.end else entry.key

    groups: dict[tuple, list[tuple[str, str]]] = {}
    for entry in entries:
        groups.setdefault(content(entry), []).append(entry.place)
    return lambda entry: groups.get(content(entry), [entry.place])


def _source_url(ref: Mapping) -> str:
    return absolute(f"{ref['url']}/{ref.get('subpath') or ''}")


def _covers(source: str, target: str) -> bool:
    """Whether a recorded source (a file, folder or glob) and the path that was asked about overlap."""
    nested = (source + "/").startswith(target + "/") or target.startswith(source + "/")
    return nested or any(fnmatch.fnmatchcase(target, glob) for glob in (source, source.replace("**/", "")))
