"""Finding a phrase in text as a person reads it."""

import re
import unicodedata
from collections.abc import Iterator

import regex

LONGEST_PHRASE = 500
# Spelled out, since `\s` means only ASCII's to the engine that searches whole shards.
_SPACE = "[ \t-\r\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_SPELLINGS = (
    ("ss", "ß"),
    ("'", "\u2018", "\u2019"),
    ('"', "“", "”"),
    # Text that was taken from a PDF keeps its ligatures.
    ("ff", "\ufb00"),
    ("fi", "\ufb01"),
    ("fl", "\ufb02"),
    ("ffi", "\ufb03", "\ufb00i", "f\ufb01"),
    ("ffl", "\ufb04", "\ufb00l", "f\ufb02"),
)
_ALIKE = {spelling: group for group in _SPELLINGS for spelling in group}
_LETTERS = regex.compile(r"(?:[sS]{2}|[fF]{1,2}[iIlL]|[fF]{2})(?!\p{M})|\X")  # those that may be one are taken together
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}"  # the scripts that put no space between words


class Phrase:
    """It matches in any case, with any white space for a space, and however accents, ligatures and quotes are written.

    Nothing in it is special: `a.*` finds only those three characters. `pattern` suits both `re` and RE2.
    """

    def __init__(self, text: str) -> None:
        self.pattern = f"{_SPACE}+".join(map(_word_pattern, text.split()))
        self._compiled = re.compile(self.pattern, re.IGNORECASE)

    def __bool__(self) -> bool:
        return bool(self.pattern)

    def spans(self, text: str) -> Iterator[tuple[int, int]]:
        """Where each match starts and ends. An empty phrase has none."""
        return (match.span() for match in self._compiled.finditer(text)) if self else iter(())


def _word_pattern(word: str) -> str:
    pattern = ""
    for letter in _LETTERS.findall(word):
        forms = {letter, *(unicodedata.normalize(form, letter) for form in ("NFC", "NFD"))}
        spellings = sorted(map(re.escape, forms | set(_ALIKE.get(letter.lower(), ()))))
        if pattern and regex.match(f"[{UNSPACED}]", letter):  # such a script breaks its lines between any two letters
            pattern += r"(?:\r?\n)?"
        pattern += spellings[0] if len(spellings) == 1 else f"(?:{'|'.join(spellings)})"
    return pattern
