import pytest

from marin import ExecutorStep, MarinError, run_steps
from marin.evaluate.scores import Scores, TaskScore, Written, write_scores
from marin.scaling import Method, fit, forecast, forecast_tasks, read_fit, read_forecast
from marin.scaling.curves import curve_of
from marin.scaling.forecaster import predict
from marin.scaling.ladder_table import read_table
from marin.scaling.scores.outcomes import score_outcomes, with_scores
from marin.scaling.steps import TaskForecastConfig, run_task_forecast
from tests.scaling.ladders import HERO, history, recorded, recorded_rungs


def test_the_steps_agree_with_a_forecast_from_the_table_that_they_write(tmp_path):
    fitted = fit("toy/fit", recorded_rungs())
    outlook = forecast("toy/forecast", fitted, HERO, max_backtest_error=0.02)

    outcome = run_steps([outlook], prefix=tmp_path, backend="inline")

    table = read_table(str(outcome[fitted].path / "ladder.csv"))
    assert read_forecast(outcome[outlook]).final.loss == pytest.approx(predict(table.curves, HERO).final.loss)
    assert read_fit(outcome[fitted]).backtest.run == "rung4"
    assert table.curves[0].points[0].expert_imbalance == 1.2
    assert read_forecast(outcome[outlook]).sets.keys() == {"web"} and read_fit(outcome[fitted]).revision == 2


def test_another_method_refits_the_same_rungs(tmp_path):
    for method in (Method(), Method("fixed-floor", floor=1.5)):
        outlook = forecast("toy/forecast", fit("toy/fit", recorded_rungs(), method=method), HERO)
        assert read_forecast(run_steps([outlook], prefix=tmp_path, backend="inline")[outlook]).fit.method == method

    assert len(list(tmp_path.glob("toy/rung1/*/*.start.json"))) == 1
    assert len(list(tmp_path.glob("toy/fit/*/*.start.json"))) == 2


def test_the_gate_keeps_the_hero_from_starting_after_a_poor_backtest(tmp_path):
    outlook = forecast("toy/forecast", fit("toy/fit", recorded_rungs(last_factor=1.04)), HERO, max_backtest_error=0.02)

    with pytest.raises(MarinError, match=r"backtest is poor.*for rung4.*the limit is 2\.00%"):
        run_steps([recorded("toy/hero", HERO.params, after=[outlook])], prefix=tmp_path, backend="inline")

    assert not list(tmp_path.glob("toy/hero/*/*.start.json"))


def generative_scores(**metrics):
    how = dict(samples=1, temperature=0, max_tokens=9, chat=True, extract=None, metric="own", cut_off=0, unanswered=0)
    rest = dict(accuracy_se=None, normalised_accuracy_se=None, chance=0.0, items=500, shots=0, truncated=0)

    def task(mean):
        written = Written(**how, is_share=0 <= mean <= 1, first_text="")
        return TaskScore(accuracy=mean, normalised_accuracy=mean, bits_per_byte=None, written=written, **rest)

    tasks = {name: task(mean) for name, mean in metrics.items()}
    return Scores(context=16, open_model=False, sets={}, tasks=tasks, macro=None, micro=None)


def score_rungs(config, ctx):
    scores = {f"rung{at}": generative_scores(sums=0.1 * at, reward=0.4 * at, late=0.0) for at in range(1, 5)}
    write_scores(ctx.output, scores)


def test_a_generative_task_is_forecast_and_shown_as_a_share_only_while_its_metric_is_one(tmp_path):
    outlook = forecast("toy/forecast", fit("toy/fit", recorded_rungs()), HERO)
    config = TaskForecastConfig(outlook.output, ExecutorStep("toy/scores", score_rungs, version="1").output)
    tasks = ExecutorStep("toy/tasks", run_task_forecast, config, version="1")

    said = read_forecast(run_steps([tasks], prefix=tmp_path, backend="inline")[tasks])

    assert (said.sets.keys(), said.tasks.keys()) == ({"web"}, {"sums", "late"})
    assert any("no forecast of the metric of reward" in note for note in said.fit.notes)
    hero = with_scores(curve_of("hero", history(HERO.params)), generative_scores(sums=0.75, reward=3.0, late=2.5))
    sums, late = score_outcomes(said, hero)["tasks"].values()
    assert sums.text(sums.outcome) == "75.0%"
    assert (late.text(late.outcome), late.error_text, late.inside_interval) == ("2.5000", "-2.5000", False)


def test_configs_are_checked_when_they_are_declared():
    rungs = recorded_rungs()
    with pytest.raises(MarinError, match="at least 3 rungs"):
        fit("toy/fit", {"rung1": rungs["rung1"]})
    with pytest.raises(MarinError, match=r"For 3%, give 0\.03"):
        forecast("toy/forecast", fit("toy/fit", rungs), HERO, max_backtest_error=3)
    with pytest.raises(MarinError, match="Pass what `evaluate` returned"):
        forecast_tasks("toy/tasks", forecast("toy/forecast", fit("toy/fit", rungs), HERO), rungs["rung1"])
