"""The few operations that the store needs, on a disk or on any fsspec bucket. Paths are absolute paths or URLs."""

from __future__ import annotations

import base64
import contextlib
import functools
import itertools
import os
import re
import shutil
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, TYPE_CHECKING, Any, NamedTuple

from marin.basics import outages
from marin.overrides import loopback

if TYPE_CHECKING:
    from upath import UPath

REWRITE_SECONDS = 1.1  # GCS refuses more than one write a second to an object
_REQUESTS_AT_ONCE = 64
_ITEMS_AT_ONCE = 4096
_CHUNK = 1 << 20


class FileInfo(NamedTuple):
    size: int
    crc: int | None  # CRC32C, where the storage supplies it
    stamp: str | None  # changes whenever the file does, where the storage can tell


def absolute(location: str | os.PathLike[str]) -> str:
    """The one spelling of a path or URL."""
    text = str(location).removeprefix("file://").removeprefix("local://")
    if "://" not in text:
        return os.path.abspath(os.path.expanduser(text))
    protocol, rest = text.split("://", 1)
    return f"{'gs' if protocol == 'gcs' else protocol}://{rest.rstrip('/')}"


def is_local(url: str) -> bool:
    return "://" not in url


def to_path(url: str) -> UPath:
    from marin.overrides.upath import literal_path

    return literal_path(url) if is_local(url) else literal_path(url, **_bucket_options(url.split("://")[0]))


def rely_on(urls: Iterable[str]) -> None:
    """In a worker: the plan has reached these places, so an outage is waited out from the first request on."""
    for url in urls:
        if not is_local(url):
            _bucket_options(url.split("://")[0])
            outages.rely_on([url])


def storage_for(url: str) -> Disk | Bucket:
    if is_local(url):
        return _DISK
    protocol = url.split("://")[0]
    return _bucket(protocol, tuple(_bucket_options(protocol).items()))


def checksum(url: str) -> int:
    """The CRC32C of a file, by reading it."""
    import google_crc32c

    crc = 0
    with storage_for(url).open(url) as file:
        while chunk := file.read(_CHUNK):
            crc = google_crc32c.extend(crc, chunk)
    return crc


class Disk:
    """A store on a disk.

    It calls the OS itself, since fsspec's local create is not atomic, and fsspec is slow to import.
    """

    def open(self, path: str) -> IO[bytes]:
        return open(path, "rb")

    def read(self, path: str) -> bytes | None:
        try:
            with open(path, "rb", buffering=0) as file:
                return file.read()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def read_edge(self, path: str, size: int) -> bytes | None:
        """At most the first `size` bytes of a file, or the last ones if `size` is negative."""
        try:
            with open(path, "rb", buffering=0) as file:
                if size < 0:
                    file.seek(max(file.seek(0, os.SEEK_END) + size, 0))
                return file.read(abs(size))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def create(self, path: str, data: bytes) -> bool:
        """Create the file whole, unless it exists. Returns whether this call did."""
        temporary = self._write_beside(path, data, durable=True)
        try:
            os.link(temporary, path)
        except FileExistsError:
            return os.path.samefile(temporary, path)  # NFS reports this when it has repeated our own request
        finally:
            os.unlink(temporary)
        return True

    def write(self, path: str, data: bytes) -> None:
        os.replace(self._write_beside(path, data, durable=False), path)

    def _write_beside(self, path: str, data: bytes, *, durable: bool) -> str:
        folder = os.path.dirname(path)
        self.make_folder(folder)
        temporary = f"{folder}/.{os.urandom(8).hex()}.tmp"
        try:
            with open(temporary, "xb") as file:
                file.write(data)
                if durable:
                    file.flush()
                    os.fsync(file.fileno())
        except BaseException:
            self.delete(temporary)
            raise
        return temporary

    def make_folder(self, path: str) -> None:
        if not os.path.isdir(path):
            os.makedirs(path, exist_ok=True)

    def sync(self, path: str) -> None:
        with open(path, "rb") as file:
            os.fsync(file.fileno())

    def names(self, folder: str) -> list[str]:
        """The files and folders directly in `folder`."""
        try:
            return os.listdir(folder)
        except (FileNotFoundError, NotADirectoryError):
            return []

    def info(self, path: str) -> FileInfo | None:
        """A file's size and stamp, or None unless `path` is a file."""
        return disk_info(os.stat(path)) if os.path.isfile(path) else None

    def files(self, folder: str) -> dict[str, FileInfo]:
        """Every file below `folder`, by relative name. Links are followed."""
        return dict(self.each_file(folder))

    def each_file(self, folder: str) -> Iterator[tuple[str, FileInfo]]:
        """Like `files`, one at a time, for a folder with millions."""
        pending = [""]
        while pending:
            below = pending.pop()
            # Something may be deleted while we look.
            with contextlib.suppress(FileNotFoundError, NotADirectoryError), os.scandir(f"{folder}/{below}") as entries:
                for entry in entries:
                    with contextlib.suppress(FileNotFoundError):
                        if entry.is_file():
                            yield below + entry.name, disk_info(entry.stat())
                        elif entry.is_dir() and not links_upwards(entry):
                            pending.append(f"{below}{entry.name}/")

    def delete(self, path: str) -> None:
        """Delete a file or a whole folder, if it is there."""
        with contextlib.suppress(FileNotFoundError):
            if os.path.isdir(path) and not os.path.islink(path):
                shutil.rmtree(path)
            else:
                os.unlink(path)

    delete_file = delete

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        return [function(item) for item in items]


def disk_info(stat: os.stat_result) -> FileInfo:
    # The change time also moves when a tool edits a file and restores its modification time.
    return FileInfo(stat.st_size, None, f"{stat.st_mtime_ns}:{stat.st_ctime_ns}")


def links_upwards(entry: os.DirEntry) -> bool:
    if not entry.is_symlink():
        return False
    folder, target = os.path.realpath(os.path.dirname(entry.path)), os.path.realpath(entry.path)
    return os.path.commonpath([folder, target]) == target


class Bucket:
    """A store in a bucket: the operations of `Disk` through fsspec. It caches no listing, and waits out outages."""

    def __init__(self, protocol: str, options: dict[str, Any]) -> None:
        import fsspec

        self._fs = fsspec.filesystem(protocol, **options)
        self._protocol = protocol
        self._written: dict[str, float] = {}

    def open(self, path: str) -> IO[bytes]:
        return self._fs.open(path, "rb")

    def read(self, path: str) -> bytes | None:
        try:
            return self._fs.cat_file(path)
        except FileNotFoundError:
            return None

    def read_edge(self, path: str, size: int) -> bytes | None:
        try:
            return self._fs.cat_file(path, *((size, None) if size < 0 else (0, size)))
        except FileNotFoundError:
            return None
        except Exception as error:
            if getattr(error, "code", None) != 416:  # how GCS answers any range of an empty object
                raise
            return b""

    def create(self, path: str, data: bytes) -> bool:
        try:
            self._fs.pipe_file(path, data, mode="create")
        except FileExistsError:
            return self.read(path) == data  # the reply to our own create was lost, and the client tried again
        return True

    def write(self, path: str, data: bytes) -> None:
        if path in self._written:
            time.sleep(max(0.0, self._written[path] + REWRITE_SECONDS - time.monotonic()))
        self._fs.pipe_file(path, data)
        self._written[path] = time.monotonic()

    def make_folder(self, path: str) -> None:
        """Buckets have no folders."""

    def sync(self, path: str) -> None:
        """An object is durable once it is visible."""

    def names(self, folder: str) -> list[str]:
        base = self._fs._strip_protocol(folder).rstrip("/") + "/"
        paths = (entry["name"] for entry in self._list(folder, recursive=False))
        return [name for path in paths if path.startswith(base) and (name := path[len(base) :].rstrip("/"))]

    def files(self, folder: str) -> dict[str, FileInfo]:
        return dict(self.each_file(folder))

    def each_file(self, folder: str) -> Iterator[tuple[str, FileInfo]]:
        base = self._fs._strip_protocol(folder).rstrip("/") + "/"
        for entry in self._list(folder, recursive=True):
            if entry["name"].startswith(base) and _is_file(entry):
                yield entry["name"][len(base) :], _bucket_info(entry)

    def _list(self, folder: str, *, recursive: bool) -> Iterable[dict]:
        # gcsfs's `ls` and `find` would follow an empty listing with more requests, in case the path names a file.
        if hasattr(self._fs, "each_listed"):
            return self._fs.each_listed(folder, recursive=recursive)
        try:
            return self._fs.find(folder, detail=True).values() if recursive else self._fs.ls(folder, detail=True)
        except FileNotFoundError:
            return []

    def info(self, path: str) -> FileInfo | None:
        try:
            entry = self._fs.info(path)
        except FileNotFoundError:
            return None
        return _bucket_info(entry) if _is_file(entry) else None

    def require_readable(self, url: str) -> None:
        """Raise if the bucket is missing or refuses us.

        Permission to read is enough, even without permission to list.
        """
        folder = re.split(r"[*?\[]", url)[0].rpartition("/")[0] if url.count("/") > 2 else url
        try:
            self.names(f"{folder}/.marin-probe")
        except outages.Refused:
            if not self.info(url):
                raise

    def glob(self, pattern: str) -> dict[str, FileInfo]:
        entries = self._fs.glob(pattern, detail=True)
        return {
            name if "://" in name else f"{self._protocol}://{name.lstrip('/')}": _bucket_info(entry)
            for name, entry in entries.items()
            if _is_file(entry)
        }

    def delete(self, path: str) -> None:
        self.map(self.delete_file, [f"{path}/{name}" for name in self.files(path)] or [path])

    def delete_file(self, path: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(path)

    def map[T, R](self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Apply `function` to many items at once, so that their requests share one round trip's wait."""
        from concurrent.futures import ThreadPoolExecutor

        results: list[R] = []
        with ThreadPoolExecutor(_REQUESTS_AT_ONCE) as pool:
            for batch in itertools.batched(items, _ITEMS_AT_ONCE):  # each item that waits in the pool takes 2 kB
                try:
                    results += pool.map(function, batch) if len(batch) > 1 else map(function, batch)
                except KeyboardInterrupt:
                    outages.abandon_waits()  # or the pool would wait for its threads through an outage
                    raise
        return results


def _is_file(entry: dict) -> bool:
    return entry["type"] == "file" and not entry["name"].endswith("/")


def _bucket_info(entry: dict) -> FileInfo:
    crc = int.from_bytes(base64.b64decode(entry["crc32c"]), "big") if entry.get("crc32c") else None
    stamp = entry.get("generation") or entry.get("ETag") or entry.get("blob_id") or entry.get("mtime")
    return FileInfo(int(entry.get("size") or 0), crc, str(stamp) if stamp else None)


def _bucket_options(protocol: str) -> dict[str, Any]:
    """The options for a protocol's file system, which from here on is one that waits out outages."""
    from marin.overrides.fsspec import make_patient

    make_patient(protocol)
    # fsspec would hand this option to its HTTP client, which does not know it.
    uncached = {} if protocol.startswith("http") else {"use_listings_cache": False}
    return uncached | loopback.storage_options(protocol)


@functools.cache
def _bucket(protocol: str, options: tuple[tuple[str, Any], ...]) -> Bucket:
    return Bucket(protocol, dict(options))


_DISK = Disk()
