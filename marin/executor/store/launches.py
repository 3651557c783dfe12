"""`<prefix>/_runs/`: one record for each launch, with its graph and keys, followed by numbered additions."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from marin.executor.store import records
from marin.executor.store.storage import storage_for

_FILE = re.compile(r"(\d{8}T\d{12}-[0-9a-f]{8}-[0-9a-f]{6})(?:\.(\d+))?\.json")


@dataclass
class Launch:
    """One run of an experiment's script: its steps, the keys that they were given, and how it ended."""

    id: str  # <UTC time>-<series>-<random>
    time: float
    experiment: str  # the script's stem
    script: str
    scale: str | None
    run_only: str | None
    driver: dict
    # In dependency order, by name: {key (None while unknown), inputs: [step names], after: [step names],
    # parts: {step name: [part names]}, sources: [URLs], target: bool, facts}. A step that failed before it had an
    # attempt also has `error`.
    steps: dict[str, dict]
    status: str = "running"  # or done, failed, refused, interrupted; a killed driver leaves "running"
    ended: float | None = None
    label: str | None = None  # the user's word for this launch's results. It is in no key

    @property
    def series(self) -> str:
        """An id that is shared by all launches of one script at one scale, with the same `--run_only` and label."""
        return series_in(self.id)


@dataclass
class Addition:
    """What a launch learned after it began. Each is a new file, because a bucket cannot append."""

    keys: dict[str, str] = field(default_factory=dict)
    status: str | None = None
    ended: float | None = None
    chosen: dict[str, dict] = field(default_factory=dict)  # as in `Launch.steps`, for steps whose settings were chosen
    errors: dict[str, str] = field(default_factory=dict)  # of the steps that failed before they had an attempt


def series_of(script: str, scale: str | None, run_only: str | None, label: str | None = None) -> str:
    terms = (script, scale, run_only, label) if label else (script, scale, run_only)
    return hashlib.sha256(repr(terms).encode()).hexdigest()[:8]


def series_in(launch_id: str) -> str:
    return launch_id.split("-")[1]


def new_id(series: str) -> str:
    seconds, nanoseconds = divmod(time.time_ns(), 10**9)
    moment = time.strftime("%Y%m%dT%H%M%S", time.gmtime(seconds))
    return f"{moment}{nanoseconds // 1000:06d}-{series}-{os.urandom(3).hex()}"


def launch_url(prefix: str, launch_id: str, addition: int | None = None) -> str:
    return f"{prefix}/_runs/{launch_id}{'' if addition is None else f'.{addition}'}.json"


def list_launches(prefix: str) -> dict[str, list[int]]:
    """Launch id -> the numbers of its additions, oldest launch first."""
    matches = [
        match for name in sorted(storage_for(prefix).names(f"{prefix}/_runs")) if (match := _FILE.fullmatch(name))
    ]
    launches: dict[str, list[int]] = {match[1]: [] for match in matches if not match[2]}
    for match in matches:
        if match[2] and match[1] in launches:
            launches[match[1]].append(int(match[2]))
    return launches


def read_launch(prefix: str, launch_id: str, additions: list[int]) -> Launch | None:
    launch = records.load(Launch, launch_url(prefix, launch_id))
    if launch is None:
        return None
    urls = [launch_url(prefix, launch_id, number) for number in sorted(additions)]
    for addition in filter(None, storage_for(prefix).map(lambda url: records.load(Addition, url), urls)):
        launch.steps |= addition.chosen
        for name, key in addition.keys.items():
            launch.steps[name]["key"] = key
        for name, error in addition.errors.items():
            launch.steps[name]["error"] = error
        launch.status = addition.status or launch.status
        launch.ended = addition.ended or launch.ended
    return launch


def labelled_keys(prefix: str) -> dict[str, dict[str, str | None]]:
    """For each label, the key that its latest launch with a step gave that step. Launches without one count as "".

    This reads only the latest launch of each series.
    """
    listed = list_launches(prefix)
    latest = sorted({series_in(launch_id): launch_id for launch_id in listed}.values())
    labels: dict[str, dict[str, str | None]] = {}
    for launch in filter(None, storage_for(prefix).map(lambda each: read_launch(prefix, each, listed[each]), latest)):
        labels.setdefault(launch.label or "", {}).update({name: step["key"] for name, step in launch.steps.items()})
    return labels


class LaunchedKeys:
    """Finds the key that the latest launch with a step gave it.

    A store may hold thousands of launches of a megabyte each, so they are read newest first, only as far back as a
    question needs, and once for as long as `_runs/` stays as it is.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        # The listing, how many of its launches have been read, and their keys. Replaced whole, for the sake of threads.
        self._scan: tuple[dict[str, list[int]], int, dict[str, str | None]] = {}, 0, {}

    def __call__(self, names: Iterable[str]) -> dict[str, str | None]:
        """Each name's key in the latest launch that has that step.

        It is None if that launch has not worked it out yet. A step that is in no launch is left out.
        """
        wanted, listed, scan = set(names), list_launches(self._prefix), self._scan
        _, read, keys = scan if scan[0] == listed else (listed, 0, {})
        for launch_id, additions in itertools.islice(reversed(listed.items()), read, None):
            if wanted <= keys.keys():
                break
            if launch := read_launch(self._prefix, launch_id, additions):
                keys = {name: step["key"] for name, step in launch.steps.items()} | keys
            read += 1
        self._scan = listed, read, keys
        return {name: keys[name] for name in wanted & keys.keys()}
