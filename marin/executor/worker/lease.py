"""Owning an attempt: winning it, keeping it alive with heartbeats, and ending it."""

from __future__ import annotations

import contextlib
import functools
import itertools
import os
import platform
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.store import records
from marin.executor.store.content import damage, differing_files, digest_of, take_manifest
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.processes import this_process
from marin.executor.store.records import Beat, End, PartRecord, Start, Status
from marin.executor.store.redaction import redact
from marin.executor.store.sources import forget_listings
from marin.executor.store.storage import REWRITE_SECONDS, is_local, storage_for
from marin.executor.store.store import Store
from marin.executor.worker.inputs import doubtful_parts, require_unchanged
from marin.executor.worker.job import Ending, Job
from marin.executor.worker.parts import delete_parts

DEFAULT_LEASE_SECONDS = 60.0
_FIRST_BEAT_SECONDS = 0.3  # a step that is quicker writes none
_BEAT_REQUEST_SECONDS = 10.0  # a request that hangs on after an outage must not cost the lease
_DELETED_AT_ONCE = 1000
_ERROR_CHARACTERS = 2_000
_TRACEBACK_CHARACTERS = 20_000


def lease_seconds() -> float:
    text = os.environ.get("MARIN_LEASE_SECONDS") or DEFAULT_LEASE_SECONDS
    with contextlib.suppress(ValueError):
        if 1 <= float(text) < float("inf"):
            return float(text)
    raise MarinError(f"MARIN_LEASE_SECONDS={text} must be a number of seconds, at least 1.")


def claim(job: Job) -> Lease | None:
    """Create the attempt's start record. None if somebody else has."""
    entry = Entry(job.prefix, job.name, job.key)
    if entry.next_number != job.number:
        return None
    if job.resources.gpu:
        Store(job.prefix).index_gpu_run(job.name, job.key, job.nameless_key)
    start = Start(
        run=job.run,
        token=os.urandom(16).hex(),
        launch=job.launch,
        time=time.time(),
        identity=job.identity,
        inputs=job.inputs,
        after=job.after,
        adopted=_sound_parts(job, entry.attempt(job.number - 1)) if job.run < job.number else {},
        rerun=job.rerun,
        lease=job.lease,
        gpus=job.resources.total_gpus,
        resources=vars(job.resources),
        facts=job.facts,
        owner=this_process(),
        driver=job.driver,
        environment={"git": job.git, "python": platform.python_version(), "packages": _installed_packages()},
    )
    if not records.create(f"{job.url}.start.json", start):
        return None
    if not (start.adopted or job.expected):
        forget_listings(entry)
    attempt = entry.attempt(job.number)
    attempt.start = start
    return Lease(job, attempt)


def _sound_parts(job: Job, previous: Attempt) -> dict[str, str]:
    """The parts to resume from. They are listed after `previous` was ended, so its owner can no longer harm them."""
    locations = previous.part_records()
    parts = previous.load_parts(locations.values())
    damaged = previous.entry.part_damage(parts.values()).keys() | doubtful_parts(job, previous, parts.values())
    return {
        name: locations[name]
        for name, part in parts.items()
        if name not in damaged and not _edits(previous.entry, part)
    }


def _edits(entry: Entry, part: PartRecord) -> list[str]:
    return entry.part_content(part).edits()


@functools.cache
def _installed_packages() -> dict[str, str]:
    # From folder names: `importlib.metadata` would open every package's files.
    folders = [name for path in reversed(sys.path) if os.path.isdir(path) for name in sorted(os.listdir(path))]
    return dict(name.removesuffix(".dist-info").partition("-")[::2] for name in folders if name.endswith(".dist-info"))


class Lease:
    def __init__(self, job: Job, attempt: Attempt) -> None:
        self.job = job
        self.attempt = attempt
        self._over = threading.Event()
        self._heart: threading.Thread | None = None
        self._beat_fields: Callable[[], dict[str, Any]] = dict

    def keep_alive(self, beat_fields: Callable[[], dict[str, Any]], stop: Callable[[Status], None]) -> None:
        """Beat until the attempt ends, and call `stop` once if it is superseded or cancelled."""
        self._beat_fields = beat_fields
        self._heart = threading.Thread(target=self._beat, args=(stop,), name="marin-heartbeat", daemon=True)
        self._heart.start()

    def _beat(self, stop: Callable[[Status], None]) -> None:
        shortest, longest = (0.1, 1.0) if is_local(self.job.prefix) else (REWRITE_SECONDS, 3.0)
        interval = min(max(self.job.lease / 5, shortest), longest)
        outages.limit_requests(_BEAT_REQUEST_SECONDS)
        sequence, pause, stopping = 0, min(_FIRST_BEAT_SECONDS, interval), False
        while not self._over.wait(pause):
            sequence, pause = sequence + 1, interval
            # A full disk must not end the heartbeat. If it lasts, the lease runs out.
            with contextlib.suppress(Exception):
                names = self.attempt.entry.reread().names
                superseded = f"{self.job.number}.end.json" in names
                if not stopping and (superseded or f"{self.job.number}.cancel" in names):
                    stopping = True
                    stop("lost" if superseded else "cancelled")
                if not superseded:
                    records.write(f"{self.job.url}.beat", Beat(sequence, time.time(), **self._beat_fields()))

    def end(self, ending: Ending) -> None:
        """Create the end record, unless a successor was first. Only then is a result published."""
        try:
            if ending.status == "done":
                try:
                    self._publish(ending)
                    return
                except (MarinError, OSError) as error:
                    ending = Ending("failed", str(error))
            self._record_failure(ending)
        finally:
            self._over.set()
            if self._heart:
                self._heart.join()

    def _publish(self, ending: Ending) -> None:
        job, pruned = self.job, ending.pruned
        require_unchanged(job)
        files = take_manifest(job.url, sync_all=False)
        locations = self.attempt.part_records()
        leftovers = [locations.pop(name) for name in pruned if name in locations]
        parts = self.attempt.load_parts(locations.values())
        del locations
        damaged = self.attempt.entry.part_damage(parts.values(), damage)
        damaged |= {name: found for name, part in parts.items() if (found := _edits(self.attempt.entry, part))}
        if damaged:
            problems = "; ".join(f"{name}: {found[0]}" for name, found in damaged.items())
            raise MarinError(f"Parts were changed after they had been committed ({problems}).")
        end = End(
            "done",
            job.run,
            time.time(),
            seconds=self._beat_fields().get("seconds", 0.0),
            warnings=[redact(text)[:_ERROR_CHARACTERS] for text in ending.warnings],
            digest=digest_of(files, {name: part.files for name, part in parts.items()}),
            files=files,
            parts={name: _published(part) for name, part in parts.items()},
            after=job.after,
            watched=job.identity.get("watched", {}) | {"loaded": ending.loaded},
            other_code=job.identity.get("other_code", []),
        )
        if job.expected and job.expected.digest != end.digest:
            names = ", ".join(_differences(job.expected, end)[:10])
            raise MarinError(
                f"The rebuilt result differs from the recorded one in {names}. "
                f"Later steps were keyed by the recorded one. To replace it, run with --rerun '^{job.name}$'."
            )
        if records.create(f"{job.url}.end.json", end):
            with contextlib.suppress(OSError, outages.Outage):  # the result stands, and a leftover only takes space
                for batch in itertools.batched(leftovers, _DELETED_AT_ONCE):
                    delete_parts(self.attempt.entry, self.attempt.load_parts(batch).values())

    def _record_failure(self, ending: Ending) -> None:
        fields = self._beat_fields()
        seconds = fields.get("seconds", 0.0)
        end = End(
            ending.status,
            self.job.run,
            time.time(),
            seconds=seconds,
            lost_seconds=seconds - fields.get("saved_seconds", 0.0),
            error=ending.error and redact(ending.error)[:_ERROR_CHARACTERS],
            traceback=ending.traceback and redact(ending.traceback)[-_TRACEBACK_CHARACTERS:],
        )
        try:
            records.create(f"{self.job.url}.end.json", end)
        except OSError:
            # If the step filled the disk, its unfinished output is what we can spare.
            storage_for(self.job.url).delete(self.job.url)
            self.attempt.delete_uncommitted_parts()
            records.create(f"{self.job.url}.end.json", end)


def _published(part: PartRecord) -> dict[str, Any]:
    """A part's fields for the end record. `unchecked` goes, since the inputs have had their last check by then."""
    fields = vars(part)
    del fields["unchecked"]
    return fields


def _differences(old: End, new: End) -> list[str]:
    names = differing_files(old.files, new.files)
    for part in sorted(old.parts.keys() | new.parts.keys()):
        before, after = (end.parts.get(part, {}).get("files", {}) for end in (old, new))
        names += [f"{part}/{name}" for name in differing_files(before, after)]
    return names or ["its empty parts"]
