import itertools
import random
from dataclasses import replace

import pytest

from marin import MarinError
from marin.scaling import judge_run
from marin.scaling.curves import curve_of
from marin.scaling.forecaster import predict
from marin.scaling.verdict import AHEAD, BEHIND, ON_TRACK, TOO_EARLY, find_spikes, judge
from marin.train import Join
from tests.scaling.ladders import HERO, SIZES, fixed_ratio, hero_curve, history, scaled, true_loss


@pytest.fixture(scope="module")
def forecast():
    return predict([curve_of(f"rung{size:g}", history(size)) for size in SIZES], HERO)


def statuses(curve, forecast):
    return [checkpoint.status for checkpoint in judge(curve, forecast).checkpoints]


def test_a_healthy_run_is_on_track_after_its_warm_up(forecast):
    noise = random.Random(0)
    for offset in (0.985, 1.0, 1.015):
        points = tuple(replace(at, loss=at.loss * offset * noise.gauss(1, 0.002)) for at in hero_curve().points)
        assert statuses(replace(hero_curve(), points=points), forecast) == [TOO_EARLY] + [ON_TRACK] * 19


def test_a_setback_inside_the_interval_is_flagged_at_once_and_while_it_lasts(forecast):
    verdict = judge(scaled(hero_curve(factor=0.99), 1.03, start=0.4, stop=0.7), forecast)

    assert [at.status for at in verdict.checkpoints[6:15]] == [ON_TRACK] + [BEHIND] * 6 + [ON_TRACK] * 2
    assert all(at.loss < at.forecast.high for at in verdict.checkpoints)
    assert "against it since 35%" in verdict.checkpoints[7].reason


def test_a_run_that_is_behind_although_below_the_forecast_is_told_what_moved(forecast):
    verdict = judge(scaled(hero_curve(until=0.4, factor=0.97), 1.018, start=0.4), forecast)

    before, now = verdict.checkpoints[-2:]
    assert (verdict.status, now.loss < now.forecast.loss) == (BEHIND, True)
    assert f"below the forecast (error {now.forecast.loss / now.loss - 1:+.2%})" in verdict.reason
    assert "but the run has lost ground against it since 35%" in verdict.reason
    assert f"the error was about {sorted(at.error for at in verdict.checkpoints[-4:-1])[1]:+.2%}" in verdict.reason
    assert f"the loss went from {before.loss:.4f} to {now.loss:.4f}" in verdict.reason
    assert f"the forecast went from {before.forecast.loss:.4f} to {now.forecast.loss:.4f}" in verdict.reason


def test_a_run_that_ends_on_track_keeps_its_troubles_as_caveats(forecast):
    run = history(HERO.params)
    assert judge_run(run, forecast).caveats == []

    run.evaluations[7] = replace(run.evaluations[7], loss=1.03 * run.evaluations[7].loss)
    run.metrics[69] = replace(run.metrics[69], loss=9.0)
    run.joins.append(Join(90, run.metrics[89].tokens, "fork"))
    verdict = judge_run(run, forecast)

    assert verdict.status == ON_TRACK
    behind, spike, fork = verdict.caveats
    assert "behind at 40%" in behind and "spiked at 70%" in spike and "forked after update 90" in fork


def test_a_sudden_gain_is_ahead(forecast):
    assert statuses(scaled(hero_curve(until=0.5), 0.97, start=0.4), forecast)[-4:] == [ON_TRACK] + [AHEAD] * 3


@pytest.mark.parametrize(("factor", "status"), [(1.1, BEHIND), (0.9, AHEAD)])
def test_a_run_outside_the_interval_is_believed_over_the_forecast(forecast, factor, status):
    verdict = judge(hero_curve(until=0.3, factor=factor), forecast)

    assert verdict.status == status
    assert verdict.expected.low < factor * true_loss(HERO.params, HERO.tokens) < verdict.expected.high


def test_the_expected_final_loss_narrows_onto_the_outcome(forecast):
    curve = hero_curve(factor=1.02)
    outcome = curve.points[-1].loss

    expected = [at.expected for at in judge(curve, forecast).checkpoints]

    assert expected[0] == forecast.final
    assert all(at.low <= outcome <= at.high for at in expected)
    assert all(later.high / later.low < earlier.high / earlier.low for earlier, later in itertools.pairwise(expected))
    assert expected[-1].low == expected[-1].high == outcome


def test_without_a_curve_only_the_end_is_judged():
    assert statuses(hero_curve(), predict(fixed_ratio(final_only=True), HERO)) == [TOO_EARLY] * 19 + [ON_TRACK]


def test_a_run_that_has_not_been_evaluated_is_too_early(forecast):
    verdict = judge(hero_curve(until=0), forecast)

    assert (verdict.status, verdict.expected) == (TOO_EARLY, forecast.final)


def test_the_forecast_of_another_run_is_refused(forecast):
    with pytest.raises(MarinError, match="forecast is for 10B parameters"):
        judge(fixed_ratio()[0], forecast)


def test_a_spike_is_found_once_and_noise_never():
    noise = random.Random(1)
    series = [(step / 2000, (3 + 7 / step**0.5) * noise.gauss(1, 0.015)) for step in range(1, 2001)]
    assert find_spikes(series) == []

    for offset, factor in enumerate([1.2, 1.5, 1.3, 1.15]):
        series[999 + offset] = (series[999 + offset][0], series[999 + offset][1] * factor)

    assert [(spike.progress, spike.loss) for spike in find_spikes(series)] == [series[1000]]


def test_health_is_held_against_the_rungs_at_the_same_progress(forecast):
    run = history(HERO.params)
    assert not judge_run(run, forecast).unwell

    run.metrics[90:] = [replace(metric, grad_norm=1.5) for metric in run.metrics[90:]]
    run.metrics[:10] = [replace(metric, grad_norm=1.5, expert_imbalance=5.0) for metric in run.metrics[:10]]
    verdict = judge_run(run, forecast)

    unusual = [(check.figure, check.progress) for check in verdict.health if check.unusual]
    assert unusual == [("grad_norm", 0.95), ("grad_norm", 1.0), ("expert_imbalance", 0.05), ("expert_imbalance", 0.1)]
    assert verdict.unwell and verdict.status == ON_TRACK
