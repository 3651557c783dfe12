"""Text with parts of it marked, and cut so that they are in view."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

CONTEXT_CHARACTERS = 90  # on either side of a match
_LEAD_CHARACTERS = 60  # of an excerpt, before its first mark

type Span = tuple[int, int]


class Piece(NamedTuple):
    """`mark` is "match", "shared", "differs" or nothing."""

    text: str
    mark: str = ""


def marked(text: str, spans: Sequence[Span], mark: str, start: int, end: int) -> list[Piece]:
    """`text[start:end]` in pieces. The spans are in order, and do not overlap."""
    pieces = []
    inside = bisect.bisect_right(spans, start, key=lambda span: span[1]), bisect.bisect_left(spans, (end, 0))
    for first, last in spans[slice(*inside)]:
        pieces += [Piece(text[start:first]), Piece(text[max(first, start) : min(last, end)], mark)]
        start = last
    return [piece for piece in (*pieces, Piece(text[start:end])) if piece.text]


def stitched(text: str, spans: Sequence[Span], mark: str, stretches: Sequence[Span], gap: str) -> list[Piece]:
    """These stretches of the text, with `gap` between them and an ellipsis for an end that is left out."""
    pieces: list[Piece] = []
    reached = 0
    for start, end in stretches:
        pieces += [Piece(gap if reached else "\u2026")] * (start > reached)
        pieces += marked(text, spans, mark, start, end)
        reached = end
    return pieces + [Piece("\u2026")] * (reached < len(text))


def excerpt(text: str, spans: Sequence[Span], mark: str, length: int, windows: int = 1) -> list[Piece]:
    """About `length` characters in up to `windows` stretches, each of which begins just before a span.

    A match is never cut short. Without spans, it is the start of the text.
    """
    stretches: list[Span] = []
    end = 0
    length //= 1 if len(text) <= length else max(min(windows, len(spans)), 1)
    for first, last in spans or [(0, 0)]:
        if first < end:
            continue
        start = 0 if len(text) <= length else max(first - _LEAD_CHARACTERS, end)
        end = start + length
        if mark == "match":
            last = spans[bisect.bisect_left(spans, (end, 0)) - 1][1] if spans else 0
            end = max(end, min(last, end + 10 * length))
        stretches.append((start, end))
        if len(stretches) == windows:
            break
    return stitched(text, spans, mark, stretches, " \u2026 ")


def around(spans: Sequence[Span], most: int, length: int) -> list[Span]:
    """The stretches of a text of that length that hold its first `most` matches, and no part of another."""
    stretches: list[Span] = []
    for begin, end in spans[:most]:
        first = max(begin - CONTEXT_CHARACTERS, 0)
        if stretches and first <= stretches[-1][1]:
            first = stretches.pop()[0]
        stretches.append((first, min(end + CONTEXT_CHARACTERS, length)))
    if len(spans) > most:
        stretches[-1] = stretches[-1][0], min(stretches[-1][1], spans[most][0])
    return stretches
