"""A search for a mixture as steps of an experiment: a swarm of proxies, its table, and the fit that picks weights."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.numeric import is_count, six_digits
from marin.basics.stored import from_plain, read_stored, write_stored
from marin.data import Corpus, Mixture, mix, read_mixture
from marin.data.curation.halves import halves
from marin.data.selection import EVERYTHING, QUALITY_LEVELS
from marin.data.spec import PHASES, check_mixture, sources_of
from marin.data.stored.shards import write_json
from marin.data.tasks.eval_sets import EvalSet, eval_set
from marin.data.tokens.step import tokenize_evaluation
from marin.executor.upkeep.named import Prefix, Result, result_file
from marin.scaling.design import Design
from marin.scaling.mixtures.draws import WEIGHTS_FILE, DrawConfig, RoomConfig, draw_weights, measure_room, read_room
from marin.scaling.mixtures.objective import MOST_RUNS, MOST_SOURCES, fewest_runs, objective_shares
from marin.scaling.mixtures.results import MixtureFit
from marin.scaling.tables import csv_text
from marin.train import RunSpec, midtrain, pretrain, read_run, train

SWARM_FILE, FIT_FILE = "swarm.csv", "mixture_fit.json"

_RUNS_PER_KEY, _USUAL_RUNS = 3, 16  # a swarm has so many runs for each key, and at least so many, unless told otherwise
_SHORTENED = 1 / 3  # of the first rung's tokens. Whole copies of it would cost a small ladder's time several times over
_TRAINED_PER_SCORED = 16  # tokens, for each set. A run is scored 20 times, which could otherwise outlast its training
_FEWEST_UPDATES = 100  # in a shorter run, the order of the data matters as much as its mixture
_QUALITY_BANDS = ("1-3", "4-5")  # a cell for each of the five levels would need two and a half times the runs


@dataclass(frozen=True)
class MixtureSearch:
    """A declared search. Its `step` writes what `read_mixture_fit` reads, and `weights` are its choice, for `mix`.

    `unseen` is the half of each held-out set that no proxy was scored on, for `compare`. `proxies` are training steps.
    """

    step: ExecutorStep
    weights: Input
    proxies: list[ExecutorStep]
    unseen: dict[str, EvalSet]


@dataclass(frozen=True)
class Proxy:
    mixture: Input
    run: Input


@dataclass(frozen=True)
class TableConfig:
    room: Input
    proxies: Mapping[str, Proxy]


@dataclass(frozen=True)
class ChoiceConfig:
    room: Input
    table: Input
    objective: Mapping[str, float]


def search_mixture(
    name: str,
    corpus: Corpus,
    design: Design,
    *,
    over: str | Sequence[str] = "sources",
    runs: int | None = None,
    objective: Mapping[str, float] | None = None,
    previous: Mixture | None = None,
    proxy: RunSpec | None = None,
) -> MixtureSearch:
    """Train `runs` proxies on different mixtures, and choose the weights for the hero of `design`.

    `over` is "sources", "topics", "quality", "cells", or a list of mixture keys. `objective` weighs the sets of
    `corpus.eval`. Every proxy is the run `proxy`, by default a small rung. With `previous`, the mixture of
    pretraining, the search is for midtraining, and the proxies continue one run that was pretrained on it.
    """
    phase, hero = PHASES[previous is not None], design.hero_run
    keys, shares = _keys(name, over, corpus, phase), objective_shares(objective, corpus.eval)
    runs = max(_USUAL_RUNS, _RUNS_PER_KEY * len(keys)) if runs is None else runs
    if not is_count(runs, least := fewest_runs(len(keys))) or runs > MOST_RUNS:
        raise MarinError(f"{name}: runs is {runs!r}. For {len(keys)} weights, make it from {least} to {MOST_RUNS:,}.")
    proxy = _default_proxy(design, phase) if proxy is None else proxy
    if not isinstance(proxy, RunSpec) or not isinstance(previous, Mixture | None):
        raise MarinError(f"{name}: proxy must be a RunSpec, such as a rung's, and previous what `mix` returned.")
    if previous and not (hero.pretrain_steps < hero.steps and proxy.pretrain_steps < proxy.steps):
        raise MarinError(f"{name}: the runs have no midtraining to choose a mixture for. Lower their pretrain_share.")
    # Like a rung, a proxy draws on a slice of the data, so that it sees each document as often as the hero would.
    share = six_digits(min(1.0, proxy.total_tokens / hero.total_tokens))
    proxy = dataclasses.replace(proxy, data_share=share, may_diverge=previous is None)

    demand = design.demand(phase)
    own_tokens = proxy.total_tokens - (proxy.tokens_at(proxy.pretrain_steps) if previous else 0)
    demand["shortest"] = min(demand["shortest"], own_tokens)
    whole = mix(name, corpus, phase, **demand, previous=previous, weights={EVERYTHING: 1}).step.config
    measured = RoomConfig(whole, tuple(keys), demand["shortest"] // demand["context"])
    room = ExecutorStep(f"{name}/room", measure_room, measured, version="1").output

    texts = {key: eval_set(key, tokens) for key, tokens in corpus.eval.items()}
    seen, unseen = halves(f"{name}/held_out", {key: text.data for key, text in texts.items()})
    special = [key for key, text in texts.items() if text.special_tokens]
    sets = tokenize_evaluation(f"{name}/eval_tokens", seen, corpus.tokenizer, special)
    parent = pretrain(f"{name}/base/pretrain", proxy, previous, sets) if previous else None

    # No proxy's steps know how many others there are, so a larger swarm has the same ones first.
    trained, proxies = [], {}
    for number in range(1, runs + 1):
        label, drawing = f"proxy{number}", DrawConfig(room, proxy.seed, number)
        drawn = ExecutorStep(f"{name}/{label}/weights", draw_weights, drawing, version="1")
        mixture = mix(f"{name}/{label}/mix", corpus, phase, **demand, previous=previous, weights=drawn.output)
        step = f"{name}/{label}/{phase}"
        trained.append(midtrain(step, parent, mixture) if parent else train(step, proxy, mixture, sets))
        proxies[label] = Proxy(mixture.step.output, trained[-1].output)

    table = ExecutorStep(f"{name}/swarm", write_swarm, TableConfig(room, proxies), version="1")
    best = ExecutorStep(f"{name}/best", choose_weights, ChoiceConfig(room, table.output, shares), version="1")
    judged_on = {key: dataclasses.replace(texts[key], data=unseen[key]) for key in texts}
    return MixtureSearch(best, best.output / WEIGHTS_FILE, trained, judged_on)


def _default_proxy(design: Design, phase: str) -> RunSpec:
    """The cheapest run with enough updates in the phase, among the rungs and a shortened first rung. Else the largest.

    Proxies for midtraining train only the end of a run, and are short enough as they are.
    """
    runs = design.rung_runs
    if phase == "pretrain":
        size = dataclasses.replace(design.rungs[0], tokens=_SHORTENED * runs[0].total_tokens)
        (short,) = dataclasses.replace(design, rungs=(size,)).rung_runs
        scored = min(short.eval_tokens, max(1, short.total_tokens // _TRAINED_PER_SCORED))
        runs = [dataclasses.replace(short, eval_tokens=scored), *runs]
    runs = sorted(runs, key=lambda run: run.total_flops)
    long_enough = (run for run in runs if run.steps - run.pretrain_steps * (phase == "midtrain") >= _FEWEST_UPDATES)
    return next(long_enough, runs[-1])


def _keys(name: str, over: str | Sequence[str], corpus: Corpus, phase: str) -> list[str]:
    topics = [f"topic={topic}" for topic in range(1, corpus.topic_count + 1)]
    kinds = {
        "sources": sources_of(corpus.spec, phase),
        "topics": topics,
        "quality": [f"quality={level}" for level in range(1, QUALITY_LEVELS + 1)],
        "cells": [f"{topic} quality={band}" for topic in topics for band in _QUALITY_BANDS],
    }
    given = kinds.get(over) if isinstance(over, str) else over
    if not isinstance(given, Sequence) or not all(isinstance(key, str) for key in given):
        raise MarinError(f"{name}: cannot search over {over!r}. Choose from {', '.join(kinds)}, or list mixture keys.")
    keys = sorted({" ".join(key.split()) for key in given})
    if not 2 <= len(keys) <= MOST_SOURCES:
        raise MarinError(
            f"{name}: a search needs from 2 to {MOST_SOURCES} weights to choose, and over {over!r} it has {len(keys)}. "
            f"Search over another of {', '.join(kinds)}."
        )
    check_mixture(corpus.spec, phase, dict.fromkeys(keys, 1.0), corpus.topic_count)
    return keys


def write_swarm(config: TableConfig, ctx: Context) -> None:
    """The table that `marin mixture` reads. It has the shares that the mixtures came to, and not those drawn."""
    keys, rows = read_room(config.room).sizes, []
    for label, proxy in config.proxies.items():
        shares = {row["name"]: row["realised"] for row in read_mixture(proxy.mixture)["weights"]}
        rows.append({"run": label} | {f"weight.{key}": shares.get(key, 0) for key in keys})
        if (run := read_run(proxy.run)).diverged_at is None:
            rows[-1] |= {f"loss.{key}": loss for key, loss in run.evaluations[-1].losses.items()}
        else:
            ctx.warn(f"{label} diverged at step {run.diverged_at:,}, so the fit leaves it out.")
    columns = list(dict.fromkeys(column for row in rows for column in row))
    (ctx.output / SWARM_FILE).write_text(csv_text(columns, rows), encoding="utf-8")


def choose_weights(config: ChoiceConfig, ctx: Context) -> None:
    from marin.scaling.mixtures.fitting import Budget, fit_swarm
    from marin.scaling.mixtures.swarm_table import read_swarm

    room, swarm = read_room(config.room), read_swarm(str(config.table.path / SWARM_FILE))
    result = fit_swarm(swarm, config.objective, Budget(room.tokens, room.sizes, room.caps))
    for note in result.notes:
        ctx.warn(note)
    write_stored(ctx.output / FIT_FILE, dataclasses.asdict(result))
    write_json(ctx.output / WEIGHTS_FILE, room.trainable(result.best.weights))


def read_mixture_fit(result: Result, *, prefix: Prefix = None) -> MixtureFit:
    return from_plain(MixtureFit, read_stored(result_file(result, FIT_FILE, prefix)))
