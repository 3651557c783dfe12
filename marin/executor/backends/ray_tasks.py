"""What runs as Ray tasks: the attempt of a step that needs only CPUs, and the shards of `ctx.map_parts`."""

from __future__ import annotations

import contextlib
import functools
import os
import time
import traceback
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import OutOfMemoryError, RayError, RayTaskError

from marin.basics import outages
from marin.errors import MarinError
from marin.executor.backends import capacity
from marin.executor.backends.ray_setup import can_grow
from marin.executor.step import Resources
from marin.executor.store.content import Manifest
from marin.executor.store.storage import rely_on
from marin.executor.worker import logs
from marin.executor.worker.context import Finished, ShardFunction, fill_part
from marin.executor.worker.job import Job
from marin.executor.worker.parts import Parts
from marin.executor.worker.retries import MAX_FRUITLESS
from marin.executor.worker.shipping import installed_snapshot
from marin.executor.worker.worker import run_attempt
from marin.overrides.ray import first_note, post_note

_SHARDS_IN_FLIGHT = 64  # or twice the cluster's cores; it is also the demand that an autoscaler sees
_LOOK_SECONDS = 2.0


@dataclass(frozen=True)
class Setting:
    """What every task of a launch shares. The snapshot is a reference, so that a worker fetches it only once."""

    snapshot_id: str
    snapshot: ray.ObjectRef
    embedded: bool

    def unpack(self, packed: bytes, *, gpu: float) -> Any:
        if not gpu:
            os.environ["JAX_PLATFORMS"] = "cpu"
        if installed_snapshot() != self.snapshot_id:
            ray.get(self.snapshot).install()
        return cloudpickle.loads(packed)


def pack(*objects: Any) -> bytes:
    try:
        return cloudpickle.dumps(objects)
    except Exception as error:
        raise MarinError(
            f"Its function or config cannot be sent to a worker ({type(error).__name__}: {error}). "
            "Create such objects inside the function, or use --backend inline."
        ) from error


def crash_cause(error: RayError) -> str:
    if isinstance(error, OutOfMemoryError):
        return "its node ran out of memory, and Ray killed its worker"
    return f"its worker or node died ({type(error).__name__})"


def task_options(needs: Resources) -> dict[str, Any]:
    selector = {capacity.ACCELERATOR_LABEL: needs.accelerator} if needs.accelerator else None
    return {
        "num_cpus": needs.cpu,
        "num_gpus": needs.gpu,
        "memory": needs.memory_bytes or None,
        "label_selector": selector,
        "max_retries": 0,  # a retry needs a new attempt or folder, so it is ours to make
    }


def require_visible_store(job: Job) -> None:
    """Refuse a local store that this node cannot see. It may have joined after the driver checked the others."""
    if "://" not in job.prefix and not os.path.exists(f"{job.prefix}/_runs/{job.launch}.json"):
        raise MarinError(f"The node {os.uname().nodename} cannot see {job.prefix}. Use a bucket or a shared folder.")


@ray.remote
def attempt_task(job: Job, packed: bytes, setting: Setting) -> None:
    require_visible_store(job)
    unpack = functools.partial(setting.unpack, packed, gpu=0)
    run_attempt(job, unpack, functools.partial(run_shards_on_ray, setting), in_driver=False)


def _shard(
    name: str, packed: bytes, url: str, logs_url: str, gpu: float, setting: Setting, places: frozenset[str]
) -> Manifest:
    rely_on(places)
    with logs.capture(logs_url, f"part-{name}"), _posting_outages(f"{logs_url}/{name}/"):
        try:
            fn, argument = setting.unpack(packed, gpu=gpu)
            return fill_part(fn, argument, url)
        except SystemExit as error:
            raise MarinError(f"The part {name} exited with status {error.code or 0} instead of returning.") from error
        except Exception:
            traceback.print_exc()
            raise


@contextlib.contextmanager
def _posting_outages(key: str) -> Iterator[None]:
    """In a shard: tell its step, which would otherwise show no sign that a source is down."""
    posted = False

    def post(line: str) -> None:
        nonlocal posted
        print(line)
        posted = True
        post_note(key, outages.current_outage())

    try:
        with outages.announcing(post):
            yield
    finally:
        if posted:
            post_note(key, None)


class _ShardOutages(contextlib.ExitStack):
    """In the step: makes its shards' outages its own, for its heartbeat, its watchdog and its ramp."""

    def __init__(self, logs_url: str) -> None:
        super().__init__()
        self._prefix = f"{logs_url}/"
        self._looked_at = time.monotonic()
        self._outage: str | None = None

    def look(self) -> None:
        if outages.known_places() and time.monotonic() - self._looked_at > _LOOK_SECONDS:
            self._looked_at, outage = time.monotonic(), first_note(self._prefix)
            if bool(outage) != bool(self._outage):
                self.close()
                if outage:
                    self.enter_context(outages.waiting_elsewhere(outage))
            self._outage = outage


_cpu_shard = ray.remote(_shard)
_gpu_shard = ray.remote(max_calls=1)(_shard)  # only a new process gives the GPU's memory back


def run_shards_on_ray(
    setting: Setting,
    job: Job,
    parts: Parts,
    fn: ShardFunction,
    arguments: Mapping[str, Any],
    needs: Resources,
    at_once: int | None,
) -> Iterator[Finished]:
    """Run the shards of `map_parts` as Ray tasks.

    They may use the waiting step's cores, and a lost worker costs one shard.
    """
    cluster = ray.cluster_resources()
    needs = capacity.fitted_to(needs, cluster) if setting.embedded else needs
    if arguments and (lack := capacity.shortfall(needs, ray.nodes())) and not can_grow():
        raise MarinError(f"Each of its parts {lack}.")
    task = (_gpu_shard if needs.gpu else _cpu_shard).options(**task_options(needs))
    window = at_once or max(_SHARDS_IN_FLIGHT, 2 * int(cluster.get("CPU", 0)))
    pending = deque(arguments)
    running: dict[ray.ObjectRef, tuple[str, str]] = {}
    losses: Counter[str] = Counter()
    ramp, shard_outages = capacity.Ramp(job.launched_at), _ShardOutages(f"{job.url}.logs")
    try:
        while pending or running:
            shard_outages.look()
            allowed = ramp.allows(window)
            while pending and len(running) + 1 <= allowed:
                name = pending.popleft()
                folder = parts.begin(name)
                shard = name, pack(fn, arguments[name]), parts.url(folder), f"{job.url}.logs", needs.gpu, setting
                running[task.remote(*shard, outages.known_places())] = name, folder
            ray.wait(list(running), timeout=_LOOK_SECONDS)
            finished: Finished = {}
            failure: BaseException | None = None
            for ref in ray.wait(list(running), num_returns=len(running), timeout=0)[0]:
                name, folder = running.pop(ref)
                try:
                    finished[name] = folder, ray.get(ref)
                except RayTaskError as error:
                    failure = error.cause
                    failure.add_note(f"In the part {name}:\n{error.traceback_str}")
                except RayError as error:
                    post_note(f"{job.url}.logs/{name}/", None)
                    parts.abandon(folder)
                    pending.appendleft(name)
                    losses[name] += 1
                    if losses[name] >= MAX_FRUITLESS["lost"]:
                        failure = MarinError(f"The part {name} was lost {losses[name]} times: {crash_cause(error)}.")
            if finished:
                yield finished
            if failure:
                raise failure
    finally:
        shard_outages.close()
        for ref in running:
            with contextlib.suppress(RayError):
                ray.cancel(ref, force=True)
