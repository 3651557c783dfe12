"""Actions: what a script does with its steps in place of running them, such as a preflight or a rehearsal."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from marin.executor.driver.driver import Settings
from marin.executor.planning.graph import as_steps, build_graph, matching, select
from marin.executor.planning.node import Node
from marin.executor.step import ExecutorStep


@dataclass(frozen=True)
class Findings:
    """What an action found. The script prints `text`, prints `data` if it was given --json, and exits with `status`."""

    text: str
    data: dict[str, Any]
    status: int = 0  # as for a launch: 1 if something failed, 2 for a refusal


class Selection:
    """The steps that the command line selects, and its flags, such as `settings.prefix`."""

    def __init__(self, steps: Iterable[ExecutorStep], settings: Settings) -> None:
        self.settings = settings
        graph = build_graph(as_steps(steps))
        self._named = matching(graph, "run_only", settings.run_only)
        self.nodes = select(graph, self._named)  # with all that they need, in dependency order

    def with_config(self, kind: type) -> list[Node]:
        """The steps of one kind that --run_only names. If it names none, those that the selected steps need."""
        of_kind = [node for node in self.nodes if isinstance(node.step.config, kind)]
        return [node for node in of_kind if node.name in self._named] or of_kind


@dataclass(frozen=True)
class Action:
    """Return this from `build` to have `executor_main` call `perform` on the steps, and not run them."""

    steps: Iterable[ExecutorStep]
    perform: Callable[[Selection], Findings]
