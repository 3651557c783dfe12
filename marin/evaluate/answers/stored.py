"""The files that hold what the models wrote: first as it came, and then with each answer's score."""

from __future__ import annotations

import itertools
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin import Input, MarinError
from marin.evaluate.scores import read_scores
from marin.executor.upkeep.named import Prefix, Result, result_file

if TYPE_CHECKING:
    from upath import UPath

TEXTS_FILE = "texts.jsonl"
# The answers step has numbered parts for each pair of a model and a task. The last one has this name in place of a
# number, and holds the model's likelihood of the right answers.
SOLUTIONS = "solutions"


@dataclass(frozen=True)
class Texts:
    """What a model wrote for one item: a text for each sample, and why each ended."""

    prompt: str
    chat: bool
    truncated: bool
    texts: list[str]
    finishes: list[str]


@dataclass(frozen=True, kw_only=True)
class Answer:
    """One answer to a generative task. Items and samples count from 0.

    The model wrote `text` after `prompt`, and the extractor found `answer` in it, or None. `finish` says why the text
    ends: at a `stop` string, at the `end` of the document or the turn, or at the most `length` that it may have.
    """

    item: int
    sample: int
    score: float
    answer: str | None
    references: list[str]
    text: str
    finish: str
    prompt: str


def write_lines(file: UPath, rows: Iterable[Texts | Answer]) -> None:
    with file.open("wb") as stream:
        for row in rows:
            stream.write(json.dumps(vars(row), ensure_ascii=False).encode(errors="backslashreplace") + b"\n")


def _read_lines(file: UPath) -> Iterator[dict[str, Any]]:
    with file.open("rb") as stream:
        yield from map(json.loads, stream)


def read_texts(result: Input, pair: str) -> Iterator[Texts]:
    """What the answers step stored for a pair of a model and a task, in the order of the items."""
    parts = result.parts
    for name in itertools.takewhile(parts.__contains__, (f"{pair}.{number}" for number in itertools.count())):
        yield from (Texts(**row) for row in _read_lines(parts[name] / TEXTS_FILE))


def answers_file(pair: str) -> str:
    return f"answers/{pair}.jsonl"


def pair_name(number: int, name: str) -> str:
    """What files and parts call a pair of a model and a set. Models count from 1."""
    return f"model{number}-{name}"


def read_answers(result: Result, model: str, task: str, *, prefix: Prefix = None) -> list[Answer]:
    """Every answer that the model of this label gave to a generative task, in the result of an evaluate step."""
    scores = read_scores(result, prefix=prefix)
    if model not in scores:
        raise MarinError(f"No model has the label {model!r}. The labels are: {', '.join(scores)}.")
    generative = [name for name, score in scores[model].tasks.items() if score.written]
    if task not in generative:
        raise MarinError(f"No generative task is named {task!r}. There are: {', '.join(generative) or 'none'}.")
    file = result_file(result, answers_file(pair_name(list(scores).index(model) + 1, task)), prefix)
    return [Answer(**row) for row in _read_lines(file)]
