"""Copies of steps under other names, which run only where they differ from the step that has the usual name.

A second corpus is the usual case: all its steps are copies, and it shares with the first whatever they have in common.
The plan decides that from the whole graph, so the order of declaration does not matter. A copy is never shared with
another copy, so adding one renames no step.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from marin.executor.config.encoding import deliver
from marin.executor.planning.keys import Identifier, Identity
from marin.executor.step import ExecutorStep, Input

type Identify = Callable[[ExecutorStep], Identity]


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class CopiedStep(ExecutorStep):
    """If the graph has a step called `usual_name` that does the same work, that one takes this one's place."""

    usual_name: str


def usual_name(step: ExecutorStep) -> str:
    return step.usual_name if isinstance(step, CopiedStep) else step.name


def copied(value: Any, rename: Callable[[str], str], given: Any) -> Any:
    """`value` with its inputs from renamed copies of the steps behind them, back to the inputs that `given` holds.

    Both are like configs: dataclasses, mappings and lists with inputs anywhere inside.
    """
    kept: set[ExecutorStep | None] = set()

    def keep(found: Input) -> Input:
        kept.add(found.step)
        return found

    @functools.cache
    def copy_of(step: ExecutorStep) -> ExecutorStep:
        if step in kept:
            return step
        fields = {field.name: getattr(step, field.name) for field in dataclasses.fields(ExecutorStep)}
        changes = {"name": rename(step.name), "config": _redirected(step.config, copy_of), "usual_name": step.name}
        return CopiedStep(**fields | changes)

    deliver(given, keep)
    return _redirected(value, copy_of)


def _redirected(value: Any, replacement: Callable[[ExecutorStep], ExecutorStep]) -> Any:
    def redirect(found: Input) -> Input:
        return Input(step=replacement(found.step), part=found.part, subpath=found.subpath) if found.step else found

    return deliver(value, redirect)


class Likeness:
    """Says whether two steps do the same work: they differ in nothing but that some of those behind them are copies."""

    def __init__(self, identify: Identify | None = None) -> None:
        self._identify = identify or functools.cache(Identifier().identify)
        self.steps = functools.cache(self._steps)

    def inputs(self, first: Input, second: Input) -> bool:
        if any(getattr(first, name) != getattr(second, name) for name in ("part", "subpath", "url", "pin")):
            return False
        return self.steps(first.step, second.step) if first.step and second.step else first.label == second.label

    def _steps(self, first: ExecutorStep, second: ExecutorStep) -> bool:
        if first.name == second.name or usual_name(first) != usual_name(second):
            return first.name == second.name  # the plan refuses two different steps of one name
        ours, theirs = self._identify(first), self._identify(second)
        return ours.same_as(theirs) and all(
            self.inputs(found, theirs.inputs[path]) for path, found in ours.hashed_inputs.items()
        )


@functools.lru_cache(maxsize=1024)
def same_data(first: Input, second: Input) -> bool:
    """Whether two declared inputs will hold the same bytes, as far as their declarations show."""
    return first.label == second.label or Likeness().inputs(first, second)


def originals_of(steps: list[ExecutorStep], identify: Identify) -> dict[ExecutorStep, ExecutorStep]:
    """For each copy among a graph's `steps` that need not run, the step that takes its place."""
    likeness = Likeness(identify)
    by_name: dict[str, list[ExecutorStep]] = {}
    for step in steps:
        by_name.setdefault(step.name, []).append(step)  # several, if a sweep will pick one
    return {
        step: rivals[0]
        for step in steps
        if isinstance(step, CopiedStep)
        and (rivals := by_name.get(step.usual_name))
        and all(not isinstance(rival, CopiedStep) and likeness.steps(step, rival) for rival in rivals)
    }


def with_originals(identify: Identify, originals: Mapping[ExecutorStep, ExecutorStep]) -> Identify:
    """Like `identify`, for a step that reads the originals in place of their copies."""

    def original(step: ExecutorStep) -> ExecutorStep:
        return originals.get(step, step)

    @functools.cache
    def identify_shared(step: ExecutorStep) -> Identity:
        needs = (*(found.step for found in identify(step).inputs.values()), *step.after)
        if any(need in originals for need in needs):
            step = dataclasses.replace(step, config=_redirected(step.config, original), after=map(original, step.after))
        return identify(step)

    return identify_shared
