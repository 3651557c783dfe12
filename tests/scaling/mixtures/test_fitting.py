from dataclasses import replace

import numpy as np
import pytest

from marin import MarinError
from marin.scaling.mixtures import fitting
from marin.scaling.mixtures.fitting import Budget, fit_swarm
from marin.scaling.mixtures.law import Surface
from marin.scaling.mixtures.proposal import Region, best_mixture
from tests.scaling.mixtures.swarms import SETS, SOURCES, simulated, true_losses

SWARM = simulated()
OTHERS = np.random.default_rng(1).dirichlet(np.ones(4), 2000)


@pytest.fixture(scope="module")
def fit():
    return fit_swarm(SWARM)


def shares(prediction):
    return np.array([prediction.weights[name] for name in SOURCES])


def test_the_best_mixture_is_the_true_one_and_drops_the_junk(fit):
    best = shares(fit.best)
    assert best.sum() == pytest.approx(1)
    in_range = (SWARM.mixtures.min(axis=0) <= OTHERS).all(axis=1)
    assert true_losses(best).mean() < true_losses(OTHERS[in_range]).mean(axis=1).min()
    assert fit.best.weights["junk"] == pytest.approx(fit.sources["junk"].least, abs=1e-4)
    assert list(fit.best.losses.values()) == pytest.approx(true_losses(best), abs=0.01)


def test_cross_validation_tells_the_error_on_new_mixtures(fit):
    noisy = true_losses(OTHERS) + 0.002 * np.random.default_rng(2).standard_normal((len(OTHERS), len(SETS)))
    errors = abs(Surface.fit(SWARM.mixtures, SWARM.losses).predict(OTHERS) - noisy).mean(axis=0)
    assert 0.8 < np.mean([test.error for test in fit.sets.values()]) / errors.mean() < 2
    assert all(test.rank_correlation > 0.98 and test.error < test.spread / 10 for test in fit.sets.values())


def test_each_set_is_helped_most_by_its_own_source_and_hurt_by_junk(fit):
    assert [max(SOURCES, key=lambda source: fit.worth[source][name]) for name in SETS] == ["code", "math", "web"]
    usual = shares(fit.reference)
    more = usual + (np.eye(4)[1] - usual) * 0.01 / (1 - usual[1])
    assert list(fit.worth["junk"].values()) == pytest.approx(true_losses(usual) - true_losses(more), rel=0.3)


def test_an_objective_pulls_its_source_only_as_far_as_the_swarm_has_tried():
    dense = simulated(concentration=20)
    fit = fit_swarm(dense, {"python": 1}, candidates=np.array([[1.0, 0, 0, 0], dense.mixtures[0]]))
    assert dense.mixtures[:, 0].mean() + 0.05 < fit.best.weights["code"] <= dense.mixtures[:, 0].max() + 1e-9
    assert (shares(fit.best) >= dense.mixtures.min(axis=0) - 1e-9).all()
    assert fit.best.objective == fit.best.losses["python"]
    assert [each.near_swarm for each in fit.predictions] == [False, True]


@pytest.mark.parametrize("seed", range(2))
def test_among_many_sources_the_best_mixture_lies_on_the_swarms_edge_and_beats_every_run(seed):
    generator = np.random.default_rng(seed)
    tried, values = generator.dirichlet(np.full(60, 0.5), 120), np.exp(1.5 * generator.standard_normal(60))
    region = Region(tried, np.ones(60))

    def loss(mixtures):
        return -np.log(mixtures**0.8 @ values)

    best = best_mixture(loss, tried, region)

    assert region.holds(best) and best.sum() == pytest.approx(1)
    assert loss(best) < loss(tried).min() - 0.1


def test_the_cap_on_epochs_holds_a_small_source_back():
    fit = fit_swarm(SWARM, budget=Budget.of(1e12, {"code": 1e12, "junk": 1e12, "math": 2e10, "web": 2e12}, 4))
    assert 3.999 < fit.epochs("math") <= 4
    assert shares(fit.best).sum() == pytest.approx(1)
    assert fit.reference.weights["web"] == pytest.approx(2 / 4.02)
    assert "The cap on epochs holds back math." in fit.notes


def test_a_run_that_blew_up_and_a_missing_loss_hardly_move_the_choice(fit):
    losses = SWARM.losses.copy()
    losses[3], losses[5, 0] = losses[3] + 0.5, np.nan
    damaged = fit_swarm(replace(SWARM, losses=losses))
    assert shares(damaged.best) == pytest.approx(shares(fit.best), abs=0.03)
    assert damaged.sets["python"].actual[5] is None


def test_a_swarm_in_which_no_run_has_every_set_is_still_fitted(fit):
    losses = np.where(np.arange(24)[:, None] % 3 == np.arange(3), np.nan, SWARM.losses)
    patchy = fit_swarm(replace(SWARM, losses=losses))
    assert shares(patchy.best) == pytest.approx(shares(fit.best), abs=0.05)
    assert any("Too few runs have every set" in note for note in patchy.notes)


def test_a_set_that_is_ranked_well_but_missed_by_far_gets_a_note(fit, monkeypatch):
    monkeypatch.setattr(fitting, "_cross_validate", lambda swarm: swarm.losses + np.array([0, 1, 0]))
    assert any("ranks the runs on sums, but misses" in note for note in fit_swarm(SWARM).notes)
    assert not any("but misses" in note for note in fit.notes)


def test_two_complete_runs_cannot_vouch_for_noise():
    losses = np.where(np.arange(24)[:, None] % 3 == np.arange(3), np.nan, SWARM.losses[::-1])
    losses[:2] = SWARM.losses[:2]
    with pytest.raises(MarinError, match="within noise"):
        fit_swarm(replace(SWARM, losses=losses))


def test_a_source_that_no_run_had_is_not_proposed_and_a_constant_set_stays_constant():
    mixtures, losses = np.c_[SWARM.mixtures, np.zeros(24)], np.c_[SWARM.losses, np.full(24, 3.0)]
    fit = fit_swarm(replace(SWARM, sources=[*SOURCES, "new"], sets=[*SETS, "flat"], mixtures=mixtures, losses=losses))
    assert (fit.best.weights["new"], fit.best.losses["flat"]) == (0, 3)
    assert any("the same share of new" in note for note in fit.notes)
    assert "These sets are predicted no better than by chance: flat." in fit.notes


@pytest.mark.parametrize(
    ("swarm", "budget", "why"),
    [
        (simulated(runs=7), None, "has 7 different mixtures of 4 sources, and needs at least 8"),
        (replace(SWARM, mixtures=np.tile(SWARM.mixtures[:3], (8, 1))), None, "has 3 different mixtures"),
        (replace(SWARM, losses=SWARM.losses[::-1]), None, "within noise"),
        (SWARM, Budget.of(1e12, dict.fromkeys(SOURCES, 1e10), 4), "give 160B tokens, and the hero needs 1T"),
        (simulated(concentration=20), Budget.of(1e12, {"math": 1e9}, 4), "'math' may have 0.40%, and every run"),
        (SWARM, Budget.of(1e12, {"maths": 1e9}, 4), "no source 'maths'"),
    ],
)
def test_it_refuses_what_the_swarm_cannot_support(swarm, budget, why):
    with pytest.raises(MarinError, match=why):
        fit_swarm(swarm, budget=budget)


def test_runs_of_one_mixture_cannot_vouch_for_each_other():
    shuffled = SWARM.losses[::-1]
    thrice = replace(
        SWARM, runs=SWARM.runs * 3, mixtures=np.tile(SWARM.mixtures, (3, 1)), losses=np.tile(shuffled, (3, 1))
    )
    with pytest.raises(MarinError, match="within noise"):
        fit_swarm(thrice)
