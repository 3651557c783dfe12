"""Comparisons of simulated ladders, whose true worth is known. Run as a module, it prints the rates."""

import math
import random
from collections import Counter

from marin.scaling.trials.comparison import BETTER, Seeds
from marin.scaling.trials.worth import compare_losses
from tests.scaling.ladders import HERO, SIZES, true_loss

NOISE = 0.004  # of one run's loss


def ladder(worth=1.0, *, cost=1.0, seeds=(0,), noise=lambda params, seed: 0.0, sizes=SIZES):
    """Runs that spend `cost` times the baseline's FLOPs, and use them `worth` times as well (a number, or by FLOPs)."""
    rungs = {}
    for number, params in enumerate(sizes, start=1):
        flops = 120 * params**2
        as_if = params * math.sqrt(cost * (worth(flops) if callable(worth) else worth))
        losses = [true_loss(as_if, 20 * as_if) * (1 + noise(params, seed)) for seed in seeds]
        rungs[f"rung{number}"] = Seeds(params, 20 * params, cost * flops, list(seeds), losses)
    return rungs


def fading(flops):
    """1.5 at the smallest rung, and 1 at the hero."""
    return 1.5 ** (math.log(HERO.flops / flops) / math.log(HERO.flops / (120 * SIZES[0] ** 2)))


# name: (worth, cost)
TRUTHS = {"no effect": (1.0, 1.0), "only more FLOPs": (1.0, 1.5), "1.3x": (1.3, 1.0), "fading": (fading, 1.0)}


def trial(rng, seeds, variant_seeds):
    """Half of the noise's variance is the seed's, in every ladder, and half is the run's own."""
    of_seed = {(params, seed): rng.gauss() for params in SIZES for seed in {*seeds, *variant_seeds}}

    def noise(params, seed):
        return NOISE * (of_seed[params, seed] + rng.gauss()) / math.sqrt(2)

    variants = {
        name: ladder(worth, cost=cost, seeds=variant_seeds, noise=noise) for name, (worth, cost) in TRUTHS.items()
    }
    return compare_losses({"baseline": ladder(seeds=seeds, noise=noise), **variants}, HERO)


def rates(trials, seeds, variant_seeds):
    """By truth and place: how often it was called a gain, how often the interval held it, and the mean log error."""
    rng, totals = random.Random(0), Counter()
    for _ in range(trials):
        for name, variant in trial(rng, seeds, variant_seeds).variants.items():
            worth = TRUTHS[name][0]
            at = worth if callable(worth) else lambda flops, worth=worth: worth
            by_rung = [at(rung.baseline.flops) for rung in variant.rungs.values()]
            places = {
                "rung": (variant.rungs["rung2"], by_rung[1]),
                "ladder": (variant.ladder, math.prod(by_rung) ** (1 / len(by_rung))),
                "hero": (variant.hero, at(HERO.flops)),
            }
            for place, (effect, truth) in places.items():
                found = effect.worth
                totals[name, place, "gain"] += effect.verdict == BETTER
                totals[name, place, "holds"] += found.low is not None and found.low <= truth <= found.high
                totals[name, place, "bias"] += math.log(found.value / truth)
    return {key: total / trials for key, total in totals.items()}


if __name__ == "__main__":
    for design in [((0,), (0,)), ((0, 1), (0, 1)), ((0, 1, 2), (0, 1, 2)), ((0, 1, 2), (0,))]:
        print("Seeds of the baseline and of the variant:", *design)
        found = rates(500, *design)
        for name, place in dict.fromkeys(key[:2] for key in found):
            gain, holds, bias = (found[name, place, figure] for figure in ("gain", "holds", "bias"))
            print(f"  {name:<16} {place:<7} gain {gain:6.1%}  holds {holds:6.1%}  bias {bias:+.1%}")
