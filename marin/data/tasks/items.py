"""The items of multiple-choice and cloze tasks, from records in the shapes that they are published in."""

import itertools
import re
import string
import unicodedata
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

LETTERS = string.ascii_uppercase

_BLANK = re.compile(r"_{3,}|(?<!\w)__?(?!\w)|\[MASK\]|<mask>|\[BLANK\]")
_WIKIHOW_TAG = re.compile(r"\[[^\[\]\n]*\]")
_STEMS, _TARGETS = ("context", "sentence", "question", "prompt", "text"), ("target", "answer", "continuation")
_PASSAGES = ("context", "passage", "article", "paragraph", "story")

type Record = dict[str, Any]


class BadItemError(Exception):
    """Its text completes "FILE, line N: "."""


@dataclass(frozen=True)
class Item:
    """With its right choice an item reads: lead, text, cue, gap, choice, ending. A cloze item has one choice.

    Where there is an `ending`, it is the ending that is scored, after each choice.
    """

    text: str
    choices: tuple[str, ...]
    answer: int = 0
    lead: str = ""
    cue: str = ""
    gap: str = " "
    ending: str = ""
    subject: str = ""

    @property
    def solved(self) -> str:
        """The item's own words, without those of the prompt's template."""
        return self.text + self.gap + self.choices[self.answer] + self.ending

    @property
    def menu(self) -> str:
        return "".join(f"\n{letter}. {choice}" for letter, choice in zip(LETTERS, self.choices, strict=False))


def shape_of(record: Record) -> str | None:
    """The shape that a record's fields point to. Plain text could be a document, so it points to none."""
    fields = record.keys()
    if "endings" in fields and fields & {"ctx", "ctx_a"}:
        return "hellaswag"
    if {"sentence", "option1", "option2"} <= fields:
        return "winogrande"
    if "question" in fields:
        if "answerKey" in fields or isinstance(record["question"], dict) or isinstance(record.get("choices"), dict):
            return "arc"
        if "choices" in fields:
            return "mmlu"
    if {"A", "B"} <= fields and fields & {"question", "input"} and fields & {"answer", "target"}:
        return "mmlu"
    if fields & set(_STEMS) and fields & set(_TARGETS) and not {"context", "question"} <= fields:
        return "cloze"
    return None


def _hellaswag(record: Record) -> Item:
    text = _text(record, "ctx") if "ctx_a" not in record else _text(record, "ctx_a")
    if "ctx_a" in record:  # as the usual harness has it, with a capital after the first sentence
        text += " " + str(record.get("ctx_b") or "").capitalize()
    endings = _choices(_field(record, "endings"), "endings")
    activity = record.get("activity_label")
    lead = f"{activity}: " if activity else ""
    return Item(_untagged(text), tuple(map(_untagged, endings)), _position(record, "label", endings), lead)


def _untagged(text: str) -> str:
    """The items from wikiHow keep its markup, such as [header] and [step]."""
    return re.sub(" +", " ", _WIKIHOW_TAG.sub("", text.replace(" [title]", ". "))).strip() or text


def _arc(record: Record) -> Item:
    """The hub has `choices` as columns beside the question. AI2 has them as rows inside it."""
    nested = isinstance(record.get("question"), dict)
    question = record["question"] if nested else record
    given = _field(question, "choices")
    if isinstance(given, list) and all(isinstance(row, dict) for row in given):
        given = {name: [_field(row, name) for row in given] for name in ("text", "label")}
    if not isinstance(given, dict):
        raise BadItemError("its 'choices' have no `text` and `label`")
    choices, labels = _choices(_field(given, "text"), "choices"), _field(given, "label")
    labels = [_spelt(label).upper() for label in labels] if isinstance(labels, list) else []
    if len(set(labels)) != len(labels) or len(labels) != len(choices):
        raise BadItemError(f"its {len(choices)} choices do not each have a label of their own")
    key = _spelt(_answer(record, "answerKey")).upper()
    if key not in labels:
        raise BadItemError(f"its 'answerKey' is {key[:40]!r}, but its choices are labelled {', '.join(labels)[:80]}")
    return _question(_text(question, "stem" if nested else "question"), choices, labels.index(key), record)


def _mmlu(record: Record) -> Item:
    if "choices" not in record and "A" in record:  # a column for each choice, as in the original tables
        columns = [record[letter] for letter in itertools.takewhile(record.__contains__, LETTERS)]
        others = {"question": record.get("input"), "answer": record.get("target")}
        record = others | record | {"choices": columns}
    choices = _choices(_field(record, "choices"), "choices")
    answer = "label" if "answer" not in record and "label" in record else "answer"
    return _question(_text(record, "question"), choices, _position(record, answer, choices), record)


def _question(text: str, choices: tuple[str, ...], answer: int, record: Record) -> Item:
    if passage := next((name for name in _PASSAGES if record.get(name)), None):
        raise BadItemError(f"the model would not see its {passage!r}. Start the question with it, or drop it")
    return Item(text.strip(), choices, answer, "Question: ", "\nAnswer:", subject=str(record.get("subject") or ""))


def _winogrande(record: Record) -> Item:
    text, gap, ending = _around_blank(_text(record, "sentence"), "sentence", re.compile("_+"))
    if not ending.strip():
        raise BadItemError("nothing follows the blank in its 'sentence'")
    answer = _spelt(_answer(record, "answer"))
    if answer not in ("1", "2"):
        raise BadItemError(f"its 'answer' is {answer[:40]!r}, and must be 1 or 2")
    options = _choices([_field(record, "option1"), _field(record, "option2")], "options")
    return Item(text, options, int(answer) - 1, gap=gap, ending=ending)


def _cloze(record: Record) -> Item:
    stem, target = (next((name for name in names if name in record), names[0]) for names in (_STEMS, _TARGETS))
    if stem != "question" and record.get("question"):
        raise BadItemError(f"the model would not see both its {stem!r} and its 'question'. Join them in one field")
    given, rest = _text(record, stem), ""
    # A context is to be continued as it stands: code and forms hold underscores that are no blank.
    has_blank = stem not in ("context", "prompt") and _BLANK.search(given)
    if listed := next((name for name in ("choices", "options") if record.get(name) is not None), None):
        choices = _choices(record[listed], listed)
        answer, space = _position(record, target, choices), ""
    else:
        wanted = _text({target: _spelt(_answer(record, target), strip=False)}, target)
        choices, answer, space = (wanted.strip(),), 0, wanted[: len(wanted) - len(wanted.lstrip())]
    if has_blank:
        text, gap, rest = _around_blank(given, stem)
        if not text and not listed:
            raise BadItemError(f"its {stem!r} starts with the blank, so nothing comes before it. Give it `choices`")
    elif stem == "question":
        return _question(given, choices, answer, record)
    else:
        text = given.rstrip()
        gap = given[len(text) :] or space or ("" if unicodedata.east_asian_width(text[-1]) in "WF" else " ")
    return Item(text, tuple(choice + rest for choice in choices) if listed else choices, answer, gap=gap)


def _lambada(record: Record) -> Item:
    whole = _text(record, "text").strip()
    text, *last = whole.rsplit(maxsplit=1)
    if not last:
        raise BadItemError("its 'text' is one word, so nothing comes before the last")
    return Item(text, (last[0],), gap=whole[len(text) : -len(last[0])])


def _around_blank(sentence: str, name: str, blank: re.Pattern[str] = _BLANK) -> tuple[str, str, str]:
    """What comes before the blank, the space between, and what follows it."""
    before, *after = blank.split(sentence.strip())
    if len(after) != 1:
        raise BadItemError(f"its {name!r} has {len(after)} blanks, and must have one, written as _")
    return before.rstrip(), before[len(before.rstrip()) :], after[0]


def _field(record: Record, name: str) -> Any:
    if name not in record:
        raise BadItemError(f"it has no field {name!r}. Its fields are: {fields_of(record)}")
    return record[name]


def fields_of(record: Record) -> str:
    return ", ".join(repr(name[:40]) for name in list(record)[:50]) or "none"


def _text(record: Record, name: str) -> str:
    value = _field(record, name)
    if not isinstance(value, str) or not value.strip():
        raise BadItemError(f"its {name!r} is {_shown(value)}, and must be some text")
    # JSON can spell half of a surrogate pair, which UTF-8 cannot.
    return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace").replace("\r\n", "\n")


def _choices(given: Any, name: str) -> tuple[str, ...]:
    if not isinstance(given, list) or not 2 <= len(given) <= len(LETTERS):
        raise BadItemError(f"its {name!r} are {_shown(given)}, and must be a list of 2 to {len(LETTERS)}")
    places = {f"{name}[{index}]": _spelt(choice) for index, choice in enumerate(given)}
    return tuple(_text(places, place) for place in places)


def _spelt(value: Any, *, strip: bool = True) -> str:
    """Text, or a number that was saved without its quotes."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadItemError(f"it has {_shown(value)} where text or a number belongs")
    return str(value).strip() if strip else str(value)


def _answer(record: Record, name: str) -> Any:
    value = record.get(name)
    if value is None or value == "":
        lack = f"its {name!r} is empty" if name in record else f"it has no field {name!r}, only {fields_of(record)}"
        raise BadItemError(f"{lack}. Published test splits hide their answers: use the validation split")
    return value


def _position(record: Record, name: str, choices: tuple[str, ...]) -> int:
    """The right choice, given as its index from 0, its letter or its text."""
    value = _answer(record, name)
    spelt = _spelt(int(value) if isinstance(value, float) and value.is_integer() else value)
    letters, indices = list(LETTERS[: len(choices)]), [str(index) for index in range(len(choices))]
    as_text = choices.index(spelt) if isinstance(value, str) and spelt in choices else None
    if spelt in indices:
        if as_text not in (None, int(spelt)):
            raise BadItemError(f"its {name!r} {value!r} is both an index and another choice's text. Give a letter")
        return int(spelt)
    if spelt in letters or (as_text is None and spelt.upper() in letters):
        return letters.index(spelt.upper())
    if as_text is None:
        raise BadItemError(
            f"its {name!r} is {_shown(value)}, and must be an index from 0 to {indices[-1]}, a letter from A to "
            f"{letters[-1]}, or the text of a choice"
        )
    return as_text


def _shown(value: Any) -> str:
    return "null" if value is None else repr(value)[:40]


SHAPES: dict[str, Callable[[Record], Item]] = {
    "hellaswag": _hellaswag,
    "arc": _arc,
    "mmlu": _mmlu,
    "winogrande": _winogrande,
    "cloze": _cloze,
    "lambada": _lambada,
}
