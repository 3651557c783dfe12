"""Counts, FLOPs and factors in the short forms that tables and charts show."""

from marin.basics.number_text import SUFFIXES


def short_count(value: float) -> str:
    """`22.8B`, for parameters and tokens."""
    value = float(f"{value:.3g}")
    for suffix in "TBMk":
        if value >= (unit := SUFFIXES[suffix.lower()]):
            return f"{value / unit:g}{suffix}"
    return f"{value:g}"


def short_flops(value: float) -> str:
    """`2.61e24`."""
    return f"{value:.2e}".replace("e+0", "e").replace("e+", "e")


def short_factor(value: float) -> str:
    """`337x`, `5.9x`."""
    return f"{value:,.0f}x" if value >= 10 else f"{value:.2g}x"
