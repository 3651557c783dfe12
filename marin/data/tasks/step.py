"""The steps that store a task's items, and that word them as prompts with solved examples before them."""

import json
import random
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict, dataclass

from marin import Context, ExecutorStep, Input, source
from marin.basics.stored import FORMAT, read_stored, write_stored
from marin.data.reading.names import reads_by_name
from marin.data.spec import Task
from marin.data.stored.shards import STATS, write_stats
from marin.data.tasks.items import LETTERS, Item
from marin.errors import MarinError

_ITEMS, _PROMPTS = "items.jsonl", "prompts.jsonl"


@dataclass(frozen=True)
class Prompt:
    """Choice i is scored as `continuations[i]` after `shared + openings[i]`. A cloze item has one."""

    shared: str
    openings: list[str]
    continuations: list[str]
    answer: int

    @property
    def solved(self) -> str:
        return self.shared + self.openings[self.answer] + self.continuations[self.answer]


@dataclass(frozen=True)
class ReadTaskConfig:
    files: Input
    shape: str
    format: str | None


@dataclass(frozen=True)
class PromptsConfig:
    items: Input
    examples: Input | None
    shots: int
    letters: bool
    seed: int


@reads_by_name
def store_items(config: ReadTaskConfig, ctx: Context) -> None:
    """Each solved item is stored as a document too, which is what curation and the search for overlap take."""
    from marin.data.stored.documents import write_documents
    from marin.data.tasks.files import items_in

    items = items_in(config.files.files, config.shape, config.format)
    with (ctx.output / _ITEMS).open("wb") as file:
        file.writelines(json.dumps(asdict(item)).encode() + b"\n" for item in items)
    documents = ((item.solved.encode(), float("nan")) for item in items)
    write_stats(ctx.output, write_documents(ctx.output, documents), format=FORMAT)


def read_items(result: Input) -> list[Item]:
    read_stored(result.path / STATS)  # refuses a newer format
    with (result.path / _ITEMS).open("rb") as file:
        return [Item(**{**row, "choices": tuple(row["choices"])}) for row in map(json.loads, file)]


def write_prompts(config: PromptsConfig, ctx: Context) -> None:
    items = read_items(config.items)
    if config.letters and any(len(item.choices) == 1 or item.ending for item in items):
        raise MarinError(f"{config.items.label} is a cloze task, with no choices to give letters to. Remove `letters`.")
    examples = _Examples(read_items(config.examples) if config.examples else items, config)
    with (ctx.output / _PROMPTS).open("wb") as file:
        for item in items:
            before = "".join(_worded(example, config.letters).solved + "\n\n" for example in examples.before(item))
            file.write(json.dumps(asdict(_worded(item, config.letters, before))).encode() + b"\n")
    write_stored(ctx.output / STATS, {"items": len(items), "shots": config.shots})


def read_prompts(result: Input) -> Iterator[Prompt]:
    with (result.path / _PROMPTS).open("rb") as file:
        yield from (Prompt(**json.loads(line)) for line in file)


def _worded(item: Item, letters: bool, before: str = "") -> Prompt:
    count = len(item.choices)
    if letters:
        continuations = [f" {letter}" for letter in LETTERS[:count]]
        return Prompt(f"{before}{item.text}{item.menu}\nAnswer:", [""] * count, continuations, item.answer)
    shared, choices = before + item.lead + item.text + item.cue, [item.gap + choice for choice in item.choices]
    if item.ending:
        return Prompt(shared, choices, [item.ending] * count, item.answer)
    return Prompt(shared, [""] * count, choices, item.answer)


class _Examples:
    """An item's draw depends on the seed, its own text and the set of examples, but on no order of the files."""

    def __init__(self, pool: list[Item], config: PromptsConfig) -> None:
        self._config = config
        # One for each wording, so that a copy of an item cannot give its answer away.
        distinct = {_wording(item): item for item in sorted(pool, key=repr)} if config.shots else {}
        self._all = list(distinct.values())
        self._by_subject: dict[str, list[Item]] = defaultdict(list)
        for item in self._all:
            self._by_subject[item.subject].append(item)

    def before(self, item: Item) -> list[Item]:
        """Of the item's own subject, if there are enough."""
        shots, wording = self._config.shots, _wording(item)
        for pool in (self._by_subject[item.subject], self._all):
            drawn = random.Random(f"{self._config.seed} {wording}").sample(pool, min(shots + 1, len(pool)))
            others = [example for example in drawn if _wording(example) != wording][:shots]
            if len(others) == shots:
                return others
        raise MarinError(
            f"`shots` is {shots}, but {(self._config.examples or self._config.items).label} has only {len(others)} "
            "other items to show before one. Lower it, or name a larger file as `examples`."
        )


def _wording(item: Item) -> str:
    return " ".join(f"{item.text} {item.ending}".casefold().split())


def read_task(name: str, task: Task, url: str | None = None) -> ExecutorStep:
    """A step that stores the items of `task`, or those at `url`, which have its shape."""
    config = ReadTaskConfig(source(url or task.url, pin=task.pin), task.shape, task.format)
    return ExecutorStep(name, store_items, config, version="1")


def prompts(folder: str, task: Task, items: Input) -> ExecutorStep:
    """It needs no model, so a fault in the task shows long before there is one to score."""
    examples = read_task(f"{folder}/examples", task, task.examples).output if task.examples else None
    config = PromptsConfig(items, examples, task.shots, task.letters, task.seed)
    return ExecutorStep(f"{folder}/prompts", write_prompts, config, version="1")
