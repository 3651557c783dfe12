"""The evaluate step's work: each model on each set as one part, and then the scores of all."""

from __future__ import annotations

import dataclasses

import numpy as np

from marin import Context, MarinError
from marin.basics.stored import read_stored
from marin.data.curation.overlap import read_overlap
from marin.data.stored.arrays import read_array, write_array
from marin.data.stored.shards import STATS, list_shards
from marin.data.tasks.eval_sets import EvalSet
from marin.data.tasks.step import log_first, read_prompts, read_shape
from marin.data.tokens.encoder import Encoder, load_encoder
from marin.data.tokens.tokenizer import TOKENIZER, read_tokenizer
from marin.evaluate.config import EvaluateConfig, Subject
from marin.evaluate.estimates import macro_mean, micro_mean, position_losses, set_score, task_score
from marin.evaluate.likelihood import Scorer
from marin.evaluate.scores import Scores, write_scores
from marin.train.checkpoints.state import load_model
from marin.train.config import SLOW_SECONDS
from marin.train.devices import join_ranks, model_mesh
from marin.train.sizing.start import sound_kernels

ROWS_FILE, POSITIONS_FILE = "rows.npy", "positions.npy"


def part_name(number: int, name: str) -> str:
    return f"model{number}-{name}"


def score_all(config: EvaluateConfig, ctx: Context) -> None:
    subjects = dict(enumerate(config.subjects, 1))
    with join_ranks(config.operation, ctx):
        for number, subject in subjects.items():
            if any(part_name(number, name) not in ctx.parts for name in config.sets):
                _score_subject(number, subject, config, ctx)
    if ctx.rank == 0:
        scores = {subject.label: _summary(number, subject, config, ctx) for number, subject in subjects.items()}
        write_scores(ctx.output, scores)


def _score_subject(number: int, subject: Subject, config: EvaluateConfig, ctx: Context) -> None:
    def progress(share: float) -> None:
        ctx.progress(round(len(ctx.parts) + share, 6), len(config.subjects) * len(config.sets))

    ctx.allow(SLOW_SECONDS)
    with model_mesh(subject.model, config.operation) as mesh:
        kernels = sound_kernels(subject.model, config.operation.kernels, ctx)
        model = load_model(subject.model, kernels, subject.checkpoint.path, mesh)
        for name, given in config.sets.items():
            if part_name(number, name) in ctx.parts:
                continue
            ctx.allow(SLOW_SECONDS)  # a cloze task compiles again
            scorer = Scorer(model, _encoder(subject, given), subject.context, progress)
            rows, positions = (scorer.choices(given.data), None) if given.is_task else scorer.documents(given.data)
            if not given.is_task and not rows["tokens"].any():
                raise MarinError(f"The set {name} is empty under the tokenizer of {subject.label}. Leave it out.")
            if not np.isfinite(rows["nats"]).all():
                raise MarinError(f"The loss of {subject.label} on {name} is not finite. Score an earlier checkpoint.")
            with ctx.part(part_name(number, name)) as folder:
                if ctx.rank == 0:
                    write_array(folder / ROWS_FILE, rows)
                    if config.by_position and positions is not None:
                        write_array(folder / POSITIONS_FILE, positions)


def _encoder(subject: Subject, given: EvalSet) -> Encoder:
    saved = (subject.tokenizer.path / TOKENIZER).read_bytes()
    return load_encoder(saved, read_tokenizer(subject.tokenizer), given.special_tokens)


def _summary(number: int, subject: Subject, config: EvaluateConfig, ctx: Context) -> Scores:
    sets, tasks, documents = {}, {}, []
    for name, given in config.sets.items():
        rows = read_array(ctx.parts[part_name(number, name)] / ROWS_FILE)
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
                positions = read_array(ctx.parts[part_name(number, name)] / POSITIONS_FILE)
                sets[name] = dataclasses.replace(sets[name], by_position=position_losses(positions))
            if _encoder(subject, given).loses_text(list_shards(given.data)[0]):
                ctx.warn(f"The tokenizer of {subject.label} loses some of {name}, which flatters its bits per byte.")
                sets[name] = dataclasses.replace(sets[name], lossy=True)
    macro, micro = (macro_mean(list(sets.values())), micro_mean(documents)) if sets else (None, None)
    return Scores(context=subject.context, open_model=subject.is_open, sets=sets, tasks=tasks, macro=macro, micro=micro)
