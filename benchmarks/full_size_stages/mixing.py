"""A mixture with a key for every pool, from its declaration to a run's first batch."""

from contextlib import AbstractContextManager

import numpy as np

from full_size_stages import CELLS, SHARDS, SOURCES, UPDATES, Meter, Scenario
from marin import Context, ExecutorStep, Input, run_steps
from marin.data import DataSpec, Mixture, Source
from marin.data.mixing.epochs import Epochs, Reading
from marin.data.mixing.mixture import PLAN, MixConfig, plan_mixture
from marin.data.mixing.sequences import Sequences
from marin.data.stored.arrays import write_array
from marin.data.stored.shards import write_json, write_stats
from marin.data.topics.cells import TOKEN_TABLE
from marin.data.topics.census import CompositionConfig, count_corpus

BATCH, CONTEXT = 11_264, 4096
CELL_TOKENS = 365_000  # in a shard


def describe_a_source(config: None, ctx: Context) -> None:
    """The files that later steps read of a sorted source, of the topics and of the tokenizer, without the tokens."""
    table = np.full((SHARDS // SOURCES, CELLS), CELL_TOKENS, np.uint32)
    write_array(ctx.output / TOKEN_TABLE, table)
    shards = [{"file": f"shard-{number:06d}", "documents": 1, "bytes": 1} for number in range(len(table))]
    cells = {"cell_tokens": table.sum(axis=0).tolist(), "cell_documents": [1] * CELLS}
    write_stats(ctx.output, shards, tokens=int(table.sum()), removed={}, **cells)
    write_json(ctx.output / "samples.json", [[{"hash": "0", "text": "word " * 100}] * 2] * CELLS)
    write_json(ctx.output / "topics.json", {"names": ["topic"] * (CELLS // 5), "embedding": "", "quality": ""})
    write_json(ctx.output / "info.json", {"vocab_size": 300, "bos_id": 0, "eos_id": 1})


def a_key_for_every_pool(sources: int, meter: Meter) -> None:
    def run(step: ExecutorStep) -> Input:
        return run_steps([step], prefix=meter.prefix, backend="inline")[step]

    def stage(name: str) -> AbstractContextManager:
        return meter.stage(name, len(weights), "pools", real=SOURCES * CELLS)

    names, described = [f"s{number}" for number in range(sources)], ExecutorStep("source", describe_a_source)
    weights = {f"{name} topic={cell // 5 + 1} quality={cell % 5 + 1}": 1.0 for name in names for cell in range(CELLS)}
    cells, resolved = dict.fromkeys(names, described.output), dict.fromkeys(names, run(described))
    updates = UPDATES * sources // SOURCES
    with stage("Check a mixture's keys"):
        DataSpec({name: Source(f"{name}.jsonl") for name in names}, mixture={"pretrain": weights})
    with stage("Plan the mixture"):
        config = MixConfig("pretrain", cells, described.output, weights, updates * BATCH * CONTEXT, CONTEXT, 8, 1, None)
        mixture = Mixture(run(ExecutorStep("mix", plan_mixture, config, version="1")) / PLAN, resolved)
    with stage("Count the composition"):
        run(ExecutorStep("count", count_corpus, CompositionConfig(described.output, cells, cells, cells), version="1"))
    with stage("Check and record a run's epochs"):
        epochs = Epochs([Reading(mixture, 0, updates, BATCH, CONTEXT, capped=True)], 1.0)
        epochs.require_within_cap()
        list(epochs.accounts())
    with stage("Locate a run's first sequence"):
        Sequences([(0, mixture, CONTEXT)], seed=0).origin(0)


SCENARIOS = [Scenario(a_key_for_every_pool, SOURCES // 30)]
