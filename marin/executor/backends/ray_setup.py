"""Starting Ray on this machine or joining a cluster, and the places where we reach into Ray's private parts."""

from __future__ import annotations

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from marin.errors import MarinError
from marin.executor.store.redaction import redact_url
from marin.overrides import loopback

_EMBEDDED_ENVIRONMENT = {
    # glibc would hand each large array back to the kernel. Keeping them took a CPU training step from 226 to 171 ms.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "4000000000",
    "MALLOC_ARENA_MAX": "1",
    # A worker that has imported JAX is worth seconds to the next step.
    "RAY_idle_worker_killing_time_threshold_ms": "600000",
    "RAY_enable_metrics_collection": "0",
    "RAY_task_events_report_interval_ms": "0",
}
_OBJECT_STORE_BYTES = 256 << 20  # steps exchange files, so it only ever holds configs
_QUIET: dict[str, Any] = {"logging_level": "error", "log_to_driver": False, "namespace": "marin"}


@contextlib.contextmanager
def connected(address: str | None) -> Iterator[bool]:
    """Yields whether Ray is embedded: started here, and ending with this block."""
    embedded = address in (None, "", "local")
    loopback.apply(one_machine=embedded or str(address).startswith(("127.", "localhost")))
    import ray

    if ray.is_initialized():  # by the user, in a notebook
        yield False
        return
    try:
        with _own_sigterm_handler():
            if embedded:
                _start_embedded()
            else:
                _join(str(address))
        yield embedded
    finally:
        _shut_down()


def _start_embedded() -> None:
    import ray

    settings: dict[str, Any] = _QUIET | {"object_store_memory": _OBJECT_STORE_BYTES, "_node_ip_address": "127.0.0.1"}
    with only_essential_processes(), _environment(_EMBEDDED_ENVIRONMENT):
        try:
            ray.init("local", include_dashboard=False, **settings)
        except Exception as error:  # Ray raises no narrower kind
            raise MarinError(
                f"Ray did not start on this machine. Try again, or use --backend inline. {error}"
            ) from error


def _join(address: str) -> None:
    import socket

    import ray

    remedy = "Give the address that `ray start --head` printed, from a node of that cluster, or leave it out."
    if "://" in address:
        raise MarinError(f"{redact_url(address)} is for Ray's client or job server. {remedy}")
    try:
        if address != "auto":  # Ray would keep trying a wrong address for minutes
            host, _, port = address.rpartition(":")
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, **_QUIET)
    except (OSError, OverflowError, ValueError, RuntimeError) as error:
        raise MarinError(f"Cannot join a Ray cluster at {address}: {str(error).rstrip('.')}. {remedy}") from error


@contextlib.contextmanager
def only_essential_processes() -> Iterator[None]:
    """Ray's dashboard head asks cloud metadata services about the machine even when the dashboard is off, and no
    switch stops it. The autoscaler, the log monitor and the two agents serve nothing that we use. They double the
    time to start, and on a busy machine the raylet gives up waiting for the agents."""
    from unittest.mock import patch

    from ray import _raylet
    from ray._private import node, ray_constants, services

    python_command, start_raylet = services._build_python_executable_command_memory_profileable, node.Node.start_raylet

    def command(component: str, *args: Any, **kwargs: Any) -> list[str]:
        # A raylet must have its agents. This stand-in lasts until the raylet closes its pipe.
        if component in (ray_constants.PROCESS_TYPE_DASHBOARD_AGENT, ray_constants.PROCESS_TYPE_RUNTIME_ENV_AGENT):
            return ["/bin/sh", "-c", "exec cat"]
        return python_command(component, *args, **kwargs)

    def raylet(this: Any, *args: Any, **kwargs: Any) -> None:
        # It waits for its agents to name their ports, and -1 is their way to say "not in use".
        for name in ("METRICS_AGENT", "METRICS_EXPORT", "DASHBOARD_AGENT_LISTEN", "RUNTIME_ENV_AGENT"):
            port_name = getattr(_raylet, f"{name}_PORT_NAME")
            _raylet.persist_port(this._session_dir, this._node_id, port_name, -1)  # type: ignore[attr-defined]
        start_raylet(this, *args, **kwargs)

    def skip(*args: Any, **kwargs: Any) -> None:
        pass

    with (
        patch.multiple(
            node.Node, start_raylet=raylet, start_api_server=skip, start_monitor=skip, start_log_monitor=skip
        ),
        patch.multiple(services, _build_python_executable_command_memory_profileable=command),
        _environment({"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}),
    ):
        yield


@contextlib.contextmanager
def _environment(defaults: dict[str, str]) -> Iterator[None]:
    added = defaults.keys() - os.environ.keys()
    os.environ.update({name: defaults[name] for name in added})
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


@contextlib.contextmanager
def _own_sigterm_handler() -> Iterator[None]:
    """`ray.init` installs one that exits on the spot, without ending our attempts."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def _shut_down() -> None:
    """Leaves none of an embedded Ray's processes behind, nor any that a step has started."""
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
    """Those that have had notice of preemption."""
    from ray._private.state import state

    return set(state.get_draining_nodes())


def can_grow() -> bool:
    """Whether more nodes may come. `ray up` and KubeRay give nodes a type, but do not tell Ray their limits."""
    import ray
    from ray.autoscaler.v2.sdk import get_cluster_resource_state

    if os.environ.get("MARIN_WAIT_FOR_NODES", "0") != "0":
        return True
    worker: Any = ray._private.worker.global_worker
    nodes = get_cluster_resource_state(worker.gcs_client).node_states
    return any(node.ray_node_type_name for node in nodes)
