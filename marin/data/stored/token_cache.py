"""Token caches in Levanter's format, which its `TreeCache.load` opens.

They are written and read with tensorstore alone. Levanter's own writer would cost every worker the seconds and the
memory of importing JAX, and its chunks of a megabyte suit scans better than the short random reads of training.
"""

import functools
from dataclasses import dataclass

import numpy as np
import tensorstore as ts
from upath import UPath

from marin import Input
from marin.data.stored.arrays import offsets_of, read_array, write_array
from marin.data.stored.shards import list_shards, write_json
from marin.overrides.tensorstore import kvstore_of

_FIELD = "input_ids"
_SIZES = "bytes.npy"
_CHUNK, _CHUNKS_PER_FILE = 1 << 15, 1 << 9
_READ_CACHE_BYTES, _BROWSING_CACHE_BYTES = 200_000_000, 32_000_000


@dataclass(frozen=True)
class TokenDocuments:
    """Document i is `tokens[offsets[i]:offsets[i + 1]]`, from BOS to EOS. Its text is `bytes[i]` long in UTF-8."""

    tokens: np.ndarray
    offsets: np.ndarray
    bytes: np.ndarray

    def __len__(self) -> int:
        return len(self.bytes)

    def __getitem__(self, index: int) -> np.ndarray:
        index = range(len(self))[index]
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]


def write_cache(folder: UPath, documents: TokenDocuments) -> None:
    rows = len(documents)
    _write_array(folder / _FIELD / "data", documents.tokens)
    # Levanter keeps the number of rows where the first offset, always 0, would be.
    _write_array(folder / _FIELD / "offsets", np.concatenate([[rows], documents.offsets[1:]]))
    write_array(folder / _SIZES, documents.bytes)
    ledger = {
        "total_num_rows": rows,
        "shard_rows": {"": rows},
        "is_finished": True,
        "finished_shards": [""],
        "field_counts": {_FIELD: len(documents.tokens)},
    }
    write_json(folder / "shard_ledger.json", ledger)


def _write_array(folder: UPath, values: np.ndarray) -> None:
    """Encode in memory and store through fsspec, like every other output."""
    blosc = {"name": "blosc", "configuration": {"cname": "zstd", "clevel": 1, "shuffle": "shuffle"}}
    codec = {"name": "sharding_indexed", "configuration": {"chunk_shape": [_CHUNK], "codecs": ["bytes", blosc]}}
    per_file = _CHUNK * _CHUNKS_PER_FILE
    grid = {"name": "regular", "configuration": {"chunk_shape": [per_file]}}
    spec = {"driver": "zarr3", "metadata": {"chunk_grid": grid, "codecs": [codec]}}
    files = ts.KvStore.open("memory://").result()
    array = ts.open(spec, kvstore=files, create=True, dtype=values.dtype, shape=[len(values)]).result()
    for start in range(0, len(values), per_file):
        piece = values[start : start + per_file]
        array[start : start + len(piece)].write(piece, can_reference_source_data_indefinitely=True).result()
    (folder / "c").mkdir(parents=True, exist_ok=True)
    for key in files.list().result():
        (folder / key.decode()).write_bytes(files[key])


@functools.cache
def _context(cache_bytes: int) -> ts.Context:
    return ts.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})


def _open_array(folder: UPath, cache_bytes: int = _READ_CACHE_BYTES) -> "ts.Future[ts.TensorStore]":
    # A committed cache never changes, so what has been read need not be checked again.
    spec = {"driver": "zarr3", "kvstore": kvstore_of(folder), "recheck_cached_data": "open"}
    return ts.open(spec, read=True, context=_context(cache_bytes))


def open_tokens(folder: UPath) -> "ts.Future[ts.TensorStore]":
    """All of a cache's tokens as one array, to be read in ranges."""
    return _open_array(folder / _FIELD / "data")


def read_offsets(folder: UPath, cache_bytes: int = _READ_CACHE_BYTES) -> np.ndarray:
    return np.concatenate([[0], _open_array(folder / _FIELD / "offsets", cache_bytes).result().read().result()[1:]])


class CacheReader:
    """Single documents of a cache, with the fields of `TokenDocuments`. It reads little, and keeps little."""

    def __init__(self, folder: UPath) -> None:
        self._folder = folder
        self.offsets = read_offsets(folder, _BROWSING_CACHE_BYTES)

    @property
    def bytes(self) -> np.ndarray:
        return read_array(self._folder / _SIZES)

    def ids(self, row: int, start: int = 0, stop: int | None = None) -> np.ndarray:
        """A document's tokens, or a slice of them."""
        wanted = range(*self.offsets[row : row + 2].tolist())[start:stop]
        return self._tokens[wanted.start : max(wanted.stop, wanted.start)].read().result()

    @functools.cached_property
    def _tokens(self) -> ts.TensorStore:
        return _open_array(self._folder / _FIELD / "data", _BROWSING_CACHE_BYTES).result()


def read_cache(folder: UPath) -> TokenDocuments:
    tokens = open_tokens(folder).result().read().result()
    return TokenDocuments(tokens, read_offsets(folder), read_array(folder / _SIZES))


def read_token_documents(result: Input) -> TokenDocuments:
    """All the documents of a tokenized evaluation set, in memory."""
    caches = [read_cache(shard.path) for shard in list_shards(result)]
    return TokenDocuments(
        np.concatenate([cache.tokens for cache in caches]),
        offsets_of(np.concatenate([np.diff(cache.offsets) for cache in caches])),
        np.concatenate([cache.bytes for cache in caches]),
    )
