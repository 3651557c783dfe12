"""Code read from source alone.

A module that is imported inside a function is usually slow to import, which is why it is there. It is read this way
even if it happens to be loaded, so that a key does not depend on what else a script has imported.
"""

import ast
import copy
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from marin.executor.fingerprint.graph import CodePiece, CodeReader, Examined, Library, absolute
from marin.executor.fingerprint.modules import Location, Source, is_user_file
from marin.executor.fingerprint.syntax import Chain, Definition, Import, syntax_hash, uses_of

# With these a function can reach anything in its module.
DYNAMIC_NAMES = frozenset({"globals", "eval", "exec"})


def is_marin(module: str) -> bool:
    return module.partition(".")[0] == "marin"


def is_marin_stage(module: str) -> bool:
    """Marin's code that can shape a result, which the executor does not."""
    return is_marin(module) and not (module + ".").startswith("marin.executor.")


class SourceResolver:
    """Follows names through source files: the user's, or else Marin's own."""

    def __init__(self, reader: CodeReader, *, in_marin: bool = False) -> None:
        self._reader = reader
        self._in_marin = in_marin
        self._seen: set[Import] = set()

    def follows(self, module: str) -> bool:
        if self._in_marin:
            return is_marin_stage(module)
        top = module.partition(".")[0]
        # The top package settles it for a library, without a search for each of its modules.
        return top != "marin" and _is_users(self._reader.locate(top)) and _is_users(self._reader.locate(module))

    def resolve(self, imported: Import) -> Iterator[CodePiece]:
        if imported in self._seen:
            return
        self._seen.add(imported)
        module, attributes = imported
        if not self.follows(module):
            yield Library(imported)
        elif not attributes:
            yield from self.everything(module)
        else:
            yield from self.name(module, attributes)
            if self._reader.locate(submodule := f"{module}.{attributes[0]}") and not self._defines(module, attributes):
                yield from self.resolve(Import(submodule, attributes[1:]))
            elif not self._binds(module, attributes[0]):
                yield from self.name(module, ("__getattr__",))

    def name(self, module: str, chain: Chain) -> Iterator[CodePiece]:
        """What a global name of `module` refers to."""
        source = self._source(module)
        if source is None:
            return
        bindings = source.on_import
        if chain[0] in bindings.statements:
            yield Written(module, source, chain[0], self._in_marin)
        for imported in bindings.imports.get(chain[0], ()):
            yield from self.imported_in(module, Import(imported.module, imported.attributes + chain[1:]))
        if not self._binds(module, chain[0]):
            if chain[0] in DYNAMIC_NAMES:
                yield from self.resolve(Import(module))
            for star in bindings.imports.get("*", ()):
                origin = absolute(Import(star.module, chain), self._package(module))
                if self.follows(origin.module):
                    yield from self.resolve(origin)

    def imported_in(self, module: str, imported: Import) -> Iterator[CodePiece]:
        return self.resolve(absolute(imported, self._package(module)))

    def everything(self, module: str) -> Iterator[CodePiece]:
        if source := self._source(module):
            for name in sorted({*source.on_import.statements, *source.on_import.imports} - {"*"}):
                yield from self.name(module, (name,))
            for star in source.on_import.imports.get("*", ()):
                yield from self.imported_in(module, Import(star.module))

    def _source(self, module: str) -> Source | None:
        return self._reader.source_at(self._reader.locate(module))

    def _package(self, module: str) -> str:
        location = self._reader.locate(module)
        return module if location and location.folders else module.rpartition(".")[0]

    def _binds(self, module: str, name: str) -> bool:
        source = self._source(module)
        return source is not None and (name in source.on_import.statements or name in source.on_import.imports)

    def _defines(self, module: str, attributes: Chain) -> bool:
        """Whether a package hides its submodule behind something else, as `from .clean import clean` does."""
        source = self._source(module)
        imports = source.on_import.imports.get(attributes[0], ()) if source else ()
        return any(absolute(each, module) != Import(module, attributes[:1]) for each in imports)


class Written(CodePiece):
    """A module's top-level name, as the statements that give it its value."""

    def __init__(self, module: str, source: Source, name: str, in_marin: bool) -> None:
        self.module, self.source, self.name, self.in_marin = module, source, name, in_marin
        self.identity = ("written", module, name)

    def examine(self, reader: CodeReader) -> Examined:
        if not self.in_marin:
            require_loaded_is_current(self.module, self.source, self.name)
        resolver = SourceResolver(reader, in_marin=self.in_marin)
        statements = _own_statements(self.source, self.name)
        registered = [each for each in self.source.on_import.statements[self.name] if each not in statements]
        reaches: list[CodePiece] = [
            Written(self.module, self.source, each.name, self.in_marin)
            for each in registered
            if isinstance(each, Definition)
        ]
        for uses in map(uses_of, statements):
            for chain in uses.names:
                reaches += resolver.name(self.module, chain)
            for imported in uses.imports:
                reaches += resolver.imported_in(self.module, imported)
        names = contents_by_name(self.source, self.name, pathless=self.in_marin)
        return Examined([*map(syntax_hash, statements)], names, reaches, (self.module, self.source, self.name))


def require_loaded_is_current(module: str, source: Source, name: str) -> None:
    """A module that was loaded before its file was edited would run the old code under the new code's key."""
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    if name not in namespace:
        return
    value = namespace[name]
    for member in vars(value).values() if isinstance(value, type) else [value]:
        function = inspect.unwrap(member) if callable(member) else member
        if isinstance(function, FunctionType) and function.__code__.co_filename == source.path:
            source.require_current(function)
    match source.on_import.statements.get(name):
        case [ast.Assign(targets=[ast.Name()], value=ast.Constant(value=literal))] | [
            ast.AnnAssign(value=ast.Constant(value=literal))
        ] if literal != value and name not in source.set_by_functions:
            raise source.outdated(name)


def _is_users(location: Location | None) -> bool:
    place = location and (location.file or next(iter(location.folders), None))
    return bool(place and is_user_file(place))


def _own_statements(source: Source, name: str) -> list[ast.stmt]:
    """Without the functions and classes that a decorator registers under this name."""
    statements = source.on_import.statements.get(name, [])
    return [each for each in statements if not isinstance(each, Definition) or each.name == name]


def contents_by_name(source: Source, name: str, *, pathless: bool = False) -> dict[str, Any]:
    """A top-level name's content, for a plan to compare. A class is split into its methods and the rest.

    With `pathless`, a name that is imported from one of Marin's modules counts like one that is defined in place.
    """
    label = f"{source.name}.{name}"
    groups: dict[str, list[ast.stmt]] = {label: _own_statements(source, name)}
    match groups[label]:
        case []:
            return {}
        case [ast.ClassDef(body=body) as definition]:
            rest = copy.copy(definition)
            rest.body = [member for member in body if not isinstance(member, ast.FunctionDef)]
            groups[label] = [rest]
            for method in body:
                if isinstance(method, ast.FunctionDef):
                    groups.setdefault(f"{label}.{method.name}", []).append(method)
    return {label: [_content(source, each, pathless) for each in group] for label, group in groups.items()}


def _content(source: Source, statement: ast.stmt, pathless: bool) -> list:
    """The statement's syntax, and where each name that it uses is imported from."""
    uses = uses_of(statement)
    origins = [source.on_import.imports.get(chain[0]) for chain in uses.names]
    if pathless:
        origins = [[each for each in imports or () if not is_marin(each.module)] or None for imports in origins]
        if any(is_marin(imported.module) for imported in uses.imports):
            statement = _WithoutMarinImports().visit(copy.deepcopy(statement))
    return [syntax_hash(statement), origins]


class _WithoutMarinImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.ImportFrom | None:
        return None if is_marin(node.module or "") else node
