"""The config of a post-training step: a run whose objective and batches are its method's, and not a mixture's."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marin import Context, Input
from marin.train.config import RunSpec, TrainConfig

if TYPE_CHECKING:
    from upath import UPath

TITLES = {"sft": "Supervised fine-tuning", "dpo": "Preference tuning", "rl": "Reinforcement learning"}
DATA_FILE = "data.json"  # one of a feed's files: what it had of each source, for the model card
NOT_HELD_OUT = "training data"  # the name of the evaluated set when nothing is held out
EVALUATIONS = 5  # after the one before the first update


@dataclass(frozen=True, kw_only=True)
class Method:
    """How a kind of post-training computes its loss. It holds no data, so that preflight can compile it alone."""

    kind: str  # one of `TITLES`

    columns: ClassVar[tuple[str, ...]] = ()  # a batch's float32 arrays besides "trained", with a number for each token
    row_sequences: ClassVar[int] = 1  # above 1, a batch's arrays are [row, sequence, position]

    @property
    def has_reference(self) -> bool:
        """Whether the objective holds a frozen copy of the network that the step started from."""
        return False

    def objective(self, reference: Any) -> Any:
        """The `BatchObjective`. `reference` is None unless `has_reference`."""
        raise NotImplementedError

    def held_bytes(self, run: TuneSpec) -> int:
        """What making the batches keeps on each device, besides the run's state and the reference."""
        return 0

    def trial_batches(self, run: TuneSpec) -> Any:
        """The `BatchSource` of a rehearsal, if making a batch is a part of the work. None gives random rows."""
        return None


@dataclass(frozen=True, kw_only=True)
class Lessons:
    """What a post-training step learns from. A subclass holds the inputs, and any function of the user's."""

    def longest(self) -> int | None:
        """The tokens of the longest sequence, if the step can tell as it starts. Its rows are then no longer."""
        return None

    def open(self, config: TuneConfig, ctx: Context, saved: UPath | None) -> Any:
        """The step's `Feed`. When it resumes, `saved` is the folder of the files that the feed last gave."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True)
class TuneSpec(RunSpec):
    """A post-training run without its data."""

    method: Method

    def _check_steps(self) -> None:
        """Any number of updates will do, and `tuning_step` has seen that it is one."""

    @property
    def row_sequences(self) -> int:
        return self.method.row_sequences

    @property
    def evaluation_steps(self) -> list[int]:
        return sorted({-(-self.steps * index // EVALUATIONS) for index in range(1, EVALUATIONS + 1)})

    def tokens_at(self, step: int) -> int:
        """The positions of the first `step` batches, with prompts and padding."""
        return step * self.batch * self.row_tokens

    def without_data(self) -> TuneSpec:
        return TuneSpec(**{field.name: getattr(self, field.name) for field in dataclasses.fields(TuneSpec)})


@dataclass(frozen=True, kw_only=True)
class TuneConfig(TuneSpec, TrainConfig):
    """A whole post-training step. It has no legs, and always starts from a model's weights."""

    lessons: Lessons
    model_tokenizer: Input

    def _check_stretch(self) -> None:
        """It trains the whole run, and its lessons bring their own held-out part."""

    @property
    def tokenizer(self) -> Input:
        return self.model_tokenizer

    def stages(self, after: int) -> list[tuple[range, int]]:
        return [(range(after + 1, self.steps + 1), self.batch)] if after < self.steps else []


def method_of(run: RunSpec) -> Method | None:
    return run.method if isinstance(run, TuneSpec) else None
