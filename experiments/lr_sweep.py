"""Sweep the learning rate on one rung, and train the ladder with the value that turns out best.

python experiments/lr_sweep.py                                   # the sweep, the ladder and its forecast
python experiments/lr_sweep.py --values 0.5,1,2,4,8              # runs one more point
python experiments/lr_sweep.py --field warmup --values 0.01,0.1  # any field of the design, its model or its optimizer
python experiments/lr_sweep.py --field batch_scale --values 0.5,1,2
python experiments/lr_sweep.py --hero                            # go on to the hero, its report and its export

The ladder's steps are those of hero_535b.py, so whichever of the two scripts runs second finds what they agree on.
"""

import dataclasses
from dataclasses import dataclass

import hero_535b

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.executor import Action
from marin.scaling import read_forecast, read_sweep, sweep


@dataclass(frozen=True)
class Options(hero_535b.Options):
    field: str = "lr_scale"  # what to sweep
    values: list[bool | int | float | None] = dataclasses.field(default_factory=lambda: [0.5, 1, 2, 4])
    rung: int = 1  # the rung that each value is tried on
    hero: bool = False  # also train the hero with the best value


def build(options: Options) -> list[ExecutorStep] | Action:
    base = hero_535b.declare(options)
    hero_535b.announce(base)
    if not 1 <= options.rung <= len(base.rungs):
        raise MarinError(f"--rung is {options.rung}. Choose one from 1 to {len(base.rungs)}.")

    voyages = {value: hero_535b.declare(options, **{options.field: value}) for value in options.values}
    runs = {value: voyage.design.rung_runs[options.rung - 1] for value, voyage in voyages.items()}

    # Every point reads the same data. If the field changes how much the ladder needs, its mixtures wait for the choice.
    name = f"{base.scale}/sweep/rung{options.rung}"
    demands = [[each.design.demand("pretrain"), each.design.demand("midtrain")] for each in (base, *voyages.values())]
    folder = base.scale if all(demand == demands[0] for demand in demands) else name
    trial = sweep(name, options.field, runs, *hero_535b.mixtures(folder, base.corpus, base.design), base.corpus.eval)

    def tuned(best: float | None) -> list[ExecutorStep]:
        voyage = voyages[best]
        return [voyage.report, voyage.export] if options.hero else [voyage.forecast]

    return hero_535b.unless_preflight([trial.step, *trial.then(tuned)], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/best"):
            print(read_sweep(outcome[step]).table())
        elif step.name.endswith("/forecast"):
            outlook = read_forecast(outcome[step])
            final = outlook.final
            print(f"Forecast  {final.loss:.4f}  (90% interval {final.low:.4f} to {final.high:.4f})")
            for caveat in outlook.fit.caveats:
                print(f"Caveat    {caveat}")
            print("Add --hero to train the hero with the best value. hero_535b.py does not know of this choice.")
    hero_535b.summarise(outcome)


if __name__ == "__main__":
    executor_main(build, summary=summarise)
