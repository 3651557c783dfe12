"""Try a new midtraining mixture on the ladder, and learn what it is worth in compute before the hero gets it.

python experiments/mixture_swap.py --mixture '{code: 1, manuals: 3}'          # fork the rungs, and compare
python experiments/mixture_swap.py --mixture '{code: 1, manuals: 3}' --hero   # then fork the hero too

Give it the flags that hero_535b.py was given. It then shares that script's steps, and pays for a fifth of each run.
"""

from dataclasses import dataclass, field

import hero_535b

from marin import ExecutorStep, Outcome, executor_main
from marin.data import mix
from marin.executor import Action
from marin.report import report
from marin.scaling import compare, read_comparison
from marin.train import fork


@dataclass(frozen=True)
class Options(hero_535b.Options):
    mixture: dict[str, float] = field(default_factory=lambda: {"quality=1-3": 1, "quality=4-5": 3})  # the new weights
    name: str = "swap"  # of this trial's steps, so that several can stand side by side
    seeds: int = 1  # each further one trains the ladder again, and measures the noise
    hero: bool = False  # also fork the hero, once the comparison is on record


def build(options: Options) -> list[ExecutorStep] | Action:
    voyage = hero_535b.declare(options)
    hero_535b.announce(voyage)
    name = f"{voyage.scale}/{options.name}"
    demand = voyage.design.demand("midtrain")
    mixture = mix(
        f"{name}/mix", voyage.corpus, "midtrain", **demand, previous=voyage.pretraining, weights=options.mixture
    )

    def swapped(label: str, run: ExecutorStep, *after: ExecutorStep) -> ExecutorStep:
        # Every run keeps the checkpoint that ends its pretraining.
        return fork(f"{name}/{label}", run, at=run.config.pretrain_steps, mixture=mixture, after=after)

    ladders = voyage.ladders(options.seeds)
    forks = [
        {label: swapped(f"seed{rung.config.seed}/{label}", rung) for label, rung in rungs.items()} for rungs in ladders
    ]
    comparison = compare(f"{name}/compare", {"current mixture": ladders, options.name: forks}, target=voyage.target)
    if not options.hero:
        return hero_535b.unless_preflight([comparison], options)

    hero = swapped("hero", voyage.hero, comparison)
    mixtures = [voyage.pretraining, mixture]
    page = report(f"{name}/report", hero=hero, forecast=voyage.forecast, mixtures=mixtures)
    return hero_535b.unless_preflight([comparison, page], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/compare"):
            print(read_comparison(outcome[step]).table())
    hero_535b.summarise(outcome)


if __name__ == "__main__":
    executor_main(build, summary=summarise)
