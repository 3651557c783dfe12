"""Let a swarm of small runs choose the mixture, train the ladder on it, and learn what that choice is worth.

python experiments/mixture_search.py                     # weigh the sources for pretraining
python experiments/mixture_search.py --runs 24           # trains only the proxies that are missing
python experiments/mixture_search.py --over cells        # weigh topics and quality instead
python experiments/mixture_search.py --phase midtrain    # every proxy continues one pretrained run
python experiments/mixture_search.py --hero              # go on to the hero, its report and its export

Give it the flags that hero_535b.py was given. Where that script's weights are proportional, its ladder is the baseline.
"""

from dataclasses import dataclass

import hero_535b
from hero_535b import Voyage

from marin import ExecutorStep, Input, MarinError, Outcome, executor_main
from marin.data import mix
from marin.executor import Action
from marin.report import closing_table, mixture_report, read_report
from marin.scaling import compare, ladder, read_comparison, read_mixture_fit, search_mixture
from marin.train import fork

type Ladder = dict[str, ExecutorStep]


@dataclass(frozen=True)
class Options(hero_535b.Options):
    over: str = "sources"  # what to weigh: sources, topics, quality or cells; or mixture keys, with commas between
    phase: str = "pretrain"  # whose weights to choose: pretrain or midtrain
    runs: int | None = None  # proxies in the swarm. Left out: 3 for each weight, and at least 16
    objective: dict[str, float] | None = None  # held-out sets to favour, as '{code: 2, manuals: 1}'. Left out: all
    rung: int | None = None  # make every proxy a whole copy of this rung. Left out: a small or shortened one
    seeds: int = 1  # of each of the two ladders. Each further one trains both again, and measures the noise
    name: str = "mixture"  # of this search's steps, so that several can stand side by side
    hero: bool = False  # also train the hero on the chosen weights

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.phase not in ("pretrain", "midtrain"):
            raise MarinError(f"--phase is {self.phase!r}. Choose pretrain or midtrain.")
        if self.phase == "midtrain" and self.midtrain_mixture:
            raise MarinError("--phase midtrain chooses the weights that --midtrain_mixture gives. Leave one out.")


def weighted(
    name: str, weights: dict[str, float] | Input, base: Voyage, options: Options
) -> tuple[Voyage, list[Ladder]]:
    """The experiment with other weights in the phase that is searched, and its ladder for each seed."""
    corpus, design = base.corpus, base.design
    early, late = design.demand("pretrain"), design.demand("midtrain")
    if options.phase == "pretrain":
        first = mix(f"{name}/mix/pretrain", corpus, "pretrain", **early, weights=weights)
        last = mix(f"{name}/mix/midtrain", corpus, "midtrain", **late, previous=first)
        rungs = ladder(name, design.rung_runs, first, last, corpus.eval)
        voyage = hero_535b.declare_hero(name, options, corpus, design, first, last, rungs)
        return voyage, voyage.ladders(options.seeds)

    # Pretraining is the same as before, so each rung is forked where that ends.
    last = mix(f"{name}/mix/midtrain", corpus, "midtrain", **late, previous=base.pretraining, weights=weights)
    ladders = [
        {
            label: fork(f"{name}/seed{rung.config.seed}/{label}", rung, at=rung.config.pretrain_steps, mixture=last)
            for label, rung in rungs.items()
        }
        for rungs in base.ladders(options.seeds)
    ]
    voyage = hero_535b.declare_hero(name, options, corpus, design, base.pretraining, last, ladders[0], sharing=base)
    return voyage, ladders


def build(options: Options) -> list[ExecutorStep] | Action:
    base = hero_535b.declare(options)
    if options.rung is not None and not 1 <= options.rung <= len(base.rungs):
        raise MarinError(f"--rung is {options.rung}. Choose one from 1 to {len(base.rungs)}.")
    name = f"{base.scale}/{options.name}"

    # Train the proxies, and fit them.
    search = search_mixture(
        name,
        base.corpus,
        base.design,
        over=options.over.split(",") if "," in options.over else options.over,
        runs=options.runs,
        objective=options.objective,
        previous=base.pretraining if options.phase == "midtrain" else None,
        proxy=base.design.rung_runs[options.rung - 1] if options.rung else None,
    )
    hero_535b.announce(base)

    # Train one ladder on the chosen weights, and one on proportional weights.
    chosen, ladders = weighted(f"{name}/chosen", search.weights, base, options)
    if base.corpus.spec.mixture.get(options.phase):
        _, baseline = weighted(f"{name}/proportional", {"all": 1}, base, options)
    else:
        baseline = base.ladders(options.seeds)

    # Compare them on the held-out text that no proxy was scored on.
    both = {"proportional": baseline, "chosen": ladders}
    verdict = compare(f"{name}/compare", both, base.target, sets=search.unseen, objective=options.objective)
    page = mixture_report(f"{name}/report", search=search, comparison=verdict)
    sequel = [chosen.report, chosen.export] if options.hero else [chosen.forecast]
    return hero_535b.unless_preflight([search.step, verdict, page, *sequel], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        result = outcome[step]
        if step.name.endswith("/best"):
            print(read_mixture_fit(result).table(), end="\n\n")
        elif step.name.endswith("/compare"):
            print(read_comparison(result).table(), end="\n\n")
    for step in outcome.steps:
        result = outcome[step]
        if step.name.endswith("/report") and "weights" in (found := read_report(result)):
            print(f"{'Mixture':<10}{found['summary']}\n{'Report':<10}{result.path / 'report.html'}\n")
        elif step.name.endswith("/report"):
            print(closing_table(result))
        elif step.name.endswith("/export"):
            print(f"{'Model':<10}{result.path}")
    if not any(step.name.endswith("/export") for step in outcome.steps):
        print("Add --hero to train the hero on the chosen weights. hero_535b.py does not know of this choice.")


if __name__ == "__main__":
    executor_main(build, summary=summarise)
