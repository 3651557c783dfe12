"""The JSON records that the store keeps beside the data, and how they are written and read."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal, get_args

from marin.errors import MarinError
from marin.executor.store.content import Manifest
from marin.executor.store.storage import storage_for

FORMAT = 1

type Status = Literal["done", "failed", "lost", "preempted", "interrupted", "cancelled"]
STATUSES = get_args(Status.__value__)

_EDGE_BYTES = 1 << 14
_TYPES: dict[str, Any] = {"int": int, "float": int | float, "str": str, "bool": bool, "dict": dict, "Manifest": dict}


class RecordError(MarinError):
    """A record that is damaged, or that a newer Marin wrote."""


@dataclass
class Start:
    """`N.start.json`: created by whoever wins attempt N. Paths are relative to the key's folder."""

    run: int  # the first attempt of the run that this one continues
    token: str  # random, so that a worker whose request was repeated can tell its own record from a rival's
    launch: str
    time: float
    identity: dict  # name, config, code: see `Identity.record`
    inputs: dict[str, dict]  # by field path: {step, key, attempt, part, subpath, digest} or {url, pin, subpath, digest}
    after: dict[str, dict]  # by step name: {step, key, attempt, digest}
    adopted: dict[str, str]  # part name -> the record of an earlier attempt's part
    rerun: bool
    lease: float  # seconds without a heartbeat, after which the attempt is lost
    gpus: float
    resources: dict
    facts: dict
    owner: dict  # the process that holds the lease: host, pid, ...
    driver: dict | None  # the process that it cannot outlive, unless it is detached
    environment: dict  # git commit, versions


@dataclass
class Beat:
    """`N.beat`: rewritten while the attempt lives."""

    sequence: int
    time: float
    seconds: float = 0.0  # spent running, without the queue
    waiting_for: str | None = None  # set while it is queued
    done: float | None = None
    total: float | None = None
    figures: dict = field(default_factory=dict)
    seconds_left: float | None = None
    outage: str | None = None  # what the step is waiting for, while a store or a source is down
    saved_seconds: float = 0.0  # `seconds` when the last part was committed


@dataclass
class PartRecord:
    """`N.parts/<name>.part.json`: created once, when the part is complete."""

    name: str
    folder: str  # relative to the key's folder
    digest: str
    files: Manifest
    attempt: int
    order: int  # among its attempt's parts
    time: float = 0.0
    unchecked: str | None = None  # the stamps of the step's inputs, if they were not looked at for this part


@dataclass
class End:
    """`N.end.json`: created once, by the owner or by whoever finds the attempt lost."""

    status: Status
    run: int
    time: float
    seconds: float = 0.0
    lost_seconds: float = 0.0  # of work that no committed part holds
    error: str | None = None  # one line
    traceback: str | None = None
    warnings: list[str] = field(default_factory=list)
    # The rest is for `done`. It repeats all that a plan needs, so that a cached step costs one read.
    # `load_end` relies on `parts` standing just before `after`.
    digest: str | None = None
    files: Manifest = field(default_factory=dict)
    parts: dict[str, dict] = field(default_factory=dict)  # name -> the fields of `PartRecord`
    after: dict[str, dict] = field(default_factory=dict)
    watched: Any = None  # hashes of the code that is outside the key
    other_code: list[str] = field(default_factory=list)  # changes under which `--keep` let the run go on


class _LongEnd(End):
    """An `End` whose `parts` are read from `url` when they are first used."""

    url: str

    @cached_property
    def parts(self) -> dict[str, dict]:  # type: ignore[override]
        whole = load(End, self.url)
        if whole is None:
            raise damaged(self.url, "it was deleted while in use")
        return whole.parts


@dataclass
class Listing:
    """`listing-<id>.json`: the files of a pinned source, as the run's first attempt saw them."""

    files: dict[str, list]  # relative name -> [size, CRC32C or None]


@dataclass
class Pointer:
    """An item of `_gpu/`, the index of everything that has used GPUs."""

    name: str
    key: str


@dataclass
class Binding:
    """An item of `_kept/`: `--keep` has bound `step` to the run at `name` and `key`."""

    step: str
    name: str
    key: str


@dataclass
class Note:
    """The content of a marker file: a pin, a hold on a part, a request to cancel, or a deletion."""

    time: float
    text: str = ""


def encode(record: Any) -> bytes:
    return json.dumps({"format": FORMAT, **vars(record)}, default=plain).encode()


def plain(value: Any) -> Any:
    """A JSON value for a fact or a progress figure, which may be a NumPy number or any other object."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def load[R](kind: type[R], url: str) -> R | None:
    """The record at `url`, or None if there is no such file."""
    data = storage_for(url).read(url)
    return None if data is None else decode(kind, url, data)


def load_end(url: str) -> End | None:
    """An end record. Of a long one, only what stands before and after its `parts` is read until those are asked for.

    A large corpus has millions of parts, and a plan needs only each step's digest. So this goes by how `encode` lays
    the record out. Quotes inside JSON strings are escaped, so no name can imitate the two marks, and what follows a
    nested key called "after" does not parse. A record that is laid out otherwise is read whole.
    """
    storage = storage_for(url)
    head = storage.read_edge(url, _EDGE_BYTES)
    if head is None or len(head) < _EDGE_BYTES:
        return None if head is None else decode(End, url, head)
    before, has_parts, _ = head.partition(b', "parts": {')
    for size in (_EDGE_BYTES, 16 * _EDGE_BYTES) if has_parts else ():
        _, mark, after = (storage.read_edge(url, -size) or b"").rpartition(b', "after": {')
        with contextlib.suppress(RecordError):
            if mark:
                end = _LongEnd(**vars(decode(End, url, before + mark + after)))
                end.url = url
                del end.parts
                return end
    return load(End, url)


def decode[R](kind: type[R], url: str, data: bytes) -> R:
    try:
        fields = json.loads(data)
        if fields["format"] > FORMAT:
            raise RecordError(
                f"{url} has format {fields['format']}, and this Marin reads up to {FORMAT}. Upgrade Marin."
            )
        # Fields that a later release adds within one format are safe to ignore.
        known = {name: fields[name] for name in kind.__annotations__ if name in fields}
        for name, value in known.items():
            if not isinstance(value, _TYPES.get(str(kind.__annotations__[name]).partition("[")[0], object)):
                raise TypeError(f"{name} is {value!r:.40}")
        return kind(**known)
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise damaged(url, f"{type(error).__name__}: {error}") from error


def damaged(url: str, problem: str) -> RecordError:
    return RecordError(
        f"The record {url} is damaged ({problem}). Restore it from a copy, or delete it to have that work done again."
    )


def create(url: str, record: Any) -> bool:
    return storage_for(url).create(url, encode(record))


def write(url: str, record: Any) -> None:
    storage_for(url).write(url, encode(record))
