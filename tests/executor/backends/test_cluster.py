"""A standing cluster with four GPU nodes in two NVLink domains: gangs, detaching, and what a long run meets."""

import os
import signal

import pytest

from infra.local_cluster import Cluster
from marin.executor import Store
from tests.executor.drivers import is_alive, with_private_disk
from tests.executor.stories import wait_until

pytestmark = pytest.mark.slow

RANKS = """
    def ranks(config, ctx):
        import ray

        here = ray.get_runtime_context()
        domain = here.get_node_labels()["ray.io/gpu-domain"]
        place = dict(rank=ctx.rank, size=ctx.world_size, coordinator=ctx.coordinator, node=here.get_node_id())
        stage.note(ctx.name, attempt=ctx.attempt, parts=list(ctx.parts), domain=domain, **place)
        stage.wait_for(ctx.name, ctx.world_size * ctx.attempt)
        if "start" not in ctx.parts:
            with ctx.part("start") as folder:
                (folder / f"rank-{ctx.rank}").write_text("saved")
                stage.note(f"{ctx.name} wrote")
                stage.wait_for(f"{ctx.name} wrote", ctx.world_size)
        stage.note(f"{ctx.name} waiting")
        assert not stage.cued(f"break rank {ctx.rank}"), "a bug"
        while not stage.cued("go"):
            if ctx.preempted:
                commit(ctx, "notice")
                raise Preempted
            ctx.progress(time.time())
            time.sleep(0.1)

    def gang(name, nodes, per_domain=None, **keywords):
        needs = Resources(gpu=1, accelerator="GB200" if per_domain else None, nodes=nodes, nodes_per_domain=per_domain)
        return stage.step(name, ranks, resources=needs, version="1", **keywords)
"""


@pytest.fixture(scope="module")
def cluster():
    started = Cluster()
    try:
        for domain in "aabb":
            started.add_node(domain)
        yield started
    finally:
        started.stop()


@pytest.fixture
def start(cluster, drivers):
    def run(steps, *flags, before="", environment=None, **keywords):
        script, environment = drivers.script(steps, RANKS + before), {"RAY_AUTH_MODE": "disabled"} | (environment or {})
        return drivers.start(script, "--ray_address", cluster.address, *flags, environment=environment, **keywords)

    return run


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store")


def test_two_gangs_that_cannot_both_fit_take_turns_with_ranks_in_the_order_of_domains(start, stage, store):
    stage.cue("go")
    start("[gang('one', 4, 2), gang('two', 4, 2)]").succeeds()
    for name in ("one", "two"):
        ranks = sorted(stage.notes(name), key=lambda note: note["rank"])
        assert "".join(rank["domain"] for rank in ranks) in ("aabb", "bbaa")
        assert len({rank["node"] for rank in ranks}) == 4
        assert {(rank["size"], rank["coordinator"]) for rank in ranks} == {(4, ranks[0]["coordinator"])}
        assert [file.name for file in store.current(name).result.content.files] == [f"rank-{n}" for n in range(4)]


def test_a_gang_fails_if_one_rank_does(start, stage, store):
    stage.cue("break rank 1")
    driver = start("[gang('gang', 2)]")
    assert driver.wait() == 1
    assert "rank 1: AssertionError: a bug" in driver.output
    assert "rank-1.00000.log" in driver.output
    assert [attempt.status for attempt in store.current("gang").attempts] == ["failed"]
    wait_until(lambda: not any(is_alive(rank["pid"]) for rank in stage.notes("gang")))


def test_a_live_node_that_fails_a_gang_is_left_out_while_there_is_a_spare(start, stage, store):
    faulty = """
    def on_a_faulty_node(config, ctx):
        import ray

        node = ray.get_runtime_context().get_node_id()
        stage.note(ctx.name, attempt=ctx.attempt, rank=ctx.rank, node=node)
        stage.wait_for(ctx.name, ctx.world_size * ctx.attempt)
        (bad,) = [note["node"] for note in stage.notes(ctx.name) if (note["attempt"], note["rank"]) == (1, 1)]
        if node == bad and (ctx.name == "spared" or ctx.attempt == 1):
            raise Lost("a link is down")
    """
    gang = "stage.step('{}', on_a_faulty_node, {}resources=Resources(gpu=1, nodes={}), version='1')"
    # One after the other, so that the second gang does not hold the first one's spare.
    start(f"[{gang.format('whole', gang.format('spared', '', 3) + '.output, ', 4)}]", before=faulty).succeeds()
    nodes = {(note["attempt"], note["rank"]): note["node"] for note in stage.notes("spared")}
    assert nodes[1, 1] not in {nodes[2, rank] for rank in range(3)}
    for name in ("spared", "whole"):  # without a spare, it gets the node again
        first, second = store.current(name).attempts
        assert (first.status, second.status) == ("lost", "done")
        assert first.end.error == f"rank 1: a link is down (on {os.uname().nodename})"


def test_the_ranks_share_out_the_parts_of_a_map(start, stage, store):
    mapping = """
    def mapping(config, ctx):
        sharded(config, ctx)
        files = [file for _, part in sorted(ctx.parts.items()) for file in part.iterdir()]
        stage.note("mapped", read=[file.read_text() for file in files])
        if ctx.rank == 0:
            ctx.map_parts(shard, {f"alone-{number}": (config.folder, number) for number in (7, 8)})
    """
    start("[stage.step('map', mapping, count=5, resources=Resources(nodes=2))]", before=mapping).succeeds()
    makers = [[note["pid"] for note in stage.notes(f"shard {number}")] for number in (*range(5), 7, 8)]
    assert [len(pids) for pids in makers] == [1] * 7 and len({pid for (pid,) in makers}) == 2
    assert [note["read"] for note in stage.notes("mapped")] == [list("01234")] * 2
    assert len(store.current("map").result.parts) == 7


def test_parts_that_rank_0_would_never_commit_fail_the_step(start, store):
    own = """
    def own_names(config, ctx):
        ctx.map_parts(shard, {f"rank-{ctx.rank}": (config.folder, ctx.rank)})
    """
    start("[stage.step('map', own_names, resources=Resources(nodes=2))]", before=own).wait()
    assert "The part rank-1 was never committed" in store.current("map").last.end.error


def test_gpu_steps_outlive_their_drivers_and_the_next_attaches(start, stage, store):
    steps = "[gang('gang', 2), stage.step('plain', gated)]"
    first = start(steps)
    stage.wait_for("gang waiting", 2)
    stage.wait_for("plain waiting")
    first.press_ctrl_c()
    assert first.wait() == 130
    assert "gang goes on" in first.output
    second = start(steps)
    second.wait_to_print("(elsewhere)")
    worker = stage.wait_for("plain waiting", 2)[1]["pid"]
    second.process.kill()
    wait_until(lambda: not is_alive(worker))
    stage.cue("go")
    wait_until(lambda: store.current("gang").result)
    start(steps).succeeds()
    assert [attempt.status for attempt in store.current("gang").attempts] == ["done"]
    assert [attempt.status for attempt in store.current("plain").attempts] == ["interrupted", "lost", "done"]


def test_a_fork_starts_while_its_parent_runs_and_modules_travel_without_a_disk(start, stage, tmp_path):
    (tmp_path / "tools").mkdir()
    (tmp_path / "tools" / "words.py").write_text("from . import more\nWORD = more.WORD")
    (tmp_path / "tools" / "more.py").write_text("WORD = 'shipped'")
    fork = """
    def fork(config, ctx):
        for module in Path(config.text).glob("*.py"):
            module.unlink()
        from tools import words

        stage.note("fork", word=words.WORD, read=config.inputs[0].files[0].read_text())
        stage.cue("go")
    """
    steps = f"[stage.step('fork', fork, gang('parent', 1).part('start'), text='{tmp_path}/tools', version='1')]"
    start(steps, before=fork).succeeds()
    assert [(note["word"], note["read"]) for note in stage.notes("fork")] == [("shipped", "saved")]


def test_a_gang_survives_a_frozen_rank_a_notice_and_a_lost_node_with_no_driver(start, stage, store, cluster):
    def rank_one(attempt):
        stage.wait_for("gang waiting", 2 * attempt)
        wait_until(lambda: "start" in store.current("gang").last.parts)
        return next(note for note in stage.notes("gang") if (note["attempt"], note["rank"]) == (attempt, 1))

    driver = start("[gang('gang', 2, watchdog=8)]")
    frozen = rank_one(1)
    driver.process.kill()
    os.kill(frozen["pid"], signal.SIGSTOP)
    drained = rank_one(2)
    cluster.drain_node(drained["node"])
    lost = rank_one(3)
    cluster.kill_node(lost["node"])
    assert rank_one(4)["parts"] == ["start", "notice"]
    stage.cue("go")
    wait_until(lambda: store.current("gang").result)
    for gone in (drained, lost):
        cluster.add_node(gone["domain"])
    ends = [attempt.end for attempt in store.current("gang").attempts]
    assert [end.status for end in ends] == ["lost", "preempted", "lost", "done"]
    assert "rank 1: it stopped answering" in ends[0].error and "rank 1" in ends[2].error
    assert ends[0].lost_seconds > 7 > ends[1].lost_seconds
    assert not is_alive(frozen["pid"])


def test_a_cluster_that_is_too_small_refuses_unless_it_may_grow(start, stage, store):
    refused = start("[gang('gang', 3, 3)]")
    assert refused.wait() == 2
    assert "needs 3 nodes with 1 GB200 GPU, 1 CPU each, in NVLink domains of 3" in refused.output
    assert "Missing: 3 such nodes" in refused.output
    waiting = start("[gang('gang', 3, 3)]", environment={"MARIN_WAIT_FOR_NODES": "1"})
    waiting.wait_to_print("queued: waits for more nodes")
    store.current("gang").last.cancel()
    assert waiting.wait() == 1
    (cancelled,) = store.current("gang").attempts
    assert (cancelled.status, cancelled.gpu_hours) == ("cancelled", 0)


def test_a_prefix_that_the_nodes_cannot_see_is_refused(start, stage, tmp_path):
    disk = tmp_path / "disk"
    driver = start("[stage.step('step')]", "--prefix", disk, wrapper=with_private_disk(disk, "1m"))
    assert driver.wait() == 2
    assert f"cannot see the store {disk}" in driver.output
    assert stage.notes("step") == []


def test_on_an_autoscalers_cluster_a_step_waits_for_its_node(drivers, stage):
    growing = Cluster(RAY_NODE_TYPE_NAME="managed")
    try:
        script = drivers.script("[stage.step('step', resources=Resources(gpu=1))]")
        driver = drivers.start(script, "--ray_address", growing.address, environment={"RAY_AUTH_MODE": "disabled"})
        driver.wait_to_print("queued: waits for more nodes: it needs a node with 1 GPU")
        growing.add_node("a")
        driver.succeeds()
    finally:
        growing.stop()
