"""Drivers that share a store, die, freeze or run out of disk. They are real processes, with inline steps."""

import os
import pty
import signal
import threading
import time

import pytest

from marin import ExecutorStep, run_steps
from marin.executor import Store
from marin.executor.worker import lease
from tests.executor.drivers import with_private_disk
from tests.executor.stories import gated, text_of, wait_until

pytestmark = pytest.mark.slow

GATED = "[stage.step('slow', gated, count=1)]"
ANOTHER_HOST = """
    import time, marin.executor.store.processes
    marin.executor.store.processes._machine = lambda: "another host"
    time.time = lambda now=time.time: now() + {skew}
"""


def statuses(prefix, name):
    return [attempt.status for attempt in Store(prefix).current(name).attempts]


@pytest.fixture
def start(drivers, any_prefix):
    return lambda script, **keywords: drivers.start(script, "--prefix", any_prefix, "--backend", "inline", **keywords)


def test_two_drivers_run_each_step_once_and_the_second_shows_its_progress(drivers, start, stage):
    fan = "[stage.step(f'fan{n}', write, slow.output, count=n) for n in range(8)]"
    script = drivers.script(fan, "slow = stage.step('slow', gated)")
    first = start(script)
    stage.wait_for("slow waiting")
    second = start(script)
    second.wait_to_print("loss 1.25  (elsewhere)")
    stage.cue("go")
    first.succeeds()
    assert "by another launch" in second.succeeds().output
    assert [len(stage.notes(name)) for name in ("slow", *(f"fan{n}" for n in range(8)))] == [1] * 9


def test_a_killed_driver_is_succeeded_at_once_on_its_host(drivers, start, stage, any_prefix):
    script = drivers.script(GATED)
    first = start(script, environment={"MARIN_LEASE_SECONDS": "100000"})
    stage.wait_for("slow waiting")
    first.process.kill()
    first.wait()
    stage.cue("go")
    assert "lost last time; resumes from 1 part" in start(script).succeeds().output
    assert statuses(any_prefix, "slow") == ["lost", "done"]
    assert stage.notes("slow")[1]["parts"] == ["early"]


def test_a_paused_attempt_is_replaced_and_on_waking_harms_nothing(drivers, start, stage, any_prefix):
    script = drivers.script(GATED)
    first = start(script, environment={"MARIN_LEASE_SECONDS": "1"})
    stage.wait_for("slow waiting")
    first.process.send_signal(signal.SIGSTOP)
    second = start(script)
    stage.wait_for("slow waiting", 2)
    stage.cue("go 1")  # it wakes into committing `late` and pruning `early`, which its successor relies on
    first.process.send_signal(signal.SIGCONT)
    first.wait_to_print("(elsewhere)")
    parts = Store(any_prefix).current("slow").last.content.parts
    assert {name: part.files[0].read_text() for name, part in parts.items()} == {"early": "attempt 1"}
    stage.cue("go")
    first.succeeds()
    second.succeeds()
    result = Store(any_prefix).current("slow").result.content
    assert [file.read_text() for file in result.files] == ["attempt 2", "attempt 2"]
    assert statuses(any_prefix, "slow") == ["lost", "done"]


def test_a_cancelled_step_stops_in_its_sleep_and_is_not_retried(drivers, start, stage, any_prefix):
    driver = start(drivers.script("[stage.step('slow', hang_once, retries=3)]"))
    stage.wait_for("slow")
    Store(any_prefix).current("slow").last.cancel()
    assert driver.wait() == 1
    assert statuses(any_prefix, "slow") == ["cancelled"]


def test_clock_skew_steals_no_lease(drivers, stage, tmp_path):
    def start(skew):
        script = drivers.script(GATED, ANOTHER_HOST.format(skew=skew), name=f"skew{abs(skew)}.py")
        return drivers.start(script, "--backend", "inline", environment={"MARIN_LEASE_SECONDS": "4"})

    first = start(-86400)
    stage.wait_for("slow waiting")
    second = start(3600)
    second.wait_to_print("(elsewhere)")
    time.sleep(5)
    stage.cue("go")
    first.succeeds()
    second.succeeds()
    assert statuses(tmp_path / "store", "slow") == ["done"]


def test_a_step_that_ends_on_a_heartbeat_tick_succeeds(tmp_path, monkeypatch):
    def end_near_the_tick(config, ctx):
        time.sleep(config["seconds"])

    monkeypatch.setattr(lease, "_FIRST_BEAT_SECONDS", 0.004)
    steps = [ExecutorStep(f"step{n}", end_near_the_tick, {"seconds": n / 10_000}) for n in range(60)]
    assert len(run_steps(steps, prefix=tmp_path).ran) == 60
    assert {tuple(statuses(tmp_path, step.name)) for step in steps} == {("done",)}


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_driver_ends_its_attempt(drivers, stage, tmp_path, number):
    driver = drivers.start(drivers.script(GATED), "--backend", "inline")
    stage.wait_for("slow waiting")
    driver.process.send_signal(number)
    assert driver.wait() == 130
    assert statuses(tmp_path / "store", "slow") == ["interrupted"]
    stage.cue("go")
    step = stage.step("slow", gated, count=1)
    assert text_of(run_steps([step], prefix=tmp_path / "store")[step]) == "attempt 2"


def test_a_step_that_fills_the_disk_fails_and_the_others_go_on(drivers, tmp_path):
    fill = """
        def fill(config, ctx):
            (ctx.output / "large").write_bytes(bytes(1 << 22))
    """
    script = drivers.script("[stage.step('reader', write, stage.step('fill', fill).output), stage.step('other')]", fill)
    disk = tmp_path / "disk"
    driver = drivers.start(script, "--prefix", disk, "--backend", "inline", wrapper=with_private_disk(disk, "1m"))
    assert driver.wait() == 1
    assert "fill: OSError: [Errno 28] No space left" in driver.output
    assert "1 failed, 1 blocked, 1 done" in driver.output


@pytest.mark.parametrize("notice", ["signal", "slurm"])
def test_a_notice_saves_first_and_spends_no_retry(drivers, stage, tmp_path, notice):
    slurm = 'os.environ.update(SLURM_JOB_END_TIME=str(int(time.time()) + 63), MARIN_NOTICE_SECONDS="60")'
    script = drivers.script("[stage.step('polite', give_way)]", slurm if notice == "slurm" else "")
    driver = drivers.start(script, "--backend", "inline")
    if notice == "signal":
        os.kill(stage.wait_for("polite waiting")[0]["pid"], signal.SIGUSR1)
    driver.succeeds()
    assert statuses(tmp_path / "store", "polite") == ["preempted", "done"]


def test_a_terminal_gets_live_progress(drivers, stage):
    screen, terminal = pty.openpty()
    environment = {"TERM": "xterm", "COLUMNS": "120"}
    driver = drivers.start(drivers.script(GATED), "--backend", "inline", stdout=terminal, environment=environment)
    shown = []

    def read():
        while b"1 done" not in b"".join(shown):
            shown.append(os.read(screen, 1 << 16))

    threading.Thread(target=read, daemon=True).start()
    wait_until(lambda: "━━━━━····· 1/2 loss 1.25" in " ".join(b"".join(shown).decode(errors="replace").split()))
    stage.cue("go")
    driver.succeeds()
    assert b"\x1b[" in b"".join(shown)


def test_a_file_that_a_script_leaves_open_is_written_at_its_exit(drivers):
    before = "notes = open('notes.txt', 'w')\ndef note(): notes.write('kept')\nnote()"
    script = drivers.script("[stage.step('slow', gated)]", before)
    drivers.start(script, "--dry_run").succeeds()
    assert (script.parent / "notes.txt").read_text() == "kept"
