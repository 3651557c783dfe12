"""From logits to tokens."""

import jax
import numpy as np
import pytest

from marin.generate.choosing import Dice, choose

ROWS, TOKENS = 1000, 40
UNIFORM = (np.arange(ROWS, dtype=np.float32) + 0.5) / ROWS
compiled = jax.jit(choose)


def chosen(logits, uniform=UNIFORM, temperature=1, top_p=1, top_k=0):
    dice = Dice(*(np.broadcast_to(np.float32(each), ROWS) for each in (temperature, top_p, top_k, uniform)))
    return np.asarray(compiled(np.broadcast_to(np.float32(logits), (ROWS, TOKENS)), dice))


@pytest.mark.parametrize(
    ("settings", "weights"),
    [
        ({}, [1, 5, 0, 3, 1]),
        ({"temperature": 0.5}, [1, 25, 0, 9, 1]),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0, 0]),
        ({"top_p": 0.6}, [0, 5, 0, 3, 0]),
        ({"top_p": 1e-300}, [0, 1, 0, 0, 0]),
        ({"top_k": 3}, [1, 5, 0, 3, 0]),
        ({"top_k": 3, "top_p": 0.85}, [0, 5, 0, 3, 0]),
        ({"top_k": TOKENS}, [1, 5, 0, 3, 1]),
        ({"uniform": 0}, [0, 1, 0, 0, 0]),
        ({"uniform": 1}, [0, 0, 0, 0, 1]),
    ],
)
def test_tokens_are_drawn_with_the_probabilities_asked_for(settings, weights):
    logits = [0, np.log(5), -np.inf, np.log(3), 0, *[-np.inf] * (TOKENS - 5)]
    shares = np.bincount(chosen(logits, **settings), minlength=5) / ROWS
    assert shares == pytest.approx(np.array(weights) / sum(weights), abs=0.002)


def test_a_random_number_gives_the_token_that_sorting_would():
    """The first release sorted, so this also keeps a seed's text the same."""
    rng = np.random.default_rng(0)
    logits = np.float32(rng.normal(0, 3, (ROWS, TOKENS))).round(1)  # with ties
    settings = [rng.random(ROWS), *(rng.choice(each, ROWS) for each in ([0.3, 1, 4], [0.7, 0.95, 1], [0, 0, 9]))]

    def by_sorting(logits, uniform, temperature, top_p, top_k):
        line = np.argsort(-logits, kind="stable")[: top_k or None]
        sums = np.exp(np.float64(logits[line] - logits.max()) / temperature).cumsum()
        return line[np.searchsorted(sums, uniform * sums[np.searchsorted(sums, top_p * sums[-1])])]

    assert chosen(logits, *settings).tolist() == list(map(by_sorting, logits, *settings))
