"""What Marin overrides in Ray, and all that it uses of Ray's private parts. This is why Ray's version is fixed.

Importing this module does not import Ray, because `set_switches` has to come first. Run as a script, it is a
worker of the nodes that `only_essential_processes` starts.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import importlib
import os
import runpy
import signal
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

HEAD_NODE = "node:__internal_head__"  # a resource that only the head has
_NOTES = "marin"

_SWITCHES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, each worker builds an environment of its own
    "RAY_worker_niceness": "0",
}
# Without this, Ray rewrites 127.0.0.1 to the machine's outward address.
_SWITCHES_ON_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_NODE_SWITCHES = {
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    # A raylet mostly calls its object store a moment before that listens, and would wait a second to try again.
    "RAY_raylet_client_connect_timeout_milliseconds": "50",
    "RAY_raylet_client_num_connect_attempts": "200",
}


def set_switches(*, one_machine: bool = True) -> None:
    """Keep Ray from calling addresses that the user did not name. Ray reads these when it is imported."""
    for name, value in (_SWITCHES | _SWITCHES_ON_ONE_MACHINE if one_machine else _SWITCHES).items():
        os.environ.setdefault(name, value)


def import_ray() -> None:
    """Import Ray, and put off its import of `requests`, which takes a quarter of the time and is seldom used."""
    stand_in = types.ModuleType("requests")

    def withdraw() -> None:
        if sys.modules.get("requests") is stand_in:
            del sys.modules["requests"]

    def forward(name: str) -> Any:
        withdraw()
        return getattr(importlib.import_module("requests"), name)

    vars(stand_in)["__getattr__"] = forward
    sys.modules.setdefault("requests", stand_in)
    try:
        for name in ("ray._private.node", "ray._common.usage.usage_lib"):  # every start of Ray needs both
            importlib.import_module(name)
    finally:
        withdraw()


def skip_library_serializers() -> None:
    """Keep this process from importing Pydantic, Starlette and Arrow only to register Ray's ways to pickle them.

    Those serve Ray Serve and Ray Data. Steps exchange files, and the libraries' own pickling does for a config.
    """
    from ray.util import serialization_addons

    serialization_addons.apply = lambda context: None


def _run_worker() -> None:
    # Python searches a script's folder first, and the modules here have the names of the libraries that they override.
    sys.path[:] = [folder for folder in sys.path if folder != os.path.dirname(os.path.realpath(__file__))]
    gc.disable()
    import_ray()
    skip_library_serializers()
    gc.freeze()  # modules last as long as the process, so no collection need look at them
    gc.set_threshold(20_000)  # at Python's 700, collecting is a quarter of the time that importing JAX takes
    gc.enable()
    runpy.run_module("ray._private.workers.default_worker", run_name="__main__")


@contextlib.contextmanager
def only_essential_processes(**environment: str) -> Iterator[None]:
    """Nodes that start in this block get these variables, and no dashboard, autoscaler, log monitor or agents.

    The dashboard's head asks cloud metadata services about the machine even when the dashboard is off, and no switch
    stops it. The others serve nothing that Marin uses. They double the time to start, and on a busy machine the
    raylet gives up waiting for the agents.
    """
    from ray import _raylet
    from ray._private import node, ray_constants, services, utils

    python_command, start_raylet = services._build_python_executable_command_memory_profileable, node.Node.start_raylet

    def command(component: str, *args: Any, **kwargs: Any) -> list[str]:
        # A raylet must have its agents. This stand-in lasts until the raylet closes its pipe.
        if component in (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT):
            return ["/bin/sh", "-c", "exec cat"]
        return python_command(component, *args, **kwargs)

    def raylet(this: Any, *args: Any, **kwargs: Any) -> None:
        # A raylet waits for its agents to name their ports, and -1 is their way to say "not in use".
        for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
            port_name = getattr(_raylet, f"{name}_PORT_NAME")
            _raylet.persist_port(this._session_dir, this._node_id, port_name, -1)  # type: ignore[attr-defined]
        this._ray_params.worker_path = __file__
        start_raylet(this, *args, **kwargs)

    skipped = dict.fromkeys(("start_api_server", "start_monitor", "start_log_monitor"), lambda *args, **kwargs: None)
    replacements: dict[object, dict[str, Any]] = {
        node: {"wait_for_persisted_port": functools.partial(node.wait_for_persisted_port, poll_interval_ms=10)},
        node.Node: {"start_raylet": raylet, **skipped},
        services: {"_build_python_executable_command_memory_profileable": command},
        utils: {"get_dashboard_dependency_error": lambda: None},  # it finds out by importing them all
    }
    with contextlib.ExitStack() as undo:
        for owner, attributes in replacements.items():
            for name, value in attributes.items():
                undo.callback(setattr, owner, name, getattr(owner, name))
                setattr(owner, name, value)
        for name, text in (environment | _NODE_SWITCHES).items():
            if name not in os.environ:
                undo.callback(os.environ.pop, name)
                os.environ[name] = text
        yield


@contextlib.contextmanager
def keeping_sigterm_handler() -> Iterator[None]:
    """Keep our SIGTERM handler. `ray.init` installs one that exits on the spot, and would leave attempts open."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def shut_down() -> None:
    """Unlike `ray.shutdown`, this leaves none of an embedded Ray's processes behind, nor any that a step started."""
    import psutil
    import ray

    node = ray._private.worker._global_node
    processes: list[psutil.Process] = []
    started: list[Any] = [info for infos in node.all_processes.values() for info in infos] if node else []
    for info in started:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(info.process.pid)
            processes += [process, *process.children(recursive=True)]
    ray.shutdown()
    for process in processes:
        with contextlib.suppress(psutil.Error):
            process.kill()


def draining_nodes() -> set[str]:
    """The ids of the nodes that have had notice of preemption."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def post_note(key: str, text: str | None) -> None:
    """Leave a text where every process of the cluster can read it, or with None take it away."""
    from ray.experimental import internal_kv

    if text is None:
        internal_kv._internal_kv_del(key, del_by_prefix=True, namespace=_NOTES)
    else:
        internal_kv._internal_kv_put(key, text, namespace=_NOTES)


def first_note(prefix: str) -> str | None:
    """One of the texts whose keys start with `prefix`."""
    from ray.experimental import internal_kv

    keys = internal_kv._internal_kv_list(prefix, namespace=_NOTES)
    text = internal_kv._internal_kv_get(min(keys), namespace=_NOTES) if keys else None
    return text.decode() if text else None


def has_autoscaler() -> bool:
    """Whether the cluster may grow.

    `ray up` and KubeRay give their nodes a type, though they do not state their limits.
    """
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    worker: Any = ray._private.worker.global_worker
    return any(node.ray_node_type_name for node in get_cluster_resource_state(worker.gcs_client).node_states)


if __name__ == "__main__":
    _run_worker()
