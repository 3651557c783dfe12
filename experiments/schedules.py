"""Train one rung under several schedules, and get a ladder of budgets from the cooldowns of one of those runs.

python experiments/schedules.py --scale smoke
python experiments/schedules.py --scale gpu --rung 2 --run_only forecast   # only the WSD run and its cooldowns
"""

import dataclasses
from dataclasses import dataclass

import hero_535b

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.data import mix
from marin.executor import Action
from marin.scaling import Target, fit, forecast, read_forecast
from marin.train import WSD, BatchRamp, Cosine, Linear, cooldown, read_run, train


def inverse_root(progress: float) -> float:
    """A schedule of your own gives the share of the peak rate. The warm-up is applied on top of it."""
    return min(1, (0.05 / progress) ** 0.5)


SCHEDULES = {"linear": Linear(), "cosine": Cosine(), "wsd": WSD(decay=0.2), "inverse_root": inverse_root}
BRANCHES = (0.1, 0.2, 0.4)  # the shares of the WSD run at which a cooldown begins


@dataclass(frozen=True)
class Options(hero_535b.Options):
    rung: int = 4  # whose shape and budget the runs have


def build(options: Options) -> list[ExecutorStep] | Action:
    voyage = hero_535b.declare(options)
    if not 1 <= options.rung <= len(voyage.rungs):
        raise MarinError(f"--rung is {options.rung}. Choose one from 1 to {len(voyage.rungs)}.")
    name, corpus = f"{voyage.scale}/schedules", voyage.corpus

    # One mixture from start to end. The schedules end at nothing, as a cooldown does.
    design = voyage.design.changed(pretrain_share=1.0, final_ratio=0.0)
    text = mix(f"{name}/mix", corpus, "pretrain", **design.demand("pretrain"))
    specs = {label: design.changed(schedule=each).rung_runs[options.rung - 1] for label, each in SCHEDULES.items()}

    # The linear run again, with half the batch for the first fifth of its updates.
    linear = specs["linear"]
    half = max(1, linear.batch // 2)
    operation = linear.operation.fitted_to(half).fitted_to(linear.batch)
    specs["ramp"] = dataclasses.replace(linear, batch_ramp=BatchRamp(start=half, share=0.2), operation=operation)
    runs = {label: train(f"{name}/{label}", spec, text, corpus.eval) for label, spec in specs.items()}

    # Each branch is a finished WSD run of a smaller budget, for a fifth of that run's cost. Together they are a ladder.
    wsd = specs["wsd"]
    starts = [round(share * wsd.steps) for share in BRANCHES]
    branches = {f"at{at}": cooldown(f"{name}/cooled/at{at}", runs["wsd"], at, steps=max(1, at // 4)) for at in starts}
    target = Target(params=wsd.model.active_params, tokens=wsd.total_tokens, flops=wsd.total_flops)
    outlook = forecast(f"{name}/forecast", fit(f"{name}/fit", branches), target)
    return hero_535b.unless_preflight([*runs.values(), *branches.values(), outlook], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/forecast"):
            final = read_forecast(outcome[step]).final
            print(f"{final.loss:8.4f}  the branches' forecast for wsd (90%: {final.low:.4f} to {final.high:.4f})")
        else:
            run = read_run(outcome[step])
            print(f"{run.final_loss:8.4f}  {run.name}, {run.total_tokens:,} tokens")


if __name__ == "__main__":
    executor_main(build, summary=summarise)
