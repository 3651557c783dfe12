"""Where an answer goes in a text: after it, with or without a space, or in its blank."""

from collections.abc import Iterable

import regex

# The scripts that put no space between words. Unicode's line-breaking class SA is Thai, Lao, Khmer, Burmese and their
# neighbours. Korean is as wide as Chinese, but has spaces.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Bopomofo}\p{Yi}\p{Tibetan}\p{Line_Break=SA}\u30fc\uff70\uff9e\uff9f"
# Marks that bring their own room: the punctuation and full-width forms of Chinese and Japanese, Ethiopic's word space,
# and the zero-width space.
_OWN_ROOM = r"\u3001-\u303f\u30fb\uff01-\uff65\u1361\u200b"
_TIBETAN_STOP = r"\u0f0d-\u0f12"  # a space follows these

_ENDS_UNSPACED = regex.compile(
    rf"(?r)(?:[{_UNSPACED}](?<![{_TIBETAN_STOP}])[\p{{M}}\p{{N}}\p{{Pi}}\p{{Pf}}\u2014\u2026]*|[{_OWN_ROOM}])\Z"
)
_LAST_WORD_UNSPACED = regex.compile(rf"(?r)[{_UNSPACED}]\S*(?<![{_TIBETAN_STOP}])\Z")
_STARTS_UNSPACED = regex.compile(rf"[{_UNSPACED}{_OWN_ROOM}]")

_IN_A_WORD = rf"[\w--[{_UNSPACED}]]"
_MARKED = r"_{3,}|\[MASK\]|<mask>|\[BLANK\]"
# One or two underscores are a blank only on their own, and not as a subscript, in code or in a name.
_LONE = rf"(?<!{_IN_A_WORD}|[)\]}}|`\\])__?(?!{_IN_A_WORD}|[{{`\\])"
MARKED_BLANK = regex.compile(_MARKED)
ANY_BLANK = regex.compile(f"(?V1){_MARKED}|{_LONE}")


def gap_between(context: str, answers: Iterable[str]) -> str:
    """A space, or nothing where the context's script has none. All the choices of an item get the same gap."""
    end = context[-200:]
    goes_on = _LAST_WORD_UNSPACED.search(end) and any(map(_STARTS_UNSPACED.match, answers))
    return "" if goes_on or _ENDS_UNSPACED.search(end) else " "
