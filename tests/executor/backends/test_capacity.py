"""How many tasks are let loose on a bucket or a server, on a clock that the test moves."""

from types import SimpleNamespace

from marin.basics import outages
from marin.executor.backends import capacity


def test_tasks_ramp_up_as_a_bucket_warms_and_down_in_an_outage(monkeypatch):
    def allowed_after(seconds):
        for _ in range(seconds // 10):
            clock.now += 10
            ramp.allows(10_000)
        return round(ramp.allows(10_000))

    clock = SimpleNamespace(now=0.0, time=lambda: clock.now, monotonic=lambda: clock.now)
    monkeypatch.setattr(capacity, "time", clock)
    ramp = capacity.Ramp(launched_at=0.0)
    with outages.starting_afresh():
        assert ramp.allows(10_000) == 10_000  # a disk needs no ramp
        outages.rely_on(["gs://bucket"])
        assert [allowed_after(seconds) for seconds in (0, 10, 20, 1170, 1200)] == [32, 64, 256, 1024, 2048]
        monkeypatch.setattr(outages, "current_outage", lambda: "gs://bucket (HTTP 429)")
        assert [allowed_after(seconds) for seconds in (10, 600)] == [1024, 4]
        assert ramp.allows(1) == 1
