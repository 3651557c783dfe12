"""A pinned source's read goes on after the bad record that stopped it has been repaired."""

import json

import pyarrow.parquet as pq
import pytest

from marin import MarinError, run_steps
from marin.data import Source, read


def put(folder, name, size, good=True):
    line = json.dumps({"text": name, "pad": "x" * size}) if good else "x" * size
    (folder / f"{name}.jsonl").write_text(line + "\n")


def stopped_read(folder, bad_size):
    """Two files fit in a task, unless one is large. The file `g` is bad."""
    for name in "bcdefhi":
        put(folder, name, 400)
    put(folder, "g", bad_size, good=False)
    step = read("read", Source(f"{folder}/*.jsonl", pin="1"), shard_megabytes=0.001)
    assert run_steps([step], prefix=folder / "store", check=False).states == {"read": "failed"}
    put(folder, "a", 400)
    return step


@pytest.mark.parametrize(("bad_size", "repaired_size"), [(900, 10), (10, 900)])
def test_the_first_listing_is_read_once_and_earlier_parts_are_kept(tmp_path, bad_size, repaired_size):
    step = stopped_read(tmp_path, bad_size)
    put(tmp_path, "g", repaired_size)
    shards = [file for file in run_steps([step], prefix=tmp_path / "store")[step].files if file.suffix == ".parquet"]
    assert [text for file in shards for text in pq.read_table(str(file))["text"].to_pylist()] == list("bcdefghi")
    assert "/1.parts/" in str(shards[0])


def test_new_files_beside_several_changed_ones_are_refused_as_another_release(tmp_path):
    step = stopped_read(tmp_path, 10)
    for name in "bg":
        put(tmp_path, name, 20)
    with pytest.raises(MarinError, match=r"it has new files, and \S+/b.jsonl differs"):
        run_steps([step], prefix=tmp_path / "store")
