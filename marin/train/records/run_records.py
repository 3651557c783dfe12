"""A run as the store's records describe it. This is the one place where a recorded training config is decoded.

Whatever describes stored weights reads these records and not the script, which may say something else once `--keep`
has bound a step to an older run.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from marin import Input
from marin.basics.stored import read_stored
from marin.data import Mixture
from marin.errors import MarinError
from marin.executor import Store
from marin.executor.config.annotations import fields_of
from marin.executor.config.differences import has_fields, render
from marin.executor.config.encoding import child_path, encode_config
from marin.executor.store.entry import Attempt, Entry
from marin.executor.store.records import PartRecord, Start
from marin.executor.store.redaction import redact_url
from marin.executor.upkeep.catalog import label_of
from marin.model import LevanterModel, ModelConfig, OptimizerConfig
from marin.model.levanter.declared import AnyModel
from marin.train.config import BRANCHES, Leg, TrainConfig
from marin.train.tuning.spec import TuneConfig

FEED = "feed"  # the folder, in a checkpoint and in the output, of the files that a step's `Feed` saves

_CHECKPOINT = re.compile(r"step-(\d+)")
_STRETCH = ("$class", "legs", "start", "start_step", "stop_step")  # fields that differ between a run's phases
_OWN_CLASSES = {kind.__name__: kind for kind in (TrainConfig, TuneConfig, ModelConfig, OptimizerConfig)}

type Reference = Mapping[str, Any]  # an item of a start record's `inputs`


def checkpoint_name(step: int) -> str:
    """The part that holds a run after `step` updates."""
    return f"step-{step}"


def checkpoint_in_words(step_name: str, part: str | None) -> str:
    """How a card names a model: "STEP after update N" for a checkpoint, or else just the step."""
    steps = checkpoint_steps([part or ""])
    return f"{step_name} after update {steps[0]:,}" if steps else step_name


def checkpoint_steps(part_names: Iterable[str]) -> list[int]:
    return sorted(int(match[1]) for name in part_names if (match := _CHECKPOINT.fullmatch(name)))


@dataclass(frozen=True)
class RecordedLeg:
    """A `Leg`, with references to its mixture's results in place of the mixture."""

    kind: str
    step: int
    sequence: int
    batch: int
    context: int
    plan: Reference
    sources: Mapping[str, Reference]


@dataclass(frozen=True)
class RunRecord:
    """One training step, by one of its attempts."""

    store: Store
    attempt: Attempt

    @classmethod
    def latest(cls, store: Store, entry: Entry | None) -> RunRecord | None:
        """The record of the entry's latest attempt, if the step is one that trains."""
        attempt = (entry.unfinished or entry.result or entry.last) if entry else None
        config = attempt.start.identity["config"] if attempt else None
        return cls(store, attempt) if attempt and isinstance(config, dict) and "stop_step" in config else None

    @property
    def config(self) -> dict[str, Any]:
        """Its `TrainConfig`, encoded as in its key."""
        return self.attempt.start.identity["config"]

    @property
    def inputs(self) -> dict[str, dict]:
        return self.attempt.start.inputs

    @property
    def shape(self) -> dict[str, Any]:
        """Its model, encoded. `model_from` decodes it."""
        return self.config["model"]

    @property
    def legs(self) -> list[RecordedLeg]:
        return _legs_of(self.attempt.start)

    @property
    def method(self) -> dict[str, Any] | None:
        """Its `Method`, encoded, if it is post-training."""
        return self.config.get("method")

    @property
    def tokenizer(self) -> Reference:
        if self.method:
            return self.inputs["model_tokenizer"]
        return self.producer(self.legs[0].plan).start.inputs["tokenizer"]

    @property
    def parent(self) -> Reference | None:
        """The checkpoint that this step started from."""
        return self.inputs.get("start")

    @property
    def first_weights(self) -> Reference | None:
        """The model that the whole run started from, unless it drew its weights."""
        inputs = self.ancestry()[-1].inputs
        return inputs.get("own_weights") or inputs.get("open_weights")

    @property
    def is_fork(self) -> bool:
        return any(leg.kind in BRANCHES and leg.step == self.config["start_step"] for leg in self.legs)

    def legs_with_data(self) -> tuple[Leg, ...]:
        """The legs with the very mixtures that the run had, which must still be in the store."""

        def found(reference: Reference) -> Input:
            return self.resolve(reference) / (reference.get("subpath") or "")

        def mixture(leg: RecordedLeg) -> Mixture:
            return Mixture(found(leg.plan), {name: found(source) for name, source in leg.sources.items()})

        return tuple(Leg(leg.kind, leg.step, leg.sequence, leg.batch, leg.context, mixture(leg)) for leg in self.legs)

    def producer(self, reference: Reference) -> Attempt:
        """The attempt that wrote the input that `reference` names."""
        entry = self.store.entry(reference["step"], reference["key"])
        if not entry.attempts:
            raise MarinError(
                f"{self.attempt.entry.name} was made from {entry.name}, of which {self.store.prefix} has no record. "
                "If the run was copied here, copy the rest of its store too."
            )
        return entry.attempt(reference["attempt"])

    def resolve(self, reference: Reference, at_hand: Iterable[Input] = ()) -> Input:
        """The result that a reference points into, or one that is `at_hand` or rebuilt and has the same bytes."""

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
        """How many updates the run had made when its forecast was recorded."""
        for record in self.ancestry():
            if any("forecast.json" in self.producer(each).content.manifest for each in record.attempt.after.values()):
                return record.config["start_step"]
        return 0

    def ancestry(self) -> list[RunRecord]:
        """This step, the one whose checkpoint it started from, and so on."""
        chain = [self]
        while parent := chain[-1].parent:
            chain.append(RunRecord(self.store, self.producer(parent)))
        return chain

    def checkpoints(self) -> dict[int, tuple[RunRecord, PartRecord]]:
        """The checkpoints that the store still has, from every phase of the run, by their number of updates."""
        found: dict[int, tuple[RunRecord, PartRecord]] = {}
        last = self.config["stop_step"]
        for record in self.ancestry():
            entry = record.attempt.entry.reread()
            attempt = entry.attempt(record.attempt.number)
            parts = {} if attempt.gone else attempt.parts
            found |= {step: (record, parts[checkpoint_name(step)]) for step in checkpoint_steps(parts) if step <= last}
            last = record.config["start_step"]
        return dict(sorted(found.items()))


def _legs_of(start: Start) -> list[RecordedLeg]:
    legs = []
    for index, leg in enumerate(start.identity["config"].get("legs", ())):
        path = f"legs[{index}].mixture"
        sources = {name: start.inputs[child_path(f"{path}.sources", name)] for name in leg["mixture"]["sources"]}
        place = {name: leg[name] for name in ("kind", "step", "sequence", "batch", "context")}
        legs.append(RecordedLeg(**place, plan=start.inputs[f"{path}.plan"], sources=sources))
    return legs


def own_parts(tree: dict[str, Any]) -> dict[str, str]:
    """The class name of each part that the user wrote, by the field of the encoded model that holds it."""
    return {name: value["$class"] for name, value in tree.items() if isinstance(value, dict) and "$class" in value}


def model_from(tree: dict[str, Any], parts: Sequence[Any] = ()) -> AnyModel:
    """Decode a model that was encoded for a key.

    Users' classes come only from `parts`, since a stored file must never choose code to run.
    """
    classes = {kind.__name__: kind for kind in parts if isinstance(kind, type)}
    objects = [part for part in parts if not isinstance(part, type)]

    def decode(value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(decode, value))
        if not isinstance(value, dict):
            return value
        if "$class" not in value:
            if any(key.startswith("$") for key in value):
                raise MarinError(
                    "A part of this model has a field that JSON cannot hold. Give the part, not its class."
                )
            return {key: decode(item) for key, item in value.items()}
        if same := [part for part in objects if encode_config(part).tree == value]:
            return same[0]
        if (name := value["$class"]) not in classes:
            raise MarinError(
                f"This model uses its author's own class {name!r}, and Marin runs no code that a stored file names. "
                "Give the class: `load_export(folder, parts=[TheClass])`, `marin generate --parts FILE.py`, "
                "or the whole shape as `open_model(..., model=)`."
            )
        known = {field.name for field in dataclasses.fields(classes[name]) if field.init}
        if unknown := sorted(value.keys() - known - {"$class"}):
            raise MarinError(f"The class {name} has no field {unknown[0]!r}. Give it as it was when the model trained.")
        return classes[name](**{key: decode(item) for key, item in value.items() if key != "$class"})

    fields = {name: value for name, value in tree.items() if name != "$class"}
    if tree["$class"] == LevanterModel.__name__:
        return LevanterModel(**fields)
    return ModelConfig(**decode(fields))


def settings_of(start: Start) -> dict[str, Any]:
    """A run's recorded config as the columns of a table, by dotted name. No code of the run's is loaded.

    A part of the user's is shown as the name of its class, and an input as STEP:KEY.
    """
    config = _completed(start.identity["config"])
    if not isinstance(config, dict):
        return {}
    settings: dict[str, Any] = {}
    for name in (name for name in config if name not in _STRETCH):
        settings |= dict(_flattened(config[name], name, start.inputs))
    for leg in _legs_of(start):
        if leg.kind != "ramp":
            settings[f"mixture.{leg.kind}"] = _origin(leg.plan)
        if leg.kind in BRANCHES:
            settings[f"{leg.kind}_step"] = leg.step
    return settings


def _completed(tree: Any) -> Any:
    """Put back the `added` fields that a record leaves out while they have their legacy value."""
    kind = _OWN_CLASSES.get(tree.get("$class", "")) if isinstance(tree, dict) else None
    if kind is None:
        return tree
    omitted = (field for field in fields_of(kind) if field.name not in tree and field.legacy is not dataclasses.MISSING)
    return tree | {field.name: encode_config(field.legacy).tree for field in omitted}


def _flattened(tree: Any, path: str, inputs: Mapping[str, dict]) -> Iterator[tuple[str, Any]]:
    if path in inputs:
        yield path, _origin(inputs[path])
    elif has_fields(tree):
        for name, value in _completed(tree).items():
            yield from [(path, value)] if name == "$class" else _flattened(value, child_path(path, name), inputs)
    else:
        yield path, tree if isinstance(tree, str | int | float | None) else render(tree)


def _origin(ref: Mapping[str, Any]) -> str:
    return label_of(ref["step"], ref["key"]) if "step" in ref else redact_url(ref["url"])
