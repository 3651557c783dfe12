import pytest

from marin import MarinError, run_steps
from marin.scaling import Method, fit, forecast, forecast_tasks, read_fit, read_forecast
from marin.scaling.forecaster import predict
from marin.scaling.ladder_table import read_table
from tests.scaling.ladders import HERO, recorded, recorded_rungs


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


def test_configs_are_checked_when_they_are_declared():
    rungs = recorded_rungs()
    with pytest.raises(MarinError, match="at least 3 rungs"):
        fit("toy/fit", {"rung1": rungs["rung1"]})
    with pytest.raises(MarinError, match=r"For 3%, give 0\.03"):
        forecast("toy/forecast", fit("toy/fit", rungs), HERO, max_backtest_error=3)
    with pytest.raises(MarinError, match="Pass what `evaluate` returned"):
        forecast_tasks("toy/tasks", forecast("toy/forecast", fit("toy/fit", rungs), HERO), rungs["rung1"])
