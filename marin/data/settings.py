"""Converting what a user gives as a setting, so that Python and a data file take the same values."""

import dataclasses
import datetime
import difflib
import functools
import math
import numbers
import os
import reprlib
import typing
from collections.abc import Collection, Mapping
from typing import Any

from marin import ExecutorStep, Input
from marin.errors import MarinError

BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}
_SHORT = reprlib.Repr(maxstring=60, maxother=60)


def is_path(value: Any) -> bool:
    """Whether it is a `Path`, or a `UPath`, which for a remote place is no `os.PathLike`."""
    return isinstance(value, os.PathLike) or hasattr(value, "storage_options")


def require_range(name: str, value: float | None, low: float, high: float = float("inf")) -> None:
    if value is not None and not low <= value <= high:
        bounds = f"at least {low:,}" if high == float("inf") else f"between {low:,} and {high:,}"
        raise MarinError(f"`{name}` is {value}, and must be {bounds}.")


def refuse_step(value: Any, where: str) -> None:
    if isinstance(value, ExecutorStep):
        raise MarinError(f"`{where}` is the step {value.name}. To read what it writes, pass `step.output`.")


def as_mapping(value: Any, where: str, known: Collection[str] | None = None) -> dict[str, Any]:
    """A copy of `value`, whose names must be among the `known`. None counts as empty."""
    if value is None:
        return {}
    if not isinstance(value, Mapping) or not all(isinstance(key, str) for key in value):
        raise MarinError(f"{where} must consist of `name: value` entries.")
    for key in value:
        if known is not None and key not in known:
            close = difflib.get_close_matches(key[:100].lower(), known, n=1)
            remedy = f"Did you mean `{close[0]}`?" if close else f"It takes: {', '.join(known)}."
            raise MarinError(f"{where} has the unknown setting {key[:100]!r}. {remedy}")
    return dict(value)


def convert_fields(record: Any) -> None:
    """Give each single-valued field of a frozen dataclass its declared type. None stands for the field's default."""
    for name, (kind, default) in _single_values(record.__class__).items():
        value = getattr(record, name)
        if value is None and default is not dataclasses.MISSING:
            object.__setattr__(record, name, default)
        elif not (name == "embedding" and callable(value)):
            object.__setattr__(record, name, converted(value, kind, name))


def converted_settings(owner: type, given: Mapping[str, Any], where: str) -> dict[str, Any]:
    """The arguments for the dataclass `owner`, so that an error can say `where` they were given."""
    kinds = _single_values(owner)
    return {
        name: converted(value, kinds[name][0], f"{where}.{name}") if name in kinds else value
        for name, value in given.items()
        if value is not None
    }


@functools.cache
def _single_values(owner: Any) -> dict[str, tuple[type, Any]]:
    """The type and default of each field that holds text, a number or a truth value. Of a union, the first counts."""
    hints = {name: (typing.get_args(hint) or [hint])[0] for name, hint in typing.get_type_hints(owner).items()}
    fields = (field for field in dataclasses.fields(owner) if field.default_factory is dataclasses.MISSING)
    return {f.name: (hints[f.name], f.default) for f in fields if hints[f.name] in _KINDS and f.name != "sources"}


def converted(value: Any, kind: type, where: str) -> Any:
    refuse_step(value, where)
    if isinstance(value, Input) and where.rpartition(".")[2] in ("url", "examples"):
        return value
    if isinstance(value, Mapping | list | tuple | set) or value is None:
        hint = " In YAML, put text that starts with `[` or `{` in quotes." if kind is str else ""
        raise MarinError(f"`{where}` must be one value: {_KINDS[kind]}.{hint}")
    try:
        return {bool: _as_bool, int: _as_int, float: _as_float, str: _as_text}[kind](value)
    except (KeyError, TypeError, ValueError, OverflowError):
        raise MarinError(f"`{where}` is {_SHORT.repr(value)}, and must be {_KINDS[kind]}.") from None


def _as_bool(value: Any) -> bool:
    return BOOLEANS[value.lower()] if isinstance(value, str) else {0: False, 1: True}[value]


def _as_float(value: Any) -> Any:
    number = float(value)  # this refuses an integer that is too large, too
    return value if isinstance(value, numbers.Real) else number


def _as_int(value: Any) -> Any:
    if (number := float(value)) == math.inf and isinstance(value, float):
        return value  # as in `max_bad_records=math.inf`
    if not number.is_integer():
        raise ValueError
    return int(number) if isinstance(value, str) and not value.lstrip("+-").isdigit() else int(value)


def _as_text(value: Any) -> str:
    if isinstance(value, os.PathLike):
        value = os.fsdecode(value)
    # A `pin` may well be a number or a date.
    if not (isinstance(value, str | numbers.Real | datetime.date) or is_path(value)) or "\0" in str(value):
        raise ValueError
    return str(value)
