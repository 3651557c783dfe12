"""Walking from an experiment's targets to every step that they need, and checking that each name means one step."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from marin.errors import MarinError
from marin.executor.planning.choices import ChosenStep, not_alike
from marin.executor.planning.copies import Identify, originals_of, with_originals
from marin.executor.planning.keys import Identifier, Identity
from marin.executor.step import ExecutorStep, Input

type Conditions = tuple[tuple[str, str], ...]  # (chooser's name, label), outermost first
type _Visit = tuple[ExecutorStep, Conditions]


class Declaration(NamedTuple):
    """The step that a name stands for, provided that each chooser in `conditions` picks the label given there."""

    identity: Identity
    conditions: Conditions

    @property
    def step(self) -> ExecutorStep:
        return self.identity.step

    @property
    def needs(self) -> list[ExecutorStep]:
        return [*(found.step for found in self.identity.inputs.values() if found.step), *self.step.after]


def declarations_of(steps: list[ExecutorStep]) -> dict[str, list[Declaration]]:
    """Every step that `steps` need, by name and in dependency order. A name has several if a sweep will pick one."""
    found: dict[str, list[Declaration]] = {}
    for declaration in _without_needless_copies(steps):
        others = found.setdefault(declaration.step.name, [])
        for other in others:
            if _can_both_hold(other.conditions, declaration.conditions) and not _same(other, declaration):
                raise _name_clash(other, declaration)
        if not any(set(other.conditions) <= set(declaration.conditions) for other in others):
            others.append(declaration)
    for first, *others in found.values():
        if all(_same(first, other) for other in others):
            found[first.step.name] = [first]
        else:
            _require_alike(first, others)
    return found


def _without_needless_copies(steps: list[ExecutorStep]) -> Iterable[Declaration]:
    identify = functools.cache(Identifier().identify)
    declared = list(_walk(steps, identify))
    if originals := originals_of([declaration.step for declaration in declared], identify):
        return _walk([originals.get(step, step) for step in steps], with_originals(identify, originals))
    return declared


def _walk(steps: list[ExecutorStep], identify: Identify) -> Iterator[Declaration]:
    """Yield each step after those that it needs. It does not recurse, since a chain may be thousands of steps long."""
    begun: set[_Visit] = set()
    finished: set[_Visit] = set()

    def begin(visit: _Visit) -> tuple[_Visit, Iterator[_Visit]]:
        step, conditions = visit
        if visit in begun:
            raise MarinError(f"Step {step.name} depends on itself. A config was changed after its step was declared.")
        begun.add(visit)
        if isinstance(step, ChosenStep):
            options = ((option, (*conditions, (step.chooser.name, label))) for label, option in step.options.items())
            return visit, itertools.chain([(step.chooser, conditions)], options)
        declaration = Declaration(identify(step), conditions)
        for path, found in declaration.identity.inputs.items():
            if found.step is None and found.url is None:
                raise MarinError(f"Step {step.name}: {path} is an input from a finished launch. Use `step.output`.")
        return visit, ((need, conditions) for need in declaration.needs)

    for root in steps:
        stack = [] if (root, ()) in finished else [begin((root, ()))]
        while stack:
            (step, conditions), needs = stack[-1]
            if need := next((need for need in needs if need not in finished), None):
                stack.append(begin(need))
                continue
            finished.add(stack.pop()[0])
            if not isinstance(step, ChosenStep):
                yield Declaration(identify(step), conditions)


def _name_clash(first: Declaration, second: Declaration) -> MarinError:
    odd = sorted(set(first.conditions) ^ set(second.conditions))
    cause = f": one only if {odd[0][0]} chooses {odd[0][1]}, and one that is needed besides" if odd else ""
    hint = " For a second corpus, pass `name=` to `prepare`." * first.step.name.startswith("data/")
    return MarinError(f"Two different steps are named {first.step.name}{cause}. Give each a name of its own.{hint}")


def _can_both_hold(first: Conditions, second: Conditions) -> bool:
    labels = dict(first)
    return all(labels.get(chooser, label) == label for chooser, label in second)


def _same(first: Declaration, second: Declaration) -> bool:
    """Whether two declarations are one step, as when a builder is called twice with the same arguments."""

    def wiring(declaration: Declaration) -> tuple:
        places = {path: _place(found) for path, found in declaration.identity.inputs.items()}
        return places, [step.name for step in declaration.step.after]

    return first.step is second.step or (first.identity.same_as(second.identity) and wiring(first) == wiring(second))


def _place(found: Input) -> tuple:
    return found.producer, found.part, found.url, found.pin, found.subpath


def _require_alike(first: Declaration, others: list[Declaration]) -> None:
    """Refuse options that need different steps: the plan must be able to show the graph before the choice is made."""

    def shape(declaration: Declaration) -> tuple[set[str], ...]:
        needs, after = ({step.name for step in steps} for steps in (declaration.needs, declaration.step.after))
        return needs, after, {chooser for chooser, _ in declaration.conditions}

    for other in others:
        for ours, theirs in zip(shape(first), shape(other), strict=True):
            if odd := ours ^ theirs:
                chooser = (first.conditions or other.conditions)[0][0]
                raise not_alike(chooser, f"{first.step.name} needs {min(odd)} for only some of them")
