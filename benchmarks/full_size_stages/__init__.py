"""The scenarios of full_size.py, and the meter that they measure their stages with.

A scenario builds what it needs at the given size, and runs each stage inside `meter.stage`:

    def committing(size: int, meter: Meter) -> None:
        step = ...
        with meter.stage("Commit parts", size, "parts", real=SHARDS):
            run_steps([step], prefix=meter.prefix, backend="inline")

    SCENARIOS = [Scenario(committing, 100)]
"""

import contextlib
import gc
import os
import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

# The real run.
DOCUMENTS = 28_000_000_000
SHARDS = 315_000
SOURCES = 292
CELLS = 200
UPDATES = 400_000
LAUNCHES = 1_000

TASK_MEMORY = 4e9
_FILE_EVENTS = {"open", "os.stat", "os.listdir", "os.scandir", "os.link", "os.rename", "os.remove"}


@dataclass(frozen=True)
class Scenario:
    """`run(size, meter)` is called at `size` and at ten times that, each time in a new process."""

    run: Callable[[int, "Meter"], None]
    size: int
    on_bucket: bool = False  # whether `meter.prefix` is on the GCS emulator, or else in a local folder


@dataclass(frozen=True)
class Cost:
    stage: str
    units: float
    unit: str
    real: float
    real_at_once: float
    limits: Mapping[str, float]
    needed_bytes: float | None
    requests: int
    bytes: int
    seconds: float
    memory: int


class Meter:
    """`folder` is for a scenario's own files, and `prefix` is an empty store.

    On a bucket, requests and bytes are those that pass a proxy in front of the emulator. On a disk, a request is the
    opening, listing, `stat`, linking, renaming or removal of a path in `folder`, and bytes are all that were read and
    written.
    """

    def __init__(self, folder: Path, prefix: str, bucket_traffic: Callable[[], tuple[int, int]] | None) -> None:
        self.folder = folder
        self.prefix = prefix
        self.costs: list[Cost] = []
        self._traffic = bucket_traffic or self._disk_traffic
        self._file_events = 0
        if bucket_traffic is None:
            sys.addaudithook(self._count_file_event)
            os.stat = _audited_stat

    @contextlib.contextmanager
    def stage(
        self,
        name: str,
        units: float,
        unit: str,
        *,
        real: float,
        real_at_once: float | None = None,
        limits: Mapping[str, float] | None = None,
        needed_bytes: float | None = None,
    ) -> Iterator[None]:
        """Measure work on `units`, of which the real run has `real`.

        Memory is projected to `real_at_once`, if one process never handles more. `limits` are on the projected
        "seconds", "memory", "requests" or "bytes". Memory is the whole process's, so keep set-up small or free it.
        """
        gc.collect()
        Path("/proc/self/clear_refs").write_text("5")  # restarts the record of the peak
        (requests, moved), began = self._traffic(), time.process_time()
        yield
        seconds, after = time.process_time() - began, self._traffic()
        figures = after[0] - requests, after[1] - moved, seconds, 1024 * _proc_figure("status", "VmHWM")
        bounds = {"memory": TASK_MEMORY, **(limits or {})}
        self.costs.append(Cost(name, units, unit, real, real_at_once or real, bounds, needed_bytes, *figures))

    def _count_file_event(self, event: str, arguments: tuple) -> None:
        self._file_events += event in _FILE_EVENTS and str(arguments[0]).startswith(str(self.folder))

    def _disk_traffic(self) -> tuple[int, int]:
        return self._file_events, _proc_figure("io", "rchar") + _proc_figure("io", "wchar")


def _audited_stat(path: str, *, stat: Callable = os.stat, **options: object) -> os.stat_result:
    """Python raises no audit event of its own for `stat`."""
    sys.audit("os.stat", path)
    return stat(path, **options)


def _proc_figure(file: str, name: str) -> int:
    return int(re.findall(rf"{name}:\s+(\d+)", Path("/proc/self", file).read_text())[0])
