"""Phrases that give a task's item away. A question is often too short to have 13-grams, so it is sought as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin.data.curation.words import Words, split_words
from marin.data.tasks.items import LETTERS, Item

SHORTEST = 5  # words, of a question together with its answer or its choices
SHORTEST_QUESTION = 8  # alone. "Which of the following statements is true?" has 7, and gives nothing away
LONGEST = 30  # a longer phrase is known by this many of its first words


@dataclass(frozen=True)
class Phrases:
    """For each phrase: the hash of its words, that of its opening, and the index of its item."""

    hashes: np.ndarray
    openings: np.ndarray
    items: np.ndarray


def item_phrases(items: Sequence[Item]) -> Phrases:
    found = [(index, *phrase) for index, item in enumerate(items) for phrase in _phrases(item)]
    words = split_words([text.encode() for _, text, _ in found])
    kept = np.flatnonzero(words.counts >= [least for _, _, least in found])
    runs = words.runs(words.offsets[kept], LONGEST)
    hashes = runs[np.minimum(words.counts[kept], LONGEST) - 1, np.arange(len(kept))]
    return Phrases(hashes, ~runs[SHORTEST - 1], np.array([index for index, _, _ in found], np.int64)[kept])


def _phrases(item: Item) -> list[tuple[str, int]]:
    """The ways in which an item is usually written out, each with the fewest words that make it telling."""
    if not item.cue:  # a passage to be continued
        return [(item.solved, SHORTEST), (f"{item.text} {item.ending}", SHORTEST_QUESTION)]
    right = item.choices[item.answer]
    endings = [right, f"Answer {right}", f"A {right}", " ".join(item.choices), item.menu]
    if len(item.choices) > 1:
        endings += [f"{LETTERS[item.answer]} {right}", "choices " + " ".join(item.choices)]
    return [(item.text, SHORTEST_QUESTION), *((f"{item.text} {ending}", SHORTEST) for ending in endings)]


def openings_in(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """Every run that could open a phrase, and its first word. The hash is inverted, to differ from a whole phrase's."""
    hashes, first = words.ngrams(SHORTEST)
    return ~hashes, first


def candidate_phrases(words: Words, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each run of a phrase's length that starts at a word of `first`, and its document."""
    documents = np.searchsorted(words.offsets, first, "right") - 1
    lengths = np.arange(1, LONGEST + 1)[:, None]
    fits = (lengths >= SHORTEST) & (first + lengths <= words.offsets[documents + 1])
    return words.runs(first, LONGEST)[fits], np.broadcast_to(documents, fits.shape)[fits]
