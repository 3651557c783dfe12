"""Manifests and digests: what a result, a part or a source holds, and where that lies."""

from __future__ import annotations

import contextlib
import hashlib
import json
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from marin.executor.step import Input
from marin.executor.store.storage import FileInfo, checksum, is_local, storage_for, to_path

if TYPE_CHECKING:
    from upath import UPath

# Relative name -> [size, CRC32C]. A lone file has the name "", so that renaming it changes nothing.
type Manifest = dict[str, Sequence[int]]

_SYNCED_FROM_BYTES = 1 << 20
_FILE_CLOCK_LAG_SECONDS = 0.02


def join(folder: str, name: str) -> str:
    return f"{folder}/{name}" if name else folder


def digest_of(files: Manifest, parts: Mapping[str, Manifest] | None = None) -> str:
    content = [files, parts] if parts else [files]
    return hashlib.sha256(json.dumps(content, sort_keys=True, separators=(",", ":")).encode()).hexdigest()[:32]


def take_manifest(folder: str, *, sync_all: bool) -> Manifest:
    """Checksum a folder that is about to be published, and make it durable.

    Small outputs are not synced: if a power cut truncates one, that is noticed and it is rebuilt.
    """
    storage = storage_for(folder)
    manifest: Manifest = {}
    for name, info in sorted(storage.files(folder).items()):
        path = join(folder, name)
        if sync_all or info.size >= _SYNCED_FROM_BYTES:
            storage.sync(path)
        manifest[name] = [info.size, checksum(path) if info.crc is None else info.crc]
    return manifest


def damage(manifest: Manifest, found: Mapping[str, FileInfo]) -> list[str]:
    """How a listing departs from a manifest, as far as can be told without reading the files."""
    return losses(manifest, found) + [f"{name} was added" for name in additions(manifest, found)]


def losses(manifest: Manifest, found: Mapping[str, FileInfo]) -> list[str]:
    problems = []
    for name, (size, crc) in manifest.items():
        info = found.get(name)
        if info is None:
            problems.append(f"{name} is missing")
        elif info.size != size:
            problems.append(f"{name} has {info.size} bytes, not {size}")
        elif info.crc not in (None, crc):
            problems.append(f"{name} was changed")
    return problems


def additions(manifest: Manifest, found: Mapping[str, FileInfo]) -> list[str]:
    return sorted(name for name in found if name not in manifest and not _is_litter(name))


def _is_litter(name: str) -> bool:
    """Whether a file is one that file managers, editors or Python leave behind in a folder."""
    return any(segment.startswith(".") or segment == "__pycache__" for segment in name.split("/"))


def differing_files(old: Manifest, new: Manifest) -> list[str]:
    return sorted(name for name in old.keys() | new.keys() if list(old.get(name, ())) != list(new.get(name, ())))


class Repair(NamedTuple):
    """How a pinned source's file differs from the run's first listing."""

    first_size: int
    size: int
    crc: int | None


@dataclass(frozen=True)
class Content:
    """What stands behind a resolved `Input`."""

    url: str
    manifest: Manifest
    parts: Mapping[str, Content] = field(default_factory=dict)
    prefix: str | None = None  # of the store, for a step's result
    find_after: Callable[[], dict[str, Input]] = field(default=dict, compare=False)  # see `Input.after`
    sealed: float = math.inf  # when its record was made

    @cached_property
    def digest(self) -> str:
        return digest_of(self.manifest, {name: part.manifest for name, part in self.parts.items()})

    @property
    def path(self) -> UPath:
        return to_path(self.url)

    @property
    def files(self) -> list[UPath]:
        own = [to_path(join(self.url, name)) for name in sorted(self.manifest)]
        return own + [path for name in sorted(self.parts) for path in self.parts[name].files]

    def files_and_repairs(self) -> tuple[list[UPath], dict[UPath, Repair]]:
        """See `Input.files_and_repairs`."""
        return self.files, {}

    @property
    def part_folders(self) -> dict[str, UPath]:
        return {name: self.parts[name].path for name in sorted(self.parts)}

    def edits(self, since: float = 0.0) -> list[str]:
        """The files on a disk whose bytes differ from the manifest.

        Only those modified after `sealed` and `since` are read.
        """
        if not is_local(self.url):
            return []
        moment = max(self.sealed, since) - _FILE_CLOCK_LAG_SECONDS
        problems = [f"part {name}: {problem}" for name, part in self.parts.items() for problem in part.edits(since)]
        for name, (_, crc) in self.manifest.items():
            path = join(self.url, name)
            with contextlib.suppress(FileNotFoundError):  # a listing shows that
                if os.stat(path).st_mtime > moment and checksum(path) != crc:
                    problems.append(f"{name or os.path.basename(path)} was changed")
        return problems

    @property
    def changeable_files(self) -> int:
        """How many files a running step has to watch. A bucket's results are checked by their listing beforehand."""
        if not is_local(self.url):
            return 0
        return len(self.manifest) + sum(len(part.manifest) for part in self.parts.values())

    def stamps(self) -> Iterator[object]:
        """For each of those files, a value that moves when it is written to, or None if the storage has none."""
        for content in (self, *self.parts.values()) if is_local(self.url) else ():
            yield from (os.stat(join(content.url, name)).st_mtime_ns for name in content.manifest)

    def below(self, subpath: str) -> Content:
        if not subpath:
            return self
        if subpath in self.manifest:
            manifest = {"": self.manifest[subpath]}
        else:
            folder = subpath + "/"
            manifest = {
                name.removeprefix(folder): entry for name, entry in self.manifest.items() if name.startswith(folder)
            }
        return replace(self, url=join(self.url, subpath), manifest=manifest, parts={})
