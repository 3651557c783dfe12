"""Supervised fine-tuning: the builder, and the two configs that make it a kind of post-training."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin import Context, ExecutorStep, Input
from marin.model import Optimizer
from marin.model.optimizers.schedules import Schedule
from marin.posttrain.datasets import Chats
from marin.posttrain.ready import chat_ready
from marin.posttrain.tokenizing import tokenized
from marin.train import Operation
from marin.train.models import ModelLike, model_of
from marin.train.tuning.spec import Lessons, Method, TuneConfig
from marin.train.tuning.step import context_for, tuning_step

if TYPE_CHECKING:
    from upath import UPath


@dataclass(frozen=True, kw_only=True)
class Supervised(Method):
    kind: str = "sft"

    def objective(self, reference: None) -> Any:
        from marin.posttrain.objectives import ChatObjective

        return ChatObjective()


@dataclass(frozen=True, kw_only=True)
class ChatLessons(Lessons):
    examples: Input

    def open(self, config: TuneConfig, ctx: Context, saved: UPath | None) -> Any:
        from marin.posttrain.feeds import ChatFeed

        return ChatFeed(self.examples, config, ctx)


def sft(
    name: str,
    model: ModelLike,
    chats: Chats,
    *,
    steps: int,
    batch: int,
    context: int | None = None,
    lr: float | None = None,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    seed: int = 0,
    eval_tokens: int | None = None,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains any model on the assistant's turns of `chats`. The step is a model itself.

    Each of the `steps` updates has `batch` rows of `context` tokens, packed with whole conversations. `lr` is the peak
    rate of AdamW. In its place, `optimizer` gives any other.
    """
    ready = model_of(chat_ready(f"{name}/ready", model))
    context = context_for(name, ready, context)
    return tuning_step(
        name,
        ready,
        Supervised(),
        ChatLessons(examples=tokenized(f"{name}/data", chats, ready, context, kind=Chats)),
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
