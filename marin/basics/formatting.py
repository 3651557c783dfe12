"""Figures, durations and tables as a person reads them."""

import math
import re
import textwrap
from collections.abc import Sequence
from typing import Any

from marin.basics.numeric import is_number

LINE_CHARACTERS = 110
_SUFFIXES = (("T", 1e12), ("B", 1e9), ("M", 1e6), ("k", 1e3))
# An underscore inside a word is not emphasis.
_MARKDOWN_MARKS = re.compile(r"[\\`*\[\]<>|&~$#]|(?<![^\W_])_|_(?![^\W_])")


def quantity(value: Any) -> str:
    """A number in short, such as 535.5B, 2.81e24, 704 or 0.003. Anything but a number is shown as it is."""
    if not is_number(value) or not math.isfinite(value):
        return str(value)
    if abs(value) >= 1e15:
        return short_flops(value)
    if abs(value) < 1e4:
        return f"{value:,.0f}" if abs(value) >= 1e3 else f"{value:.4g}"
    suffix, size = next((suffix, size) for suffix, size in _SUFFIXES if abs(value) >= size)
    return f"{value / size:.4g}{suffix}"


def plural(count: float, noun: str) -> str:
    return f"{quantity(count)} {noun}{'s' * (count != 1)}"


def column(values: Sequence[Any]) -> list[str]:
    """Format a column of figures: counts in full while they are short enough to read, and large measures as 2.81e24."""
    if all(type(value) is int and abs(value) < 1e12 for value in values):
        return [f"{value:,}" for value in values]
    return [
        _measure(value) if isinstance(value, float) and math.isfinite(value) else quantity(value) for value in values
    ]


def _measure(value: float) -> str:
    if abs(value) >= 1e7:
        return short_flops(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def short_count(value: float) -> str:
    """A count of parameters or tokens to three digits, such as 22.8B."""
    value = float(f"{value:.3g}")
    return next((f"{value / size:g}{suffix}" for suffix, size in _SUFFIXES if value >= size), f"{value:g}")


def short_flops(value: float) -> str:
    """A number of FLOPs, such as 2.61e24."""
    return f"{value:.2e}".replace("e+0", "e").replace("e+", "e")


def short_factor(value: float) -> str:
    """A factor, such as 337x or 5.9x."""
    return f"{value:,.0f}x" if value >= 10 else f"{value:.2g}x"


def first_few(names: Sequence[str], most: int) -> str:
    """A list for a message, such as "a, b and 3 more"."""
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def byte_size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB", "TB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:.3g} PB"


def duration(seconds: float) -> str:
    if seconds < 60:
        return f"{seconds:.1f}s" if seconds < 10 else f"{seconds:.0f}s"
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days:
        return f"{days}d{hours:02d}h"
    return f"{hours}h{minutes:02d}m" if hours else f"{minutes}m{seconds:02d}s"


def printable(text: str) -> str:
    """`text` with control characters escaped. A step's messages may hold them, and a terminal would obey them."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def markdown_escaped(text: str) -> str:
    """`text` with its Markdown and HTML escaped, so that it is shown as it is."""
    return _MARKDOWN_MARKS.sub(r"\\\g<0>", text)


def table(rows: Sequence[Sequence[str]], right_aligned: range = range(0)) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths[-1] = widths[-1] if len(widths) - 1 in right_aligned else 0
    layout = "  ".join(
        f"{{:{'>' if index in right_aligned else '<'}{width or ''}}}" for index, width in enumerate(widths)
    )
    return "\n".join(layout.format(*row).rstrip() for row in rows)


def wrapped(text: str) -> str:
    """A paragraph for the terminal."""
    return textwrap.fill(printable(text), LINE_CHARACTERS)
