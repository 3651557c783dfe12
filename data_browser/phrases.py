"""Finding a phrase in text as a person reads it."""

import re
import unicodedata
from collections.abc import Iterator

import regex

LONGEST_PHRASE = 500
# Spelled out, since `\s` means only ASCII's to the engine that searches whole shards.
_SPACE = "[ \t-\r\x1c-\x1f\x85\xa0\u1680\u2000-\u200a\u2028\u2029\u202f\u205f\u3000]"
_ALIKE = {spelling: group for group in (("ss", "ß"), ("'", "\u2018", "\u2019"), ('"', "“", "”")) for spelling in group}
_UNSPACED = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Line_Break=SA}]")


class Phrase:
    """It matches in any case, with any white space for a space, and however accents and quotation marks are written.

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
    for letter in regex.findall(r"[sS]{2}(?!\p{M})|\X", word):
        forms = {letter, *(unicodedata.normalize(form, letter) for form in ("NFC", "NFD"))}
        spellings = sorted(map(re.escape, forms | set(_ALIKE.get(letter.lower(), ()))))
        if pattern and _UNSPACED.match(letter):  # such a script breaks its lines between any two letters
            pattern += r"(?:\r?\n)?"
        pattern += spellings[0] if len(spellings) == 1 else f"(?:{'|'.join(spellings)})"
    return pattern
