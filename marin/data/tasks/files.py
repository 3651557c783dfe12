"""Reading a task's files, and telling them from files of documents."""

import contextlib
import dataclasses
import itertools
import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from upath import UPath

from marin.basics.delimited import find_layout
from marin.data.reading.formats import BadRecord, Request, informed, records_in
from marin.data.reading.names import TASK_FORMATS, data_files
from marin.data.reading.streams import FileContent, open_content
from marin.data.tasks.fields import READINGS
from marin.data.tasks.items import BadItemError, Item, Record
from marin.data.tasks.shapes import (
    AUTO,
    SHAPES,
    TEMPLATE,
    WORKED,
    Shape,
    decide_shape,
    shape_of,
    unused_text,
    worked_solution,
)
from marin.data.tasks.template import Template, TemplateReader
from marin.errors import MarinError
from marin.executor.store.sources import local_files

MAX_ITEMS = 1_000_000
MAX_RECORD_BYTES = 16_000_000
_RECORDS_TO_LOOK_AT = 20
_MOST_WARNINGS = 3


def items_in(
    files: list[UPath],
    declared: str | Template,
    file_format: str | None,
    encoding: str | None,
    warn: Callable[[str], None],
    *,
    generative: bool = False,
) -> tuple[str, list[Item]]:
    """The name of the task's shape, and its items. With `AUTO`, the first record decides the shape of all."""
    shape = None if declared == AUTO else _declared_shape(declared, generative)
    items: list[Item] = []
    unclear: dict[int, str] = {}  # the items whose answer could name either of two choices, and where they are
    doubts: dict[str, str] = {}
    for file in data_files(files, file_format)[0]:
        for place, record in _records(file, file_format, encoding):
            try:
                if isinstance(record, BadRecord):
                    raise BadItemError(record.problem.partition(" (the source's")[0])
                if not isinstance(record, dict):
                    raise BadItemError('it is not an object such as {"question": ..., "choices": [...], "answer": 0}')
                shape = shape or decide_shape(record)
                item = shape.read(record)
                items.append(_for_writing(item, record) if generative else item)
                for fault, remedy in _doubts(record, item, shape, generative):
                    if declared == AUTO:
                        raise BadItemError(f"{fault}. {remedy}")
                    doubts.setdefault(fault, f"{file}, {place}: {fault}.")
                if (len(items[0].choices) == 1) != (len(item.choices) == 1):
                    raise BadItemError("items with choices and items without are mixed. Make two tasks of them")
            except BadItemError as error:
                raise MarinError(f"{file}, {place}: {error}.") from None
            if len(set(item.readings.values())) > 1:
                unclear[len(items) - 1] = f"{file}, {place}"
            if len(items) > MAX_ITEMS:
                raise MarinError(f"{file}: a task has at most {MAX_ITEMS:,} items. Split it into several.")
    if shape is None or not items:
        raise MarinError(f"{files[0]}: the task is empty, with no item in it. Check its `url`.")
    if len(items) > 1 and shape.name != TEMPLATE and all(map(_names_an_unseen_choice, items)):
        raise MarinError(
            f"{files[0]}: every answer is a letter, but no item has choices. List them in a field named `choices`."
        )
    for doubt in itertools.islice(doubts.values(), _MOST_WARNINGS):
        warn(doubt)
    return shape.name, _with_answers(items, unclear)


def _declared_shape(declared: str | Template, generative: bool) -> Shape:
    if isinstance(declared, str):
        return SHAPES[declared]
    # Whoever writes a template has chosen which fields to show.
    return Shape(TEMPLATE, TemplateReader(declared, generative=generative), dict.keys)


def _for_writing(item: Item, record: Record) -> Item:
    """The item with its record. A value that JSON lacks, such as a date in Parquet, is kept as its text."""
    if item.ending:
        raise BadItemError("its choices fill a blank, so there is no answer to write. Remove `generate`")
    return dataclasses.replace(item, record=json.dumps(record, default=str, sort_keys=True))


def _doubts(record: Record, item: Item, shape: Shape, generative: bool) -> Iterator[tuple[str, str]]:
    """Signs that the shape does not suit the record, each with its remedy. `auto` refuses, and a named shape warns."""
    if generative:
        record = {name: value for name, value in record.items() if name != "solution"}
    elif shape.name == "cloze" and (name := worked_solution(record, item)):
        remedy = "Have the model write its answers, with `generate: {metric: number}` or `task: harness:gsm8k`"
        yield f"its {name!r} is {WORKED}", remedy
    if shape.name != TEMPLATE and (unused := unused_text(record, shape)):
        remedy = f"Show that text with a `template`, or leave it out on purpose with `task: {shape.name}`"
        yield f"the model would not see its {', '.join(repr(name[:40]) for name in unused[:10])}", remedy


def _with_answers(items: list[Item], unclear: dict[int, str]) -> list[Item]:
    """Settle each item's right choice.

    An answer such as "A" may be the first choice's letter and another's text. It is read in the way that fits all the
    task's answers.
    """
    common = set(READINGS).intersection(*(item.readings for item in items)) if unclear else set()
    for number, item in enumerate(items):
        meant = {index for way, index in item.readings.items() if way in common or number not in unclear}
        if number in unclear and len(meant) != 1:
            ways = " and ".join(f"the {way} of {item.choices[index][:40]!r}" for way, index in item.readings.items())
            raise MarinError(
                f"{unclear[number]}: its answer is both {ways}, and the other items do not settle which is meant. "
                f"Say so in a `template`, with `answer_is: {' or '.join(item.readings)}`."
            )
        if meant:
            items[number] = dataclasses.replace(item, answer=meant.pop(), readings={})
    return items


def _names_an_unseen_choice(item: Item) -> bool:
    """Whether an item without choices has a letter as its answer, which suggests that its choices were missed.

    It would pass for a cloze item, and the model would be scored on a letter that means nothing to it.
    """
    is_letter = len(item.choices) == 1 and re.fullmatch("[A-J]", item.choices[0])
    return bool(is_letter and item.cue and not re.search(r"\bB\b", item.text, re.I))


def holds_task(url: str, file_format: str | None, encoding: str | None) -> bool:
    """Whether the first record of local files is an item. Faults in them are left to the step that reads them."""
    with contextlib.suppress(MarinError, OSError):
        for file in data_files(local_files(url), file_format)[0]:
            with open_content(file, str(file), file_format, encoding) as content:
                if content.format == "csv":
                    return _is_table_of_questions(content)
                for _, record in itertools.islice(_task_records(content, file), _RECORDS_TO_LOOK_AT):
                    if isinstance(record, dict):
                        return "text" not in record and shape_of(record) is not None
    return False


def _is_table_of_questions(content: FileContent) -> bool:
    """Whether it is like MMLU's original tables: no header, and rows of a question, four choices and a letter."""
    layout = find_layout(content.start(1 << 18), is_tsv=False, header_within=1)
    row = layout.header if layout else ()
    return len(row) == 6 and row[-1] in ("A", "B", "C", "D") and "text" not in row


def _records(file: UPath, file_format: str | None, encoding: str | None) -> Iterator[tuple[str, Any]]:
    with open_content(file, str(file), file_format, encoding) as content:
        print(f"{file} is {content}.")
        unit = "row" if content.format == "parquet" else "line"
        yield from ((f"{unit} {number}", record) for number, record in _task_records(content, file))


def _task_records(content: FileContent, file: UPath) -> Iterator[tuple[int, Any]]:
    if content.format not in (None, *TASK_FORMATS):
        raise MarinError(
            f"{file} is {content.format}, and a task must be JSON Lines or Parquet. Use the data set's Parquet files, "
            'or write each item as a line such as {"question": "...", "choices": ["...", "..."], "answer": "B"}.'
        )
    request = Request(() if content.format == "parquet" else ("text",), MAX_RECORD_BYTES)
    return records_in(content, informed(request, content, str(file)))
