"""One key's folder in the store, and its attempts, as they were when it was listed."""

from __future__ import annotations

import itertools
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import cached_property, partial

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.step import Input
from marin.executor.store import records
from marin.executor.store.content import Content, Manifest, losses
from marin.executor.store.processes import has_died
from marin.executor.store.records import Beat, End, Note, PartRecord, RecordError, Start
from marin.executor.store.storage import FileInfo, is_local, storage_for

PART_SUFFIX = ".part.json"
COSTLY_GPU_HOURS = 1.0
# After a longer gap between two looks, the bucket may have been down for the owner too, so the count starts again.
_LONGEST_GAP_SECONDS = 20
_RECOVERY_SECONDS = 20  # what an owner gets besides its lease, after an outage, for a request that still hangs

type _Check = Callable[[Manifest, Mapping[str, FileInfo]], list[str]]

_RECORD = re.compile(r"(\d+)\.(start\.json|end\.json|gone)")
_SEGMENT = re.compile(r"(.+)\.(\d+)\.log")


class Entry:
    """The folder `<prefix>/<name>/<key>/`. It is listed once and its records are cached: `reread` gives a new view."""

    def __init__(self, prefix: str, name: str, key: str, *, with_files: bool = False) -> None:
        self.prefix = prefix
        self.name = name
        self.key = key
        self.place = name, key
        self.url = f"{prefix}/{name}/{key}"
        self._storage = storage_for(prefix)
        # On a bucket, one listing serves both to find the records and to check the files.
        self._files = self._storage.files(self.url) if with_files and not is_local(prefix) else None
        listed = self._storage.names(self.url) if self._files is None else (path.split("/")[0] for path in self._files)
        self.names = set(listed)
        numbered = [(int(match[1]), match[2]) for name in self.names if (match := _RECORD.fullmatch(name))]
        self.attempts = [Attempt(self, n) for n in sorted({n for n, kind in numbered if kind != "gone"})]
        self.gone_through = max((n for n, kind in numbered if kind == "gone"), default=0)

    def reread(self, *, with_files: bool = False) -> Entry:
        return Entry(self.prefix, self.name, self.key, with_files=with_files)

    def attempt(self, number: int) -> Attempt:
        return next((attempt for attempt in self.attempts if attempt.number == number), None) or Attempt(self, number)

    @property
    def last(self) -> Attempt | None:
        return self.attempts[-1] if self.attempts else None

    @property
    def next_number(self) -> int:
        return max(self.last.number if self.last else 0, self.gone_through) + 1

    @cached_property
    def result(self) -> Attempt | None:
        """The newest attempt that is done. Its record stands even when its data is gone."""
        return next((attempt for attempt in reversed(self.attempts) if attempt.status == "done"), None)

    @property
    def unfinished(self) -> Attempt | None:
        """The last attempt of a run that can be continued."""
        last = self.last
        return last if last and last.status != "done" and not last.gone else None

    def run_attempts(self, run: int) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.run == run]

    @property
    def gpu_hours(self) -> float:
        """The GPU-hours of the run that used the most, finished or not."""
        return max(map(self.gpu_hours_of, {attempt.run for attempt in self.attempts}), default=0.0)

    def gpu_hours_of(self, run: int) -> float:
        return sum(attempt.gpu_hours for attempt in self.run_attempts(run))

    @property
    def costly(self) -> bool:
        return self.gpu_hours > COSTLY_GPU_HOURS

    def files_in(self, folder: str) -> dict[str, FileInfo]:
        if self._files is None:
            return self._storage.files(f"{self.url}/{folder}")
        start = folder + "/"
        return {path.removeprefix(start): info for path, info in self._files.items() if path.startswith(start)}

    def resolve(self, ref: Mapping) -> Input:
        """The result, part or path of this entry that an item of a start record's `inputs` or `after` names."""
        attempt = self.attempt(ref["attempt"])
        if ref.get("part"):
            part = attempt.part(ref["part"])
            if part is None:
                raise MarinError(f"The part {ref['part']} of {self.url} no longer exists.")
            content = self.part_content(part, attempt.after)
        else:
            content = attempt.content
        subpath = ref.get("subpath", "")
        return Input(producer=ref["step"], part=ref.get("part"), subpath=subpath, content=content.below(subpath))

    def part_content(self, part: PartRecord, after: dict[str, dict] | None = None) -> Content:
        find_after = partial(_resolve_all, self.prefix, after) if after else dict
        return Content(f"{self.url}/{part.folder}", part.files, {}, self.prefix, find_after, part.time)

    def part_damage(self, parts: Collection[PartRecord], check: _Check = losses) -> dict[str, list[str]]:
        """What is wrong with each part that is not sound, from one listing for each attempt that holds any."""
        unseen = {part.folder: part for part in parts if part.attempt > self.gone_through}
        problems = {part.name: ["it was deleted"] for part in parts if part.attempt <= self.gone_through}
        for top in {folder.split("/")[0] for folder in unseen}:
            listing = (
                self._storage.each_file(f"{self.url}/{top}") if self._files is None else self.files_in(top).items()
            )
            # A listing gives one folder's files in a row, so that of a million parts need not be held.
            for folder, files in itertools.groupby(listing, key=lambda file: file[0].partition("/")[0]):
                part = unseen.pop(f"{top}/{folder}", None)
                if part and (found := check(part.files, {path.partition("/")[2]: info for path, info in files})):
                    problems[part.name] = found
        return problems | {part.name: found for part in unseen.values() if (found := check(part.files, {}))}

    @property
    def held_parts(self) -> set[str]:
        """The parts that some launch has consumed or waits for. They are never pruned."""
        return {name.removesuffix(".hold") for name in self.names if name.endswith(".hold")}

    def hold(self, part: str) -> None:
        if part not in self.held_parts:
            self._mark(f"{part}.hold")

    @property
    def pinned(self) -> bool:
        return "pin" in self.names

    def pin(self, note: str = "") -> None:
        self._mark("pin", note)

    def unpin(self) -> None:
        self._unmark("pin")

    def mark_gone(self, through: int) -> None:
        """The first step of deleting: from now on the data of attempts 1 to `through` counts as missing."""
        self._mark(f"{through}.gone")

    def withdraw_mark(self, through: int) -> None:
        self._unmark(f"{through}.gone")

    def _mark(self, name: str, text: str = "") -> None:
        records.create(f"{self.url}/{name}", Note(time.time(), text))
        self.names.add(name)

    def _unmark(self, name: str) -> None:
        self._storage.delete(f"{self.url}/{name}")
        self.names.discard(name)


class Attempt:
    """One try at building a key's result. A *run* is a series of attempts that resume from each other's parts."""

    def __init__(self, entry: Entry, number: int) -> None:
        self.entry = entry
        self.number = number
        self.url = f"{entry.url}/{number}"  # the output folder, and the stem of everything else
        self.logs_url = f"{self.url}.logs"

    @cached_property
    def start(self) -> Start:
        start = records.load(Start, f"{self.url}.start.json")
        if start is None:
            raise RecordError(
                f"The record {self.url}.start.json is missing. Restore it from a copy, "
                f"or delete {self.entry.url} to have that work done again."
            )
        return start

    @cached_property
    def end(self) -> End | None:
        if f"{self.number}.end.json" not in self.entry.names:
            return None
        end = records.load_end(f"{self.url}.end.json")
        if end and end.status not in records.STATUSES:
            raise records.damaged(f"{self.url}.end.json", f"it has the status {end.status!r}")
        return end

    @cached_property
    def beat(self) -> Beat | None:
        return read_beat(self.url) if f"{self.number}.beat" in self.entry.names else None

    @property
    def status(self) -> str:
        """One of `records.Status`, or "running" for an attempt without an end, which may be dead."""
        return self.end.status if self.end else "running"

    @property
    def run(self) -> int:
        return self.end.run if self.end else self.start.run

    @property
    def gone(self) -> bool:
        return self.number <= self.entry.gone_through

    @property
    def seconds(self) -> float:
        record = self.end or self.beat
        return record.seconds if record else 0.0

    @property
    def gpu_hours(self) -> float:
        return self.start.gpus * self.seconds / 3600

    @property
    def known_dead(self) -> bool:
        """Whether it has no end although its process, or the driver that it cannot outlive, has died on this host."""
        return self.end is None and (has_died(self.start.owner) or has_died(self.start.driver))

    @property
    def seconds_silent(self) -> float:
        """The time since its last heartbeat. It compares two hosts' clocks, so it is only shown: see `LeaseWatch`."""
        return time.time() - (self.beat.time if self.beat else self.start.time)

    def part_records(self) -> dict[str, str]:
        """Part name -> its record, for what this attempt has committed or adopted and nobody has pruned."""
        wanted = self.start.adopted
        folders = {f"{self.number}.parts"} | {record.split("/")[0] for record in wanted.values()}
        storage = storage_for(self.url)
        present = {f"{folder}/{name}" for folder in folders for name in storage.names(f"{self.entry.url}/{folder}")}
        own = {
            record.split("/")[1].removesuffix(PART_SUFFIX): record
            for record in present
            if record.startswith(f"{self.number}.parts/") and record.endswith(PART_SUFFIX)
        }
        return {name: record for name, record in wanted.items() if record in present} | own

    @property
    def has_own_parts(self) -> bool:
        return any(name.endswith(PART_SUFFIX) for name in storage_for(self.url).names(f"{self.url}.parts"))

    def delete_uncommitted_parts(self) -> None:
        storage, top = storage_for(self.url), f"{self.number}.parts"
        committed = {part.folder for part in self.load_parts(self.part_records().values()).values()}
        for name in storage.names(f"{self.entry.url}/{top}"):
            if not name.endswith(PART_SUFFIX) and f"{top}/{name}" not in committed:
                storage.delete(f"{self.entry.url}/{top}/{name}")

    def load_parts(self, locations: Iterable[str]) -> dict[str, PartRecord]:
        """The parts whose records are at these places in the entry, by name and oldest first."""
        loaded = storage_for(self.url).map(
            lambda record: records.load(PartRecord, f"{self.entry.url}/{record}"), locations
        )
        return {part.name: part for part in sorted(filter(None, loaded), key=lambda part: (part.attempt, part.order))}

    @property
    def parts(self) -> dict[str, PartRecord]:
        """The parts of the result if the attempt is done, or else those committed so far."""
        if self.end and self.end.status == "done":
            return {name: PartRecord(**fields) for name, fields in self.end.parts.items()}
        return self.load_parts(self.part_records().values())

    def part(self, name: str) -> PartRecord | None:
        """One part, also if it has left the result and only survives because a launch holds it."""
        if self.end and name in self.end.parts:
            return PartRecord(**self.end.parts[name])
        record = None if self.gone else self.part_records().get(name)
        return self.load_parts([record]).get(name) if record else None

    @property
    def after(self) -> dict[str, dict]:
        return self.end.after if self.end and self.end.status == "done" else self.start.after

    @cached_property
    def output(self) -> Content:
        """The output folder alone. Unlike `content`, it costs the same however many parts there are."""
        files, sealed = (self.end.files, self.end.time) if self.end else ({}, 0.0)
        find_after = partial(_resolve_all, self.entry.prefix, self.after)
        return Content(self.url, files, {}, self.entry.prefix, find_after, sealed)

    @cached_property
    def content(self) -> Content:
        """The result, with the manifest of every part. Before it is done, only the parts committed so far."""
        try:
            parts = {name: self.entry.part_content(part) for name, part in self.parts.items()}
        except TypeError as error:
            raise records.damaged(f"{self.url}.end.json", str(error)) from error
        content = replace(self.output, parts=parts) if parts else self.output
        if self.end and self.end.status == "done" and content.digest != self.end.digest:
            raise records.damaged(f"{self.url}.end.json", "its manifest does not match its digest")
        return content

    def damage(self) -> list[str]:
        """Which of the result's files are missing or changed, by their listing."""
        if self.gone:
            return ["it was deleted"]
        problems = losses(self.content.manifest, self.entry.files_in(str(self.number)))
        for name, found in self.entry.part_damage(self.parts.values()).items():
            problems += [f"part {name}: {problem}" for problem in found]
        return problems

    def log_streams(self) -> dict[str, list[str]]:
        """Stream ("step", "rank-1", "part-<name>") -> the URLs of its segments, in order."""
        streams: dict[str, list[str]] = {}
        for name in sorted(storage_for(self.url).names(self.logs_url)):
            if match := _SEGMENT.fullmatch(name):
                streams.setdefault(match[1], []).append(f"{self.logs_url}/{name}")
        return streams

    @property
    def cancel_requested(self) -> bool:
        return f"{self.number}.cancel" in self.entry.names

    def cancel(self) -> None:
        """Ask the owner to stop. It does so at its next heartbeat, and is not retried."""
        self.entry._mark(f"{self.number}.cancel")

    def close(self, status: records.Status, error: str) -> bool:
        """End the attempt in its owner's place, after which it cannot publish. False if it had already ended."""
        beat = read_beat(self.url) or Beat(0, 0.0)
        lost_seconds = beat.seconds - beat.saved_seconds
        return records.create(
            f"{self.url}.end.json", End(status, self.run, time.time(), beat.seconds, lost_seconds, error)
        )


class LeaseWatch:
    """Finds another process's attempt lost once its heartbeat has stood still for a whole lease, by our own clock."""

    def __init__(self) -> None:
        self._seen: tuple[int, int] | None = None
        self._first_seen = self._last_look = time.monotonic()
        self._waited = outages.seconds_waited()

    def why_lost(self, attempt: Attempt) -> str | None:
        """Call it regularly, with the attempt as it is now. None while it may be alive."""
        seen = attempt.number, attempt.beat.sequence if attempt.beat else 0
        # Silence counts only up to the previous look: this process may have been paused since it read the beat.
        silent = self._last_look - self._first_seen
        blind = time.monotonic() - self._last_look > _LONGEST_GAP_SECONDS
        self._last_look = time.monotonic()
        if seen != self._seen or blind:
            self._seen, self._first_seen, silent = seen, self._last_look, 0.0
        waited, self._waited = outages.seconds_waited() - self._waited, outages.seconds_waited()
        if waited > 1:
            self._first_seen, silent = self._last_look + _RECOVERY_SECONDS, 0.0
        if attempt.known_dead:
            return "its process or its driver died"
        return f"it sent no heartbeat for {attempt.start.lease:g} seconds" if silent > attempt.start.lease else None


def _resolve_all(prefix: str, refs: dict[str, dict]) -> dict[str, Input]:
    return {name: Entry(prefix, ref["step"], ref["key"]).resolve(ref) for name, ref in refs.items()}


def read_beat(attempt_url: str) -> Beat | None:
    try:
        return records.load(Beat, f"{attempt_url}.beat")
    except RecordError:
        return None  # beats are not synced, so a power cut may leave an empty one
