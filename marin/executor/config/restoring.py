"""Puts a recorded config back, so that a run which `--keep` continues goes on as it began."""

import dataclasses
import datetime
import enum
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import ANYTHING, Declared, entry_types, fields_of, item_types
from marin.executor.config.differences import config_differences
from marin.executor.config.encoding import child_path, deliver, encode_config, with_fields
from marin.executor.step import Input
from marin.executor.store.storage import to_path


def restore(config: Any, record: Mapping[str, Any], inputs: Mapping[str, Input]) -> Any:
    """Today's config, for its unhashed fields and its code, with the recorded hashed values and the given inputs."""
    today = encode_config(config)
    unhashed = {each: inputs.get(path, each) for path, each in today.inputs.items() if path not in today.hashed_inputs}
    current = deliver(config, lambda each: unhashed.get(each, each))
    restored = _Restorer(inputs, today.code).restore(record["config"], current, ANYTHING, "")
    for difference in config_differences(record["config"], encode_config(restored).tree):
        raise _impossible(difference)
    return restored


@dataclasses.dataclass
class _Restorer:
    inputs: Mapping[str, Input]
    code: Mapping[str, Any]

    def restore(self, tree: Any, current: Any, declared: Declared, path: str) -> Any:
        """`current` is today's value at this place, if there is one. It and `declared` supply the types."""
        kinds: list[Any] = [type(current), *(getattr(option, "__origin__", option) for option in declared)]
        match tree:
            case {"$class": name}:
                return self._record(tree, current, _named(name, kinds, path), path)
            case {"$enum": name}:
                kind, member = name.split(".", 1)
                members = _named(kind, kinds, path)
                return members.__members__.get(member) if issubclass(members, enum.Enum) else None
            case {"$input": _}:
                return self.inputs.get(path)
            case {"$code": _}:
                return self.code.get(path)
            case {"$float": text}:
                return float(text)
            case {"$bytes": digits}:
                return bytes.fromhex(digits)
            case {"$path": text}:
                return to_path(text) if "://" in text else Path(text)
            case {"$seconds": seconds}:
                return datetime.timedelta(seconds=seconds)
            case {"$time": text}:
                times = [kind for kind in kinds if hasattr(kind, "fromisoformat")]
                return times[0].fromisoformat(text) if times else None
            case {"$set": items}:
                return (frozenset if frozenset in kinds else set)(self._items(items, None, declared, path))
            case {"$map": entries}:
                keys, values = entry_types(declared)
                old_key, old_value = _examples(current)
                return {
                    self.restore(key, old_key, keys, f"{path}[{i}].key"): self.restore(
                        value, old_value, values, f"{path}[{i}]"
                    )
                    for i, (key, value) in enumerate(entries)
                }
            case dict():
                values, example = entry_types(declared)[1], _examples(current)[1]
                known = current if isinstance(current, Mapping) else {}
                return {
                    key: self.restore(value, known.get(key, example), values, child_path(path, key))
                    for key, value in sorted(tree.items())
                }
            case list():
                return (tuple if tuple in kinds else list)(self._items(tree, current, declared, path))
        return tree

    def _items(self, items: list, current: Any, declared: Declared, path: str) -> list:
        known = list(current) if isinstance(current, list | tuple) and current else [None]
        return [
            self.restore(item, known[min(i, len(known) - 1)], kind, f"{path}[{i}]")
            for i, (item, kind) in enumerate(zip(items, item_types(declared, len(items)), strict=True))
        ]

    def _record(self, tree: dict, current: Any, kind: Any, path: str) -> Any:
        values = {}
        for name, declared, unhashed, legacy in fields_of(kind):
            where = child_path(path, name)
            if unhashed:
                continue
            if name in tree:
                values[name] = self.restore(tree[name], getattr(current, name, None), declared, where)
            elif legacy is dataclasses.MISSING:
                raise _impossible(f"{where} did not exist then; declare it with `added(legacy)`")
            else:
                values[name] = legacy
        try:
            return with_fields(current, values) if type(current) is kind else kind(**values)
        except TypeError as error:
            raise _impossible(f"{path}: {error}") from None


def _named(name: str, kinds: list, path: str) -> Any:
    for kind in kinds:
        if isinstance(kind, type) and kind.__name__ == name:
            return kind
    raise _impossible(f"{path or 'it'} was a {name}")


def _examples(current: Any) -> tuple[Any, Any]:
    return next(iter(current.items()), (None, None)) if isinstance(current, Mapping) else (None, None)


def _impossible(reason: str) -> MarinError:
    return MarinError(f"The recorded config does not fit today's classes ({reason}). Undo that edit, or use --restart.")
