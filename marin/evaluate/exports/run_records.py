"""What the store's records say of a run. A script may say otherwise, once `--keep` has bound it to an older run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from marin import Input
from marin.basics.stored import read_stored
from marin.errors import MarinError
from marin.executor import Store
from marin.executor.store.entry import Attempt
from marin.executor.store.records import PartRecord
from marin.train.runs import checkpoint_name, checkpoint_steps

type Reference = Mapping[str, Any]  # an item of a start record's `inputs`


@dataclass(frozen=True)
class RunRecord:
    """One training step, by one of its attempts."""

    store: Store
    attempt: Attempt

    @property
    def config(self) -> dict[str, Any]:
        """Its `TrainConfig`, encoded as in its key."""
        return self.attempt.start.identity["config"]

    @property
    def inputs(self) -> dict[str, dict]:
        return self.attempt.start.inputs

    def plan(self, leg: int) -> Reference:
        return self.inputs[f"legs[{leg}].mixture.plan"]

    @property
    def tokenizer(self) -> Reference:
        return self.producer(self.plan(0)).start.inputs["tokenizer"]

    def producer(self, reference: Reference) -> Attempt:
        entry = self.store.entry(reference["step"], reference["key"])
        if not entry.attempts:
            raise MarinError(
                f"{self.attempt.entry.name} was made from {entry.name}, of which {self.store.prefix} has no record. "
                "If the run was copied here, copy the rest of its store too."
            )
        return entry.attempt(reference["attempt"])

    def resolve(self, reference: Reference, at_hand: Iterable[Input] = ()) -> Input:
        """The whole result that holds the reference's files, or another that has the same bytes there."""

        def stored() -> Iterator[Input]:
            yield from at_hand
            rebuilt = (entry.result for entry in self.store.entries(reference["step"]))
            for attempt in (self.producer(reference), *rebuilt):
                if attempt and not attempt.gone and not attempt.damage():
                    yield Input(producer=reference["step"], content=attempt.content)

        for result in stored():
            if (result / (reference.get("subpath") or "")).digest == reference["digest"]:
                return result
        raise MarinError(
            f"{self.attempt.entry.name} was trained with a result of {reference['step']} that is deleted or damaged. "
            f"Rebuild it: run the experiment as it then was, with --rerun {reference['step']}."
        )

    def open_model(self, at_hand: Input | None) -> dict[str, Any] | None:
        """The hub's `name` and `commit` of the model that the run started from, if it did not start from nothing."""
        reference = self.ancestry()[-1].inputs.get("open_origin")
        if reference is None:
            return None
        if at_hand is None or at_hand.digest != reference["digest"]:
            at_hand = self.resolve(reference) / reference["subpath"]
        return read_stored(at_hand.path)

    def forecast_step(self) -> int:
        """The updates that had been made when the run's forecast came on record."""
        for record in self.ancestry():
            if any("forecast.json" in self.producer(each).content.manifest for each in record.attempt.after.values()):
                return record.config["start_step"]
        return 0

    def ancestry(self) -> list[RunRecord]:
        """This step, the one whose checkpoint it started from, and so on."""
        chain = [self]
        while chain[-1].config["start_step"]:
            chain.append(RunRecord(self.store, self.producer(chain[-1].inputs["start"])))
        return chain

    def checkpoints(self) -> dict[int, tuple[RunRecord, PartRecord]]:
        """Those that the store still has, by step, from every phase of the run."""
        found: dict[int, tuple[RunRecord, PartRecord]] = {}
        last = self.config["stop_step"]
        for record in self.ancestry():
            entry = record.attempt.entry.reread()
            attempt = entry.attempt(record.attempt.number)
            parts = {} if attempt.gone else attempt.parts
            found |= {step: (record, parts[checkpoint_name(step)]) for step in checkpoint_steps(parts) if step <= last}
            last = record.config["start_step"]
        return dict(sorted(found.items()))
