"""A bucket that refuses requests, loses replies and limits rewrites: a proxy on loopback in front of the emulator."""

import time
from itertools import pairwise

import pytest

from marin import run_steps
from marin.executor import Store
from tests.executor.stories import begin, text_of, train, write

pytestmark = pytest.mark.slow


def test_the_run_goes_on_through_refusals_and_lost_replies(gcs_prefix, proxy, stage):
    proxy.faults |= {
        r"POST .*start\.json": "lose the reply",
        r"POST .*end\.json": "lose the reply",
        r"POST .*out\.txt": 429,
        r"GET .*end\.json": 503,
    }
    second = stage.step("second", write, stage.step("first", train, count=1).output)
    assert text_of(run_steps([second], prefix=gcs_prefix)[second]) == "1"
    assert proxy.faults == {}
    assert [attempt.status for attempt in Store(gcs_prefix).current("first").attempts] == ["done"]


def test_no_object_is_rewritten_within_a_second(gcs_prefix, proxy, stage, monkeypatch):
    def chatter(config, ctx):
        begin(config, ctx)
        for number in range(300):
            print(number)
            ctx.progress(number, 300)
            time.sleep(0.01)

    monkeypatch.setenv("MARIN_LEASE_SECONDS", "1")
    monkeypatch.setattr("marin.executor.worker.logs._UPLOAD_SECONDS", 0.1)
    run_steps([stage.step("chatter", chatter)], prefix=gcs_prefix)
    rewritten = {request: times for request, times in proxy.times.items() if request.startswith("POST") and times[1:]}
    assert {request.rpartition("/")[2] for request in rewritten} == {"1.beat", "step.00000.log"}
    assert min(later - earlier for times in rewritten.values() for earlier, later in pairwise(times)) > 1


def test_a_cached_step_costs_two_requests(gcs_prefix, proxy, stage):
    chain = [stage.step("step0", train, count=1)]
    for number in range(1, 6):
        chain.append(stage.step(f"step{number}", write, chain[-1].output))
    run_steps(chain[3:], prefix=gcs_prefix)
    proxy.times.clear()
    assert run_steps(chain[3:], prefix=gcs_prefix).ran == []
    for step in chain:
        assert sum(len(times) for request, times in proxy.times.items() if step.name in request) == 2
