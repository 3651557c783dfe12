"""What one piece of source says: its form without comments, docstrings or layout, and the names that it uses."""

import ast
import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from marin.executor.config.hashing import hash_json

Function = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef
Chain = tuple[str, ...]  # `helpers.text.clean` is ("helpers", "text", "clean")

OWN = ""  # the `module` of an `Import` that stands for a global of the code's own module
ANY_NAME = "*"  # stands for all of a module's names

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_IGNORED_FIELDS = frozenset({"ctx", "kind", "type_comment", "type_params", "returns", "simple"})
MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem", "popleft", "remove"}
    | {"setdefault", "update"}
)


class Import(NamedTuple):
    """`from ..data import read` is Import("..data", ("read",))."""

    module: str
    attributes: Chain = ()


@dataclass
class Uses:
    """What a piece of source needs from outside itself, in the order of first use."""

    names: dict[Chain, None] = field(default_factory=dict)
    imports: dict[Import, None] = field(default_factory=dict)
    changes: set[Chain] = field(default_factory=set)  # what it assigns to, or changes in place
    mentions: list[tuple[ast.AST, Import]] = field(default_factory=list)  # each use of a name or an import

    @property
    def written(self) -> set[str]:
        return {chain[0] for chain in self.changes}

    def written_depth(self, chain: Chain) -> int:
        """How many names of the chain lead to something that it changes: 2 for `helpers.CACHE.get`, if `CACHE` is."""
        return sum(any(changed[:n] == chain[:n] for changed in self.changes) for n in range(1, len(chain) + 1))


@functools.lru_cache(maxsize=4096)
def syntax_hash(node: ast.AST) -> str:
    return hash_json(_canonical(node))


@functools.lru_cache(maxsize=4096)
def uses_of(node: ast.AST, *, body_only: bool = False) -> Uses:
    """The names and imports that a piece of source uses.

    With `body_only`, decorators and default arguments are left out.
    """
    reader = _UsesReader()
    if body_only and isinstance(node, Function):
        reader.read_body(node)
    else:
        reader.read(node)
    return reader.uses


def chain_of(node: ast.AST) -> Chain | None:
    attributes: list[str] = []
    while isinstance(node, ast.Attribute):
        attributes.append(node.attr)
        node = node.value
    return (node.id, *reversed(attributes)) if isinstance(node, ast.Name) else None


def called_name(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def bound_names(statements: Iterable[ast.AST]) -> Iterator[tuple[str, Import | None]]:
    """The names that statements bind in their own scope, each with the import that binds it, if one does."""
    for node in statements:
        if isinstance(node, Definition):
            yield node.name, None
        elif isinstance(node, ast.Import):
            for alias in node.names:
                top = alias.name.partition(".")[0]
                yield alias.asname or top, Import(alias.name if alias.asname else top)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                yield alias.asname or alias.name, Import("." * node.level + (node.module or ""), (alias.name,))
        elif isinstance(node, ast.Name):
            if not isinstance(node.ctx, ast.Load):
                yield node.id, None
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            if isinstance(node, ast.ExceptHandler | ast.MatchAs | ast.MatchStar) and node.name:
                yield node.name, None
            yield from bound_names(ast.iter_child_nodes(node))


def only_validates(function: ast.AST) -> bool:
    """Whether a `__post_init__` assigns nothing. `Effects.is_harmless` also judges the calls in it."""
    for node in ast.walk(function):
        if isinstance(node, ast.Attribute | ast.Subscript) and not isinstance(node.ctx, ast.Load):
            return False
        name = node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", None)
        if name in ("setattr", "__setattr__", "__dict__", "vars"):
            return False
    return True


def _children(node: ast.AST, name: str) -> Any:
    """One field of a node, without the parts that cannot change a result."""
    value = getattr(node, name, None)
    if name in _IGNORED_FIELDS or (name == "annotation" and isinstance(node, ast.arg)):
        return None
    if not (isinstance(value, list) and value and isinstance(value[0], ast.stmt)):
        return value
    if isinstance(node, ast.ClassDef):  # here annotations declare fields, so they stay
        return [statement for statement in value if not _is_inert(statement) and not _is_outside_key(statement)]
    return [
        ast.Assign([statement.target], statement.value)
        if isinstance(statement, ast.AnnAssign) and statement.value
        else statement
        for statement in value
        if not _is_inert(statement) and not (isinstance(statement, ast.AnnAssign) and statement.value is None)
    ]


def _is_inert(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    )


def _is_outside_key(member: ast.stmt) -> bool:
    if isinstance(member, ast.FunctionDef):
        return member.name == "__post_init__" and only_validates(member)
    if not (isinstance(member, ast.AnnAssign) and isinstance(member.value, ast.Call)):
        return False
    marker = (chain_of(member.value.func) or ("",))[-1]
    return marker == "unhashed" or (marker == "added" and all(word.arg != "default" for word in member.value.keywords))


def _canonical(node: Any) -> Any:
    """A syntax tree as plain data.

    Unlike `ast.dump` it omits empty fields, so those of a newer Python change nothing.
    """
    if isinstance(node, list):
        return [_canonical(item) for item in node]
    if isinstance(node, ast.Constant):
        return ["Constant", hex(node.value) if type(node.value) is int else ascii(node.value)]
    if isinstance(node, ast.JoinedStr):
        return ["JoinedStr", *_format_pieces(node)]
    if not isinstance(node, ast.AST):
        return node
    fields = {name: _children(node, name) for name in node._fields}
    return [type(node).__name__, {name: _canonical(value) for name, value in fields.items() if value not in (None, [])}]


def _format_pieces(node: ast.JoinedStr) -> list:
    """An f-string's pieces in one form. Python versions split its text differently, and some add empty pieces."""
    pieces: list = []
    for piece in node.values:
        if isinstance(piece, ast.Constant) and pieces and isinstance(pieces[-1], str):
            pieces[-1] += str(piece.value)
        elif isinstance(piece, ast.Constant):
            pieces += [piece.value] if piece.value else []
        else:
            pieces.append(_canonical(piece))
    return pieces


class _UsesReader:
    def __init__(self) -> None:
        self.uses = Uses()
        self._scopes: list[dict[str, list[Import]]] = []  # local names, with the imports that bind them
        self._used_imports: set[Import] = set()

    def read(self, node: Any) -> None:
        if isinstance(node, list):
            for item in node:
                self.read(item)
        elif isinstance(node, Function):
            self.read([getattr(node, "decorator_list", None), node.args])
            self.read_body(node)
        elif isinstance(node, _Comprehension):
            self.read(node.generators[0].iter)  # the one part that is evaluated outside the comprehension
            self._scopes.append({name: [] for name, _ in bound_names(each.target for each in node.generators)})
            self._read_children(node)
            self._scopes.pop()
        elif isinstance(node, ast.Name | ast.Attribute) and (chain := chain_of(node)):
            if not isinstance(node.ctx, ast.Load):
                self._note_write(chain)
            if isinstance(node.ctx, ast.Load) or len(chain) > 1:
                self._note_use(chain, node)
        elif isinstance(node, ast.AST):
            self._note_effects(node)
            self._read_children(node)

    def read_body(self, function: Function) -> None:
        body: list = [function.body] if isinstance(function, ast.Lambda) else function.body
        outer = {
            name for node in ast.walk(function) if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names
        }
        scope: dict[str, list[Import]] = {
            node.arg: [] for node in ast.iter_child_nodes(function.args) if isinstance(node, ast.arg)
        }
        for name, imported in bound_names(body):
            if imported:
                scope.setdefault(name, []).append(imported)
            elif name not in outer:
                scope.setdefault(name, [])
        self._scopes.append(scope)
        self.read(_children(function, "body"))
        self._scopes.pop()
        # An import whose name is never used is there for what it does, such as filling a registry.
        unused = [each for imports in scope.values() for each in imports if each not in self._used_imports]
        self.uses.imports.update(dict.fromkeys(unused))

    def _read_children(self, node: ast.AST) -> None:
        for name in node._fields:
            self.read(_children(node, name))

    def _note_effects(self, node: ast.AST) -> None:
        match node:
            case ast.Subscript(ctx=ast.Store() | ast.Del()):
                target: ast.AST = node
                while isinstance(target, ast.Subscript | ast.Attribute) and not chain_of(target):
                    target = target.value
                if changed := chain_of(target):
                    self._note_write(changed)
            case ast.AugAssign(target=ast.Name(id=name) as variable):
                self._note_use((name,), variable)
            case ast.Call(func=function, args=arguments) if chain := chain_of(function):
                if len(chain) > 1 and chain[-1] in MUTATORS:
                    self._note_write(chain[:-1])
                first = arguments[0] if arguments else None
                if chain[-1] in ("import_module", "__import__") and isinstance(first, ast.Constant):
                    self.uses.imports[Import(str(first.value))] = None

    def _note_write(self, chain: Chain) -> None:
        if not any(chain[0] in scope for scope in self._scopes):
            self.uses.changes.add(chain)

    def _note_use(self, chain: Chain, node: ast.AST) -> None:
        for scope in reversed(self._scopes):
            if chain[0] in scope:
                for imported in scope[chain[0]]:
                    self._used_imports.add(imported)
                    used = Import(imported.module, imported.attributes + chain[1:])
                    self.uses.imports[used] = None
                    self.uses.mentions.append((node, used))
                return
        self.uses.names[chain] = None
        self.uses.mentions.append((node, Import(OWN, chain)))
