"""A training step's config as columns of a table, from the record of its attempt: no code of the run's is loaded."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from marin.executor.config.annotations import fields_of
from marin.executor.config.differences import render
from marin.executor.config.encoding import child_path
from marin.executor.store.redaction import redact_url
from marin.executor.upkeep.catalog import label_of
from marin.model import ModelConfig, OptimizerConfig
from marin.train.config import TrainConfig

if TYPE_CHECKING:
    from marin.executor.store.records import Start

_STRETCH = ("$class", "legs", "start", "start_step", "stop_step")  # these describe one step, and not its run
_OWN_CLASSES = {kind.__name__: kind for kind in (TrainConfig, ModelConfig, OptimizerConfig)}


def settings_of(start: Start) -> dict[str, Any]:
    """Numbers, text, booleans and None, by dotted name. A part is its class's name, and an input is STEP:KEY."""
    config = _completed(start.identity["config"])
    if not isinstance(config, dict):
        return {}
    settings: dict[str, Any] = {}
    for name in (name for name in config if name not in _STRETCH):
        settings |= dict(_flattened(config[name], name, start.inputs))
    for index, leg in enumerate(config.get("legs", ())):
        if plan := start.inputs.get(f"legs[{index}].mixture.plan"):
            settings[f"mixture.{leg['kind']}"] = _origin(plan)
        if leg["kind"] == "fork":
            settings["fork_step"] = leg["step"]
    return settings


def _completed(tree: Any) -> Any:
    """A record leaves out an `added` field that has its legacy value."""
    kind = _OWN_CLASSES.get(tree.get("$class", "")) if isinstance(tree, dict) else None
    if kind is None:
        return tree
    omitted = (field for field in fields_of(kind) if field.name not in tree and field.legacy is not dataclasses.MISSING)
    return tree | {field.name: field.legacy for field in omitted if _is_plain(field.legacy)}


def _flattened(tree: Any, path: str, inputs: Mapping[str, dict]) -> Iterator[tuple[str, Any]]:
    if path in inputs:
        yield path, _origin(inputs[path])
    elif isinstance(tree, dict) and ("$class" in tree or not any(key.startswith("$") for key in tree)):
        for name, value in _completed(tree).items():
            yield from [(path, value)] if name == "$class" else _flattened(value, child_path(path, name), inputs)
    else:
        yield path, tree if _is_plain(tree) else render(tree)


def _is_plain(value: Any) -> bool:
    return value is None or isinstance(value, str | int | float)


def _origin(ref: Mapping[str, Any]) -> str:
    return label_of(ref["step"], ref["key"]) if "step" in ref else redact_url(ref["url"])
