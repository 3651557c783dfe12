"""A value as the text that is searched and shown, cut so that its matches are in view."""

import functools
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from data_browser.viewers.paging import PageWindow

CELL_CHARACTERS, WHOLE_CHARACTERS = 1000, 1_000_000
MOST_MARKS, MOST_WHOLE_MARKS = 10, 10_000
_CONTEXT = 90  # characters on either side of a match
_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|.)")
_PASSES_FOR_A_VALUE = re.compile(r"null|true|false|NaN|-?Infinity|-?\d+(\.\d+)?(e[-+]?\d+)?|\[.*\]|\{.*\}|\s*", re.S)


@dataclass(frozen=True)
class Excerpt:
    pieces: list[tuple[str, bool]]  # the text, and whether it is a match
    cut: bool
    more_matches: int  # which are not among the pieces
    kind: str  # "text", "quoted" for text that could be taken for another type, "null", or "value"

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    @property
    def has_match(self) -> bool:
        return any(is_match for _, is_match in self.pieces)


def as_text(value: Any) -> str:
    """Nested values look like JSON, but their strings read as text: a line break is one, and not `\\n`."""
    if isinstance(value, bytes):  # older writers of Parquet store text so
        return value.decode(errors="backslashreplace")
    if not (value is None or isinstance(value, dict | list | bool | float)):
        return str(value)
    try:
        return unescaped(json.dumps(value, ensure_ascii=False, default=as_text))
    except RecursionError:
        return "(nested too deeply to show)"


def unescaped(encoded: str) -> str:
    """JSON with the escapes in its strings resolved."""
    return _ESCAPE.sub(lambda escape: _character(escape[0]), encoded)


@functools.cache
def _character(escape: str) -> str:
    return json.loads(f'"{escape}"')


def excerpt(value: Any, window: PageWindow, *, typed: bool = False) -> Excerpt:
    """All of a short value. Of a long one, the passages around its matches, or else its start.

    `typed` says that the file tells text from other types, as JSON does and CSV does not.
    """
    text = as_text(value)
    found = window.spans(text)
    spans = list(itertools.islice(found, MOST_WHOLE_MARKS))
    limit = WHOLE_CHARACTERS if window.whole else 3 * _CONTEXT if spans else CELL_CHARACTERS
    if len(text) <= limit or not spans:
        passages = [(0, min(len(text), limit))]
    else:
        passages = _around(spans, MOST_WHOLE_MARKS if window.whole else MOST_MARKS, len(text))
    pieces, marked = [("\u2026", False)] * bool(passages[0][0]), 0
    for position, last in passages:
        while marked < len(spans) and spans[marked][0] < last:
            begin, end = spans[marked]
            pieces += [(text[position:begin], False), (text[begin:end], True)]
            position, marked = end, marked + 1
        gap = "" if last == len(text) else "\u2026" if last == passages[-1][1] else "\u2026\n\u2026"
        pieces.append((text[position:last] + gap, False))
    more = len(spans) - marked + sum(1 for _ in found)
    return Excerpt(pieces, passages != [(0, len(text))], more, _kind(value) if typed else "text")


def _around(spans: list[tuple[int, int]], most: int, length: int) -> list[tuple[int, int]]:
    """The stretches of a text of that length that hold its first `most` matches, and no part of another."""
    passages: list[tuple[int, int]] = []
    for begin, end in spans[:most]:
        first = max(begin - _CONTEXT, 0)
        if passages and first <= passages[-1][1]:
            first = passages.pop()[0]
        passages.append((first, min(end + _CONTEXT, length)))
    if len(spans) > most:
        passages[-1] = passages[-1][0], min(passages[-1][1], spans[most][0])
    return passages


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return "quoted" if _PASSES_FOR_A_VALUE.fullmatch(value) else "text"
    return "null" if value is None else "text" if isinstance(value, bytes | dict | list) else "value"
