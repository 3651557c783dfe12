"""Keeping evaluation sets out of post-training's data, with a corpus's index and by a corpus's rules."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from marin import ExecutorStep, Input, MarinError
from marin.data.corpus import Corpus
from marin.data.curation.held_out import IndexConfig, build_index
from marin.data.spec import Source, Task
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.data.tasks.step import read_items
from marin.executor.config.encoding import deliver
from marin.posttrain.reading import Sample
from marin.posttrain.shapes import ANSWER, fields_of

if TYPE_CHECKING:
    import numpy as np

    from marin.data.curation.contamination import EvalIndex


def evaluation_index(name: str, given: Any, weights: Input) -> ExecutorStep | None:
    """The step that indexes the `given` sets, and the tasks that were kept out of the training that made `weights`."""
    if given is False:
        return None
    sets = [eval_set(f"{name}/{key}", each) for key, each in _named(given).items()]
    texts = [each.data for each in sets if not each.is_task]
    tasks = [each.data.step.config.items for each in sets if each.is_task and each.data.step] + _tasks_behind(weights)
    config = IndexConfig(_in_order(texts), _in_order(tasks))
    return ExecutorStep(f"{name}/index", build_index, config, version="1") if texts or tasks else None


def _named(given: Any) -> Mapping[str, Any]:
    if given is True or given is None:
        return {}
    if isinstance(given, Corpus):
        return given.all_eval
    if isinstance(given, Mapping):
        return given
    if isinstance(given, Task | Source | EvalSet | Input):
        return {"set": given}
    if isinstance(given, list | tuple):
        return {f"{number}-{key}": each for number, some in enumerate(given, 1) for key, each in _named(some).items()}
    raise MarinError(f"decontaminate is {given!r}. Give a Task(url), a corpus, several of them, or False.")


def _in_order(results: Iterable[Input]) -> tuple[Input, ...]:
    return tuple(result for _, result in sorted({result.label: result for result in results}.items()))


def _tasks_behind(weights: Input) -> list[Input]:
    """The tasks in every index among the steps that lead to these weights."""
    waiting, seen = [weights.step], {weights.step}

    def visit(found: Input) -> Input:
        if found.step not in seen:
            seen.add(found.step)
            waiting.append(found.step)
        return found

    while waiting:
        if step := waiting.pop():
            deliver(step.config, visit)
    return [task for step in seen if step and isinstance(step.config, IndexConfig) for task in step.config.tasks]


def text_hash(text: str) -> int:
    """The same for texts that differ only in case and spaces."""
    import xxhash

    return xxhash.xxh3_64_intdigest(re.sub(r"\s+", "", text).casefold().encode(errors="replace"))


def question_hashes(tasks: Iterable[Input]) -> "np.ndarray":
    """The index passes over a question as short as `12+7=`, but a message that is just that gives it away."""
    import numpy as np

    questions = (
        text for task in tasks for item in read_items(task) for text in (item.asked, item.lead + item.text + item.cue)
    )
    return np.unique(np.fromiter((text_hash(text) for text in questions if text.strip()), np.uint64))


def contaminated(samples: Sequence[Sample], index: "EvalIndex", questions: "np.ndarray") -> "np.ndarray":
    """Which samples quote an evaluation set in any turn, or ask one of its questions."""
    import numpy as np

    from marin.data.curation.hash_sets import among
    from marin.data.stored.documents import Batch

    turns = [(row, turn) for row, sample in enumerate(samples) for side in sample.conversations for turn in side]
    asked = [(row, text_hash(turn["content"])) for row, turn in turns if turn["role"] == "user"]
    found = index.contaminates(Batch.of([(_text(sample).encode(errors="replace"), 0.0) for sample in samples]))
    rows, hashes = np.array(asked, np.uint64).reshape(-1, 2).T
    found[rows[among(hashes, questions)]] = True
    return found


def _text(sample: Sample) -> str:
    """Each turn as a paragraph. A prompt's known answer follows it, since a short question counts only with that."""
    fields = fields_of(sample.record or {})
    answers = [str(fields[name]) for name in ANSWER if name in fields]
    return "\n\n".join([*(turn["content"] for side in sample.conversations for turn in side), *answers])
