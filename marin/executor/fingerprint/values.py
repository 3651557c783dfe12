"""Values as JSON: whatever a function reads from a global, a closure or a default argument.

`ValueReader` describes the types that it knows by their content, and notes where an object holds more than it has
shown. `StateReader` then reads all of it.
"""

import collections
import enum
import functools
import hashlib
import inspect
import linecache
import os
import queue
import re
import sys
import threading
import types
from collections.abc import Callable, Hashable, Mapping, Set
from pathlib import PurePath
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import fields_of, is_record
from marin.executor.config.encoding import MAX_DEPTH, equals_legacy
from marin.executor.config.hashing import canonical_json, hash_json
from marin.executor.fingerprint.graph import CodePiece, Library
from marin.executor.fingerprint.modules import is_user_class, is_user_file
from marin.executor.fingerprint.state import (
    SCALARS,
    attributes_of,
    beyond_content,
    cached_results,
    cell_value,
    held_by,
    inner_state,
    is_blank,
    is_result_altered,
    maker_of,
    native_base,
    rewinder,
    state_of,
)
from marin.executor.fingerprint.syntax import Import
from marin.executor.step import ExecutorStep, Input

# The `repr` of these packages' objects is their whole value.
_SELF_DESCRIBING = frozenset(
    {"datetime", "decimal", "fractions", "ipaddress", "operator", "typing", "uuid", "zoneinfo"}
)
# These packages' objects carry nothing that a result depends on. Nor does a file that is open for writing.
_INERT = frozenset({"_queue", "_thread", "logging", "multiprocessing", "queue", "threading"})
_BYTES_PER_VALUE = 256  # what a small value costs of a `StateReader`'s budget

type PiecesFor = Callable[[Any], list[CodePiece]]  # turns one of the user's functions, classes or modules into pieces


class ValueReader:
    """Describes values, and collects the functions, classes and modules inside them.

    Absolute paths are described relative to `folder`, if it is given.
    """

    max_depth = MAX_DEPTH

    def __init__(self, pieces_for: PiecesFor, folder: str | None = None) -> None:
        self.reaches: list[CodePiece] = []
        self.opaque: list[str] = []  # the types of the objects of which it showed nothing
        self.wrapped = False  # whether it met a library's closure, wrapper or base class
        self.incomplete = False  # whether any object holds more than the description shows
        self.decorated = False  # the same, for a wrapper that is accounted for by its line above the user's function
        self.inner: list[Any] = []  # the content of caches and the like, which only the backstop watches
        self.pieces_for, self.folder = pieces_for, folder
        self.rewinders: dict[int, Callable[[], None]] = {}  # for the random generators that it met, by id
        self._ancestors: list[int] = []

    def describe(self, value: Any) -> Any:
        if type(value) in SCALARS:
            return self._scalar(value)
        if id(value) in self._ancestors:
            return ["cycle", self._ancestors.index(id(value))]
        if len(self._ancestors) > self.max_depth:
            raise MarinError(f"Its code reads a value that is nested more than {MAX_DEPTH} levels deep.")
        self._ancestors.append(id(value))
        try:
            return self._code(value) or self._container(value) or self._object(value)
        finally:
            self._ancestors.pop()

    def _rest(self, value: Any) -> list:
        """Called where the description of `value` is not all there is to it."""
        self.incomplete = True
        return []

    def _extra(self, extra: Mapping[Any, Any]) -> list:
        return [self.describe(extra)] if extra else []

    def _subclass(self, value: Any) -> list:
        """For a type that is described without its class: what the user's subclass of it adds."""
        return [self._kind(value), *self._extra(beyond_content(value))] if is_user_class(type(value)) else []

    def _scalar(self, value: Any) -> str:
        if self.folder and isinstance(value, str) and os.path.isabs(value) and "\n" not in value:
            value = os.path.relpath(value, self.folder)
        return hex(value) if type(value) is int else ascii(value)

    def _reach(self, *pieces: CodePiece) -> list:
        self.reaches += pieces
        return ["code", len(pieces)]

    def _code(self, value: Any) -> list | None:
        if isinstance(value, types.ModuleType):
            return self._reach(*self.pieces_for(value))
        if isinstance(value, types.FunctionType) and is_user_file(value.__code__.co_filename):
            return self._reach(*self.pieces_for(value))
        if isinstance(value, type):
            return self._reach(*self.pieces_for(value) if is_user_class(value) else [_library(value)])
        if isinstance(value, functools.partial | functools.partialmethod):
            held = value.func, value.args, sorted(value.keywords.items())
            attributes = beyond_content(value) if type(value) is functools.partial else {}
            return ["partial", *map(self.describe, held), *self._subclass(value), *self._extra(attributes)]
        if isinstance(value, types.MethodType):
            return ["method", self.describe(value.__func__), self.describe(value.__self__)]
        if isinstance(value, staticmethod | classmethod):
            return [type(value).__name__, self.describe(value.__func__)]
        if isinstance(value, property):
            return ["property", *map(self.describe, (value.fget, value.fset, value.fdel)), *self._subclass(value)]
        if isinstance(value, functools.cached_property):
            return ["cached_property", self.describe(value.func), *self._subclass(value)]
        if isinstance(value, functools.singledispatchmethod):
            return self.describe(value.dispatcher)
        if callable(value) and not is_user_class(type(value)):
            return self._library_callable(value)
        return None

    def _library_callable(self, value: Any) -> list | None:
        """A library's function or closure, or its wrapper around the user's function, as `jax.jit` makes."""
        if not hasattr(value, "__name__") and not hasattr(value, "__wrapped__"):
            return None
        cells = [cell_value(cell) for cell in getattr(value, "__closure__", None) or ()]
        registry = getattr(value, "registry", None)  # of `functools.singledispatch`
        inner = [
            getattr(value, "__wrapped__", None),
            *cells,
            *(registry.values() if isinstance(registry, Mapping) else ()),
        ]
        users = list({id(each): each for each in inner if _leads_to_user_code(each)}.values())
        if not users and "<locals>" not in getattr(value, "__qualname__", ""):
            owner = getattr(value, "__self__", None)  # as in `", ".join`
            bound_to = None if isinstance(owner, types.ModuleType) else self.describe(owner)
            description = [*self._reach(_library(value)), bound_to]
            if _has_its_name(value) or all(is_blank(each) or _has_its_name(each) for each in held_by(value)):
                return description
            self.wrapped = True  # it has only borrowed the name, as `jax.vmap(jnp.sum, 1)` has
            return description + self._rest(value)
        self.wrapped = True
        settings = (
            [] if maker_of(value) in sys.stdlib_module_names else [each for each in cells if type(each) in SCALARS]
        )
        description = ["wrapper", *map(self.describe, users + settings), None if users else value.__qualname__]
        if (results := cached_results(value)) and is_result_altered(value):
            description += [self.describe(results)]
        else:
            self.inner += results
        shown = {id(each) for each in (value, *users, *settings)}
        if all(id(each) in shown or is_blank(each) or _are_blank(each) for each in held_by(value)):
            return description
        if type(self) is ValueReader and _is_decorated_definition(value):
            self.decorated = True
            return description
        return description + self._rest(value)

    def _container(self, value: Any) -> list | None:
        if isinstance(value, Input | ExecutorStep):  # what they produce can only be read through a config
            return [repr(value)]
        self.inner += inner_state(value) if type(value) not in (dict, list, tuple) else ()
        if isinstance(value, enum.Enum):
            return ["enum", self._kind(value), value.name, self.describe(value.value)]
        if is_record(value):
            return ["record", self._kind(value), self.describe(_counted_fields(value)), *self._native(value, tuple)]
        if value is os.environ:
            return ["environ"]
        if isinstance(value, Mapping):  # in its own order, which the code can observe
            entries = [[self.describe(key), self.describe(item)] for key, item in value.items()]
            content = ["mapping", self._kind(value), entries, self.describe(getattr(value, "default_factory", None))]
        elif isinstance(value, list | tuple | collections.deque):
            content = ["sequence", self._kind(value), [self.describe(item) for item in value]]
        elif isinstance(value, Set):
            content = ["set", self._kind(value), [self.describe(item) for item in sorted(value, key=self._rank)]]
        else:
            return None
        return content + self._extra(beyond_content(value))

    def _rank(self, item: Any) -> str:
        if type(item) in SCALARS:
            return self._scalar(item)
        return canonical_json([type(self)(self.pieces_for).describe(item), getattr(item, "__qualname__", None)])

    def _kind(self, value: Any) -> Any:
        return self.describe(type(value)) if is_user_class(type(value)) else type(value).__name__

    def _native(self, value: Any, *described: type) -> list:
        """For an object that is described by its attributes: the state that a base class in C keeps."""
        if native_base(type(value)) in (None, *described):
            return []
        self.wrapped = True
        return self._rest(value)

    def _object(self, value: Any) -> list:
        kind = type(value)
        package = str(kind.__module__).partition(".")[0]
        if rewind := rewinder(value):
            self.rewinders.setdefault(id(value), rewind)
        if isinstance(value, PurePath) or package == "upath":
            return ["path", self._scalar(str(value)), *self._subclass(value)]
        if isinstance(value, re.Pattern) or (package == "_regex" and kind.__name__ == "Pattern"):
            return ["pattern", ascii(value.pattern), value.flags, *self._extra(getattr(value, "named_lists", {}))]
        if isinstance(value, range | slice | bytearray | types.GenericAlias | types.UnionType | types.EllipsisType):
            return [repr(value), *self._subclass(value)]
        if package in _SELF_DESCRIBING or kind.__module__ == "numpy.dtypes":
            return [repr(value).replace("__main__.", "")]
        if package in _INERT or kind is object or (package == "_io" and "r" not in getattr(value, "mode", "r")):
            stored = dict(enumerate(value.queue)) if isinstance(value, queue.Queue) else {}
            return ["inert", *self._extra(vars(value) if isinstance(value, threading.local) else stored)]
        if _is_array(value) and not value.dtype.hasobject:
            extra = self._extra(getattr(value, "__dict__", {})) if package == "numpy" else []  # such as a mask
            return ["array", str(value.dtype), value.shape, hashlib.sha256(value.tobytes()).hexdigest(), *extra]
        if is_user_class(kind) or package in ("argparse", "types", "string"):
            scalar = [vars(base)["__repr__"](value) for base in SCALARS if isinstance(value, base)]
            rest = self._native(value, *SCALARS) if is_user_class(kind) else []
            return ["object", self._kind(value), self.describe(attributes_of(value)), scalar, *rest]
        self.opaque.append(type_name(value))
        return ["opaque", *self._rest(value)]


class TooLargeError(Exception):
    pass


class StateReader(ValueReader):
    """Describes values in full, through `state_of`. It raises `TooLargeError` once it has read `budget` bytes."""

    max_depth = 2 * MAX_DEPTH  # an object's state lies a level or two below the object

    def __init__(self, pieces_for: PiecesFor, folder: str | None = None, budget: float = float("inf")) -> None:
        super().__init__(pieces_for, folder)
        self.unreadable: list[str] = []  # the types of the objects that cannot tell their state
        self._budget = budget
        self._numbers: dict[Hashable, int] = {}
        self._described: dict[int, tuple[Any, str]] = {}  # the object is kept, so that its id is not used again

    def describe(self, value: Any) -> Any:
        size = len(value) if type(value) in (str, bytes) else value.nbytes if _is_array(value) else 0
        self._budget -= _BYTES_PER_VALUE + size
        if self._budget < 0:
            raise TooLargeError
        if type(value) is bytes:
            return hashlib.sha256(value).hexdigest()
        if type(value) in SCALARS or id(value) in self._ancestors:
            return super().describe(value)
        if id(value) not in self._described:  # objects share much, and each is read once
            try:
                description = super().describe(value)
            except TooLargeError:
                raise
            except Exception:  # a library may raise anything, and may nest without end
                self.unreadable.append(type_name(value))
                description = ["unreadable", type_name(value)]
            self._described[id(value)] = value, hash_json(description)
        return self._described[id(value)][1]

    def _rest(self, value: Any) -> list:
        return [self.describe(each) for each in state_of(value)]

    def _reach(self, *pieces: CodePiece) -> list:
        for piece in pieces:
            if piece.identity not in self._numbers:
                self._numbers[piece.identity] = len(self.reaches)
                self.reaches.append(piece)
        names = (piece.identity if isinstance(piece, Library) else getattr(piece, "name", None) for piece in pieces)
        return ["code", [self._numbers[piece.identity] for piece in pieces], *names]


def type_name(value: Any) -> str:
    return f"{str(type(value).__module__).partition('.')[0]}.{type(value).__name__}".removeprefix("builtins.")


def constant_hash(value: Any) -> str | None:
    """A hash of a value that is plain data, on which every process that imports its module should agree."""
    return hash_json(ValueReader(lambda _: []).describe(value)) if _is_plain(value, depth=4) else None


def _is_plain(value: Any, depth: int) -> bool:
    if type(value) not in (tuple, list, set, frozenset, dict):
        return type(value) in SCALARS
    items = [*value, *value.values()] if isinstance(value, dict) else value
    return depth > 0 and all(_is_plain(item, depth - 1) for item in items)


def _is_array(value: Any) -> bool:
    return str(type(value).__module__).partition(".")[0] in ("numpy", "jaxlib") and hasattr(value, "tobytes")


def _are_blank(defaults: Any) -> bool:
    items = defaults.values() if type(defaults) is dict else defaults if type(defaults) is tuple else [defaults]
    return all(map(is_blank, items))


def _library(value: Any) -> Library:
    module = getattr(value, "__module__", None) or type(value).__module__
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)
    return Library(Import(str(module), tuple(name.split("."))))


def _found_at(namespace: Mapping[str, Any], path: tuple[str, ...]) -> Any:
    found = functools.reduce(
        lambda owner, name: inspect.getattr_static(owner, name, None), path[1:], namespace.get(path[0])
    )
    return getattr(found, "__func__", found)


def _has_its_name(value: Any) -> bool:
    """Whether importing a library callable's name gives this very object, so that the name says it all."""
    if not callable(value):
        return False
    module, path = _library(value).imported
    return _found_at(getattr(sys.modules.get(module), "__dict__", {}), path) is value


def _is_decorated_definition(wrapper: Any) -> bool:
    """Whether a wrapper was made by a decorator above the user's function, which counts with that function's syntax."""
    function = inspect.unwrap(wrapper)
    if not isinstance(function, types.FunctionType) or not is_user_file((code := function.__code__).co_filename):
        return False
    if not linecache.getline(code.co_filename, code.co_firstlineno).lstrip().startswith("@"):
        return False
    defined = _found_at(function.__globals__, tuple(code.co_qualname.split(".")))
    return "<locals>" in code.co_qualname or inspect.unwrap(defined, stop=lambda each: each is wrapper) is wrapper


def _leads_to_user_code(value: Any) -> bool:
    if not callable(value):
        return False
    function = inspect.unwrap(value)
    if isinstance(function, types.FunctionType):
        return is_user_file(function.__code__.co_filename)
    return isinstance(function, functools.partial | types.MethodType) or is_user_class(type(function))


def _counted_fields(record: Any) -> dict[str, Any]:
    values = attributes_of(record)
    for name, declared, unhashed, legacy in fields_of(type(record)):
        values[name] = getattr(record, name, None)
        if unhashed or equals_legacy(values[name], legacy, declared):
            del values[name]
    return dict(sorted(values.items()))
