"""Evaluation text: holding it out of the sources, and indexing it so that curation can keep it out."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input, added
from marin.data.curation.word_rule import follows_unicode, splits_words
from marin.data.spec import MEGABYTE
from marin.data.stored.shards import Json, Shard, fetch_all, list_shards, map_shards, write_stats
from marin.data.tasks.step import read_items
from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

    from marin.data.curation.contamination import EvalIndex
    from marin.data.stored.documents import Batch

LARGEST_SHARE = 0.1
_CANDIDATES = "candidates"


@dataclass(frozen=True)
class Trained:
    """Text that is trained on. With `passages`, its near-copies and quotations count as seen too."""

    documents: Input
    passages: bool


@dataclass(frozen=True)
class HoldOutConfig:
    """Which sources to hold text out of, and how much. A document that occurs in `trained` is not held out."""

    sources: Mapping[str, Input]
    megabytes: float
    trained: tuple[Trained, ...] = ()


@dataclass(frozen=True)
class IndexConfig:
    sets: tuple[Input, ...]
    tasks: tuple[Input, ...] = added(())


@splits_words(affects=lambda stored: any(text.passages for text in stored.config.trained))
def choose_held_out(config: HoldOutConfig, ctx: Context) -> None:
    from marin.data.stored.documents import write_documents

    # One source at a time, since hundreds of samples come to gigabytes.
    samples = ((name, _sample(name, result, config.megabytes)) for name, result in config.sources.items())
    for name, sample in _unseen(dict(samples), config.trained, ctx).items() if config.trained else samples:
        if not len(sample):
            raise MarinError(
                f"Nothing can be held out of {name!r}: the pretraining sources have its text too. To give that "
                "more weight in midtraining, change the mixture; or list evaluation sets under `eval`."
            )
        write_stats(ctx.output / name, write_documents(ctx.output / name, sample))


def _sample(name: str, documents: Input, megabytes: float) -> "Batch":
    import numpy as np

    from marin.data.stored.documents import sample_documents

    shards = list_shards(documents)
    if sum(shard.documents for shard in shards) < 2:
        raise MarinError(
            f"The source {name!r} has one document, so none can be held out. Split it into several, "
            "or list evaluation sets under `eval`."
        )
    sample = sample_documents(shards, min(megabytes * MEGABYTE, LARGEST_SHARE * sum(shard.bytes for shard in shards)))
    # The last document overshoots the budget, perhaps by most of the source.
    return sample.take(np.arange(max(1, len(sample) - 1)))


def _unseen(samples: Mapping[str, "Batch"], trained: tuple[Trained, ...], ctx: Context) -> dict[str, "Batch"]:
    """The samples of midtraining's own sources, without the documents that pretraining has seen.

    Usually the training text loses such documents. Here it cannot, as pretraining must not depend on these sources.
    """
    import numpy as np

    from marin.data.curation.contamination import EvalIndex

    found = search_training_text(lambda: EvalIndex.of(samples.values(), unicode=follows_unicode(ctx)), trained, ctx)
    return {name: batch.take(np.flatnonzero(~found.covers(batch))) for name, batch in samples.items()}


def search_training_text(wanted: Callable[[], "EvalIndex"], trained: tuple[Trained, ...], ctx: Context) -> "EvalIndex":
    """Search `trained` shard by shard, and give the part of the `wanted` index that occurs in it."""
    from marin.data.curation.contamination import EvalIndex

    if _CANDIDATES not in ctx.parts:
        with ctx.part(_CANDIDATES) as folder:
            wanted().write(folder)
    candidates, unicode = ctx.parts[_CANDIDATES], follows_unicode(ctx)
    tasks = [(shard, candidates, text.passages, unicode) for text in trained for shard in list_shards(text.documents)]
    index_bytes = sum(file.stat().st_size for file in candidates.iterdir())
    searched = [part for part, _ in map_shards(ctx, _search_shard, tasks, "search", memory=index_bytes)]
    parts = ctx.parts
    return EvalIndex.union(fetch_all(EvalIndex.read, [parts[part] for part in searched]), unicode)


def _search_shard(task: tuple[Shard, "UPath", bool, bool], folder: "UPath") -> Json:
    from marin.data.curation.contamination import EvalIndex, shared_index
    from marin.data.stored.documents import read_batches

    shard, candidates, passages, unicode = task
    with shared_index(candidates, unicode) as index:
        found = index.found_in(read_batches(shard))
    (found if passages else EvalIndex(found.hashes, found.ngrams[:0])).write(folder)
    return {}


@splits_words()
def build_index(config: IndexConfig, ctx: Context) -> None:
    index_of(config.sets, config.tasks, follows_unicode(ctx)).write(ctx.output)


def index_of(texts: Collection[Input], tasks: Collection[Input], unicode: bool) -> "EvalIndex":
    from marin.data.curation.contamination import EvalIndex
    from marin.data.stored.documents import read_batches

    shards = [shard for result in (*texts, *tasks) for shard in list_shards(result)]
    batches = (batch for shard in shards for batch in read_batches(shard))
    return EvalIndex.of(batches, (item for task in tasks for item in read_items(task)), unicode=unicode)


def hold_out(
    name: str, sources: Mapping[str, Input], *, megabytes: float, trained: tuple[Trained, ...] = ()
) -> dict[str, Input]:
    """An evaluation set for each source: its documents of lowest hash, up to `megabytes` and a tenth of it."""
    step = ExecutorStep(name, choose_held_out, HoldOutConfig(dict(sources), megabytes, trained), version="1")
    return {source: step.output / source for source in sources}


def index_evaluation(name: str, sets: Mapping[str, Input], tasks: Mapping[str, Input]) -> ExecutorStep:
    config = IndexConfig(*(tuple(group[key] for key in sorted(group)) for group in (sets, tasks)))
    return ExecutorStep(name, build_index, config, version="1")
