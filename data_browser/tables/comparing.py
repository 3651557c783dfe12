"""The words that two documents share, and those in which they differ."""

import unicodedata
from typing import NamedTuple

import regex

from data_browser.excerpts import Span
from data_browser.phrases import UNSPACED
from marin.data.curation.contamination import NGRAM_WORDS
from marin.data.curation.minhash import SHINGLE_WORDS
from marin.data.curation.phrases import SHORTEST

COMPARED_CHARACTERS = 1_000_000
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}\xad]--[{UNSPACED}]]+")


def shared_spans(text: str, other: str) -> tuple[list[Span], list[Span]]:
    """In each text, the passages that the other has too: of 13 words or more, or failing that of a task's phrase."""
    ours, theirs = _words(text), _words(other)
    for length in (NGRAM_WORDS, SHORTEST):
        if any(covered := _covered(ours, theirs, length)):
            break
    return _spans(ours, covered), _spans(theirs, _covered(theirs, ours, length))


def differing_spans(text: str, other: str) -> tuple[list[Span], list[Span]]:
    """In each text, the words that are in no run of three that the other has."""
    ours, theirs = _words(text), _words(other)
    return (
        _spans(ours, [not shared for shared in _covered(ours, theirs, SHINGLE_WORDS)]),
        _spans(theirs, [not shared for shared in _covered(theirs, ours, SHINGLE_WORDS)]),
    )


class _Words(NamedTuple):
    folded: list[int]
    spans: list[Span]

    def runs(self, length: int) -> list[int]:
        return [hash(run) for run in zip(*(self.folded[shift:] for shift in range(length)), strict=False)]


def _words(text: str) -> _Words:
    spans = [match.span() for match in _WORD.finditer(text[:COMPARED_CHARACTERS])]
    plain = (unicodedata.normalize("NFKD", text[start:end].replace("\xad", "")).casefold() for start, end in spans)
    return _Words(list(map(hash, plain)), spans)


def _covered(words: _Words, other: _Words, length: int) -> list[bool]:
    """Which words lie in a run of `length` that `other` has too."""
    known, covered = set(other.runs(length)), [False] * len(words.spans)
    for first, run in enumerate(words.runs(length)):
        if run in known:
            covered[first : first + length] = [True] * length
    return covered


def _spans(words: _Words, chosen: list[bool]) -> list[Span]:
    spans: list[Span] = []
    for index, (start, end) in enumerate(words.spans):
        if chosen[index]:
            spans.append((spans.pop()[0] if index and chosen[index - 1] else start, end))
    return spans
