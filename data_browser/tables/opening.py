"""Which results hold documents, and the tables of each."""

import concurrent.futures
import contextlib
import functools
import re
import threading
import typing
from collections.abc import Callable, Mapping
from typing import Any

import cachetools
from upath import UPath

from data_browser.store import UNREADABLE, ConfinedStore, NotFound
from data_browser.tables import conversations
from data_browser.tables.conversations import ExampleTable, LineTable, ListTable, SampleTable
from data_browser.tables.sources import ShardTable, SourceTable, attempt_of, confined, input_of, output_of
from data_browser.tables.stages import STAGE_OF_CONFIG, config_name, stages_around
from data_browser.tables.table import Address, Collection, Document, Layout, Table
from marin import Input
from marin.data import read_composition
from marin.data.curation.fates import FATES
from marin.data.stored.shards import STATS
from marin.data.tasks.step import PROMPTS_FILE
from marin.data.tokens.tokenizer import TOKENIZER, load_tokenizer
from marin.data.topics.cells import read_topics
from marin.evaluate import read_samples
from marin.evaluate.answers.stored import TEXTS_FILE
from marin.executor import Attempt
from marin.executor.config.encoding import child_path
from marin.posttrain.examples import HELD_OUT, TRAIN, read_examples
from marin.posttrain.reinforcement.rollouts import ROLLOUTS_FILE
from marin.train.records.run_records import FEED

type Opener = Callable[[ConfinedStore, Attempt], Collection]

_ROLLOUTS = f"{FEED}/{ROLLOUTS_FILE}"
_PAIR = re.compile(r"model(\d+)-(.+)")
_EXAMPLES_IN_MEMORY = 16_000_000
_PATIENCE_SECONDS = 0.2
_opened: cachetools.LRUCache = cachetools.LRUCache(8)
_sources: cachetools.TTLCache = cachetools.TTLCache(8, 60)  # for a minute, a source's steps are not looked up again
_opening, _finders = threading.Lock(), concurrent.futures.ThreadPoolExecutor(4)


def opener_of(attempt: Attempt) -> Opener | None:
    """What opens a result's tables, or None if it has no documents. This reads only the attempt's own records."""
    if attempt.end is None or attempt.status != "done":
        return None
    if _ROLLOUTS in attempt.end.files:
        return _rollouts
    opener = _OPENERS.get(config_name(attempt))
    return None if opener is _answers and not _answer_files(attempt) else opener


def open_collection(store: ConfinedStore, attempt: Attempt, *, hurried: bool = False) -> Collection:
    """A result's tables. They are kept between visits, and with them what has been learned about their shards.

    Finding a source's later steps takes several listings of a bucket. If those are slow, a `hurried` visit gets the
    documents alone, as a collection that `is_provisional`.
    """
    opener = opener_of(attempt)
    if opener is None:
        raise NotFound(f"{attempt.entry.name} stores no documents or conversations. Its files are on its step's page.")
    key = attempt.url, attempt.start.token, attempt.gone
    if opener is not _source:
        return _remembered(key, lambda: opener(store, attempt))
    with _opening:
        if key not in _sources:
            _sources[key] = _finders.submit(_source, store, attempt)
        finding = _sources[key]
    can_hurry = hurried and STAGE_OF_CONFIG[config_name(attempt)] == "read"
    if not concurrent.futures.wait([finding], _PATIENCE_SECONDS if can_hurry else None).done:
        table = ShardTable(store, _address(attempt), output_of(store, attempt))
        return Collection(Layout("document"), {"": lambda: table}, is_provisional=True)
    if finding.exception() or not finding.result().layout.topics:  # it may gain columns at any moment
        with _opening:
            _sources.pop(key, None)
    return finding.result()


def _remembered(key: tuple, make: Callable[[], Collection]) -> Collection:
    with _opening:
        found = _opened.get(key)
    made = found or make()
    with _opening:
        return _opened.setdefault(key, made)


def _address(attempt: Attempt, source: str = "") -> Address:
    return Address(attempt.entry.name, attempt.entry.key, source)


def _layout_of_source(is_screened: bool, topics: list[str]) -> Layout:
    columns = ("topic", "quality") * bool(topics) + ("length",) + ("fate",) * is_screened
    return Layout("document", columns, FATES if is_screened else (), topics)


def _source(store: ConfinedStore, attempt: Attempt) -> Collection:
    stages = stages_around(store, attempt)

    def collection() -> Collection:
        table, topics = _source_table(store, attempt, stages), []
        if "sort" in table.stages:
            with contextlib.suppress(*UNREADABLE):  # the documents can be read without them
                topics = read_topics(input_of(store, table.stages["sort"].start.inputs["topics"]))["names"]
        return Collection(_layout_of_source("screen" in table.stages, topics), {"": lambda: table})

    return _remembered(
        (attempt.url, *((each.url, each.start.token, each.gone) for each in stages.values())), collection
    )


def _source_table(store: ConfinedStore, attempt: Attempt, stages: Mapping[str, Attempt]) -> SourceTable:
    """The documents as they were read. Where those are gone, or came from elsewhere, the first that are still there."""
    present = {stage: each for stage, each in stages.items() if not each.gone}
    if "read" in present and ("screen" in present or "curate" not in present):
        documents = output_of(store, present["read"])
        if "screen" not in present:
            present.pop("tokenize", None)
    elif "curate" in present:
        documents = output_of(store, present["curate"])
        present.pop("screen", None)
    else:
        ref = attempt.start.inputs.get("documents", {})
        documents = input_of(store, ref) if "step" in ref else output_of(store, attempt)
    if "tokenize" not in present:
        present.pop("sort", None)

    @functools.lru_cache(maxsize=8)
    def table_of(name: str, key: str, number: int, digest: str) -> SourceTable:
        read = attempt_of(store, {"step": name, "key": key, "attempt": number, "digest": digest})
        output_of(store, read)  # says so if it was collected, since the curated documents have other numbers
        found = stages_around(store, read, near=stages["screen"].entry.name)
        return _source_table(store, found.get("screen", read), found)

    def other_source(_: str, ref: Mapping) -> SourceTable:
        return table_of(ref["step"], ref["key"], ref["attempt"], ref["digest"])

    return SourceTable(store, _address(attempt), documents, present, other_source)


def _corpus(store: ConfinedStore, attempt: Attempt) -> Collection:
    corpus, inputs = read_composition(output_of(store, attempt)), attempt.start.inputs

    def source(name: str) -> Table:
        read, screen, sort = (inputs[child_path(field, name)] for field in ("read", "removals", "cells"))
        stages = {"screen": attempt_of(store, screen), "sort": attempt_of(store, sort)}
        stages["tokenize"] = attempt_of(store, stages["sort"].start.inputs["tokens"])
        return SourceTable(store, _address(attempt, name), input_of(store, read), stages, other_source)

    def other_source(name: str, _: Mapping) -> SourceTable:
        return typing.cast(SourceTable, collection.open(name))

    totals = {row["name"]: row["read"] for row in corpus["sources"]}
    layout = _layout_of_source(True, [row["name"] for row in corpus["topics"]])
    collection = Collection(layout, {name: functools.partial(source, name) for name in totals}, totals)
    return collection


def _sets(store: ConfinedStore, attempt: Attempt) -> Collection:
    result, files = output_of(store, attempt), attempt.output.manifest
    names = [file.removesuffix(f"/{STATS}") for file in files if file.endswith(f"/{STATS}")]
    openers = {name: functools.partial(ShardTable, store, _address(attempt, name), result / name) for name in names}
    return Collection(Layout("document"), openers)


def _noun(attempt: Attempt) -> str:
    return conversations.NOUNS[attempt.start.identity["config"]["kind"]]


def _samples(store: ConfinedStore, attempt: Attempt) -> Collection:
    table = SampleTable(store, _address(attempt), output_of(store, attempt))
    return Collection(Layout(_noun(attempt)), {"": lambda: table})


def _examples(store: ConfinedStore, attempt: Attempt) -> Collection:
    result, tokenizer = output_of(store, attempt), input_of(store, attempt.start.inputs["tokenizer"])
    for part in result.parts.values():
        confined(store, part)
    examples, decoder = read_examples(result, in_memory_bytes=_EXAMPLES_IN_MEMORY), load_tokenizer(tokenizer)
    openers = {
        name: functools.partial(ExampleTable, _address(attempt, name), split, decoder, str(tokenizer.path / TOKENIZER))
        for name, split in ((TRAIN, examples.train), (HELD_OUT, examples.held_out))
    }
    return Collection(Layout(_noun(attempt), ("tokens", "length")), openers)


def _lines(
    store: ConfinedStore,
    attempt: Attempt,
    layout: Layout,
    document: Callable[[dict[str, Any]], Document],
    files_of: Callable[[Input], Mapping[str, list[UPath]]],
) -> Collection:
    def table(name: str, files: list[UPath]) -> Table:
        return LineTable(_address(attempt, name), [confined(store, file) for file in files], document)

    named = files_of(output_of(store, attempt))
    return Collection(layout, {name: functools.partial(table, name, files) for name, files in named.items()})


def _rollouts(store: ConfinedStore, attempt: Attempt) -> Collection:
    layout, document = conversations.ROLLOUTS, conversations.rollout_document
    return _lines(store, attempt, layout, document, lambda result: {"": [result.path / _ROLLOUTS]})


def _prompts(store: ConfinedStore, attempt: Attempt) -> Collection:
    document = conversations.prompt_document
    return _lines(store, attempt, Layout("prompt"), document, lambda result: {"": [result.path / PROMPTS_FILE]})


def _pair_label(attempt: Attempt, pair: str) -> str:
    """`model2-gsm8k` with the model's own label."""
    number, task = _PAIR.findall(pair)[0]
    return f"{attempt.start.identity['config']['subjects'][int(number) - 1]['label']} on {task}"


def _answer_files(attempt: Attempt) -> list[str]:
    """Only generative tasks have any."""
    return [name for name in attempt.output.manifest if name.startswith("answers/")]


def _answers(store: ConfinedStore, attempt: Attempt) -> Collection:
    def files_of(result: Input) -> dict[str, list[UPath]]:
        files = [result.path / name for name in _answer_files(attempt)]
        return {_pair_label(attempt, file.stem): [file] for file in files}

    return _lines(store, attempt, conversations.ANSWERS, conversations.answer_document, files_of)


def _written(store: ConfinedStore, attempt: Attempt) -> Collection:
    def files_of(result: Input) -> dict[str, list[UPath]]:
        named: dict[str, list[UPath]] = {}
        for name, folder in sorted(result.parts.items(), key=lambda part: len(part[0])):  # so 10 comes after 9
            pair, _, number = name.rpartition(".")
            if number.isdigit():
                named.setdefault(_pair_label(attempt, pair), []).append(folder / TEXTS_FILE)
        return named

    return _lines(store, attempt, Layout("item"), conversations.written_document, files_of)


def _completions(store: ConfinedStore, attempt: Attempt) -> Collection:
    documents = list(map(conversations.completion_document, read_samples(output_of(store, attempt))))
    return Collection(Layout("sample"), {"": lambda: ListTable(_address(attempt), documents)})


_OPENERS: dict[str, Opener] = {  # by the class of a step's config
    **dict.fromkeys(STAGE_OF_CONFIG, _source),
    **dict.fromkeys(("HoldOutConfig", "HalvesConfig"), _sets),
    "CompositionConfig": _corpus,
    "ReadSamplesConfig": _samples,
    "TokenizeSamplesConfig": _examples,
    "PromptsConfig": _prompts,
    "EvaluateConfig": _answers,
    "AnswersConfig": _written,
    "SampleConfig": _completions,
}
