"""What counts of a class that exists in this process: the members that the user wrote, and its fields."""

import ast
import dataclasses
import enum
import functools
import inspect
import linecache
import sys
from types import FunctionType
from typing import Any

from marin.executor.config.annotations import fields_of
from marin.executor.config.encoding import equals_legacy
from marin.executor.fingerprint.effects import Effects
from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.modules import is_user_class, is_user_file, source_from
from marin.executor.fingerprint.state import attributes_of
from marin.executor.fingerprint.syntax import bound_names

_BINDERS = functools.partial | functools.partialmethod | functools.singledispatchmethod | property
_DESCRIPTIVE_METADATA = ("marin.", "help", "doc", "description")
_WITHOUT_BEHAVIOUR = frozenset({"__doc__", "__hash__", "__module__", "__slots__", "__test__"})


def members_of(reader: CodeReader, kind: type) -> dict[str, Any]:
    """What the user wrote in the class's body, as opposed to what Python and its decorators put there."""
    generated = {"_abc_impl", "_is_protocol", "_is_runtime_protocol", *(_field_names(kind))}
    members = {}
    for name, member in sorted(vars(kind).items()):
        if (name in generated and not _replaces_default(kind, name)) or inspect.ismemberdescriptor(member):
            continue
        is_special = name.startswith("__") and name.endswith("__")
        may_be_generated = is_special or (name.startswith("_") and issubclass(kind, enum.Enum | tuple))
        if not may_be_generated or _is_the_users(reader, kind, name, member):
            members[name] = member
    return members | {f"<{name}>": value for name, value in _options(kind).items() if value}


def _replaces_default(kind: Any, name: str) -> bool:
    """Whether a class's attribute is no longer its field's default, as after `Settings.lr = 0.1`."""
    fields = _hashed_fields(kind) if "__dataclass_fields__" in vars(kind) else ()
    return any(field.name == name and field.default is not vars(kind)[name] for field in fields)


def _is_the_users(reader: CodeReader, kind: type, name: str, member: Any) -> bool:
    """Whether a member with a special name is the user's, and can change a result."""
    function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
    if isinstance(function, FunctionType) and _is_handwritten(function, kind):
        syntax = syntax_of(reader, function) if name == "__post_init__" else None
        if not (syntax and reader.shared(Effects).is_harmless(reader.module_of(function.__globals__), syntax)):
            return True
        # A check still matters if it takes the place of a base's set-up.
        hidden = (base for base in kind.__mro__[1:] if name in vars(base) and name not in function.__code__.co_names)
        return any(_is_the_users(reader, base, name, vars(base)[name]) for base in hidden)
    if isinstance(member, _BINDERS) or (callable(member) and is_user_class(type(member))):
        return not isinstance(member, type)
    return name not in _WITHOUT_BEHAVIOUR and name in _assigned_in_body(reader, kind)


def _is_handwritten(function: FunctionType, kind: type) -> bool:
    code = function.__code__
    is_generated = code.co_filename == "<string>" and not code.co_qualname.startswith(kind.__qualname__)
    return is_user_file(code.co_filename) and not is_generated


def _assigned_in_body(reader: CodeReader, kind: type) -> set[str]:
    source = reader.read(getattr(sys.modules.get(kind.__module__), "__file__", None) or "")
    bodies = [node.body for node in source.classes.get(kind.__name__, ())] if source else []
    assignments = [each for body in bodies for each in body if isinstance(each, ast.Assign | ast.AnnAssign)]
    return {name for name, _ in bound_names(assignments)}


def _options(kind: Any) -> dict[str, Any]:
    """Settings that no attribute of the class shows. Each is empty while it is as Python would have it."""
    if issubclass(kind, enum.Enum):
        # What an `__init__` sets follows from the value. A `__new__`, or any other code, may keep more.
        initializer = None if "__new_member__" in vars(kind) else kind.__init__
        derived = initializer.__code__.co_names if isinstance(initializer, FunctionType) else ()
        held = {name: attributes_of(member).items() for name, member in kind.__members__.items()}
        public = {name: {k: v for k, v in held[name] if k[0] != "_" and k not in derived} for name in held}
        return {"members": public if "__new_member__" in vars(kind) or any(public.values()) else None}
    if "__dataclass_fields__" not in vars(kind):
        return {}
    metadata = ((field.name, *item) for field in _hashed_fields(kind) for item in field.metadata.items())
    return {
        "not compared": [field.name for field in _hashed_fields(kind) if not field.compare],
        "metadata": [each for each in metadata if not str(each[1]).startswith(_DESCRIPTIVE_METADATA)],
    }


def _hashed_fields(kind: Any) -> list[dataclasses.Field]:
    return [field for field, read in zip(dataclasses.fields(kind), fields_of(kind), strict=True) if not read.unhashed]


def _field_names(kind: Any) -> list[str]:
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    return [each.name for each in fields_of(kind)] if dataclasses.is_dataclass(kind) else getattr(kind, "_fields", [])


def declared_fields(kind: Any) -> Any:
    """An enum's values, or a record's fields with their defaults."""
    if issubclass(kind, enum.Enum):
        return {name: member.value for name, member in kind.__members__.items()}
    if not dataclasses.is_dataclass(kind):
        return [getattr(kind, "_fields", None), getattr(kind, "_field_defaults", None)]
    defaults = {}
    for field, (name, declared, unhashed, legacy) in zip(dataclasses.fields(kind), fields_of(kind), strict=True):
        given = [each for each in (field.default, field.default_factory) if each is not dataclasses.MISSING]
        if legacy is not dataclasses.MISSING and field.default is dataclasses.MISSING:
            given = [given[0]()]  # `added` made the factory, to copy a mutable default
        if not unhashed and not (given and equals_legacy(given[0], legacy, declared)):
            defaults[name] = given
    parameters = vars(kind).get("__dataclass_params__")
    positional = [field.init and not field.kw_only for field in _hashed_fields(kind)]
    unusual = {  # each is left out while it is as Python would have it
        "not shown": [field.name for field in _hashed_fields(kind) if not field.repr],
        "positional": positional if positional != sorted(positional, reverse=True) else None,
    }
    return [defaults, parameters and [parameters.eq, parameters.order], *(each for each in unusual.items() if each[1])]


def syntax_of(reader: CodeReader, function: Any) -> ast.AST | None:
    """The `def` or `lambda` of a function, or None if it has no source."""
    file = function.__code__.co_filename
    source = reader.read(file)
    # A notebook keeps its cells in linecache. "<string>" is the name of every text that was ever passed to `exec`.
    if source is None and file not in ("<string>", "<stdin>") and (lines := linecache.getlines(file)):
        source = source_from(file, "".join(lines))
    if source is None:
        return None
    source.require_current(function)
    return source.node_of(function.__code__)
