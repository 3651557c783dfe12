"""What Marin sets for tensorstore, which reaches buckets with a client of its own and not through fsspec."""

import math
import os
from typing import Any

import fsspec.config
from upath import UPath

from marin.basics import outages
from marin.errors import MarinError
from marin.overrides.loopback import storage_options

_BUCKET_DRIVERS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}
_LONGEST_PAUSE_SECONDS = 10

# It has no timeout otherwise.
os.environ.setdefault("TENSORSTORE_CURL_LOW_SPEED_TIME_SECONDS", f"{outages.SILENCE_SECONDS:.0f}")


def follow_emulator() -> None:
    """Where gcsfs uses an emulator, send tensorstore there too. Call it before opening a gs:// array."""
    if url := storage_options("gs").get("endpoint_url"):
        # Levanter reads what lies beside a checkpoint's arrays through its own gcsfs, which would seek credentials.
        for protocol in ("gs", "gcs"):
            fsspec.config.conf.setdefault(protocol, {}).setdefault("token", "anon")
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", url)
        # Without a token, it would ask Google's metadata service for one.
        os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")


def kvstore_of(folder: UPath) -> dict[str, Any]:
    """How tensorstore names a folder of the store."""
    if folder.protocol in ("", "file", "local"):
        return {"driver": "file", "path": f"{folder.path}/"}
    if folder.protocol not in _BUCKET_DRIVERS:
        raise MarinError(f"Arrays cannot be read from {folder.protocol}://. Use a folder or a bucket as --prefix.")
    follow_emulator()
    bucket, _, path = folder.path.partition("/")
    driver = _BUCKET_DRIVERS[folder.protocol]
    # It repeats requests by itself, by default for a quarter of an hour. The first four pauses are shorter.
    tries = 4 + math.ceil(outages.outage_seconds() / _LONGEST_PAUSE_SECONDS)
    retries = {"max_retries": tries, "initial_delay": "1s", "max_delay": f"{_LONGEST_PAUSE_SECONDS}s"}
    return {"driver": driver, "bucket": bucket, "path": f"{path}/", f"{driver}_request_retries": retries}
