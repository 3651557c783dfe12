"""Sources: finding their files, checksumming them once, and noticing when they change under a step."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.step import Input
from marin.executor.store import records
from marin.executor.store.content import Content, Manifest, Repair, differing_files, join
from marin.executor.store.listing import WILDCARD, list_source
from marin.executor.store.redaction import redact_url
from marin.executor.store.storage import Bucket, FileInfo, absolute, checksum, is_local, storage_for, to_path

if TYPE_CHECKING:
    from upath import UPath

    from marin.executor.store.entry import Entry

type Checksums = dict[str, list]  # relative name -> [size, stamp, CRC32C]

_LISTING = "listing-"
# File times are coarse, so a file this fresh could change again and keep its stamp.
_SETTLED_NANOSECONDS = 2_000_000_000


def _at_commit(url: str, commit: str | None) -> str:
    if commit is None:
        return url
    from marin.overrides.huggingface_hub import at_commit

    return at_commit(url, commit)


def local_files(url: str) -> list[UPath]:
    """A source's files on this machine, while an experiment is declared. The plan names one that is missing."""
    with contextlib.suppress(MarinError):
        if is_local(absolute(url)):
            base, files = list_source(absolute(url))
            return [to_path(join(base, name)) for name in sorted(files)]
    return []


def _measure(base: str, files: Mapping[str, FileInfo], known: Checksums) -> tuple[Manifest, Checksums]:
    manifest: Manifest = {}
    checksums: Checksums = {}
    for name, info in sorted(files.items()):
        crc = info.crc
        if crc is None:
            settled = info.stamp is not None and _is_settled(base, info.stamp)
            try:
                unchanged = known.get(name, [])[:2] == [info.size, info.stamp]
                crc = known[name][2] if unchanged else checksum(join(base, name))
            except outages.Refused:
                raise
            except OSError as error:
                raise MarinError(f"Cannot read the source {redact_url(f'{join(base, name)}: {error}')}") from error
            if settled:
                checksums[name] = [info.size, info.stamp, crc]
        manifest[name] = [info.size, crc]
    return manifest, checksums


def _is_settled(url: str, stamp: str) -> bool:
    return not is_local(url) or time.time_ns() - int(stamp.split(":")[1]) > _SETTLED_NANOSECONDS


@dataclass(frozen=True)
class SourceContent(Content):
    """A source as the plan saw it."""

    pattern: str = ""
    checksums: Checksums = field(default_factory=dict)
    commit: str | None = None  # of a repository on the hub. `url` names it too, so the files cannot change

    @property
    def changeable_files(self) -> int:
        return 0 if self.commit else len(self.manifest)

    def stamps(self) -> Iterator[object]:
        for _, info in () if self.commit else sorted(list_source(self.pattern)[1].items()):
            yield info.stamp

    def require_unchanged(self) -> None:
        if self.commit:
            return
        now, checksums = _measure(*list_source(self.pattern), self.checksums)
        self.checksums.update(checksums)
        if changed := differing_files(self.manifest, now):
            names = ", ".join(redact_url(join(self.url, name)) for name in changed[:5])
            raise MarinError(f"A source has changed since the plan was made: {names}. Run the command again.")


@dataclass(frozen=True)
class PinnedContent(Content):
    """A source that counts by its pin. Nothing touches it until a step asks for its files."""

    pinned_digest: str = ""
    pattern: str = ""  # as declared, where `url` may name a commit
    subpath: str = ""  # what a running step has added with `/`
    commit: str | None = None
    entry_url: str | None = None  # of the step that reads it, where its listing is kept

    @cached_property
    def digest(self) -> str:
        return self.pinned_digest

    @property
    def path(self) -> UPath:
        return to_path(list_source(self.url)[0] if WILDCARD.search(self.url) else self.url)

    @property
    def files(self) -> list[UPath]:
        files, repairs = self.files_and_repairs()
        if repairs:
            raise self._refusal(f"{redact_url(str(next(iter(repairs))))} differs")
        return files

    def files_and_repairs(self) -> tuple[list[UPath], dict[UPath, Repair]]:
        base, listed, now = self._listing
        changed = [name for name in sorted(listed) if now.get(name) != listed[name]]
        if gone := [name for name in changed if name not in now]:
            raise self._refusal(f"{redact_url(join(base, gone[0]))} is gone")
        if len(changed) > 1 and len(now) > len(listed):  # likely a new release, whose records lie in other files
            raise self._refusal(f"it has new files, and {redact_url(join(base, changed[0]))} differs")
        repairs = {to_path(join(base, name)): Repair(listed[name][0], *now[name]) for name in changed}
        return [to_path(join(base, name)) for name in sorted(listed)], repairs

    @cached_property
    def _listing(self) -> tuple[str, dict[str, list], dict[str, list]]:
        """The files that the run saw first, and today's. Steps number their parts, so a later file must not slip in."""
        identity = hashlib.sha256(json.dumps([self.pinned_digest, self.subpath]).encode()).hexdigest()[:16]
        record = f"{self.entry_url}/{_LISTING}{identity}.json" if self.entry_url and not self.commit else None
        if first := record and records.load(records.Listing, record):
            outages.rely_on([self.url])
        base, found = list_source(self.url)
        now = {name: [info.size, info.crc] for name, info in found.items()}
        if record and not first and not records.create(record, records.Listing(now)):
            first = records.load(records.Listing, record)  # another rank or task was quicker
        return base, first.files if first else now, now

    def _refusal(self, change: str) -> MarinError:
        return MarinError(
            f"The pinned source {redact_url(self.url)} has changed since this run first listed it: {change}. "
            "Restore that file to go on. To start afresh, use --rerun or a new pin."
        )

    def below(self, subpath: str) -> Content:
        return replace(self, url=join(self.url, subpath), subpath=join(self.subpath, subpath))


def forget_listings(entry: Entry) -> None:
    """Delete the recorded listings of an entry's pinned sources, so that an attempt from nothing lists them again."""
    for name in entry.names:
        if name.startswith(_LISTING):
            storage_for(entry.url).delete_file(f"{entry.url}/{name}")


class Sources:
    """Resolves each source once for a plan, with the checksums that earlier launches left in the store."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._contents: dict[str, SourceContent] = {}
        self._unsaved: dict[str, Checksums] = {}
        self._commits: dict[str, str | None] = {}
        self._reached: set[str] = set()

    def resolve(self, source: Input) -> Content:
        declared = join(str(source.url).rstrip("/"), source.subpath) if source.subpath else str(source.url)
        url = absolute(declared)
        if source.pin is not None:
            digest = hashlib.sha256(json.dumps([declared, source.pin]).encode()).hexdigest()[:32]
            return PinnedContent(url, {}, pinned_digest=digest, pattern=url)
        if url not in self._contents:
            commit = self._commit_of(url)
            base, files = list_source(_at_commit(url, commit))
            self._require_apart(url, base, files)
            known = self._load(url) if any(info.crc is None for info in files.values()) else {}
            manifest, checksums = _measure(base, files, known)
            if checksums != known:
                self._unsaved[url] = checksums
            self._contents[url] = SourceContent(base, manifest, pattern=url, checksums=checksums, commit=commit)
        return self._contents[url]

    def reach(self, content: Content) -> None:
        """Before anything runs: raises if a pinned source's bucket or repository is missing, or closed to us."""
        place = outages.place_of(content.url)
        if not isinstance(content, PinnedContent) or place in self._reached:
            return
        if place.startswith(("gs:", "s3:")) and isinstance(bucket := storage_for(place), Bucket):
            bucket.require_readable(content.url)
            self._reached.add(place)
        self._commit_of(content.url)

    def for_attempt(self, content: Content, entry_url: str, commit: str | None) -> Content:
        """A pinned source as one step reads it: at the `commit` that its run began with, or else at today's."""
        if not isinstance(content, PinnedContent):
            return content
        commit = commit or self._commit_of(content.url)
        return replace(content, url=_at_commit(content.url, commit), commit=commit, entry_url=entry_url)

    def _commit_of(self, url: str) -> str | None:
        if not url.startswith("hf://"):
            return None
        from marin.overrides.huggingface_hub import commit_of, repository_of

        if (repository := repository_of(url)) not in self._commits:
            self._commits[repository] = commit_of(repository)
        return self._commits[repository]

    def _require_apart(self, url: str, base: str, files: Mapping[str, FileInfo]) -> None:
        """Refuse a source that contains the store, since it would change with every launch."""
        folder, store = f"{os.path.realpath(base) if is_local(base) else base}/", f"{self._prefix}/"
        if store.startswith(folder) and (base == url or any((folder + name).startswith(store) for name in files)):
            raise MarinError(
                f"The source {url} takes in the store {self._prefix}. Narrow it, or give another --prefix."
            )

    def save_checksums(self) -> None:
        for url, checksums in self._unsaved.items():
            storage_for(self._prefix).write(self._cache_url(url), json.dumps(checksums).encode())
        self._unsaved.clear()

    def _load(self, url: str) -> Checksums:
        with contextlib.suppress(ValueError):  # a damaged cache only costs time
            cached = json.loads(storage_for(self._prefix).read(self._cache_url(url)) or b"{}")
            if isinstance(cached, dict) and all(isinstance(row, list) and len(row) == 3 for row in cached.values()):
                return cached
        return {}

    def _cache_url(self, url: str) -> str:
        return f"{self._prefix}/_sources/{hashlib.sha256(url.encode(errors='surrogateescape')).hexdigest()[:32]}.json"
