"""How a piece of source treats the names outside itself, judged by its syntax alone.

The judgement errs on one side: whatever is not known to only read a value may change it.
"""

import ast
import enum
import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from marin.executor.fingerprint.syntax import MUTATORS, OWN, Function, Import, called_name, chain_of, uses_of


def _words(text: str) -> frozenset[str]:
    return frozenset(text.split())


# Functions and methods that change neither their receiver nor their arguments. The result of an accessor may hold
# what it was given, so that changing the one changes the other.
_ACCESSORS = _words(
    "copy dict enumerate frozenset get getattr globals items list max min replace reversed set sorted sum tuple values "
    "vars zip"
)
_READERS = _ACCESSORS | _words(
    "Counter Fraction Path abs all any array asarray astype bin bool bytes callable chr compile debug decode deepcopy "
    "diff divmod dumps error exists fields findall float fullmatch hasattr hash id info int isinstance issubclass keys "
    "len match mean ord print range repr round search sub super token_to_id tokenize tolist type unique warn warning"
)
# What `math` and the immutable types offer. Python 3.13's additions are left out, so that all versions agree.
_READERS |= {name for each in (math, str, int, frozenset) for name in dir(each) if name[0] != "_"} - {"fma"}
_CONSUMERS = MUTATORS | _words("next read readline reverse seed seek send shuffle sort write")
_READING_PREFIXES = ("get_", "is_", "has_", "to_", "as_")
_IMMUTABLE_MAKERS = _words(
    "NewType Path TypeVar added auto bool compile field float format frozenset getLogger getenv int join len lower "
    "range resolve round str strip unhashed"
)
_CALL_THEIR_ARGUMENTS = _words("executor_main filter map submit")
_OUTSIDE = _words(
    "argv environ from_file from_pretrained fromfile genfromtxt getenv input load loadtxt open parse_args "
    "parse_known_args read_bytes read_csv read_json read_parquet read_table read_text"
)


class How(enum.Enum):
    SHARES_PART = enum.auto()  # `fill(TABLE["a"])`, `for row in TABLE`
    SHARES = enum.auto()  # `fill(TABLE)`, `return TABLE`
    CALLS = enum.auto()  # `configure()`, `TABLE.update(...)`, `@register`
    ALTERS = enum.auto()  # `TABLE["a"] = 1`, `helpers.LIMIT = 2`


class CodeRun(NamedTuple):
    """What happens when a top-level statement runs, or a function is called."""

    nodes: list[ast.AST]
    touches: list[tuple[How, Import]]  # the globals and imports that it does more than read
    calls_a_variable: bool  # so that it may run any function that was handed on
    alters_an_argument: bool  # so that it may set an attribute of any class that was handed on


@functools.lru_cache(maxsize=4096)
def run_of(root: ast.AST, *, called: bool = False) -> CodeRun:
    """What running this code does. A function that is `called` may also run the functions that it defines."""
    nodes = list(ast.walk(root) if called else _evaluated(root))
    parents = {child: node for node in nodes for child in ast.iter_child_nodes(node)}
    mentions, running = uses_of(root, body_only=called).mentions, set(nodes)
    touches = [(how, name) for node, name in mentions if node in running and (how := _treatment(node, parents))]
    touches += [(How.ALTERS, Import(OWN, (name,))) for node in nodes if type(node) is ast.Global for name in node.names]
    own = [node for part in (_body(root) if called else [root]) for node in _evaluated(part)]
    variables = {node.arg for node in nodes if isinstance(node, ast.arg)} - {"self"}
    altered = (node.value for node in nodes if isinstance(node, ast.Attribute) and type(node.ctx) is not ast.Load)
    alters_an_argument = any((chain_of(each) or ("type",))[0] in {*variables, "type"} for each in altered)
    variables |= {node.id for node in own if isinstance(node, ast.Name) and type(node.ctx) is ast.Store}
    callees = (node.func for node in own if isinstance(node, ast.Call))
    calls_a_variable = any(type(each) is ast.Subscript or getattr(each, "id", None) in variables for each in callees)
    return CodeRun(
        nodes, list(dict.fromkeys(touches)), calls_a_variable, alters_an_argument or "setattr" in words(nodes)
    )


def _treatment(mention: ast.AST, parents: dict[ast.AST, ast.AST]) -> How | None:
    """Follow a value outwards through the expression that it is in. None if it is only read."""
    node, how = mention, How.SHARES
    while not isinstance(getattr(node, "ctx", None), ast.Store | ast.Del):
        parent = parents.get(node)
        match parent:
            case ast.Attribute() | ast.Subscript() if parent.value is node:
                pass
            case ast.Call() if node is mention is parent.func and called_name(parent) not in _ACCESSORS:
                return How.CALLS
            case ast.Call() if only_reads(parent):
                if called_name(parent) not in _ACCESSORS:
                    return None
            case ast.Call() if node is parent.func or called_name(parent) in _CALL_THEIR_ARGUMENTS:
                return How.CALLS
            case ast.Call(func=ast.Name(id="setattr" | "delattr"), args=[owner, *_]) if owner is node:
                return How.ALTERS
            case ast.Compare() | ast.FormattedValue() | ast.Subscript() | ast.UnaryOp() | ast.If() | ast.Assert():
                return None
            case ast.For() | ast.comprehension() | ast.BinOp() | ast.Starred():
                return How.SHARES_PART
            case _:
                is_called = node in getattr(parent, "decorator_list", ()) or getattr(parent, "arg", "") == "metaclass"
                return How.CALLS if is_called else how
        node, how = parent, How.SHARES_PART
    return How.SHARES if node is mention and isinstance(node, ast.Name) else How.ALTERS  # `TABLE += [1]`


def words(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these nodes read, and the attributes that they use."""
    used = (node for node in nodes if not (isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)))
    return {word for node in used if (word := getattr(node, "attr", None) or getattr(node, "id", None))}


def altered_attributes(root: ast.AST) -> Iterator[tuple[ast.AST, str]]:
    """The attributes that this code assigns or changes in place, each after the expression for its owner."""
    for node in ast.walk(root):
        match node:
            case ast.Call(args=[owner, ast.Constant(value=str(name)), _]) if "setattr" in called_name(node):
                yield owner, name
            case ast.Attribute() | ast.Subscript() if (
                type(node.ctx) is ast.Store or getattr(node, "attr", "") in MUTATORS
            ):
                yield from ((each.value, each.attr) for each in (node, node.value) if isinstance(each, ast.Attribute))


def altered_values(nodes: Iterable[ast.AST]) -> set[str]:
    """The attributes, and the functions, whose value this code changes in place, also by way of a variable.

    `settings()["k"] = 1` gives "settings", and `w = config.words; w.sort()` gives "words".
    """
    owners: list[ast.AST] = []
    assigned: dict[str, list[ast.AST]] = {}
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                owners.append(node.value)
            case ast.Expr(value=ast.Call(func=ast.Attribute(value=owner, attr=method))) if not is_reader(method):
                owners.append(owner)
            case ast.Call(func=ast.Attribute(value=owner, attr=method)) if is_known_to_change(method):
                owners.append(owner)
            case ast.Assign(targets=[ast.Name(id=name)], value=value) | ast.AnnAssign(ast.Name(id=name), _, value) if (
                value
            ):
                assigned.setdefault(name, []).append(value)
    found = set()
    for altered in owners:
        if isinstance(altered, ast.Name):
            owners += assigned.pop(altered.id, [])
        elif isinstance(altered, ast.Call):
            found.add(called_name(altered))
        elif isinstance(altered, ast.Attribute | ast.Subscript):
            owners.append(altered.value)
            found |= {altered.attr} if isinstance(altered, ast.Attribute) else set()
    return found


def is_known_to_change(name: str) -> bool:
    """Whether a call by this name changes something even where it looks like a question, as in `if next(rows):`."""
    return name in _CONSUMERS or name.startswith(("add_", "set_"))


def reads_outside(names: set[str]) -> bool:
    """Whether code with these words reads the environment, the command line or a file."""
    return not names.isdisjoint(_OUTSIDE)


def is_reader(name: str) -> bool:
    return name in _READERS or name.startswith(_READING_PREFIXES)


def only_reads(call: ast.Call) -> bool:
    """Whether a call is known, by its name, to change neither its receiver nor its arguments."""
    return called_name(call) in _READERS or (type(call.func) is ast.Attribute and is_reader(call.func.attr))


def is_immutable(value: ast.AST) -> bool:
    """Whether an expression makes nothing that could be changed in place. A name or an item makes nothing at all."""
    match value:
        case ast.BinOp(op=ast.Add() | ast.BitOr(), left=ast.Name(), right=ast.Name()):
            return False
        case ast.Tuple() | ast.BinOp() | ast.UnaryOp() | ast.BoolOp() | ast.IfExp():
            return has_immutable_parts(value)
        case ast.Call():
            return called_name(value) in _IMMUTABLE_MAKERS
    return not isinstance(value, ast.List | ast.Dict | ast.Set | ast.ListComp | ast.DictComp | ast.SetComp)


def has_immutable_parts(value: ast.AST) -> bool:
    return not isinstance(value, ast.Call) and all(map(is_immutable, ast.iter_child_nodes(value)))


def _body(function: ast.AST) -> list[ast.AST]:
    body = getattr(function, "body", [])
    return body if isinstance(body, list) else [body]


def _evaluated(node: ast.AST) -> Iterator[ast.AST]:
    """A node and those inside it, without the bodies of functions."""
    yield node
    for child in ast.iter_child_nodes(node):
        if not (isinstance(node, Function) and child in _body(node)):
            yield from _evaluated(child)
