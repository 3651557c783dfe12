"""Corrections: fixes to a step's function that would change results which are already stored.

A stored result never stops being cached because of a fix. Instead the stage declares the fix on its step function:

    @corrected("wide-text", "UTF-16 files were read as UTF-8", affects=lambda stored: stored.config.format == "text")
    def read_files(config: ReadConfig, ctx: Context) -> None: ...

Corrections are in no key. Each attempt records those that it was made with, and a plan names the cached results that
lack one, with the `--rerun` that would make them again and what that may cost. A result needs no request beyond the one
that found it cached.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin.basics.formatting import plural, quantity

if TYPE_CHECKING:
    from marin.executor.planning.node import Node
    from marin.executor.planning.plan import Plan
    from marin.executor.step import Input
    from marin.executor.store.entry import Attempt
    from marin.executor.store.records import End


@dataclass(frozen=True)
class StoredResult:
    """What a plan knows about a cached result without reading anything more."""

    config: Any  # as declared, so its inputs have no `path` or `files`
    end: End  # the record of the attempt that finished it: its `files`, `warnings` and `time`
    _inputs: Collection[Input]
    _plan: Plan

    @property
    def source_files(self) -> list[str]:
        """The URL of each file in the step's sources. A plan lists no pinned source, so those give their own URL."""
        contents = [self._plan.sources.resolve(found) for found in self._inputs if found.url]
        return [f"{each.url}/{name}".rstrip("/") for each in contents for name in each.manifest or [""]]


@dataclass(frozen=True)
class Correction:
    name: str
    fault: str
    affects: Callable[[StoredResult], bool]


def corrected[F](
    name: str, fault: str, *, affects: Callable[[StoredResult], bool] = lambda _: True
) -> Callable[[F], F]:
    """Declare a fix of the decorated step function. Use one decorator for each fix.

    `name` goes into records, so it must never change. `fault` says in a few words, without a full stop, what earlier
    results have wrong. `affects` tells whether a result that was made before the fix can be wrong. It runs in every
    plan, so it must be quick and read nothing.
    """

    def declare(fn: Any) -> Any:
        # A fingerprint counts a function's attributes, except for those with a double underscore.
        fn.__corrections__ = (Correction(name, fault, affects), *_declared(fn))
        return fn

    return declare


def made_with(fn: Any, resumed: Attempt | None) -> list[str]:
    """The names to record for a new attempt. One that builds on saved parts has only the fixes that those had."""
    names = [correction.name for correction in _declared(fn)]
    if names and resumed and resumed.part_records():
        return [name for name in names if name in _recorded(resumed.start.identity.get("watched"))]
    return names


def correction_notices(plan: Plan) -> list[str]:
    """The plan's lines about cached results that were made without a correction that concerns them.

    Corrections that would set training off again have a line apart, so that the others can be taken at little cost.
    """
    lacking: dict[str, list[Node]] = {}  # by fault
    for node in plan.nodes:
        if node.state != "cached" or node.result is None or node.result.end is None or node.result.gone:
            continue
        stored = StoredResult(node.step.config, node.result.end, node.identity.inputs.values(), plan)
        for correction in _declared(node.step.fn):
            if correction.name not in _recorded(stored.end.watched) and correction.affects(stored):
                lacking.setdefault(correction.fault, []).append(node)
    costly = {fault: nodes for fault, nodes in lacking.items() if any(map(_trains, _with_readers(plan, nodes)))}
    cheap = {fault: nodes for fault, nodes in lacking.items() if fault not in costly}
    return [_line(plan, group) for group in (cheap, costly) if group]


def _line(plan: Plan, lacking: dict[str, list[Node]]) -> str:
    concerned = {node for nodes in lacking.values() for node in nodes}
    names = [node.name for node in plan.nodes if node in concerned]
    reached = _with_readers(plan, concerned)
    cost = ""
    if runs := [node for node in reached if _trains(node)]:
        stated = (node.step.facts.get("gpu_hours") for node in runs)
        hours = sum(each for each in stated if isinstance(each, int | float))
        price = f", about {quantity(hours)} GPU-hours" if hours else ""
        cost = f", and so perhaps repeat training ({plural(len(runs), 'run')}{price})"
    elif later := len(reached) - len(names):
        cost = f", and so perhaps {plural(later, 'later step')}"
    return (
        f"{plural(len(names), 'cached result')} may lack a correction ({'; '.join(lacking)}). "
        f"To run {'it' if len(names) == 1 else 'them'} again{cost}: "
        + rerun_flag(names, [node.name for node in plan.nodes])
    )


def _with_readers(plan: Plan, nodes: Collection[Node]) -> set[Node]:
    """These, and the steps whose keys would change with their output. A plan lists each step after its inputs."""
    found = set(nodes)
    for node in plan.nodes:
        inputs = (producer for path, producer in node.producers.items() if path in node.identity.hashed_inputs)
        if not found.isdisjoint([*inputs, *node.choosers]):
            found.add(node)
    return found


def _trains(node: Node) -> bool:
    return "flops" in node.step.facts or "gpu_hours" in node.step.facts


def rerun_flag(names: Collection[str], among: Collection[str]) -> str:
    """The `--rerun` that selects exactly `names`. Many names with one ending, like `data/*/read`, share a wildcard."""
    by_ending: dict[str, list[str]] = {}
    for name in names:
        by_ending.setdefault(name.rpartition("/")[2], []).append(name)
    patterns: list[str] = []
    for ending, group in by_ending.items():
        folder = os.path.commonpath(group)
        wildcard = f"{_literal(folder and folder + '/')}.*/{_literal(ending)}"
        exact = len(group) > 3 and set(filter(re.compile(wildcard).fullmatch, among)) == set(group)
        patterns += [wildcard] if exact else map(_literal, group)
    return "--rerun " + shlex.quote(f"^{patterns[0]}$" if len(patterns) == 1 else f"^({'|'.join(patterns)})$")


def _literal(name: str) -> str:
    return re.escape(name).replace(r"\-", "-")


def _declared(fn: Any) -> tuple[Correction, ...]:
    return getattr(fn, "__corrections__", ())


def _recorded(watched: dict | None) -> Collection[str]:
    return (watched or {}).get("corrections", ())
