"""The default back end: a Ray that lives and dies with its driver."""

import contextlib
import json

import psutil
import pytest

from marin.executor import Store
from marin.executor.store.storage import to_path
from tests.emulator import free_port
from tests.executor.drivers import Drivers, is_alive
from tests.executor.stories import Stage, wait_until

pytestmark = pytest.mark.slow

STEPS = """
    def meet(config, ctx):
        begin(config, ctx).wait_for(config.text)

    def use_helper(config, ctx):
        import helper

        words = helper.WORD, os.environ["JAX_PLATFORMS"], os.environ["MALLOC_ARENA_MAX"]
        (ctx.output / "out.txt").write_text(" ".join(words))

    def edit_helper(config, ctx):
        Path("helper.py").write_text("WORD = 'edited'")

    def load_slowly(config, ctx):
        ctx.allow(100)
        time.sleep(4.5)

    def take_turn(folder, part):
        Stage(folder).note("turn", at=time.time())
        time.sleep(0.3)

    def one_at_a_time(config, ctx):
        ctx.map_parts(take_turn, dict.fromkeys("abc", config.folder), resources=Resources(cpu=0), at_once=1)

    def use_libraries(config, ctx):
        import gc, fsspec, requests, ray._private.accelerators.tpu as user_of_requests

        found = gc.isenabled(), hasattr(fsspec, "filesystem"), user_of_requests.requests.get is requests.get
        (ctx.output / "out.txt").write_text(str(found))

    half, everything = Resources(cpu=0.5), Resources(cpu=10_000)
    steps = [
        stage.step("left", meet, text="right", resources=half),
        stage.step("right", meet, text="left", resources=half),
        stage.step("helped", use_helper, after=[stage.step("edit", edit_helper)]),
        stage.step("shards", sharded, count=4, resources=everything),
        stage.step("turns", one_at_a_time),
        stage.step("mortal", die_after_each_part, count=4),
        stage.step("quitter", exit_abruptly),
        stage.step("hanger", hang_once, watchdog=3, resources=half),
        stage.step("loader", load_slowly, watchdog=3, resources=half),
        stage.step("buggy"),
        stage.step("libraries", use_libraries),
    ]
"""


@pytest.fixture(scope="module")
def launch(tmp_path_factory):
    """One launch with many stories, since starting Ray takes seconds."""
    folder = tmp_path_factory.mktemp("embedded")
    stage = Stage(folder / "stage")
    stage.cue("kill shard 2")
    stage.cue("break buggy")
    (folder / "helper.py").write_text("WORD = 'planned'")
    drivers = Drivers(folder, stage)
    with open(folder / "outcome.json", "w") as output:
        driver = drivers.start(
            drivers.script("steps", STEPS), "--json", stdout=output, environment={"JAX_PLATFORMS": ""}
        )
    try:
        assert driver.wait() == 1, driver.output
    finally:
        drivers.kill_all()
    steps = {step["name"]: step for step in json.loads((folder / "outcome.json").read_text())["steps"]}
    return steps, stage, Store(folder / "store")


def test_steps_run_side_by_side(launch):
    steps, _, _ = launch
    assert steps["left"]["state"] == steps["right"]["state"] == "done"


def test_parts_can_be_limited_to_a_few_at_once(launch):
    first, second, third = (note["at"] for note in launch[1].notes("turn"))
    assert first + 0.3 <= second <= third - 0.3


def test_a_worker_runs_the_code_of_the_plan_despite_an_edit(launch):
    steps, _, _ = launch
    assert (to_path(steps["helped"]["path"]) / "out.txt").read_text() == "planned cpu 1"


def test_the_quick_start_of_a_worker_leaves_its_libraries_and_its_collector_whole(launch):
    assert (to_path(launch[0]["libraries"]["path"]) / "out.txt").read_text() == "(True, True, True)"


def test_a_parent_with_every_core_starves_no_shard_and_a_killed_shard_alone_is_redone(launch):
    _, stage, store = launch
    result = store.current("shards").result
    assert [len(stage.notes(name)) for name in ("shards", "shard 0", "shard 1", "shard 2", "shard 3")] == [
        1,
        1,
        1,
        2,
        1,
    ]
    assert [file.name for file in result.content.files] == ["try-1", "try-1", "try-2", "try-1"]
    assert to_path(result.log_streams()["part-shard-1"][0]).read_text() == "noise from shard 1\n"


def test_lost_workers_are_retried_while_they_make_progress(launch):
    _, _, store = launch
    assert [attempt.status for attempt in store.current("mortal").attempts] == ["lost"] * 4 + ["done"]


def test_exiting_with_status_zero_is_no_success_and_fruitless_retries_stop(launch):
    steps, _, _ = launch
    assert steps["quitter"]["state"] == "failed"
    assert "lost 4 times in a row without committing a part" in steps["quitter"]["reason"]


def test_a_bug_is_not_retried(launch):
    steps, stage, _ = launch
    assert (steps["buggy"]["reason"], len(stage.notes("buggy"))) == ("ValueError: it broke", 1)


def test_the_watchdog_restarts_a_step_that_hangs(launch):
    _, _, store = launch
    hung, retry = store.current("hanger").attempts
    assert (hung.end.error, retry.status) == ("it made no progress for 3 seconds", "done")
    assert hung.end.lost_seconds > 1
    assert [attempt.status for attempt in store.current("loader").attempts] == ["done"]


def assert_only_loopback(processes):
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            addresses = {end.ip for socket in process.net_connections() for end in (socket.laddr, socket.raddr) if end}
            assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
            assert "dashboard.py" not in " ".join(process.cmdline())  # it would ask cloud metadata services


def test_kill_then_ctrl_c_leave_no_process_and_the_same_command_goes_on(drivers, stage, tmp_path):
    script = drivers.script("[stage.step('slow', gated)]")
    first = drivers.start(script, environment={"MARIN_LEASE_SECONDS": "100000"})
    stage.wait_for("slow waiting")
    orphans = first.descendants()
    first.process.kill()
    second = drivers.start(script)
    worker = stage.wait_for("slow waiting", 2)[1]["pid"]
    processes = second.descendants()
    assert_only_loopback(processes)
    second.press_ctrl_c()
    assert second.wait() == 130
    assert worker in [note["pid"] for note in stage.notes("slow unwound")]
    wait_until(lambda: not any(map(is_alive, orphans + processes)))
    assert [attempt.status for attempt in Store(tmp_path / "store").current("slow").attempts] == ["lost", "interrupted"]


def test_a_machine_that_is_too_small_says_what_is_missing(drivers, stage):
    hero = "stage.step('hero', write, stage.step('data').output, resources=Resources(gpu=4, nodes=176))"
    driver = drivers.start(drivers.script(f"[{hero}]"))
    assert driver.wait() == 2
    assert "hero needs 176 nodes with 4 GPUs" in driver.output and "Missing: 176 such nodes" in driver.output
    assert stage.notes("data") == []


def test_a_wrong_address_is_refused_at_once(drivers):
    driver = drivers.start(drivers.script("[stage.step('step')]"), "--ray_address", f"127.0.0.1:{free_port()}")
    assert driver.wait() == 2
    assert "Cannot join a Ray cluster at 127.0.0.1" in driver.output
