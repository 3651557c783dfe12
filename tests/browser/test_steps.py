"""What the pages say of why a step ran and how it stopped, in launches that really fail and really are killed."""

import dataclasses
import json
import os
import re
import signal
from pathlib import Path

import pytest

from data_browser.states import launch_state
from marin import ExecutorStep
from tests.browser.outputs import launch, writing
from tests.browser.serving import words
from tests.executor.drivers import Drivers, is_alive
from tests.executor.stories import Stage, wait_until


@dataclasses.dataclass(frozen=True)
class Count:
    top: int
    needs: str  # a file that is no input, so that mending it changes no key


def count(config, ctx):
    Path(config.needs).read_text()
    (ctx.output / "top.txt").write_text(str(config.top))


@pytest.fixture
def counted(site, tmp_path):
    """Launches the step, and returns what its page then says under "Why it ran"."""
    needs = tmp_path / "words.txt"

    def run(top, *, fails=False, **flags):
        needs.unlink(missing_ok=True)
        if not fails:
            needs.touch()
        launch(site, ExecutorStep("count", count, Count(top, str(needs))), **flags)
        return why(site, "count")

    return run


def why(site, name):
    return words(re.search("<h2>Why it ran</h2>(.*?)(<details|</section>)", site.html("step", name=name), re.DOTALL)[1])


def test_a_step_that_runs_again_failed_last_time_as_in_the_terminal(counted, capsys):
    assert counted(3, fails=True).startswith("It is new")
    capsys.readouterr()
    assert counted(3).startswith("Failed last time. FileNotFoundError")
    assert "failed last time" in "".join(capsys.readouterr())


def test_a_first_result_after_a_failure_under_another_key_is_not_new(counted):
    counted(3, fails=True)
    assert re.fullmatch(r"Failed last time, under another key\. FileNotFoundError.* top: 3 -> 4", counted(4))


def test_a_rerun_is_compared_with_the_result_that_it_replaced(counted):
    counted(3)
    assert re.fullmatch(r"top: 3 -> 4 Against the result .* 1 file differs changed top.txt", counted(4))
    assert counted(4, rerun="count") == (
        "It was asked for with --rerun. Against the result that it replaced, attempt 1 "
        "The key is the same. The files are identical."
    )
    assert "Against the result that it is to replace, attempt 2" in counted(4, rerun="count", fails=True)
    again = counted(4, rerun="count")
    assert again.startswith("Failed last time; resumes an unfinished --rerun.")
    assert "it replaced, attempt 2" in again


def test_a_failed_key_is_no_result_to_compare_with(counted, site):
    counted(3)
    three = site.store.current("count").key
    counted(4, fails=True)
    assert counted(5).startswith(f"top: 3 -> 5 Against the result that it replaced, {three[:8]} 1 file differs")
    assert re.match(r"Failed last time\..* top: 5 -> 4 1 file differs", counted(4))


def test_a_result_that_a_launch_went_back_to_is_the_one_replaced(counted):
    assert [counted(top) for top in (3, 4, 3, 5)][-1].startswith("top: 3 -> 5")


def test_a_step_that_could_not_start_has_failed_with_its_cause(site):
    first = writing("first", {"a.txt": "a"})
    second = writing("second", reads=(first.output / "missing.txt",))
    launch_id = launch(site, writing("third", reads=(second.output,)))
    page = site.text("experiment", launch=launch_id)
    assert "second failed It could not start. Step second needs first/missing.txt, which that step did not" in page
    assert "third blocked It needs second, which failed." in page
    assert "which that step did not write" in site.text("step", name="second", launch=launch_id)


SLOW = """
def slow(config, ctx):
    ctx.progress(1, 100_000)
    time.sleep(0.01)
    ctx.progress(2, 100_000)
    wait_until(lambda: Stage(config.folder).cued("go"))
first = stage.step("slow", slow)
"""


@pytest.fixture
def under_way(site, tmp_path):
    """Starts a launch whose first step says how long it has left, and goes on once the stage is given `go`."""
    stage = Stage(tmp_path / "stage")
    drivers = Drivers(tmp_path, stage)
    script = drivers.script('[stage.step("next", None, first.output), stage.step("aside", after=[first])]', SLOW)

    def start(backend):
        driver = drivers.start(script, "--prefix", site.store.prefix, "--backend", backend)
        wait_until(lambda: stage.cued("go") or has_time_left(site))
        return driver, site.store.last_launch().id

    yield stage, start
    drivers.kill_all()


def has_time_left(site):
    entry = site.store.current("slow")
    return entry and entry.last.beat and entry.last.beat.seconds_left and not entry.last.end


def kill(pid):
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: not is_alive(pid))


def assert_dead(site, launch_id, cause):
    for page in site.html("experiment", launch=launch_id), site.html("step", name="slow"):
        assert cause in words(page)
        assert not re.search(r"\d[smh] left", words(page))
        assert "data-live" not in page


def test_a_killed_step_is_dead_and_was_lost_last_time(site, under_way):
    stage, start = under_way
    driver, killed = start("inline")
    assert re.search(r"\d[smh] left", site.text("experiment", launch=killed))
    kill(driver.process.pid)
    assert_dead(site, killed, "Its process died without recording an end")
    assert "next blocked It needs slow, which died." in site.text("experiment", launch=killed)

    stage.cue("go")
    assert "lost last time" in start("inline")[0].succeeds().output
    assert why(site, "slow").startswith("Lost last time.")
    # What the second launch did is no part of the first.
    state = launch_state(site.store, site.store.launch(killed))
    assert {step.name: step.state for step in state.steps.values()} == {
        "slow": "lost",
        "next": "blocked",
        "aside": "blocked",
    }
    assert state.last_sign < site.store.last_launch().time


def test_a_step_that_died_on_another_machine_has_no_time_left(site, under_way):
    driver, launch_id = under_way[1]("inline")
    kill(driver.process.pid)
    start = Path(f"{site.store.current('slow').last.url}.start.json")
    record = json.loads(start.read_text())
    start.write_text(json.dumps(record | {"lease": 0, "driver": None, "owner": record["owner"] | {"machine": "other"}}))
    for page in site.text("experiment", launch=launch_id), site.text("step", name="slow"):
        assert "so it is dead or cut off" in page
        assert not re.search(r"\d[smh] left", page)


@pytest.mark.slow
def test_on_ray_a_killed_worker_is_followed_by_another_and_a_killed_driver_is_not(site, under_way):
    driver, launch_id = under_way[1]("ray")
    kill(site.store.current("slow").last.start.owner["pid"])
    wait_until(lambda: site.store.current("slow").last.number == 2 and has_time_left(site))
    assert why(site, "slow").startswith("Lost last time. its worker or node died")
    cluster = driver.descendants()
    kill(driver.process.pid)
    wait_until(lambda: not any(map(is_alive, cluster)))
    assert_dead(site, launch_id, "died")
