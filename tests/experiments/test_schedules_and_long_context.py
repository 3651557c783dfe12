"""The two examples of docs/phases.md, on one copy of the smoke store."""

import dataclasses
import json
import shutil

import numpy as np
import pytest

from marin.evaluate import load_export, read_scores
from marin.executor import Store
from marin.scaling import read_forecast
from marin.train import read_run
from tests.browser.serving import serving

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def voyage(smoke, tmp_path_factory):
    voyage = dataclasses.replace(smoke, prefix=tmp_path_factory.mktemp("phases") / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    return voyage


def test_each_schedule_is_followed_and_the_cooldowns_forecast_their_trunk(voyage):
    voyage.run_here("--scale", "smoke", script="schedules.py")
    labels = ("linear", "cosine", "wsd", "inverse_root", "ramp")
    runs = {label: read_run(f"smoke/schedules/{label}", prefix=voyage.prefix) for label in labels}
    shares = {
        label: [run.metrics[round(progress * run.step) - 1].lr / run.config["optimizer.lr"] for progress in (0.25, 1)]
        for label, run in runs.items()
    }
    wanted = {
        "linear": [0.76, 0],
        "cosine": [0.86, 0],
        "wsd": [1, 0],
        "inverse_root": [0.447, 0.224],
        "ramp": [0.76, 0],
    }
    np.testing.assert_allclose([shares[label] for label in labels], [wanted[label] for label in labels], atol=0.015)
    assert runs["ramp"].total_tokens == pytest.approx(0.9 * runs["linear"].total_tokens, rel=0.01)

    outlook = read_forecast("smoke/schedules/forecast", prefix=voyage.prefix)
    losses = [rung.final_loss for rung in outlook.fit.rungs]
    assert losses[0] > losses[1] > losses[2] > max(outlook.final.loss, runs["wsd"].final_loss)
    with serving(voyage.prefix) as site:
        cooled = f"smoke/schedules/cooled/{outlook.fit.rungs[0].curve.run}"
        assert "Cooldown" in site.text("voyage", run=cooled)
        assert "Learning rate" in site.html("curves", name=cooled)
        assert "Larger batch" in site.text("voyage", run="smoke/schedules/ramp")


def test_the_longer_context_is_scored_by_position_before_and_after(voyage, capsys):
    voyage.run_here("--scale", "smoke", script="long_context.py")
    scores = read_scores("smoke/long_context/evaluate", prefix=voyage.prefix)
    assert list(scores) == ["before", "after", "average"]
    for score in scores.values():
        assert [span.last for span in score.by_position] == [1, 2, 4, 8, 16, 32, 64, 128]
        mean = np.average([span.loss for span in score.by_position], weights=[s.tokens for s in score.by_position])
        assert mean == pytest.approx(score.micro.loss)
    assert len({score.by_position[-1].loss for score in scores.values()}) == 3
    assert f"{scores['after'].by_position[-1].loss:.4f}" in capsys.readouterr().out

    model = load_export(Store(voyage.prefix).current("smoke/long_context/export").result.url).network.shape
    assert (model.context, model.window, model.rope_theta) == (128, 64, 40_000)
    with serving(voyage.prefix) as site:
        assert "Loss by position" in site.text("step", name="smoke/long_context/evaluate")


@pytest.mark.parametrize("scale", ["local", "gpu", "node", "full"])
@pytest.mark.parametrize(("script", "last"), [("schedules", "forecast"), ("long_context", "export")])
def test_they_plan_at_every_scale(smoke, script, last, scale):
    steps = json.loads(smoke.run("--scale", scale, "--dry_run", "--json", script=f"{script}.py").stdout)["steps"]
    assert steps[-1]["name"] == f"{scale}/{script}/{last}"
