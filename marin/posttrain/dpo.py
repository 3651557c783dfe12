"""Direct preference optimisation (Rafailov et al., 2023): the builder, and the step of the reference model."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marin import Context, ExecutorStep, Input, MarinError
from marin.basics.numeric import is_count, is_number
from marin.model import Optimizer
from marin.model.optimizers.schedules import Schedule
from marin.posttrain.datasets import Preferences
from marin.posttrain.ready import chat_ready
from marin.posttrain.reference import reference_step
from marin.posttrain.tokenizing import tokenized
from marin.train import Operation
from marin.train.models import ModelLike, at_context, model_of
from marin.train.tuning.spec import Lessons, Method, TuneConfig
from marin.train.tuning.step import context_for, operation_for, tuning_step

if TYPE_CHECKING:
    from upath import UPath


@dataclass(frozen=True, kw_only=True)
class DirectPreference(Method):
    kind: str = "dpo"
    beta: float

    columns: ClassVar = ("reference",)  # a sequence's log-probability under the reference, at its first position
    row_sequences: ClassVar = 2  # the chosen and the rejected one

    def objective(self, reference: None) -> Any:
        from marin.posttrain.objectives import PreferenceObjective

        return PreferenceObjective.of(self.beta)


@dataclass(frozen=True, kw_only=True)
class PreferenceLessons(Lessons):
    examples: Input
    reference: Input

    def longest(self) -> int:
        from marin.posttrain.examples import read_examples

        examples = read_examples(self.examples)
        return int(max(split.lengths.max(initial=0) for split in (examples.train, examples.held_out)))

    def open(self, config: TuneConfig, ctx: Context, saved: UPath | None) -> Any:
        from marin.posttrain.feeds import PreferenceFeed

        return PreferenceFeed(self.examples, self.reference, config, ctx)


def dpo(
    name: str,
    model: ModelLike,
    preferences: Preferences,
    *,
    steps: int,
    batch: int,
    lr: float | None = None,
    beta: float = 0.1,
    context: int | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    seed: int = 0,
    eval_tokens: int | None = None,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains any model to prefer the chosen answers, on `batch` pairs an update. It is a model itself.

    `model` is the reference too: the step `<name>/reference` scores every pair with it, once. A larger `beta` keeps the
    result closer to it. `context` is the longest that a prompt and one answer may be, by default the model's own.
    """
    if not is_number(beta) or not 0 < beta < 1e30:
        raise MarinError(f"{name}: beta is {beta!r}. Make it a number above 0, such as 0.1.")
    if not is_count(batch):
        raise MarinError(f"{name}: batch is {batch!r}. Make it a whole number above 0.")
    ready = model_of(chat_ready(f"{name}/ready", model))
    context, operation = context_for(name, ready, context), operation_for(name, ready, batch, operation)
    examples = tokenized(f"{name}/data", preferences, ready, context, kind=Preferences)
    scores = reference_step(f"{name}/reference", ready.weights, at_context(ready.shape, context), examples, operation)
    return tuning_step(
        name,
        ready,
        DirectPreference(beta=beta),
        PreferenceLessons(examples=examples, reference=scores.output),
        steps=steps,
        batch=batch,
        context=context,
        lr=lr,
        optimizer=optimizer,
        schedule=schedule,
        seed=seed,
        eval_tokens=eval_tokens,
        operation=operation,
        after=after,
    )
