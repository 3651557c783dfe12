"""The JSON files that Marin's stages write. Each says its format, so that an older Marin refuses a newer file."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

FORMAT = 1
_field_types = functools.cache(get_type_hints)


def write_stored(file: UPath, fields: Mapping[str, Any]) -> None:
    file.write_bytes(json.dumps({"format": FORMAT, **fields}, indent=1).encode())


def read_stored(file: UPath) -> dict[str, Any]:
    try:
        return without_format(json.loads(file.read_bytes()), str(file))
    except FileNotFoundError:
        raise MarinError(
            f"There is no {file.name} in {file.parent}. Give the result of the step that writes it."
        ) from None


def without_format(fields: Mapping[str, Any], what: str) -> dict[str, Any]:
    require_known_format(fields["format"], what)
    return {name: value for name, value in fields.items() if name != "format"}


def require_known_format(version: int, what: str) -> None:
    if version > FORMAT:
        raise MarinError(f"{what} is in format {version}, and this Marin reads up to {FORMAT}. Upgrade Marin.")


def from_plain(kind: Any, value: Any) -> Any:
    """The inverse of `dataclasses.asdict`: JSON as the dataclass `kind`. Keys that are not its fields are ignored.

    draccus is not used, since it turns whole numbers into floats, which would change the bytes of later results.
    """
    origin, inner = get_origin(kind), get_args(kind)
    if dataclasses.is_dataclass(kind) and isinstance(kind, type):
        types = _field_types(kind)
        return kind(**{name: from_plain(types[name], value[name]) for name in types if name in value})
    if origin in (list, tuple):
        return origin(from_plain(inner[0], item) for item in value)
    if origin is dict:
        return {key: from_plain(inner[1], value[key]) for key in value}
    return from_plain(inner[0], value) if inner and value is not None else value  # `inner` is that of `X | None`
