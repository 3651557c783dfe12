"""Reading a task's files, and telling them from files of documents."""

import contextlib
import csv
import itertools
import re
from collections.abc import Generator, Iterator
from typing import Any

import pyarrow.parquet as pq
from upath import UPath

from marin.data.reading.formats import READERS, BadRecord, Request
from marin.data.reading.names import format_of, without_litter
from marin.data.reading.streams import CHUNK_BYTES, as_text, open_bytes
from marin.data.spec import AUTO, MEGABYTE, TASK_FORMATS
from marin.data.tasks.items import SHAPES, BadItemError, Item, fields_of, shape_of
from marin.errors import MarinError
from marin.executor.store.sources import local_files

MAX_ITEMS = 1_000_000
MAX_RECORD_BYTES = 16 * MEGABYTE
_RECORDS_TO_LOOK_AT = 20


def items_in(files: list[UPath], shape: str, file_format: str | None) -> list[Item]:
    """With `AUTO`, the first item decides the shape of all."""
    items: list[Item] = []
    for file in without_litter(files):
        for place, record in _records(file, file_format):
            try:
                if isinstance(record, BadRecord):
                    raise BadItemError(record.problem.partition(" (the source's")[0])
                if not isinstance(record, dict):
                    raise BadItemError('it is not an object such as {"question": ..., "choices": [...], "answer": 0}')
                shape = _shape_of(record) if shape == AUTO else shape
                items.append(SHAPES[shape](record))
                if (len(items[0].choices) == 1) != (len(items[-1].choices) == 1):
                    raise BadItemError("items with choices and items without are mixed. Make two tasks of them")
            except BadItemError as error:
                raise MarinError(f"{file}, {place}: {error}.") from None
            if len(items) > MAX_ITEMS:
                raise MarinError(f"{file}: a task has at most {MAX_ITEMS:,} items. Split it into several.")
    if not items:
        raise MarinError(f"{files[0]}: the task is empty, with no item in it. Check its `url`.")
    if len(items) > 1 and all(map(_names_an_unseen_choice, items)):
        raise MarinError(
            f"{files[0]}: every answer is a letter, but no item has choices. List them in a field named `choices`."
        )
    return items


def _names_an_unseen_choice(item: Item) -> bool:
    """Such an item would pass for cloze, and the model would be scored on a letter that means nothing to it."""
    is_letter = len(item.choices) == 1 and re.fullmatch("[A-J]", item.choices[0])
    return bool(is_letter and item.cue and not re.search(r"\bB\b", item.text, re.I))


def holds_task(url: str, file_format: str | None) -> bool:
    """Whether the first record of local files is an item. Faults in them are left to the step that reads them."""
    with contextlib.suppress(MarinError, OSError):
        for file in without_litter(local_files(url)):
            if (file_format or format_of(str(file))) == "csv":
                return _is_table_of_questions(file)
            with contextlib.closing(_records(file, file_format)) as records:
                for _, record in itertools.islice(records, _RECORDS_TO_LOOK_AT):
                    if isinstance(record, dict):
                        return "text" not in record and shape_of(record) is not None
    return False


def _is_table_of_questions(file: UPath) -> bool:
    """As MMLU was first published: no header, and in each row a question, four choices and a letter."""
    with open_bytes(file, str(file)) as stream, contextlib.suppress(csv.Error):
        row = next(csv.reader(as_text(stream, "", CHUNK_BYTES)), [])
        return len(row) == 6 and row[-1] in ("A", "B", "C", "D") and "text" not in row
    return False


def _shape_of(record: dict[str, Any]) -> str:
    if shape := shape_of(record):
        return shape
    raise BadItemError(
        f"its fields ({fields_of(record)}) are not those of a known task. Rename them, as to `question`, `choices` "
        "and `answer`, or to `context` and `target`. To predict the last word of each `text`, set `task: lambada`"
    )


def _records(file: UPath, file_format: str | None) -> Generator[tuple[str, Any]]:
    file_format = file_format or format_of(str(file))
    if file_format not in TASK_FORMATS:
        raise MarinError(
            f"{file} is {file_format}, and a task must be JSON Lines or Parquet. Use the data set's Parquet files, "
            'or write each item as a line such as {"question": "...", "choices": ["...", "..."], "answer": "B"}.'
        )
    with open_bytes(file, str(file)) as stream:
        unit, fields = ("row", pq.read_schema(stream).names) if file_format == "parquet" else ("line", ["text"])
        records: Iterator[tuple[int, Any]] = READERS[file_format](stream, Request(tuple(fields), MAX_RECORD_BYTES))
        yield from ((f"{unit} {number}", record) for number, record in records)
