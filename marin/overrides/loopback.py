"""Switches that keep Ray and Google's clients from calling any address that the user did not name."""

import os
from typing import Any

# Ray reads these when it is imported.
_RAY = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # else, under `uv run`, each worker builds an environment of its own
    "RAY_worker_niceness": "0",
}
# Without this, Ray rewrites 127.0.0.1 to the machine's outward address.
_RAY_ON_ONE_MACHINE = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


def apply(*, one_machine: bool = True) -> None:
    """Set Ray's switches, for this process and those that it starts. Call it before importing Ray."""
    for name, value in (_RAY | _RAY_ON_ONE_MACHINE if one_machine else _RAY).items():
        os.environ.setdefault(name, value)


def storage_options(protocol: str) -> dict[str, Any]:
    """The fsspec options for a protocol. An emulator needs no credentials, and looking for some calls Google."""
    if protocol in ("gs", "gcs") and os.environ.get("STORAGE_EMULATOR_HOST"):
        return {"token": "anon", "endpoint_url": _emulator_url()}
    return {}


def _emulator_url() -> str:
    host = os.environ["STORAGE_EMULATOR_HOST"]
    return host if "://" in host else f"http://{host}"
