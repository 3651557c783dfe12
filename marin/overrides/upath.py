"""What Marin overrides in universal-pathlib: a file's name is only a name.

The library reads `std::vector.txt` as a chain of file systems, and on GCS `take#2` as a generation of `take`.
"""

from typing import Any

import fsspec
from upath import UPath, _chain, _protocol

_BUCKETS = ("gs://", "gcs://", "s3://", "hf://")  # which wrap no other file system, and so never start a chain
_match_protocol, _unchain = _protocol._match_protocol, _chain.FSSpecChainParser.unchain
_UNCHAINED = _chain.FSSpecChainParser()
_UNCHAINED.link = "\0"


def _protocol_if_known(path: str) -> str:
    protocol = _match_protocol(path)
    is_name = path.startswith(f"{protocol}::") and protocol not in fsspec.available_protocols()
    return "" if is_name else protocol


def _unchain_unless_in_bucket(parser: Any, path: str, /, **options: Any) -> Any:
    return _unchain(_UNCHAINED if path.startswith(_BUCKETS) else parser, path, **options)


_protocol._match_protocol = _protocol_if_known  # type: ignore[assignment]
_chain.FSSpecChainParser.unchain = _unchain_unless_in_bucket  # type: ignore[assignment, method-assign]


def literal_path(url: str, **options: Any) -> UPath:
    if url.startswith("gs://") and ("#" in url or "?" in url):
        options["version_aware"] = False
    return UPath(url, **options)
