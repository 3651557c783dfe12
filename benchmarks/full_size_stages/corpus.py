"""The data steps: over many tiny shards, and over one large shard.

The first shows what a step pays for each shard besides its text. The second shows what the text costs.
"""

import contextlib
import functools
import itertools
import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from full_size_stages import CELLS, DOCUMENTS, SHARDS, SOURCES, Meter, Scenario
from marin import ExecutorStep, Input, run_steps
from marin.data import Corpus, DataSpec, Source, prepare, read, read_stats
from marin.data.curation.held_out import LARGEST_SHARE, hold_out, index_evaluation
from marin.data.tokens.step import tokenize_evaluation
from marin.data.tokens.tokenizer import train_tokenizer

SHARD_MEGABYTES = 256
HELD_OUT_MEGABYTES = 8
VOCABULARY = 128_256
DOCUMENT_BYTES = SHARDS * SHARD_MEGABYTES * 10**6 // DOCUMENTS


@functools.cache
def _words() -> list[str]:
    letters = np.random.default_rng(0).integers(ord("a"), ord("z") + 1, (50_000, 8), np.uint8)
    return [row[: 3 + number % 5].tobytes().decode() for number, row in enumerate(letters)]


def documents(seed: int) -> Iterator[str]:
    """Made-up words, a few much more frequent than the rest. Every fifth document is a near-copy of the one before."""
    known, rng = _words(), np.random.default_rng(seed + 1)
    while True:
        for ranks in (len(known) ** rng.random((4, DOCUMENT_BYTES // 6))).astype(int).tolist():
            yield (text := " ".join([known[rank] for rank in ranks]))
        yield f"Reposted: {text}"


def write_source(folder: Path, seed: int, size: float, files: int = 1) -> Source:
    """Files of about `size` bytes each."""
    texts = documents(seed)
    for number in range(files):
        with (folder / f"{seed}-{number}.jsonl").open("w") as file:
            for text in itertools.islice(texts, round(size / DOCUMENT_BYTES)):
                file.write(json.dumps({"text": text}) + "\n")
    return Source(f"{folder}/{seed}-*.jsonl")


def run(meter: Meter, *results: Input | ExecutorStep | None) -> None:
    steps = dict.fromkeys(result.step if isinstance(result, Input) else result for result in results)
    if steps:
        run_steps(list(steps), prefix=meter.prefix, backend="inline")


def declare(meter: Meter, sources: int, shards_each: int, size: float, **settings: int) -> Corpus:
    """A shard holds one file of `size` bytes, and has no room for a second."""
    texts = {f"s{number}": write_source(meter.folder, number, size, shards_each) for number in range(sources)}
    extra = {"extra": write_source(meter.folder, sources, 10 * DOCUMENT_BYTES)}
    spec = DataSpec(
        texts, extra_eval=extra, shard_megabytes=1.5 * size / 1e6, held_out_megabytes=max(size / 1e8, 0.001)
    )
    return prepare(spec, **settings)


def sharded_stages(corpus: Corpus) -> dict[str, tuple[list, list]]:
    """For each stage that works shard by shard: what it needs that is measured elsewhere, and its own results."""
    screening = corpus.removals["s0"].step.config
    return {
        "Read": ([], [*corpus.read.values()]),
        "Find duplicates": ([], [screening.duplicates]),
        "Screen": ([screening.evaluation], [*corpus.removals.values()]),
        "Curate": ([], [*corpus.curated.values()]),
        "Find overlap": ([corpus.extra_eval["extra"].data], [corpus.extra_eval["extra"].overlap]),
        "Tokenize": ([corpus.tokenizer], [*corpus.tokens.values()]),
        "Sort into cells": ([corpus.topics], [*corpus.cells.values()]),
    }


def many_shards(shards: int, meter: Meter) -> None:
    """Four shards to a source, so the sources grow too."""
    corpus = declare(meter, shards // 4, 4, 5 * DOCUMENT_BYTES, vocab_size=300, topics=2)
    for name, (needs, results) in sharded_stages(corpus).items():
        run(meter, *needs)
        with meter.stage(f"{name}: each shard", shards, "shards", real=SHARDS, real_at_once=shards):
            run(meter, *results)
    assert len(read_stats("data/s0/sort", prefix=meter.prefix)["shards"]) == 4


def one_shard(megabytes: int, meter: Meter) -> None:
    """The topics and the tokenizer grow with the shard, since each is fitted on a sample in proportion to its size."""
    topics, vocabulary = megabytes, 200 * megabytes
    corpus = declare(meter, 1, 1, megabytes * 1e6, vocab_size=vocabulary, topics=topics)
    fits = {
        "Tokenize": meter.stage("Train a tokenizer", vocabulary, "entries", real=VOCABULARY),
        "Sort into cells": meter.stage("Fit topics", topics, "topics", real=CELLS // 5),
    }
    text = {"real": SHARDS * SHARD_MEGABYTES * 1e6, "real_at_once": SHARD_MEGABYTES * 1e6}
    for name, (needs, results) in sharded_stages(corpus).items():
        with fits.get(name, contextlib.nullcontext()):
            run(meter, *needs)
        with meter.stage(f"{name}: its text", megabytes * 1e6, "bytes", **text):
            run(meter, *results)


def held_out_text(sources: int, meter: Meter) -> None:
    """The steps that take the held-out text of all sources at once. Here each source gives 1 MB."""
    sets = {f"s{n}": read(f"s{n}", write_source(meter.folder, n, 1e6)).output for n in range(sources)}
    tokenizer = train_tokenizer("tokenizer", (sets["s0"],), 300).output
    run(meter, tokenizer, *sets.values())

    def stage(name: str, share: float = 1.0, **sizes: float) -> contextlib.AbstractContextManager:
        return meter.stage(name, share * sources * 1e6, "bytes", real=SOURCES * HELD_OUT_MEGABYTES * 1e6, **sizes)

    with stage("Hold out", LARGEST_SHARE, real_at_once=HELD_OUT_MEGABYTES * 1e6):
        run(meter, *hold_out("held_out", sets, megabytes=HELD_OUT_MEGABYTES).values())
    with stage("Index the held-out text"):
        run(meter, index_evaluation("index", sets, {}))
    with stage("Tokenize the held-out text", real_at_once=HELD_OUT_MEGABYTES * 1e6):
        run(meter, *tokenize_evaluation("tokens", sets, tokenizer).values())


SCENARIOS = [
    Scenario(many_shards, 4, on_bucket=True),
    Scenario(one_shard, 4, on_bucket=True),
    Scenario(held_out_text, 5),
]
