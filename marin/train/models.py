"""One handle for every kind of model that a step can take: a run, one of its checkpoints, or an open model."""

from __future__ import annotations

from dataclasses import dataclass

from marin import ExecutorStep, Input, MarinError
from marin.model.levanter.declared import AnyModel
from marin.train.config import TrainConfig
from marin.train.open_models import OpenModel
from marin.train.steps import checkpoint

type ModelLike = ExecutorStep | Input | OpenModel


@dataclass(frozen=True)
class Model:
    """A model as an experiment declares it. `RunRecord` answers the same questions for a run in the store."""

    weights: Input
    shape: AnyModel
    tokenizer: Input
    training: TrainConfig | None = None  # of the step that saves the weights. An open model has none

    @property
    def parent(self) -> Model | None:
        """The checkpoint or the open model that its training step started from."""
        if self.training and self.training.open_weights:
            return Model(self.training.open_weights, self.shape, self.tokenizer)
        return model_of(self.training.start) if self.training and self.training.start else None

    @property
    def origin(self) -> Input | None:
        """The file that names the open model from which it descends, if it does."""
        own = self.training.open_origin if self.training else None
        return own or (self.parent.origin if self.parent else None)


def model_of(given: ModelLike, step: int | None = None) -> Model:
    """The model that `given` stands for. For a training step, that is its checkpoint at `step`, by default its last."""
    if step is not None and not isinstance(given, ExecutorStep):
        raise MarinError(f"Only a training step has checkpoints to choose from. Leave out step={step!r}.")
    weights = checkpoint(given, step) if isinstance(given, ExecutorStep) else given
    if isinstance(weights, OpenModel):
        return Model(weights.weights, weights.model, weights.tokenizer)
    if isinstance(weights, Input) and weights.step and weights.part and isinstance(weights.step.config, TrainConfig):
        training = weights.step.config
        return Model(weights, training.model, training.tokenizer, training)
    raise MarinError(f"{given!r} is not a model. Pass a training step, checkpoint(run, step) or open_model().")
