"""Try ideas on the ladder, and learn what each is worth in compute: the MoE against dense and another attention.

python experiments/ablation.py                                  # every variant, on every rung, with 2 seeds
python experiments/ablation.py --variants dense --seeds 5       # runs only the seeds that are missing
python experiments/ablation.py --rungs 2                        # a first look, on the two smallest

Give it the flags that hero_535b.py was given. The baseline's first seed is then that script's own ladder.
"""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import hero_535b
from own_model import LatentAttention

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.executor import Action
from marin.scaling import compare, read_comparison

type Ladders = dict[str, list[dict[str, ExecutorStep]]]  # by variant, seed and rung

# Add your own: any field of the design, of its model or of its optimizer.
VARIANTS: dict[str, dict[str, Any]] = {
    "dense": dict(dense=True),
    "latent_attention": dict(attention=LatentAttention()),
}


@dataclass(frozen=True)
class Options(hero_535b.Options):
    variants: list[str] = field(default_factory=lambda: list(VARIANTS))
    seeds: int = 2  # of each ladder, from --seed on
    rungs: int | None = None  # only so many, the smallest


def begin(options: Options, known: Collection[str]) -> hero_535b.Voyage:
    """Declare the baseline, and check the flags. data_ablation.py shares this and `compared`."""
    voyage = hero_535b.declare(options)
    if not options.variants or not set(options.variants) <= set(known):
        raise MarinError(f"--variants is {options.variants}. Choose from {', '.join(known)}, or add to VARIANTS.")
    if options.rungs is not None and not 2 <= options.rungs <= len(voyage.rungs):
        raise MarinError(f"--rungs is {options.rungs}. Choose from 2 to {len(voyage.rungs)}.")
    hero_535b.announce(voyage)
    return voyage


def compared(name: str, ladders: Ladders, voyage: hero_535b.Voyage, rungs: int | None) -> ExecutorStep:
    smallest = list(voyage.rungs)[:rungs]
    ladders = {label: [{rung: each[rung] for rung in smallest} for each in seeds] for label, seeds in ladders.items()}
    return compare(f"{name}/compare", ladders, target=voyage.target)


def build(options: Options) -> list[ExecutorStep] | Action:
    voyage = begin(options, VARIANTS)
    name = f"{voyage.scale}/ablation"
    ladders = {"moe": voyage.ladders(options.seeds)}
    for variant in options.variants:
        ladders[variant] = voyage.ladders(options.seeds, f"{name}/{variant}", **VARIANTS[variant])
    return hero_535b.unless_preflight([compared(name, ladders, voyage, options.rungs)], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/compare"):
            print(read_comparison(outcome[step]).table())


if __name__ == "__main__":
    executor_main(build, summary=summarise)
