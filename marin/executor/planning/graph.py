"""Builds the graph of a launch, with one node for each step in dependency order, and selects what is to run."""

from __future__ import annotations

import re
from collections.abc import Iterable

from marin.errors import MarinError
from marin.executor.planning.copies import usual_name
from marin.executor.planning.declarations import Declaration, declarations_of
from marin.executor.planning.keys import Identity
from marin.executor.planning.node import Node, Option
from marin.executor.step import ExecutorStep


def build_graph(steps: list[ExecutorStep]) -> list[Node]:
    nodes: dict[str, Node] = {}

    def producers(identity: Identity) -> dict[str, Node]:
        return {path: nodes[found.step.name] for path, found in identity.inputs.items() if found.step}

    for name, declarations in declarations_of(steps).items():
        # Until the choice is made, the plan shows the most expensive option.
        shown = max(declarations, key=_price).identity
        node = nodes[name] = Node(shown, producers(shown), [nodes[step.name] for step in shown.step.after])
        if len(declarations) > 1:
            node.options = [
                Option({nodes[chooser]: label for chooser, label in conditions}, identity, producers(identity))
                for identity, conditions in declarations
            ]
            node.after = list(dict.fromkeys([*node.after, *node.choosers]))
    for step in steps:
        nodes[step.name if step.name in nodes else usual_name(step)].target = True
    return list(nodes.values())


def _price(declaration: Declaration) -> float:
    hours = declaration.step.facts.get("gpu_hours")
    return hours if isinstance(hours, int | float) else 0


def as_steps(steps: Iterable[ExecutorStep]) -> list[ExecutorStep]:
    listed = list(steps) if isinstance(steps, Iterable) else [steps]
    for step in listed:
        if not isinstance(step, ExecutorStep):
            raise MarinError(f"Expected a list of steps, but found {step!r}.")
    return listed


def matching(nodes: list[Node], flag: str, pattern: str | None) -> set[str]:
    """The names that a flag's regular expression finds. A pattern that finds none is refused as a typing mistake."""
    if pattern is None:
        return set()
    try:
        expression = re.compile(pattern)
    except (re.error, OverflowError, RecursionError) as error:
        raise MarinError(f"--{flag} {pattern!r} is not a regular expression: {error}.") from error
    if names := {node.name for node in nodes if expression.search(node.name)}:
        return names
    examples = ", ".join(node.name for node in nodes[-5:])
    raise MarinError(f"--{flag} {pattern!r} matches no step. Steps have names such as {examples}.")


def select(nodes: list[Node], only: set[str]) -> list[Node]:
    """Keep the targets and all that they need, and link each node to its dependents. `only` replaces the targets."""
    for node in nodes:
        node.target = node.needed_whole = node.name in only if only else node.target
    chosen = {node for node in nodes if node.target}
    for node in reversed(nodes):
        if node not in chosen:
            continue
        for option in node.outcomes:
            for path, producer in option.producers.items():
                if part := option.identity.inputs[path].part:
                    producer.wanted_parts.add(part)
                else:
                    producer.needed_whole = True
        for earlier in node.after:
            earlier.needed_whole = True
        for need in dict.fromkeys([*node.producers.values(), *node.after]):
            need.dependents.append(node)
            chosen.add(need)
    return [node for node in nodes if node in chosen]
