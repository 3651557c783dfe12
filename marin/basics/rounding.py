"""Rounding for floats that end up in a key."""


def six_digits(value: float) -> float:
    """Round to six significant digits: the last bits of `pow` and `log` differ between platforms, and keys must not."""
    return float(f"{value:.6g}")
