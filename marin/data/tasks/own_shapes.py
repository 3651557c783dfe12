"""Marin's own shapes. They tidy an item's spacing, and take several spellings of each set's fields."""

import itertools
import re

from marin.data.tasks.fields import (
    answer_field,
    answer_of,
    choices_of,
    labelled_choices,
    numbered_answer,
    readings_of,
    spelt,
    text_of,
    value_of,
)
from marin.data.tasks.items import LETTERS, BadItemError, Item, Record

STEMS, TARGETS = ("context", "sentence", "question", "prompt", "text"), ("target", "answer", "continuation")
_PASSAGES = ("context", "passage", "article", "paragraph", "story")
_WIKIHOW_TAG = re.compile(r"\[[^\[\]\n]*\]")


def hellaswag(record: Record) -> Item:
    from marin.data.tasks.joining import gap_between

    text = text_of(record, "ctx_a" if "ctx_a" in record else "ctx")
    if "ctx_a" in record:  # `ctx_b` starts a new sentence, but is published in lower case
        start = str(record.get("ctx_b") or "").capitalize()
        text += gap_between(text, [start]) + start
    text, endings = _untagged(text), tuple(map(_untagged, choices_of(value_of(record, "endings"), "endings")))
    lead = f"{activity}: " if (activity := record.get("activity_label")) else ""
    readings = readings_of(record, "label", record["endings"])
    return Item(text, endings, lead=lead, gap=gap_between(text, endings), readings=readings)


def _untagged(text: str) -> str:
    """HellaSwag's text without wikiHow's markup, such as [header] and [step]."""
    return re.sub(" +", " ", _WIKIHOW_TAG.sub("", text.replace(" [title]", ". "))).strip() or text


def arc(record: Record) -> Item:
    nested = isinstance(record.get("question"), dict)
    question = record["question"] if nested else record
    choices, answer = labelled_choices(record, question)
    text = text_of(question, "stem" if nested else "question")
    return _question(text, choices_of(choices, "choices"), record, answer=answer)


def mmlu(record: Record) -> Item:
    question, answer, *listed = mmlu_fields(record)
    given = value_of(record, "choices") if listed == ["choices"] else [record[letter] for letter in listed]
    choices, readings = choices_of(given, "choices"), readings_of(record, answer, given)
    return _question(text_of(record, question), choices, record, readings=readings)


def mmlu_fields(record: Record) -> list[str]:
    """The fields of the question, the answer and the choices. MMLU's original tables have a column for each choice."""
    if "choices" in record or "A" not in record:
        return ["question", answer_field(record, "answer"), "choices"]
    question, answer = _first_of(record, ("question", "input")), _first_of(record, ("answer", "target"))
    return [question, answer, *itertools.takewhile(record.__contains__, LETTERS)]


def _question(
    text: str, choices: tuple[str, ...], record: Record, *, answer: int = 0, readings: dict[str, int] | None = None
) -> Item:
    if passage := next((name for name in _PASSAGES if record.get(name)), None):
        raise BadItemError(f"the model would not see its {passage!r}. Show it with a `template`, or drop it")
    subject = str(record.get("subject") or "")
    return Item(text.strip(), choices, answer, "Question: ", "\nAnswer:", subject=subject, readings=readings or {})


def winogrande(record: Record) -> Item:
    text, gap, ending = _around_blank(re.split("_+", text_of(record, "sentence").strip()), "sentence")
    if not ending.strip():
        raise BadItemError("nothing follows the blank in its 'sentence'")
    options = choices_of([value_of(record, "option1"), value_of(record, "option2")], "options")
    return Item(text, options, numbered_answer(record, "answer", 2, first=1), gap=gap, ending=ending)


def cloze(record: Record) -> Item:
    from marin.data.tasks.joining import gap_between

    stem, target, *listed = cloze_fields(record)
    if stem != "question" and record.get("question"):
        raise BadItemError(f"the model would not see both its {stem!r} and its 'question'. Show both with a `template`")
    given = text_of(record, stem)
    if listed:
        choices, space = choices_of(record[listed[0]], listed[0]), ""
        readings = readings_of(record, target, record[listed[0]])
    else:
        wanted = text_of({target: spelt(answer_of(record, target), strip=False)}, target)
        choices, space, readings = (wanted.strip(),), wanted[: len(wanted) - len(wanted.lstrip())], {}

    if len(pieces := _split_at_blanks(given.strip(), stem, has_choices=bool(listed))) > 1:
        text, gap, rest = _around_blank(pieces, stem)
        if not text and not listed:
            raise BadItemError(f"its {stem!r} starts with the blank, so nothing comes before it. Give it `choices`")
        return Item(text, tuple(choice + rest for choice in choices) if listed else choices, gap=gap, readings=readings)
    if stem == "question":
        return _question(given, choices, record, readings=readings)
    text = given.rstrip()
    return Item(text, choices, gap=given[len(text) :] or space or gap_between(text, choices), readings=readings)


def cloze_fields(record: Record) -> list[str]:
    """The fields of the context, the answer and, if there are any, the choices."""
    stem, target = _first_of(record, STEMS), _first_of(record, TARGETS)
    listed = [name for name in ("choices", "options") if record.get(name) is not None]
    return [stem, answer_field(record, target), listed[0]] if listed else [stem, target]


def _split_at_blanks(text: str, stem: str, *, has_choices: bool) -> list[str]:
    """The text in pieces, cut at its blanks.

    Only a `sentence` is expected to have a blank. In code, forms and formulas an underscore is something else.
    """
    from marin.data.tasks.joining import ANY_BLANK, MARKED_BLANK

    if stem in ("sentence", "text"):
        return ANY_BLANK.split(text)
    if stem == "question" and not re.search("[?\uff1f\u061f]", text):
        pieces = MARKED_BLANK.split(text)
        # A question is cut only if none of its words is lost by that. What follows a blank is scored with each choice.
        if len(pieces) == 2 and (has_choices or not re.search(r"\w", pieces[1])):
            return pieces
    return [text]


def _around_blank(pieces: list[str], name: str) -> tuple[str, str, str]:
    """What comes before the blank, the space between, and what follows the blank."""
    before, *after = pieces
    if len(after) != 1:
        raise BadItemError(f"its {name!r} has {len(after)} blanks, and must have one, written as _")
    return before.rstrip(), before[len(before.rstrip()) :], after[0]


def lambada(record: Record) -> Item:
    whole = text_of(record, "text").strip()
    text, *last = whole.rsplit(maxsplit=1)
    if not last:
        raise BadItemError("its 'text' is one word, so nothing comes before the last")
    return Item(text, (last[0],), gap=whole[len(text) : -len(last[0])])


def _first_of(record: Record, names: tuple[str, ...]) -> str:
    return next((name for name in names if name in record), names[0])
