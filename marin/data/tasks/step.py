"""The steps that store a task's items, and that word them as prompts with solved examples before them."""

import dataclasses
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from marin import Context, ExecutorStep, Input, added, source
from marin.basics.formatting import printable
from marin.basics.stored import FORMAT, read_stored, write_stored
from marin.data.reading.names import reads_by_name
from marin.data.reading.step_files import split_pattern, written_files
from marin.data.spec import Task
from marin.data.stored.shards import STATS, write_stats
from marin.data.tasks.examples import Examples
from marin.data.tasks.generation import Generation, Judging, Writing, settled
from marin.data.tasks.items import LETTERS, Item
from marin.data.tasks.references import check_references
from marin.data.tasks.shapes import AUTO, HARNESS, SHAPES
from marin.data.tasks.template import Template
from marin.errors import MarinError
from marin.executor.planning.corrections import corrected

_ITEMS, PROMPTS_FILE = "items.jsonl", "prompts.jsonl"
# These are stored only where they are set, so a task that does not use them has the same files in every release.
_OPTIONAL = ("passage", "heading", "lettered", "also_right", "characters", "references", "record", "turns")
SHOWN_CHARACTERS = 4000


@dataclass(frozen=True)
class Prompt:
    """Choice i is scored as `continuations[i]` after `shared + openings[i]`. A cloze item has one choice."""

    shared: str
    openings: list[str]
    continuations: list[str]
    answer: int
    also_right: list[int] = dataclasses.field(default_factory=list)
    characters: list[int] | None = None  # each choice's length, where the harness counts a space at its start
    # Only a generative task's prompts have these. The model writes on after `shared`, and the one choice is a solution.
    references: list[str] = dataclasses.field(default_factory=list)  # the answers that count as right
    record: str = ""  # as JSON
    turns: list[str] = dataclasses.field(default_factory=list)  # `shared` as a chat: a user's turn, a reply, and so on

    def length(self, choice: int) -> int:
        """What a choice's log-likelihood is divided by, for the normalised accuracy."""
        return max(1, self.characters[choice] if self.characters else len(self.continuations[choice].lstrip()))

    @property
    def shown(self) -> tuple[str, str]:
        """For people to check: what comes before the right answer, without the middle if it is long, and the answer."""
        return shortened(self.shared + self.openings[self.answer]), shortened(self.continuations[self.answer])


@dataclass(frozen=True)
class ReadTaskConfig:
    files: Input
    shape: str
    format: str | None
    template: Template | None = added(None)
    encoding: str | None = added(None)
    generative: bool = added(False)
    pattern: str | None = added(None)  # chooses among the files that a step wrote


@dataclass(frozen=True)
class PromptsConfig:
    items: Input
    examples: Input | None
    shots: int
    letters: bool
    seed: int
    writing: Writing | None = added(None)
    judging: Judging | None = added(None)


@reads_by_name
@corrected(
    "declared-tasks",
    "a task's blanks, answers, passages and spaces were guessed",
    affects=lambda stored: stored.config.shape in (AUTO, "cloze", "mmlu", "hellaswag"),
)
def store_items(config: ReadTaskConfig, ctx: Context) -> None:
    """Store a task's items. Each is also stored solved, as a document, for curation and the search for overlap."""
    from marin.data.stored.documents import write_documents
    from marin.data.tasks.files import items_in

    files = config.files.files if config.files.url else written_files(config.files, config.pattern)
    declared = config.template or config.shape
    shape, items = items_in(files, declared, config.format, config.encoding, ctx.warn, generative=config.generative)
    with (ctx.output / _ITEMS).open("wb") as file:
        file.writelines(map(_line, items))
    documents = ((item.solved.encode(), float("nan")) for item in items)
    write_stats(ctx.output, write_documents(ctx.output, documents), format=FORMAT, shape=shape)
    log_first(shape, _worded(items[0], shape, letters=False, before=items[0].heading), "item")


def read_items(result: Input) -> list[Item]:
    read_stored(result.path / STATS)  # refuses a newer format
    with (result.path / _ITEMS).open("rb") as file:
        return [Item(**json.loads(line, object_hook=_with_tuples)) for line in file]


def _with_tuples(row: dict[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in row.items()}


def write_prompts(config: PromptsConfig, ctx: Context) -> None:
    items, shape = read_items(config.items), read_shape(config.items)
    if config.letters and any(len(item.choices) == 1 or item.ending for item in items):
        raise MarinError(f"{config.items.label} is a cloze task, with no choices to give letters to. Remove `letters`.")
    if config.examples and (other := read_shape(config.examples)) and shape not in (None, other):
        ctx.warn(f"The items have the shape {shape}, and their examples {other}. Name one shape as `task`.")
    pool = read_items(config.examples) if config.examples else items
    draw = SHAPES[shape].draw if shape in SHAPES else "own"
    examples = Examples(pool, draw, config.shots, config.seed, (config.examples or config.items).label)
    if config.writing and config.judging:
        alone = [_to_write(item, [], shape, config) for item in items]
        solved = [(prompt.shared, prompt.continuations[0], prompt.references) for prompt in alone]
        check_references(solved, config.writing, config.judging, config.items.label, ctx.warn)
    with (ctx.output / PROMPTS_FILE).open("wb") as file:
        for item in items:
            if config.writing:
                prompt = _to_write(item, examples.before(item), shape, config)
            else:
                before = "".join(_as_example(example, shape, config.letters) for example in examples.before(item))
                prompt = _worded(item, shape, config.letters, item.heading + before)
            file.write(_line(prompt))
            if item is items[0]:
                log_first(shape, prompt, "prompt")
    write_stored(ctx.output / STATS, {"items": len(items), "shots": config.shots, "shape": shape})


def read_prompts(result: Input) -> Iterator[Prompt]:
    with (result.path / PROMPTS_FILE).open("rb") as file:
        yield from (Prompt(**json.loads(line)) for line in file)


def read_shape(result: Input) -> str | None:
    """The shape that a task's items or prompts were read in. The first release did not record it."""
    return read_stored(result.path / STATS).get("shape")


def _worded(item: Item, shape: str | None, letters: bool, before: str = "") -> Prompt:
    count, also_right = len(item.choices), list(item.also_right)
    asked = f"{item.asked}{item.menu}\nAnswer:" if letters else item.lead + item.text + item.cue
    choices = (
        [f" {letter}" for letter in LETTERS[:count]]
        if letters or item.lettered
        else [item.gap + choice for choice in item.choices]
    )
    if item.ending:
        return Prompt(before + asked, choices, [item.ending] * count, item.answer)
    has_own_spaces = (shape or "").startswith(HARNESS) and any(choice[1:2].isspace() for choice in choices)
    characters = [len(choice) - 1 for choice in choices] if has_own_spaces else None
    return Prompt(before + asked, [""] * count, choices, item.answer, also_right, characters)


def _to_write(item: Item, examples: list[Item], shape: str | None, config: PromptsConfig) -> Prompt:
    """A generative task's prompt. If the item has choices, the model is to write the right one, or its letter."""
    before = item.heading + "".join(_as_example(example, shape, config.letters) for example in examples)
    worded = [_worded(each, shape, config.letters) for each in (*examples, item)]
    own, solution = worded[-1], worded[-1].continuations[item.answer]
    # A line's end before the answer belongs to the prompt. A space belongs to the answer's first token.
    line_end = item.gap.rstrip(" ") if item.gap.isspace() and solution.startswith(item.gap) else ""
    right = (own.continuations[choice].strip() for choice in (item.answer, *item.also_right))
    turns = []
    if config.writing and config.writing.chat:
        turns = [text for each in worded for text in (each.shared, each.continuations[each.answer].strip())][:-1]
        turns[0] = item.heading + turns[0]
    return Prompt(
        before + own.shared + line_end,
        [""],
        [solution.removeprefix(line_end)],
        answer=0,
        references=list(item.references or filter(None, right)),
        record=item.record,
        turns=turns,
    )


def _as_example(item: Item, shape: str | None, letters: bool) -> str:
    prompt = _worded(item, shape, letters)
    # The harness puts a space before every example's answer, and LAMBADA's answers start with one already.
    gap = " " if (shape or "").startswith(f"{HARNESS}lambada") else ""
    return f"{prompt.shared}{prompt.openings[item.answer]}{gap}{prompt.continuations[item.answer]}\n\n"


def _line(value: Item | Prompt) -> bytes:
    row: dict[str, Any] = {
        key: x for key, x in vars(value).items() if key != "readings" and (x or key not in _OPTIONAL)
    }
    return json.dumps(row).encode() + b"\n"


def shortened(text: str) -> str:
    half = SHOWN_CHARACTERS // 2
    return text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"


def log_first(shape: str | None, prompt: Prompt, what: str) -> None:
    """Shows in a step's log how the task is asked. `what` names the prompt, as in "prompt of piqa"."""
    asked, answer = prompt.shown
    print(f"The task's shape is {shape or 'not recorded'}. Its first {what}:\n{printable(asked)}")
    print(f"The right answer: {answer!r}")


def read_task(name: str, task: Task, url: str | os.PathLike[str] | Input | None = None) -> ExecutorStep:
    """A step that stores the items of `task`, or those at `url`, which have its shape."""
    template = Template.of(task.template) if task.template else None
    given = url or task.url
    files, pattern = split_pattern(given if isinstance(given, Input) else source(given, pin=task.pin))
    generative = task.generate is not None
    config = ReadTaskConfig(files, task.shape, task.format, template, task.encoding, generative, pattern)
    return ExecutorStep(name, store_items, config, version="1")


def generation_of(task: Task) -> tuple[Writing | None, Judging | None]:
    """How a task's answers are written and judged, if it is generative."""
    return (None, None) if task.generate is None else settled(Generation.of(task.generate), task.shape)


def prompts(folder: str, task: Task, items: Input) -> ExecutorStep:
    """A step that words `items` as prompts. It needs no model, so a fault shows long before there is one to score."""
    examples = read_task(f"{folder}/examples", task, task.examples).output if task.examples else None
    config = PromptsConfig(items, examples, task.shots, task.letters, task.seed, *generation_of(task))
    return ExecutorStep(f"{folder}/prompts", write_prompts, config, version="1")
