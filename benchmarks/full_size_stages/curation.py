"""The tasks of curation that are large only because the corpus is, at or near their real sizes."""

import dataclasses
import itertools
import math
import types
from collections.abc import Callable, Iterator, Sequence
from unittest import mock

import numpy as np

from full_size_stages import DOCUMENTS, SHARDS, SOURCES, Meter, Scenario
from full_size_stages.corpus import DOCUMENT_BYTES, HELD_OUT_MEGABYTES, SHARD_MEGABYTES, documents
from marin.data.curation import duplicates, shuffle
from marin.data.curation.contamination import EvalIndex, shared_index
from marin.data.curation.minhash import BANDS, KEY_COLUMNS, match_span, sign_shards
from marin.data.curation.spans import Span, TableFile
from marin.data.stored.documents import in_batches
from marin.data.stored.shards import Shard
from marin.executor.store.storage import to_path

ROWS = (BANDS + 1) * DOCUMENTS
ROW_BYTES = 8 * len(KEY_COLUMNS)
NGRAMS = SOURCES * HELD_OUT_MEGABYTES * 10**6 // 6
LOSING_SHARE = 0.2  # of the rows of signatures


def shuffle_tasks(files: int, meter: Meter) -> None:
    """One full file stands for all of them. So every row has copies, which is the worst case for matching."""
    store, rng = to_path(meter.prefix), np.random.default_rng(0)
    shuffle.write_sorted(
        store / "keys", {name: rng.integers(0, 2**64, shuffle.FILE_ROWS, np.uint64) for name in KEY_COLUMNS}
    )
    whole = Span(0, 2**64 - 1, [TableFile(store / "keys", shuffle.FILE_ROWS, "")] * files)
    ranges = shuffle.cut(whole, files)[10 : 10 + shuffle.loads_of(whole.files)]
    span = Span(ranges[0][0], ranges[-1][1], whole.files)
    rows = len(shuffle.read_span(dataclasses.replace(span, files=span.files[:1]), ["key"])["key"]) * files
    size = {"real": ROWS, "real_at_once": rows}
    with meter.stage("Merge signatures", rows, "rows", **size, needed_bytes=2 * ROW_BYTES * rows):
        shuffle._merge((span, ranges, KEY_COLUMNS), store / "merged")
    with meter.stage("Match signatures", rows, "rows", **size, needed_bytes=ROW_BYTES * rows):
        match_span((span, 0.65, True), store / "matched")


def direct_the_search(shards: int, meter: Meter) -> None:
    """The step's own work. Its tasks do not run: each reports the rows that it would have written."""
    parts, rng, folder = {}, np.random.default_rng(0), to_path(meter.prefix)

    def summary(fn: Callable, task: tuple) -> dict:
        if fn is sign_shards:
            rows = len(task[0]) * ROWS // SHARDS
            return {"files": [(f"{n}", shuffle.FILE_ROWS) for n in range(math.ceil(rows / shuffle.FILE_ROWS))]}
        if fn is match_span:
            return {"rows": int(LOSING_SHARE * 8 * shuffle.FILE_ROWS), "sample": sample(0, shards << 32)}
        uneven = task[2] != KEY_COLUMNS
        return {"files": [("table", shuffle.FILE_ROWS, sample(*keys) if uneven else []) for keys in task[1]]}

    def sample(first: int, last: int) -> list[int]:
        return rng.integers(first, last + 1, 32).tolist()

    def map_shards(ctx: object, fn: Callable, tasks: Sequence, stage: str, **_: int) -> Iterator[tuple[str, dict]]:
        names = [f"{stage}-{number:06d}" for number in range(len(tasks))]
        parts.update((name, folder / name) for name in names)
        return zip(names, (summary(fn, task) for task in tasks), strict=True)

    listed = [Shard(folder / f"{number}", DOCUMENTS // SHARDS, SHARD_MEGABYTES * 10**6) for number in range(shards)]
    with (
        mock.patch.multiple(duplicates, map_shards=map_shards, list_shards=lambda _: listed),
        mock.patch.object(shuffle, "map_shards", map_shards),
        meter.stage("Direct the search", shards, "shards", real=SHARDS),
    ):
        duplicates._search(
            duplicates.DuplicatesConfig({"all": None}, ("all",)), types.SimpleNamespace(parts=parts), True
        )
    cost = meter.costs.pop()
    meter.costs.append(dataclasses.replace(cost, stage=f"{cost.stage}, in {len(parts):,} parts"))


def screen_against_all_sources(hundredths: int, meter: Meter) -> None:
    """The index is of random hashes. It grows with the text, so any cost that depends on both shows as growth."""
    ngrams, folder = NGRAMS * hundredths // 100, to_path(meter.prefix)
    folder.mkdir()
    gaps = np.random.default_rng(0).integers(1, int(1.99 * 2**64 / ngrams), ngrams, np.uint64)
    EvalIndex(np.empty(0, np.uint64), np.cumsum(gaps, out=gaps)).write(folder)
    del gaps
    texts = (text.encode() for text in itertools.islice(documents(0), hundredths * 1_000_000 // DOCUMENT_BYTES))
    batches = list(in_batches((text, 0.0) for text in texts))
    with (
        meter.stage("Load the index, once in a worker", ngrams, "13-grams", real=NGRAMS),
        shared_index(folder, True) as index,
    ):
        index.contaminates(batches[0])
    size = sum(int(batch.sizes.sum()) for batch in batches)
    text = {"real": SHARDS * SHARD_MEGABYTES * 1e6, "real_at_once": size}
    with meter.stage("Search text in that index", size, "bytes", **text), shared_index(folder, True) as index:
        for batch in batches:
            index.contaminates(batch)


SCENARIOS = [
    Scenario(shuffle_tasks, shuffle.FAN_IN // 10, on_bucket=True),
    Scenario(direct_the_search, SHARDS // 10),
    Scenario(screen_against_all_sources, 2),
]
