"""The post-training that a stored model has been through, from the store's records."""

from __future__ import annotations

import re
from dataclasses import dataclass

from marin.executor import Store
from marin.executor.store.entry import Attempt
from marin.train.records.run_records import RunRecord, checkpoint_steps

# The fields by which a run, a grown model, an export and an average name the models that they are made from.
_MADE_FROM = re.compile(r"start|own_weights|weights|checkpoint|members\[\d+\]")


@dataclass(frozen=True)
class Stage:
    """A post-training step, and how many of its updates went into the model."""

    record: RunRecord
    updates: int

    @property
    def kind(self) -> str:
        return self.record.config["method"]["kind"]


def stages_before(store: Store, attempt: Attempt) -> list[Stage]:
    """The stages of the models that `attempt` was made from, earliest first, as far as the store has their records."""
    stages: dict[tuple[str, str], Stage] = {}
    seen = set()

    def visit(later: Attempt) -> None:
        for path, reference in later.start.inputs.items():
            if not _MADE_FROM.fullmatch(path) or "step" not in reference:
                continue
            entry = store.entry(reference["step"], reference["key"])
            if not entry.attempts or entry.place in seen:
                continue
            seen.add(entry.place)
            visit(earlier := entry.attempt(reference["attempt"]))
            if (updates := checkpoint_steps([reference.get("part") or ""])) and RunRecord(store, earlier).method:
                stages[entry.place] = Stage(RunRecord(store, earlier), updates[0])

    visit(attempt)
    return list(stages.values())
