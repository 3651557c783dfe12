"""Finding duplicates in tasks: sign each shard, then match each range of signature keys.

A document has one key for its exact text, and one for each band of its MinHash signature. Documents that share a key
are candidates. Each row also carries two bits of every MinHash value, so a candidate is confirmed without its text.
"""

from collections.abc import Sequence

import numpy as np
import xxhash
from rensa import RMinHash
from upath import UPath

from marin.data.curation import shuffle
from marin.data.curation.shuffle import Table, read_span, sample_of, write_sorted
from marin.data.curation.spans import ROW_BITS, TABLE, Span
from marin.data.curation.words import split_words
from marin.data.stored.arrays import offsets_of, scramble
from marin.data.stored.documents import Batch, read_batches
from marin.data.stored.shards import Json, Shard

SHINGLE_WORDS = 3
PERMUTATIONS = 128
BANDS, BAND_ROWS = 25, 5  # documents with a Jaccard similarity of 0.7 share a band 99 times in 100
_SKETCH = ("sketch0", "sketch1", "sketch2", "sketch3")
_EXACT = np.uint64(1)  # the lowest bit of a key says whether it stands for the exact text
_BLOCK_ROWS = 1 << 20  # compared at once
KEY_COLUMNS = ("key", "id", *_SKETCH)
LOSER_COLUMNS = ("key", "near", "winner")  # here the key is the id of the document that goes


def sign_shards(task: tuple[Sequence[tuple[int, Shard]], bool], folder: UPath) -> Json:
    """Write the rows of these numbered shards, in sorted files of about `FILE_ROWS`."""
    shards, unicode = task
    files: list[tuple[str, int]] = []
    pending: list[Table] = []

    def write_pending() -> None:
        name = f"keys-{len(files):04d}.parquet"
        table = {column: np.concatenate([some.pop(column) for some in pending]) for column in KEY_COLUMNS}
        files.append((name, write_sorted(folder / name, table)))
        pending.clear()

    for number, shard in shards:
        first_id = number << ROW_BITS
        for batch in read_batches(shard):
            pending.append(_rows(batch, first_id, unicode))
            first_id += len(batch)
            if sum(len(table["key"]) for table in pending) >= shuffle.FILE_ROWS:
                write_pending()
    if pending:
        write_pending()
    return {"files": files}


def _rows(batch: Batch, first_id: int, unicode: bool) -> Table:
    words = split_words(batch.texts, unicode=unicode)
    shingles, first = words.ngrams(SHINGLE_WORDS)
    counts = np.diff(np.searchsorted(first, words.offsets))
    signed = np.flatnonzero(counts)
    offsets = offsets_of(counts[signed]).astype(np.uint64)
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(scramble(shingles), offsets, PERMUTATIONS, 0)
    signatures = scramble(np.array(matrix.to_rows(), np.uint64).reshape(-1, PERMUTATIONS))

    bands = np.tile(np.arange(BANDS, dtype=np.uint64), (len(signed), 1))
    for row in range(BAND_ROWS):
        bands = scramble(bands + signatures[:, row : BANDS * BAND_ROWS : BAND_ROWS])
    two_bits = (signatures & np.uint64(3)).reshape(-1, len(_SKETCH), 32) << np.arange(0, 64, 2, dtype=np.uint64)
    sketches = np.repeat(two_bits.sum(axis=2), BANDS, axis=0)
    # An exact key is confirmed by 256 more bits of hash: among billions of documents, 63 bits alone would collide.
    checks = [[xxhash.xxh3_64_intdigest(text, seed + 1) for seed in range(len(_SKETCH))] for text in batch.texts]

    ids = np.uint64(first_id) + np.arange(len(batch), dtype=np.uint64)
    return {
        "key": np.concatenate([batch.hashes | _EXACT, bands.ravel() & ~_EXACT]),
        "id": np.concatenate([ids, np.repeat(ids[signed], BANDS)]),
        **dict(zip(_SKETCH, np.concatenate([np.array(checks, np.uint64), sketches]).T, strict=True)),
    }


def match_span(task: tuple[Span, float, bool], folder: UPath) -> Json:
    """Write the documents that resemble an earlier one, each with that one's id. If asked, give a sample of them."""
    span, threshold, sampled = task
    found = _matches(read_span(span, KEY_COLUMNS), threshold)
    verdicts = _best_verdicts({name: np.concatenate([some.pop(name) for some in found]) for name in LOSER_COLUMNS})
    # Duplicates gather in some sources, so their ids are far from evenly spread.
    sample = {"sample": sample_of(verdicts["key"])} if sampled else {}
    return {"rows": write_sorted(folder / TABLE, verdicts), **sample}


def _matches(table: Table, threshold: float) -> list[Table]:
    order = np.argsort(table["key"], kind="stable")  # ids rise within a key, since the files are in order
    keys = table.pop("key")[order]
    found = []
    for start in range(1, max(len(keys), 2), _BLOCK_ROWS):
        block = keys[start - 1 : start + _BLOCK_ROWS]
        later = np.flatnonzero(block[1:] == block[:-1]) + start
        losers, exact = order[later], keys[later] & _EXACT
        least = np.where(exact, 1.0, threshold)
        # Compare each row only with the first row that has its key, or else with the row before. Comparing all pairs
        # would take quadratic time.
        first, previous = order[np.searchsorted(keys, keys[later])], order[later - 1]
        winners = np.where(_similarity(table, losers, first) >= least, first, previous)
        confirmed = _similarity(table, losers, winners) >= least
        columns = table["id"][losers], np.uint64(1) - exact, table["id"][winners]
        found.append({name: column[confirmed] for name, column in zip(LOSER_COLUMNS, columns, strict=True)})
    return found


def _similarity(table: Table, first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate the Jaccard similarity, allowing for different MinHash values whose two bits agree by chance."""
    differing = np.zeros(len(first))
    for name in _SKETCH:
        bits = table[name][first] ^ table[name][second]
        differing += np.bitwise_count((bits | (bits >> np.uint64(1))) & np.uint64(0x5555555555555555))
    return 1 - differing / PERMUTATIONS / 0.75


def _best_verdicts(table: Table) -> Table:
    """One row for each document: an exact match before a near one, and then the earliest."""
    order = np.lexsort((table["winner"], table["near"], table["key"]))
    _, firsts = np.unique(table["key"][order], return_index=True)
    return {name: column[order[firsts]] for name, column in table.items()}


def read_losers(shard: Span) -> dict[int, tuple[bool, int]]:
    """For each duplicate in a shard, by row: whether it is only near, and the id of the document that it repeats."""
    table = _best_verdicts(read_span(shard, LOSER_COLUMNS))
    rows = zip(*(table[column].tolist() for column in LOSER_COLUMNS), strict=True)
    return {key - shard.first: (bool(near), winner) for key, near, winner in rows}
