"""Taking text, choices and answers from a record's fields, with a clear error for each thing that can be wrong."""

from collections.abc import Collection
from typing import Any

from marin.basics.text import without_lone_surrogates
from marin.data.tasks.items import LETTERS, BadItemError, Record

INDEX, LETTER, TEXT = READINGS = ("index", "letter", "text")
_HIDDEN = "Published test splits hide their answers: use the validation split"


def value_of(record: Record, name: str) -> Any:
    if name not in record:
        raise BadItemError(f"it has no field {name!r}. Its fields are: {fields_of(record)}")
    return record[name]


def fields_of(record: Record) -> str:
    return ", ".join(repr(name[:40]) for name in list(record)[:50]) or "none"


def shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:40]


def exact_text(record: Record, name: str, *, may_be_blank: bool = False) -> str:
    """A field's text with its spacing untouched."""
    value = value_of(record, name)
    if not isinstance(value, str) or not (may_be_blank or value.strip()):
        raise BadItemError(f"its {name!r} is {shown(value)}, and must be some text")
    return without_lone_surrogates(value)


def text_of(record: Record, name: str) -> str:
    return exact_text(record, name).replace("\r\n", "\n")


def spelt(value: Any, *, strip: bool = True) -> str:
    """Text, or a number that was saved without its quotes."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadItemError(f"it has {shown(value)} where text or a number belongs")
    return str(value).strip() if strip else str(value)


def exact_choices(given: Any, name: str) -> tuple[str, ...]:
    """The choices with their spacing untouched. Some published sets have a blank one, so that is allowed."""
    if not isinstance(given, list) or not 2 <= len(given) <= len(LETTERS):
        raise BadItemError(f"its {name!r} are {shown(given)}, and must be a list of 2 to {len(LETTERS)}")
    return tuple(without_lone_surrogates(spelt(choice, strip=False)) for choice in given)


def choices_of(given: Any, name: str) -> tuple[str, ...]:
    places = {f"{name}[{index}]": choice.strip() for index, choice in enumerate(exact_choices(given, name))}
    return tuple(text_of(places, place) for place in places)


def answer_of(record: Record, name: str) -> Any:
    value = record.get(name)
    if value is None or value == "":
        lack = f"its {name!r} is empty" if name in record else f"it has no field {name!r}, only {fields_of(record)}"
        raise BadItemError(f"{lack}. {_HIDDEN}")
    return value


def answer_field(record: Record, usual: str) -> str:
    """The name of the field with the answer: `answer`, or `label` in the sets that leave `answer` out or null."""
    return "label" if record.get(usual) is None and record.get("label") is not None else usual


def numbered_answer(record: Record, name: str, count: int, *, first: int = 0) -> int:
    """The right choice, in a set that is known to number its `count` choices from `first`."""
    value = answer_of(record, name)
    numbers = [str(first + index) for index in range(count)]
    if (number := _whole(value)) not in numbers:
        hidden = f". {_HIDDEN}" if number == "-1" else ""
        raise BadItemError(f"its {name!r} is {shown(value)}, and must be {_either(numbers)}{hidden}")
    return numbers.index(number)


def labelled_choices(record: Record, question: Record) -> tuple[Any, int]:
    """The choices and the right one's index, where each has a label that `answerKey` may name.

    The hub has `choices` as two columns, `text` and `label`. AI2's own files have a row for each choice.
    """
    given = value_of(question, "choices")
    if isinstance(given, list) and all(isinstance(row, dict) for row in given):
        given = {name: [value_of(row, name) for row in given] for name in ("text", "label")}
    if not isinstance(given, dict):
        raise BadItemError("its 'choices' have no `text` and `label`")
    count, labels = len(exact_choices(value_of(given, "text"), "choices")), value_of(given, "label")
    labels = [spelt(label).upper() for label in labels] if isinstance(labels, list) else []
    if len(set(labels)) != len(labels) or len(labels) != count:
        raise BadItemError(f"its {count} choices do not each have a label of their own")
    key = spelt(answer_of(record, "answerKey")).upper()
    if key not in labels:
        raise BadItemError(f"its 'answerKey' is {key[:40]!r}, but its choices are labelled {', '.join(labels)[:80]}")
    return given["text"], labels.index(key)


def readings_of(record: Record, name: str, choices: list, allowed: Collection[str] = READINGS) -> dict[str, int]:
    """The choice that an answer names when it is read as an index from 0, as a letter, and as a choice's text."""
    value = answer_of(record, name)
    word, texts = _whole(value), [spelt(choice) for choice in choices]
    letters, indices = list(LETTERS[: len(choices)]), [str(index) for index in range(len(choices))]
    found = {}
    if isinstance(value, str) and word in texts:
        found[TEXT] = texts.index(word)
    elif value in choices:  # a number among numbers
        found[TEXT] = choices.index(value)
    elif word in texts and INDEX not in allowed:  # beside choices in quotes, a bare number is otherwise an index
        found[TEXT] = texts.index(word)
    if word in indices:
        found[INDEX] = int(word)
    if word in letters or (word.upper() in letters and (TEXT not in found or TEXT not in allowed)):
        found[LETTER] = letters.index(word.upper())
    if found := {reading: index for reading, index in found.items() if reading in allowed}:
        return found
    forms = {
        INDEX: f"an index from 0 to {indices[-1]}",
        LETTER: f"a letter from A to {letters[-1]}",
        TEXT: "the text of a choice",
    }
    raise BadItemError(f"its {name!r} is {shown(value)}, and must be {_either([forms[form] for form in allowed])}")


def _whole(value: Any) -> str:
    """A value as text, with 1.0 spelt as 1. A table saves whole numbers so in a column that has gaps."""
    return spelt(int(value) if isinstance(value, float) and value.is_integer() else value)


def _either(words: list[str]) -> str:
    return " or ".join(filter(None, (", ".join(words[:-1]), words[-1])))
