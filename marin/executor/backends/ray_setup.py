"""Starting Ray on this machine, or joining a cluster."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any

from marin.errors import MarinError
from marin.executor.store.redaction import redact_url
from marin.overrides import ray as overrides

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
    overrides.set_switches(one_machine=embedded or str(address).startswith(("127.", "localhost")))
    overrides.import_ray()
    import ray

    if ray.is_initialized():  # by the user, in a notebook
        yield False
        return
    try:
        with overrides.keeping_sigterm_handler():
            if embedded:
                _start_embedded()
            else:
                _join(str(address))
        yield embedded
    finally:
        overrides.shut_down()


def _start_embedded() -> None:
    import ray

    settings: dict[str, Any] = _QUIET | {"object_store_memory": _OBJECT_STORE_BYTES, "_node_ip_address": "127.0.0.1"}
    overrides.skip_library_serializers()
    with overrides.only_essential_processes(**_EMBEDDED_ENVIRONMENT):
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


def can_grow() -> bool:
    """Whether more nodes may join the cluster, so that a step which does not fit yet should wait for them."""
    return os.environ.get("MARIN_WAIT_FOR_NODES", "0") != "0" or overrides.has_autoscaler()
