"""Phrases that give a task's item away. A question is often too short to have 13-grams, so it is sought as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from marin.data.curation.words import Words, split_words
from marin.data.tasks.answers import boxed, final_number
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


def item_phrases(items: Sequence[Item], *, unicode: bool = True) -> Phrases:
    found = [(index, *phrase) for index, item in enumerate(items) for phrase in _phrases(item)]
    words = split_words([text.encode() for _, text, _ in found], unicode=unicode)
    lengths = words.length(words.offsets[:-1], words.offsets[1:])
    kept = np.flatnonzero(lengths >= [least for _, _, least in found])
    first = words.offsets[kept]
    hashes = words.hash_of(first, words.end_of(first, np.minimum(lengths[kept], LONGEST)))
    openings = ~words.hash_of(first, words.end_of(first, SHORTEST))
    return Phrases(hashes, openings, np.array([index for index, _, _ in found], np.int64)[kept])


def _phrases(item: Item) -> list[tuple[str, int]]:
    """The ways in which an item is usually written out, each with the fewest words that make it telling."""
    right = item.choices[item.answer]
    if item.record and not right:  # a generative item without an answer is known by its question alone
        return [(item.text, SHORTEST_QUESTION)]
    if not item.cue and not item.record:  # a passage to be continued
        return [(item.solved, SHORTEST), (f"{item.text} {item.ending}", SHORTEST_QUESTION)]
    answers = dict.fromkeys([right, *_short_answers(item)])
    endings = [f"{lead}{answer}" for answer in answers for lead in ("", "Answer ", "A ")]
    endings += [" ".join(item.choices), item.menu]
    if len(item.choices) > 1:
        endings += [f"{LETTERS[item.answer]} {right}", "choices " + " ".join(item.choices)]
    return [(item.text, SHORTEST_QUESTION), *((f"{item.text} {ending}", SHORTEST) for ending in endings)]


def _short_answers(item: Item) -> list[str]:
    """The other right answers of a generative item: its aliases, and the result of its worked solution."""
    if not item.record:
        return []
    references = item.references or (item.choices[item.answer],)
    results = (final_number(text) for text in references if "####" in text)
    return list(filter(None, (*references, *results, *map(boxed, references))))


def openings_in(words: Words) -> tuple[np.ndarray, np.ndarray]:
    """Every run that could open a phrase, and its first word. The hash is inverted, to differ from a whole phrase's."""
    hashes, first = words.ngrams(SHORTEST)
    return ~hashes, first


def candidate_phrases(words: Words, first: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The hash of each run of a phrase's length that starts at a word of `first`, and its document."""
    documents = np.searchsorted(words.offsets, first, "right") - 1
    ends = words.end_of(first, np.arange(SHORTEST, LONGEST + 1)[:, None])
    lengths, runs = np.nonzero(ends <= words.offsets[documents + 1])
    return words.hash_of(first[runs], ends[lengths, runs]), documents[runs]
