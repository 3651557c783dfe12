"""Lets every reader of a result take the name of its step as well, as in `read_forecast("local/forecast")`."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from marin.errors import MarinError
from marin.executor.step import Input
from marin.executor.store.store import Store
from marin.executor.upkeep import catalog

if TYPE_CHECKING:
    from upath import UPath

type Result = Input | str
type Prefix = str | os.PathLike[str] | None


def result_file(result: Result, file: str, prefix: Prefix) -> UPath:
    """A file of a result. A name is looked up in the store at `prefix`, and must be of a step that wrote that file."""
    if isinstance(result, Input):
        return result.path / file
    if not isinstance(result, str):
        raise MarinError(f"Give a step's name, or a result such as outcome[step], and not {result!r}.")
    store = Store(prefix)
    entry = catalog.find(store, result)
    attempt = catalog.shown_attempt(entry)
    if (state := catalog.attempt_state(attempt)) != "done":
        raise MarinError(f"{result} has no result: it is {state}. Run its experiment to the end.")
    if file not in attempt.content.manifest:
        raise MarinError(f"{result} is another kind of step: it wrote no {file}. `marin ls` lists the steps.")
    if problems := attempt.damage():
        raise MarinError(f"{result} is damaged: {problems[0]}. Launch its experiment again to rebuild it.")
    if result.strip("/") == entry.name and store.launched_keys([entry.name]).get(entry.name) != entry.key:
        print(f"Warning: the latest launch has not reached {result}. This is an earlier launch's.", file=sys.stderr)
    return attempt.content.path / file
