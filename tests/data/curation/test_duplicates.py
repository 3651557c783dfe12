import random

import fsspec
import numpy as np
import pytest
from fsspec.spec import AbstractBufferedFile
from upath import UPath

from marin import Context, MarinError, run_steps
from marin.data import DataSpec, prepare, read, read_stats
from marin.data.curation import contamination, duplicates, hash_sets, minhash, shuffle
from marin.data.curation.spans import Span, TableFile
from marin.data.curation.step import screen
from tests.data.corpora import build, prose, write_source


@pytest.fixture
def search(tmp_path):
    """Runs the search on 200 documents in 25 shards, and gives its result and each shard's removed rows."""
    originals = prose(1, 120, words=(40, 50))
    copies = [text + random.Random(text).choice(["", " more"]) for text in originals[:80]]
    documents = read("read", write_source(tmp_path, "a", originals + copies), shard_megabytes=0.0025).output

    def search(store):
        found = duplicates.find_duplicates("duplicates", {"a": documents})
        screened = screen("screen", "a", documents, duplicates=found.output, evaluation=None)
        outcome = run_steps([screened], prefix=str(tmp_path / store), backend="inline")
        return outcome[found], outcome[screened]

    return search


@pytest.fixture
def miniature(monkeypatch):
    """The limits of a large corpus, so low that every kind of round takes place."""

    def shrink():
        for name, value in {"FAN_IN": 4, "FILES_PER_LOAD": 2, "FILE_ROWS": 500}.items():
            monkeypatch.setattr(shuffle, name, value)
        monkeypatch.setattr(duplicates, "MOST_SIGNING_TASKS", 10)
        monkeypatch.setattr(duplicates, "MOST_LOSER_FILES", 2)
        monkeypatch.setattr(minhash, "_BLOCK_ROWS", 100)

    return shrink


def test_a_search_in_rounds_removes_the_same_and_keeps_no_scratch(search, miniature):
    _, expected = search("plain")
    miniature()
    found, screened = search("rounds")
    assert screened.digest == expected.digest
    assert sum(row["documents"] for row in read_stats(screened)["removed"].values()) == 80
    assert {part.rpartition("-")[0].rstrip("0123456789") for part in found.parts} == {"sign", "merge.losers"}
    assert sum(part.startswith("sign") for part in found.parts) <= 10


@pytest.mark.parametrize("last", ["merge.keys1-000002", "finished"])
def test_an_attempt_that_ends_while_deleting_the_scratch_leaves_nothing_to_redo(search, miniature, monkeypatch, last):
    miniature()
    expected, prune = search("clean")[0].digest, Context.prune

    def fatal(ctx, name):
        prune(ctx, name)
        if name == last:
            raise MarinError("the end")

    with monkeypatch.context() as patch, pytest.raises(MarinError, match="the end"):
        patch.setattr(Context, "prune", fatal)
        search("store")
    monkeypatch.delattr(duplicates, "_search")
    assert search("store")[0].digest == expected


def test_a_search_that_was_begun_with_other_ranges_finishes_right(search, miniature, monkeypatch):
    """As one of the first release was: a part for each shard, and narrow ranges under the name `match`."""
    _, expected = search("plain")
    with monkeypatch.context() as patch, pytest.raises(MarinError, match="ZeroDivisionError"):
        patch.setattr(shuffle, "FILE_ROWS", 500)
        patch.setattr(duplicates, "write_json", lambda *_: 1 / 0)
        search("store")
    miniature()
    found, screened = search("store")
    assert screened.digest == expected.digest
    assert not [part for part in found.parts if part.startswith("match")]
    assert sum(part.startswith("sign-") for part in found.parts) > 10


def test_ranges_follow_the_rows_where_keys_are_unevenly_spread():
    rng = np.random.default_rng(0)
    tables = [np.concatenate([rng.integers(0, 10**9, 100), rng.integers(5000, 6000, 900)]) for _ in range(100)]
    ranges = shuffle.cut(Span(0, 10**9, [TableFile(None, 1000, "", shuffle.sample_of(keys)) for keys in tables]), 10)
    assert [first for first, _ in ranges] == [0, *(last + 1 for _, last in ranges[:-1])]
    assert ranges[-1][1] == 10**9
    assert np.histogram(tables, [*(first for first, _ in ranges), 10**9])[0].max() < 1.3 * 10_000


class Metered(fsspec.AbstractFileSystem):
    """A disk behind the buffered files that every bucket's client uses."""

    protocol, root_marker, fetched = "metered", "/", 0

    def info(self, path, **_):
        return fsspec.filesystem("file").info(path)

    def _open(self, path, mode="rb", block_size=None, autocommit=True, cache_options=None, **options):
        return AbstractBufferedFile(self, path, mode, block_size, **options)

    def cat_file(self, path, start=None, end=None):
        data = fsspec.filesystem("file").cat_file(path, start, end)
        Metered.fetched += len(data)
        return data


@pytest.mark.filterwarnings("ignore:UPath 'metered'")
@pytest.mark.parametrize(("rows", "wanted"), [(500, 500), (20_000, 10_000), (1_000_000, 15_625)])
def test_a_task_downloads_less_than_twice_its_rows(tmp_path, rows, wanted):
    fsspec.register_implementation("metered", Metered, clobber=True)
    rng, Metered.fetched = np.random.default_rng(0), 0
    shuffle.write_sorted(
        tmp_path / "keys", {name: rng.integers(0, rows, rows, np.uint64) for name in minhash.KEY_COLUMNS}
    )
    first, file = (rows - wanted) // 2, TableFile(UPath(f"metered://{tmp_path}/keys"), rows, "")
    table = shuffle.read_span(Span(first, first + wanted - 1, [file]), minhash.KEY_COLUMNS)
    assert len(table["key"]) == pytest.approx(wanted, rel=0.05)
    assert 48 * len(table["key"]) < Metered.fetched < 1.7 * 48 * wanted


def test_a_worker_reads_the_index_once_for_all_sources(tmp_path, monkeypatch):
    reads, real = [], contamination.read_array
    monkeypatch.setattr(contamination, "read_array", lambda path: reads.append(path.name) or real(path))
    sources = {name: write_source(tmp_path, name, prose(name, 40)) for name in "abc"}
    build(tmp_path, *prepare(DataSpec(sources, shard_megabytes=0.01)).removals.values())
    assert reads.count("ngrams.npy") == 1


def test_a_set_of_hashes_keeps_each_value_once_and_its_filter_loses_none(monkeypatch):
    monkeypatch.setattr(hash_sets, "_BLOCK", 1000)
    rng, growing = np.random.default_rng(0), hash_sets.GrowingSet()
    known, others = rng.integers(0, 2**64, (2, 700_000), np.uint64)
    added = [rng.choice(known[:5000], rng.integers(0, 900)) for _ in range(50)]
    for values in added:
        growing.add(values)
    assert growing.sorted().tolist() == sorted(set(np.concatenate(added).tolist()))
    bloom = hash_sets.BloomFilter(known)
    assert len(bloom.possible(known)) == len(known)
    assert len(bloom.possible(others)) < 0.08 * len(others)
