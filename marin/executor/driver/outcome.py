"""What came of a launch."""

from __future__ import annotations

import json
from typing import Any

from marin.errors import MarinError
from marin.executor.planning.copies import same_data, usual_name
from marin.executor.planning.node import Node
from marin.executor.step import ExecutorStep, Input
from marin.executor.store.records import plain
from marin.executor.store.store import Store


class StepsFailed(MarinError):
    """A launch ran, and not every step finished."""


class Outcome:
    """`outcome[step]`, or `outcome["name"]`, is that step's result as a resolved `Input`."""

    def __init__(self, store: Store, nodes: list[Node]) -> None:
        self.store = store
        self._nodes = {node.name: node for node in nodes}

    def _node(self, step: ExecutorStep | str) -> Node | None:
        """The step's node, or that of the step which took its place, as for one that two corpora share."""
        if isinstance(step, str) or step.name in self._nodes:
            return self._nodes.get(_name(step))
        original = self._nodes.get(usual_name(step))
        return original if original and same_data(step.output, original.step.output) else None

    def __contains__(self, step: ExecutorStep | str) -> bool:
        node = self._node(step)
        return bool(node and node.finished and node.result and not node.result.gone)

    def __getitem__(self, step: ExecutorStep | str) -> Input:
        node = self._node(step)
        if step not in self or node is None or node.result is None:
            state = f"{node.state} {node.reason}".strip() if node else "not in this launch"
            raise MarinError(f"Step {_name(step)} has no result: {state}.")
        return Input(producer=node.name, content=node.result.content)

    @property
    def steps(self) -> list[ExecutorStep]:
        """The steps that were asked for, in dependency order."""
        return [node.step for node in self._nodes.values() if node.target]

    @property
    def states(self) -> dict[str, str]:
        return {name: node.state for name, node in self._nodes.items()}

    @property
    def reasons(self) -> dict[str, str]:
        """Why each step was planned as it was, or why it did not finish."""
        return {name: node.reason for name, node in self._nodes.items()}

    @property
    def ran(self) -> list[str]:
        """The steps that finished during this launch, in dependency order."""
        return [name for name, node in self._nodes.items() if node.state == "done"]

    @property
    def failures(self) -> dict[str, str]:
        return {name: node.reason for name, node in self._nodes.items() if node.state in ("failed", "refused")}

    @property
    def exit_status(self) -> int:
        states = set(self.states.values())
        return 1 if "failed" in states else 2 if "refused" in states else 0

    def as_json(self) -> dict[str, Any]:
        """What `--json` prints. A fact that JSON cannot hold becomes a string, and NaN or infinity becomes null."""
        text = json.dumps({"steps": [self._describe(node) for node in self._nodes.values()]}, default=plain)
        return json.loads(text, parse_constant=lambda _: None)

    def _describe(self, node: Node) -> dict[str, Any]:
        path = node.result.url if node.result and node.name in self else None
        return dict(name=node.name, state=node.state, reason=node.reason, path=path, facts=dict(node.step.facts))


def _name(step: ExecutorStep | str) -> str:
    return step if isinstance(step, str) else step.name
