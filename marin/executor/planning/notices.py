"""What a plan says about code that has changed although a key has not, and what an attempt records to that end.

The user's own code under a `version` is named in the step's row. Everything else can concern hundreds of steps at once,
so each kind gets one line below the table.
"""

from __future__ import annotations

import shlex
from typing import Any

from marin.basics.formatting import first_few, plural
from marin.executor.fingerprint.loaded import changed_modules
from marin.executor.planning.corrections import correction_notices, made_with, rerun_flag
from marin.executor.planning.node import Node
from marin.executor.planning.plan import Plan

_MOST_NAMES = 5


def notices(plan: Plan) -> list[str]:
    """The lines that follow the plan's table."""
    recorded = {
        node: node.result.end.watched
        for node in plan.nodes
        if node.state == "cached" and node.result and node.result.end and node.result.end.watched
        if not node.result.gone
    }
    lines = _upgrade_notice(plan, recorded), *correction_notices(plan), _uncovered_notice(plan, recorded)
    return list(filter(None, lines))


def _upgrade_notice(plan: Plan, recorded: dict[Node, dict]) -> str | None:
    older = [node for node, watched in recorded.items() if node.identity.marin_has_changed(watched)]
    if not older:
        return None
    return (
        f"{plural(len(older), 'cached result')} came from an earlier state of Marin's code, which needs no action. "
        f"To see what differs for a step: marin show {older[-1].name} --prefix {shlex.quote(plan.store.prefix)}"
    )


def _uncovered_notice(plan: Plan, recorded: dict[Node, dict]) -> str | None:
    """The line about results whose loaded modules or objects have changed, in ways that their fingerprint missed.

    A step whose row already names its changed code is left out.
    """
    changes = {
        node.name: found
        for node, watched in recorded.items()
        if not (node.lookup.kept or node.identity.drift(watched)) and (found := _uncovered_changes(node, watched))
    }
    if not changes:
        return None
    shown = first_few(sorted({name for found in changes.values() for name in found}), _MOST_NAMES)
    return (
        f"{plural(len(changes), 'cached result')} ran beside code that has changed since, in ways that no key covers "
        f"({shown}). If that can matter: {rerun_flag(changes, [node.name for node in plan.nodes])}"
    )


def _uncovered_changes(node: Node, watched: dict) -> list[str]:
    states = [
        name for name, was in watched.get("state", {}).items() if node.identity.unkeyed_state.get(name, was) != was
    ]
    return states + changed_modules(node.identity.reader, watched.get("loaded", {}))


def changes_since_last_attempt(node: Node) -> list[str]:
    """How the code that would resume a run differs from the code that it last ran with."""
    if node.resumes is None:
        return []
    watched = node.resumes.start.identity["watched"]
    return node.identity.drift(watched) + ["Marin's code changed"] * node.identity.marin_has_changed(watched)


def code_of_attempt(node: Node, identity: dict) -> dict[str, Any]:
    """The `watched` part of a new attempt's record. `identity` is the rest, which a kept run takes from its start."""
    watched = identity["watched"] | node.identity.watched()
    watched["corrections"] = made_with(node.step.fn, node.resumes)
    if node.lookup.kept:
        watched["in_place_of_key"] = node.identity.code.names
    if node.resumes and (changes := _changes_during_run(node)) and node.resumes.part_records():
        watched["changed_during_run"] = changes
    return watched


def _changes_during_run(node: Node) -> list[str]:
    assert node.resumes is not None
    earlier = node.resumes.start.identity["watched"].get("changed_during_run", [])
    return list(dict.fromkeys([*earlier, *changes_since_last_attempt(node)]))
