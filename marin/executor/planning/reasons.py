"""Why each step is in the state that the plan gives it, and what running it will cost.

`recorded_causes` gives the same reasons afterwards, from the store's records alone.
"""

from __future__ import annotations

from marin.basics.formatting import first_few, plural, quantity
from marin.executor.planning.keys import code_differences
from marin.executor.planning.node import Node
from marin.executor.planning.notices import changes_since_last_attempt
from marin.executor.planning.plan import Plan
from marin.executor.store.entry import Attempt, Entry

NEW, RERUN, REBUILT, KEY_CHANGED = "new", "--rerun", "its output must be rebuilt", "its key changed"
_RESUMED_RERUN, _DELETED = "resumes an unfinished --rerun", "its unfinished run was deleted"
_LAST_TIME = {"running": "lost"}  # an attempt without an end is only run again once it is known to be dead
_MOST_CAUSES = 8


def explain(plan: Plan) -> None:
    """Give every node its reason."""
    pending = [node for node in plan.nodes if node.state in ("run", "waits")]
    if pending:
        _ = plan.gpu_index  # one listing, and not one for each thread
    previous = dict(zip(pending, plan.store.storage.map(lambda node: _previous(plan, node), pending), strict=True))
    for node in plan.nodes:
        causes = _causes(node, previous.get(node))
        if len(causes) > _MOST_CAUSES:
            causes[_MOST_CAUSES:] = [f"{len(causes) - _MOST_CAUSES} more changes"]
        if node in previous and (hours := price(node, previous[node])):
            causes.append(f"about {quantity(hours)} GPU-hours")
        if node.state == "waits" and node.name not in plan.choices.restart and plan.replaced_run(node):
            causes.append("costly, so it needs --restart or --keep unless its key comes out the same")
        node.reason = "; ".join(causes)


def _previous(plan: Plan, node: Node) -> Entry | None:
    entry = node.entry if node.entry and node.entry.attempts else plan.previous(node)
    entry = entry or plan.replaced_run(node)  # under another name
    _ = entry and entry.attempts[-1].start  # read here, where the reads of all steps overlap
    return entry


def price(node: Node, previous: Entry | None) -> float | None:
    """The GPU-hours that a step will take: its own estimate, or else what it took the last time that it finished."""
    if isinstance(stated := node.step.facts.get("gpu_hours"), int | float):
        return stated
    if previous and previous.result and node.step.resources.gpu:
        return previous.gpu_hours_of(previous.result.run)
    return None


def differences(node: Node, entry: Entry) -> list[str]:
    """What has changed between a stored run and the step as the script declares it."""
    return node.identity.explain(entry.attempts[-1].start.identity, node.digests, node.labels)


def _causes(node: Node, previous: Entry | None) -> list[str]:
    causes = []
    if node.lookup.kept and node.entry:
        drift = [] if node.undecided else differences(node, node.entry)
        causes = ["kept, although it has drifted", *drift] if drift else ["kept"]
    if node.state == "cached":
        return causes + _cached_causes(node)
    if node.state == "running" and node.entry:
        last = node.entry.attempts[-1]
        return [*causes, f"attempt {last.number} is on {last.start.owner['host']}"]
    if node.lookup.rerun:
        return [_RESUMED_RERUN if node.resumes else RERUN]
    if node.lookup.damage:
        return [*causes, rebuild_cause(node)]
    if node.resumes:
        return causes + _resumed_causes(
            node.resumes, changes_since_last_attempt(node), len(node.resumes.part_records())
        )
    if node.entry and node.entry.attempts:
        return [*causes, _DELETED]
    if node.undecided:
        return [f"its settings wait for the choice of {node.undecided[-1].name}"]
    causes += differences(node, previous) if previous else [NEW]
    if node.state == "waits":
        causes.append(f"waits for {first_few([other.name for other in node.unknowns], 1)}")
    return causes or [KEY_CHANGED]


def rebuild_cause(node: Node) -> str:
    return f"{REBUILT}: {', '.join(node.lookup.damage[:3])}"


def _cached_causes(node: Node) -> list[str]:
    if node.result is None or node.result.end is None:
        return [f"unfinished, but only its part {', '.join(sorted(node.wanted_parts))} is needed"]
    if node.result.gone:
        return ["its output was deleted, and nothing needs it"]
    drift = [] if node.lookup.kept else node.identity.drift(node.result.end.watched)
    causes = [f"version {node.step.version} keeps the result", *drift] if drift and node.step.version else drift
    if other_code := node.result.end.other_code:
        causes.append(f"other code finished it under --keep ({', '.join(other_code)})")
    elif changes := node.result.end.watched.get("changed_during_run"):
        causes.append(f"it was resumed with other code ({', '.join(changes)})")
    return causes


def last_time(attempt: Attempt) -> str:
    """How an unfinished attempt ended, such as "failed last time"."""
    return f"{_LAST_TIME.get(attempt.status, attempt.status)} last time"


def _resumed_causes(last: Attempt, changes: list[str], parts: int) -> list[str]:
    return [last_time(last), *changes, *[f"resumes from {plural(parts, 'part')}"] * bool(parts)]


def recorded_causes(attempt: Attempt) -> list[str]:
    """Why an attempt followed those before it under its key. The first has none: its cause is what made the key new."""
    entry, start = attempt.entry, attempt.start
    earlier = [each for each in entry.attempts if each.number < attempt.number]
    if earlier and earlier[-1].run == attempt.run:
        before, now = earlier[-1].start.identity["watched"], start.identity["watched"]
        causes = _resumed_causes(earlier[-1], code_differences(before["user"], now["user"]), len(start.adopted))
        return causes + [_RESUMED_RERUN] * start.rerun
    if start.rerun:
        return [RERUN]
    if any(each.status == "done" for each in earlier):
        return [REBUILT]
    return [_DELETED] if earlier else []
