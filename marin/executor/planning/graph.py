"""The graph of a launch: one node for each step, in dependency order, with what is known about it so far."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal

from marin.errors import MarinError
from marin.executor.planning.choices import chosen_label
from marin.executor.planning.declarations import Declaration, declarations_of
from marin.executor.planning.keys import Identity
from marin.executor.step import ExecutorStep
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.records import PartRecord
from marin.executor.store.redaction import redact_url

# A plan has the first four. The others are how a launch leaves a step.
type State = Literal[
    "cached", "run", "running", "waits", "done", "failed", "refused", "blocked", "interrupted", "detached"
]


@dataclass(frozen=True, eq=False)
class Option:
    """What a node becomes if its choosers choose these labels."""

    labels: dict[Node, str]
    identity: Identity
    producers: dict[str, Node]


@dataclass(eq=False, repr=False)
class Node:
    step: ExecutorStep
    identity: Identity
    producers: dict[str, Node]  # by the field path of each input that is not a source
    after: list[Node]
    options: list[Option] = field(default_factory=list)  # those still open, if its settings depend on a choice
    index: int = 0
    target: bool = False
    needed_whole: bool = False  # False if other steps only consume its parts
    wanted_parts: set[str] = field(default_factory=set)
    dependents: list[Node] = field(default_factory=list)

    state: State = "waits"
    reason: str = ""
    digests: dict[str, str] = field(default_factory=dict)  # of its inputs, by field path, as they become known
    entry: Entry | None = None  # once its key is known
    result: Attempt | None = None  # the record that later keys are built on, even if its data is gone
    parts: dict[str, tuple[Attempt, PartRecord]] = field(default_factory=dict)  # those of `wanted_parts` that exist
    floor: int = 0  # no earlier attempt's result will do
    rerun: bool = False
    kept: bool = False
    damage: list[str] = field(default_factory=list)
    checked: bool = False  # its data was there when the plan looked
    confirmed: bool = False  # and when the launch had recorded its key, after which `gc` leaves it alone
    inspected: bool = False  # and, before a step read it, for edits and additions
    strays: list[str] = field(default_factory=list)

    @property
    def name(self) -> str:
        return self.step.name

    @property
    def labels(self) -> dict[str, str]:
        return {path: redact_url(found.label) for path, found in self.identity.inputs.items()}

    @property
    def outcomes(self) -> list[Option]:
        """What it may yet become: its open options, or else just what it is."""
        return self.options or [Option({}, self.identity, self.producers)]

    @property
    def choosers(self) -> list[Node]:
        return list(self.options[0].labels) if self.options else []

    @property
    def undecided(self) -> list[Node]:
        """The choosers that have yet to choose. Until they have, `step` and `identity` are only for show."""
        return [chooser for chooser in self.choosers if chooser.result is None]

    @property
    def unknowns(self) -> list[Node]:
        """The steps that its key waits for."""
        unbuilt = (producer for path, producer in self.producers.items() if path not in self.digests)
        return self.undecided or list(dict.fromkeys(unbuilt))

    def follow_choices(self) -> None:
        """Drop the options that were not chosen, and become the one that was."""
        for chooser in self.choosers:
            if chooser.result:
                offered = [option.labels[chooser] for option in self.options]
                label = chosen_label(chooser.name, chooser.result.content.manifest, offered)
                self.options = [option for option in self.options if option.labels[chooser] == label]
        if self.options and not self.undecided:
            self.identity, self.producers = self.options[0].identity, self.options[0].producers
            self.step = self.identity.step

    def parts_of(self, producer: Node) -> set[str]:
        """The parts of `producer` that this node reads, or may once a choice is made."""
        return {
            part
            for option in self.outcomes
            for path, source in option.producers.items()
            if source is producer and (part := option.identity.inputs[path].part)
        }

    @property
    def awaited(self) -> list[Node]:
        """`after` holds back only a run's first attempt, and no rebuild."""
        return [] if self.resumes or self.result else self.after

    @property
    def resumes(self) -> Attempt | None:
        """The last attempt of the run that this node would continue."""
        unfinished = self.entry.unfinished if self.entry else None
        return unfinished if unfinished and unfinished.run >= self.floor else None


def build_graph(steps: list[ExecutorStep]) -> list[Node]:
    nodes: dict[str, Node] = {}

    def producers(identity: Identity) -> dict[str, Node]:
        return {path: nodes[found.step.name] for path, found in identity.inputs.items() if found.step}

    for name, declarations in declarations_of(steps).items():
        # Until the choice is made, the plan shows the dearest option.
        shown = max(declarations, key=_price).identity if len(declarations) > 1 else declarations[0].identity
        node = nodes[name] = Node(shown.step, shown, producers(shown), [nodes[step.name] for step in shown.step.after])
        if len(declarations) > 1:
            node.options = [
                Option({nodes[chooser]: label for chooser, label in conditions}, identity, producers(identity))
                for identity, conditions in declarations
            ]
            node.after = list(dict.fromkeys([*node.after, *node.choosers]))
    for step in steps:
        nodes[step.name].target = True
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
    """The names that a flag's regular expression finds. One that finds none is a slip, not a wish."""
    if pattern is None:
        return set()
    try:
        expression = re.compile(pattern)
    except re.error as error:
        raise MarinError(f"--{flag} {pattern!r} is not a regular expression: {error}.") from error
    if names := {node.name for node in nodes if expression.search(node.name)}:
        return names
    examples = ", ".join(node.name for node in nodes[-5:])
    raise MarinError(f"--{flag} {pattern!r} matches no step. Steps have names such as {examples}.")


def select(nodes: list[Node], only: set[str]) -> list[Node]:
    """The targets with what they need, linked to their dependents. `only`, unless empty, names the targets."""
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
    selected = [node for node in nodes if node in chosen]
    for index, node in enumerate(selected):
        node.index = index
    return selected
