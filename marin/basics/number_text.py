"""Reading numbers as people, spreadsheets and scripts write them."""

import math
import re
import unicodedata
from collections.abc import Iterable

SUFFIXES = {"": 1.0, "k": 1e3, "m": 1e6, "b": 1e9, "bn": 1e9, "g": 1e9, "t": 1e12}
_NUMBER = re.compile(r"\+?(?P<digits>[\d.,]*\d[.,]?)(?P<exponent>e[+-]?\d{1,3})?\s*(?P<suffix>[a-z]*)")
_GROUP_GAP = re.compile(r"(?<=\d)[\s_'\u2019](?=\d{3}(?!\d))")
_SIGNED = re.compile(r"(?P<minus>[-\u2212])?(?P<number>.*?)(?P<percent>%)?", re.DOTALL)
# Characters of no width, and the ways in which a spreadsheet is told to keep a number as text.
_WRAPPING = re.compile(r"""[\u200b-\u200f\u2060\ufeff]|^'|^="|"$""")
_GROUPED = re.compile(r"[1-9]\d{0,2}(?P<mark>[.,])(?:\d{2,3}(?P=mark))*\d{3}")


def parse_quantity(text: str, decimal_mark: str | None = ".") -> float:
    """Read `1.6B`, `48e9`, `1,600,000` or `3,14`. Raises ValueError with the rest of a sentence about `text`.

    `decimal_mark` matters only for text that can be read both ways, such as `1,600`. None refuses such text.
    """
    text = _WRAPPING.sub("", unicodedata.normalize("NFKC", text)).strip().lower()
    match = _NUMBER.fullmatch(_GROUP_GAP.sub("", text))
    if not match or match["suffix"] not in SUFFIXES:
        raise ValueError("is not a number of zero or more. Write it like 1600000, 1.6M or 1.6e6")
    digits = _plain_digits(match["digits"], decimal_mark, scientific=bool(match["exponent"]))
    # Multiplying before rounding would make 4.1B and 4100000000 differ in the last bit.
    value = float(f"{float(digits + (match['exponent'] or '')) * SUFFIXES[match['suffix']]:.15g}")
    if not math.isfinite(value):
        raise ValueError("is too large")
    return value


def _plain_digits(digits: str, decimal_mark: str | None, *, scientific: bool) -> str:
    marks = [character for character in digits if character in ".,"]
    if not marks:
        return digits
    if (grouped := _GROUPED.fullmatch(digits)) and not scientific:
        if len(marks) == 1 and decimal_mark is None:
            thousands, decimal = digits.replace(marks[0], ""), digits.replace(",", ".")
            raise ValueError(f"could mean {thousands} or {float(decimal):g}. Write it without a thousands separator")
        if len(marks) > 1 or grouped["mark"] != decimal_mark:
            return digits.replace(grouped["mark"], "")
    whole, _, fraction = digits.rpartition(marks[-1])
    if len(marks) > 1 and (marks[-1] in whole or not _GROUPED.fullmatch(whole)):
        raise ValueError("has its separators in odd places. Write it like 1600000, 1.6M or 1.6e6")
    return f"{re.sub('[.,]', '', whole)}.{fraction}"


def decimal_mark_of(numbers: Iterable[str]) -> str | None:
    """The decimal mark of a column, if some of its numbers can be read in only one way, and those agree."""
    plain = (
        digits for number in numbers if (digits := re.sub(r"[^\d.,]", "", number)) and not _GROUPED.fullmatch(digits)
    )
    marks = {found[0] for digits in plain if (found := re.search(r"[.,](?=\d*$)", digits))}
    return marks.pop() if len(marks) == 1 else None


def parse_score(text: str, decimal_mark: str | None) -> float:
    """Like `parse_quantity`, for a number that may also be negative or a percentage."""
    signed = _SIGNED.fullmatch(text.strip())
    assert signed is not None
    value = parse_quantity(signed["number"], decimal_mark)
    return (-value if signed["minus"] else value) / (100 if signed["percent"] else 1)
