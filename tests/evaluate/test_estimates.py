import math

import numpy as np
import pytest

from marin.evaluate.estimates import CHOICE, DOCUMENT, macro_mean, micro_mean, set_score, task_score
from marin.evaluate.windows import choice_windows, document_windows, pack


def documents(rng, count, difficulty=3.0):
    """Of very unequal lengths, and each with a difficulty of its own."""
    rows = np.zeros(count, DOCUMENT)
    rows["tokens"] = rng.integers(1, 400, count)
    rows["bytes"] = rows["tokens"] * rng.integers(2, 6, count)
    rows["nats"] = rows["tokens"] * rng.normal(difficulty, 0.5, count)
    return rows


def choices(*items):
    """An item is its choices' (nats, characters), the right one first."""
    rows = [(n, *choice, 1, at == 0, False, False) for n, item in enumerate(items) for at, choice in enumerate(item)]
    return np.array(rows, CHOICE)


def test_standard_errors_are_the_spread_over_fresh_samples():
    rng = np.random.default_rng(0)
    samples = [[documents(rng, 60), documents(rng, 200, difficulty=6)] for _ in range(600)]
    for means in (
        [set_score(first) for first, _ in samples],
        [micro_mean(sets) for sets in samples],
        [macro_mean([set_score(rows) for rows in sets]) for sets in samples],
    ):
        for figure in ("loss", "bits_per_byte"):
            stated = np.mean([getattr(mean, f"{figure}_se") for mean in means])
            assert stated == pytest.approx(np.std([getattr(mean, figure) for mean in means]), rel=0.08)


def test_macro_weighs_sets_and_micro_weighs_tokens():
    small, large = np.array([(10, 0, 10, 20)], DOCUMENT), np.array([(90, 0, 30, 30), (180, 0, 60, 50)], DOCUMENT)
    macro, micro = macro_mean([set_score(small), set_score(large)]), micro_mean([small, large])
    assert (macro.loss, micro.loss) == (2, 2.8)
    assert (macro.bits_per_byte, micro.bits_per_byte) == pytest.approx(np.array([1.9375, 2.8]) / math.log(2))
    assert macro.loss_se is None, "one document says nothing about the spread"
    assert set_score(large, np.array([True, False])).unseen == set_score(large[1:])
    assert set_score(large, np.array([True, True])).unseen is None


def test_a_model_that_cannot_tell_choices_apart_scores_chance():
    score = task_score(choices([(5, 1)] * 4, [(5, 1), (5.000001, 1)]), shots=0)
    assert score.accuracy == score.normalised_accuracy == score.chance == 0.375


def test_any_of_an_items_right_choices_earns_it():
    rows = choices([(6, 1), (4, 1), (5, 1)], [(6, 1), (4, 1), (5, 1)])
    rows["right"][1] = True
    score = task_score(rows, shots=0)
    assert (score.accuracy, score.chance, score.items) == (0.5, 0.5, 2)


def test_normalising_forgives_a_long_answer_and_the_unseen_items_are_scored_apart():
    rows = choices([(6, 12), (4, 4)], [(1, 4), (4, 4), (9, 4)], [(7, 4), (4, 4)], [(2, 4), (4, 4)])
    score = task_score(rows, shots=2, seen=np.array([False, True, False, False]))
    assert (score.accuracy, score.normalised_accuracy, score.overlapping) == (0.5, 0.75, 1)
    assert score.accuracy_se == pytest.approx(math.sqrt(0.5 * 0.5 / 3))
    assert (score.unseen.accuracy, score.unseen.chance, score.unseen.items) == (pytest.approx(1 / 3), 0.5, 3)


@pytest.mark.parametrize("context", [1, 2, 7, 16])
def test_each_wanted_token_is_a_target_once_after_its_own_predecessors(context):
    rng = np.random.default_rng(context)
    sequences = [1000 * row + np.arange(length) for row, length in enumerate(rng.integers(2, 50, 200))]
    firsts = [1 if row % 2 else rng.integers(1, len(tokens)) for row, tokens in enumerate(sequences)]
    windows = [
        window
        for row, (tokens, first) in enumerate(zip(sequences, firsts, strict=True))
        for window in (
            document_windows(row, tokens, context) if row % 2 else choice_windows(row, tokens, first, context)
        )
    ]
    scored = []
    for batch in pack(windows, 3, context):
        for window, (row, span) in batch.places:
            scored += batch.targets[row, span].tolist()
            own = batch.segments[row] == batch.segments[row, span.start]
            assert batch.tokens[row, own].tolist() == window.tokens[:-1].tolist()
    assert scored == [token for tokens, first in zip(sequences, firsts, strict=True) for token in tokens[first:]]
