"""Real training steps, but for their function, which writes a law's losses at once: for what reads runs."""

import dataclasses
import random

from marin import ExecutorStep
from marin.data import Mixture
from marin.scaling import Design, Size, Target
from marin.train import Evaluation, Metric, Run, midtrain, pretrain
from marin.train.records.history import write_history
from marin.train.records.run_records import checkpoint_name
from tests.scaling.ladders import true_loss

DIVERGES_ABOVE = 0.5  # a learning rate
DESIGN = Design(
    rungs=tuple(
        Size(width, batch=batch) for width, batch in [(512, 2**11), (768, 2**13), (1024, 2**14), (1536, 2**15)]
    ),
    hero=Size(3072),
    tokens_per_param=20,
)
TARGET = Target(DESIGN.hero_run.model.active_params, DESIGN.hero_run.total_tokens, flops=DESIGN.hero_run.total_flops)


def write_nothing(config, ctx):
    (ctx.output / "plan").write_text("")


DATA = ExecutorStep("data", write_nothing, version="1").output
MIXTURE, EVAL_SETS = Mixture(DATA / "plan", {}), {"web": DATA / "plan"}


def rehearse(config, ctx):
    """A dense model is 1% worse, and so is a learning rate of twice or half 0.05."""
    model, rng = config.model, random.Random(repr((config.model, config.seed)))
    counts = model.active_params, model.total_params, model.flops_per_token
    run = Run(*counts, config.steps, config.total_tokens)
    factor = (1.01 if model.dense else 1) * (1 + 0.001 * rng.gauss()) * (1 + 0.01 * abs(config.optimizer.lr / 0.05 - 1))
    stop = config.stop_step
    if config.optimizer.lr > DIVERGES_ABOVE:
        run.diverged_at = stop = config.steps // 2
    for step in range(1, stop + 1):
        tokens = config.tokens_at(step)
        loss = factor * true_loss(run.params, run.total_tokens, step / config.steps)
        run.metrics.append(Metric(step, tokens, loss, 1.0, *([None] * 2 if model.dense else [1.2, 0.0]), 0.01))
        if step in config.evaluation_steps:
            run.evaluations.append(
                Evaluation(step, tokens, step / config.steps, loss, dict.fromkeys(config.eval_sets, loss))
            )
    with ctx.part(checkpoint_name(config.stop_step)) as folder:
        write_history(run, folder)
    write_history(run, ctx.output)


def rehearsed(step):
    return dataclasses.replace(step, fn=rehearse)


def first_phase(name, run, eval_sets=EVAL_SETS):
    return rehearsed(pretrain(f"{name}/pretrain", run, MIXTURE, eval_sets))


def both_phases(name, run, eval_sets=EVAL_SETS):
    return rehearsed(midtrain(f"{name}/midtrain", first_phase(name, run, eval_sets), MIXTURE))


def ladder(name, eval_sets=EVAL_SETS, **changes):
    runs = enumerate(DESIGN.changed(**changes).rung_runs, start=1)
    return {f"rung{number}": both_phases(f"{name}/rung{number}", run, eval_sets) for number, run in runs}


def seeds(name, count=2, **changes):
    return [ladder(f"{name}/seed{seed}", seed=seed, **changes) for seed in range(count)]
