"""Real training on two nodes of the local cluster. A process is dear, so one run meets every fault."""

import json
import os
import signal
import time
from dataclasses import dataclass

import pytest

from infra.local_cluster import Cluster
from marin import run_steps
from marin.cli import main
from marin.evaluate import Scores, read_scores
from marin.executor import Store
from marin.train import Run, checkpoint, fork, read_run
from tests.executor.drivers import Drivers
from tests.executor.stories import Stage
from tests.model.open_folders import write_model
from tests.train import directed
from tests.train.tiny import UNTRACKED
from tests.train.wandb_files import logged

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# Between meshes, float32 sums are taken in another order.
TOLERANCE = 1e-5


def here(tiny, step):
    return run_steps([step], prefix=tiny.prefix, backend="inline")


def assert_same_losses(run, expected):
    for rows, expected_rows in ((run.metrics, expected.metrics), (run.evaluations, expected.evaluations)):
        assert [row.step for row in rows] == [row.step for row in expected_rows]
        assert [row.loss for row in rows] == pytest.approx([row.loss for row in expected_rows], rel=TOLERANCE)


def wait_for(driver, condition):
    while not (found := condition()):
        assert driver.process.poll() is None, driver.output
        time.sleep(0.1)
    return found


@pytest.fixture(scope="module")
def stage(tmp_path_factory):
    return Stage(tmp_path_factory.mktemp("stage"))


@pytest.fixture(scope="module")
def cluster(stage):
    started = Cluster(STAGE=str(stage.folder))
    try:
        for _ in range(2):
            started.add_node("rack")
        yield started
    finally:
        started.stop()


@pytest.fixture(scope="module")
def launch(tiny, stage, cluster):
    drivers = Drivers(stage.folder, stage)

    def start(story):
        script = stage.folder / f"{story}.py"
        script.write_text(f"from tests.train.directed import launch\nlaunch({str(tiny.folder)!r}, {story!r})\n")
        flags = ("--prefix", tiny.prefix, "--ray_address", cluster.address)
        return drivers.start(script, *flags, environment={"RAY_AUTH_MODE": "disabled"})

    yield start
    drivers.kill_all()


@dataclass
class Story:
    alone: Run
    sharded: Run
    early_fork: Run
    early_scores: Scores
    parent_at_early_fork: Run


@pytest.fixture(scope="module")
def story(tiny, stage, cluster, launch):
    """The sharded run loses a node, has a rank frozen, and is preempted. Meanwhile this process trains alone."""
    data = [tiny.even.step, *(documents.step for documents in tiny.corpus.eval.values())]
    run_steps(data, prefix=tiny.prefix, backend="inline")
    driver = launch("rough")

    def stopped_rank(attempt):
        return wait_for(driver, lambda: stage.notes(f"stop {attempt}"))[0]

    cluster.kill_node(stopped_rank(1)["node"])
    cluster.add_node("rack")

    os.kill(stopped_rank(2)["pid"], signal.SIGSTOP)
    alone = read_run(here(tiny, directed.alone(tiny))["alone"])
    early_fork = read_run(here(tiny, fork("early", directed.sharded(tiny), at=10, operation=UNTRACKED))["early"])
    early = directed.scored(tiny, checkpoint(directed.sharded(tiny), 10), "scored-early", operation=UNTRACKED)
    early_scores = read_scores(here(tiny, early)[early])["run"]
    parent = read_run("sharded", prefix=tiny.prefix)

    cluster.drain_node(stopped_rank(3)["node"])
    cluster.add_node("rack")
    assert driver.process.wait() == 0, driver.output
    return Story(alone, read_run("sharded", prefix=tiny.prefix), early_fork, early_scores, parent)


def test_two_ranks_give_the_losses_of_one_process_with_no_row_missing_or_doubled(story):
    assert (len(story.sharded.metrics), len(story.sharded.evaluations)) == (40, 20)
    assert_same_losses(story.sharded, story.alone)


def test_updates_that_a_fault_undid_are_repeated_to_the_bit(story, stage):
    notes = stage.notes("update")
    spans = [[note["step"] for note in notes if note["attempt"] == attempt] for attempt in range(1, 5)]
    # The kill and the freeze fall back on a checkpoint. The notice saves where the run stands.
    assert [(span[0], span[-1]) for span in spans] == [(1, 12), (10, 23), (20, 27), (27, 40)]
    assert all(note["loss"] == story.sharded.metrics[note["step"] - 1].loss for note in notes)


def test_marin_show_gives_each_attempts_cause_and_lost_time(story, tiny, capsys):
    assert directed.sharded(tiny).retries == 0
    assert main(["show", "sharded", "--prefix", str(tiny.prefix), "--json"]) == 0
    killed, frozen, preempted, done = json.loads(capsys.readouterr().out)["attempts"]
    assert [attempt["state"] for attempt in (killed, frozen, preempted, done)] == ["lost", "lost", "preempted", "done"]
    assert "rank 1" in killed["error"]
    assert "rank 1" in frozen["error"] and "stopped answering" in frozen["error"]
    assert frozen["lost_seconds"] > 29 > preempted["lost_seconds"]

    assert main(["show", "sharded", "--prefix", str(tiny.prefix)]) == 0
    (line,) = (line for line in capsys.readouterr().out.splitlines() if frozen["error"] in line)
    assert line.count("lost") == 2  # the state, and the time


def test_one_process_forks_from_a_gang_that_is_still_training(story):
    assert 20 <= story.parent_at_early_fork.step < 40
    assert story.early_fork.metrics[:10] == story.sharded.metrics[:10]
    assert_same_losses(story.early_fork, story.sharded)


def test_two_ranks_evaluate_as_one_does(story, tiny):
    run = directed.sharded(tiny)
    outcome = here(tiny, directed.scored(tiny, run))
    assert not outcome.ran
    on_two = read_scores(outcome["scored"])["run"]
    alone = directed.scored(tiny, directed.alone(tiny), "scored-alone")
    on_one = read_scores(here(tiny, alone)[alone])["run"]
    assert vars(on_two.macro) == pytest.approx(vars(on_one.macro), rel=10 * TOLERANCE)
    assert on_two.tasks["cloze"].accuracy == on_one.tasks["cloze"].accuracy
    assert on_two.tasks["cloze"].bits_per_byte == pytest.approx(on_one.tasks["cloze"].bits_per_byte, rel=10 * TOLERANCE)


def test_a_checkpoint_is_scored_while_its_run_trains(story):
    assert not story.parent_at_early_fork.finished
    (logged,) = (row for row in story.sharded.evaluations if row.step == 10)
    scored = {name: score.loss_with_ends for name, score in story.early_scores.sets.items()}
    assert scored == pytest.approx(logged.losses, rel=0.01)


def test_replicas_resume_a_sharded_checkpoint_diverge_together_and_a_fork_goes_on(story, tiny, launch):
    driver = launch("diverging")
    assert driver.process.wait() == 1, driver.output
    assert f"The run diverged: loss is nan at step {directed.DIVERGES_AT}" in driver.output
    (attempt,) = Store(tiny.prefix).current("replicated").attempts
    assert (attempt.status, list(attempt.parts)) == ("failed", ["step-25", "step-30"])
    assert len(list(tiny.prefix.glob("replicated/*/1.logs/wandb/offline-run-*"))) == 1  # from rank 0 alone

    outcome = here(tiny, fork("rescue", directed.replicated(tiny), at=30, operation=UNTRACKED))
    assert list(outcome.ran) == ["rescue"]
    assert_same_losses(read_run(outcome["rescue"]), story.alone)


@pytest.mark.optional
def test_two_ranks_continue_an_open_model_as_one_process_does(tiny, launch):
    write_model(tiny.folder / "llama", "llama")
    alone = directed.continued(tiny, "open-alone", UNTRACKED)
    expected = read_run(here(tiny, alone)[alone])
    driver = launch("open")
    assert driver.process.wait() == 0, driver.output
    sharded = read_run("open-sharded", prefix=tiny.prefix)
    assert sharded.initial.loss == pytest.approx(expected.initial.loss, rel=TOLERANCE)
    assert_same_losses(sharded, expected)


@pytest.mark.optional
def test_a_gang_is_rehearsed_on_its_two_nodes_sharded_and_replicated(tiny, launch):
    driver = launch("rehearsal")
    assert driver.process.wait() == 0, driver.output
    assert driver.output.count("2 x cpu on 2 nodes") == driver.output.count("the same to the bit") == 2
    assert not list(tiny.prefix.glob("_rehearsal*"))


@pytest.mark.optional
def test_two_ranks_post_train_as_one_process_does_and_log_their_figures(tiny, launch):
    steps = directed.post_trained(tiny, "post-alone", UNTRACKED)
    alone = run_steps(steps, prefix=tiny.prefix, backend="inline")
    driver = launch("post")
    assert driver.process.wait() == 0, driver.output
    for step, figure in zip(steps, ("trained_tokens", "margin", "reward"), strict=True):
        name = step.name.replace("alone", "sharded")
        sharded, expected = read_run(name, prefix=tiny.prefix), read_run(alone[step])
        for row, expected_row in zip(sharded.metrics, expected.metrics, strict=True):
            assert row.loss == pytest.approx(expected_row.loss, abs=1e-3)
            assert row.figures[figure] == pytest.approx(expected_row.figures[figure], abs=1e-3)
        [(_, history, _)] = logged(tiny, name)
        sent = [row[f"train/{figure}"] for row in history if f"train/{figure}" in row]
        assert sent == pytest.approx([row.figures[figure] for row in sharded.metrics])


@pytest.mark.optional
def test_post_training_is_rehearsed_on_a_gang(tiny, launch):
    driver = launch("post_rehearsal")
    assert driver.process.wait() == 0, driver.output
    assert driver.output.count("2 x cpu on 2 nodes") == 3 and "Every check passed" in driver.output
