"""Costly work needs consent: no step starts afresh in place of a costly run unless the user has said so."""

from __future__ import annotations

import re
import shlex
import sys

from marin.basics.formatting import quantity
from marin.executor.planning.node import Node
from marin.executor.planning.plan import Plan
from marin.executor.planning.reasons import differences, price
from marin.executor.store.entry import Entry


def question_for(plan: Plan, node: Node) -> str | None:
    """The question that the user must answer before this node may run, or None if it needs no consent."""
    if node.state not in ("run", "waits") or node.name in plan.choices.restart:
        return None
    run = plan.replaced_run(node)
    if run is None or (node.state == "waits" and not certain_to_run(plan, node)):
        return None
    causes = ["--rerun"] if node.lookup.rerun else node.lookup.damage[:3] or differences(node, run)
    state = "a finished" if run.result else "an unfinished"
    lines = [f"{node.name} would start afresh in place of {state} run that used {quantity(run.gpu_hours)} GPU-hours:"]
    lines += [f"    {cause}" for cause in causes]
    if hours := price(node, run):
        lines.append(f"  The new run will take about {quantity(hours)} GPU-hours.")
    return "\n".join(lines)


def certain_to_run(plan: Plan, node: Node) -> bool:
    """Whether no stored run can match, whatever the inputs that are still unknown turn out to be."""
    entries: list[Entry] = plan.store.entries(node.name)
    return not node.undecided and all(differences(node, entry) for entry in entries)


def can_keep(node: Node) -> bool:
    return not (node.lookup.rerun or node.lookup.damage)


def remedy(node: Node) -> str:
    pattern = shlex.quote(f"^{re.escape(node.name)}$")
    keep = f", or --keep {pattern} to stay with the existing run" if can_keep(node) else ""
    return f"  Add --restart {pattern} to go ahead{keep}."


def can_ask() -> bool:
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def ask(plan: Plan, node: Node, question: str) -> bool:
    """Ask on the terminal, and note the answer in the plan's choices. False if the user wants neither."""
    options = "[r]estart, [k]eep the existing run, or [q]uit" if can_keep(node) else "[r]estart or [q]uit"
    print(f"{question}\n  {options}? ", end="", file=sys.stderr, flush=True)
    answer = sys.stdin.readline().strip().lower()
    if answer in ("r", "restart"):
        plan.choices.restart.add(node.name)
    elif answer in ("k", "keep") and can_keep(node):
        plan.choices.keep.add(node.name)
    else:
        return False
    return True
