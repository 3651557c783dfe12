"""The step that says what the corpus is made of."""

from collections.abc import Mapping
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input
from marin.data.corpus import Corpus
from marin.data.selection import QUALITY_LEVELS, topic_and_quality
from marin.data.stored.shards import Json, read_json, read_stats, write_json
from marin.data.topics.cells import lowest_hashes, read_cell_samples, read_topics
from marin.executor.upkeep.named import Prefix, Result, result_file

MAIN_SOURCES = 5
COMPOSITION_FILE = "composition.json"


@dataclass(frozen=True)
class CompositionConfig:
    topics: Input
    read: Mapping[str, Input]
    removals: Mapping[str, Input]
    cells: Mapping[str, Input]


def read_composition(result: Result, *, prefix: Prefix = None) -> Json:
    """What the corpus holds: its `tokens` and `documents`, and four tables that break those down.

    The tables are `sources`, `topics`, `quality` and `cells`, and each row has `tokens`, `documents` and a `share`. A
    source's row also counts what was `read`, `skipped`, `removed` and, by a transform, `dropped`. The other rows name
    their main `sources`, and a cell has `samples` of its text.
    `methods` describes how topics and quality were decided.
    """
    return read_json(result_file(result, COMPOSITION_FILE, prefix))


def count_corpus(config: CompositionConfig, ctx: Context) -> None:
    topics = read_topics(config.topics)
    names, cells = topics["names"], range(len(topics["names"]) * QUALITY_LEVELS)
    stats: dict[str, Json] = {}
    samples: list[list[Json]] = [[] for _ in cells]
    for source, result in config.cells.items():
        stats[source] = {key: value for key, value in read_stats(result).items() if key != "shards"}
        for cell, found in enumerate(read_cell_samples(result)):
            samples[cell] = lowest_hashes(samples[cell] + [{"source": source, **sample} for sample in found])
    total = sum(source["tokens"] for source in stats.values())

    def count(chosen: range) -> Json:
        by_source = {name: sum(source["cell_tokens"][cell] for cell in chosen) for name, source in stats.items()}
        tokens = sum(by_source.values())
        documents = sum(source["cell_documents"][cell] for source in stats.values() for cell in chosen)
        main = sorted(filter(by_source.get, by_source), key=lambda name: -by_source[name])[:MAIN_SOURCES]
        sources = [{"name": name, "tokens": by_source[name]} for name in main]
        return {"tokens": tokens, "documents": documents, "share": tokens / total, "sources": sources}

    def source_row(name: str) -> Json:
        raw, kept = read_stats(config.read[name]), stats[name]
        return {
            "name": name,
            **{key: kept[key] for key in ("tokens", "documents", "bytes")},
            "share": kept["tokens"] / total,
            "read": raw["documents"],
            "skipped": raw.get("skipped", 0),
            **({"dropped": raw["dropped"]} if "dropped" in raw else {}),
            "removed": read_stats(config.removals[name])["removed"],
        }

    def cell_row(cell: int) -> Json:
        topic, quality = topic_and_quality(cell)
        return {"topic": topic, "quality": quality, **count(cells[cell : cell + 1]), "samples": samples[cell]}

    table = {
        "tokens": total,
        "documents": sum(source["documents"] for source in stats.values()),
        "methods": {"embedding": topics["embedding"], "quality": topics["quality"]},
        "sources": [source_row(name) for name in stats],
        "topics": [
            {"topic": i + 1, "name": name, **count(cells[i * QUALITY_LEVELS : (i + 1) * QUALITY_LEVELS])}
            for i, name in enumerate(names)
        ],
        "quality": [{"quality": i + 1, **count(cells[i::QUALITY_LEVELS])} for i in range(QUALITY_LEVELS)],
        "cells": [cell_row(cell) for cell in cells],
    }
    write_json(ctx.output / COMPOSITION_FILE, table)


def composition(name: str, corpus: Corpus) -> ExecutorStep:
    """A step that counts the corpus by source, topic and quality, for `read_composition`."""
    config = CompositionConfig(corpus.topics, corpus.read, corpus.removals, corpus.cells)
    return ExecutorStep(name, count_corpus, config, version="1")
