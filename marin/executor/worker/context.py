"""`ctx`: what a step's function gets besides its config."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError
from marin.executor.step import Input, Resources, check_part_name
from marin.executor.store import records
from marin.executor.store.content import Manifest, take_manifest
from marin.executor.store.entry import Attempt
from marin.executor.store.records import End
from marin.executor.store.storage import storage_for, to_path
from marin.executor.store.store import Store
from marin.executor.worker import scratch
from marin.executor.worker.inputs import InputWatch
from marin.executor.worker.job import Job
from marin.executor.worker.parts import Parts
from marin.executor.worker.progress import Progress
from marin.executor.worker.stopping import Signals

if TYPE_CHECKING:
    from upath import UPath

type ShardFunction = Callable[[Any, UPath], object]
type Finished = dict[str, tuple[str, Manifest]]  # part name -> its folder and files
# Runs the shards of `map_parts`, and yields those that have finished, a few at a time.
type ShardRunner = Callable[[Job, Parts, ShardFunction, Mapping[str, Any], Resources, int | None], Iterator[Finished]]


@dataclass(frozen=True)
class Rank:
    """This process's place in its gang."""

    rank: int = 0
    world_size: int = 1
    coordinator: str | None = None


def fill_part(fn: ShardFunction, argument: Any, url: str) -> Manifest:
    fn(argument, _folder(url))
    return take_manifest(url, sync_all=True)


def run_shards_here(
    job: Job, parts: Parts, fn: ShardFunction, arguments: Mapping[str, Any], resources: Resources, at_once: int | None
) -> Iterator[Finished]:
    for name, argument in arguments.items():
        folder = parts.begin(name)
        yield {name: (folder, fill_part(fn, argument, parts.url(folder)))}


def _folder(url: str) -> UPath:
    storage_for(url).make_folder(url)
    return to_path(url)


class Context:
    def __init__(
        self,
        job: Job,
        attempt: Attempt,
        rank: Rank,
        parts: Parts,
        inputs: InputWatch | None,
        progress: Progress,
        signals: Signals,
        run_shards: ShardRunner,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self.name = job.name
        self.experiment = job.experiment  # the stem of the script
        self.resources = job.resources
        self.attempt = job.number
        self.rank = rank.rank
        self.world_size = rank.world_size
        self.coordinator = rank.coordinator  # "host:port" on rank 0's node, or None outside a gang
        self.output = _folder(job.url)
        self.warnings: list[str] = []
        self._job = job
        self._attempt = attempt
        self._parts = parts
        self._inputs = inputs  # only rank 0 watches them
        self._progress = progress
        self._signals = signals
        self._run_shards = run_shards
        self._cleanup = cleanup

    @cached_property
    def run_id(self) -> str:
        """An id that all attempts of one run share. The same key gets another id in another store."""
        return f"{self._job.key}-{self._attempt.entry.attempt(self._job.run).start.token[:8]}"

    @cached_property
    def store(self) -> Store:
        return Store(self._job.prefix)

    @cached_property
    def logs(self) -> UPath:
        """A folder for logs. It is kept with the result, but is not in its digest."""
        return _folder(self._attempt.logs_url)

    @property
    def earlier_logs(self) -> list[UPath]:
        """The `logs` of this run's earlier attempts, oldest first. One that logged nothing may have no folder."""
        return [to_path(self._attempt.entry.attempt(n).logs_url) for n in range(self._job.run, self._job.number)]

    @cached_property
    def scratch(self) -> Path:
        """A local folder that is removed when the step ends, or if it is killed, by the next step on its machine."""
        return self._cleanup.enter_context(scratch.folder())

    @cached_property
    def after(self) -> dict[str, Input]:
        """By step name, the results that this run's first attempt started `after`."""
        return {name: self.store.resolve(ref) for name, ref in self._job.after.items()}

    @property
    def preempted(self) -> bool:
        """Whether the machine is about to go: commit a part, then raise `Preempted`. Ranks learn it moments apart."""
        return self._signals.preempted

    def progress(self, done: float, total: float | None = None, **figures: Any) -> None:
        """Report how far the step has come.

        It is cheap enough to call often: the next heartbeat carries the latest call.
        """
        self._signals.raise_if_stopped()
        self._progress.report(done, total, figures)

    @property
    def must_reproduce(self) -> Manifest | None:
        """If this attempt rebuilds a deleted result, which must come out the same: the files of that one's output."""
        return self._job.expected.files if self._job.expected else None

    def may_correct(self, correction: str, *inputs: Input) -> bool:
        """Whether to apply a correction that the step's function declares, for one that can also work as it did before.

        Not if the saved parts, the result to be reproduced or one of `inputs` was made without it.
        """
        ends = [
            self._job.expected,
            *(records.load(End, f"{found.content.url}.end.json") for found in inputs if found.content),
        ]
        if any(end and correction not in (end.watched or {}).get("corrections", ()) for end in ends):
            self.forgo(correction)
        return correction in self._job.identity["watched"]["corrections"]

    def forgo(self, correction: str) -> None:
        """Record this result as made without a correction, so that later plans offer to run it again."""
        watched = self._job.identity["watched"]
        watched["corrections"] = [name for name in watched["corrections"] if name != correction]

    def warn(self, text: str) -> None:
        """Tell the user something without failing. It is printed when the step is done, and kept with the result."""
        print(f"Warning: {text}")
        self.warnings.append(text)

    def allow(self, seconds: float) -> None:
        """Give the watchdog this much more patience, until progress next advances or a part is committed."""
        self._progress.allow(seconds)

    @property
    def parts(self) -> MutableMapping[str, UPath]:
        """The committed parts, those of earlier attempts included, oldest first."""
        return self._parts.folders()

    @property
    def wanted_parts(self) -> set[str]:
        """The parts that other steps consume or wait for, by what the store says now."""
        return self._attempt.entry.reread().held_parts

    @contextlib.contextmanager
    def part(self, name: str) -> Iterator[UPath]:
        """A folder that is committed as a part when the block ends without an error.

        In a gang, every rank enters and gets the same folder. Rank 0 commits, so wait for the others inside the block.
        """
        self._signals.raise_if_stopped()
        folder = self._parts.begin(name)
        url = self._parts.url(folder)
        try:
            yield _folder(url)
        except Exception:
            self._parts.abandon(folder)
            raise
        self._commit({name: (folder, take_manifest(url, sync_all=True) if self.rank == 0 else {})})

    def map_parts(
        self,
        fn: ShardFunction,
        arguments: Mapping[str, Any],
        *,
        resources: Resources | None = None,
        at_once: int | None = None,
    ) -> None:
        """Call `fn(argument, folder)` for each part name that is not committed yet, in parallel, and commit each.

        In a gang, the ranks call it with the same names and share the parts out.
        """
        if at_once is not None and at_once < 1:
            raise MarinError(f"at_once is {at_once}. Make it 1 or more, or None for as many as there is room for.")
        for name in arguments:
            check_part_name(name)
        missing = {name: arguments[name] for name in self._parts.missing(arguments)}
        done = len(arguments) - len(missing)
        self.progress(done, len(arguments))
        shards = self._run_shards(self._job, self._parts, fn, missing, resources or Resources(), at_once)
        with contextlib.closing(shards):  # type: ignore[type-var]
            for finished in shards:
                self._commit(finished)
                done += len(finished)
                self.progress(done, len(arguments))

    def _commit(self, finished: Finished) -> None:
        awaited = not self._parts.held.isdisjoint(finished)
        self._parts.commit(
            finished, self._inputs.before_commit(len(finished), awaited=awaited) if self._inputs else None
        )
        self._progress.saved()

    def prune(self, name: str) -> bool:
        """Take a part out of the result and delete it. Returns False, and leaves it, if another step consumes it."""
        return self._parts.prune(name)
