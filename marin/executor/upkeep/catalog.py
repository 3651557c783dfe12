"""What the commands do with one result: find it by the name that was typed, describe, verify, pin or cancel it."""

import copy
import difflib
import itertools
import os
import re
import time
from collections.abc import Callable, Iterable
from typing import Any

from marin.errors import MarinError
from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.marin_code import MarinCode
from marin.executor.planning.keys import code_differences, explain, watched_code_differences, watched_differences
from marin.executor.step import KEY, check_name
from marin.executor.store import records
from marin.executor.store.content import Content, damage, join
from marin.executor.store.entry import Attempt, Entry, LeaseWatch
from marin.executor.store.launches import labelled_keys
from marin.executor.store.storage import absolute, checksum, is_local, storage_for
from marin.executor.store.store import Store

SHORT_KEY = 8

_BELOW_PREFIX = re.compile(r"(.+?)/([0-9a-f]{32})(/.*)?")
_PLAIN_KEY = re.compile(f"[0-9a-f]{{{SHORT_KEY},}}")


def label_of(name: str, key: str) -> str:
    return f"{name}:{key[:SHORT_KEY]}"


def split_target(store: Store, target: str) -> tuple[str, str]:
    """The name and the start of the key (or "") in `NAME`, `NAME:KEY`, or a path inside a result."""
    location = absolute(target)
    if is_local(location):  # resolve links as the prefix's were, but none inside the result itself
        location = re.sub(r".+?/[0-9a-f]{32}", lambda match: os.path.realpath(match[0]), location, count=1)
    if location.startswith(store.prefix + "/") and (match := _BELOW_PREFIX.fullmatch(location, len(store.prefix) + 1)):
        return match[1], match[2]
    name, _, key = target.partition(":")
    check_name(name.rstrip("/"), "step")
    return name.rstrip("/"), key


def split_pattern(pattern: str) -> tuple[str, str]:
    """The two halves of `REGEX:KEY`. The key is "" if there is none, as in `(?:a|b)`."""
    regex, colon, key = pattern.rpartition(":")
    return (regex, key) if colon and not re.search(r"[])]", key) else (pattern, "")


def having_key(store: Store, entries: Iterable[Entry], key: str) -> list[Entry]:
    """The entries that KEY picks in `NAME:KEY`: those of the launches with that label, or else those that it starts."""
    entries = list(entries)
    started = [entry for entry in entries if entry.key.startswith(key)]
    if not key or (started and _PLAIN_KEY.fullmatch(key)):
        return started
    labelled = labelled_keys(store.prefix).get(key)
    return started if labelled is None else [entry for entry in entries if labelled.get(entry.name) == entry.key]


def steps_inside(store: Store, name: str) -> list[str]:
    """The names directly below `name`, such as the phases of a run."""
    return [f"{name}/{child}" for child in store.storage.names(f"{store.prefix}/{name}") if not KEY.fullmatch(child)]


def entries_in_reach(store: Store, name: str) -> list[Entry]:
    """What `name:KEY` chooses from: the entries of that step, or else of the steps in that folder, such as a run."""
    if entries := store.entries(name):
        return entries
    return [entry for entries in store.storage.map(store.entries, steps_inside(store, name)) for entry in entries]


def find_all(store: Store, target: str) -> list[Entry]:
    """Every entry that the target could mean, oldest first. If there is none, the error suggests a name."""
    name, key = split_target(store, target)
    entries = entries_in_reach(store, name) if key else store.entries(name)
    if not entries:
        names = store.names()
        close = [other for other in names if f"/{name}/" in f"/{other}/"] or difflib.get_close_matches(name, names, n=1)
        hint = f"Did you mean {' or '.join(close[:4])}?" if close else "`marin ls` lists them."
        raise MarinError(f"{store.prefix} has no step named {name}. {hint}")
    if not (matching := having_key(store, entries, key)):
        raise MarinError(
            f"{name} has no key that starts with {key}, and no result of that label. It has {_keys(entries)}."
        )
    return matching


def find(store: Store, target: str) -> Entry:
    """The one entry that the target means. A bare name means the key that the latest launch gave that step."""
    name, key = split_target(store, target)
    if not key and (binding := store.bindings().get(name)):
        return store.entry(binding.name, binding.key)
    if not key and (current := store.current(name)):
        return current
    entries = find_all(store, target)
    if len(entries) > 1:
        raise MarinError(f"{target} could be any of {_keys(entries)}. Give more of the key, or one of these.")
    return entries[0]


def _keys(entries: list[Entry]) -> str:
    several = len({entry.name for entry in entries}) > 1
    return ", ".join(label_of(*entry.place) if several else entry.key[:SHORT_KEY] for entry in entries)


def matcher(pattern: str) -> Callable[[str], object]:
    try:
        return re.compile(pattern).search
    except (re.error, OverflowError, RecursionError) as error:
        raise MarinError(f"{pattern!r} is not a regular expression: {error}.") from None


def all_entries(store: Store, pattern: str = "") -> list[Entry]:
    """Every key of every step whose name matches, by name and then oldest first."""
    names = list(filter(matcher(pattern), store.names()))
    entries = [entry for entries in store.storage.map(store.entries, names) for entry in entries]
    attempts = [attempt for entry in entries for attempt in entry.attempts]
    store.storage.map(lambda attempt: (attempt.start, attempt.end), attempts)  # read here, where the reads overlap
    return entries


def current_entries(store: Store, entries: Iterable[Entry]) -> list[Entry]:
    """For each name among these entries, the one that `Store.current` would pick."""
    by_name: dict[str, dict[str, Entry]] = {}
    for entry in entries:
        by_name.setdefault(entry.name, {})[entry.key] = entry
    launched = store.launched_keys(by_name)
    return [keys.get(launched.get(name) or "") or list(keys.values())[-1] for name, keys in by_name.items()]


def shown_attempt(entry: Entry) -> Attempt:
    """The result, or failing that the last attempt."""
    return entry.result or entry.attempts[-1]


def attempt_state(attempt: Attempt) -> str:
    if attempt.gone:
        return "deleted"
    if attempt.end:
        return attempt.status
    if attempt.known_dead:
        return "lost"
    if attempt.seconds_silent > attempt.start.lease:
        return "silent"
    return "queued" if attempt.beat and attempt.beat.waiting_for else "running"


def size_of(content: Content) -> int:
    return sum(size for size, _ in content.manifest.values()) + sum(map(size_of, content.parts.values()))


def _stored_bytes(attempt: Attempt) -> int:
    if attempt.status != "done":
        return size_of(attempt.content)
    end = _without_keeping(attempt).end
    assert end is not None
    try:
        manifests = [end.files, *(part["files"] for part in end.parts.values())]
        return sum(size for manifest in manifests for size, _ in manifest.values())
    except (TypeError, KeyError, ValueError, AttributeError) as error:
        raise records.damaged(f"{attempt.url}.end.json", f"{type(error).__name__}: {error}") from error


def _without_keeping(attempt: Attempt) -> Attempt:
    """A copy of the attempt through which to read its parts.

    The original would cache them, which for a store takes gigabytes.
    """
    passing = copy.copy(attempt)
    passing.end = copy.copy(attempt.end)
    return passing


def summary(entry: Entry) -> dict[str, Any]:
    last, result = entry.attempts[-1], entry.result
    usable = result if result and not result.gone else None
    stored = usable or (None if last.gone else last)
    return {
        "name": entry.name,
        "key": entry.key,
        "state": attempt_state(usable if usable and last.end else last),  # a failed rerun leaves the result standing
        "bytes": _stored_bytes(stored) if stored else 0,
        "time": last.end.time if last.end else last.start.time,
        "gpu_hours": sum(attempt.gpu_hours for attempt in entry.attempts),
        "pinned": entry.pinned,
        "digest": result.end.digest if result and result.end else None,
        "path": usable.url if usable else None,
    }


def details(entry: Entry) -> dict[str, Any]:
    shown = shown_attempt(entry)
    start = shown.start
    pin_record = records.load(records.Note, f"{entry.url}/pin") if entry.pinned else None
    return {
        **summary(entry),
        "pin_note": pin_record.text if pin_record else None,
        "version": start.identity["version"],
        "config": start.identity["config"],
        "unhashed": start.identity["unhashed"],
        "inputs": start.inputs,
        "after": start.after,
        "facts": start.facts,
        "resources": start.resources,
        "environment": start.environment,
        "parts": {} if shown.gone else {name: part.url for name, part in shown.content.parts.items()},
        "attempts": [_attempt_details(attempt) for attempt in entry.attempts],
    }


def code_changes(entry: Entry) -> list[tuple[str, str]]:
    """When and how the code outside the key changed: from each attempt to the next, and Marin's since the last."""
    rows = []
    for earlier, later in itertools.pairwise(entry.attempts):
        before, after = earlier.start.identity, later.start.identity
        keyed = (each["watched"].get("in_place_of_key", each["code"]["names"]) for each in (before, after))
        changes = code_differences(*keyed) + watched_code_differences(before["watched"], after["watched"])
        rows += [(f"before attempt {later.number}", change) for change in changes]
    last = entry.attempts[-1]
    since = MarinCode(CodeReader()).changes(last.start.identity["watched"])
    return rows + [(f"since attempt {last.number}", change) for change in since]


def _attempt_details(attempt: Attempt) -> dict[str, Any]:
    beat = None if attempt.end else attempt.beat
    return {
        "number": attempt.number,
        "run": attempt.run,
        "state": attempt_state(attempt),
        "time": attempt.start.time,
        "seconds": attempt.seconds,
        "lost_seconds": attempt.end.lost_seconds if attempt.end else 0.0,
        "gpu_hours": attempt.gpu_hours,
        "host": attempt.start.owner.get("host"),
        "progress": beat and {"done": beat.done, "total": beat.total, **beat.figures},
        "error": attempt.end and attempt.end.error,
        "logs": attempt.logs_url,
    }


def compare(old: Entry, new: Entry) -> dict[str, Any]:
    """Why two results differ, and in which files. `files` is None unless both have finished."""
    before, after = shown_attempt(old).start.identity, shown_attempt(new).start.identity
    return {
        "old": {"name": old.name, "key": old.key},
        "new": {"name": new.name, "key": new.key},
        "causes": explain(before, after),
        "outside_key": watched_differences(before, after),
        "files": changed_files(old.result, new.result) if old.result and new.result else None,
    }


def changed_files(old: Attempt, new: Attempt) -> dict[str, str]:
    """Each file in which two results differ, and whether it was added, removed or changed."""
    was, now = _flat_manifest(old.content), _flat_manifest(new.content)
    return {
        name: "added" if name not in was else "removed" if name not in now else "changed"
        for name in sorted(was.keys() | now.keys())
        if was.get(name) != now.get(name)
    }


def _flat_manifest(content: Content) -> dict[str, Any]:
    in_parts = {
        f"[{part}]/{name}": item for part, inner in content.parts.items() for name, item in inner.manifest.items()
    }
    return {**content.manifest, **in_parts}


def verify(attempt: Attempt) -> list[str]:
    """What is wrong with a result, or with an unfinished run's parts. Unlike a plan, this checks every byte."""
    content = _without_keeping(attempt).content
    problems = _damage_in(content) if attempt.status == "done" else []
    for name, part in content.parts.items():
        problems += [f"part {name}: {problem}" for problem in _damage_in(part)]
    return problems


def _damage_in(content: Content) -> list[str]:
    found = storage_for(content.url).files(content.url)
    for name, info in found.items():
        # A bucket supplies the checksum of what it holds. A disk has to be read.
        if info.crc is None and name in content.manifest and info.size == content.manifest[name][0]:
            found[name] = info._replace(crc=checksum(join(content.url, name)))
    return damage(content.manifest, found)


def pin(entry: Entry, note: str = "") -> None:
    """Protect an entry from `gc`.

    `gc` marks an entry and then looks for pins. This pins it and then looks for marks, so one of the two sees the
    other.
    """
    entry.pin(note)
    if entry.reread().attempts[-1].gone:
        entry.unpin()
        raise MarinError(f"{label_of(entry.name, entry.key)} has been deleted, so there is nothing to pin.")


def cancel(entry: Entry, *, wait: bool) -> str:
    """Ask the running attempt to stop, and return its state. If its owner is dead or silent, end it from here."""
    attempt = entry.attempts[-1]
    if attempt.end:
        raise MarinError(f"{label_of(entry.name, entry.key)} is not running: it is {attempt_state(attempt)}.")
    attempt.cancel()
    watch = LeaseWatch()
    while not (attempt := entry.reread().attempt(attempt.number)).end:
        if watch.why_lost(attempt):
            attempt.close("cancelled", "cancelled, and its owner did not answer")
        elif wait:
            time.sleep(0.5)
        else:
            return "asked to stop"
    return attempt.status
