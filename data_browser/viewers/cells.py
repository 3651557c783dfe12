"""A value, a line or a name as the text that is searched and shown."""

import functools
import itertools
import json
import re
from dataclasses import dataclass
from typing import Any

from data_browser.excerpts import CONTEXT_CHARACTERS, Piece, around, stitched
from data_browser.viewers.paging import PageWindow

CELL_CHARACTERS, WHOLE_CHARACTERS = 1000, 1_000_000
MOST_MARKS, MOST_WHOLE_MARKS = 10, 10_000
_ESCAPE = re.compile(r"\\(?:u[0-9a-f]{4}|.)")
_PASSES_FOR_A_VALUE = re.compile(r"null|true|false|NaN|-?Infinity|-?\d+(\.\d+)?(e[-+]?\d+)?|\[.*\]|\{.*\}|\s*", re.S)


@dataclass(frozen=True)
class Cell:
    pieces: list[Piece]
    cut: bool
    more_matches: int  # which are not among the pieces
    kind: str  # "text", "quoted" for text that could be taken for another type, "null", or "value"

    @property
    def text(self) -> str:
        return "".join(text for text, _ in self.pieces)

    @property
    def has_match(self) -> bool:
        return any(piece.mark for piece in self.pieces)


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


def cell_of(value: Any, window: PageWindow, *, typed: bool = False) -> Cell:
    """All of a short value. Of a long one, the passages around its matches, or else its start.

    `typed` says that the file tells text from other types, as JSON does and CSV does not.
    """
    text = as_text(value)
    found = window.spans(text)
    spans = list(itertools.islice(found, MOST_WHOLE_MARKS))
    limit = WHOLE_CHARACTERS if window.whole else 3 * CONTEXT_CHARACTERS if spans else CELL_CHARACTERS
    if len(text) <= limit or not spans:
        stretches = [(0, min(len(text), limit))]
    else:
        stretches = around(spans, MOST_WHOLE_MARKS if window.whole else MOST_MARKS, len(text))
    pieces = stitched(text, spans, "match", stretches, "\u2026\n\u2026")
    more = len(spans) - sum(1 for piece in pieces if piece.mark) + sum(1 for _ in found)
    return Cell(pieces, stretches != [(0, len(text))], more, _kind(value) if typed else "text")


def _kind(value: Any) -> str:
    if isinstance(value, str):
        return "quoted" if _PASSES_FOR_A_VALUE.fullmatch(value) else "text"
    return "null" if value is None else "text" if isinstance(value, bytes | dict | list) else "value"
