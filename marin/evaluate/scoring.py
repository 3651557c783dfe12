"""The evaluate step's work: each model on each set as one part, and then the scores of all."""

from __future__ import annotations

import dataclasses

import numpy as np

from marin import Context, MarinError
from marin.basics.stored import read_stored
from marin.data.curation.overlap import read_overlap
from marin.data.stored.arrays import read_array, write_array
from marin.data.stored.shards import STATS, list_shards
from marin.data.tasks.step import log_first, read_prompts, read_shape
from marin.evaluate.answers.judging import judge_task
from marin.evaluate.answers.stored import pair_name
from marin.evaluate.config import EvaluateConfig, Subject
from marin.evaluate.estimates import ROWS_FILE, macro_mean, micro_mean, position_losses, set_score, task_score
from marin.evaluate.scores import Scores, write_scores
from marin.evaluate.subjects import encoder_of, loaded
from marin.train.config import SLOW_SECONDS

POSITIONS_FILE = "positions.npy"


def score_all(config: EvaluateConfig, ctx: Context) -> None:
    subjects = dict(enumerate(config.subjects, 1))
    if names := [name for name, given in config.sets.items() if not given.writing]:
        from marin.train.core.devices import join_ranks

        with join_ranks(config.operation, ctx):
            for number, subject in subjects.items():
                if any(pair_name(number, name) not in ctx.parts for name in names):
                    _score_subject(number, subject, names, config, ctx)
    if ctx.rank == 0:
        scores = {subject.label: _summary(number, subject, config, ctx) for number, subject in subjects.items()}
        write_scores(ctx.output, scores)


def _score_subject(number: int, subject: Subject, names: list[str], config: EvaluateConfig, ctx: Context) -> None:
    from marin.evaluate.likelihood import Scorer

    def progress(share: float) -> None:
        ctx.progress(round(len(ctx.parts) + share, 6), len(config.subjects) * len(names))

    with loaded(subject, config.operation, ctx) as model:
        for name in names:
            if pair_name(number, name) in ctx.parts:
                continue
            ctx.allow(SLOW_SECONDS)  # a task compiles again
            given = config.sets[name]
            scorer = Scorer(model, encoder_of(subject, given.special_tokens), subject.context, progress)
            rows, positions = (scorer.choices(given.data), None) if given.is_task else scorer.documents(given.data)
            if not given.is_task and not rows["tokens"].any():
                raise MarinError(f"The set {name} is empty under the tokenizer of {subject.label}. Leave it out.")
            if not np.isfinite(rows["nats"]).all():
                raise MarinError(f"The loss of {subject.label} on {name} is not finite. Score an earlier checkpoint.")
            with ctx.part(pair_name(number, name)) as folder:
                if ctx.rank == 0:
                    write_array(folder / ROWS_FILE, rows)
                    if config.by_position and positions is not None:
                        write_array(folder / POSITIONS_FILE, positions)


def _summary(number: int, subject: Subject, config: EvaluateConfig, ctx: Context) -> Scores:
    sets, tasks, documents = {}, {}, []
    for name, given in config.sets.items():
        if given.writing and config.answers:
            where = f"{name} for {subject.label}"
            tasks[name] = judge_task(given, config.answers, pair_name(number, name), where, ctx)
            continue
        rows = read_array(ctx.parts[pair_name(number, name)] / ROWS_FILE)
        seen = read_overlap(given.overlap) if given.overlap else None
        if given.is_task:
            score = task_score(rows, read_stored(given.data.path / STATS)["shots"], seen)
            shape, first = read_shape(given.data), next(read_prompts(given.data))
            asked, answer = first.shown
            if number == 1:
                log_first(shape, first, f"prompt of {name}")
            tasks[name] = dataclasses.replace(score, shape=shape, first_prompt=asked, first_answer=answer)
        else:
            sets[name] = set_score(rows, seen)
            documents.append(rows)
            if config.by_position:
                positions = read_array(ctx.parts[pair_name(number, name)] / POSITIONS_FILE)
                sets[name] = dataclasses.replace(sets[name], by_position=position_losses(positions))
            if encoder_of(subject, given.special_tokens).loses_text(list_shards(given.data)[0]):
                ctx.warn(f"The tokenizer of {subject.label} loses some of {name}, which flatters its bits per byte.")
                sets[name] = dataclasses.replace(sets[name], lossy=True)
    macro, micro = (macro_mean(list(sets.values())), micro_mean(documents)) if sets else (None, None)
    return Scores(context=subject.context, open_model=subject.is_open, sets=sets, tasks=tasks, macro=macro, micro=micro)
