"""The store's protocol. Every test here runs on a local folder, and on gs:// through gcsfs and the emulator."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from marin import ExecutorStep, MarinError, run_steps, source
from marin.executor import Store
from marin.executor.store.storage import storage_for, to_path
from tests.executor.stories import begin, commit, exit_politely, sharded, text_of, train, write, write_noise


def test_one_of_many_creators_wins(any_prefix):
    storage, url = storage_for(any_prefix), f"{any_prefix}/record"
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda number: storage.create(url, b"%d" % number), range(8)))
    assert won.count(True) == 1
    assert storage.read(url) == b"%d" % won.index(True)


def test_a_finished_step_is_read_without_writing_to_its_folder(any_prefix, stage):
    second = stage.step("second", write, stage.step("first", text="a").output / "out.txt", text="b")
    assert text_of(run_steps([second], prefix=any_prefix)[second]) == "ab"
    before = storage_for(any_prefix).files(f"{any_prefix}/first")
    assert run_steps([second], prefix=any_prefix).states == {"first": "cached", "second": "cached"}
    assert storage_for(any_prefix).files(f"{any_prefix}/first") == before


def test_a_copied_store_is_cached(any_prefix, stage, tmp_path):
    second = stage.step("second", write, stage.step("first", train, count=2).output)
    built = run_steps([second], prefix=tmp_path / "original")
    for name in storage_for("/").files(str(tmp_path / "original")):
        storage_for(any_prefix).write(f"{any_prefix}/{name}", (tmp_path / "original" / name).read_bytes())
    third = stage.step("third", write, second.output)
    outcome = run_steps([third], prefix=any_prefix)
    assert outcome.ran == ["third"]
    assert text_of(outcome[third]) == text_of(built[second]) == "2"


def test_digests_are_the_same_on_disk_and_in_a_bucket(any_prefix, stage):
    step = stage.step("step", text="hello")
    run_steps([step], prefix=any_prefix)
    assert Store(any_prefix).current("step").result.end.files == {"out.txt": [5, 0x9A71BB4C]}


@pytest.mark.parametrize("fn", [write, exit_politely])
def test_a_step_that_does_not_return_publishes_nothing(any_prefix, stage, fn):
    stage.cue("break bad")
    bad = stage.step("bad", fn, text="half")
    outcome = run_steps([stage.step("reader", write, bad.output), stage.step("other")], prefix=any_prefix, check=False)
    assert outcome.states == {"bad": "failed", "reader": "blocked", "other": "done"}
    assert outcome.exit_status == 1
    assert Store(any_prefix).current("bad").result is None


def test_a_retry_resumes_from_parts_and_leaves_the_same_result(any_prefix, stage, tmp_path):
    step = stage.step("train", train, count=4)
    stage.cue("break 2")
    with pytest.raises(MarinError, match="it broke at 2"):
        run_steps([step], prefix=any_prefix)
    assert (
        run_steps([step], prefix=any_prefix, dry_run=True).reasons["train"] == "failed last time; resumes from 1 part"
    )
    resumed = run_steps([step], prefix=any_prefix)[step]
    first, second = stage.notes("train")
    assert (second["attempt"], second["parts"], second["run_id"]) == (2, ["step-2"], first["run_id"])
    assert list(resumed.parts) == ["step-4"]
    stored = storage_for(any_prefix).files(Store(any_prefix).current("train").url)
    assert [name for name in stored if name.endswith("/state")] == ["2.parts/step-4/state"]
    stage.uncue("break 2")
    assert run_steps([step], prefix=tmp_path / "unbroken")[step].digest == resumed.digest


def test_a_damaged_part_is_not_resumed_from(any_prefix, stage):
    step = stage.step("shards", sharded, count=3)
    stage.cue("break shard 2")
    run_steps([step], prefix=any_prefix, check=False)
    Store(any_prefix).current("shards").last.content.parts["shard-0"].files[0].write_text("")
    stage.uncue("break shard 2")
    assert [file.read_text() for file in run_steps([step], prefix=any_prefix)[step].files] == ["0", "1", "2"]
    assert [len(stage.notes(f"shard {number}")) for number in range(3)] == [2, 1, 2]


def test_the_newest_part_is_deleted_only_after_publishing(any_prefix, stage):
    def merge(config, ctx):
        stage = begin(config, ctx)
        if not ctx.parts:
            commit(ctx, "piece")
        ctx.prune("piece")
        assert not stage.cued("break")

    step = stage.step("merge", merge)
    stage.cue("break")
    run_steps([step], prefix=any_prefix, check=False)
    stage.uncue("break")
    assert run_steps([step], prefix=any_prefix)[step].parts == {}
    assert stage.notes("merge")[1]["parts"] == ["piece"]
    assert not Store(any_prefix).current("merge").files_in("1.parts")


def test_a_fork_needs_only_its_part_and_that_part_is_never_pruned(any_prefix, stage):
    parent = stage.step("parent", train, count=4, text="p")
    fork = stage.step("fork", write, parent.part("step-2"))
    stage.cue("break 3")
    outcome = run_steps([fork], prefix=any_prefix, check=False)
    assert outcome.states == {"parent": "failed", "fork": "done"}
    assert text_of(outcome[fork]) == "p2"
    assert run_steps([stage.step("other", write, parent.part("step-2"))], prefix=any_prefix).ran == ["other"]
    assert list(run_steps([parent], prefix=any_prefix)[parent].parts) == ["step-2", "step-4"]
    assert run_steps([fork], prefix=any_prefix).ran == []
    with pytest.raises(
        MarinError, match=r"needs the part step-1 of parent.*Its parts are: step-2, step-4.*--rerun parent"
    ):
        run_steps([stage.step("late", write, parent.part("step-1"))], prefix=any_prefix)


@pytest.mark.parametrize("harm", ["deleted", "truncated", "marked by gc"])
def test_a_harmed_output_is_rebuilt_when_it_is_needed(any_prefix, stage, harm):
    first = stage.step("first", text="abc")
    second = stage.step("second", write, first.output)
    folder = run_steps([second], prefix=any_prefix)[first].path
    {
        "deleted": lambda: (folder / "out.txt").unlink(),
        "truncated": lambda: (folder / "out.txt").write_text("a"),
        "marked by gc": lambda: Store(any_prefix).current("first").mark_gone(1),
    }[harm]()
    assert run_steps([second], prefix=any_prefix).ran == []
    third = stage.step("third", write, first.output)
    outcome = run_steps([second, third], prefix=any_prefix)
    assert outcome.ran == ["first", "third"]
    assert outcome.reasons["first"].startswith("its output must be rebuilt")
    assert text_of(outcome[third]) == "abc"


def test_a_same_size_edit_is_noticed_before_a_step_reads_it(any_prefix, stage):
    first = stage.step("first", text="abc")
    (run_steps([first], prefix=any_prefix)[first].path / "out.txt").write_text("xyz")
    assert text_of(run_steps([stage.step("second", write, first.output)], prefix=any_prefix)["second"]) == "abc"


def test_an_added_file_costs_no_rebuild_but_no_step_may_read_past_it(any_prefix, stage):
    first = stage.step("first", text="a")
    (run_steps([first], prefix=any_prefix)[first].path / "notes.txt").write_text("mine")
    assert run_steps([first, stage.step("file", write, first.output / "out.txt")], prefix=any_prefix).ran == ["file"]
    with pytest.raises(MarinError, match=r"notes\.txt was added.*Move it out"):
        run_steps([stage.step("folder", write, first.output)], prefix=any_prefix)


def test_a_part_that_is_changed_after_its_commit_is_not_published(any_prefix):
    def meddle(config, ctx):
        commit(ctx, "part", "aaa")
        (ctx.parts["part"] / "state").write_text("bbb")

    with pytest.raises(MarinError, match="changed after they had been committed"):
        run_steps([ExecutorStep("meddle", meddle)], prefix=any_prefix)


def test_no_key_is_built_on_a_damaged_part_that_will_be_made_anew(any_prefix, stage):
    def parent_fn(config, ctx):
        if not ctx.parts:
            commit(ctx, "part", f"attempt {ctx.attempt}")
        write(config, ctx)

    parent = stage.step("parent", parent_fn)
    fork = stage.step("fork", write, parent.part("part"))
    stage.cue("break parent")
    run_steps([fork], prefix=any_prefix, check=False)
    stage.uncue("break parent")
    Store(any_prefix).current("parent").last.content.files[0].unlink()
    assert text_of(run_steps([parent, fork], prefix=any_prefix)[fork]) == "attempt 2"


def test_a_mark_made_after_the_plan_is_seen_before_the_result_is_used(any_prefix, stage):
    def collect_garbage(config, ctx):
        ctx.store.current("first").mark_gone(1)

    first = stage.step("first", text="a")
    run_steps([first], prefix=any_prefix)
    second = stage.step("second", write, first.output, ExecutorStep("gc", collect_garbage).output)
    assert run_steps([second], prefix=any_prefix).ran == ["first", "gc", "second"]


def test_only_rerun_replaces_a_digest(any_prefix, stage):
    noise = stage.step("noise", write_noise)
    original = run_steps([noise], prefix=any_prefix)[noise]
    (original.path / "noise.bin").unlink()
    with pytest.raises(MarinError, match=r"differs from the recorded one in noise\.bin.*--rerun"):
        run_steps([noise], prefix=any_prefix)
    assert run_steps([noise], prefix=any_prefix, rerun="noise")[noise].digest != original.digest


def test_the_old_result_stands_until_a_rerun_is_done(any_prefix, stage):
    step = stage.step("train", train, count=3)
    old = run_steps([step], prefix=any_prefix)[step]
    stage.cue("break 1")
    assert run_steps([step], prefix=any_prefix, rerun="train", check=False).exit_status == 1
    assert run_steps([step], prefix=any_prefix)[step].path == old.path
    assert run_steps([step], prefix=any_prefix, rerun="train")[step].path != old.path
    assert [note["parts"] for note in stage.notes("train")] == [[], [], ["step-1"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": 1, "sta', "is damaged"),
        ("", "is damaged"),
        ("[1]", "is damaged"),
        ('{"format": 1, "status": "done", "run": 1, "time": 0}', "is damaged"),
        ('{"format": 1, "status": "weird", "run": 1, "time": 0}', "is damaged"),
        ('{"format": 1, "status": "failed", "run": "one", "time": 0}', "is damaged"),
        ('{"format": 2}', "has format 2.*Upgrade Marin"),
    ],
)
def test_a_record_that_cannot_be_read_is_named(any_prefix, stage, text, message):
    step = stage.step("step")
    folder = run_steps([step], prefix=any_prefix)[step].path
    (folder.parent / "1.end.json").write_text(text)
    with pytest.raises(MarinError, match=f"1.end.json {message}"):
        run_steps([step], prefix=any_prefix)


def test_noise_goes_to_the_log_and_not_into_the_digest(any_prefix, capfd):
    def noisy(config, ctx):
        print("from Python")
        os.write(2, b"from a native library\n")
        (ctx.logs / "timing.txt").write_text("3 s")

    step = ExecutorStep("noisy", noisy)
    assert run_steps([step], prefix=any_prefix)[step].files == []
    assert "from" not in "".join(capfd.readouterr())
    (log,) = Store(any_prefix).current("noisy").result.log_streams()["step"]
    assert to_path(log).read_text() == "from Python\nfrom a native library\n"


def test_a_source_in_the_same_storage_counts_by_content(any_prefix, stage):
    folder = to_path(f"{any_prefix}-data")
    folder.mkdir(exist_ok=True)
    (folder / "a.txt").write_text("a")
    (folder / "skipped.md").write_text("x")
    step = stage.step("read", write, source(f"{folder}/*.txt"))
    assert text_of(run_steps([step], prefix=any_prefix)[step]) == "a"
    (folder / "a.txt").write_text("a")
    assert run_steps([step], prefix=any_prefix).ran == []
    (folder / "b.txt").write_text("b")
    assert text_of(run_steps([step], prefix=any_prefix + "/")[step]) == "ab"


def test_records_hold_no_secret(any_prefix, monkeypatch):
    def leak(config, ctx):
        raise ValueError(f"refused {os.environ['HUB_TOKEN']} at https://me:hunter2@127.0.0.1/x?signature=s1gned")

    monkeypatch.setenv("HUB_TOKEN", "very-secret-value")
    pinned = source("https://me:hunter2@127.0.0.1:9/data.txt?signature=s1gned", pin="1")
    run_steps([ExecutorStep("leak", leak, {"data": pinned}, version="1")], prefix=any_prefix, check=False)
    storage = storage_for(any_prefix)
    texts = [storage.read(f"{any_prefix}/{name}") for name in storage.files(any_prefix) if name.endswith(".json")]
    stored = json.dumps([json.loads(text) for text in texts])
    assert "refused <HUB_TOKEN>" in stored
    assert not any(secret in stored for secret in ("very-secret-value", "hunter2", "s1gned"))
