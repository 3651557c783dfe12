"""Code read from source alone.

A module that is imported inside a function is usually slow to import, which is why it is there. It is read this way
even if it happens to be loaded, so that a key does not depend on what else a script has imported.
"""

import ast
import builtins
import copy
import inspect
import sys
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from marin.executor.fingerprint.graph import CodePiece, CodeReader, Counted, Examined, Library, NameLookup, absolute
from marin.executor.fingerprint.modules import Bindings, Location, SourceFile, is_user_file
from marin.executor.fingerprint.syntax import ANY_NAME, Chain, Definition, Import, bound_names, syntax_hash, uses_of

# With these a function can reach anything in its module.
DYNAMIC_NAMES = frozenset({"globals", "eval", "exec"})


def is_marin(module: str) -> bool:
    return module.partition(".")[0] == "marin"


def is_marin_stage(module: str) -> bool:
    """Whether a module is one of Marin's that can shape a result. The executor's cannot."""
    return is_marin(module) and not (module + ".").startswith("marin.executor.")


class SourceResolver:
    """Follows names through source files: the user's, or else Marin's own."""

    def __init__(self, reader: CodeReader, *, in_marin: bool = False, with_main_block: bool = False) -> None:
        self._reader = reader
        self._with_main_block = with_main_block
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
        elif attributes[:1] in ((), ("__dict__",)):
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
        bindings, name = self._bindings(module, source), chain[0]
        leads_on = (name in bindings.imports and chain[1:]) or self._is_submodule(module, name)
        if not leads_on:
            yield NameLookup(module, source, chain)
        if name in bindings.statements:
            yield Written(module, source, name, self._in_marin)
        for imported in bindings.imports.get(name, ()):
            yield from self.imported_in(module, Import(imported.module, imported.attributes + chain[1:]))
        if not bindings.binds(name) and name in DYNAMIC_NAMES:
            yield from self.resolve(Import(module))
        yield from self._from_stars(module, source, chain)
        if not self._in_marin:
            yield from (Statement(module, source, each) for each in bindings.conditions.get(name, ()))

    def _from_stars(self, module: str, source: SourceFile, chain: Chain) -> Iterator[CodePiece]:
        """What star imports may supply under a name, and whatever decides between them."""
        bindings, name = self._bindings(module, source), chain[0]
        origins = [absolute(Import(star.module, chain), self.package(module)) for star in bindings.stars_for(name)]
        suppliers = []
        for origin in filter(lambda origin: self.follows(origin.module), origins):
            pieces = list(self.resolve(origin))
            if name in bindings.imports:  # both modules import the same library
                pieces = [piece for piece in pieces if not isinstance(piece, Library)]
            suppliers += [origin.module] * any(not isinstance(piece, NameLookup) for piece in pieces)
            yield from pieces
        libraries = [origin for origin in origins if not self.follows(origin.module)]
        if libraries and not (suppliers or bindings.binds(name) or hasattr(builtins, name) or name.startswith("__")):
            yield from map(Library, libraries)
            suppliers = [origin.module for origin in libraries]
        if suppliers:
            yield from (Statement(module, source, each) for each in bindings.conditions.get("*", ()))
        for supplier in suppliers if len(suppliers) + bindings.binds(name) > 1 else ():
            if self.follows(supplier) and self._binds(supplier, "__all__"):
                yield from self.name(supplier, ("__all__",))

    def imported_in(self, module: str, imported: Import) -> Iterator[CodePiece]:
        return self.resolve(absolute(imported, self.package(module)))

    def everything(self, module: str) -> Iterator[CodePiece]:
        if source := self._source(module):
            yield NameLookup(module, source, (ANY_NAME,))
            for name in sorted({*source.on_import.statements, *source.on_import.imports} - {"*"}):
                yield from self.name(module, (name,))
            for star in source.on_import.imports.get("*", ()):
                yield from self.imported_in(module, Import(star.module))

    def _source(self, module: str) -> SourceFile | None:
        return self._reader.source_at(self._reader.locate(module))

    def _bindings(self, module: str, source: SourceFile) -> Bindings:
        return source.as_script if self._with_main_block and module == "__main__" else source.on_import

    def package(self, module: str) -> str:
        """The package in which a module's relative imports start."""
        if module == "__main__":
            return sys.modules[module].__package__ or ""
        location = self._reader.locate(module)
        return module if location and location.folders else module.rpartition(".")[0]

    def _is_submodule(self, module: str, name: str) -> bool:
        return not self._binds(module, name) and self._reader.locate(f"{module}.{name}") is not None

    def _binds(self, module: str, name: str) -> bool:
        source = self._source(module)
        return source is not None and self._bindings(module, source).binds(name)

    def _defines(self, module: str, attributes: Chain) -> bool:
        """Whether a package hides its submodule behind something else, as `from .clean import clean` does."""
        source = self._source(module)
        imports = source.on_import.imports.get(attributes[0], ()) if source else ()
        return any(absolute(each, module) != Import(module, attributes[:1]) for each in imports)


class Written(CodePiece):
    """A module's top-level name, as the statements that give it its value."""

    def __init__(self, module: str, source: SourceFile, name: str, in_marin: bool) -> None:
        self.module, self.source, self.name, self.in_marin = module, source, name, in_marin
        self.identity = ("written", module, name)

    def examine(self, reader: CodeReader) -> Examined:
        if not self.in_marin:
            require_loaded_is_current(self.module, self.source, self.name)
        resolver = SourceResolver(reader, in_marin=self.in_marin)
        statements = _own_statements(self.source, self.name)
        registered = [each for each in self.source.statements_for(self.name) if each not in statements]
        reaches: list[CodePiece] = [
            Written(self.module, self.source, each.name, self.in_marin)
            for each in registered
            if isinstance(each, Definition)
        ]
        reaches += _reached_from(resolver, self.module, statements)
        names = contents_by_name(self.source, self.name, pathless=self.in_marin)
        syntax = [Counted(self.module, each) for each in statements]
        definition = self.module, self.source, self.name
        content = [*map(syntax_hash, statements), *_order_of(self.source, self.name, statements)]
        return Examined(content, names, reaches, definition, syntax=syntax)


class Statement(CodePiece):
    """A statement that counts for what it does, and not for a name that it binds."""

    def __init__(self, module: str, source: SourceFile, statement: ast.stmt) -> None:
        self.module, self.source, self.statement = module, source, statement
        self.identity = ("statement", source.path, statement.lineno, statement.col_offset)

    def examine(self, reader: CodeReader) -> Examined:
        resolver = SourceResolver(reader, with_main_block=True)
        content = syntax_hash(self.statement)
        label = f"{self.source.name}.{getattr(self.statement, 'name', '<top level>')}"
        reaches = list(_reached_from(resolver, self.module, [self.statement]))
        definition = (self.module, self.source, "") if self.module != "__main__" else None
        return Examined(content, {label: content}, reaches, definition, syntax=[Counted(self.module, self.statement)])


def _order_of(source: SourceFile, own_name: str, statements: list[ast.stmt]) -> Iterator[list]:
    """What the order of statements decides: that a later import replaces them, or that they read a name too early."""
    if own_name in source.on_import.imports and statements:
        later = (each for each in source.import_body if each.lineno > statements[-1].lineno)
        yield from (["replaced"] for name, imported in bound_names(later) if imported and name == own_name)
    for statement in (each for each in statements if not isinstance(each, Definition)):
        for name in dict.fromkeys(chain[0] for chain in uses_of(statement).names):
            changes = [each for each in source.on_import.statements.get(name, ()) if each not in statements]
            earlier = sum(each.lineno < statement.lineno for each in changes)
            if 0 < earlier < len(changes):
                yield [name, earlier]


def _reached_from(resolver: SourceResolver, module: str, statements: list[ast.stmt]) -> Iterator[CodePiece]:
    for uses in map(uses_of, statements):
        for chain in uses.names:
            yield from resolver.name(module, chain)
        for imported in uses.imports:
            yield from resolver.imported_in(module, imported)


def require_loaded_is_current(module: str, source: SourceFile, name: str) -> None:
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


def _own_statements(source: SourceFile, name: str) -> list[ast.stmt]:
    """The statements that define a name, without the functions and classes that a decorator registers under it."""
    return [each for each in source.statements_for(name) if not isinstance(each, Definition) or each.name == name]


def contents_by_name(source: SourceFile, name: str, *, pathless: bool = False) -> dict[str, Any]:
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


def _content(source: SourceFile, statement: ast.stmt, pathless: bool) -> list:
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
