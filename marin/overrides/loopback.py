"""Keeps Google's clients on loopback when the bucket is an emulator's."""

import os
from typing import Any


def storage_options(protocol: str) -> dict[str, Any]:
    """The fsspec options for a protocol. An emulator needs no credentials, and looking for some calls Google."""
    if protocol in ("gs", "gcs") and os.environ.get("STORAGE_EMULATOR_HOST"):
        return {"token": "anon", "endpoint_url": _emulator_url()}
    return {}


def _emulator_url() -> str:
    host = os.environ["STORAGE_EMULATOR_HOST"]
    return host if "://" in host else f"http://{host}"
