"""What Marin sets for tensorstore, which reaches buckets with a client of its own and not through fsspec."""

import os

import fsspec.config
from upath import UPath

from marin.errors import MarinError
from marin.overrides.loopback import storage_options

_BUCKET_DRIVERS = {"gs": "gcs", "gcs": "gcs", "s3": "s3"}


def follow_emulator() -> None:
    """Where gcsfs uses an emulator, send tensorstore there too. Call it before opening a gs:// array."""
    if url := storage_options("gs").get("endpoint_url"):
        # Levanter reads what lies beside a checkpoint's arrays through its own gcsfs, which would seek credentials.
        for protocol in ("gs", "gcs"):
            fsspec.config.conf.setdefault(protocol, {}).setdefault("token", "anon")
        os.environ.setdefault("TENSORSTORE_GCS_HTTP_URL", url)
        # Without a token, it would ask Google's metadata service for one.
        os.environ.setdefault("GOOGLE_AUTH_TOKEN_FOR_TESTING", "emulator")


def kvstore_of(folder: UPath) -> dict[str, str]:
    """How tensorstore names a folder of the store."""
    if folder.protocol in ("", "file", "local"):
        return {"driver": "file", "path": f"{folder.path}/"}
    if folder.protocol not in _BUCKET_DRIVERS:
        raise MarinError(f"Arrays cannot be read from {folder.protocol}://. Use a folder or a bucket as --prefix.")
    follow_emulator()
    bucket, _, path = folder.path.partition("/")
    return {"driver": _BUCKET_DRIVERS[folder.protocol], "bucket": bucket, "path": f"{path}/"}
