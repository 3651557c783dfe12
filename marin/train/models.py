"""One handle for every kind of model: a run, a checkpoint, an average, an export or an open model."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Protocol, TypeGuard, runtime_checkable

from marin import ExecutorStep, Input, MarinError
from marin.basics.numeric import is_count
from marin.model import LevanterModel
from marin.model.levanter.declared import AnyModel
from marin.train.config import Operation, TrainConfig
from marin.train.open_models import FetchConfig, OpenModel, fetched_by, model_differences
from marin.train.records.run_records import checkpoint_in_words, checkpoint_name

type ModelLike = ExecutorStep | Input | OpenModel

# The fields of a shape in which a new phase may differ from the model that it starts from. No weight depends on them.
_ADJUSTABLE = (
    *("window", "rope_theta", "query_scale", "z_loss", "init_scale"),  # the recipe's
    *("max_seq_len", "rope", "sliding_window"),  # Levanter's
)


@dataclass(frozen=True)
class Model:
    """A model as an experiment declares it. `load_model` reads its `weights`, in whichever layout they are."""

    weights: Input
    shape: AnyModel
    tokenizer: Input
    about: str  # what it is, in words
    operation: Operation = field(default_factory=Operation)  # the machines that it trained on, and so fits
    origin: Input | None = None  # the file that names the open model from which it descends, if it does
    runs: int = 0  # how many of Marin's runs, one after another, have trained it
    training: TrainConfig | None = None  # of the step that saves the weights, if they are a checkpoint

    @property
    def is_open(self) -> bool:
        """Whether these are an open model's weights, which no run of this experiment has trained."""
        return self.runs == 0


@runtime_checkable
class WritesModel(Protocol):
    """The config of a step whose output is a model, such as an average or an export."""

    def as_model(self, output: Input) -> Model: ...


def model_of(given: ModelLike, step: int | None = None) -> Model:
    """The model that `given` stands for. For a training step, that is its checkpoint at `step`, by default its last."""
    if is_training(given):
        given = checkpoint(given, step)
    elif step is not None:
        raise MarinError(f"Only a training step has checkpoints to choose from. Leave out step={step!r}.")
    if isinstance(given, OpenModel):
        about = f"the open model {str(given.weights.producer).removesuffix('/fetch')}"
        return Model(given.weights, given.model, given.tokenizer, about, origin=given.origin)
    weights = given.output if isinstance(given, ExecutorStep) else given
    if isinstance(weights, Input) and weights.step:
        config = weights.step.config
        if isinstance(config, FetchConfig) and weights == (base := fetched_by(weights.step)).weights:
            return model_of(base)
        if weights.part and not weights.subpath and isinstance(config, TrainConfig):
            origin = model_of(config.start).origin if config.start else config.open_origin
            about, runs = checkpoint_in_words(weights.step.name, weights.part), config.phase + 1
            return Model(weights, config.model, config.tokenizer, about, config.operation, origin, runs, config)
        if weights == weights.step.output and isinstance(config, WritesModel):
            return config.as_model(weights)
    raise MarinError(
        f"{given!r} is not a model. Pass a training step, checkpoint(run, step), an average, an export or open_model()."
    )


def is_training(given: object) -> TypeGuard[ExecutorStep]:
    return isinstance(given, ExecutorStep) and isinstance(given.config, TrainConfig)


def config_of(run: ExecutorStep) -> TrainConfig:
    if not is_training(run):
        raise MarinError(f"{run!r} is not a training step. Pass what train, pretrain, midtrain or fork returned.")
    return run.config


def checkpoint(run: ExecutorStep, step: int | None = None) -> Input:
    """The checkpoint that a run has after `step` updates, by default the last of the training step `run`.

    An earlier phase's checkpoint is found through the steps that `run` continues.
    """
    config = config_of(run)
    step = config.stop_step if step is None else step
    if not is_count(step) or step > config.stop_step:
        raise MarinError(f"{run.name} has no checkpoint {step!r}. Choose a whole number from 1 to {config.stop_step}.")
    if step > config.start_step:
        return run.part(checkpoint_name(step))
    assert config.start is not None
    assert config.start.step is not None
    if (last := config.legs[-1]).kind != "midtrain" or last.step != config.start_step:
        kind = "cooldown" if last.kind == "cooldown" else "fork"
        raise MarinError(
            f"{run.name} is a {kind} that starts at step {config.start_step}. "
            f"For step {step}, name the run that it came from, {config.start.step.name}."
        )
    return checkpoint(config.start.step, step)


def weight_differences(given: AnyModel, wanted: AnyModel) -> str:
    """In words, why the weights of the shape `wanted` do not fit the shape `given`. It is empty if they do."""
    differences = model_differences(given, wanted, ignoring=_ADJUSTABLE)
    if not differences and given.total_params != wanted.total_params:
        return "it has weights for each position, so its longest context cannot change"
    return differences


def at_context(shape: AnyModel, context: int) -> AnyModel:
    """The shape that reads sequences of `context` tokens with the same weights, even beyond what it was trained for."""
    if isinstance(shape, LevanterModel) and context > shape.fields["max_seq_len"]:
        longer: AnyModel = dataclasses.replace(shape, fields={**shape.fields, "max_seq_len": context}, context=context)
    else:
        longer = dataclasses.replace(shape, context=context)
    if problem := weight_differences(longer, shape):
        raise MarinError(f"The model cannot read {context:,} tokens: {problem}.")
    return longer
