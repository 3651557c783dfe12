"""Finding the answer in what a model wrote, and comparing it with the right one. Nothing here runs the text.

Generative tasks and the built-in rewards of reinforcement learning both judge by these.
"""

import re
import unicodedata
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

REGEX, GSM8K = "regex:", "harness:gsm8k"
STRICT, FLEXIBLE = "harness:strict-match", "harness:flexible-extract"  # the harness's two filters for GSM8K

# A minus counts only where it cannot be a subtraction or a hyphen, so "10-5" ends in 5 and "x = -5" in -5.
_NUMBER = re.compile(
    r"""(?x)
    (?P<minus> (?<![0-9A-Za-z)\]]) [-\u2212] (?:\\?\$|[£€¥])? )?
    (?P<digits>
        (?: \d{1,3} (?:,\d{3}(?!\d))+ | \d+ ) (?:\.\d+)? (?:[eE][-+]?\d{1,3}(?!\d))?
      | (?<![\w.)]) \.\d+
    )
    (?: / (?P<below> [1-9]\d* ) )?
    """
)
_LATEX_FRACTION = re.compile(r"\\[dt]?frac\{(-?\d+)\}\{(\d+)\}")
# Chat models write Markdown, whose headings "#### Step 1" and "#### 1. Add them" mark nothing.
_MARKED = re.compile(r"(?<!#)####[ \t]*(?=[-\u2212$£€¥.]*\d)(?!\d+[.):][ \t]+\S)(.*)")
_BOX = "\\boxed{"


def final_number(text: str) -> str | None:
    """The number that a text gives as its result, without thousands separators, or None if it has no number.

    It is the one after GSM8K's mark `####`, or else the last in the last `\\boxed{}`, or else the last of all.
    """
    text = _LATEX_FRACTION.sub(r"\1/\2", text.replace("{,}", ",").replace(",\\!", ","))
    if marked := _MARKED.search(text):
        found = list(_NUMBER.finditer(marked[1]))[:1]
    else:
        found = list(_NUMBER.finditer(boxed(text) or text))
    if not found:
        return None
    minus, digits, below = found[-1].group("minus", "digits", "below")
    return ("-" if minus else "") + digits.replace(",", "") + (f"/{below}" if below else "")


def boxed(text: str) -> str | None:
    """What the last `\\boxed{...}` holds, as in the solutions of MATH. None if there is none, or it is not closed."""
    _, found, rest = text.rpartition(_BOX)
    depth = 1
    for brace in re.finditer(r"(?<!\\)[{}]", rest if found else ""):
        depth += 1 if brace[0] == "{" else -1
        if not depth:
            return rest[: brace.start()].strip()
    return None


def first_line(text: str) -> str | None:
    """The first line that is not blank."""
    return text.strip().partition("\n")[0].strip() or None


def matched(pattern: str, text: str, *, last: bool = False) -> str | None:
    """A pattern's first match, or its last. Of a pattern with groups, it is the first group that holds something."""
    if not (matches := list(re.finditer(pattern, text))):
        return None
    match = matches[-1 if last else 0]
    return next((group.strip() for group in match.groups() or [match[0]] if group), None)


def same_number(written: str, reference: str) -> bool:
    """Whether both texts have a final number, and of the same value: 1,000 is 1000.0, and 1/2 is 0.5."""
    given, right = final_number(written), final_number(reference)
    return given is not None and right is not None and _value(given) == _value(right)


def same_text(written: str, reference: str) -> bool:
    """Whether two texts are equal but for the space around them, and for how Unicode composes their accents."""
    given, right = (unicodedata.normalize("NFC", text.strip()) for text in (written, reference))
    return given == right


def same_words(written: str, reference: str) -> bool:
    """As `same_text`, but whatever their case and spacing, and with or without a closing full stop."""
    given, right = (" ".join(text.casefold().split()).rstrip(".。") for text in (written, reference))
    return same_text(given, right)


def same_in_harness(written: str, reference: str) -> bool:
    """How lm-evaluation-harness compares answers to GSM8K. It compares texts, so 18.00 is not 18."""
    given, right = (
        re.sub(r"\.$", "", re.sub("[,$]", "", text).rpartition("#### ")[2]).lower() for text in (written, reference)
    )
    return given == right


def _value(number: str) -> Fraction:
    # Through Decimal, since `int` refuses the thousands of digits that a model in a loop may write.
    above, _, below = number.partition("/")
    return Fraction(Decimal(above)) / Fraction(Decimal(below or 1))


EXTRACTORS: dict[str, Callable[[str], str | None]] = {
    "line": first_line,
    "number": final_number,
    "boxed": boxed,
    STRICT: lambda text: matched(r"#### (-?[0-9.,]+)", text),
    FLEXIBLE: lambda text: matched(r"(-?[$0-9.,]{2,})|(-?[0-9]+)", text, last=True),
}
METRICS = {"exact": same_text, "loose": same_words, "number": same_number, GSM8K: same_in_harness}


def extracted(extractor: str, text: str) -> str | None:
    """What a built-in extractor finds: one of `EXTRACTORS`, or a pattern after "regex:"."""
    return matched(extractor.removeprefix(REGEX), text) if extractor.startswith(REGEX) else EXTRACTORS[extractor](text)


def final_answer(extractor: object, reference: str) -> str:
    """What an answer is compared with. If the reference is a worked solution, that is its result."""
    return (extractor in ("number", "boxed") and EXTRACTORS[str(extractor)](reference)) or reference
