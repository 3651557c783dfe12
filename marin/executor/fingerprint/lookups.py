"""Look-ups that do not spell out what they find: `import_module(name)`, `sys.modules[name]`, `globals()`."""

import ast
import fnmatch
import functools
import importlib.util
import os
import pkgutil
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from marin.executor.fingerprint.graph import CodeReader
from marin.executor.fingerprint.modules import is_user_file
from marin.executor.fingerprint.static import SourceResolver
from marin.executor.fingerprint.syntax import Function, Import, chain_of
from marin.executor.fingerprint.touches import run_of

# In a module's name, for the parts that the source leaves open.
ANY_TEXT, OWN_NAME, OWN_PACKAGE = "*", "{__name__}", "{__package__}"

_IMPORTERS = frozenset({"__import__", "import_module", "locate", "resolve_name", "run_module"})
_WORD = re.compile(r"[^\W\d_]+")  # letters alone, since any number may be formatted into a name
_FILE_LOADERS = frozenset({"run_path", "spec_from_file_location", "SourceFileLoader", "exec"})
_OWN_GLOBALS = frozenset({"globals", "eval", "exec", "__globals__", "f_globals"})
_OWN_SCOPE = ("locals",), ("vars",)  # outside a function, these give the globals


class Lookups(NamedTuple):
    modules: tuple[str, ...]  # names or patterns of the modules that it asks for with a string
    own_globals: bool  # whether it can reach any global of its own module
    subclasses: bool  # whether it asks a class for its subclasses
    homes: bool  # whether it asks for the module in which some class or function is defined
    files: bool  # whether it runs a file by its path


@functools.lru_cache(maxsize=4096)
def lookups_in(root: ast.AST) -> Lookups:
    nodes = list(ast.walk(root))
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)} - {"eval", "exec"}  # as in `model.eval()`
    words |= {node.id for node in nodes if isinstance(node, ast.Name)}
    modules = tuple(filter(None, map(_module_asked_for, nodes)))
    homes = "getmodule" in words or (ANY_TEXT in modules and "__module__" in words)
    calls = (node for node in run_of(root).nodes if isinstance(node, ast.Call) and not node.args)
    at_top_level = not isinstance(root, Function) and any(chain_of(call.func) in _OWN_SCOPE for call in calls)
    own_globals = OWN_NAME in modules or homes or at_top_level or bool(words & _OWN_GLOBALS)
    others = tuple(module for module in modules if module != OWN_NAME)
    return Lookups(others, own_globals, "__subclasses__" in words, homes, bool(words & _FILE_LOADERS))


def imports_in(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """The names or patterns of the modules that these nodes may load. Some are relative, and some are no modules."""
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield (base := "." * node.level + (node.module or ""))
            separator = "." if node.module else ""
            yield from (base + separator + alias.name for alias in node.names if alias.name != "*")
        elif module := _module_asked_for(node):
            yield module


def modules_named(reader: CodeReader, user: str, pattern: str) -> list[str]:
    """The user's modules that the module `user` may load with this name or pattern, each after its packages."""
    resolver = SourceResolver(reader)
    package = resolver.package(user)
    try:
        pattern = importlib.util.resolve_name(pattern.replace(OWN_NAME, user).replace(OWN_PACKAGE, package), package)
    except ImportError:
        return []
    if not pattern.partition(".")[0].strip(ANY_TEXT):
        return []  # it could be any module at all
    found: list[str] = []
    parents = [""]
    for segment in pattern.split("."):
        names = (name for parent in parents for name in _submodules(reader, parent, segment))
        found += (parents := [name for name in names if resolver.follows(name)])
    for parent in parents if pattern.endswith(ANY_TEXT) else ():
        found += modules_named(reader, user, f"{parent}.{ANY_TEXT}")[parent.count(".") + 1 :]
    return found


def modules_spelled_with(reader: CodeReader, strings: Iterable[str]) -> list[str]:
    """The user's modules whose names can be made of these strings' words: recipes.small from "Small" and "recipes"."""
    known, follows = set(_WORD.findall(" ".join(strings).lower())), SourceResolver(reader).follows
    found = [""]
    for parent in found:
        names = {*_submodules(reader, parent, ANY_TEXT), *(f"{parent}.{word}".lstrip(".") for word in known)}
        found += [name for name in sorted(names) if known >= set(_WORD.findall(name.lower())) and follows(name)]
    return found[1:]


def is_importer(library: Import) -> bool:
    return (library.module, *library.attributes)[-1] in _IMPORTERS


def _submodules(reader: CodeReader, parent: str, pattern: str) -> list[str]:
    prefix = parent and parent + "."
    if ANY_TEXT not in pattern:
        return [prefix + pattern] if pattern else []
    location = reader.locate(parent)
    folders = location.folders if location else filter(is_user_file, map(os.path.abspath, sys.path))
    names = sorted(module.name for module in pkgutil.iter_modules(list(folders)))
    return [prefix + name for name in fnmatch.filter(names, pattern)]


def _module_asked_for(node: ast.AST) -> str | None:
    match node:
        case (
            ast.Subscript(value=table, slice=name)
            | ast.Call(func=ast.Attribute(value=table, attr="get"), args=[name, *_])
        ) if chain_of(table) == ("sys", "modules"):
            return _pattern(name)
        case ast.Subscript(value=ast.Name(id="modules"), slice=ast.Name(id="__name__")):
            return OWN_NAME
        case ast.Call(func=function) if (chain_of(function) or ("",))[-1] in _IMPORTERS:
            given = [*node.args, *(word.value for word in node.keywords)]
            pattern = _pattern(given[0]) if given else ""
            package = _pattern(given[1]) if given[1:] and re.match(r"\.[^.]", pattern) else ""
            names = next((word.value for word in node.keywords if word.arg == "fromlist"), None)
            is_open = isinstance(names, ast.List | ast.Tuple) and any(ANY_TEXT in _pattern(each) for each in names.elts)
            return package + pattern + f".{ANY_TEXT}" * (is_open and ANY_TEXT not in pattern)
    return None


def _pattern(text: ast.AST) -> str:
    """What is known of a string, with `*` for the rest: `f"plugins.{name}"` is `plugins.*`."""
    match text:
        case ast.Constant(value=str(literal)):
            return literal
        case ast.Name(id="__name__" | "__package__" as name):
            return f"{{{name}}}"
        case ast.Attribute(value=module, attr="__name__") if chain := chain_of(module):
            return ".".join(chain)
        case ast.JoinedStr(values=pieces):
            return "".join(map(_pattern, pieces))
        case ast.FormattedValue(value=value):
            return _pattern(value)
        case ast.BinOp(left=left, op=ast.Add(), right=right):
            return _pattern(left) + _pattern(right)
        case ast.BinOp(left=template, op=ast.Mod()) | ast.Call(func=ast.Attribute(value=template, attr="format")):
            return re.sub(r"%\w|\{\w*\}", ANY_TEXT, _pattern(template))
    return ANY_TEXT
