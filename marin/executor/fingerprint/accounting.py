"""The rule for an object that holds more than its description shows: what cannot be accounted for counts whole.

A global such as a tokenizer is accounted for by the statements that made it, which are steadier than its inner state
and cheaper to read. That holds only while nothing else may have changed it. Otherwise its state counts.
"""

import ast
import sys
from collections.abc import Hashable
from typing import Any, NamedTuple

from marin.errors import MarinError
from marin.executor.config.hashing import hash_json
from marin.executor.fingerprint.effects import Effects, TopLevel
from marin.executor.fingerprint.graph import CodePiece, CodeReader, Examined
from marin.executor.fingerprint.modules import SourceFile
from marin.executor.fingerprint.static import Statement
from marin.executor.fingerprint.syntax import ANY_NAME, Definition, bound_names, uses_of
from marin.executor.fingerprint.values import StateReader, TooLargeError, ValueReader

MAX_STATE_MEGABYTES = 1024
_WATCHED_MEGABYTES = 16  # state that is in no key must not slow a plan

_first_states: dict[Hashable, tuple[dict, str]] = {}


class GlobalOrigin(NamedTuple):
    """A global, and the top-level statements that made it. The fingerprint counts those in place of its state."""

    namespace: dict[str, Any]
    name: str
    source: SourceFile
    statements: list[ast.stmt]


class State(NamedTuple):
    hash: str
    reaches: list[CodePiece]
    problem: str | None  # why some of it could not be read


def read_state(values: ValueReader, value: Any, megabytes: float = MAX_STATE_MEGABYTES) -> State:
    """All of a value, read with the settings of `values`."""
    whole = StateReader(values.pieces_for, values.folder, megabytes * 2**20)
    try:
        description = whole.describe(value)
    except TooLargeError:
        return State("", [], f"over {megabytes} MiB of state, which is too much to fingerprint")
    problem = whole.unreadable and f"a {whole.unreadable[0]}, whose state cannot be fingerprinted"
    return State(hash_json(description), whole.reaches, problem or None)


def watched_state(values: ValueReader, value: Any) -> str | None:
    """A hash of a value's state, if all of it can be read quickly."""
    state = read_state(values, value, _WATCHED_MEGABYTES)
    return None if state.problem else state.hash


def account_for(
    reader: CodeReader, found: Examined, values: ValueReader, value: Any, what: str, origin: GlobalOrigin | None = None
) -> Examined:
    """Add to `found` whatever `values` left out when it described `value`. `what` names the value in a refusal."""
    reader.rewinders |= values.rewinders
    if values.inner and (inner := watched_state(values, values.inner)):
        found.unkeyed = {f"the inner state of {name}": inner for name in found.names}
    if not (values.incomplete or values.decorated):
        return found
    others = _unaccounted(reader, origin) if origin else []
    if not others and (origin or not values.incomplete):
        watched = watched_state(values, value)
        if not (origin and changed_in_this_process(origin.namespace, origin.name, origin.source, watched)):
            found.unkeyed |= dict.fromkeys(found.names, watched) if watched else {}
            return found
    state = read_state(values, value)
    if state.problem and origin:
        found.reaches += [Statement(each.module, each.source, each.statement) for each in others]
        return found
    if state.problem and (values.opaque or not state.hash):  # a library's wrapper may keep an unreadable cache
        raise MarinError(
            f"{what} holds {state.problem}. Create it inside the step from settings in the config, "
            'or give the step a version="..." and change that when its behaviour changes.'
        )
    found.content = [found.content, state.hash]
    found.names = {name: [content, state.hash] for name, content in found.names.items()}
    found.reaches += state.reaches
    return found


def changed_in_this_process(namespace: dict[str, Any], name: str, source: SourceFile, state: str | None) -> bool:
    """Whether a global's state differs from what an earlier plan saw. A notebook can change it in any cell."""
    key = id(namespace), name, source.content_hash
    return state is not None and _first_states.setdefault(key, (namespace, state))[1] != state


def _unaccounted(reader: CodeReader, origin: GlobalOrigin) -> list[TopLevel]:
    """Statements that have run, and may have given a global some state that its own statements do not show."""
    run = reader.shared(Effects).so_far
    value = origin.namespace.get(origin.name)
    places = {(origin.source.path, origin.name), (origin.source.path, ANY_NAME)}
    for module, path in {(each.module, each.source.path) for each in run}:  # the same object under other names
        members = getattr(sys.modules.get(module), "__dict__", {})
        places |= {(path, name) for name, member in members.items() if member is value}
    lost = _made_lost_values(origin, [each.statement for each in run if each.source.path == origin.source.path])
    return [
        each
        for each in run
        if each.statement in lost
        or (each.effect.reads_outside if each.statement in origin.statements else each.effect.changes & places)
    ]


def _made_lost_values(origin: GlobalOrigin, run: list[ast.stmt]) -> set[ast.stmt]:
    """The statements behind the names that a global was made from, where those hold something else by now."""
    found: set[ast.stmt] = set()
    for maker in (each for each in origin.statements if not isinstance(each, Definition)):
        own = dict(bound_names([maker]))
        for name in {chain[0] for chain in uses_of(maker).names} - {origin.name, *own}:
            behind = [each for each in origin.source.as_script.statements.get(name, ()) if each in run]
            later = (each for each in behind if each.lineno >= maker.lineno)
            if any(name in dict(bound_names([each])) or name in uses_of(each).written for each in later):
                found.update(behind)
    return found
