"""The steps that fit topics and quality levels, and sort each source's tokens into their cells."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from marin import Context, ExecutorStep, Input
from marin.data.curation.word_rule import follows_unicode, splits_words
from marin.data.selection import QUALITY_LEVELS
from marin.data.settings import require_range
from marin.data.spec import MAX_TOPICS, Classifier, Embedder
from marin.data.stored.shards import Json, Shard, list_shards, map_shards, read_json, spread, write_json, write_stats
from marin.errors import MarinError
from marin.executor.planning.corrections import StoredResult, corrected

if TYPE_CHECKING:
    import numpy as np
    from upath import UPath

    from marin.data.topics.labels import Labeller

SAMPLE_BYTES_PER_TOPIC = 750_000
SAMPLE_DOCUMENTS = 30_000
# With fewer documents than this for each topic, the topics' shares are judged on a sample `WIDER` times as large.
ENOUGH_DOCUMENTS_PER_TOPIC, WIDER = 250, 8
SAMPLES_PER_CELL = 2
SAMPLED_SHARDS = 16
# The number of tokens in each shard and cell. A shard's cache has its cells in order, so this also says where each is.
TOKEN_TABLE = "tokens.npy"
_TOPICS, _SAMPLES = "topics.json", "samples.json"


@dataclass(frozen=True)
class TopicsConfig:
    sources: tuple[Input, ...]
    topics: int
    embedding: str | Input | Embedder | None = None
    classifier: Classifier | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        require_range("topics", self.topics, 1, MAX_TOPICS)


@dataclass(frozen=True)
class SortConfig:
    documents: Input
    tokens: Input
    topics: Input
    embedding: str | Input | Embedder | None
    classifier: Classifier | None
    has_scores: bool


@dataclass(frozen=True)
class _Task:
    documents: Shard
    tokens: Shard
    labeller: "Labeller"
    own_cutoffs: "np.ndarray | None"
    cells: int
    sampled: bool


def read_topics(result: Input) -> Json:
    """The topics' `names` in order, and a description of how the `embedding` and the `quality` score were made."""
    return read_json(result.path / _TOPICS)


def read_cell_samples(result: Input) -> list[list[Json]]:
    """For each cell of a sorted source, a few of its documents: the `hash` and the start of the `text` of each."""
    return read_json(result.path / _SAMPLES)


def _uses_words(stored: StoredResult) -> bool:
    return stored.config.embedding is None or stored.config.classifier is None


@splits_words(affects=_uses_words)
@corrected("telling-topics", "topics were named by common words, and one could hold most of the text")
def fit_on_sample(config: TopicsConfig, ctx: Context) -> None:
    from marin.data.stored.documents import in_batches, sample_sources
    from marin.data.topics.labels import fit_labeller

    sources = [list_shards(source) for source in config.sources]

    def sample(topics: int) -> list[tuple[bytes, float]]:
        samples = sample_sources(sources, min(topics, 100) * SAMPLE_BYTES_PER_TOPIC)
        return spread([document for batch in samples for document in batch], SAMPLE_DOCUMENTS)

    documents = sample(config.topics)
    if not documents:
        raise MarinError(
            "No document is left to train on: all are duplicates, held out, or share passages with the evaluation "
            "text. See `removed` in the stats.json of each data/<source>/screen, and perhaps set `curate: false`."
        )
    batches = list(in_batches(documents))
    more = (
        sample(WIDER * config.topics) if len(documents) < ENOUGH_DOCUMENTS_PER_TOPIC * min(config.topics, 100) else []
    )
    wider = list(in_batches(more)) if len(more) > len(documents) else []
    labeller, names = fit_labeller(
        batches, config.topics, config.seed, _located(config.embedding), config.classifier, wider, follows_unicode(ctx)
    )
    labeller.write(ctx.output)
    description = {
        "names": names,
        "embedding": _describe(config.embedding, "TF-IDF of hashed words"),
        "quality": _describe(config.classifier, "a heuristic: mostly words, little repetition, at least 100 words"),
    }
    write_json(ctx.output / _TOPICS, description)


def _located(embedding: str | Input | Embedder | None) -> str | Embedder | None:
    return str(embedding.path) if isinstance(embedding, Input) else embedding


def _describe(model: object, default: str) -> str:
    if model is None:
        return default
    if isinstance(model, Input):
        return "a model from a folder"
    return model if isinstance(model, str) else getattr(model, "__name__", type(model).__name__)


@splits_words(affects=_uses_words)
def sort_source(config: SortConfig, ctx: Context) -> None:
    import numpy as np

    from marin.data.stored.arrays import write_array
    from marin.data.stored.documents import sample_documents
    from marin.data.topics.labels import Labeller, level_cutoffs

    labeller = Labeller.read(config.topics.path, _located(config.embedding), config.classifier)
    labeller = replace(labeller, unicode=follows_unicode(ctx, config.topics))
    cells = len(read_topics(config.topics)["names"]) * QUALITY_LEVELS
    shards, own_cutoffs = list_shards(config.documents), None
    if config.has_scores and shards:
        sample = sample_documents(shards, 40 * SAMPLE_BYTES_PER_TOPIC)
        own_cutoffs = level_cutoffs(sample.scores, sample.sizes)
    sampled = spread(range(len(shards)), SAMPLED_SHARDS)
    tasks = [
        _Task(shard, tokens, labeller, own_cutoffs, cells, number in sampled)
        for number, (shard, tokens) in enumerate(zip(shards, list_shards(config.tokens), strict=True))
    ]

    tokens, documents = np.zeros((len(shards), cells), np.uint32), np.zeros(cells, np.int64)
    samples: list[list[Json]] = [[] for _ in range(cells)]
    entries = []
    for number, (part, summary) in enumerate(map_shards(ctx, _sort_shard, tasks)):
        tokens[number] = summary["tokens"]
        documents += summary["documents"]
        for cell, found in enumerate(summary["samples"]):
            samples[cell] = lowest_hashes(samples[cell] + found)
        entries.append({"part": part, "file": "", "documents": shards[number].documents, "bytes": shards[number].bytes})
    write_array(ctx.output / TOKEN_TABLE, tokens)
    write_json(ctx.output / _SAMPLES, samples)
    by_cell = {"cell_tokens": tokens.sum(axis=0).tolist(), "cell_documents": documents.tolist()}
    write_stats(ctx.output, entries, tokens=int(tokens.sum()), **by_cell)


def lowest_hashes(samples: list[Json]) -> list[Json]:
    """The samples to keep. Choosing by hash gives the same ones however the documents are sharded."""
    return sorted(samples, key=lambda sample: sample["hash"])[:SAMPLES_PER_CELL]


def _sort_shard(task: _Task, folder: "UPath") -> Json:
    import numpy as np

    from marin.data.stored.arrays import offsets_of
    from marin.data.stored.documents import excerpt, read_batches
    from marin.data.stored.token_cache import TokenDocuments, read_cache, write_cache

    labels, hashes = [], []
    samples: list[list[Json]] = [[] for _ in range(task.cells if task.sampled else 0)]
    for batch in read_batches(task.documents):
        labels.append(task.labeller.cells(batch, task.own_cutoffs))
        hashes.append(batch.hashes)
        if task.sampled:
            for text, value, cell in zip(batch.texts, batch.hashes.tolist(), labels[-1], strict=True):
                samples[cell] = lowest_hashes([*samples[cell], {"hash": f"{value:016x}", "text": excerpt(text)}])
    cells = np.concatenate(labels)

    # By hash within a cell, so that the documents packed into one sequence are not neighbours in the source.
    order = np.lexsort((np.concatenate(hashes), cells))
    cache = read_cache(task.tokens.path)
    lengths = np.diff(cache.offsets)
    tokens = np.concatenate([cache[row] for row in order])
    write_cache(folder, TokenDocuments(tokens, offsets_of(lengths[order]), cache.bytes[order]))
    return {
        "tokens": np.bincount(cells, lengths, task.cells).astype(np.int64).tolist(),
        "documents": np.bincount(cells, minlength=task.cells).tolist(),
        "samples": samples,
    }


def fit_topics(name: str, config: TopicsConfig) -> ExecutorStep:
    """A step that finds and names the topics, and sets the cut-offs between quality levels, on a sample."""
    return ExecutorStep(name, fit_on_sample, config, version="1", facts={"topics": config.topics})


def sort_into_cells(name: str, documents: Input, tokens: Input, topics: ExecutorStep, has_scores: bool) -> ExecutorStep:
    """A step that copies each shard of `tokens` in order of cell, so that a mixture reads a cell as a few ranges."""
    config = SortConfig(documents, tokens, topics.output, topics.config.embedding, topics.config.classifier, has_scores)
    return ExecutorStep(name, sort_source, config, version="1")
