"""What Unicode says about the characters outside ASCII: which are equivalent, and which make up words.

The properties come from the `regex` library, and normalization from Python's `unicodedata`.
"""

import functools
import sys
import unicodedata
from enum import IntEnum

import numpy as np
import regex


class Kind(IntEnum):
    SEPARATOR = 1  # spaces, punctuation and symbols
    MARK = 2  # accents and vowel signs, which belong to the character before them
    SPACED = 3  # a letter or digit of a script that separates its words
    IDEOGRAPH = 4  # a Chinese or Japanese character
    UNSPACED = 5  # a letter of Thai, Lao, Khmer, Burmese and the like, in which only a dictionary could find the words


# The first pattern that matches decides. Private and unassigned characters may be letters, so they tell texts apart.
_PATTERNS = {
    Kind.MARK: r"\p{M}",
    Kind.SEPARATOR: r"[^\p{L}\p{N}\p{Co}\p{Cn}]",
    Kind.IDEOGRAPH: r"[\p{Ideographic}\p{Line_Break=ID}\p{Line_Break=CJ}\p{Line_Break=NS}]",
    Kind.UNSPACED: r"[\p{Line_Break=SA}\p{Line_Break=AK}\p{Line_Break=AP}\p{Line_Break=AS}]",
    Kind.SPACED: r".",
}
_IGNORABLE = regex.compile(r"\p{Default_Ignorable_Code_Point}+")
# As in Unicode's stream-safe text, 30 marks in a row are enough. Normalizing a longer run would take quadratic time.
_EXCESS_MARKS = regex.compile(r"([\p{M}\p{Grapheme_Extend}]{30})[\p{M}\p{Grapheme_Extend}]+")
_LINE_ENDS = {"\x85": "\n", "\u2028": "\n", "\u2029": "\n\n"}
_ASCII = bytes(range(128))
_FEW_CHARACTERS = 16

_kinds = np.zeros(sys.maxunicode + 1, np.uint8)  # filled in as characters turn up, since all would take seconds


def wide_characters(text: bytes) -> str:
    """The text's characters outside ASCII, in order."""
    return text.translate(None, _ASCII).decode()


def kinds_of(characters: str) -> np.ndarray:
    points = np.frombuffer(characters.encode("utf-32-le"), np.uint32)
    for point in np.unique(points[_kinds[points] == 0]).tolist():
        _kinds[point] = next(kind for kind, pattern in _PATTERNS.items() if regex.match(pattern, chr(point)))
    return _kinds[points]


def folded(text: bytes) -> bytes:
    """One spelling for all widths, ligatures, cases and ways to write an accent, and no invisible characters.

    Two texts fold alike when Unicode's NFKC_Casefold makes them equal. They are left decomposed, which is much faster.
    """
    wide = wide_characters(text)
    few = set(wide) if 8 * len(wide) < len(text) else None
    if few is None or len(few) > _FEW_CHARACTERS or any(map(unicodedata.combining, few)):
        return _fold(text.decode()).encode()
    for character in few:  # most English text has only some quotes and dashes, and need not be decoded for those
        text = text.replace(*_replacement(character))
    return text.lower()


def _fold(text: str) -> str:
    text = _EXCESS_MARKS.sub(r"\1", _IGNORABLE.sub("", text))
    for line_end, plain in _LINE_ENDS.items():
        text = text.replace(line_end, plain)
    return unicodedata.normalize("NFKD", unicodedata.normalize("NFKD", text).casefold())


@functools.cache
def _replacement(character: str) -> tuple[bytes, bytes]:
    return character.encode(), _fold(character).encode()
