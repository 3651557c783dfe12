"""Reads a config's type annotations, so that `lr=1` and `lr=1.0` are one value in a field declared `float`."""

import dataclasses
import numbers
import sys
import types
import typing
from collections.abc import Iterable, Mapping
from typing import Any

from marin.markers import LEGACY, UNHASHED

# The alternatives that an annotation allows, without wrappers: `Annotated[float | None, ...]` is (float, NoneType).
Declared = tuple[Any, ...]
ANYTHING: Declared = (Any,)


class Field(typing.NamedTuple):
    name: str
    declared: Declared
    unhashed: bool
    legacy: Any  # dataclasses.MISSING unless the field was `added`


_fields: dict[type, tuple[Field, ...]] = {}


def is_record(value: Any) -> bool:
    """Whether this is an instance of a dataclass or of a named tuple."""
    kind = type(value)
    return hasattr(kind, "__dataclass_fields__") or (isinstance(value, tuple) and hasattr(kind, "_fields"))


def fields_of(kind: Any) -> tuple[Field, ...]:
    if kind not in _fields:
        _fields[kind] = _read_fields(kind)
    return _fields[kind]


def _read_fields(kind: Any) -> tuple[Field, ...]:
    if dataclasses.is_dataclass(kind):
        metadata: dict[str, Mapping] = {field.name: field.metadata for field in dataclasses.fields(kind)}
    else:
        metadata = {name: {} for name in kind._fields}
    return tuple(
        Field(name, _declared_for(kind, name), UNHASHED in marks, marks.get(LEGACY, dataclasses.MISSING))
        for name, marks in metadata.items()
    )


def as_declared(number: Any, declared: Declared) -> int | float:
    """The number as a plain int or float: the declared one of the two, where that loses nothing."""
    if isinstance(number, numbers.Integral):
        whole = int(number)
        wants_float = float in declared and int not in declared
        return float(whole) if wants_float and abs(whole) < 2**1023 and float(whole) == whole else whole
    real = float(number)
    return int(real) if int in declared and float not in declared and real.is_integer() else real


def item_types(declared: Declared, count: int) -> list[Declared]:
    """What a list, tuple or set of `count` items is declared to hold at each position."""
    for option in declared:
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if not (arguments and isinstance(origin, type) and issubclass(origin, Iterable)) or issubclass(origin, Mapping):
            continue
        if origin is not tuple or arguments[-1] is Ellipsis:
            return [_alternatives(arguments[0])] * count
        if len(arguments) == count:
            return [_alternatives(argument) for argument in arguments]
    return [ANYTHING] * count


def entry_types(declared: Declared) -> tuple[Declared, Declared]:
    """What a mapping's keys and values are declared to be."""
    for option in declared:
        origin, arguments = typing.get_origin(option), typing.get_args(option)
        if len(arguments) == 2 and isinstance(origin, type) and issubclass(origin, Mapping):
            return _alternatives(arguments[0]), _alternatives(arguments[1])
    return ANYTHING, ANYTHING


class _UnknownNamesAreAny(dict):
    """Annotations may name what is imported only for type checkers, or is local to a function."""

    def __missing__(self, name: str) -> Any:
        return getattr(sys.modules["builtins"], name, Any)


def _declared_for(kind: type, name: str) -> Declared:
    for owner in kind.__mro__:
        annotation = vars(owner).get("__annotations__", {}).get(name)
        if annotation is None:
            continue
        if isinstance(annotation, typing.ForwardRef):
            annotation = annotation.__forward_arg__
        if isinstance(annotation, str):
            names = _UnknownNamesAreAny(getattr(sys.modules.get(owner.__module__), "__dict__", {}))
            try:
                annotation = eval(annotation, {}, names)
            except Exception:  # such as an attribute of an unknown name; the value then counts as it is
                return ANYTHING
        return _alternatives(annotation)
    return ANYTHING


def _alternatives(annotation: Any) -> Declared:
    if type(annotation) is type:
        return (annotation,)
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin in (typing.Union, types.UnionType):
        return tuple(option for argument in arguments for option in _alternatives(argument))
    if origin in (typing.Annotated, typing.Final):
        return _alternatives(arguments[0])
    if origin is typing.Literal:
        return tuple(type(argument) for argument in arguments)
    if isinstance(annotation, typing.TypeAliasType):
        return _alternatives(annotation.__value__)
    if isinstance(annotation, typing.NewType):
        return _alternatives(annotation.__supertype__)
    return (annotation,)
