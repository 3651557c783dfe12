"""The back end that runs steps on Ray. Import it only inside `ray_setup.connected`, which sets Ray's switches."""

from __future__ import annotations

import contextlib
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from marin.errors import MarinError
from marin.executor.backends import capacity
from marin.executor.backends.backend import Report
from marin.executor.backends.gang import Supervisor
from marin.executor.backends.ray_setup import can_grow
from marin.executor.backends.ray_tasks import Setting, attempt_task, crash_cause, pack, task_options
from marin.executor.step import Resources
from marin.executor.store.storage import is_local, storage_for
from marin.executor.worker.job import Job
from marin.executor.worker.shipping import Snapshot
from marin.executor.worker.worker import close_interrupted, describe
from marin.overrides.ray import HEAD_NODE

_TASKS_IN_FLIGHT = 32  # on a standing cluster, or twice its cores; it is also the demand that an autoscaler sees
_STOP_SECONDS = 8.0
_PROBE_SECONDS = 120.0


@dataclass(frozen=True)
class _Submitted:
    job: Job
    claimed: dict[str, float]
    supervisor: Any = None


def _is_supervised(needs: Resources) -> bool:
    return bool(needs.gpu) or needs.nodes > 1


class RayBackend:
    def __init__(self, prefix: str, snapshot: Snapshot, say: Callable[[str], None], *, embedded: bool) -> None:
        self._embedded = embedded
        self._snapshot = snapshot
        self._say = say
        self._setting = Setting(snapshot.id, ray.put(snapshot), embedded)
        self._cluster = ray.cluster_resources()
        self._claimed: Counter[str] = Counter()
        self._submitted: dict[ray.ObjectRef, _Submitted] = {}
        self._placeable: set[Resources] = set()
        self._ramp = capacity.Ramp(time.time())
        self._tasks: dict[Resources, Any] = {}
        if not embedded and is_local(prefix):
            _require_shared(prefix)

    def _fitted(self, needs: Resources) -> Resources:
        return capacity.fitted_to(needs, self._cluster) if self._embedded else needs

    def shortfall(self, needs: Resources) -> str | None:
        if needs in self._placeable:
            return None
        lack = capacity.shortfall(self._fitted(needs), ray.nodes())
        if lack and self._embedded:
            return f"{lack}. This is one machine: give --ray_address a larger cluster, or choose a smaller scale."
        if lack and not can_grow():
            return f"{lack}. Add nodes, or set MARIN_WAIT_FOR_NODES=1 if they are on their way."
        if lack:
            self._say(f"Waiting for the cluster to grow: a step {lack}.")
        self._placeable.add(needs)
        return None

    def _claim(self, needs: Resources) -> dict[str, float]:
        """What a step takes of the room that the scheduler hands out.

        On an embedded Ray that includes cores, which Marin counts itself because Ray would start more steps on the
        cores that a step lends to its shards.
        """
        if self._embedded:
            return capacity.bundle(self._fitted(needs)) | {"tasks": 1}
        return {} if _is_supervised(needs) else {"tasks": 1}

    def has_room(self, needs: Resources) -> bool:
        limits = self._cluster | {"tasks": self._ramp.allows(max(_TASKS_IN_FLIGHT, 2 * self._cluster.get("CPU", 0)))}
        claim = self._claim(needs).items()
        return not self._submitted or all(
            self._claimed[name] + amount <= limits.get(name, 0) + 1e-6 for name, amount in claim
        )

    def submit(self, job: Job, fn: Callable, config: Any) -> None:
        claimed, needs = self._claim(job.resources), self._fitted(job.resources)
        job = replace(job, resources=needs)
        packed, supervisor = pack(fn, config), None
        if _is_supervised(needs):
            job = job if self._embedded else replace(job, driver=None)
            # The head is the one node whose loss would end the cluster anyway. Ray ignores a soft affinity for it.
            supervisor = Supervisor.options(  # type: ignore[attr-defined]
                lifetime=None if self._embedded else "detached", resources={HEAD_NODE: 0.0001}, max_concurrency=4
            ).remote()
            ref = supervisor.run.remote(job, packed, self._snapshot, self._embedded)
        else:
            if needs not in self._tasks:
                self._tasks[needs] = attempt_task.options(**task_options(needs))
            ref = self._tasks[needs].remote(job, packed, self._setting)
        self._submitted[ref] = _Submitted(job, claimed, supervisor)
        self._claimed.update(claimed)

    def wait(self, seconds: float) -> list[Report]:
        return [self._collect(ref) for ref in ray.wait(list(self._submitted), timeout=seconds)[0]]

    def _collect(self, ref: ray.ObjectRef) -> Report:
        submitted = self._submitted.pop(ref)
        self._claimed.subtract(submitted.claimed)
        try:
            ray.get(ref)
        except RayTaskError as error:
            return Report(submitted.job, error=describe(error.cause))
        except RayError as error:
            return Report(submitted.job, crash=crash_cause(error))
        return Report(submitted.job)

    def interrupt(self) -> list[Job]:
        ending = {ref: submitted for ref, submitted in self._submitted.items() if submitted.job.driver}
        for ref, submitted in ending.items():
            # A task that has already begun finds its end record at the next heartbeat, and stops.
            if not close_interrupted(submitted.job) and submitted.supervisor is None:
                ray.cancel(ref)
        for ref in ray.wait(list(ending), num_returns=len(ending), timeout=_STOP_SECONDS)[1] if ending else ():
            if ending[ref].supervisor is None:
                ray.cancel(ref, force=True)
            else:
                ray.kill(ending[ref].supervisor)
        return [submitted.job for submitted in self._submitted.values() if not submitted.job.driver]


def _require_shared(prefix: str) -> None:
    """Refuse a local store that some node cannot see. Each node would otherwise write to a store of its own."""
    hosts = list({node["NodeManagerHostname"]: node for node in ray.nodes() if node["Alive"]}.values())
    storage, probe = storage_for(prefix), f"{prefix}/_runs/.{os.urandom(8).hex()}.probe"
    exists = ray.remote(num_cpus=0)(lambda: os.path.exists(probe))
    storage.create(probe, b"")
    try:
        answers = [
            exists.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)).remote()
            for node in hosts
        ]
        ray.wait(answers, num_returns=len(answers), timeout=_PROBE_SECONDS)
        for node, answer in zip(hosts, answers, strict=True):
            with contextlib.suppress(RayError):  # a node that is going away
                if not ray.get(answer, timeout=0):
                    raise MarinError(
                        f"The node {node['NodeManagerHostname']} ({node['NodeManagerAddress']}) cannot see the store "
                        f"{prefix}. Give --prefix a bucket, or a folder that every node has mounted there."
                    )
    finally:
        storage.delete(probe)
