"""Evaluation sets as text, which each model then reads through its own tokenizer."""

from dataclasses import dataclass

from marin import Input, added
from marin.data.reading.step import read
from marin.data.spec import Source, Task
from marin.data.tasks.generation import Judging, Writing
from marin.data.tasks.step import generation_of, prompts, read_task
from marin.data.tokens.step import TokenizeSetsConfig
from marin.errors import MarinError


@dataclass(frozen=True)
class EvalSet:
    """A set as `evaluate` scores it. `data` holds its documents or prompts, and `overlap` marks those trained on."""

    data: Input
    is_task: bool = False
    overlap: Input | None = None
    special_tokens: bool = added(False)  # as in a `Source`
    writing: Writing | None = added(None)  # a generative task has this and `judging`
    judging: Judging | None = added(None)


def task_set(task: Task, worded: Input, overlap: Input | None = None) -> EvalSet:
    """A task as `evaluate` scores it, given its prompts."""
    writing, judging = generation_of(task)
    return EvalSet(worded, is_task=True, overlap=overlap, writing=writing, judging=judging)


def eval_set(folder: str, given: EvalSet | Source | Task | Input) -> EvalSet:
    """Whatever `evaluate` takes as a set, in one form. The steps that read its files are named `folder`/...

    An `Input` is one of `corpus.eval`, or the result of `read`.
    """
    if isinstance(given, EvalSet):
        return given
    if isinstance(given, Task):
        return task_set(given, prompts(folder, given, read_task(f"{folder}/read", given).output).output)
    if isinstance(given, Source):
        return EvalSet(read(f"{folder}/read", given).output, special_tokens=given.special_tokens)
    if not isinstance(given, Input) or given.step is None:
        raise MarinError(
            f"{given!r} is no evaluation set. Pass corpus.all_eval, or a set's files as Source(url) or Task(url)."
        )
    config = given.step.config
    if isinstance(config, TokenizeSetsConfig):
        return EvalSet(config.sets[given.subpath], special_tokens=given.subpath in config.special_tokens)
    return EvalSet(given)
