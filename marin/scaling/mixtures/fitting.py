"""From a swarm to an answer: check that it can give one, cross-validate, and propose the best mixture."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin.basics.formatting import first_few, plural, short_count
from marin.basics.numeric import six_digits
from marin.errors import MarinError
from marin.scaling.law import Array
from marin.scaling.mixtures.law import Surface
from marin.scaling.mixtures.objective import FEWEST_RUNS, fewest_runs, listed, objective_shares
from marin.scaling.mixtures.proposal import Region, best_mixture, within
from marin.scaling.mixtures.results import MixtureFit, Prediction, SourceRange, Validation
from marin.scaling.mixtures.swarm_table import Swarm

_FOLDS = 8
_BEYOND_CHANCE = 2.0  # standard errors of a rank correlation. Pure noise gets this far about once in forty times
_POINT = 0.01  # by which a source's share is raised, to find its worth
_ROUNDING = 0.005  # by which a candidate may pass the swarm's edge, and still count as near
_MOST_NAMED = 8


@dataclass(frozen=True)
class Budget:
    """The hero's `tokens`, the tokens that each source has, and the largest share of the hero that each may get."""

    tokens: float
    sizes: Mapping[str, float]
    caps: Mapping[str, float]

    @classmethod
    def of(cls, tokens: float, sizes: Mapping[str, float], max_epochs: float) -> Budget:
        return cls(tokens, sizes, {name: max_epochs * size / tokens for name, size in sizes.items()})


def fit_swarm(
    swarm: Swarm,
    objective: Mapping[str, float] | None = None,
    budget: Budget | None = None,
    candidates: Array | None = None,
) -> MixtureFit:
    """`objective` weighs the sets, which are otherwise equal. Raises if the swarm cannot support an answer."""
    swarm = _usable(swarm, objective)
    shares = objective_shares(objective, swarm.sets)
    weighing = np.array([shares.get(name, 0) for name in swarm.sets])
    region = Region(swarm.mixtures, caps := _caps(swarm, budget))
    _check_caps(swarm, region, caps)

    unseen = _cross_validate(swarm)
    sets = {name: _validation(unseen[:, at], swarm.losses[:, at]) for at, name in enumerate(swarm.sets)}
    overall, doubts = _validate_objective(swarm, unseen, weighing)
    chance = _chance(swarm, overall)
    by_set = sum(share * (sets[name].rank_correlation - _chance(swarm, sets[name])) for name, share in shares.items())
    # The sets may each follow the mixture while their mean hardly moves. That is an answer too, and gets a note.
    if overall.rank_correlation < chance and by_set < 0:
        raise MarinError(
            "The swarm cannot support an answer: its losses are within noise of each other, or follow something other "
            "than the mixture. On runs that a fit had not seen, the rank correlation was "
            f"{overall.rank_correlation:z.2f}, and chance alone reaches {chance:.2f}. "
            "Add runs, train them longer, or vary their mixtures more."
        )

    surface = Surface.fit(swarm.mixtures, swarm.losses)

    def predictions(mixtures: Array) -> list[Prediction]:
        rows = zip(mixtures, surface.predict(mixtures), region.holds(mixtures, _ROUNDING), strict=True)
        return [
            Prediction(
                dict(zip(swarm.sources, mixture.round(12).tolist(), strict=True)),
                _named(swarm.sets, losses),
                six_digits(losses @ weighing),
                bool(near),
            )
            for mixture, losses, near in rows
        ]

    best = best_mixture(lambda mixtures: surface.predict(mixtures) @ weighing, swarm.mixtures, region)
    sizes = budget.sizes if budget else {}
    proportional = sizes.keys() >= set(swarm.sources)
    reference = swarm.mixtures.mean(axis=0)
    if proportional:
        reference = within(np.array([sizes[name] for name in swarm.sources]), np.zeros(len(caps)), caps)
    ranges = zip(swarm.sources, swarm.mixtures.min(axis=0).tolist(), region.most.tolist(), caps.tolist(), strict=True)
    result = MixtureFit(
        best=predictions(best[None])[0],
        reference=predictions(reference[None])[0],
        proportional=proportional,
        objective=shares,
        runs=swarm.runs,
        sources={
            name: SourceRange(
                six_digits(least), six_digits(most), six_digits(cap) if cap < 1 else None, sizes.get(name)
            )
            for name, least, most, cap in ranges
        },
        validation=overall,
        sets=sets,
        worth={name: _named(swarm.sets, _worth(surface, reference, at)) for at, name in enumerate(swarm.sources)},
        predictions=[] if candidates is None else predictions(candidates),
        notes=[],
        hero_tokens=budget.tokens if budget else None,
    )
    return dataclasses.replace(result, notes=[*swarm.notes, *doubts, *_twins(swarm), *_notes(result, swarm)])


def _usable(swarm: Swarm, objective: Mapping[str, float] | None) -> Swarm:
    """The swarm without the sets that too few runs have. Raises if it has too few runs."""
    distinct = len(np.unique(swarm.mixtures, axis=0))
    varied = int((np.ptp(swarm.mixtures, axis=0) > 1e-9).sum())
    if distinct < (needed := fewest_runs(varied)):
        raise MarinError(
            f"The swarm cannot support an answer: it has {plural(distinct, 'different mixture')} of "
            f"{len(swarm.sources)} sources, and needs at least {needed}. Add runs on other mixtures, or merge sources."
        )
    kept = np.array([len(np.unique(swarm.mixtures[known], axis=0)) >= needed for known in ~np.isnan(swarm.losses.T)])
    thin = [name for name, enough in zip(swarm.sets, kept, strict=True) if not enough]
    lack = f"Fewer than {needed} different mixtures have a loss for {listed(thin)}"
    if not kept.any() or any((objective or {}).get(name) for name in thin):
        raise MarinError(f"The swarm cannot support an answer. {lack}. Score more runs, or choose other sets.")
    losses, notes = swarm.losses[:, kept], [*swarm.notes, *[f"{lack}, so it is left out."] * bool(thin)]
    if missing := int(np.isnan(losses).sum()):
        notes.append(f"Losses are missing: {missing}. Each set is fitted on the runs that have it.")
    return dataclasses.replace(
        swarm, sets=[name for name in swarm.sets if name not in thin], losses=losses, notes=notes
    )


def _caps(swarm: Swarm, budget: Budget | None) -> Array:
    caps = budget.caps if budget else {}
    if unknown := [name for name in caps if name not in swarm.sources]:
        raise MarinError(f"The swarm has no source {unknown[0]!r}. Its sources are {listed(swarm.sources)}.")
    if budget and (room := sum(caps.get(name, 1) for name in swarm.sources)) < 1 - 1e-12:
        raise MarinError(
            f"Within the cap on epochs the sources give {short_count(room * budget.tokens)} tokens, and the hero needs "
            f"{short_count(budget.tokens)}. Add data, raise max_epochs, or train on fewer tokens."
        )
    return np.array([min(1.0, caps.get(name, 1)) for name in swarm.sources])


def _check_caps(swarm: Swarm, region: Region, caps: Array) -> None:
    if (short := region.least > caps).any():
        at = int(short.argmax())
        least = swarm.mixtures[:, at].min()
        problem = f"{swarm.sources[at]!r} may have {caps[at]:.2%}, and every run gave it {least:.2%} or more"
    elif region.most_allowed.sum() < 1 - 1e-9 or not region.holds(region.most_central):
        problem = "every mixture within it is unlike those that were tried"
    else:
        return
    raise MarinError(
        f"The swarm cannot support an answer under the cap on epochs: {problem}. "
        "Add runs whose mixtures keep to the cap, or raise max_epochs."
    )


def _cross_validate(swarm: Swarm) -> Array:
    """Each run's losses as predicted by a fit without it. Runs of one mixture are left out together."""
    distinct, numbers = np.unique(swarm.mixtures, axis=0, return_inverse=True)
    folds = (np.random.default_rng(0).permutation(len(distinct)) % _FOLDS)[numbers]
    unseen = np.empty_like(swarm.losses)
    for left_out in (folds == fold for fold in range(_FOLDS)):
        surface = Surface.fit(swarm.mixtures[~left_out], swarm.losses[~left_out])
        unseen[left_out] = surface.predict(swarm.mixtures[left_out])
    return unseen


def _validate_objective(swarm: Swarm, unseen: Array, weighing: Array) -> tuple[Validation, list[str]]:
    """The objective's cross-validation, on the runs that have all its sets if there are enough of those, and notes."""
    said, true, weighing = (each[..., weighing > 0] for each in (unseen, swarm.losses, weighing))
    missing, notes = np.isnan(true), []
    if len(np.unique(swarm.mixtures[~missing.any(axis=1)], axis=0)) < FEWEST_RUNS:
        means = np.where(missing.all(axis=1, keepdims=True), np.nan, np.nanmean(true, axis=0))
        said, true = (np.where(missing, means, losses) for losses in (said, true))
        notes.append(
            "Too few runs have every set of the objective, so its cross-validation takes a missing loss to be its "
            "set's mean. That may flatter it: go by the sets' own figures."
        )
    return _validation(said @ weighing, true @ weighing), notes


def _chance(swarm: Swarm, test: Validation) -> float:
    """The rank correlation that luck reaches on as many different mixtures as the test has."""
    known = [loss is not None for loss in test.actual]
    return _BEYOND_CHANCE / math.sqrt(len(np.unique(swarm.mixtures[known], axis=0)) - 1)


def _validation(predicted: Array, actual: Array) -> Validation:
    known = ~np.isnan(actual)

    def by_run(losses: Array) -> list[float | None]:
        return [six_digits(loss) if has_loss else None for loss, has_loss in zip(losses, known, strict=True)]

    said, true = predicted[known], actual[known]
    correlation = np.corrcoef(_ranks(said), _ranks(true))[0, 1] if np.ptp(said) and np.ptp(true) else 0.0
    error, spread = (six_digits(abs(true - guess).mean()) for guess in (said, true.mean()))
    return Validation(six_digits(correlation), error, spread, by_run(predicted), by_run(actual))


def _ranks(values: Array) -> Array:
    """Equal values share the mean of their ranks. Importing SciPy's function would take longer than most fits."""
    ordered = np.sort(values)
    return np.searchsorted(ordered, values, "left") + np.searchsorted(ordered, values, "right")


def _worth(surface: Surface, mixture: Array, source: int) -> Array:
    """The fall in each set's loss as the source gains a point, which the others give up in proportion."""
    others = np.delete(mixture, source) + 1e-15
    before = min(mixture[source], 1 - _POINT)
    pair = [np.insert(others / others.sum() * (1 - share), source, share) for share in (before, before + _POINT)]
    return -np.diff(surface.predict(np.maximum(pair, 0)), axis=0)[0]


def _named(names: Sequence[str], values: Array) -> dict[str, float]:
    return dict(zip(names, map(six_digits, values), strict=True))


def _twins(swarm: Swarm) -> Iterator[str]:
    """A note on sources whose shares rise and fall together."""
    varied = np.flatnonzero(np.ptp(swarm.mixtures, axis=0) > 1e-9)
    together = np.argwhere(np.triu(np.corrcoef(swarm.mixtures[:, varied].T), 1) > 0.99)
    if pairs := [" and ".join(swarm.sources[at] for at in varied[pair]) for pair in together]:
        yield f"The swarm cannot tell apart sources whose shares always move together: {first_few(pairs, _MOST_NAMED)}."


def _notes(fit: MixtureFit, swarm: Swarm) -> Iterator[str]:
    """What a reader must know before acting on the fit."""
    if fit.validation.rank_correlation < _chance(swarm, fit.validation):
        yield "The sets are predicted, but the objective no better than by chance. The best mixture may gain nothing."
    ranges, best = fit.sources.items(), fit.best.weights
    fixed = [name for name, source in ranges if source.most - source.least <= 1e-6]
    at_edge = [name for name, source in ranges if name not in fixed and best[name] > 0.999 * source.most]
    at_cap = [name for name, source in ranges if source.cap is not None and best[name] >= 0.999 * source.cap]
    unranked = [name for name, test in fit.sets.items() if test.rank_correlation < _chance(swarm, test)]
    for names, text in (
        (unranked, "These sets are predicted no better than by chance: {}."),
        (
            [name for name, test in fit.sets.items() if name not in unranked and test.error > test.spread],
            "The fit ranks the runs on {}, but misses their losses by more than their mean would. Add runs.",
        ),
        (fixed, "Every run had the same share of {}, so its worth is a guess, and the best mixture keeps that share."),
        (at_cap, "The cap on epochs holds back {}."),
        (
            [name for name in at_edge if name not in at_cap and best[name] < 0.999],
            "The best mixture has as much of {} as any run had. More may be better: add runs that try it.",
        ),
        (
            [name for name, source in ranges if source.tokens is None and fit.hero_tokens],
            "No size was given for {}, so there is no cap on its epochs.",
        ),
        (
            [str(number) for number, each in enumerate(fit.predictions, 1) if not each.near_swarm],
            "Candidates that are unlike the mixtures tried, and so less sure: {}.",
        ),
    ):
        if names:
            yield text.format(first_few(names, _MOST_NAMED))
    if not fit.hero_tokens:
        yield "There is no cap on epochs. For one, give the hero's --tokens and what each source has --available."
    elif not fit.reference.near_swarm and fit.proportional:
        yield "Proportional weights are unlike the mixtures tried, so their losses and the worths are less sure."
