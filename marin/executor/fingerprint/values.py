"""Constants by value: whatever a function reads from a global, a closure or a default argument, as JSON."""

import collections
import enum
import functools
import hashlib
import inspect
import os
import re
import sys
import types
from collections.abc import Callable, Mapping, Set
from pathlib import PurePath
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import fields_of, is_record
from marin.executor.config.encoding import MAX_DEPTH, equals_legacy
from marin.executor.config.hashing import canonical_json, hash_json
from marin.executor.fingerprint.graph import CodePiece, Library
from marin.executor.fingerprint.modules import is_user_file, is_user_module
from marin.executor.fingerprint.syntax import Import
from marin.executor.step import ExecutorStep, Input

SCALARS = (type(None), bool, int, float, complex, str, bytes)

# The `repr` of these packages' objects is their whole value.
_SELF_DESCRIBING = frozenset(
    {"datetime", "decimal", "fractions", "ipaddress", "operator", "typing", "uuid", "zoneinfo"}
)
# These packages' objects carry nothing that a result depends on. Nor does a file that is open for writing.
_INERT = frozenset({"_queue", "_thread", "logging", "multiprocessing", "queue", "threading"})


class ValueReader:
    """Describes values, and collects the functions, classes and modules inside them.

    `piece_for` turns one of the user's functions, classes or modules into pieces. Absolute paths are described
    relative to `folder`, if given.
    """

    def __init__(self, piece_for: Callable[[Any], list[CodePiece]], folder: str | None = None) -> None:
        self.reaches: list[CodePiece] = []
        self.opaque: list[str] = []  # the types of the objects whose state could not be read
        self.wrapped = False  # whether a library's wrapper may hold more than the function that was found in it
        self._piece_for = piece_for
        self._folder = folder
        self._ancestors: list[int] = []

    def describe(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return self._scalar(value)
        if id(value) in self._ancestors:
            return ["cycle", self._ancestors.index(id(value))]
        if len(self._ancestors) > MAX_DEPTH:
            raise MarinError(f"Its code reads a value that is nested more than {MAX_DEPTH} levels deep.")
        self._ancestors.append(id(value))
        description = self._code(value) or self._container(value) or self._object(value)
        self._ancestors.pop()
        return description

    def _scalar(self, value: Any) -> str:
        if self._folder and isinstance(value, str) and os.path.isabs(value) and "\n" not in value:
            value = os.path.relpath(value, self._folder)
        return hex(value) if type(value) is int else ascii(value)

    def _reach(self, *pieces: CodePiece) -> list:
        self.reaches += pieces
        return ["code", len(pieces)]

    def _code(self, value: Any) -> list | None:
        if isinstance(value, types.ModuleType):
            return self._reach(*self._piece_for(value))
        if isinstance(value, types.FunctionType) and is_user_file(value.__code__.co_filename):
            return self._reach(*self._piece_for(value))
        if isinstance(value, type):
            return self._reach(*self._piece_for(value) if is_user_module(value.__module__) else [_library(value)])
        if isinstance(value, functools.partial | functools.partialmethod):
            return ["partial", *map(self.describe, (value.func, value.args, sorted(value.keywords.items())))]
        if isinstance(value, types.MethodType):
            return ["method", self.describe(value.__func__), self.describe(value.__self__)]
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, self.describe(value.__func__)]
        if isinstance(value, property):
            return ["property", *map(self.describe, (value.fget, value.fset, value.fdel))]
        if isinstance(value, functools.cached_property):
            return ["cached_property", self.describe(value.func)]
        if isinstance(value, functools.singledispatchmethod):
            return self.describe(value.dispatcher)
        if callable(value) and not is_user_module(type(value).__module__):
            return self._library_callable(value)
        return None

    def _library_callable(self, value: Any) -> list | None:
        """A library's function, or its wrapper around one of the user's, as `functools.cache` and `jax.jit` make."""
        if not hasattr(value, "__name__") and not hasattr(value, "__wrapped__"):
            return None
        held = [cell_value(cell) for cell in getattr(value, "__closure__", None) or ()]
        registry = getattr(value, "registry", None)  # of `functools.singledispatch`
        inner = [
            getattr(value, "__wrapped__", None),
            *held,
            *(registry.values() if isinstance(registry, Mapping) else ()),
        ]
        users = list({id(each): each for each in inner if _leads_to_user_code(each)}.values())
        if not users and "<locals>" not in getattr(value, "__qualname__", ""):
            owner = getattr(value, "__self__", None)  # as in `", ".join`
            bound_to = None if isinstance(owner, types.ModuleType) else self.describe(owner)
            return [*self._reach(_library(value)), bound_to]
        self.wrapped = True
        # The standard library's closures differ between Python versions, and hold no settings.
        maker = getattr(value, "__globals__", {}).get("__name__", "").partition(".")[0]
        settings = [] if maker in sys.stdlib_module_names else [each for each in held if type(each) in SCALARS]
        return ["wrapper", *map(self.describe, users + settings), None if users else value.__qualname__]

    def _container(self, value: Any) -> list | None:
        if isinstance(value, Input | ExecutorStep):  # what they produce can only be read through a config
            return [repr(value)]
        if isinstance(value, enum.Enum):
            return ["enum", self._kind(value), value.name, self.describe(value.value)]
        if is_record(value):
            return ["record", self._kind(value), self.describe(_counted_fields(value))]
        if value is os.environ:
            return ["environ"]
        if isinstance(value, Mapping):  # in its own order, which the code can observe
            entries = [[self.describe(key), self.describe(item)] for key, item in value.items()]
            return ["mapping", self._kind(value), entries, self.describe(getattr(value, "default_factory", None))]
        if isinstance(value, list | tuple | collections.deque):
            return ["sequence", self._kind(value), [self.describe(item) for item in value]]
        if isinstance(value, Set):
            return ["set", self._kind(value), [self.describe(item) for item in sorted(value, key=self._rank)]]
        return None

    def _rank(self, item: Any) -> str:
        if type(item) in SCALARS:
            return self._scalar(item)
        return canonical_json([ValueReader(self._piece_for).describe(item), getattr(item, "__qualname__", None)])

    def _kind(self, value: Any) -> Any:
        return self.describe(type(value)) if is_user_module(type(value).__module__) else type(value).__name__

    def _object(self, value: Any) -> list:
        kind = type(value)
        package = kind.__module__.partition(".")[0]
        if isinstance(value, PurePath) or package == "upath":
            return ["path", self._scalar(str(value))]
        if isinstance(value, re.Pattern):
            return ["pattern", ascii(value.pattern), value.flags]
        if isinstance(value, range | slice | bytearray | types.GenericAlias | types.UnionType | types.EllipsisType):
            return [repr(value)]
        if package in _SELF_DESCRIBING or kind.__module__ == "numpy.dtypes":
            return [repr(value).replace("__main__.", "")]
        if package in _INERT or kind is object or (package == "_io" and "r" not in getattr(value, "mode", "r")):
            return ["inert"]
        if package in ("numpy", "jaxlib") and hasattr(value, "tobytes") and not value.dtype.hasobject:
            return ["array", str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest()]
        if is_user_module(kind.__module__) or package in ("argparse", "types", "string"):
            scalar = [vars(base)["__repr__"](value) for base in SCALARS if isinstance(value, base)]
            return ["object", self._kind(value), self.describe(_attributes(value)), scalar]
        self.opaque.append(f"{package}.{kind.__name__}".removeprefix("builtins."))
        return ["opaque"]


def constant_hash(value: Any) -> str | None:
    """For plain data, which every process that imports its module should agree on."""
    return hash_json(ValueReader(lambda _: []).describe(value)) if _is_plain(value, depth=4) else None


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) not in (tuple, list, set, frozenset, dict):
        return type(value) in SCALARS
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return depth > 0 and all(_is_plain(item, depth - 1) for item in items)


def cell_value(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # a variable that the enclosing function has not assigned yet
        return None


def _library(value: Any) -> Library:
    module = getattr(value, "__module__", None) or type(value).__module__
    return Library(Import(module, tuple(getattr(value, "__qualname__", value.__name__).split("."))))


def _leads_to_user_code(value: Any) -> bool:
    if not callable(value):
        return False
    function = inspect.unwrap(value)
    if isinstance(function, types.FunctionType):
        return is_user_file(function.__code__.co_filename)
    return isinstance(function, functools.partial | types.MethodType) or is_user_module(type(function).__module__)


def _counted_fields(record: Any) -> dict[str, Any]:
    values = _attributes(record)
    for name, declared, unhashed, legacy in fields_of(type(record)):
        values[name] = getattr(record, name, None)
        if unhashed or equals_legacy(values[name], legacy, declared):
            del values[name]
    return dict(sorted(values.items()))


def _attributes(instance: Any) -> dict[str, Any]:
    kind = type(instance)
    slots = [name for name, member in inspect.getmembers_static(kind) if inspect.ismemberdescriptor(member)]
    return {
        name: getattr(instance, name, None)
        for name in sorted({*getattr(instance, "__dict__", ()), *slots})
        if not name.startswith("__") and not isinstance(getattr(kind, name, None), functools.cached_property)
    }
