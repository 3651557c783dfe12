"""The shapes that a task may name, and what `auto` makes of a record's fields."""

import difflib
import functools
import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, Literal

from marin.data.tasks import harness, own_shapes
from marin.data.tasks.fields import fields_of
from marin.data.tasks.items import BadItemError, Item, Record
from marin.errors import MarinError

AUTO, TEMPLATE, HARNESS = "auto", "template", "harness:"

# How solved examples are chosen. `own`: Marin's seeded draw. The rest are the harness's: the `first` in the file, a
# `random` draw, or one with a `spare`, which it takes for the sets whose test split has no answers.
type Draw = Literal["own", "first", "random", "spare"]


@dataclass(frozen=True)
class Shape:
    """`fields` gives those fields of a record that the shape shows, or that the set is known to have beside them."""

    name: str
    read: Callable[[Record], Item]
    fields: Callable[[Record], Collection[str]]
    draw: Draw = "own"


def _shape(name: str, read: Callable[[Record], Item], fields: str, draw: Draw = "own") -> Shape:
    known = frozenset(fields.split())
    return Shape(name, read, lambda _: known, draw)


_HELLASWAG = "activity_label ctx ctx_a ctx_b endings label"
_LABELLED = "question question.stem question.choices choices answerKey question_concept question.question_concept"
_WINOGRANDE = "sentence option1 option2 answer"
_AGIEVAL = "query choices passage question options label answer explanation other"
_OWN = [
    _shape("hellaswag", own_shapes.hellaswag, _HELLASWAG),
    _shape("arc", own_shapes.arc, _LABELLED),
    Shape("mmlu", own_shapes.mmlu, lambda record: [*own_shapes.mmlu_fields(record), "label"]),
    _shape("winogrande", own_shapes.winogrande, _WINOGRANDE),
    Shape("cloze", own_shapes.cloze, own_shapes.cloze_fields),
    _shape("lambada", own_shapes.lambada, "text"),
]
_AS_IN_HARNESS: dict[str, tuple[Callable[[Record], Item], str, Draw]] = {
    "agieval": (harness.agieval, _AGIEVAL, "random"),
    "arc_challenge": (harness.arc, _LABELLED, "random"),
    "arc_easy": (harness.arc, _LABELLED, "random"),
    "boolq": (harness.boolq, "passage question label answer title", "spare"),
    "commonsense_qa": (harness.commonsense_qa, _LABELLED, "spare"),
    "copa": (harness.copa, "premise question choice1 choice2 label", "spare"),
    "gsm8k": (harness.gsm8k, "question answer", "random"),
    "hellaswag": (harness.hellaswag, _HELLASWAG, "spare"),
    "lambada_openai": (harness.lambada, "text", "random"),
    "lambada_standard": (harness.lambada, "text", "random"),
    "leaderboard_mmlu_pro": (harness.mmlu_pro, "question options answer cot_content", "first"),
    "mmlu": (harness.mmlu, "question choices answer", "first"),
    "openbookqa": (harness.openbookqa, f"{_LABELLED} question_stem fact1", "random"),
    "piqa": (harness.piqa, "goal sol1 sol2 label", "spare"),
    "sciq": (harness.sciq, "support question distractor1 distractor2 distractor3 correct_answer", "random"),
    "social_iqa": (harness.social_iqa, "context question answerA answerB answerC label", "spare"),
    "winogrande": (harness.winogrande, _WINOGRANDE, "spare"),
}
_SUBSETS = {
    **{f"mmlu_{name}": ("mmlu", {"subject": name}) for name in harness.MMLU_SUBJECTS},
    **{f"agieval_{name}": ("agieval", {"language": "en"}) for name in harness.AGIEVAL_ENGLISH.split()},
    **{f"agieval_{name}": ("agieval", {"language": "zh"}) for name in harness.AGIEVAL_CHINESE.split()},
}
# The sets' everyday names. The harness's own `mmlu_pro` has the model write out its reasoning, so it is generative.
_ALIASES = {
    "ai2_arc": "arc_easy",
    "arc": "arc_easy",
    "commonsenseqa": "commonsense_qa",
    "lambada": "lambada_openai",
    "mmlu_pro": "leaderboard_mmlu_pro",
    "siqa": "social_iqa",
}

SHAPES = {shape.name: shape for shape in _OWN}
SHAPES |= {HARNESS + name: _shape(HARNESS + name, *entry) for name, entry in _AS_IN_HARNESS.items()}
_LISTED = ", ".join([AUTO, *SHAPES])
for _name, (_whole, _settings) in _SUBSETS.items():
    _read, _fields, _draw = _AS_IN_HARNESS[_whole]
    SHAPES[HARNESS + _name] = _shape(HARNESS + _name, functools.partial(_read, **_settings), _fields, _draw)
SHAPES |= {HARNESS + alias: SHAPES[HARNESS + name] for alias, name in _ALIASES.items()}

# The fields that only one published set has together. Sets that one of Marin's own shapes reads are not here.
_SIGNATURES = {
    "agieval": {"query", "choices", "gold"},
    "copa": {"premise", "question", "choice1", "choice2"},
    "leaderboard_mmlu_pro": {"question", "options", "answer_index"},
    "openbookqa": {"question_stem", "choices"},
    "piqa": {"goal", "sol1", "sol2"},
    "sciq": {"question", "support", "distractor3", "correct_answer"},
    "social_iqa": {"context", "question", "answerA", "answerC"},
}


def check_shape(name: str) -> None:
    if name != AUTO and not (isinstance(name, str) and name in SHAPES):
        close = difflib.get_close_matches(
            str(name).removeprefix(HARNESS), [*_AS_IN_HARNESS, *_SUBSETS, *_ALIASES], 1, 0.8
        )
        hint = f"Did you mean {HARNESS}{close[0]}?" if close else "Any other set takes a `template`."
        raise MarinError(f"the task's shape is {name!r}, and must be one of: {_LISTED}. {hint}")


def shape_of(record: Record) -> str | None:
    """The shape that a record's fields point to. A lone `text` could be a document, so it points to none."""
    fields = record.keys()
    if published := _published_set(record):
        return HARNESS + published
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
    has_answer = fields & set(own_shapes.TARGETS) or ("label" in fields and fields & {"choices", "options"})
    if fields & set(own_shapes.STEMS) and has_answer and not {"context", "question"} <= fields:
        return "cloze"
    return None


def _published_set(record: Record) -> str | None:
    fields, options = record.keys(), record.get("options")
    if "changed" in fields and "premise" in fields:  # XCOPA, whose languages need other words than "because"
        return None
    if {"passage", "question"} <= fields and not fields & {"choices", "options"}:
        if isinstance(record.get("answer"), bool) or ("answer" not in fields and record.get("label") in (-1, 0, 1)):
            return "boolq"
    elif {"passage", "question", "label"} <= fields and isinstance(options, list) and options:
        return "agieval" if re.match(r"\s*\(?A[).]", str(options[0])) else None
    return next((name for name, signature in _SIGNATURES.items() if signature <= fields), None)


def decide_shape(record: Record) -> Shape:
    """The shape for `auto`, in a file that is known to hold a task."""
    if name := shape_of(record):
        return SHAPES[name]
    # LAMBADA's passages have no other text beside them and stop at a word, where a document has a full stop.
    text = record.get("text")
    if isinstance(text, str) and text[-1:].isalnum() and record.keys() <= {"text", "domain", "id", "idx"}:
        return SHAPES[HARNESS + ("lambada_standard" if "domain" in record else "lambada_openai")]
    if "solution" in record:
        raise BadItemError(f"its 'solution' is {WORKED}. Ask it with a `template` and `generate`")
    raise BadItemError(
        f"its fields ({fields_of(record)}) are not those of a known task. Say how to ask it with a `template`. "
        "To predict the last word of each `text`, set `task: lambada`"
    )


WORKED = "a worked solution. That makes a generative task, on which a cloze score would be 0% for any model"
_WORKING = re.compile(r"^\s*####|\s#### *[-\d$]|<<[^<>\n]*=[^<>\n]*>>|\\boxed\b", re.MULTILINE)
_REASONING = re.compile(r"(?:[a-z]{4}|\d)[.!] +[A-Z]|\d ?= ?\$?\d|\banswer is\b")
_SHORT_ANSWER_WORDS, _LONGEST_ANSWER = 7, 150


def worked_solution(record: Record, item: Item) -> str | None:
    """The field that has a worked solution, in an item without choices. No model's first guesses would spell one."""
    if len(item.choices) > 1:
        return None
    other = record.get("other")  # where AGIEval keeps its solutions
    if record.get("solution") or (isinstance(other, dict) and other.get("solution")):
        return "solution"
    (answer,), target = item.choices, own_shapes.cloze_fields(record)[1]
    has_steps = len(answer.split()) > _SHORT_ANSWER_WORDS and _REASONING.search(answer)
    is_long = has_steps or "\n" in answer or len(answer) > _LONGEST_ANSWER or "。" in answer[:-1]
    # A context's continuation may well be long. An answer is not.
    return target if _WORKING.search(answer) or (is_long and (item.cue or target == "answer")) else None


_METADATA = re.compile(
    r"""(?x) (?:.*_)? (?:
        ids? | idx | ind | index | [qug]u?id | key | hash | number | name | url | file | path | date | time(?:stamp)?
      | year | version | author | annotator | licen[cs]e | source | src | origin | dataset | (?:sub)?set | split
      | config | exam | (?:sub)?task | (?:sub)?subjects? | (?:sub)?categor(?:y|ies) | (?:sub)?topics? | (?:sub)?domain
      | (?:sub)?field | discipline | genre | skill | group | tags? | type | kind | level | grade | difficulty
      | lang(?:uage)? | locale | country | region
    ) | (?:.*_)?id_.*"""
)
_OPERATOR = re.compile(r"[\d)] ?[=*^<>\u00d7\u00f7] ?[-\d(]|[\d)] [-+/] [\d(]")
_LONGEST_LABEL = 200


def unused_text(record: Record, shape: Shape) -> list[str]:
    """The fields that hold text which the shape would not show. Ids and metadata do not count."""
    inner = record["question"] if isinstance(record.get("question"), dict) else {}
    values, known = record | {f"question.{name}": value for name, value in inner.items()}, shape.fields(record)
    return [name for name, value in values.items() if name not in known and _is_text(name, value)]


def _is_text(name: str, value: Any) -> bool:
    plain_name = re.sub(r"(?<=[a-z])(?=[A-Z])|[ .-]", "_", name).lower()
    if plain_name in ("meta", "metadata"):
        return False
    is_metadata, pending = _METADATA.fullmatch(plain_name), [value]
    while pending:
        value = pending.pop()
        if isinstance(value, list):
            pending += value
        elif isinstance(value, dict):
            # AGIEval's `other` says where an item is from, in fields of its own.
            pending += [each for key, each in value.items() if not _METADATA.fullmatch(key) or _is_prose(each)]
        elif isinstance(value, str) and (_is_prose(value) if is_metadata else _has_words(value)):
            return True
    return False


def _has_words(text: str) -> bool:
    """Whether it is text to show. Numbers, dates and codes such as "q-17" are not, but a formula is."""
    is_code = re.fullmatch(r"[\w:./-]+", text, re.ASCII) and re.search(r"\d", text)
    return not is_code and (any(map(str.isalpha, text)) or _OPERATOR.search(text) is not None)


def _is_prose(value: Any) -> bool:
    """Whether a value reads like a passage.

    A field that is named like metadata, such as `source`, may still hold one.
    """
    if not isinstance(value, str) or re.fullmatch(r"[!-~]*", value):
        return False
    is_sentence = len(value.split()) >= 5 and value.rstrip().endswith((".", "!", "?", "।", "۔", "።"))  # noqa: RUF001
    return is_sentence or "。" in value or len(value) > _LONGEST_LABEL
