"""A `__post_init__` that assigns nothing is taken for a check, and left out of its class's hash. These count anyway."""

import ast
from collections.abc import Iterator

from marin.executor.fingerprint.effects import Effects
from marin.executor.fingerprint.graph import CodePiece, Counted, NameLookup
from marin.executor.fingerprint.static import Statement
from marin.executor.fingerprint.syntax import Definition, chain_of, only_validates, uses_of
from marin.executor.fingerprint.touches import words

# A handler for one of these is there for something other than a failed check.
_OTHER_ERRORS = frozenset({"FileNotFoundError", "ImportError", "KeyboardInterrupt", "ModuleNotFoundError", "OSError"})


def set_up_that_seems_to_validate(effects: Effects, counted: Counted) -> Iterator[CodePiece]:
    """Those that call something that may change state."""
    source = effects.reader.source_at(effects.reader.locate(counted.module))
    for method in (method for node in ast.walk(counted.node) for method in _left_out_checks(node)):
        if source and not effects.is_harmless(counted.module, method):
            yield Statement(counted.module, source, method)


def checks_that_are_caught(effects: Effects, counted: Counted) -> Iterator[CodePiece]:
    """A check decides the result if the step carries on when it fails, as a filter does."""
    guarded = [(counted.module, each) for node in ast.walk(counted.node) for each in _forgiven(node)]
    for module, code in guarded:
        names = (each for _, name in uses_of(code).mentions for each in effects.resolve(module, name))
        for lookup in (each for each in names if isinstance(each, NameLookup)):
            for definition in lookup.source.statements_for(lookup.name):
                if isinstance(definition, Definition) and (lookup.module, definition) not in guarded:
                    guarded.append((lookup.module, definition))
                    yield from (Statement(lookup.module, lookup.source, each) for each in _left_out_checks(definition))


def _forgiven(node: ast.AST) -> list[ast.stmt]:
    """The statements of a `try`, or a `with suppress(...)`, after whose failed check the code goes on."""
    if isinstance(node, ast.Try):
        caught = [each.type or each for each in node.handlers if not isinstance(each.body[-1], ast.Raise)]
        return node.body if any((chain_of(each) or ("",))[-1] not in _OTHER_ERRORS for each in caught) else []
    if isinstance(node, ast.With):
        used = words(part for item in node.items for part in ast.walk(item))
        return node.body if "suppress" in used and used - {"contextlib", "suppress", *_OTHER_ERRORS} else []
    return []


def _left_out_checks(node: ast.AST) -> list[ast.stmt]:
    members = node.body if isinstance(node, ast.ClassDef) else []
    return [each for each in members if getattr(each, "name", None) == "__post_init__" and only_validates(each)]
