"""Give the hero a longer context in a phase of its own, average that phase's last checkpoints, and export the result.

python experiments/long_context.py --scale smoke
python experiments/long_context.py --factor 8 --rope_theta 1e6 --rung 4   # try it on a rung first

Give it the flags that hero_535b.py was given. It then starts from that script's hero.
"""

import dataclasses
from dataclasses import dataclass

import hero_535b

from marin import ExecutorStep, MarinError, Outcome, executor_main
from marin.data import Corpus, mix
from marin.evaluate import evaluate, export, read_scores
from marin.executor import Action
from marin.model import ModelConfig, OptimizerConfig, recipe_optimizer
from marin.train import RunSpec, average, checkpoint, train


@dataclass(frozen=True)
class Options(hero_535b.Options):
    factor: int = 4  # by which the context and the local layers' window grow
    rope_theta: float | None = None  # the new rotary base. Left out, it grows by the same factor
    share: float = 0.1  # the new phase's tokens, as a share of the hero's
    rung: int | None = None  # lengthen this rung in place of the hero


def lengthen(
    name: str,
    start: ExecutorStep,
    base: RunSpec,
    corpus: Corpus,
    factor: int,
    steps: int,
    rope_theta: float | None = None,
) -> ExecutorStep:
    """Longer sequences and fewer of them, under a new schedule that warms up to a fifth of `base`'s peak rates."""
    short, batch = base.model, max(1, base.batch // factor)
    assert isinstance(short, ModelConfig) and isinstance(base.optimizer, OptimizerConfig)  # the recipe's
    context, window = factor * short.context, factor * short.window
    rope_theta = factor * short.rope_theta if rope_theta is None else rope_theta
    rates = {"lr": base.optimizer.lr / 5, "adam_lr": base.optimizer.adam_lr / 5}
    run = dataclasses.replace(
        base,
        model=dataclasses.replace(short, context=context, window=window, rope_theta=rope_theta),
        optimizer=recipe_optimizer(base.total_tokens, batch * context, short.width, warmup=0.1, **rates),
        batch=batch,
        steps=steps,
        operation=base.operation.fitted_to(batch),
    )
    text = mix(f"{name}/mix", corpus, "midtrain", tokens=run.total_tokens, context=context)
    return train(f"{name}/train", start=start, run=run, mixture=text, eval_sets=corpus.eval)


def build(options: Options) -> list[ExecutorStep] | Action:
    if options.factor < 1 or not 0 < options.share <= 1:
        raise MarinError("Make --factor 1 or more, and --share above 0 and at most 1.")
    voyage = hero_535b.declare(options)
    name, corpus = f"{voyage.scale}/long_context", voyage.corpus
    start, base = voyage.hero, voyage.design.hero_run
    if options.rung is not None:
        if not 1 <= options.rung <= len(voyage.rungs):
            raise MarinError(f"--rung is {options.rung}. Choose one from 1 to {len(voyage.rungs)}.")
        name += f"/rung{options.rung}"
        start, base = voyage.rungs[f"rung{options.rung}"], voyage.design.rung_runs[options.rung - 1]

    steps = max(20, round(options.share * base.steps))
    longer = lengthen(name, start, base, corpus, options.factor, steps, options.rope_theta)

    # A run, an average and an export are all models, so each goes wherever one is taken.
    soup = average(f"{name}/average", [checkpoint(longer, round(share * steps)) for share in (0.8, 0.9, 1)])
    models = {"before": start, "after": longer, "average": soup}
    scores = evaluate(f"{name}/evaluate", models, corpus.eval, context=longer.config.model.context, by_position=True)
    return hero_535b.unless_preflight([scores, export(f"{name}/export", soup, evaluation=scores)], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/evaluate"):
            models = read_scores(outcome[step])
            print(f"{'Loss by position':<20}{''.join(f'{label:>10}' for label in models)}")
            for spans in zip(*(scores.by_position for scores in models.values()), strict=True):
                print(f"{f'{spans[0].first:,} to {spans[0].last:,}':<20}{''.join(f'{at.loss:10.4f}' for at in spans)}")
    hero_535b.summarise(outcome)


if __name__ == "__main__":
    executor_main(build, summary=summarise)
