"""The JSON files that Marin's stages write. Each says its format, so that an older Marin refuses a newer file."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from marin.errors import MarinError

if TYPE_CHECKING:
    from upath import UPath

FORMAT = 1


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
