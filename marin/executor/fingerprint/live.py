"""Code that exists in this process: functions, classes, and the variables that they read."""

import ast
import dataclasses
import dis
import enum
import inspect
import linecache
import os
import sys
from collections.abc import Hashable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from marin.errors import MarinError
from marin.executor.config.annotations import fields_of
from marin.executor.config.encoding import equals_legacy
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Examined, Library, absolute
from marin.executor.fingerprint.modules import (
    Source,
    display_name,
    is_user_file,
    is_user_module,
    nested_code,
    source_from,
)
from marin.executor.fingerprint.static import DYNAMIC_NAMES, SourceResolver
from marin.executor.fingerprint.syntax import Chain, Import, Uses, only_validates, syntax_hash, uses_of
from marin.executor.fingerprint.values import ValueReader, cell_value, constant_hash

Namespace = dict[str, Any]

# What a function itself changes (a cache, a counter) counts as it was when this process first saw it. Otherwise
# running a step would change its own key.
_first_seen: dict[Hashable, tuple[Any, Examined]] = {}


def value_reader(reader: CodeReader, folder: str | None = None) -> ValueReader:
    def pieces_for(value: Any) -> list[CodePiece]:
        if isinstance(value, ModuleType):
            return list(_in_module(reader, value, (), written=0))
        return [Class(value) if isinstance(value, type) else Function(value)]

    return ValueReader(pieces_for, folder)


class Value(CodePiece):
    """A step's function, or code in its config: any callable."""

    def __init__(self, value: Any, label: str) -> None:
        self.value, self.label = value, label
        self.identity = ("value", id(value), label)

    def examine(self, reader: CodeReader) -> Examined:
        values = value_reader(reader)
        content = values.describe(self.value)
        _refuse_opaque(values, self.label)
        names = [getattr(piece, "name", None) or piece.examine(reader).content for piece in values.reaches]
        return Examined([self.label, content], {self.label: [content, names]}, values.reaches)


class Function(CodePiece):
    def __init__(self, function: FunctionType) -> None:
        self.function = function
        self.name = function.__code__.co_qualname
        self.identity = ("function", id(function))

    def examine(self, reader: CodeReader) -> Examined:
        function, code = self.function, self.function.__code__
        label = f"{display_name(code.co_filename)}.{self.name}"
        syntax = syntax_of(reader, function)
        body, uses = (syntax_hash(syntax), uses_of(syntax, body_only=True)) if syntax else _from_bytecode(code)

        values = value_reader(reader)
        attributes = {name: value for name, value in sorted(vars(function).items()) if not name.startswith("__")}
        content = [body, values.describe([function.__defaults__, function.__kwdefaults__, attributes])]
        reaches = values.reaches
        top = self.name.partition(".")[0]
        if values.opaque and "<" not in self.name and _statements(reader, function.__globals__, top):
            reaches.append(Statements(function.__globals__, top))
        else:
            _refuse_opaque(values, f"A default argument of {label}")

        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        for chain in uses.names:
            written = uses.written_depth(chain)
            if chain[0] not in cells:
                reaches += _global(reader, function.__globals__, chain, written)
            elif isinstance(value := cell_value(cells[chain[0]]), ModuleType):
                reaches += _in_module(reader, value, chain[1:], written - 1)
            else:
                reaches.append(Captured(cells[chain[0]], f"{label}.{chain[0]}", written > 0))
        reaches += _imported(reader, function.__globals__, uses)
        return Examined(content, {label: content}, reaches, _definition(reader, function.__globals__, top))


class Captured(CodePiece):
    """A variable of an enclosing function."""

    def __init__(self, cell: CellType, label: str, written: bool) -> None:
        self.cell, self.label, self.written = cell, label, written
        self.identity = ("captured", id(cell), written)

    def examine(self, reader: CodeReader) -> Examined:
        if self.identity in _first_seen:
            return _first_seen[self.identity][1]
        values = value_reader(reader)
        content = values.describe(cell_value(self.cell))
        _refuse_opaque(values, f"The captured variable {self.label}")
        found = Examined(content, {self.label: content}, values.reaches)
        if self.written:
            _first_seen[self.identity] = self.cell, found
        return found


class Variable(CodePiece):
    """A global, by its value. Where that cannot be read in full, the statements that made it count too."""

    def __init__(self, namespace: Namespace, name: str, written: bool) -> None:
        self.namespace, self.name, self.written = namespace, name, written
        self.identity = ("variable", id(namespace), name, written)

    def examine(self, reader: CodeReader) -> Examined:
        value, source = self.namespace[self.name], _source(reader, self.namespace)
        if not self.written:
            return self._describe(reader, value, source)
        # A container is the same variable while it is the same object; anything else, until its module is edited.
        key = self.identity, id(value) if isinstance(value, list | dict | set) else source and source.content_hash
        if key not in _first_seen:
            _first_seen[key] = (self.namespace, value), self._describe(reader, value, source)
        return _first_seen[key][1]

    def _describe(self, reader: CodeReader, value: Any, source: Source | None) -> Examined:
        label = _label(self.namespace, self.name)
        located = not callable(value) and _comes_from_file_name(reader, self.namespace, self.name)
        values = value_reader(reader, os.path.dirname(os.path.abspath(self.namespace["__file__"])) if located else None)
        content = values.describe(value)
        # What a function puts in a global depends on its arguments, which no statement shows.
        readable = source and (values.opaque or values.wrapped) and self.name not in source.set_by_functions
        if readable and _statements(reader, self.namespace, self.name):
            values.reaches.append(Statements(self.namespace, self.name, as_script=bool(values.opaque)))
        else:
            _refuse_opaque(values, label)
        found = Examined(content, {label: content}, values.reaches, _definition(reader, self.namespace, self.name))
        if source and found.definition and not (located or self.written or callable(value)):
            found.constant = None if self.name in source.changed_by_functions else constant_hash(value)
        return found


class Statements(CodePiece):
    """The top-level statements that made a global, and what they read."""

    def __init__(self, namespace: Namespace, name: str, *, as_script: bool = False) -> None:
        self.namespace, self.name, self.as_script = namespace, name, as_script
        self.identity = ("statements", id(namespace), name, as_script)

    def examine(self, reader: CodeReader) -> Examined:
        statements = _statements(reader, self.namespace, self.name, as_script=self.as_script)
        reaches: list[CodePiece] = []
        for uses in map(uses_of, statements):
            for chain in uses.names:
                reaches += _global(reader, self.namespace, chain, uses.written_depth(chain))
            reaches += _imported(reader, self.namespace, uses)
        content = [*map(syntax_hash, statements)]
        return Examined(content, {_label(self.namespace, self.name): content}, reaches)


class Class(CodePiece):
    def __init__(self, kind: type) -> None:
        self.kind, self.name = kind, kind.__qualname__
        self.identity = ("class", id(kind))

    def examine(self, reader: CodeReader) -> Examined:
        kind, values = self.kind, value_reader(reader)
        metaclass = type(kind) if is_user_module(type(kind).__module__) else None
        content = [kind.__name__, values.describe([kind.__bases__, metaclass, _declared_fields(kind)])]
        # Annotations in other classes may be a library's way to declare fields, as they are pydantic's.
        annotated = bool(vars(kind).get("__annotations__")) and not dataclasses.is_dataclass(kind)
        found = _examined_class(reader, kind, content, values, by_statement=annotated)
        found.reaches.append(Members(kind))
        return found


class Members(CodePiece):
    """A class's methods and attributes, without its fields: all of a config's class that its encoding does not show."""

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.identity = ("members", id(kind))

    def examine(self, reader: CodeReader) -> Examined:
        values = value_reader(reader)
        return _examined_class(reader, self.kind, values.describe(members_of(reader, self.kind)), values)


def members_of(reader: CodeReader, kind: type) -> dict[str, Any]:
    """What the user wrote in the class's body, as opposed to what Python and its decorators put there."""
    generated = {"_abc_impl", "_is_protocol", "_is_runtime_protocol", *(_field_names(kind))}
    members = {}
    for name, member in sorted(vars(kind).items()):
        if name in generated or inspect.ismemberdescriptor(member):
            continue
        if (name.startswith("__") and name.endswith("__")) or (
            name.startswith("_") and issubclass(kind, enum.Enum | tuple)
        ):
            function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
            if not _is_handwritten(function, kind):
                continue
            if name == "__post_init__" and (syntax := syntax_of(reader, function)) and only_validates(syntax):
                continue
        members[name] = member
    return members


def syntax_of(reader: CodeReader, function: Any) -> ast.AST | None:
    file = function.__code__.co_filename
    source = reader.read(file)
    # A notebook keeps its cells in linecache. "<string>" is the name of every text that was ever passed to `exec`.
    if source is None and file not in ("<string>", "<stdin>") and (lines := linecache.getlines(file)):
        source = source_from(file, "".join(lines))
    if source is None:
        return None
    source.require_current(function)
    return source.node_of(function.__code__)


def _from_bytecode(code: CodeType) -> tuple[Any, Uses]:
    """For a function without source. It counts in full, but differently in each Python version."""
    uses, content = Uses(), []
    for part in nested_code(code):
        constants = [constant for constant in part.co_consts if not isinstance(constant, CodeType)]
        layout = [part.co_names, part.co_varnames, part.co_exceptiontable.hex()]
        content.append([part.co_code.hex(), layout, ValueReader(lambda _: []).describe(constants)])
        for instruction in dis.get_instructions(part):
            if instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                uses.names[(instruction.argval,)] = None
            elif instruction.opname == "IMPORT_NAME":
                uses.imports[Import(instruction.argval)] = None
    uses.names.update({(name,): None for name in code.co_freevars})
    return content, uses


def _global(reader: CodeReader, namespace: Namespace, chain: Chain, written: int) -> Iterator[CodePiece]:
    name = chain[0]
    if name not in namespace:
        if name in DYNAMIC_NAMES:
            yield from _all_globals(reader, namespace)
        return
    if name in ("__file__", "__name__", "__doc__", "__package__", "__spec__"):
        return
    value = namespace[name]
    if isinstance(value, ModuleType):
        yield from _in_module(reader, value, chain[1:], written - 1)
        return
    source = _source(reader, namespace)
    imports = source.as_script.imports.get(name, []) if source else []
    for module, attributes in (absolute(each, namespace.get("__package__")) for each in imports):
        origin = sys.modules.get(module)
        if origin and attributes and getattr(origin, attributes[0], None) is value:
            yield from _in_module(reader, origin, attributes + chain[1:], written)
            return
    yield Variable(namespace, name, written > 0)


def _in_module(reader: CodeReader, module: ModuleType, chain: Chain, written: int) -> Iterator[CodePiece]:
    namespace = vars(module)
    if not (is_user_file(namespace["__file__"]) if namespace.get("__file__") else is_user_module(module.__name__)):
        yield Library(Import(module.__name__, chain))
    elif not chain:
        yield Module(namespace)
    elif chain[0] in namespace:
        yield from _global(reader, namespace, chain, written)
    else:
        yield from SourceResolver(reader).resolve(Import(module.__name__, chain))


class Module(CodePiece):
    """A module that is used as a value, as in `getattr(helpers, name)`, so that all of it counts."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.identity = ("module", id(namespace))

    def examine(self, reader: CodeReader) -> Examined:
        return Examined("module", reaches=list(_all_globals(reader, self.namespace)))


def _all_globals(reader: CodeReader, namespace: Namespace) -> Iterator[CodePiece]:
    source = _source(reader, namespace)
    names = {*source.on_import.statements, *source.on_import.imports} & namespace.keys() if source else namespace.keys()
    for name in sorted(names):
        if not name.startswith("__"):
            yield from _global(reader, namespace, (name,), written=0)


def _imported(reader: CodeReader, namespace: Namespace, uses: Uses) -> Iterator[CodePiece]:
    resolver = SourceResolver(reader)
    for imported in uses.imports:
        yield from resolver.resolve(absolute(imported, namespace.get("__package__")))


def _examined_class(
    reader: CodeReader, kind: type, content: Any, values: ValueReader, by_statement: bool = False
) -> Examined:
    namespace = getattr(sys.modules.get(kind.__module__), "__dict__", {})
    label, top = _label(namespace, kind.__qualname__), kind.__qualname__.partition(".")[0]
    if (values.opaque or by_statement) and "<" not in kind.__qualname__ and _statements(reader, namespace, top):
        values.reaches.append(Statements(namespace, top))
    else:
        _refuse_opaque(values, f"The class {label}")
    return Examined(content, {label: content}, values.reaches, _definition(reader, namespace, top))


def _field_names(kind: Any) -> list[str]:
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    return [each.name for each in fields_of(kind)] if dataclasses.is_dataclass(kind) else getattr(kind, "_fields", [])


def _declared_fields(kind: Any) -> Any:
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
    return [defaults, parameters and [parameters.eq, parameters.order]]


def _is_handwritten(function: Any, kind: type) -> bool:
    if not isinstance(function, FunctionType) or not is_user_file(function.__code__.co_filename):
        return False
    return function.__code__.co_filename != "<string>" or function.__code__.co_qualname.startswith(kind.__qualname__)


def _comes_from_file_name(reader: CodeReader, namespace: Namespace, name: str) -> bool:
    """Whether the name was computed from `__file__`, as in `HERE = Path(__file__).parent`."""
    names = [name]
    for current in names:
        for statement in _statements(reader, namespace, current):
            used = uses_of(statement).names if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
            names += [chain[0] for chain in used if chain[0] not in names]
    return "__file__" in names


def _source(reader: CodeReader, namespace: Namespace) -> Source | None:
    return reader.read(namespace.get("__file__") or "")


def _statements(reader: CodeReader, namespace: Namespace, name: str, *, as_script: bool = False) -> list[ast.stmt]:
    """Those under `if __name__ == "__main__"` are included with `as_script`, or if there are no others."""
    source = _source(reader, namespace)
    if source is None:
        return []
    return (not as_script and source.on_import.statements.get(name)) or source.as_script.statements.get(name, [])


def _definition(reader: CodeReader, namespace: Namespace, name: str) -> tuple[str, Source, str] | None:
    source, module = _source(reader, namespace), namespace.get("__name__")
    # A script's functions travel to a worker by value, so its file no longer matters.
    return (module, source, name) if source and module and module != "__main__" else None


def _label(namespace: Namespace, name: str) -> str:
    return f"{display_name(namespace.get('__file__') or '')}.{name}"


def _refuse_opaque(values: ValueReader, what: str) -> None:
    if values.opaque:
        raise MarinError(
            f"{what} holds a {values.opaque[0]}, whose state cannot be fingerprinted. Create it inside the step from "
            'settings in the config, or give the step a version="..." and change that when its behaviour changes.'
        )
