"""Source files: where a module's is, whether it is the user's, and what it defines. Nothing here imports a module."""

import ast
import functools
import hashlib
import importlib.util
import os
import sys
from collections import defaultdict
from collections.abc import Iterator
from importlib.machinery import SourceFileLoader
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import NamedTuple

from marin.errors import MarinError
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.syntax import (
    Definition,
    Function,
    Import,
    bound_names,
    chain_of,
    syntax_hash,
    uses_of,
)

MARIN_FOLDER = os.path.dirname(os.path.dirname(os.path.dirname(os.path.realpath(__file__)))) + os.sep
_BROWSER_FOLDER = os.path.join(os.path.dirname(MARIN_FOLDER[:-1]), "data_browser", "")
_IMMUTABLE_TYPE = 1 << 8  # in `type.__flags__`
_STANDARD_LIBRARY = os.path.dirname(os.path.realpath(os.__file__)) + os.sep


@functools.cache
def is_user_file(path: str) -> bool:
    """Whether a file is the user's, as is any that is not installed. Marin counts as installed even in a checkout."""
    if path.startswith("<"):
        return not path.startswith("<frozen")
    real = os.path.realpath(path) + os.sep
    installed = {"site-packages", "dist-packages"}.intersection(real.split(os.sep))
    return not installed and not real.startswith((MARIN_FOLDER, _BROWSER_FOLDER, _STANDARD_LIBRARY))


def is_user_module(name: str) -> bool:
    """Whether an object's `__module__` is the user's. One that is not in `sys.modules` was run by its path."""
    module = sys.modules.get(name)
    if module is None or name == "__main__":
        return name.partition(".")[0] not in sys.stdlib_module_names
    location = vars(module).get("__file__") or next(iter(vars(module).get("__path__", ())), None)
    return is_user_file(location) if location else vars(module).get("__spec__") is None


def is_user_class(kind: type) -> bool:
    """Whether a class is the user's.

    One that is written in C never is, although it may name a module that does not exist.
    """
    return not is_native(kind) and is_user_module(kind.__module__)


def is_native(kind: type) -> bool:
    """Whether the class itself is written in C."""
    constructor = vars(kind).get("__new__")
    has_own_constructor = isinstance(constructor, BuiltinFunctionType) and constructor.__self__ is kind
    return has_own_constructor or bool(kind.__flags__ & _IMMUTABLE_TYPE)


def is_user_source(path: object) -> bool:
    return isinstance(path, str) and path.endswith(".py") and is_user_file(path) and os.path.isfile(path)


def loaded_user_modules() -> list[str]:
    modules = {name: module for name, module in list(sys.modules.items()) if isinstance(module, ModuleType)}
    modules.pop("__mp_main__", None)  # multiprocessing's second name for the script
    return [name for name, module in modules.items() if is_user_source(vars(module).get("__file__"))]


def sources_with(word: str) -> Iterator["SourceFile"]:
    """The user's loaded modules in whose text a word occurs."""
    sources = (read_source(vars(sys.modules[module])["__file__"]) for module in loaded_user_modules())
    return (each for each in sources if each and isinstance(each.text, bytes) and word.encode() in each.text)


class OutdatedError(MarinError):
    """A module's file has been edited since the module was loaded."""


class Location(NamedTuple):
    file: str | None  # None for a namespace package
    folders: tuple[str, ...]  # where its submodules are; none unless it is a package


def locate(name: str) -> Location | None:
    """Where `import name` would find the module."""
    module = sys.modules.get(name)
    if module is not None:
        return Location(vars(module).get("__file__"), tuple(vars(module).get("__path__", ())))
    parent, _, last = name.rpartition(".")
    if not parent:
        spec = importlib.util.find_spec(name) if name else None
        if spec is None:
            return None
        return Location(spec.origin if spec.has_location else None, tuple(spec.submodule_search_locations or ()))
    package = locate(parent)
    stems = [os.path.join(folder, last) for folder in (package.folders if package else ())]
    for stem in stems:
        if os.path.isfile(file := os.path.join(stem, "__init__.py")):
            return Location(file, (stem,))
        if os.path.isfile(stem + ".py"):
            return Location(stem + ".py", ())
    folders = tuple(filter(os.path.isdir, stems))
    return Location(None, folders) if folders else None


@functools.cache
def display_name(path: str) -> str:
    """A module's name judged by its file, so that it is the same whether the file is imported or run."""
    if not path.endswith(".py") or not os.path.isfile(path):
        return "__main__"
    folder, file = os.path.split(os.path.abspath(path))
    names = [] if file == "__init__.py" else [file.removesuffix(".py")]
    while os.path.isfile(os.path.join(folder, "__init__.py")):
        folder, package = os.path.split(folder)
        names.insert(0, package)
    return ".".join(names)


def read_source(path: str) -> "SourceFile | None":
    if not path.endswith(".py") or not os.path.isfile(path):
        return None
    with open(path, "rb") as file:
        return source_from(path, file.read())


@functools.lru_cache(maxsize=512)
def source_from(path: str, text: bytes | str) -> "SourceFile":
    return SourceFile(path, text)


class SourceFile:
    """One file's text, parsed only when something is asked of it."""

    def __init__(self, path: str, text: bytes | str) -> None:
        self.path = path
        self.text = text
        self.name = display_name(path)
        self.content_hash = hashlib.sha256(text.encode() if isinstance(text, str) else text).hexdigest()[:16]

    @functools.cached_property
    def tree(self) -> ast.Module:
        try:
            return ast.parse(self.text, self.path)
        except SyntaxError as error:
            raise MarinError(f"{self.path}, line {error.lineno}, is not valid Python: {error.msg}.") from None

    @functools.cached_property
    def on_import(self) -> "Bindings":
        return Bindings(self.import_body)

    @functools.cached_property
    def import_body(self) -> list[ast.stmt]:
        """The top-level statements that run when the file is imported."""
        return [statement for statement in self.tree.body if not _is_main_block(statement)]

    @functools.cached_property
    def as_script(self) -> "Bindings":
        return Bindings(self.script_body)

    @functools.cached_property
    def script_body(self) -> list[ast.stmt]:
        """The top-level statements, with those under `if __name__ == "__main__"` in their place."""
        blocks = (each.body if isinstance(each, ast.If) and _is_main_block(each) else [each] for each in self.tree.body)
        return [statement for block in blocks for statement in block]

    @functools.cached_property
    def changed_by_functions(self) -> set[str]:
        """The globals that are state, and not constants."""
        functions = (node for nodes in self._functions.values() for node in nodes)
        return {name for node in functions for name in uses_of(node, body_only=True).written}

    @functools.cached_property
    def set_by_functions(self) -> set[str]:
        return {name for node in ast.walk(self.tree) if isinstance(node, ast.Global) for name in node.names}

    @functools.cached_property
    def classes(self) -> dict[str, list[ast.ClassDef]]:
        """The file's classes by name, nested ones included."""
        classes = defaultdict(list)
        for node in ast.walk(self.tree):
            if isinstance(node, ast.ClassDef):
                classes[node.name].append(node)
        return dict(classes)

    def statements_for(self, name: str) -> list[ast.stmt]:
        """The statements that give a top-level name its value: on import, or else under `if __name__ == "__main__"`."""
        return self.on_import.statements.get(name) or self.as_script.statements.get(name, [])

    def definition_hash(self, name: str) -> str:
        """A hash of the statements that give a top-level name its value. The empty name stands for the whole file."""
        if not name:
            return syntax_hash(self.tree)
        bindings = self.on_import
        return hash_json([[*map(syntax_hash, bindings.statements.get(name, ()))], bindings.imports.get(name, [])])

    def node_of(self, code: CodeType) -> Function | None:
        """The `def` or `lambda` that was compiled to this code."""
        candidates = self._functions.get((code.co_firstlineno, code.co_name), [])
        if len(candidates) > 1:  # lambdas on one line: take the innermost that spans the code's instructions
            spans = [span for span in code.co_positions() if span[2] or span[3]]
            candidates = [node for node in candidates if spans and all(_within(span, node) for span in spans)]
        return candidates[-1] if candidates else None

    def require_current(self, function: FunctionType) -> None:
        """Refuse to describe a running function by a text that it was not compiled from."""
        # An import hook, such as pytest's, compiles something other than the text.
        loader = type(function.__globals__.get("__loader__"))
        plainly_loaded = loader is SourceFileLoader or loader.__module__.startswith("marin.")
        if plainly_loaded and isinstance(self.text, bytes) and function.__code__ not in self._compiled:
            raise self.outdated(function.__code__.co_qualname)

    def outdated(self, name: str) -> OutdatedError:
        return OutdatedError(
            f"{self.name}.{name} as loaded is not what {self.path} now says. Start again, or reload the module. "
            "If that does not help, delete the __pycache__ folder beside it."
        )

    @functools.cached_property
    def _functions(self) -> dict[tuple[int, str], list[Function]]:
        functions = defaultdict(list)
        for node in ast.walk(self.tree):  # outer ones first
            if isinstance(node, Function):
                first = (getattr(node, "decorator_list", None) or [node])[0]
                functions[first.lineno, getattr(node, "name", "<lambda>")].append(node)
        return functions

    @functools.cached_property
    def _compiled(self) -> set[CodeType]:
        return set(nested_code(compile(self.tree, self.path, "exec", dont_inherit=True)))


class Bindings:
    """Which top-level statements give each name its value."""

    def __init__(self, body: list[ast.stmt]) -> None:
        self.imports: dict[str, list[Import]] = {}
        self.statements: dict[str, list[ast.stmt]] = {}
        self.conditions: dict[str, list[ast.stmt]] = {}  # the statements that decide whether a name is imported
        self._body = body
        self._functions = {node.name: node for node in body if isinstance(node, ast.FunctionDef)}
        for statement in body:
            names = set(self._changed_by(statement))
            for name, imported in bound_names([statement]):
                if imported:
                    self.imports.setdefault(name, []).append(imported)
                    if _is_conditional(statement) and statement not in self.conditions.get(name, ()):
                        self.conditions.setdefault(name, []).append(statement)
                else:
                    names.add(name)
            for name in sorted(names):
                self.statements.setdefault(name, []).append(statement)

    def binds(self, name: str) -> bool:
        return name in self.statements or name in self.imports

    def stars_for(self, name: str) -> list[Import]:
        """The star imports that may supply a name: those after the last statement that surely binds it afresh."""
        stars: list[Import] = []
        for statement in self._body if "*" in self.imports else ():
            bound = list(bound_names([statement]))
            is_sure = isinstance(statement, Definition | ast.Assign | ast.AnnAssign | ast.Import | ast.ImportFrom)
            builds_on_it = not isinstance(statement, ast.FunctionDef) and any(
                chain[0] == name for chain in uses_of(statement).names
            )
            if is_sure and name in dict(bound) and not builds_on_it:
                stars = []
            stars += [imported for each, imported in bound if each == "*" and imported]
        return stars

    def _changed_by(self, statement: ast.stmt) -> Iterator[str]:
        """Names whose value it may change without binding them: `TABLE.update(...)`, `fill(TABLE)`, `@register`."""
        called: list[ast.expr] = []
        if isinstance(statement, Definition):
            called = [each.func if isinstance(each, ast.Call) else each for each in statement.decorator_list]
        elif not isinstance(statement, ast.Import | ast.ImportFrom):
            yield from uses_of(statement).written
            for node in ast.walk(statement):
                match node:
                    case ast.Expr(value=ast.Call(func=function, args=arguments)) if chain_of(function) != ("print",):
                        called.append(function)
                        yield from (argument.id for argument in arguments if isinstance(argument, ast.Name))
        for chain in filter(None, map(chain_of, called)):
            if len(chain) > 1 and chain[0] in self.statements:
                yield chain[0]
            elif chain[0] in self._functions:
                yield from uses_of(self._functions[chain[0]]).written


def nested_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from nested_code(constant)


def _is_conditional(statement: ast.stmt) -> bool:
    """Whether something other than the imports' own success decides which of those inside a statement are run."""
    return any(
        isinstance(node, ast.If | ast.For | ast.While | ast.Match | ast.Assert)
        and (chain_of(getattr(node, "test", node)) or ("",))[-1] != "TYPE_CHECKING"
        for node in ast.walk(statement)
    )


def _is_main_block(statement: ast.stmt) -> bool:
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), orelse=[]):
            return True
    return False


def _within(span: tuple, node: Function) -> bool:
    line, end_line, column, end_column = span
    body = node.body if isinstance(node, ast.Lambda) else node
    start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
    return start <= (line, column) and (end_line, end_column) <= end
