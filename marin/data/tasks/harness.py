"""The usual sets as the hub publishes them, worded exactly as lm-evaluation-harness words them.

Published scores depend on every character, so the oddities stay: a doubled space, a prompt that starts with a new line.
tests/data/tasks/test_against_harness.py compares these with the harness itself.
"""

import re
from typing import Any

from marin.data.tasks.fields import (
    INDEX,
    LETTER,
    answer_of,
    exact_choices,
    exact_text,
    labelled_choices,
    numbered_answer,
    readings_of,
    shown,
    value_of,
)
from marin.data.tasks.items import LETTERS, BadItemError, Item, Record, menu_of

MMLU_SUBJECTS = """
    abstract_algebra anatomy astronomy business_ethics clinical_knowledge college_biology college_chemistry
    college_computer_science college_mathematics college_medicine college_physics computer_security
    conceptual_physics econometrics electrical_engineering elementary_mathematics formal_logic global_facts
    high_school_biology high_school_chemistry high_school_computer_science high_school_european_history
    high_school_geography high_school_government_and_politics high_school_macroeconomics high_school_mathematics
    high_school_microeconomics high_school_physics high_school_psychology high_school_statistics
    high_school_us_history high_school_world_history human_aging human_sexuality international_law jurisprudence
    logical_fallacies machine_learning management marketing medical_genetics miscellaneous moral_disputes
    moral_scenarios nutrition philosophy prehistory professional_accounting professional_law professional_medicine
    professional_psychology public_relations security_studies sociology us_foreign_policy virology world_religions
""".split()  # noqa: SIM905
AGIEVAL_ENGLISH = "aqua_rat gaokao_english logiqa_en lsat_ar lsat_lr lsat_rc sat_en sat_en_without_passage sat_math"
AGIEVAL_CHINESE = (
    "gaokao_biology gaokao_chemistry gaokao_chinese gaokao_geography gaokao_history gaokao_mathqa gaokao_physics "
    "jec_qa_ca jec_qa_kd logiqa_zh"
)
# What AGIEval's authors put before the question, before the choices, and at the end.
_AGIEVAL_WORDING = {
    "en": ("Q: ", " Answer Choices: ", "\nA: Among A through {}, the answer is"),
    "zh": ("问题\uff1a", " 选项\uff1a", "\n答案\uff1a从A到{}, 我们应选择"),
}
_ASK, _ANSWER = "Question: ", "\nAnswer:"


def hellaswag(record: Record) -> Item:
    activity, second = (exact_text(record, name, may_be_blank=True) for name in ("activity_label", "ctx_b"))
    context = _without_markup(f"{activity}: {exact_text(record, 'ctx_a')} {second.capitalize()}")
    endings = tuple(map(_without_markup, exact_choices(value_of(record, "endings"), "endings")))
    text = context.removeprefix(f"{activity}: ")
    return Item(text, endings, numbered_answer(record, "label", len(endings)), lead=context.removesuffix(text))


def _without_markup(text: str) -> str:
    """Drops wikiHow's tags. The spaces that they leave are halved, and stay at the ends."""
    return re.sub(r"\[[^\]\n]*\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def arc(record: Record) -> Item:
    return Item(*_labelled(record, "question"), _ASK, _ANSWER)


def openbookqa(record: Record) -> Item:
    return Item(*_labelled(record, "question_stem"))


def commonsense_qa(record: Record) -> Item:
    question, choices, answer = _labelled(record, "question")
    return Item(question.strip(), choices, answer, _ASK, menu_of(choices) + _ANSWER, lettered=True)


def _labelled(record: Record, name: str) -> tuple[str, tuple[str, ...], int]:
    nested = isinstance(record.get("question"), dict)  # as in the authors' own files
    question = record["question"] if nested else record
    choices, answer = labelled_choices(record, question)
    return exact_text(question, "stem" if nested else name), exact_choices(choices, "choices"), answer


def mmlu(record: Record, subject: str | None = None) -> Item:
    own = exact_text(record, "subject") if record.get("subject") else subject
    if own is None:
        raise BadItemError("it has no 'subject' for the heading. Name one in the shape, as in harness:mmlu_anatomy")
    if subject not in (None, own):
        raise BadItemError(f"its 'subject' is {shown(own)}, and not {subject}. For any subject, use harness:mmlu")
    heading = f"The following are multiple choice questions (with answers) about {own.replace('_', ' ')}.\n\n"
    question, choices, answer = _to_letter(record, "choices")
    cue = menu_of(choices) + _ANSWER
    return Item(question.strip(), choices, answer, cue=cue, subject=own, heading=heading, lettered=True)


def mmlu_pro(record: Record) -> Item:
    question, choices, answer = _to_letter(record, "options")
    return Item(question, choices, answer, cue=menu_of(choices) + _ANSWER, lettered=True)


def _to_letter(record: Record, listed: str) -> tuple[str, tuple[str, ...], int]:
    choices = exact_choices(value_of(record, listed), listed)
    name = "answer_index" if "answer" not in record and "answer_index" in record else "answer"
    (answer,) = readings_of(record, name, list(choices), (INDEX, LETTER)).values()
    return exact_text(record, "question"), choices, answer


def piqa(record: Record) -> Item:
    answer = numbered_answer(record, "label", 2)
    return Item(exact_text(record, "goal"), _columns(record, "sol1", "sol2"), answer, _ASK, _ANSWER)


def social_iqa(record: Record) -> Item:
    passage, choices = exact_text(record, "context"), _columns(record, "answerA", "answerB", "answerC")
    answer = numbered_answer(record, "label", 3, first=1)
    return Item(exact_text(record, "question"), choices, answer, f"Q: {passage} ", "\nA:", passage=passage)


def sciq(record: Record) -> Item:
    passage = "" if value_of(record, "support") is None else exact_text(record, "support", may_be_blank=True).lstrip()
    choices = _columns(record, "distractor1", "distractor2", "distractor3", "correct_answer")
    return Item(exact_text(record, "question"), choices, 3, f"{passage}\n{_ASK}", _ANSWER, passage=passage)


def boolq(record: Record) -> Item:
    """SuperGLUE's copy has a `label` of 0 or 1, and Google's has an `answer` of false or true."""
    name, passage = "label" if "label" in record else "answer", exact_text(record, "passage")
    answer = int(record[name]) if isinstance(record.get(name), bool) else numbered_answer(record, name, 2)
    question = exact_text(record, "question")
    return Item(question, ("no", "yes"), answer, f"{passage}\n{_ASK}", f"?{_ANSWER}", passage=passage)


def winogrande(record: Record) -> Item:
    before, blank, after = exact_text(record, "sentence").partition("_")
    if not blank:
        raise BadItemError("its 'sentence' has no blank, which is written as _")
    answer = numbered_answer(record, "answer", 2, first=1)
    return Item(before, _columns(record, "option1", "option2"), answer, gap="", ending=f" {after.strip()}")


def copa(record: Record) -> Item:
    link = {"cause": "because", "effect": "therefore"}.get(exact_text(record, "question"))
    if link is None:
        raise BadItemError(f"its 'question' is {shown(record['question'])}, and must be 'cause' or 'effect'")
    choices = tuple(f" {choice[:1].lower()}{choice[1:]}" for choice in _columns(record, "choice1", "choice2"))
    return Item(f"{exact_text(record, 'premise').strip()[:-1]} {link}", choices, numbered_answer(record, "label", 2))


def lambada(record: Record) -> Item:
    text, _, last = exact_text(record, "text").rpartition(" ")
    if not text.strip() or not last.strip():
        raise BadItemError("its 'text' does not end in a space and a word to predict")
    return Item(text, (last,))


def gsm8k(record: Record) -> Item:
    return Item(exact_text(record, "question"), (exact_text(record, "answer"),), lead=_ASK, cue=_ANSWER)


def agieval(record: Record, language: str | None = None) -> Item:
    """The hub's copy has the whole prompt as `query`. The authors' files have its parts, which give the same prompt."""
    if "query" in record:
        query, choices = exact_text(record, "query"), exact_choices(value_of(record, "choices"), "choices")
        name, answers = "gold", answer_of(record, "gold")
    else:
        choices = exact_choices(value_of(record, "options"), "options")
        query, name, answers = _agieval_query(record, choices, language), "label", answer_of(record, "label")
    first, *others = _all_right(answers, name, choices)
    for asking, listing, _ in _AGIEVAL_WORDING.values():
        before, found, after = query.rpartition(listing)
        passage, asked, question = before.rpartition(asking)
        if found and asked:
            lead, cue = passage + asked, found + after
            return Item(question, choices, first, lead, cue, passage=passage, also_right=tuple(others))
    return Item(query, choices, first, also_right=tuple(others))


def _agieval_query(record: Record, choices: tuple[str, ...], language: str | None) -> str:
    passage = exact_text(record, "passage") if record.get("passage") else ""
    question = exact_text(record, "question", may_be_blank=bool(passage))
    if language is None:  # the English sets quote a Chinese word now and then, but only in a passage
        language = "zh" if re.search("[\u4e00-\u9fff]", question or passage) else "en"
    asking, listing, ending = _AGIEVAL_WORDING[language]
    return f"{passage}{asking}{question}{listing}{' '.join(choices)}{ending.format(LETTERS[len(choices) - 1])}"


def _all_right(answers: Any, name: str, choices: tuple[str, ...]) -> list[int]:
    """All the right choices of an item. Several come as a list, or as letters in one string."""
    if isinstance(answers, str):
        answers = re.findall(r"[^\s,]", answers)
    listed = (answers or [None]) if isinstance(answers, list) else [answers]
    found = (readings_of({name: answer}, name, list(choices), (INDEX, LETTER)) for answer in listed)
    return sorted({index for readings in found for index in readings.values()})


def _columns(record: Record, *names: str) -> tuple[str, ...]:
    return exact_choices([value_of(record, name) for name in names], "choices")
