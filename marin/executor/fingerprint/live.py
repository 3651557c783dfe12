"""Code that exists in this process: functions, classes, and the variables that they read."""

import ast
import dataclasses
import dis
import os
import sys
from collections.abc import Callable, Iterator
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from marin.executor.fingerprint.accounting import GlobalOrigin, account_for
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Counted, Examined, Library, absolute
from marin.executor.fingerprint.members import declared_fields, members_of, syntax_of
from marin.executor.fingerprint.modules import (
    SourceFile,
    display_name,
    is_user_class,
    is_user_file,
    is_user_module,
    nested_code,
)
from marin.executor.fingerprint.state import cell_value
from marin.executor.fingerprint.static import DYNAMIC_NAMES, SourceResolver
from marin.executor.fingerprint.syntax import Chain, Import, Uses, syntax_hash, uses_of
from marin.executor.fingerprint.values import ValueReader, constant_hash

Namespace = dict[str, Any]


def value_reader(reader: CodeReader, folder: str | None = None) -> ValueReader:
    def pieces_for(value: Any) -> list[CodePiece]:
        if isinstance(value, ModuleType):
            return list(_in_module(reader, value, (), written=0))
        return [Class(value) if isinstance(value, type) else Function(value)]

    return ValueReader(pieces_for, folder)


class Value(CodePiece):
    """A step's function, or code in its config: any callable."""

    is_live = True

    def __init__(self, value: Any, label: str) -> None:
        self.value, self.label = value, label
        self.identity = ("value", id(value), label)

    def examine(self, reader: CodeReader) -> Examined:
        values = value_reader(reader)
        content = values.describe(self.value)
        names = [getattr(piece, "name", None) or piece.examine(reader).content for piece in values.reaches]
        found = Examined([self.label, content], {self.label: [content, names]}, values.reaches)
        return account_for(reader, found, values, self.value, self.label)


class Function(CodePiece):
    is_live = True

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
        held = [function.__defaults__, function.__kwdefaults__, attributes]
        content = [body, values.describe(held)]
        reaches, top = values.reaches, self.name.partition(".")[0]
        origin = (
            _count_statements(reader, values, function.__globals__, top)
            if values.opaque and "<" not in self.name
            else None
        )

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
        found = Examined(content, {label: content}, reaches, _definition(reader, function.__globals__, top))
        found.syntax = [Counted(reader.module_of(function.__globals__), syntax, function.__globals__)] if syntax else []
        return account_for(reader, found, values, held, f"A default argument of {label}", origin)


class Captured(CodePiece):
    """A variable of an enclosing function."""

    is_live = True

    def __init__(self, cell: CellType, label: str, written: bool) -> None:
        self.cell, self.label, self.written = cell, label, written
        self.identity = ("captured", id(cell), written)

    def examine(self, reader: CodeReader) -> Examined:
        values, value = value_reader(reader), cell_value(self.cell)
        content = values.describe(value)
        found = Examined(content, {self.label: content}, values.reaches)
        return account_for(reader, found, values, value, f"The captured variable {self.label}")


class Variable(CodePiece):
    """A global, by its value. Where that cannot be read in full, the statements that made it count too."""

    is_live = True

    def __init__(self, namespace: Namespace, name: str, written: bool) -> None:
        self.namespace, self.name, self.written = namespace, name, written
        self.identity = ("variable", id(namespace), name, written)

    def examine(self, reader: CodeReader) -> Examined:
        value, source = self.namespace[self.name], _source(reader, self.namespace)
        label = _label(self.namespace, self.name)
        located = not callable(value) and _comes_from_file_name(reader, self.namespace, self.name)
        values = value_reader(reader, os.path.dirname(os.path.abspath(self.namespace["__file__"])) if located else None)
        content = values.describe(value)
        # What a function puts in a global depends on its arguments, which no statement shows.
        by_statements = source and (values.opaque or values.wrapped) and self.name not in source.set_by_functions
        origin = (
            _count_statements(reader, values, self.namespace, self.name, as_script=bool(values.opaque))
            if by_statements
            else None
        )
        found = Examined(content, {label: content}, values.reaches, _definition(reader, self.namespace, self.name))
        if source and found.definition and not (located or self.written or callable(value)):
            found.constant = None if self.name in source.changed_by_functions else constant_hash(value)
        return account_for(reader, found, values, value, label, origin)


class Statements(CodePiece):
    """The top-level statements that made a global, and what they read."""

    def __init__(self, namespace: Namespace, name: str, *, as_script: bool = False) -> None:
        self.namespace, self.name, self.as_script = namespace, name, as_script
        self.identity = ("statements", id(namespace), name, as_script)

    def examine(self, reader: CodeReader) -> Examined:
        statements = _statements(reader, self.namespace, self.name, as_script=self.as_script)
        return examine_statements(reader, self.namespace, self.name, statements)


def examine_statements(reader: CodeReader, namespace: Namespace, name: str, statements: list[ast.stmt]) -> Examined:
    """Statements of a loaded module, with the globals that they read. `name` is what a plan calls them."""
    reaches: list[CodePiece] = []
    for uses in map(uses_of, statements):
        for chain in uses.names:
            reaches += _global(reader, namespace, chain, uses.written_depth(chain))
        reaches += _imported(reader, namespace, uses)
    content = [*map(syntax_hash, statements)]
    syntax = [Counted(reader.module_of(namespace), each, namespace) for each in statements]
    return Examined(content, {_label(namespace, name): content}, reaches, syntax=syntax)


class Class(CodePiece):
    is_live = True

    def __init__(self, kind: type) -> None:
        self.kind, self.name = kind, kind.__qualname__
        self.identity = ("class", id(kind))

    def examine(self, reader: CodeReader) -> Examined:
        kind = self.kind
        metaclass = type(kind) if is_user_class(type(kind)) else None
        # Annotations in other classes may be a library's way to declare fields, as they are pydantic's.
        annotated = bool(vars(kind).get("__annotations__")) and not dataclasses.is_dataclass(kind)
        held = [kind.__bases__, metaclass, declared_fields(kind)]
        found = _examine_class(reader, kind, held, lambda described: [kind.__name__, described], by_statement=annotated)
        found.reaches.append(Members(kind))
        return found


class Members(CodePiece):
    """A class's methods and attributes, without its fields: all of a config's class that its encoding does not show."""

    is_live = True

    def __init__(self, kind: type) -> None:
        self.kind = kind
        self.identity = ("members", id(kind))

    def examine(self, reader: CodeReader) -> Examined:
        return _examine_class(reader, self.kind, members_of(reader, self.kind), lambda described: described)


def _from_bytecode(code: CodeType) -> tuple[Any, Uses]:
    """Describe a function that has no source by its bytecode, which differs between Python versions."""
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
            yield from all_globals(reader, namespace)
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
        return Examined("module", reaches=list(all_globals(reader, self.namespace)))


def all_globals(reader: CodeReader, namespace: Namespace) -> Iterator[CodePiece]:
    source = _source(reader, namespace)
    names = {*source.on_import.statements, *source.on_import.imports} & namespace.keys() if source else namespace.keys()
    for name in sorted(names):
        if not name.startswith("__"):
            yield from _global(reader, namespace, (name,), written=0)


def _imported(reader: CodeReader, namespace: Namespace, uses: Uses) -> Iterator[CodePiece]:
    resolver = SourceResolver(reader)
    for imported in uses.imports:
        yield from resolver.resolve(absolute(imported, namespace.get("__package__")))


def _examine_class(
    reader: CodeReader, kind: type, held: Any, frame: Callable[[Any], Any], *, by_statement: bool = False
) -> Examined:
    """`frame` turns the description of what the class holds into the piece's content."""
    namespace, values = getattr(sys.modules.get(kind.__module__), "__dict__", {}), value_reader(reader)
    label, top = _label(namespace, kind.__qualname__), kind.__qualname__.partition(".")[0]
    content = frame(values.describe(held))
    by_statement = (by_statement or bool(values.opaque)) and "<" not in kind.__qualname__
    origin = _count_statements(reader, values, namespace, top) if by_statement else None
    found = Examined(content, {label: content}, values.reaches, _definition(reader, namespace, top))
    return account_for(reader, found, values, held, f"The class {label}", origin)


def _count_statements(
    reader: CodeReader, values: ValueReader, namespace: Namespace, name: str, *, as_script: bool = False
) -> GlobalOrigin | None:
    """Let the statements that made a global stand for what `values` could not show, if there are any."""
    source, statements = _source(reader, namespace), _statements(reader, namespace, name, as_script=as_script)
    if not (source and statements):
        return None
    values.reaches.append(Statements(namespace, name, as_script=as_script))
    reader.module_of(namespace)  # so that its other statements are searched, even if it was never imported
    return GlobalOrigin(namespace, name, source, statements)


def _comes_from_file_name(reader: CodeReader, namespace: Namespace, name: str) -> bool:
    """Whether the name was computed from `__file__`, as in `HERE = Path(__file__).parent`."""
    names = [name]
    for current in names:
        for statement in _statements(reader, namespace, current):
            used = uses_of(statement).names if isinstance(statement, ast.Assign | ast.AnnAssign) else ()
            names += [chain[0] for chain in used if chain[0] not in names]
    return "__file__" in names


def _source(reader: CodeReader, namespace: Namespace) -> SourceFile | None:
    return reader.read(namespace.get("__file__") or "")


def _statements(reader: CodeReader, namespace: Namespace, name: str, *, as_script: bool = False) -> list[ast.stmt]:
    """The top-level statements that give a name its value.

    Those under `if __name__ == "__main__"` are included with `as_script`, or if there are no others.
    """
    source = _source(reader, namespace)
    if source is None:
        return []
    return source.as_script.statements.get(name, []) if as_script else source.statements_for(name)


def _definition(reader: CodeReader, namespace: Namespace, name: str) -> tuple[str, SourceFile, str] | None:
    source, module = _source(reader, namespace), namespace.get("__name__")
    # A script's functions travel to a worker by value, so its file no longer matters.
    return (module, source, name) if source and module and module != "__main__" else None


def _label(namespace: Namespace, name: str) -> str:
    return f"{display_name(namespace.get('__file__') or '')}.{name}"
