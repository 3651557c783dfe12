"""Scoring runs on one held-out text that none of them has trained on, where their own losses cannot be compared.

That is so if their corpora differ in their held-out text or their tokenizer, or if one corpus does not keep the
other's held-out text out. The text is the baseline's, without the documents that any corpus may have trained on.
"""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import Mapping, Sequence

from marin import ExecutorStep, Input, MarinError
from marin.data import Source
from marin.data.curation.overlap import find_overlap
from marin.data.kept_out import curated_texts, exposed_to, is_of_named_corpus
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.evaluate import evaluate
from marin.evaluate.scores import Scores, SetScore
from marin.executor.planning.copies import same_data
from marin.train.config import TrainConfig, tokenizer_of

type Texts = Mapping[str, EvalSet | Source | Input]


def same_held_out(first: TrainConfig, second: TrainConfig) -> bool:
    """Whether two runs measure their held-out loss on the same tokens."""
    ours, theirs = (
        sorted(run.eval_sets.values(), key=lambda each: (each.subpath, each.label)) for run in (first, second)
    )
    return first.eval_tokens == second.eval_tokens and len(ours) == len(theirs) and all(map(same_data, ours, theirs))


def common_text(name: str, runs: Sequence[TrainConfig], given: Texts | None = None) -> dict[str, EvalSet] | None:
    """The sets to score the runs on: those `given`, or the first run's. None if their own losses are to be compared."""
    trained = curated_texts(leg.mixture for run in runs for leg in run.legs)
    held_out = [tokens for run in runs for tokens in run.eval_sets.values()]
    has_corpora = any(map(is_of_named_corpus, (*trained, *held_out))) and all(map(tokenizer_of, held_out))
    if given is None and not has_corpora:
        return None
    if given is not None and not (isinstance(given, Mapping) and given):
        raise MarinError(f"{name}: `sets` must name at least one text, as corpus.eval does.")
    sets = {key: eval_set(f"{name}/{key}", text) for key, text in (given or runs[0].eval_sets).items()}
    if tasks := [key for key, each in sets.items() if each.is_task]:
        raise MarinError(f"{name}: {tasks[0]} is a task, and ladders are compared on texts. Leave it out of `sets`.")
    texts = {key: each.data for key, each in sets.items()}
    exposed = exposed_to(texts.values(), trained, passages=True)
    if not exposed:
        return None if given is None and all(same_held_out(run, runs[0]) for run in runs) else sets
    overlap = find_overlap(f"{name}/overlap", texts, {}, tuple(sorted(exposed, key=lambda each: each.label)))
    return {key: dataclasses.replace(each, overlap=overlap[key]) for key, each in sets.items()}


def score_label(ladder: str, seed: int) -> str:
    return f"{ladder}, seed {seed}"


def score_rungs(
    name: str, ladders: Mapping[str, Mapping[str, Sequence[ExecutorStep]]], sets: Mapping[str, EvalSet]
) -> dict[str, Input]:
    """A step for each rung, which scores that rung's runs on the machines that they trained on."""
    models: dict[str, dict[str, ExecutorStep]] = {}
    for label, ladder in ladders.items():
        for rung, steps in ladder.items():
            models.setdefault(rung, {}).update({score_label(label, step.config.seed): step for step in steps})
    return {
        rung: evaluate(f"{name}/scores{number}", runs, sets).output
        for number, (rung, runs) in enumerate(models.items(), 1)
    }


def bits_per_byte(scores: Scores, objective: Mapping[str, float] | None = None) -> float:
    """A model's bits per byte: the plain mean over the sets, as a run's loss is, unless `objective` weighs them.

    A set that was all trained on is left out.
    """
    if unseen := {key: score.bits_per_byte for key, each in scores.sets.items() if (score := _unseen(each))}:
        return statistics.fmean(unseen.values(), [objective[key] for key in unseen] if objective else None)
    raise MarinError(
        "Every document of the baseline's held-out text is in another ladder's training text, so nothing is left to "
        "compare them on. Declare the other corpus with `prepare(..., eval_from=corpus)`, which keeps that text out."
    )


def caveats(scores: Mapping[str, Scores]) -> list[str]:
    """What a reader of the comparison must know about the text and the tokenizers."""
    sets = next(iter(scores.values())).sets
    notes = []
    if seen := sum(score.overlapping or 0 for score in sets.values()):
        gone = [key for key, score in sets.items() if not _unseen(score)]
        notes.append(
            f"{seen:,} of the baseline's {sum(score.documents for score in sets.values()):,} held-out documents are "
            f"left out{', and with them all of ' + ', '.join(gone) if gone else ''}, since a corpus has them or "
            "passages of them. To keep them out of it, give `prepare` `eval_from=`, and leave `curate` on."
        )
    notes += [
        f"The tokenizer of {label.rpartition(', ')[0]} loses some of the text, which flatters its bits per byte."
        for label, each in scores.items()
        if any(score.lossy for score in each.sets.values())
    ]
    return notes


def _unseen(score: SetScore) -> SetScore | None:
    return score.unseen if score.overlapping else score
