"""A plan or a look-up reads little, however many parts and launches a store has, and still notices damage."""

import json
from pathlib import Path

import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.executor import Store
from marin.executor.store import launches, records
from marin.executor.store.records import End, RecordError
from marin.executor.store.storage import storage_for
from marin.executor.upkeep import catalog
from tests.executor.stories import text_of, write

AWKWARD_NAMES = ["after", "parts", ', "after": {', ', "parts": {']


def many_parts(config, ctx):
    (ctx.output / "out.txt").write_text("beside the parts")
    ctx.map_parts(fill, {f"shard-{number}": number for number in range(12)})


def fill(number, folder):
    for file in range(10):
        (folder / f"{file}{'-' * 200}").write_text(str(number))


def count(config, ctx):
    (ctx.output / "out.txt").write_text(str(len(config[0].files)))


@pytest.fixture
def whole_reads(monkeypatch):
    """The end records that have been read from their first byte to their last."""
    read, load = [], records.load
    monkeypatch.setattr(records, "load", lambda kind, url: (kind is End and read.append(url)) or load(kind, url))
    return read


@pytest.fixture
def sharded():
    return ExecutorStep("sharded", many_parts)


def counter(sharded, label=""):
    return ExecutorStep("counter", count, (sharded.output, label))


def long_end(**fields):
    parts = {name: {"files": {name: [1, 2]}} for name in [*AWKWARD_NAMES, *map(str, range(1000)), "after"]}
    return End("done", 1, 0.0, digest="d", files={name: [1, 2] for name in AWKWARD_NAMES}, parts=parts, **fields)


def test_a_launch_with_nothing_to_do_reads_no_manifest_of_a_part(tmp_path, stage, sharded, whole_reads):
    steps = [counter(sharded), stage.step("copy", write, sharded.output / "out.txt")]
    assert text_of(run_steps(steps, prefix=tmp_path / "store")[steps[0]]) == "121"
    assert whole_reads
    whole_reads.clear()
    assert set(run_steps(steps, prefix=tmp_path / "store").states.values()) == {"cached"}
    assert whole_reads == []


@pytest.mark.parametrize("needed_as", ["target", "input"])
def test_a_lost_file_of_one_of_many_parts_is_noticed_once_it_is_needed(tmp_path, sharded, needed_as):
    run_steps([counter(sharded)], prefix=tmp_path)[sharded].files[60].unlink()
    assert run_steps([counter(sharded)], prefix=tmp_path).ran == []
    outcome = run_steps([sharded if needed_as == "target" else counter(sharded, "again")], prefix=tmp_path)
    assert outcome.ran[0] == "sharded"
    assert "is missing" in outcome.reasons["sharded"]


@pytest.mark.parametrize(
    "spoil", [lambda data: data.replace(b'"order": 6', b'"order": ?'), lambda data: data.replace(b'"5---', b'"x---')]
)
def test_damage_in_the_middle_of_a_long_record_is_named_before_a_step_reads_it(tmp_path, sharded, spoil):
    record = Path(f"{run_steps([counter(sharded)], prefix=tmp_path)[sharded].path}.end.json")
    record.write_bytes(spoil(record.read_bytes()))
    with pytest.raises(MarinError, match=f"{record} is damaged"):
        run_steps([counter(sharded, "again")], prefix=tmp_path)


def test_listing_and_verifying_a_store_keep_no_manifest_of_a_part(tmp_path, sharded):
    files = run_steps([sharded], prefix=tmp_path)[sharded].files
    (entry,) = catalog.all_entries(Store(tmp_path))
    assert catalog.summary(entry)["bytes"] == sum(file.stat().st_size for file in files)
    assert catalog.verify(entry.result) == []
    assert "parts" not in vars(entry.result) | vars(entry.result.end)


def test_a_long_record_reads_the_same_by_its_edges_as_whole(any_prefix, whole_reads):
    url = f"{any_prefix}/1.end.json"
    for end, by_edges in [
        (long_end(), True),
        (long_end(watched={str(name): "0" * 12 for name in range(2000)}), True),
        (long_end(after={"other": {}, "after": {"step": "after"}}), False),
        (long_end(warnings=["x" * 20_000]), False),
    ]:
        storage_for(url).delete(url)
        records.create(url, end)
        whole_reads.clear()
        found = records.load_end(url)
        assert bool(whole_reads) != by_edges
        assert {name: getattr(found, name) for name in vars(end)} == vars(end)


def test_a_long_record_that_an_editor_has_laid_out_anew_still_reads(tmp_path):
    (file := tmp_path / "1.end.json").write_text(json.dumps(json.loads(records.encode(long_end())), indent=2))
    assert records.load_end(str(file)) == long_end()


@pytest.mark.parametrize("kept", [0, 10_000, 20_000, -1])
def test_a_record_that_is_cut_short_is_damaged(any_prefix, kept):
    storage_for(any_prefix).write(url := f"{any_prefix}/1.end.json", records.encode(long_end())[:kept])
    with pytest.raises(RecordError, match="is damaged"):
        records.load_end(url)


def test_a_look_up_reads_only_the_launches_that_it_needs_and_each_once(tmp_path, stage, monkeypatch):
    for name, text in [("old", "a"), ("old", "b"), ("old", "a"), ("new", "a"), ("new", "b"), ("new", "b")]:
        outcome = run_steps([stage.step(name, text=text)], prefix=tmp_path / "store")
    store, read, real = outcome.store, [], launches.read_launch
    monkeypatch.setattr(launches, "read_launch", lambda *launch: read.append(launch) or real(*launch))

    def text(name):
        return (store.current(name).result.content.path / "out.txt").read_text()

    assert (store.current("absent"), len(read)) == (None, 0)
    assert (text("new"), len(read)) == ("b", 1)
    assert (text("old"), text("old"), text("new"), len(read)) == ("a", "a", "b", 4)
    run_steps([stage.step("new", text="a")], prefix=store.prefix)
    assert text("new") == "a"
    assert Store(store.prefix).launched_keys(["absent"]) == {}
