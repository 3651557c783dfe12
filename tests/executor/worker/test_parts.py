"""What committing and pruning cost in a step with many parts, and that their shortcuts never keep a wrong part."""

import os

import pytest

from marin import MarinError, run_steps, source
from marin.executor import Store
from marin.executor.store import sources
from marin.executor.worker import parts
from tests.executor.stories import Stage, begin, commit, shard, sharded


@pytest.fixture(autouse=True)
def _no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda _: None)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    for number in range(200):
        (tmp_path / f"in/{number:03}").write_text("old")
    return tmp_path / "in"


def counting(monkeypatch, owner, name):
    calls, usual = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **keywords: calls.append(1) or usual(*args, **keywords))
    return calls


def test_a_commit_does_not_look_at_every_input_file(tmp_path, stage, files, monkeypatch):
    listings = counting(monkeypatch, sources, "list_source")
    run_steps([stage.step("map", sharded, source(files), count=200)], prefix=tmp_path / "store")
    assert len(listings) < 50


def copy_while_edited(config, ctx):
    """The first attempt's part 5 reads an edit that is then undone. `config.text` says how that attempt ends."""
    begin(config, ctx)
    file = config.inputs[0].files[0]
    for number in range(len(ctx.parts), 7):
        edited = (ctx.attempt, number) == (1, 5)
        if edited:
            file.write_text("new")
        commit(ctx, f"part-{number}", file.read_text())
        if edited:
            file.write_text("old")
    assert config.text == "returns" or ctx.attempt > 1


@pytest.mark.parametrize("ending", ["returns", "raises"])
def test_no_part_that_was_made_from_an_edit_is_kept(tmp_path, stage, files, ending):
    step = stage.step("copy", copy_while_edited, source(files), text=ending, retries=1)
    result = run_steps([step], prefix=tmp_path / "store")[step]
    assert [file.read_text() for file in result.files] == ["old"] * 7


def test_a_source_that_stays_changed_fails_the_step(tmp_path, stage, files):
    def edit_late(config, ctx):
        sharded(config, ctx)
        config.inputs[0].files[-1].write_text("new")

    with pytest.raises(MarinError, match="in/199"):
        run_steps([stage.step("map", edit_late, source(files), count=7)], prefix=tmp_path / "store")


def test_untouched_inputs_cost_a_successor_no_part(tmp_path, stage, files):
    step = stage.step("map", sharded, source(files), count=10)
    stage.cue("break shard 9")
    run_steps([step], prefix=tmp_path / "store", check=False)
    stage.uncue("break shard 9")
    run_steps([step], prefix=tmp_path / "store")
    assert [len(note["parts"]) for note in stage.notes("map")] == [0, 9]


def map_and_prune(config, ctx):
    ctx.map_parts(shard, {f"shard-{number}": (config.folder, number) for number in range(config.count)})
    for name in ctx.parts:
        assert name in ctx.parts and ctx.prune(name) and name not in ctx.parts
    assert not Stage(config.folder).cued(f"break {ctx.attempt}")


def test_pruning_is_linear_and_a_failure_after_it_redoes_nothing(tmp_path, stage, monkeypatch):
    decoded, listed = counting(monkeypatch, parts, "_decode"), counting(monkeypatch, parts.Entry, "reread")
    stage.cue("break 1")
    step = stage.step("map", map_and_prune, count=100, retries=1)
    assert run_steps([step], prefix=tmp_path / "store")[step].parts == {}
    assert all(len(stage.notes(f"shard {number}")) == 1 for number in range(100))
    assert len(decoded) < 100 and len(listed) < 200  # one listing for each commit, and none for a prune
    entry = Store(tmp_path / "store").current("map")
    assert os.listdir(f"{entry.url}/1.parts") == []
