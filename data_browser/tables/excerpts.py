"""Text with parts of it marked: the matches of a search, or what two documents share or do not."""

import bisect
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import regex

from data_browser.phrases import UNSPACED
from marin.data.curation.contamination import NGRAM_WORDS
from marin.data.curation.minhash import SHINGLE_WORDS
from marin.data.curation.phrases import SHORTEST

COMPARED_CHARACTERS = 1_000_000
_LEAD_CHARACTERS = 60  # of an excerpt, before its first mark
_WORD = regex.compile(rf"(?V1)[{UNSPACED}]\p{{M}}*|[[\p{{L}}\p{{N}}\p{{M}}\xad]--[{UNSPACED}]]+")

type Span = tuple[int, int]


class Piece(NamedTuple):
    """`mark` is "match", "shared", "differs" or nothing."""

    text: str
    mark: str = ""


def marked(text: str, spans: Sequence[Span], mark: str, start: int = 0, end: int | None = None) -> list[Piece]:
    """`text[start:end]` in pieces. The spans are in order, and do not overlap."""
    pieces, end = [], len(text) if end is None else end
    for first, last in spans[bisect.bisect_right(spans, start, key=lambda span: span[1]) :]:
        if first >= end:
            break
        pieces += [Piece(text[start:first]), Piece(text[max(first, start) : min(last, end)], mark)]
        start = last
    return [piece for piece in (*pieces, Piece(text[start:end])) if piece.text]


def excerpt(text: str, spans: Sequence[Span], mark: str, length: int, windows: int = 1) -> list[Piece]:
    """About `length` characters in up to `windows` stretches, each of which begins just before a span.

    A match is never cut short. Without spans, it is the start of the text.
    """
    pieces: list[Piece] = []
    end = 0
    length //= 1 if len(text) <= length else max(min(windows, len(spans)), 1)
    for first, last in spans or [(0, 0)]:
        if pieces and first < end:
            continue
        start = 0 if len(text) <= length else max(first - _LEAD_CHARACTERS, end)
        pieces += [Piece(" \u2026 " if end else "\u2026")] * (start > end)
        end = start + length
        if mark == "match":
            last = spans[bisect.bisect_left(spans, (end, 0)) - 1][1] if spans else 0
            end = max(end, min(last, end + 10 * length))
        pieces += marked(text, spans, mark, start, end)
        if not (windows := windows - 1):
            break
    return pieces + [Piece("\u2026")] * (end < len(text))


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
