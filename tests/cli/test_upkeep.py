import sys
import threading
import time
from pathlib import Path

import pytest

from marin import ExecutorStep, run_steps, source
from marin.executor.store.entry import Entry
from marin.executor.store.processes import this_process
from marin.executor.store.storage import to_path
from marin.executor.upkeep import catalog, garbage
from tests.cli.stores import Config, append


def gc(lab, *flags):
    """The labels of what gc deletes, with no grace for recent launches."""
    rows = lab.json("gc", "--keep_days", 0, *flags)
    return {f"{row['name']}:{row['key'][:8]}" for row in rows if row["action"] == "delete"}


def labels(lab, *names):
    return set(map(lab.label, names))


def test_verify_finds_damage_that_keeps_the_size(lab):
    outcome = lab.launch()
    assert lab.marin("verify") == "Checked 3, damaged 0.\n"

    (outcome["data"].path / "text").write_text("NOTESD")
    (outcome["report"].parts["half"] / "state").unlink()
    assert {row["name"]: row["problems"] for row in lab.json("verify", status=1)} == {
        "data": ["text was changed"],
        "report": ["part half: state is missing"],
        "runs/model": [],
    }


def wait_to_be_cancelled(config, ctx):
    for done in range(6000):
        ctx.progress(done, 6000)
        time.sleep(0.01)


def test_cancel_stops_a_running_step(local_lab):
    def cancel():
        while not (entry := local_lab.store.current("slow")):
            time.sleep(0.01)
        catalog.cancel(entry, wait=False)

    threading.Thread(target=cancel, daemon=True).start()
    outcome = run_steps(
        [ExecutorStep("slow", wait_to_be_cancelled, retries=3)], prefix=local_lab.store.prefix, check=False
    )

    assert outcome.exit_status == 1
    assert [attempt["state"] for attempt in local_lab.json("show", "slow")["attempts"]] == ["cancelled"]
    assert "is not running: it is cancelled" in local_lab.marin("cancel", "slow", status=2)


def test_cancel_closes_an_attempt_that_stays_silent_for_its_lease(lab):
    lab.launch(fail=True)
    lab.make_running("runs/model", lease=0.1)
    assert lab.marin("cancel", "runs/model").endswith(": cancelled\n")


def test_gc_previews_then_deletes_what_no_launch_needs_and_a_launch_rebuilds_it(lab):
    old_output = lab.launch()["runs/model"]
    old = labels(lab, "runs/model", "report")
    lab.launch(model="other")

    assert "Would delete 0 of 5" in lab.marin("gc")  # the first launch is recent
    before = lab.store.storage.files(lab.store.prefix)
    assert gc(lab) == old
    assert lab.store.storage.files(lab.store.prefix) == before

    assert gc(lab, "--delete") == old
    assert not any(path.exists() for path in old_output.files)
    assert gc(lab) == set()
    assert lab.launch(model="other").ran == []
    assert (lab.launch()["report"].path / "text").read_text() == "notesdm"


def test_gc_keeps_pins_and_the_latest_launch_of_each_experiment(local_lab, monkeypatch):
    lab = local_lab
    lab.launch(model="pinned")
    pinned, unpinned = lab.label("runs/model"), lab.label("report")
    lab.marin("pin", "runs/model", "--note", "for the paper")
    assert "for the paper" in lab.marin("show", pinned)
    lab.launch(model="first")
    monkeypatch.setattr(sys.modules["__main__"], "__file__", "another_experiment.py", raising=False)
    lab.launch(model="second")

    assert gc(lab, "--delete") == {unpinned}
    assert "nothing to pin" in lab.marin("pin", unpinned, status=2)
    lab.marin("pin", pinned, "--remove")
    assert gc(lab) == {pinned}


def test_a_launch_that_failed_does_not_give_up_what_the_one_before_it_made(local_lab):
    local_lab.launch()
    local_lab.launch(data="new", fail=True)
    assert gc(local_lab) == set()


def test_a_partial_launch_neither_replaces_a_whole_one_nor_outlasts_the_next(local_lab):
    local_lab.launch()
    local_lab.launch(data="trial", run_only="data")
    trial = local_lab.label("data")
    assert gc(local_lab) == set()
    local_lab.launch()
    assert gc(local_lab) == {trial}


def test_gc_keeps_a_live_attempt_and_its_inputs_however_silent(lab):
    lab.launch(fail=True)
    both = labels(lab, "data", "runs/model")
    attempt = lab.make_running("runs/model", time=0, launch="forgotten")
    lab.launch(data="new")
    assert gc(lab) == set()

    lab.end(attempt, "lost")
    assert gc(lab) == both


@pytest.mark.parametrize("finished", [True, False])
def test_a_costly_run_goes_only_when_named_and_an_unfinished_one_keeps_its_inputs(local_lab, finished):
    lab = local_lab
    lab.launch(fail=not finished)
    lab.make_costly("runs/model")
    model, data = lab.label("runs/model"), lab.label("data")
    cheap = {data, lab.label("report")} if finished else set()
    lab.launch(data="new")

    assert gc(lab, "--delete") == cheap
    assert "costly (8.0 GPU-hours)" in lab.marin("gc", "--keep_days", 0)
    assert gc(lab, "--delete", "--costly", lab.label("runs/model")) == set()  # named, but needed
    assert gc(lab, "--delete", "--costly", model) == {model, data} - cheap


def test_gc_keeps_what_a_kept_run_started_after(local_lab):
    def launch(guess):
        notes = Config(source(local_lab.notes), guess)
        forecast = ExecutorStep("forecast", append, notes)
        hero = ExecutorStep("hero", append, Config(notes.text), after=[forecast])
        return run_steps([hero, forecast], prefix=local_lab.store.prefix)

    launch("first")
    launch("second")
    second = local_lab.label("forecast")
    outcome = launch("third")

    assert gc(local_lab, "--delete") == {second}
    assert (outcome["hero"].after["forecast"].path / "text").read_text() == "notesfirst"


def test_gc_keeps_the_part_of_a_failed_run_that_a_fork_starts_from(local_lab):
    parent = ExecutorStep("parent", append, Config(source(local_lab.notes), fail=True))
    run_steps([parent], prefix=local_lab.store.prefix, check=False)
    fork = ExecutorStep("fork", append, Config(parent.part("half") / "state", "ed"))
    run_steps([fork], prefix=local_lab.store.prefix)

    assert gc(local_lab, "--delete") == set()
    outcome = run_steps([fork], prefix=local_lab.store.prefix, rerun="fork")
    assert (outcome.ran, (outcome[fork].path / "text").read_text()) == (["fork"], "saveded")


def test_gc_deletes_the_run_that_a_rerun_replaced(lab):
    old = lab.launch()["data"]
    new = lab.launch(rerun="data")["data"]

    assert gc(lab, "--delete") == labels(lab, "data")
    assert not any(path.exists() for path in old.files) and all(path.exists() for path in new.files)
    assert lab.launch().ran == []


def link_to_source(config, ctx):
    Path(ctx.output, "linked").symlink_to(config.text.path.parent, target_is_directory=True)


def test_gc_never_deletes_what_marin_did_not_write(local_lab, tmp_path):
    lab = local_lab
    lab.notes = tmp_path / "corpus" / "notes.txt"
    lab.notes.parent.mkdir()
    lab.notes.write_text("notes")
    linking = ExecutorStep("link", link_to_source, Config(source(lab.notes)))
    link = Path(run_steps([linking], prefix=lab.store.prefix)["link"].path, "linked")
    report = lab.launch()["report"]
    prefix = to_path(lab.store.prefix)
    folders = [report.path, report.path.parent, report.parts["half"], prefix, prefix / "other" / ("a" * 32) / "1"]
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "mine.txt").write_text("mine")
    lab.launch(model="other")

    assert len(gc(lab, "--delete")) == 3
    assert lab.notes.exists() and not link.is_symlink() and not (report.path / "text").exists()
    assert all((folder / "mine.txt").exists() for folder in folders)


def test_a_launch_between_the_preview_and_the_mark_keeps_its_results(lab, monkeypatch):
    lab.launch()
    lab.launch(model="other")
    mark_gone, lock, outcomes = Entry.mark_gone, threading.Lock(), []

    def launch_then_mark(entry, through):
        with lock:
            outcomes.append(outcomes[0] if outcomes else lab.launch())
        mark_gone(entry, through)

    monkeypatch.setattr(Entry, "mark_gone", launch_then_mark)
    monkeypatch.setattr(lab.store.storage, "map", lambda function, items: [*map(function, items)])
    assert not any(verdict.through for verdict in garbage.collect(lab.store, keep_days=0))
    assert outcomes[0].ran == [] and lab.launch().ran == []


def test_a_launch_between_the_mark_and_the_deletion_builds_its_own_results(local_lab, monkeypatch):
    local_lab.launch()
    local_lab.launch(model="other")
    delete, outcomes = garbage._delete, []

    def launch_then_delete(verdict):
        outcomes.append(local_lab.launch())
        delete(verdict)

    monkeypatch.setattr(garbage, "_delete", launch_then_delete)
    garbage.collect(local_lab.store, keep_days=0)
    assert outcomes[0].ran == ["runs/model", "report"]
    assert (outcomes[0]["report"].path / "text").read_text() == "notesdm"


def test_an_interrupted_gc_is_finished_by_the_next_and_two_do_not_overlap(local_lab):
    lab = local_lab
    output = lab.launch()["report"]
    old, entry = labels(lab, "runs/model", "report"), lab.entry("report")
    lab.launch(model="other")
    entry.mark_gone(1)
    lock = Path(lab.store.prefix, "_gc.json")
    lock.write_text('{"format": 1, "time": 0}')

    lab.edit(str(lock), process=this_process())
    assert "Another `marin gc`" in lab.marin("gc", "--delete", status=2)
    lab.edit(str(lock), process=this_process() | {"born": -1})
    assert gc(lab, "--delete") == old
    assert not output.path.exists() and not lock.exists()
