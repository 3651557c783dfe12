"""Train on data that your own steps make: one writes sums, a transform words them, and another step weighs them.

python experiments/own_data.py                  # midtrain the smallest rung again, with the sums in its mixture
python experiments/own_data.py --largest 20     # runs only what follows from that change

It is all one launch, and `marin lineage` leads from the model back to your steps.
"""

import dataclasses
import json
import random
from dataclasses import dataclass
from typing import Any

import hero_535b
from upath import UPath

from marin import Context, ExecutorStep, Input, MarinError, Outcome, executor_main
from marin.data import Source, mix, prepare, read_mixture, read_stats
from marin.executor import Action
from marin.train import fork, read_run


@dataclass(frozen=True)
class Sums:
    largest: int
    shards: int = 4
    records: int = 2000  # in each shard


def write_sums(config: Sums, ctx: Context) -> None:
    """Each shard is a task on Ray and a part of the result, so an interrupted run resumes."""
    ctx.map_parts(write_shard, {f"shard-{seed}": (config, seed) for seed in range(config.shards)})


def write_shard(task: tuple[Sums, int], folder: UPath) -> None:
    config, seed = task
    dice = random.Random(seed)
    records = ({"terms": [dice.randint(0, config.largest) for _ in range(3)]} for _ in range(config.records))
    (folder / "sums.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))


def to_text(record: dict[str, Any]) -> str | None:
    """A record's document, or None to leave it out."""
    terms = record["terms"]
    return f"{' + '.join(map(str, terms))} = {sum(terms)}" if all(terms) else None


def weigh_sources(tokens: dict[str, Input], ctx: Context) -> None:
    """Weights that depend on the data: by the square root of each source's size, which favours the small ones."""
    weights = {name: read_stats(result)["tokens"] ** 0.5 for name, result in tokens.items()}
    (ctx.output / "weights.json").write_text(json.dumps(weights))


@dataclass(frozen=True)
class Options(hero_535b.Options):
    largest: int = 99  # of the numbers that are added


def build(options: Options) -> list[ExecutorStep] | Action:
    if options.largest < 10:
        raise MarinError(f"--largest is {options.largest}. Make it 10 or more.")
    voyage = hero_535b.declare(options)
    name, first = f"{voyage.scale}/own_data", voyage.corpus

    sums = ExecutorStep("own_data/sums", write_sums, Sums(options.largest))
    added = Source(sums.output, transform=to_text, midtrain_only=True)
    spec = dataclasses.replace(first.spec, sources={**first.spec.sources, "sums": added})
    # The other sources' steps equal the first corpus's, so they are shared.
    corpus = prepare(spec, name="with_sums", tokenizer=first.tokenizer, eval_from=first, topics=first.topic_count)

    weights = ExecutorStep(f"{name}/weights", weigh_sources, dict(corpus.tokens))
    demand = voyage.design.demand("midtrain")
    mixture = mix(f"{name}/mix", corpus, "midtrain", **demand, previous=voyage.pretraining, weights=weights.output)

    rung = voyage.rungs["rung1"]
    run = fork(f"{name}/run", rung, at=rung.config.pretrain_steps, mixture=mixture)
    return hero_535b.unless_preflight([mixture.step, run], options)


def summarise(outcome: Outcome) -> None:
    for step in outcome.steps:
        if step.name.endswith("/mix"):
            print(", ".join(f"{row['name']} {row['share']:.1%}" for row in read_mixture(outcome[step])["sources"]))
        elif step.name.endswith("/run"):
            print(read_run(outcome[step]))


if __name__ == "__main__":
    executor_main(build, summary=summarise)
