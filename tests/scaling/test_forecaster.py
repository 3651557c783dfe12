import json
import math
import random
from dataclasses import replace

import pytest

from marin import MarinError
from marin.scaling import Forecast, Method, Target
from marin.scaling.curves import CHECKPOINTS, Curve, Point
from marin.scaling.forecaster import predict
from tests.scaling.ladders import HERO, SIZES, fixed_ratio, run_curve, scaled, true_loss

TRUTH = true_loss(HERO.params, HERO.tokens)

LAYOUTS = {
    "fixed ratio": [(params, 20 * params) for params in SIZES],
    "grid": [(params, ratio * params) for params in SIZES for ratio in (5, 20, 80)],
    "iso-FLOP": [(size * skew, 20 * size / skew) for size in SIZES for skew in (0.25, 0.5, 1, 2, 4)],
    "same tokens": [(params, 2e11) for params in SIZES],
}


def finals(sizes=SIZES):
    return fixed_ratio(sizes, final_only=True)


def from_law(law, sizes):
    return [Curve(f"r{at}", n, d, None, (Point(1.0, law(n, d)),)) for at, (n, d) in enumerate(sizes)]


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_forecasts_a_run_a_hundred_times_larger(layout):
    result = predict([run_curve(*size) for size in LAYOUTS[layout]], HERO)

    assert result.final.loss == pytest.approx(TRUTH, rel=0.015)
    assert result.final.low < TRUTH < result.final.high < 1.1 * result.final.low
    assert [point.progress for point in result.curve] == list(CHECKPOINTS)
    assert result.curve[-1].loss == result.final.loss
    for point in result.curve[1:]:
        assert point.loss == pytest.approx(true_loss(HERO.params, HERO.tokens, point.progress), rel=0.02)
    assert not any(rung.off_trend for rung in result.fit.rungs)


def test_noisy_ladders_land_inside_the_interval_and_flag_nothing():
    noise = random.Random(0)
    for _ in range(10):
        result = predict([scaled(curve, noise.gauss(1, 0.004)) for curve in finals()], HERO)
        assert result.final.low < TRUTH < result.final.high
        assert not any(rung.off_trend for rung in result.fit.rungs)


@pytest.mark.parametrize("factor", [0.3, 1.4427])
def test_rescaling_the_loss_rescales_the_forecast(factor):
    plain = predict(fixed_ratio(), HERO)
    rescaled = predict([scaled(curve, factor) for curve in fixed_ratio()], HERO)

    for before, after in zip(plain.curve, rescaled.curve, strict=True):
        assert (after.loss, after.high) == pytest.approx((factor * before.loss, factor * before.high))


def test_a_clean_ladder_overrules_the_priors_only_in_the_first_revision():
    def steep(params, tokens):
        return 0.6 + 300 * (6 * params * tokens) ** -0.15

    ladder, truth = from_law(steep, LAYOUTS["fixed ratio"] + [(2e7, 4e8), (2e9, 4e10)]), steep(HERO.params, HERO.tokens)

    assert predict(ladder, HERO, Method("first")).final.loss == pytest.approx(truth, rel=0.005)
    assert predict(ladder, HERO).final.loss == pytest.approx(truth, rel=0.015)


def handicapped(params, tokens):
    """Small runs do worse than the law of the large ones, and the handicap fades fast: no one law fits both."""
    flops = 6 * params * tokens
    return true_loss(params, tokens) + 0.25 * (flops / 2e17) ** -0.5


def test_a_dense_sweep_does_not_mistake_a_fading_handicap_for_a_floor():
    budgets = [(2e17 * 2.2**step / 120) ** 0.5 for step in range(8)]
    sweep = from_law(
        handicapped, [(size * skew, 20 * size / skew) for size in budgets for skew in (0.5, 0.7, 1, 1.4, 2)]
    )
    truth = handicapped(HERO.params, HERO.tokens)

    first, default = (predict(sweep, HERO, Method(name)) for name in ("first", "default"))

    assert truth < first.final.low
    assert default.final.loss == pytest.approx(truth, rel=0.015)
    assert default.final.low < truth < default.final.high
    assert (first.fit.revision, default.fit.revision) == (1, 2)


def test_more_parameters_and_more_tokens_each_help_and_widen_the_interval():
    base = predict(finals(), Target(1e10, 2e11)).final
    for target in (Target(1e11, 2e11), Target(1e10, 2e12)):
        further = predict(finals(), target).final
        assert further.loss < base.loss
        assert further.high / further.low > base.high / base.low


def test_final_losses_alone_give_the_same_forecast_and_no_curve():
    result = predict(finals(), HERO)

    assert result.curve == []
    assert result.final == predict(fixed_ratio(), HERO).final


def test_one_rung_with_a_curve_lends_it():
    result = predict([*finals(SIZES[:-1]), run_curve(SIZES[-1])], HERO)

    assert result.at(0.5).loss == pytest.approx(true_loss(HERO.params, HERO.tokens, 0.5), rel=0.03)


def test_the_curve_reaches_back_before_the_first_evaluation():
    result = predict([replace(curve, points=curve.points[2:]) for curve in fixed_ratio()], HERO)

    assert result.curve[0].loss == pytest.approx(true_loss(HERO.params, HERO.tokens, 0.05), rel=0.03)


def test_a_rung_that_crashed_late_is_completed():
    result = predict([*fixed_ratio(SIZES[:-1]), run_curve(SIZES[-1], until=0.8)], HERO)

    assert result.fit.rungs[-1].final_loss == pytest.approx(true_loss(1e9, 2e10), rel=0.003)
    assert result.fit.backtest.progress == 0.8
    assert "1000M-20 stopped at 80%" in result.fit.notes[0]


def test_a_rung_that_crashed_early_is_left_out():
    result = predict([*fixed_ratio(SIZES[:-1]), run_curve(SIZES[-1], until=0.3)], HERO)

    assert result.final == predict(fixed_ratio(SIZES[:-1]), HERO).final


def test_the_backtest_sees_nothing_of_the_rung_that_it_forecasts():
    backtest = predict(finals(), HERO).fit.backtest

    assert backtest.forecast.loss == pytest.approx(predict(finals(SIZES[:-1]), Target(1e9, 2e10)).final.loss)
    assert (backtest.run, backtest.extrapolation) == ("1000M-20", 6.25)
    assert backtest.error == pytest.approx(backtest.forecast.loss / true_loss(1e9, 2e10) - 1, abs=1e-5)


@pytest.mark.parametrize("sizes", [SIZES, (2e7, *SIZES, 2e9)])
@pytest.mark.parametrize("faulty", [1, 2])
def test_a_faulty_rung_is_flagged_and_left_out(sizes, faulty):
    curves = finals(sizes)
    curves[faulty] = scaled(curves[faulty], 1.08)

    result = predict(curves, HERO)

    assert [rung.curve.run for rung in result.fit.rungs if rung.off_trend] == [curves[faulty].run]
    assert result.fit.rungs[faulty].off_trend == pytest.approx(0.08, abs=0.01)
    assert result.final == predict(curves[:faulty] + curves[faulty + 1 :], HERO).final


def test_a_largest_rung_that_disappoints_is_flagged_but_believed():
    healthy = predict(finals(), HERO).final

    result = predict([*finals(SIZES[:-1]), run_curve(1e9, final_only=True, factor=1.05)], HERO)

    assert result.fit.rungs[-1].off_trend and result.fit.rungs[-1].fitted
    assert result.final.loss > 1.03 * healthy.loss
    assert result.final.high / result.final.low > 1.05 * healthy.high / healthy.low


@pytest.mark.parametrize(
    ("curves", "target", "reason"),
    [
        (finals(SIZES[:2]), HERO, "at least 3 finished runs, and this ladder has 2"),
        (fixed_ratio(until=0.9), HERO, "4 more stopped too early"),
        (finals((1e8, 1.2e8, 1.5e8)), HERO, "spans only 2.2x"),
        (from_law(lambda n, d: 3 + n / 1e10, LAYOUTS["fixed ratio"]), HERO, "does not fall with compute"),
        (from_law(lambda n, d: 3.0, LAYOUTS["grid"]), HERO, "does not fall with compute"),
        (from_law(true_loss, [(1e8, 2e9), (1e8, 8e9), (1e8, 3e10)]), HERO, "Every rung has about 100M parameters"),
        (finals(), Target(1e12, 1e14), "the limit is 100,000x"),
        (finals(), Target(7, 140), "far below the smallest rung"),
        (finals(), Target(1e10, 2e11, flops=6e10), "far from 6 x params x tokens"),
    ],
)
def test_a_ladder_that_cannot_support_a_forecast_is_refused(curves, target, reason):
    with pytest.raises(MarinError, match=reason):
        predict(curves, target)


@pytest.mark.filterwarnings("error")
def test_any_ladder_gets_an_ordered_finite_forecast_or_a_reason():
    draw, answered = random.Random(0), 0
    for _ in range(20):
        wildness = draw.choice([0.001, 0.05, 1])
        curves = [
            run_curve(
                params := 10 ** draw.uniform(6, 9),
                params * 10 ** draw.uniform(0, 3),
                until=draw.choice([0.2, 0.7, 1, 1, 1]),
                final_only=draw.random() < 0.7,
                factor=draw.lognormvariate(0, wildness),
            )
            for _ in range(draw.randint(3, 7))
        ]
        try:
            result = predict(curves, HERO, draw.choice([Method(), Method(), Method("free-floor")]))
        except MarinError:
            continue
        answered += 1
        assert all(0 < at.low < at.loss < at.high < math.inf for at in [result.final, *result.curve, *result.trend])
    assert answered >= 10


def test_flops_count_only_when_ladder_and_target_both_have_them():
    plain = predict(finals(), Target(1e10, 2e11)).final
    measured = [replace(curve, flops=1.5 * curve.compute) for curve in finals()]

    assert predict(finals(), Target(1e10, 2e11, flops=2.4e22)).final == plain
    assert predict(measured, Target(1e10, 2e11)).final == plain
    assert predict(measured, HERO).extrapolation == pytest.approx(100 / 1.5)


@pytest.mark.parametrize("method", [Method("fixed-floor", floor=1.5), Method("free-floor"), Method("chinchilla")])
def test_the_standard_methods_recover_a_power_law(method):
    def law(params, tokens):
        return 1.5 + 100 * (6 * params * tokens) ** -0.1

    result = predict(from_law(law, LAYOUTS["fixed ratio"]), HERO, method)

    assert result.final.loss == pytest.approx(law(HERO.params, HERO.tokens), rel=1e-3)


def test_the_chinchilla_method_recovers_its_own_form():
    def law(params, tokens):
        return 1.69 + 406.4 / params**0.34 + 410.7 / tokens**0.28

    result = predict(from_law(law, LAYOUTS["grid"]), Target(7e10, 1.4e12), Method("chinchilla"))

    assert result.final.loss == pytest.approx(law(7e10, 1.4e12), rel=1e-4)


def test_a_standard_method_counts_a_crashed_rung_only_as_far_as_it_came():
    method = Method("fixed-floor", floor=1.2)

    result = predict([*fixed_ratio(SIZES[:-1]), run_curve(SIZES[-1], until=0.8)], HERO, method)

    assert result.at(0.8).loss == pytest.approx(predict(fixed_ratio(), HERO, method).at(0.8).loss)
    assert result.final.loss == pytest.approx(predict(fixed_ratio(SIZES[:-1]), HERO, method).final.loss)


def test_a_floor_above_the_losses_is_refused():
    with pytest.raises(MarinError, match=r"floor 1\.5 is not below"):
        predict([scaled(curve, 0.4) for curve in finals()], HERO, Method("fixed-floor", floor=1.5))


@pytest.mark.parametrize(
    ("name", "floor"), [("best", None), ("fixed-floor", None), ("fixed-floor", -1), ("default", 1.5)]
)
def test_a_method_is_checked_when_it_is_declared(name, floor):
    with pytest.raises(MarinError, match="method"):
        Method(name, floor=floor)


def test_a_forecast_survives_json():
    result = predict(fixed_ratio(), HERO)

    assert Forecast.from_json(json.loads(json.dumps(result.to_json(), allow_nan=False))) == result


def test_another_seed_of_the_largest_rung_is_no_backtest():
    seeds = [run_curve(params, name=f"{params:g}-{seed}") for params in (5e7, 1e9) for seed in range(2)]

    assert predict(seeds, HERO).fit.backtest is None


def test_three_rungs_that_disagree_are_not_passed_in_silence():
    first, *others = fixed_ratio(final_only=True)[1:]

    assert predict([first, *others], HERO).fit.notes == []
    assert "a rung may be off trend" in predict([scaled(first, 1.15), *others], HERO).fit.notes[0]
