"""Checking the numbers in settings, where a boolean does not count as one, and rounding those that go into a key."""

from typing import TypeGuard


def is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def six_digits(value: float) -> float:
    """Round to six significant digits: the last bits of `pow` and `log` differ between platforms, and keys must not."""
    return float(f"{value:.6g}")
