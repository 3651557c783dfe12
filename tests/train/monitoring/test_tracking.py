"""W&B, by reading its offline files back."""

import gzip
import json
import socket

import pytest

from marin import ExecutorStep, run_steps
from marin.train import Tracking, card_named, midtrain, pretrain, read_run
from tests.train.wandb_files import logged

pytestmark = pytest.mark.slow

CURVE = [{"progress": index / 20, "loss": 6 - index / 10, "low": 3.0, "high": 7.0} for index in range(1, 21)]


def write_forecast(config, ctx):
    (ctx.output / "forecast.json").write_text(json.dumps({"final": CURVE[-1], "curve": CURVE}))


def test_both_phases_are_one_offline_run_with_the_forecast_on_its_axis(tiny):
    outlook = ExecutorStep("logged/forecast", write_forecast)
    spec = tiny.operated(tracking=Tracking())
    first = pretrain("logged/hero/pretrain", spec, tiny.even, tiny.corpus.eval, after=[outlook])
    second = midtrain("logged/hero/midtrain", first, tiny.even)
    run = read_run(run_steps([second], prefix=tiny.prefix, backend="inline")[second])

    [(before, early, axes)], [(after, late, _)] = logged(tiny, first.name), logged(tiny, second.name)
    assert (before.run_id, before.run_group, "logged/hero") == (after.run_id, after.run_group, after.display_name)
    assert before.run_group
    rows = early + late
    assert [(row["step"], row["train/loss"]) for row in rows if "step" in row] == [
        (m.step, m.loss) for m in run.metrics
    ]
    assert [row["eval/loss"] for row in rows if "eval/loss" in row] == [row.loss for row in run.evaluations]
    band = [(row["tokens"], row["forecast/loss"], row["forecast/low"]) for row in rows if "forecast/high" in row]
    assert band == [(row.tokens, point["loss"], 3.0) for row, point in zip(run.evaluations, CURVE, strict=True)]
    assert axes["forecast/*"] == axes["eval/*"] == "tokens"

    # Another mixture must not draw over the first one's curve.
    other = midtrain(second.name, first, tiny.mostly_code)
    run_steps([other], prefix=tiny.prefix, backend="inline")
    rival, history, _ = logged(tiny, second.name)[-1]
    assert rival.run_id != before.run_id
    assert [row["step"] for row in history if "step" in row] == list(range(1, 41))


def test_an_outage_does_not_stop_training(tiny, monkeypatch):
    import wandb

    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{silent.getsockname()[1]}")
        monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
        monkeypatch.setattr("marin.train.monitoring.tracking._SECONDS_TO_CONNECT", 2)
        wandb.teardown()  # so that it reads the environment again
        step = pretrain("outage/pretrain", tiny.operated(tracking=Tracking()), tiny.even, tiny.corpus.eval)
        try:
            assert read_run(run_steps([step], prefix=tiny.prefix, backend="inline")[step]).step == 32
            silent.settimeout(0)
            silent.accept()[0].close()  # being logged in, it did try the server
        finally:
            monkeypatch.undo()
            wandb.teardown()
    assert [row["step"] for row in logged(tiny, step.name)[-1][1]] == list(range(1, 33))


def test_a_run_records_its_speed_and_can_profile_a_few_updates(tiny, monkeypatch):
    monkeypatch.setattr("marin.train.monitoring.speed.card_in_use", lambda operation: card_named("H100"))
    monkeypatch.setattr("marin.train.monitoring.monitor._SECONDS_BETWEEN_REPORTS", 0)
    step = pretrain("timed/pretrain", tiny.operated(tracking=Tracking(), profile=True), tiny.even, tiny.corpus.eval)
    run = read_run(run_steps([step], prefix=tiny.prefix, backend="inline")[step])
    assert [row.step for row in run.speeds] == [row.step for row in run.evaluations]
    for row in run.speeds:
        assert row.utilisation == pytest.approx(row.tokens_per_second * run.flops_per_token / 989e12)
    [(_, rows, _)] = logged(tiny, step.name)
    assert rows[-1]["train/tokens_per_second"] > rows[-1]["train/utilisation"] > 0

    (trace,) = tiny.prefix.glob("timed/pretrain/*/1.logs/profile/plugins/profile/*/perfetto_trace.json.gz")
    names = [event.get("name", "") for event in json.loads(gzip.decompress(trace.read_bytes()))["traceEvents"]]
    assert any("update" in name for name in names)
