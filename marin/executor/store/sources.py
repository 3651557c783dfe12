"""Sources: finding their files, checksumming them once, and noticing when they change under a step."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

from marin.basics.outages import Refused
from marin.errors import MarinError
from marin.executor.store.content import Content, Manifest, differing_files, join
from marin.executor.store.redaction import redact_url
from marin.executor.store.storage import FileInfo, absolute, checksum, is_local, storage_for, to_path

if TYPE_CHECKING:
    from upath import UPath

    from marin.executor.step import Input

type Checksums = dict[str, list]  # relative name -> [size, stamp, CRC32C]

_WILDCARD = re.compile(r"[*?\[]")
# File times are coarse, so a file this fresh could change again and keep its stamp.
_SETTLED_NANOSECONDS = 2_000_000_000


def _scan(url: str) -> tuple[str, dict[str, FileInfo]]:
    """The location that names are relative to, and the files."""
    storage = storage_for(url)
    wildcard = None if url.startswith("http") else _WILDCARD.search(url)
    try:
        if (is_local(url) or not wildcard) and (info := storage.info(url)):
            return url, {"": info}
        if files := storage.files(url):
            return url, files
        if wildcard:
            base = url[: url.rindex("/", 0, wildcard.start())]
            if files := {path[len(base) + 1 :]: info for path, info in storage.glob(url).items()}:
                return base, files
    except Refused:
        raise
    except OSError as error:
        raise MarinError(f"Cannot read the source {redact_url(url)}: {redact_url(str(error))}") from error
    problem = "matches no file" if wildcard else "does not exist, or holds no file"
    raise MarinError(
        f"The source {redact_url(url)} {problem}. Check the path. "
        "A relative one starts at the folder of the data file that names it, or else at the working folder."
    )


def local_files(url: str) -> list[UPath]:
    """A source's files on this machine, while an experiment is declared. The plan names one that is missing."""
    with contextlib.suppress(MarinError):
        if is_local(absolute(url)):
            base, files = _scan(absolute(url))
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

    def require_unchanged(self) -> None:
        now, checksums = _measure(*_scan(self.pattern), self.checksums)
        self.checksums.update(checksums)
        if changed := differing_files(self.manifest, now):
            names = ", ".join(redact_url(join(self.url, name)) for name in changed[:5])
            raise MarinError(f"A source has changed since the plan was made: {names}. Run the command again.")


@dataclass(frozen=True)
class PinnedContent(Content):
    """A source that counts by its pin. Nothing touches it until a step asks for its files."""

    pinned_digest: str = ""

    @cached_property
    def digest(self) -> str:
        return self.pinned_digest

    @property
    def path(self) -> UPath:
        return to_path(_scan(self.url)[0] if _WILDCARD.search(self.url) else self.url)

    @property
    def files(self) -> list[UPath]:
        base, files = _scan(self.url)
        return [to_path(join(base, name)) for name in sorted(files)]

    def below(self, subpath: str) -> Content:
        return PinnedContent(join(self.url, subpath), {}, pinned_digest=self.pinned_digest)


class Sources:
    """Resolves each source once for a plan, with the checksums that earlier launches left in the store."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._contents: dict[str, SourceContent] = {}
        self._unsaved: dict[str, Checksums] = {}

    def resolve(self, source: Input) -> Content:
        declared = join(str(source.url).rstrip("/"), source.subpath) if source.subpath else str(source.url)
        url = absolute(declared)
        if source.pin is not None:
            digest = hashlib.sha256(json.dumps([declared, source.pin]).encode()).hexdigest()[:32]
            return PinnedContent(url, {}, pinned_digest=digest)
        if url not in self._contents:
            base, files = _scan(url)
            self._require_apart(url, base, files)
            known = self._load(url) if any(info.crc is None for info in files.values()) else {}
            manifest, checksums = _measure(base, files, known)
            if checksums != known:
                self._unsaved[url] = checksums
            self._contents[url] = SourceContent(base, manifest, pattern=url, checksums=checksums)
        return self._contents[url]

    def _require_apart(self, url: str, base: str, files: Mapping[str, FileInfo]) -> None:
        """A source that takes in the store would change with every launch."""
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
