"""The settings of Google Cloud Storage buckets that would make a long run cost more than its owner expects."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from marin.basics.formatting import byte_size
from marin.executor.store.storage import to_path
from marin.train.rehearsal.record import Check

_DAY = 86_400


def bucket_checks(prefix: str, sources: Iterable[str], saved_bytes_per_second: float) -> list[Check]:
    """Checks of the buckets' settings. They only warn, and read no object. A store that is not on GCS gets none."""
    if not prefix.startswith("gs://"):
        return []
    bucket = _bucket_of(prefix)
    settings = _settings_of(bucket)
    if settings is None:
        unread = f"Warning: cannot read the settings of {bucket}, which takes the permission storage.buckets.get."
        return [Check(name, True, f"{unread} Check this yourself.") for name in ("soft delete", "region")]
    others = sorted({_bucket_of(url) for url in sources if url.startswith(("gs://", "gcs://", "s3://"))} - {bucket})
    return [
        Check("soft delete", True, _deleted_objects(bucket, settings, saved_bytes_per_second)),
        Check("region", True, _regions(settings.get("location", "").upper(), others)),
    ]


def _deleted_objects(bucket: str, settings: dict[str, Any], saved_bytes_per_second: float) -> str:
    warnings = []
    if seconds := int(settings.get("softDeletePolicy", {}).get("retentionDurationSeconds", 0)):
        kept = f", which is about {byte_size(seconds * saved_bytes_per_second)}" if saved_bytes_per_second else ""
        warnings.append(
            f"Warning: soft delete makes {bucket} keep and bill every pruned checkpoint for {seconds / _DAY:g} days"
            f"{kept}. Turn it off with `gcloud storage buckets update {bucket} --clear-soft-delete`."
        )
    if settings.get("versioning", {}).get("enabled"):
        warnings.append(
            f"Warning: object versioning makes {bucket} keep and bill every pruned checkpoint. "
            f"Turn it off with `gcloud storage buckets update {bucket} --no-versioning`."
        )
    return " ".join(warnings) or f"{bucket} keeps no deleted objects."


def _regions(region: str, source_buckets: list[str]) -> str:
    places = {bucket: _region_of(bucket) for bucket in source_buckets}
    elsewhere = [f"{bucket} is in {place}" for bucket, place in places.items() if place not in (region, None)]
    unknown = [bucket for bucket, place in places.items() if place is None]
    detail = f"The store is in {region}, and no source is known to be in a bucket elsewhere."
    if elsewhere:
        detail = (
            f"Warning: the store is in the region {region}, but {' and '.join(elsewhere)}. "
            "Every byte that is read from another region is billed, so put the store or a copy beside the other."
        )
    return detail + f" The region of {', '.join(unknown)} cannot be read." * bool(unknown)


def _region_of(bucket: str) -> str | None:
    if bucket.startswith("s3://"):
        return "another cloud"
    return (_settings_of(bucket) or {}).get("location", "").upper() or None


def _settings_of(bucket: str) -> dict[str, Any] | None:
    try:
        return to_path(bucket).fs.call("GET", "b/{}", bucket.removeprefix("gs://"), json_out=True)
    except Exception:  # a role that may use a bucket's objects often may not see the bucket itself
        return None


def _bucket_of(url: str) -> str:
    protocol, _, rest = url.partition("://")
    return f"{'s3' if protocol == 's3' else 'gs'}://{rest.partition('/')[0]}"
