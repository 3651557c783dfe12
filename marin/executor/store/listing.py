"""Which files a source's path, folder or pattern stands for."""

from __future__ import annotations

import contextlib
import fnmatch
import glob
import os
import re
import stat
from collections import deque
from collections.abc import Iterator

from marin.basics.outages import Refused
from marin.errors import MarinError
from marin.executor.store.redaction import redact_url
from marin.executor.store.storage import Bucket, FileInfo, disk_info, is_local, links_upwards, storage_for

WILDCARD = re.compile(r"[*?\[]")


def list_source(url: str) -> tuple[str, dict[str, FileInfo]]:
    """The location that names are relative to, and the files. A lone file has the name ""."""
    try:
        storage = storage_for(url)
        base, files = _list_bucket(storage, url) if isinstance(storage, Bucket) else _list_disk(url)
    except Refused:
        raise
    except OSError as error:
        problem = f"{error.filename} cannot be opened ({error.strerror})" if error.filename else str(error)
        raise MarinError(
            f"Cannot read the source {redact_url(url)}: {redact_url(problem)}. Mend that, or leave it out."
        ) from error
    if files:
        return base, files
    problem = "matches no file" if base != url else "does not exist, or holds no file"
    raise MarinError(
        f"The source {redact_url(url)} {problem}. Check the path. "
        "A relative one starts at the folder of the data file that names it, or else at the working folder."
    )


def _split(url: str) -> tuple[str, list[str]]:
    """The folder above the first wildcard, and the segments from there on. A name that exists is not a pattern."""
    storage, segments = storage_for(url), url.split("/")
    for index, segment in enumerate(segments):
        if WILDCARD.search(segment):
            path = "/".join(segments[: index + 1])
            if is_local(url):
                exists = os.path.lexists(path)
            else:  # each look costs a request, so a segment with a star is always taken for a pattern
                exists = "*" not in segment and bool(storage.info(path) or storage.names(path))
            if not exists:
                return "/".join(segments[:index]), segments[index:]
    return url, []


def _list_bucket(bucket: Bucket, url: str) -> tuple[str, dict[str, FileInfo]]:
    base, pattern = (url, []) if url.startswith("http") else _split(url)
    if not pattern:
        return url, {"": info} if (info := bucket.info(url)) else bucket.files(url)
    try:
        found = bucket.glob("/".join([glob.escape(base), *pattern]))
    except FileNotFoundError:
        bucket.require_readable(base)  # which says so if the whole bucket is missing
        found = {}
    return base, {path[len(base) + 1 :]: info for path, info in found.items()}


def _list_disk(url: str) -> tuple[str, dict[str, FileInfo]]:
    base, pattern = _split(url)
    if pattern:
        paths = list(_matches(base, pattern))
    elif os.path.isdir(base):
        paths = [entry.path for folder in _folders_below(base, hidden=True) for entry in _entries(folder)]
    else:
        paths = list(_existing(base))
    return base, {path[len(base) + 1 :]: info for path in paths if (info := _file_info(path, path[len(base) :]))}


def _file_info(path: str, below: str) -> FileInfo | None:
    """A file's size and stamp, or None for a folder.

    Raises for what looks like a file and cannot be read as one, unless its name is hidden, as an editor's lock is.
    """
    try:
        status = os.stat(path)
    except OSError as error:
        if "/." in below or not (os.path.islink(path) or isinstance(error, PermissionError)):
            return None  # an editor's lock, or a file that was deleted while we looked
        raise _broken_link(path, error) from None
    if stat.S_ISFIFO(status.st_mode) and "/." not in below:
        raise OSError(0, "it is a pipe, which can be read only once", path)
    return disk_info(status) if stat.S_ISREG(status.st_mode) else None


def _broken_link(path: str, error: OSError) -> OSError:
    if not os.path.islink(path):
        return error
    return OSError(0, f"it is a link to {os.readlink(path)}: {error.strerror}", path)


def _matches(folder: str, pattern: list[str]) -> Iterator[str]:
    """The paths that match, as in a shell.

    A wildcard skips names that start with a dot, and `**` is any number of folders.
    """
    segment, rest = pattern[0], pattern[1:]
    if segment == "**":
        for below in _folders_below(folder, hidden=False):
            yield from _matches(below, rest or ["*"])
        return
    paths = list(_existing(f"{folder}/{segment}"))
    if not paths and WILDCARD.search(segment):
        names = [entry.name for entry in _entries(folder) if segment[0] == "." or entry.name[0] != "."]
        paths = [f"{folder}/{name}" for name in fnmatch.filter(names, segment)]
    for path in paths:
        if not rest:
            yield path
        elif _is_folder(path):
            yield from _matches(path, rest)


def _existing(path: str) -> Iterator[str]:
    """Unlike `os.path.lexists`, it does not take a folder that we may not enter for an empty one."""
    with contextlib.suppress(FileNotFoundError, NotADirectoryError):
        os.lstat(path)
        yield path


def _entries(folder: str) -> list[os.DirEntry]:
    try:
        with os.scandir(folder or "/") as entries:
            return sorted(entries, key=lambda entry: entry.name)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _is_folder(path: str) -> bool:
    """Whether a path is a folder.

    A broken link with no ending is an error: it may lead to data on an unmounted disk.
    """
    try:
        return stat.S_ISDIR(os.stat(path).st_mode)
    except OSError as error:
        if os.path.islink(path) and "." not in os.path.basename(path):
            raise _broken_link(path, error) from None
        return False


def _folders_below(top: str, *, hidden: bool) -> list[str]:
    """`top` and every folder in it, through links too.

    A link to a folder above itself is left out. Two links to one folder count as two folders, unless links form a
    circle: then each folder counts once, under the path with the fewest links.
    """

    def children(folder: str) -> list[os.DirEntry]:
        return [
            entry
            for entry in _entries(folder)
            if (hidden or entry.name[0] != ".")
            and (
                _is_folder(entry.path) if entry.is_symlink() and "/." not in entry.path[len(top) :] else entry.is_dir()
            )
            and not links_upwards(entry)
        ]

    found: list[str] = []
    trails: list[tuple[str, frozenset]] = [(top, frozenset())]
    while trails:
        folder, above = trails.pop()
        identity = _identity(folder)
        if identity in above:
            break
        found.append(folder)
        trails += [(entry.path, above | {identity}) for entry in children(folder)]
    else:
        return found
    once: dict[object, str] = {}
    pending = deque([top])
    while pending:
        folder = pending.popleft()
        if once.setdefault(_identity(folder), folder) == folder:
            for entry in children(folder):
                (pending.append if entry.is_symlink() else pending.appendleft)(entry.path)
    return list(once.values())


def _identity(folder: str) -> str:
    return os.path.realpath(folder or "/")  # not the inode, which some mounted buckets make up
