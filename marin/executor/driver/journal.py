"""What a launch writes besides its attempts: its graph and keys, its bindings, and its holds on parts."""

from __future__ import annotations

import os
import sys
import time
from dataclasses import dataclass

from marin.executor.planning.node import Node
from marin.executor.planning.plan import Plan
from marin.executor.step import ExecutorStep
from marin.executor.store import records
from marin.executor.store.launches import Addition, Launch, launch_url, new_id, series_of
from marin.executor.store.processes import this_process
from marin.executor.store.redaction import redact, redact_url

_FLUSH_SECONDS = 2.0


@dataclass(frozen=True)
class Origin:
    """Which experiment a launch belongs to."""

    script: str
    scale: str | None
    run_only: str | None
    label: str | None = None

    @staticmethod
    def of_this_process(
        scale: str | None, targets: list[ExecutorStep], run_only: str | None, label: str | None
    ) -> Origin:
        """This script's experiment.

        Without a `scale` option, the scale is the first folder that all the targets' names share.
        """
        folders = {step.name.partition("/")[0] if "/" in step.name else None for step in targets}
        scale = scale or (folders.pop() if len(folders) == 1 else None)
        script = getattr(sys.modules.get("__main__"), "__file__", None)
        return Origin(os.path.realpath(script) if script else "interactive", scale, run_only, label)

    @property
    def series(self) -> str:
        return series_of(self.script, self.scale, self.run_only, self.label)


class Journal:
    """Writes the launch's record at once, and an addition for the keys that become known as steps finish."""

    def __init__(self, plan: Plan, origin: Origin) -> None:
        self._plan = plan
        self._store = plan.store
        self._additions = 0
        self._unflushed: dict[str, str] = {}
        self._chosen: dict[str, dict] = {}
        self._errors: dict[str, str] = {}
        self._flushed_at = time.monotonic()
        self.launch = Launch(
            id=new_id(origin.series),
            time=time.time(),
            experiment=os.path.splitext(os.path.basename(origin.script))[0],
            script=origin.script,
            scale=origin.scale,
            run_only=origin.run_only,
            label=origin.label,
            driver=this_process(),
            steps={node.name: _describe(node) for node in plan.nodes},
        )
        records.create(launch_url(self._store.prefix, self.launch.id), self.launch)
        plan.sources.save_checksums()
        # `gc` keeps the results of an experiment's last launch, so those that the plan has checked need no second
        # check. That does not hold for a labelled launch, whose results `gc` may keep only for some days.
        same_series = plan.last_launch is not None and plan.last_launch.series == origin.series and not origin.label
        for node in plan.nodes:
            node.note_protection(bool(same_series and node.entry and node.entry.key == plan.last_key(node)))
            self._stake_claims(node)

    def _stake_claims(self, node: Node) -> None:
        """Store the node's `--keep` binding, and hold the parts that other steps want, so that none is pruned."""
        binding = self._plan.bindings.get(node.name)
        if binding != self._plan.stored_bindings.get(node.name):
            if binding:
                self._store.bind(binding)
            else:
                self._store.unbind(node.name)
        for part in node.wanted_parts:
            if node.entry and part not in node.entry.held_parts:
                node.entry.hold(part)
                node.note_protection(False)

    def note(self, node: Node) -> None:
        """Note that a node's key has become known, for the next flush to record."""
        assert node.entry is not None
        self._unflushed[node.name] = node.entry.key
        if node.options:
            self._chosen[node.name] = _describe(node)
        self._stake_claims(node)

    def note_error(self, node: Node, error: str) -> None:
        """Note why a step failed that has no attempt to record it in."""
        self._errors[node.name] = redact(error)

    def flush(self, status: str | None = None) -> None:
        if self._unflushed or self._errors or status:
            self._additions += 1
            addition = Addition(self._unflushed, status, time.time() if status else None, self._chosen, self._errors)
            records.create(launch_url(self._store.prefix, self.launch.id, self._additions), addition)
            self._unflushed, self._chosen, self._errors, self._flushed_at = {}, {}, {}, time.monotonic()

    def flush_if_missing(self, nodes: list[Node]) -> None:
        if any(node.name in self._unflushed for node in nodes):
            self.flush()

    def flush_now_and_then(self) -> None:
        if time.monotonic() - self._flushed_at > _FLUSH_SECONDS:
            self.flush()


def _describe(node: Node) -> dict:
    parts: dict[str, list[str]] = {}
    for path, producer in node.producers.items():
        if part := node.identity.inputs[path].part:
            parts.setdefault(producer.name, []).append(part)
    described = {
        "key": node.entry.key if node.entry else None,
        "inputs": list(dict.fromkeys(producer.name for producer in node.producers.values())),
        "after": [earlier.name for earlier in node.after],
        "parts": parts,
        "sources": [redact_url(found.label) for found in node.identity.inputs.values() if found.url],
        "target": node.target,
        "facts": dict(node.step.facts),
    }
    return described | {"stored_as": node.entry.name} if node.entry and node.entry.name != node.name else described
