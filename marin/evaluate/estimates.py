"""Turns the results of each document or item into scores with standard errors.

The errors are computed over whole documents, because the tokens of one document are not independent.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from marin.evaluate.scores import Mean, PositionLoss, SetScore, TaskScore

ROWS_FILE = "rows.npy"
DOCUMENT = np.dtype([("nats", "f8"), ("end_nats", "f8"), ("tokens", "i8"), ("bytes", "i8")])
# One row for each choice, in the order of the items. `likeliest`: each of its tokens was the model's first guess.
POSITION = np.dtype([("nats", "f8"), ("tokens", "i8")])
CHOICE = np.dtype(
    [
        ("item", "i8"),
        ("nats", "f8"),
        ("characters", "i8"),
        ("bytes", "i8"),
        ("right", "?"),
        ("likeliest", "?"),
        ("truncated", "?"),
    ]
)
TIE = 1e-6  # Two choices tie within this share of their loss. Equal ones can differ so much by their place in a batch.


def ratio(strata: Sequence[tuple[np.ndarray, np.ndarray]]) -> tuple[float, float | None]:
    """The sum of all numerators over that of all denominators, and its standard error by linearisation.

    Each stratum is a pair of such arrays, and counts as a separate sample.
    """
    total = float(sum(below.sum() for _, below in strata))
    value = float(sum(above.sum() for above, _ in strata)) / total
    if any(len(above) < 2 for above, _ in strata):
        return value, None
    return value, math.sqrt(sum(len(above) * np.var(above - value * below, ddof=1) for above, below in strata)) / total


def pass_at(k: int, samples: int, right: np.ndarray) -> np.ndarray:
    """For each item, the chance that k of its samples, drawn without replacement, include one of the `right` ones.

    This is the unbiased estimator of Chen and others (2021), "Evaluating Large Language Models Trained on Code".
    """
    return np.array([1 - math.comb(samples - count, k) / math.comb(samples, k) for count in range(samples + 1)])[right]


def micro_mean(sets: Sequence[np.ndarray]) -> Mean:
    """The mean in which every token, or every byte, weighs the same."""
    loss, loss_se = ratio([(rows["nats"], rows["tokens"]) for rows in sets])
    bits, bits_se = ratio([(rows["nats"] / math.log(2), rows["bytes"]) for rows in sets])
    return Mean(loss=loss, loss_se=loss_se, bits_per_byte=bits, bits_per_byte_se=bits_se)


def macro_mean(sets: Sequence[Mean]) -> Mean:
    """The mean in which every set weighs the same."""

    def error(errors: list[float | None]) -> float | None:
        return None if None in errors else math.hypot(*filter(None, errors)) / len(sets)

    return Mean(
        loss=sum(score.loss for score in sets) / len(sets),
        loss_se=error([score.loss_se for score in sets]),
        bits_per_byte=sum(score.bits_per_byte for score in sets) / len(sets),
        bits_per_byte_se=error([score.bits_per_byte_se for score in sets]),
    )


def set_score(documents: np.ndarray, seen: np.ndarray | None = None) -> SetScore:
    tokens = int(documents["tokens"].sum())
    score = SetScore(
        **vars(micro_mean([documents])),
        loss_with_ends=float(documents["nats"].sum() + documents["end_nats"].sum()) / (tokens + len(documents)),
        tokens=tokens,
        bytes=int(documents["bytes"].sum()),
        documents=len(documents),
    )
    if seen is None:
        return score
    unseen = set_score(documents[~seen]) if documents["tokens"][~seen].any() else None
    return dataclasses.replace(score, overlapping=int(seen.sum()), unseen=unseen)


def position_losses(positions: np.ndarray) -> list[PositionLoss]:
    """The loss by position, in spans that end at 1, 2, 4, 8 and so on. A span that no document reaches is left out."""
    ends = [min(2**power, len(positions)) for power in range((len(positions) - 1).bit_length() + 1)]
    spans = ((start, end, positions[start:end]) for start, end in zip([0, *ends], ends, strict=False))
    return [
        PositionLoss(start + 1, end, tokens, float(rows["nats"].sum()) / tokens)
        for start, end, rows in spans
        if (tokens := int(rows["tokens"].sum()))
    ]


def task_score(choices: np.ndarray, shots: int, seen: np.ndarray | None = None) -> TaskScore:
    _, starts, counts = np.unique(choices["item"], return_index=True, return_counts=True)
    right = choices[choices["right"]]

    def count(flags: np.ndarray) -> np.ndarray:
        """For each item, how many of its choices have the flag."""
        return np.add.reduceat(flags, starts)

    def accuracy(costs: np.ndarray) -> tuple[float, float | None]:
        """Score each item by whether its right choice is the best.

        Among k choices that tie it earns 1/k, as a guess would.
        """
        best = costs <= np.repeat(np.minimum.reduceat(costs, starts), counts) * (1 + TIE)
        credit = np.where(counts > 1, count(best & choices["right"]) / count(best), choices["likeliest"][starts])
        return ratio([(credit, np.ones(len(credit)))])

    costs = np.maximum(choices["nats"], 0)  # rounding can make the loss of a certain answer slightly negative
    plain, normalised = accuracy(costs), accuracy(costs / choices["characters"])
    score = TaskScore(
        accuracy=plain[0],
        accuracy_se=plain[1],
        normalised_accuracy=normalised[0],
        normalised_accuracy_se=normalised[1],
        chance=float(np.mean((counts > 1) * count(choices["right"]) / counts)),
        bits_per_byte=float(right["nats"].sum() / math.log(2) / right["bytes"].sum()),
        items=len(starts),
        shots=shots,
        truncated=int(np.logical_or.reduceat(choices["truncated"], starts).sum()),
    )
    if seen is None:
        return score
    unseen = None if seen.all() else task_score(choices[~seen[choices["item"]]], shots)
    return dataclasses.replace(score, overlapping=int(seen.sum()), unseen=unseen)
