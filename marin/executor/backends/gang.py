"""Steps with GPUs or several nodes: a supervisor holds the lease, and a rank on each node calls the function."""

from __future__ import annotations

import contextlib
import functools
import socket
import threading
import time
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from marin.basics import outages
from marin.executor.backends import placement
from marin.executor.backends.ray_tasks import Setting, crash_cause, require_visible_store
from marin.executor.backends.sharing import Board, BoardVisit, SharedShards
from marin.executor.store.entry import Entry
from marin.executor.store.records import Status
from marin.executor.store.storage import rely_on
from marin.executor.worker.context import Rank, run_shards_here
from marin.executor.worker.job import Ending, Job
from marin.executor.worker.lease import claim
from marin.executor.worker.retries import why_not_retry
from marin.executor.worker.shipping import Snapshot
from marin.executor.worker.worker import STOP_CAUSES, Call, describe, stalled_cause
from marin.overrides.ray import draining_nodes

_REPORT_SECONDS = 0.5
# When a node dies, the other ranks raise errors before Ray has noticed. This long a silence shows the true cause.
_BLAME_SECONDS = 10.0
_START_SECONDS = 600.0  # the least that a watchdog allows for every rank's process to come up


@dataclass(frozen=True)
class RankReport:
    attempt: int
    rank: int
    beat_fields: dict[str, Any]
    seconds_stalled: float
    preempted: bool


@ray.remote(num_cpus=0)
class Supervisor:
    """The Ray actor that queues, retries and publishes one step's gang.

    On a standing cluster it is detached, and so needs no driver. Ranks call `report` while `run` lasts, so it needs a
    `max_concurrency` above one.
    """

    def __init__(self) -> None:
        self._gang: Gang | None = None

    def run(self, job: Job, packed: bytes, snapshot: Snapshot, embedded: bool) -> None:
        try:
            self._supervise(job, packed, Setting(snapshot.id, ray.put(snapshot), embedded))
        finally:
            # Nobody else would remove a detached actor. The delay lets this call's outcome reach the driver.
            threading.Timer(2, ray.kill, [ray.get_runtime_context().current_actor]).start()

    def _supervise(self, job: Job, packed: bytes, setting: Setting) -> None:
        require_visible_store(job)
        rely_on([job.prefix])
        suspects: Counter[str] = Counter()
        while lease := claim(job):
            self._gang = gang = Gang(job, packed, setting, suspects)
            lease.keep_alive(gang.beat_fields, gang.stop)
            lease.end(gang.run())
            with contextlib.suppress(Exception):  # a save that was cut short may hold terabytes
                lease.attempt.delete_uncommitted_parts()
            entry = lease.attempt.entry.reread()
            last = entry.attempts[-1]
            if gang.stopped or last.number != job.number or last.status in ("done", "interrupted"):
                return
            if why_not_retry(entry, job.retries):
                return
            job = replace(job, number=job.number + 1)

    def report(self, report: RankReport) -> bool:
        """Take a rank's progress. Returns whether the gang has had notice of preemption."""
        return bool(self._gang and self._gang.hear(report))

    def visit_board(self, attempt: int, visit: BoardVisit) -> Any:
        gang = self._gang
        return gang.board.visit(visit) if gang and gang.attempt == attempt else (None, [], "Its attempt is over.")


class Gang:
    """One attempt: from the queue until its ranks are gone."""

    def __init__(self, job: Job, packed: bytes, setting: Setting, suspects: Counter[str]) -> None:
        """`suspects` counts how often each node was to blame for an attempt. This one adds to it."""
        self.stopped: Status | None = None
        self.attempt = job.number
        self.board = Board(job.resources.nodes)
        self._suspects = suspects
        self._nodes: list[str] = []  # by rank
        self._blamed: int | None = None
        self._job = job
        self._packed = packed
        self._setting = setting
        self._waiting_for: str | None = None
        self._placed_at: float | None = None
        self._advanced_at = 0.0  # by the clock that stands still during outages
        self._heard_at: dict[int, float] = {}
        self._leader_fields: dict[str, Any] = {}
        self._noticed = False

    def beat_fields(self) -> dict[str, Any]:
        if self._placed_at is None:
            return {"waiting_for": self._waiting_for}
        return self._leader_fields | {"seconds": time.monotonic() - self._placed_at}

    def stop(self, status: Status) -> None:
        self.stopped = status

    def hear(self, report: RankReport) -> bool:
        if report.attempt != self._job.number or self._placed_at is None:
            return False
        now, fields = time.monotonic(), report.beat_fields
        if report.rank not in self._heard_at:
            self._advanced_at = outages.working_clock()
        self._heard_at[report.rank] = now
        self._advanced_at = max(self._advanced_at, outages.working_clock() - report.seconds_stalled)
        self._noticed = self._noticed or report.preempted
        if report.rank == 0:
            if "saved_seconds" in fields:  # the rank's clock started later than ours
                fields["saved_seconds"] += now - self._placed_at - fields["seconds"]
            self._leader_fields = fields
        return self._noticed

    def run(self) -> Ending:
        with contextlib.ExitStack() as cleanup:
            try:
                groups = placement.place(self._job.resources, self._suspects, self._keep_waiting)
                cleanup.callback(placement.release, groups)
                ending = self._run_ranks(groups, cleanup) if groups else None
            except RayError as error:
                ending = _ending_for(error)
        if self.stopped or ending is None:
            return Ending(self.stopped or "lost", STOP_CAUSES[self.stopped or "lost"])
        if self._noticed and ending.status == "lost":
            return replace(ending, status="preempted")
        if self._blamed is not None and ending.status in ("failed", "lost"):
            node = self._nodes[self._blamed]
            self._suspects[node] += 1
            if self._job.resources.nodes > 1:
                return replace(ending, error=f"{ending.error} (on {placement.host_of(node)})")
        return ending

    def _keep_waiting(self, waiting_for: str) -> bool:
        self._waiting_for = waiting_for
        return not self.stopped

    def _run_ranks(self, groups: list[PlacementGroup], cleanup: contextlib.ExitStack) -> Ending | None:
        job, needs = self._job, self._job.resources
        self._placed_at, self._advanced_at = time.monotonic(), outages.working_clock()
        ranks = [
            RankWorker.options(  # type: ignore[attr-defined]
                num_cpus=needs.cpu,
                num_gpus=needs.gpu,
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, index),
            ).remote()
            for group in groups
            for index in range(group.bundle_count)
        ]
        for rank in ranks:
            cleanup.callback(ray.kill, rank)
        self._nodes = placement.nodes_of(groups)
        coordinator = ranks[0].free_address.remote() if len(ranks) > 1 else None
        supervisor = ray.get_runtime_context().current_actor
        running = {
            rank.run.remote(job, self._packed, self._setting, index, coordinator, supervisor): index
            for index, rank in enumerate(ranks)
        }
        return self._await(running)

    def _await(self, running: dict[ray.ObjectRef, int]) -> Ending | None:
        """Wait for the ranks to end.

        The attempt is done only if every rank is. After a notice, rank 0 gets time to commit.
        """
        endings: dict[int, Ending] = {}
        failed_at = None
        while running and not self.stopped:
            # One at a time, because the first rank to fail is the one to blame.
            for ref in ray.wait(list(running), timeout=_REPORT_SECONDS)[0]:
                rank = running.pop(ref)
                self.board.ended.add(rank)
                try:
                    endings[rank] = ray.get(ref)
                except RayError as error:
                    endings[rank] = _ending_for(error)
                if endings[rank].status == "lost" and not endings[rank].traceback:
                    return self._blame(rank, endings[rank])
                if endings[rank].status in ("failed", "lost"):  # an error that it raised, perhaps for another's fault
                    failed_at = failed_at or time.monotonic()
            self._noticed = self._noticed or not draining_nodes().isdisjoint(self._nodes)
            if failed_at:
                unheard = [
                    rank for rank in running.values() if self._heard_at.get(rank, 0) < failed_at + _REPORT_SECONDS
                ]
                if not unheard:
                    break
                if time.monotonic() > failed_at + _BLAME_SECONDS:
                    if silent := [rank for rank in unheard if rank in self._heard_at]:
                        return self._blame(silent[0], Ending("lost", "it stopped answering"))
                    break
            elif hang := self._hang(list(running.values())):
                return hang
        if self.stopped:
            return None
        for status in ("failed", "lost", "preempted", "interrupted"):
            if (first := next((rank for rank, ending in endings.items() if ending.status == status), None)) is not None:
                return self._blame(first, endings[first])
        if lost := self.board.uncommitted():
            return Ending(
                "failed",
                f"The part {lost[0]} was never committed, because rank 0 did not map it. "
                "Give `map_parts` the same names on every rank: it shares them out itself.",
            )
        return endings[0]

    def _hang(self, ranks: list[int]) -> Ending | None:
        limit, now = self._job.watchdog, time.monotonic()
        if limit is None or not ranks:
            return None
        starting = len(self._heard_at) < self._job.resources.nodes
        if outages.working_clock() - self._advanced_at > (max(limit, _START_SECONDS) if starting else limit):
            quietest = min(ranks, key=lambda rank: self._heard_at.get(rank, 0))
            silent = now - self._heard_at.get(quietest, 0) > limit / 2
            self._blamed = quietest if silent else None
            return Ending("lost", stalled_cause(limit) + f", and rank {quietest} stopped answering" * silent)
        for rank in ranks:
            if now - self._heard_at.get(rank, now) > limit:
                return self._blame(rank, Ending("lost", f"it stopped answering for {limit:g} seconds"))
        return None

    def _blame(self, rank: int, ending: Ending) -> Ending:
        self._blamed = rank
        return replace(ending, error=f"rank {rank}: {ending.error}") if self._job.resources.nodes > 1 else ending


def _ending_for(error: RayError) -> Ending:
    if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
        return Ending("failed", describe(error.cause), error.traceback_str)
    return Ending("lost", crash_cause(error))


@ray.remote
class RankWorker:
    def free_address(self) -> str:
        host = ray.util.get_node_ip_address()
        with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as listener:
            return f"{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"

    def run(
        self, job: Job, packed: bytes, setting: Setting, rank: int, coordinator: str | None, supervisor: Any
    ) -> Ending:
        require_visible_store(job)
        rely_on(job.places)
        # An actor keeps its cores while it waits, so shards on other workers could starve. The ranks run them.
        shared = SharedShards(rank, lambda visit: ray.get(supervisor.visit_board.remote(job.number, visit)))
        run_shards = shared if job.resources.nodes > 1 else run_shards_here
        call = Call(job, Rank(rank, job.resources.nodes, coordinator), run_shards, may_exit=True)

        def report() -> None:
            progress = call.progress
            state = RankReport(
                job.number, rank, progress.beat_fields(), progress.seconds_stalled, call.signals.preempted
            )
            if ray.get(supervisor.report.remote(state)):
                call.signals.give_notice()

        def keep_reporting() -> None:
            while True:  # until the supervisor kills this process
                with contextlib.suppress(RayError):
                    report()
                time.sleep(_REPORT_SECONDS)

        threading.Thread(target=keep_reporting, name="marin-report", daemon=True).start()
        attempt = Entry(job.prefix, job.name, job.key).attempt(job.number)
        ending = call.run(attempt, functools.partial(setting.unpack, packed, gpu=job.resources.gpu))
        report()
        return ending
