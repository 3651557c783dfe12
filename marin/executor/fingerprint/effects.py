"""What a top-level statement may change besides the names that it binds, through all the user's code that it runs.

This is how a fingerprint finds set-up that a step never names: the module that fills a registry, or the line in a
script that adjusts another module's object. The rule is coarse on purpose. A statement may change every mutable global
that it, or a function that it may run, does more than read.
"""

import ast
import functools
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from marin.errors import MarinError
from marin.executor.fingerprint.graph import CodeReader, Library, NameLookup
from marin.executor.fingerprint.lookups import imports_in, modules_named
from marin.executor.fingerprint.modules import SourceFile, loaded_user_modules
from marin.executor.fingerprint.static import SourceResolver
from marin.executor.fingerprint.syntax import (
    ANY_NAME,
    MUTATORS,
    OWN,
    Definition,
    Import,
    bound_names,
    called_name,
    chain_of,
    only_validates,
)
from marin.executor.fingerprint.touches import (
    How,
    altered_values,
    has_immutable_parts,
    is_immutable,
    is_known_to_change,
    is_reader,
    only_reads,
    reads_outside,
    run_of,
    words,
)

type Place = tuple[str, str]  # a file and one of its top-level names, or ANY_NAME. Or LIBRARY and a dotted name.
LIBRARY = "<library>"

# Events that a trace can wait for, besides the use of an attribute's name.
_VARIABLE_CALLED, _ARGUMENT_ALTERED = "<a variable is called>", "<an argument is altered>"
_VALUE_ALTERED = "<what {} gives is altered>"


class TopLevel(NamedTuple):
    """A top-level statement, with its effect."""

    module: str
    source: SourceFile
    statement: ast.stmt
    effect: "SideEffect"


class Effects:
    """Works out the effects of top-level statements.

    Get it with `reader.shared(Effects)`, so that a plan does each once.
    """

    def __init__(self, reader: CodeReader) -> None:
        self.reader = reader
        self.of_importing = functools.cache(self._of_importing)
        self.resolve = functools.cache(self._resolve)

    def _of_importing(self, module: str) -> list[TopLevel]:
        source = self.reader.source_at(self.reader.locate(module))
        try:
            body = (source.script_body if module == "__main__" else source.import_body) if source else []
            return [TopLevel(module, source, each, SideEffect(self, module, each)) for each in body if source]
        except MarinError:  # whatever needs a name from this broken file reports it
            return []

    def imported_with(self, modules: Iterable[str]) -> list[str]:
        """These modules, and all of the user's that importing them imports."""
        found = list(dict.fromkeys(modules))
        for module in found:
            imported = [name for each in self.of_importing(module) for name in each.effect.imports]
            packages = modules_named(self.reader, module, module)
            found += [name for name in dict.fromkeys([*packages, *imported]) if name not in found]
        return found

    @functools.cached_property
    def so_far(self) -> list[TopLevel]:
        """The top-level statements that this process has run, in all of the user's modules."""
        running = running_lines()
        return [
            each
            for module in sorted({*loaded_user_modules(), *self.reader.unlisted_modules})
            for each in self.of_importing(module)
            if each.statement.lineno <= running.get(each.source.path, each.statement.lineno)
        ]

    def _resolve(self, module: str, name: Import) -> list[NameLookup | Library]:
        """Where a name that `module` uses is defined. A module that is used as a value is one look-up, of ANY_NAME."""
        resolver = SourceResolver(self.reader, with_main_block=True)
        pieces = resolver.name(module, name.attributes) if name.module == OWN else resolver.imported_in(module, name)
        found: list[NameLookup | Library] = []
        try:
            for piece in pieces:
                if isinstance(piece, NameLookup) and piece.name == ANY_NAME:
                    return [piece]
                found += [piece] if isinstance(piece, NameLookup | Library) else []
        except MarinError:
            pass
        return found

    def definitions(self, module: str, callee: ast.AST) -> list[tuple[str, Definition]]:
        """The user's functions or classes that an expression names, each with its module."""
        chain, source = chain_of(callee) or (), self.reader.source_at(self.reader.locate(module))
        if source and len(chain) == 2 and chain[0] in ("self", "cls"):
            return [(module, method) for method in _methods(source) if method.name == chain[1]]
        lookups = (each for each in self.resolve(module, Import(OWN, chain or ("",))) if isinstance(each, NameLookup))
        return [(each.module, node) for each in lookups if not each.rest for node in _definitions(each)]

    def is_misnamed(self, call: NameLookup) -> bool:
        """Whether a method that sounds like a reader, such as `get_or_add`, is one of the user's that does more."""
        touched = (name for statement in _binders(call) for _, name in run_of(statement).touches)
        makers = (each for name in touched for each in self.resolve(call.module, name) if isinstance(each, NameLookup))
        return any(_has_changing_method(maker.source, call.rest) for maker in (call, *makers))

    def _may_be_own_setter(self, module: str, method: str) -> bool:
        """For an object of unknown class: whether a class that the module knows has such a method, which alters it."""
        source = self.reader.source_at(self.reader.locate(module))
        names = (Import(OWN, (name,)) for name in (source.on_import.imports if source else ()))
        known = {each.source for name in names for each in self.resolve(module, name) if isinstance(each, NameLookup)}
        return any(_has_changing_method(each, (method,)) for each in (source, *known) if each)

    def is_harmless(self, module: str, code: ast.AST, callers: tuple[ast.AST, ...] = ()) -> bool:
        """Whether calling a function or class, or running a statement, changes nothing: it computes, checks, raises."""
        if code in callers:
            return True
        if isinstance(code, ast.ClassDef):
            parts = [found for base in code.bases for found in self.definitions(module, base)]
            parts += [(module, each) for each in code.body if isinstance(each, ast.FunctionDef) and _is_special(each)]
            return not code.keywords and all(self.is_harmless(*part, (*callers, code)) for part in parts)
        if not only_validates(code) or any(isinstance(each, ast.Global | ast.Nonlocal) for each in ast.walk(code)):
            return False
        fresh = _fresh_variables(code)
        for node, in_condition in _outside_errors(code):
            if isinstance(node, ast.AugAssign) and getattr(node.target, "id", None) not in fresh:
                return False
            if _acts_without_a_call(node):
                return False
            if not isinstance(node, ast.Call) or called_name(node) == "__post_init__":
                continue
            chain = chain_of(node.func) or ("",)
            resolved = self.resolve(module, Import(OWN, chain))
            found = [each for each in resolved if isinstance(each, NameLookup)]
            if callees := self.definitions(module, node.func):
                harmless = all(self.is_harmless(*callee, (*callers, code)) for callee in callees)
            elif objects := list(filter(_binders, found)):  # one of the user's globals
                harmless = only_reads(node) and not any(map(self.is_misnamed, objects))
            elif len(chain) == 2 and chain[0] in fresh:
                harmless = True
            elif chain[1:] and found == resolved and self._may_be_own_setter(module, chain[-1]):
                harmless = False
            else:
                harmless = only_reads(node) or (in_condition and not is_known_to_change(called_name(node)))
            if not harmless:
                return False
        return True


class SideEffect:
    """What running one top-level statement may do. Making it traces the statement."""

    def __init__(self, effects: Effects, module: str, statement: ast.stmt) -> None:
        self.changes: set[Place] = set()
        self.touches: set[Place] = set()
        self.imports: dict[str, None] = {}  # the user's modules, in order
        self.runs: list[tuple[str, ast.AST]] = []  # the statement and the user's functions, each after its module
        self._effects = effects
        self._words: set[str] = set()  # of the code that runs, and the events
        self._waiting: dict[str, list[Callable[[], None]]] = defaultdict(list)  # what follows once a word turns up
        self._pending: list[tuple[str, How, Import]] = []
        self._seen: set[tuple] = set()

        self._run(module, statement, called=False)
        if isinstance(statement, ast.FunctionDef) and statement.decorator_list:
            self._once(_VARIABLE_CALLED, self._run, module, statement)
        self._trace()
        self.reads_outside = reads_outside(self._words)
        if self.changes and self._only_computes(module, statement):
            self.changes = set()

    def _only_computes(self, module: str, statement: ast.stmt) -> bool:
        """Whether a statement hands values only to code that changes nothing, as `ALL = [Size(TABLE)]` does."""
        nodes = run_of(statement).nodes
        if "defaultdict" in self._words:  # reading an item adds it
            return False
        if not any(isinstance(node, Definition) for node in nodes):
            return self._effects.is_harmless(module, statement)
        is_bare = isinstance(statement, ast.FunctionDef) and not statement.decorator_list
        return is_bare and not any(isinstance(node, ast.Call) for node in nodes)

    def _trace(self) -> None:
        while True:
            if self._pending:
                module, how, name = self._pending.pop(0)
                for found in self._effects.resolve(module, name):
                    if isinstance(found, NameLookup):
                        self._touch(how, found)
                    else:
                        self._touch_library(how, found)
            elif ready := sorted(self._words & self._waiting.keys()):
                for action in self._waiting.pop(ready[0]):
                    action()
            else:
                return

    def _once(self, word: str, action: Callable[..., None], *arguments: object) -> None:
        self._waiting[word].append(functools.partial(action, *arguments))

    def _add(self, module: str, how: How, name: Import) -> None:
        if (module, how, name) not in self._seen:
            self._seen.add((module, how, name))
            self._pending.append((module, how, name))

    def _run(self, module: str, code: ast.AST, called: bool = True) -> None:
        if (code, called) in self._seen:
            return
        self._seen.add((code, called))
        self.runs.append((module, code))
        run = run_of(code, called=called)
        for how, name in run.touches:
            self._add(module, how, name)
        self._words |= words(run.nodes) | set(map(_VALUE_ALTERED.format, altered_values(run.nodes)))
        self._words |= {_VARIABLE_CALLED} if run.calls_a_variable else set()
        self._words |= {_ARGUMENT_ALTERED} if run.alters_an_argument else set()
        self._words |= {"__init_subclass__"} if isinstance(code, ast.ClassDef) else set()
        for pattern in imports_in(run.nodes):
            self.imports |= dict.fromkeys(modules_named(self._effects.reader, module, pattern))

    def _touch_library(self, how: How, library: Library) -> None:
        """Note what the code does to a library. Only an assignment to it, or setting a seed, counts as a change."""
        owner, _, last = library.identity.rpartition(".")
        if how is How.ALTERS or last in MUTATORS or last.endswith("seed"):
            self.changes.add((LIBRARY, library.identity if how is How.ALTERS else owner))

    def _touch(self, how: How, lookup: NameLookup) -> None:
        module, rest, place = lookup.module, lookup.rest, (lookup.source.path, lookup.name)
        self.touches.add(place)
        if how is How.ALTERS or (lookup.name == ANY_NAME and how is not How.SHARES_PART):
            self.changes.add(place)
        is_method = how is How.CALLS and bool(rest)
        if is_method and is_reader(rest[-1]) and not self._effects.is_misnamed(lookup):
            return
        definitions = _definitions(lookup)
        for definition in definitions:
            if isinstance(definition, ast.ClassDef):
                self._touch_class(how, lookup, definition)
            else:
                self._touch_function(how, lookup, definition)
        for statement in _binders(lookup):
            value = getattr(statement, "value", None)
            if not definitions:
                self._touch_value(how, lookup, statement)
            # What went into a value is handed on with it. Under another name, or in a call, it is treated the same.
            is_alias = not definitions and (value is None or chain_of(value) is not None)
            is_same = is_alias or (how is How.CALLS and not is_method)
            for own, name in run_of(statement).touches:
                self._add(module, how if is_same and own is How.SHARES else own, name)

    def _touch_function(self, how: How, lookup: NameLookup, function: ast.FunctionDef | ast.AsyncFunctionDef) -> None:
        is_store = lookup.rest or not has_immutable_parts(function.args)  # `@clean.register`, or `def add(seen=[])`
        if how is How.CALLS and is_store:
            self.changes.add((lookup.source.path, lookup.name))
        if any("cache" in word for each in function.decorator_list for word in words(ast.walk(each))):
            self._once(_VALUE_ALTERED.format(lookup.name), self.changes.add, (lookup.source.path, lookup.name))
        if how is How.SHARES:
            self._once(_VARIABLE_CALLED, self._run, lookup.module, function)
        elif how is not How.ALTERS and not lookup.rest:
            self._run(lookup.module, function)

    def _touch_value(self, how: How, lookup: NameLookup, statement: ast.stmt) -> None:
        self._words |= words(run_of(statement).nodes)
        values = [node.value for node in run_of(statement).nodes if isinstance(node, ast.Assign | ast.AnnAssign)]
        is_part = how is How.SHARES_PART and len(_statements(lookup)) == 1
        if not all(map(has_immutable_parts if is_part else is_immutable, filter(None, values))):
            self.changes.update((lookup.source.path, name) for name, _ in bound_names([statement]))
        if how is How.CALLS and not lookup.rest:
            self._words.add("__call__")
            for node in run_of(statement).nodes:
                if isinstance(node, ast.Lambda):
                    self._run(lookup.module, node)

    def _touch_class(self, how: How, lookup: NameLookup, definition: ast.ClassDef) -> None:
        """Trace the use of a class.

        A method is taken to run, and an attribute to be used, if the running code names it.
        """
        place = lookup.source.path, lookup.name
        self._once(_ARGUMENT_ALTERED, self.changes.add, place)
        for member in definition.body:
            if isinstance(member, ast.FunctionDef):
                is_implied = how is How.CALLS and not lookup.rest and _is_special(member)
                self._words |= {member.name} if is_implied else set()
                self._once(member.name, self._run, lookup.module, member)
            elif isinstance(member, ast.Assign | ast.AnnAssign) and member.value and not is_immutable(member.value):
                for name, _ in bound_names([member]):
                    self._once(name, self.changes.add, place)


def running_lines() -> dict[str, int]:
    """For each file whose top level is still running, the line that it is at."""
    frames = traceback.walk_stack(sys._getframe())
    return {frame.f_code.co_filename: line for frame, line in frames if frame.f_code.co_name == "<module>"}


def _statements(lookup: NameLookup) -> list[ast.stmt]:
    bindings = lookup.source.as_script if lookup.module == "__main__" else lookup.source.on_import
    return bindings.statements.get(lookup.name, [])


def _binders(lookup: NameLookup) -> list[ast.stmt]:
    return [each for each in _statements(lookup) if (lookup.name, None) in bound_names([each])]


def _definitions(lookup: NameLookup) -> list[Definition]:
    nodes = (node for statement in _binders(lookup) for node in run_of(statement).nodes)
    return [node for node in nodes if isinstance(node, Definition) and node.name == lookup.name]


def _methods(source: SourceFile) -> list[ast.FunctionDef]:
    members = (member for classes in source.classes.values() for each in classes for member in each.body)
    return [member for member in members if isinstance(member, ast.FunctionDef)]


def _has_changing_method(source: SourceFile, names: tuple[str, ...]) -> bool:
    methods = (each for each in _methods(source) if each.name in names)
    return any(not only_validates(each) or MUTATORS & words(ast.walk(each)) for each in methods)


def _acts_without_a_call(node: ast.AST) -> bool:
    """As `pipeline >> stage` does, or an `if` that decides whether a base's `__post_init__` runs."""
    if isinstance(node, ast.If):
        return "__post_init__" in words(ast.walk(node)) and "hasattr" not in words(ast.walk(node.test))
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.BinOp)


def _is_special(method: ast.FunctionDef) -> bool:
    """Whether Python may call it unasked, as an instance is made or used."""
    return method.name.startswith("__") and method.name not in ("__call__", "__init_subclass__")


def _fresh_variables(function: ast.AST) -> set[str]:
    """The local variables that only ever hold a new container or number, so that changing them affects nothing else."""
    fresh: set[str] = set()
    other: set[str] = set()
    for node in ast.walk(function) if isinstance(function, ast.FunctionDef) else ():
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
            value = node.value
            is_new = called_name(value) in ("set", "list", "dict") if isinstance(value, ast.Call) else None
            is_new = is_new or isinstance(value, ast.List | ast.Dict | ast.Set | ast.Constant | ast.ListComp)
            (fresh if is_new else other).update(name for name, _ in bound_names([node]))
    return fresh - other


def _outside_errors(node: ast.AST, in_condition: bool = False) -> Iterator[tuple[ast.AST, bool]]:
    """The nodes that run unless an error is being raised, and for each whether it is part of a condition."""
    yield node, in_condition
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.Raise) and child is not getattr(node, "msg", None):
            yield from _outside_errors(child, in_condition or child is getattr(node, "test", None))
