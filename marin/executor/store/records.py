"""The store's records, and their one format."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from marin.errors import MarinError
from marin.executor.store.content import Manifest
from marin.executor.store.storage import storage_for

FORMAT = 1

type Status = Literal["done", "failed", "lost", "preempted", "interrupted", "cancelled"]
STATUSES = get_args(Status.__value__)

_TYPES: dict[str, Any] = {"int": int, "float": int | float, "str": str, "bool": bool, "dict": dict, "Manifest": dict}


class RecordError(MarinError):
    """A record that is damaged, or that a newer Marin wrote."""


@dataclass
class Start:
    """`N.start.json`: created by whoever wins attempt N. Paths are relative to the key's folder."""

    run: int  # the first attempt of the run that this one continues
    token: str  # tells the winner that the record is its own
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
    # The rest is for `done`, and repeats what planning needs, so that a cached step costs one read.
    digest: str | None = None
    files: Manifest = field(default_factory=dict)
    parts: dict[str, dict] = field(default_factory=dict)  # name -> the fields of `PartRecord`
    after: dict[str, dict] = field(default_factory=dict)
    watched: Any = None
    other_code: list[str] = field(default_factory=list)  # changes under which `--keep` let the run go on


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
    """A mark whose presence is the message: a pin, a hold, a request to cancel, a deletion."""

    time: float
    text: str = ""


def encode(record: Any) -> bytes:
    return json.dumps({"format": FORMAT, **vars(record)}, default=plain).encode()


def plain(value: Any) -> Any:
    """Facts and progress figures may be NumPy numbers, or anything else."""
    return value.tolist() if hasattr(value, "tolist") else str(value)


def load[R](kind: type[R], url: str) -> R | None:
    data = storage_for(url).read(url)
    if data is None:
        return None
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
