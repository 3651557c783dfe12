"""Encoded configs in words: `optimizer.lr: 0.003 -> 0.002`."""

import json
from collections.abc import Iterator
from typing import Any

from marin.executor.config.encoding import child_path
from marin.executor.config.hashing import canonical_json

MAX_VALUE_CHARACTERS = 60

_ABSENT = object()


def config_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    """One line for each field in which two encoded configs differ."""
    if has_fields(old) and has_fields(new) and old.get("$class") == new.get("$class"):
        for name in {**new, **old}:
            yield from config_differences(old.get(name, _ABSENT), new.get(name, _ABSENT), child_path(path, name))
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from config_differences(before, after, f"{path}[{index}]")
    elif old is _ABSENT or new is _ABSENT or canonical_json(old) != canonical_json(new):  # to Python, 1 == 1.0 == True
        yield f"{path or 'config'}: {_change(render(old), render(new))}"


def flatten(tree: Any, path: str = "") -> Iterator[tuple[str, str]]:
    """Each field's path and its value as text."""
    if has_fields(tree) and tree.keys() - {"$class"}:
        for name, value in tree.items():
            if name != "$class":
                yield from flatten(value, child_path(path, name))
    elif isinstance(tree, list) and any(map(has_fields, tree)):
        for index, item in enumerate(tree):
            yield from flatten(item, f"{path}[{index}]")
    else:
        yield path or "config", render(tree)


def render(tree: Any) -> str:
    """An encoded value, much as it would be written in Python."""
    match tree:
        case {"$class": name, **fields}:
            return f"{name}({', '.join(f'{key}={render(value)}' for key, value in fields.items())})"
        case {"$map": entries}:
            return "{" + ", ".join(f"{render(key)}: {render(value)}" for key, value in entries) + "}"
        case {"$set": items}:
            return "{" + ", ".join(map(render, items)) + "}"
        case {"$input": True}:
            return "<input>"
        case {"$code": True}:
            return "<code>"
        case {"$enum": name, "value": value}:
            return f"{name} ({render(value)})"
        case {"$seconds": seconds}:
            return f"{seconds} s"
        case dict() if not has_fields(tree):
            return str(next(iter(tree.values())))
        case dict():
            return "{" + ", ".join(f"{key}: {render(value)}" for key, value in tree.items()) + "}"
        case list():
            return "[" + ", ".join(map(render, tree)) + "]"
        case str():
            return json.dumps(tree, ensure_ascii=not tree.isprintable())
    return "(not set)" if tree is _ABSENT else repr(tree)


def has_fields(tree: Any) -> bool:
    return isinstance(tree, dict) and ("$class" in tree or not any(key.startswith("$") for key in tree))


def _change(before: str, after: str) -> str:
    """`old -> new`, with long values cut around their first difference."""
    if max(len(before), len(after)) <= MAX_VALUE_CHARACTERS:
        return f"{before} -> {after}"
    common = next((i for i, pair in enumerate(zip(before, after, strict=False)) if pair[0] != pair[1]), len(before))
    start = max(0, min(common, len(after)) - MAX_VALUE_CHARACTERS // 3)
    end = start + MAX_VALUE_CHARACTERS
    return " -> ".join("..." * bool(start) + text[start:end] + "..." * (len(text) > end) for text in (before, after))
