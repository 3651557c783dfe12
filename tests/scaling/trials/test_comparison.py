import json
import math
import random
from dataclasses import asdict, replace

import pytest

from marin import MarinError
from marin.basics.stored import from_plain
from marin.scaling.trials.comparison import Comparison, Measured
from marin.scaling.trials.worth import compare_losses
from tests.scaling.ladders import HERO, SIZES, true_loss
from tests.scaling.trials.simulated import fading, ladder, rates, trial


def compared(variant, baseline=None):
    return compare_losses({"old": baseline or ladder(), "new": variant}, HERO).variants["new"]


@pytest.mark.parametrize(("worth", "cost"), [(1.3, 1), (0.8, 1), (3, 1), (1, 2), (1.2, 0.5), (0.9, 1.5)])
def test_a_known_worth_is_recovered_and_extra_flops_are_charged(worth, cost):
    variant = compared(ladder(worth, cost=cost))
    effects = [*variant.rungs.values(), variant.ladder]
    # The floor is the forecaster's guess, so the slope at a rung is a few percent off.
    slack = 0.06 * (abs(math.log(worth)) + abs(math.log(cost)))
    assert [effect.worth.value for effect in effects] == pytest.approx([worth] * 5, rel=slack)
    assert variant.hero.worth.value == pytest.approx(worth, rel=2 * slack)
    assert variant.hero.worth.low <= worth <= variant.hero.worth.high
    as_if = HERO.params * worth**0.5
    at_equal_flops = true_loss(as_if, 20 * as_if) - true_loss(HERO.params, HERO.tokens)
    assert variant.hero.difference.low <= at_equal_flops <= variant.hero.difference.high


def test_a_lower_loss_that_was_bought_too_dearly_is_worse():
    variant = compared(ladder(0.8, cost=2))
    assert (variant.ladder.difference.value < 0, variant.ladder.verdict) == (True, "worse")


@pytest.mark.parametrize("seeds", [(0,), (0, 1, 2)])
def test_false_gains_are_rare_and_intervals_hold(seeds):
    found = rates(100, seeds, seeds)
    for place in ["ladder", "hero", *(["rung"] if len(seeds) > 1 else [])]:
        assert max(found[truth, place, "gain"] for truth in ("no effect", "only more FLOPs")) < 0.1
        assert min(found[truth, place, "holds"] for truth in ("no effect", "1.3x", "fading")) > 0.83
    assert found["fading", "hero", "gain"] < 0.1
    assert found["fading", "hero", "bias"] < 0.08
    assert abs(found["1.3x", "ladder", "bias"]) < 0.02
    assert found["1.3x", "ladder", "gain"] > (0.95 if len(seeds) > 1 else 0.7)


def test_matching_seeds_cancel_the_noise_that_they_share():
    def noise(params, seed):
        return 0.01 * random.Random(f"{params}-{seed % 3}").gauss()

    baseline = ladder(seeds=(0, 1, 2, 7), noise=noise)
    paired, unpaired = (compared(ladder(1.05, seeds=seeds, noise=noise), baseline) for seeds in [(0, 1, 2), (3, 4, 5)])
    assert (paired.ladder.verdict, unpaired.ladder.verdict) == ("better", "within noise")
    assert paired.rungs["rung1"].baseline.seeds == [0, 1, 2]
    assert "3 paired seeds" in paired.noise
    assert "unpaired seeds, 4 of the baseline and 3 of the variant" in unpaired.noise


def test_a_seed_that_moves_every_rung_alike_is_not_counted_four_times():
    luck = {0: -0.006, 1: 0.0, 2: -0.0005}
    variant = compared(ladder(seeds=luck, noise=lambda params, seed: luck[seed]), ladder(seeds=luck))
    assert variant.ladder.verdict == "within noise"


def test_one_seed_claims_nothing_for_a_rung_and_nothing_at_all_on_two_rungs():
    four, two = compared(ladder(1.3)), compared(ladder(1.3, sizes=SIZES[:2]))
    assert {rung.verdict for rung in four.rungs.values()} == {"noise unknown"}
    assert (four.ladder.verdict, "rungs' disagreement" in four.noise) == ("better", True)
    assert (two.ladder.verdict, two.hero.verdict, two.hero.worth.low) == ("noise unknown", "noise unknown", None)


def test_the_hero_is_less_sure_than_the_ladder_and_follows_a_clear_trend():
    steady, shrinking = compared(ladder(1.3)), compared(ladder(fading))
    assert steady.hero.worth.high / steady.hero.worth.low > 1.2 * steady.ladder.worth.high / steady.ladder.worth.low
    assert (shrinking.ladder.verdict, shrinking.hero.verdict) == ("better", "uncertain")
    assert shrinking.hero.worth.value == pytest.approx(1, abs=0.03)


def test_a_ladder_is_within_noise_of_itself():
    variant = compared(ladder(seeds=(0, 1)), ladder(seeds=(0, 1)))
    assert (variant.ladder.worth, variant.ladder.verdict) == (Measured(1, 1, 1), "within noise")


def test_a_baseline_that_does_not_fall_is_refused():
    flat = {label: replace(rung, losses=[3.0 + rung.params / 1e10]) for label, rung in ladder().items()}
    with pytest.raises(MarinError, match="old, does not fall"):
        compared(ladder(), flat)


def test_a_wild_variant_still_gives_finite_figures():
    wild = {
        label: replace(rung, losses=[loss])
        for (label, rung), loss in zip(ladder().items(), [40, 0.2, 9, 3], strict=True)
    }
    result = compare_losses({"old": ladder(), "new\x1b[2J": wild}, HERO)
    assert json.dumps(asdict(result), allow_nan=False)
    assert "<0.01x" in result.table()
    assert "\x1b" not in result.table()


def test_a_comparison_is_repeatable_and_survives_json():
    first, second = (trial(random.Random(1), (0, 1), (0, 1)) for _ in range(2))
    assert first == second == from_plain(Comparison, json.loads(json.dumps(asdict(first))))
