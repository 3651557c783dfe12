"""A config as canonical JSON, the inputs and code found in it, and the copy of it that a step receives.

docs/keys.md specifies the encoding. Changing it orphans stored results.
"""

import copy
import dataclasses
import datetime
import enum
import functools
import inspect
import math
import numbers
import re
from collections.abc import Callable, Iterator, Mapping, Set
from dataclasses import dataclass, field
from pathlib import PurePath
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import (
    ANYTHING,
    Declared,
    as_declared,
    entry_types,
    fields_of,
    is_record,
    item_types,
)
from marin.executor.config.hashing import canonical_json
from marin.executor.step import ExecutorStep, Input

MAX_DEPTH = 64
MAX_INTEGER_BITS = 4096

_COMMON_TYPES = frozenset({int, float, str, list, tuple, dict})
_PLAIN_KEY = re.compile(r"[\w/-]+")


@dataclass
class EncodedConfig:
    """What a config holds. The dictionaries are keyed by field path, such as `optimizer.lr` or `shards[3]`."""

    tree: Any = None  # the hashed fields, with a placeholder for each input, function and class
    unhashed: dict[str, Any] = field(default_factory=dict)  # for display
    inputs: dict[str, Input] = field(default_factory=dict)
    hashed_inputs: dict[str, Input] = field(default_factory=dict)
    code: dict[str, Any] = field(default_factory=dict)  # functions, classes and partials
    classes: dict[type, None] = field(default_factory=dict)  # of the dataclasses and enums below the top, in order
    objects: dict[str, Any] = field(default_factory=dict)  # values whose type lets them hold more than the tree shows


def encode_config(config: Any) -> EncodedConfig:
    encoder = _Encoder(hashed=True)
    encoder.found.tree = encoder.encode(config, ANYTHING, "", 0)
    return encoder.found


def child_path(path: str, name: str) -> str:
    if not _PLAIN_KEY.fullmatch(name):
        return f"{path}[{canonical_json(name)}]"
    return f"{path}.{name}" if path else name


def deliver(config: Any, resolve: Callable[[Input], Input]) -> Any:
    """A copy with its inputs resolved, and in the form that the key describes: mappings sorted, numbers as declared."""

    def rebuild(value: Any, declared: Declared) -> Any:
        if isinstance(value, Input):
            return resolve(value)
        if isinstance(value, bool | enum.Enum | ExecutorStep):
            return value
        if _is_number(value):
            return as_declared(value, declared)
        if is_record(value):
            present = [each for each in fields_of(type(value)) if hasattr(value, each.name)]
            return with_fields(
                value, {each.name: rebuild(getattr(value, each.name), each.declared) for each in present}
            )
        if isinstance(value, Mapping):
            keys, values = entry_types(declared)
            mapping = copy.copy(value) if isinstance(value, dict) else {}  # a defaultdict stays one
            mapping.clear()
            for key in _in_order(value, keys):
                mapping[rebuild(key, keys)] = rebuild(value[key], values)
            return mapping
        if type(value) in (list, tuple, set, frozenset):
            return type(value)(map(rebuild, value, item_types(declared, len(value))))
        return value

    return rebuild(config, ANYTHING)


def with_fields(record: Any, fields: dict[str, Any]) -> Any:
    """A copy that skips `__post_init__`, which has already run and may not bear running twice."""
    if isinstance(record, tuple):
        return record._replace(**fields)  # type: ignore[attr-defined]
    duplicate = copy.copy(record)
    for name in _cached_attributes(record):  # they may hold unresolved inputs
        del vars(duplicate)[name]
    for name, value in fields.items():
        object.__setattr__(duplicate, name, value)
    return duplicate


def _cached_attributes(record: Any) -> list[str]:
    attributes = getattr(record, "__dict__", ())
    return [name for name in attributes if isinstance(getattr(type(record), name, None), functools.cached_property)]


def _is_number(value: Any) -> bool:
    """Python's and NumPy's ints and floats. A Fraction is not one: rounding it would merge two values."""
    if type(value) in _COMMON_TYPES:  # asking an abstract class is slow
        return type(value) in (int, float)
    return isinstance(value, numbers.Integral) or (
        isinstance(value, numbers.Real) and not isinstance(value, numbers.Rational)
    )


def _in_order(items: Mapping | Set, declared: Declared) -> list:
    """Numbers by value, then strings by code point, then the rest by their encoding."""

    def rank(item: Any) -> tuple:
        if _is_number(item) and not math.isnan(item):
            return (0, item)
        if isinstance(item, str):
            return (1, item)
        return (2, canonical_json(_Encoder(hashed=False).encode(item, declared, "", 0)))

    return sorted(items, key=rank)


class _Encoder:
    """Walks a config once. With `hashed=False` the result is only for display, so no value is refused."""

    def __init__(self, hashed: bool) -> None:
        self.hashed = hashed
        self.found = EncodedConfig()

    def encode(self, value: Any, declared: Declared, path: str, depth: int) -> Any:
        if value is None or type(value) in (str, bool):
            return value
        if depth > MAX_DEPTH:
            raise _refusal(path[:80] + "...", f"is nested more than {MAX_DEPTH} levels deep, or contains itself.")
        if isinstance(value, Input):
            self.found.inputs[path] = value
            if not self.hashed:
                return {"$input": value.label}
            self.found.hashed_inputs[path] = value
            return {"$input": True}
        if isinstance(value, enum.Enum):
            self.found.classes[type(value)] = None
            content = self.encode(value.value, ANYTHING, path, depth + 1)
            return {"$enum": f"{type(value).__name__}.{value.name}", "value": content}
        if type(value) not in _COMMON_TYPES and _is_delivered_with_attributes(value):
            self.found.objects[path] = value
        if isinstance(value, str):
            return str(value)
        if _is_number(value):
            number = as_declared(value, declared)
            if isinstance(number, int) and number.bit_length() > MAX_INTEGER_BITS:
                raise _refusal(path, f"holds an integer of more than {MAX_INTEGER_BITS} bits.")
            return number if isinstance(number, int) or math.isfinite(number) else {"$float": repr(number)}
        if isinstance(value, ExecutorStep):
            raise _refusal(path, f"holds the step {value.name}. To read its result, pass `step.output`.")
        if is_record(value):
            return self._record(value, path, depth)
        if isinstance(value, Mapping):
            return self._mapping(value, declared, path, depth)
        if isinstance(value, list | tuple):
            return self._items(value, declared, path, depth)
        if isinstance(value, Set):
            return {"$set": self._items(_in_order(value, item_types(declared, 1)[0]), declared, path, depth)}
        return self._leaf(value, path)

    def _items(self, items: list | tuple, declared: Declared, path: str, depth: int) -> list:
        kinds = item_types(declared, len(items))
        return [self.encode(item, kinds[index], f"{path}[{index}]", depth + 1) for index, item in enumerate(items)]

    def _record(self, record: Any, path: str, depth: int) -> dict[str, Any]:
        if depth:
            self.found.classes[type(record)] = None
        tree = {"$class": type(record).__name__}
        for name, declared, unhashed, legacy in fields_of(type(record)):
            if not hasattr(record, name):
                continue
            value, where = getattr(record, name), f"{path}.{name}" if path else name
            if unhashed and self.hashed:
                display = _Encoder(hashed=False)
                self.found.unhashed[where] = display.encode(value, declared, where, depth + 1)
                self.found.inputs.update(display.found.inputs)
            elif not equals_legacy(value, legacy, declared):
                tree[name] = self.encode(value, declared, where, depth + 1)
        for name, value in constructed_attributes(record):
            tree[name] = self.encode(value, ANYTHING, child_path(path, name), depth + 1)
        return tree

    def _mapping(self, mapping: Mapping, declared: Declared, path: str, depth: int) -> dict[str, Any]:
        keys, values = entry_types(declared)
        if all(type(key) is str and not key.startswith("$") for key in mapping):
            return {key: self.encode(mapping[key], values, child_path(path, key), depth + 1) for key in sorted(mapping)}
        entries = [
            [
                self.encode(key, keys, f"{path}[{index}].key", depth + 1),
                self.encode(mapping[key], values, f"{path}[{index}]", depth + 1),
            ]
            for index, key in enumerate(_in_order(mapping, keys))
        ]
        return {"$map": entries}

    def _leaf(self, value: Any, path: str) -> Any:
        if isinstance(value, PurePath) or type(value).__module__.startswith("upath."):
            return {"$path": str(value)}
        if isinstance(value, bytes):
            return {"$bytes": value.hex()}
        if isinstance(value, datetime.date | datetime.time):
            return {"$time": value.isoformat()}
        if isinstance(value, datetime.timedelta):
            return {"$seconds": value.total_seconds()}
        if not self.hashed:
            return {"$object": getattr(value, "__qualname__", type(value).__name__)}
        if _is_code(value):
            self.found.code[path] = value
            return {"$code": True}
        raise _refusal(
            path,
            f"holds a value of type {type(value).__name__}, which cannot be part of a key. Use numbers, strings, "
            "enums, lists, mappings, dataclasses, functions or Inputs, or mark the field `unhashed(...)` "
            "if it cannot change the result.",
        )


def _is_delivered_with_attributes(value: Any) -> bool:
    """Whether a value reaches the step as it is, with its attributes.

    Numbers, and mappings that are not dicts, do not: `deliver` turns them into plain ones.
    """
    return is_record(value) or isinstance(value, str | bytes | dict | list | tuple | Set | PurePath | datetime.date)


def _is_code(value: Any) -> bool:
    if inspect.isroutine(value) or isinstance(value, type | functools.partial):
        return True
    return callable(value) and (hasattr(value, "__wrapped__") or hasattr(value, "__name__"))  # decorated, or a ufunc


def equals_legacy(value: Any, legacy: Any, declared: Declared) -> bool:
    """Whether an `added` field is still at the value that keeps it out of the key."""
    if legacy is dataclasses.MISSING:
        return False

    def describe(candidate: Any) -> tuple:
        encoder = _Encoder(hashed=True)
        return canonical_json(encoder.encode(candidate, declared, "", 0)), encoder.found.code, encoder.found.inputs

    try:
        new, old = describe(value), describe(legacy)
    except MarinError:
        return False  # the caller encodes it again, and then the error names the field
    return not new[2] and new == old


def constructed_attributes(record: Any) -> Iterator[tuple[str, Any]]:
    """State that no field shows, in a dataclass that takes an `InitVar` or has an `__init__` of its own."""
    kind: Any = type(record)
    if isinstance(record, tuple) or not _takes_more_than_fields(kind):
        return
    known = {*(each.name for each in fields_of(type(record))), *_cached_attributes(record)}
    yield from sorted(item for item in getattr(record, "__dict__", {}).items() if item[0] not in known)


@functools.lru_cache(maxsize=1024)
def _takes_more_than_fields(kind: Any) -> bool:
    parameters = list(inspect.signature(kind.__init__).parameters)[1:]
    return not set(parameters) <= {each.name for each in fields_of(kind)}


def _refusal(path: str, problem: str) -> MarinError:
    return MarinError(f"The config field {path} {problem}" if path else f"The config {problem}")
