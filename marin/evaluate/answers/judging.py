"""Scoring what a model wrote. The text is only searched and compared, or handed to the user's functions."""

from __future__ import annotations

import dataclasses
import json
import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from marin import Context, Input, MarinError
from marin.basics.stored import read_stored
from marin.data.curation.overlap import read_overlap
from marin.data.stored.arrays import read_array
from marin.data.stored.shards import STATS
from marin.data.tasks.answers import FLEXIBLE, METRICS, STRICT, extracted, final_answer
from marin.data.tasks.eval_sets import EvalSet
from marin.data.tasks.generation import Judging, Writing
from marin.data.tasks.step import Prompt, read_prompts, read_shape, shortened
from marin.evaluate.answers.stored import SOLUTIONS, Answer, answers_file, read_texts, write_lines
from marin.evaluate.estimates import ROWS_FILE, pass_at, ratio
from marin.evaluate.scores import Estimate, TaskScore, Written

# One for each item and sample. `flexible` is the score under the harness's second filter for GSM8K.
ANSWER = np.dtype([("score", "f8"), ("flexible", "f8"), ("unanswered", "?"), ("cut_off", "?"), ("truncated", "?")])


def judge_task(given: EvalSet, written: Input, pair: str, where: str, ctx: Context) -> TaskScore:
    """Score one model's answers to a task, and keep them in the step's output. `where` names both, for errors."""
    writing, judging, stats = given.writing, given.judging, read_stored(given.data.path / STATS)
    assert writing and judging
    rows = np.zeros((stats["items"], writing.samples), ANSWER)
    flexible = dataclasses.replace(judging, extract=FLEXIBLE) if judging.extract == STRICT else None

    def answers() -> Iterator[Answer]:
        for item, (prompt, texts) in enumerate(zip(read_prompts(given.data), read_texts(written, pair), strict=True)):
            references = [final_answer(judging.extract, text) for text in prompt.references]
            for sample, (text, finish) in enumerate(zip(texts.texts, texts.finishes, strict=True)):
                try:
                    answer, score = judge(text, prompt, judging)
                except MarinError as error:
                    raise MarinError(
                        f"{error} That was on item {item + 1} of {where}, where the model wrote {text[:500]!r}. "
                        "The answers are stored, and mending the function writes none of them again."
                    ) from error.__cause__
                other = judge(text, prompt, flexible)[1] if flexible else 0
                rows[item, sample] = score, other, answer is None, finish == "length", texts.truncated
                yield Answer(
                    item=item,
                    sample=sample,
                    score=score,
                    answer=answer,
                    references=references,
                    text=text,
                    finish=finish,
                    prompt=texts.prompt,
                )
                ctx.progress(item * writing.samples + sample + 1, rows.size)

    file = ctx.output / answers_file(pair)
    file.parent.mkdir(parents=True, exist_ok=True)
    write_lines(file, answers())

    first, solutions = next(read_texts(written, pair)), read_array(written.parts[f"{pair}.{SOLUTIONS}"] / ROWS_FILE)

    def score_of(chosen: np.ndarray) -> TaskScore:
        own = solutions[chosen] if len(solutions) else None
        asked = dataclasses.replace(writing, chat=first.chat)
        return _task_score(rows[chosen], own, stats["shots"], asked, judging, first.texts[0])

    score = score_of(np.ones(len(rows), bool))
    if given.overlap:
        seen = read_overlap(given.overlap)
        score = dataclasses.replace(score, overlapping=int(seen.sum()), unseen=None if seen.all() else score_of(~seen))
    solution = next(read_prompts(given.data)).shown[1]
    return dataclasses.replace(
        score,
        shape=read_shape(given.data),
        first_prompt=shortened(first.prompt),
        first_answer=solution.strip() if writing.chat or solution.isspace() else solution,
    )


def judge(text: str, prompt: Prompt, judging: Judging) -> tuple[str | None, float]:
    """The answer in a text, and its score. A text without an answer scores 0, and no metric is asked."""
    extract, metric = judging.extract, judging.metric
    found: Any = text
    if extract is not None:
        found = extracted(extract, text) if isinstance(extract, str) else _call("extractor", extract, text)
    if found is None:
        return None, 0.0
    if isinstance(metric, str):
        is_right = any(METRICS[metric](str(found), final_answer(extract, each)) for each in prompt.references)
        return str(found), float(is_right)
    score = _call("metric", metric, json.loads(prompt.record), found)
    if not isinstance(score, numbers.Real | np.bool_) or not math.isfinite(score):
        raise MarinError(f"The metric {_name(metric)} gave {repr(score)[:60]}, and must give a finite number.")
    return str(found), float(score)


def _call(role: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except (Exception, SystemExit) as error:
        raise MarinError(f"The {role} {_name(function)} raised {repr(error)[:200]}.") from error


def _name(given: Any) -> str:
    return given if isinstance(given, str) else getattr(getattr(given, "func", given), "__name__", type(given).__name__)


def _task_score(
    rows: np.ndarray, solutions: np.ndarray | None, shots: int, writing: Writing, judging: Judging, first_text: str
) -> TaskScore:
    """An item's samples are not independent of each other, so every error is over the items' means."""

    def mean(by_item: np.ndarray) -> Estimate:
        return Estimate(*ratio([(by_item, np.ones(len(by_item)))]))

    accuracy, right = mean(rows["score"].mean(axis=1)), (rows["score"] >= 1).sum(axis=1)
    metrics = {f"pass@{k}": mean(pass_at(k, writing.samples, right)) for k in judging.pass_at}
    if judging.extract == STRICT:
        metrics["flexible-extract"] = mean(rows["flexible"].mean(axis=1))
    bits = None if solutions is None else float(solutions["nats"].sum() / math.log(2) / solutions["bytes"].sum())
    return TaskScore(
        accuracy=accuracy.value,
        accuracy_se=accuracy.se,
        normalised_accuracy=accuracy.value,
        normalised_accuracy_se=accuracy.se,
        chance=0.0,
        bits_per_byte=bits,
        items=len(rows),
        shots=shots,
        truncated=int(rows["truncated"][:, 0].sum()),
        metrics=metrics,
        written=Written(
            samples=writing.samples,
            temperature=writing.temperature,
            max_tokens=writing.max_tokens,
            chat=writing.chat,
            extract=None if judging.extract is None else _name(judging.extract),
            metric=_name(judging.metric),
            is_share=bool(((rows["score"] >= 0) & (rows["score"] <= 1)).all()),
            cut_off=int(rows["cut_off"].sum()),
            unanswered=int(rows["unanswered"].sum()),
            first_text=shortened(first_text),
        ),
    )
