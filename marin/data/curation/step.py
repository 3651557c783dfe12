"""The steps that decide which of a source's documents go and why, and that store the rest.

Deciding and storing are separate steps. If a document goes for another reason than before, only the first result
changes, so nothing is tokenized or trained again.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input
from marin.data.curation.duplicates import Duplicates, Numbering
from marin.data.curation.spans import ROW_BITS, Span
from marin.data.curation.word_rule import follows_unicode, splits_words
from marin.data.stored.shards import STATS, Json, Shard, list_shards, map_shards, read_stats, write_json, write_stats

if TYPE_CHECKING:
    from upath import UPath

    from marin.data.curation.contamination import EvalIndex

REASONS = ("held_out", "exact_duplicate", "near_duplicate", "contaminated")
SAMPLES_PER_REASON = 5
ROWS = "rows.npy"  # in each part of a `screen` step: the rows of its shard that go


@dataclass(frozen=True)
class ScreenConfig:
    """What to screen a source against.

    The evaluation sets' own documents are always removed. With `decontaminate`, so are those that quote them.
    """

    source: str
    documents: Input
    duplicates: Input | None
    evaluation: Input | None
    decontaminate: bool


@dataclass(frozen=True)
class CurateConfig:
    documents: Input
    removals: Input


@dataclass(frozen=True)
class _Task:
    shard: Shard
    losers: Span
    numbering: Numbering
    evaluation: "UPath | None"
    decontaminate: bool
    unicode: bool


@splits_words(affects=lambda stored: stored.config.decontaminate and stored.config.evaluation is not None)
def screen_documents(config: ScreenConfig, ctx: Context) -> None:
    documents = list_shards(config.documents)
    numbering, losers = Numbering([], []), [Span(0, 0, [])] * len(documents)
    if config.duplicates:
        duplicates = Duplicates(config.duplicates)
        numbering = duplicates.numbering
        first = numbering.first_shards[numbering.sources.index(config.source)]
        losers = [duplicates.losers_of(first + i) for i in range(len(documents))]
    evaluation = config.evaluation.path if config.evaluation else None
    unicode = follows_unicode(ctx, config.evaluation)
    tasks = [
        _Task(shard, span, numbering, evaluation, config.decontaminate, unicode)
        for shard, span in zip(documents, losers, strict=True)
    ]
    shards, removed = [], _no_removals()
    index_bytes = sum(file.stat().st_size for file in config.evaluation.files) if config.evaluation else 0
    for part, summary in map_shards(ctx, _screen_shard, tasks, memory=index_bytes):
        shards.append({"part": part, "removed": sum(removals["documents"] for removals in summary.values())})
        for reason, removals in summary.items():
            _add_removals(removed[reason], **removals)
    write_json(ctx.output / STATS, {"removed": removed, "shards": shards})


def _no_removals() -> Json:
    return {reason: {"documents": 0, "bytes": 0, "samples": []} for reason in REASONS}


def _add_removals(total: Json, documents: int, bytes: int, samples: list[Json]) -> None:
    total["documents"] += documents
    total["bytes"] += bytes
    total["samples"] = (total["samples"] + samples)[:SAMPLES_PER_REASON]


def _screen_shard(task: _Task, folder: "UPath") -> Json:
    import numpy as np

    from marin.data.curation.contamination import shared_index
    from marin.data.stored.arrays import write_array
    from marin.data.stored.documents import excerpt

    rows, removed = [], _no_removals()
    with shared_index(task.evaluation, task.unicode) as index:
        for row, text, reason, details in _removals(task, index):
            rows.append(row)
            _add_removals(removed[reason], 1, len(text), [{"text": excerpt(text), **details}])
    write_array(folder / ROWS, np.array(rows, np.uint32))
    return removed


def _removals(task: _Task, index: "EvalIndex") -> Iterator[tuple[int, bytes, str, Json]]:
    from marin.data.curation.minhash import read_losers
    from marin.data.stored.documents import read_batches

    losers = read_losers(task.losers)
    first_row = 0
    for batch in read_batches(task.shard):
        held_out = index.holds(batch)
        contaminated = index.contaminates(batch) if task.decontaminate else held_out
        for i, text in enumerate(batch.texts):
            row = first_row + i
            if held_out[i]:
                yield row, text, "held_out", {}
            elif row in losers:
                near, original = losers[row]
                reason = "near_duplicate" if near else "exact_duplicate"
                # The earlier copy may be removed in its turn, so this does not say where a copy is kept.
                yield row, text, reason, {"original_in": task.numbering.source_of(original >> ROW_BITS)}
            elif contaminated[i]:
                yield row, text, "contaminated", {}
        first_row += len(batch)


def keep_remaining(config: CurateConfig, ctx: Context) -> None:
    parts = config.removals.parts
    tasks = [
        (shard, parts[screened["part"]] / ROWS)
        for shard, screened in zip(list_shards(config.documents), read_stats(config.removals)["shards"], strict=True)
        if screened["removed"] < shard.documents
    ]
    written = map_shards(ctx, _curate_shard, tasks)
    write_stats(ctx.output, [{"part": part, **shard} for part, summary in written for shard in summary["shards"]])


def _curate_shard(task: tuple[Shard, "UPath"], folder: "UPath") -> Json:
    from marin.data.stored.arrays import read_array
    from marin.data.stored.documents import read_batches, write_documents

    shard, rows = task
    removed = set(read_array(rows).tolist())
    documents = (document for batch in read_batches(shard) for document in batch)
    return {"shards": write_documents(folder, (kept for row, kept in enumerate(documents) if row not in removed))}


def screen(
    name: str,
    source: str,
    documents: Input,
    *,
    duplicates: Input | None,
    evaluation: Input | None,
    decontaminate: bool = True,
) -> ExecutorStep:
    """A step that marks the documents to remove. Its `read_stats` has `removed`, by reason, with samples."""
    config = ScreenConfig(source, documents, duplicates, evaluation, decontaminate)
    return ExecutorStep(name, screen_documents, config, version="1")


def curate(name: str, removals: ExecutorStep) -> ExecutorStep:
    """A step that stores the documents that a `screen` step leaves."""
    return ExecutorStep(name, keep_remaining, CurateConfig(removals.config.documents, removals.output), version="1")
