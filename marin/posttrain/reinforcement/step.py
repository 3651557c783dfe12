"""Reinforcement learning with group-relative advantages (Shao et al., 2024): the builder and its configs."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

from marin import Context, ExecutorStep, Input, MarinError, unhashed
from marin.basics.numeric import is_count, is_number
from marin.model import ModelConfig, Optimizer
from marin.model.optimizers.schedules import Schedule
from marin.posttrain.datasets import Prompts
from marin.posttrain.ready import chat_ready
from marin.posttrain.reinforcement.rewards import Match, Reward
from marin.posttrain.tokenizing import tokenized
from marin.train import Operation
from marin.train.models import ModelLike, model_of
from marin.train.tuning.spec import Lessons, Method, TuneConfig, TuneSpec
from marin.train.tuning.step import context_for, tuning_step

if TYPE_CHECKING:
    from upath import UPath

USUAL_MAX_TOKENS = 256
_MOST_SECONDS = 86_400  # that one call of a reward may be given
_COPIES_OF_LOGITS = 8  # while a token is drawn
_CACHED_TOKENS = 2**15  # on each device. Further rollouts wait until an earlier one has ended


@dataclass(frozen=True, kw_only=True)
class GroupRelative(Method):
    kind: str = "rl"
    group: int
    max_tokens: int
    beta: float

    columns: ClassVar = ("advantage", "sampled")  # "sampled" is the log-probability that the sampler gave a token

    @property
    def has_reference(self) -> bool:
        return True

    def objective(self, reference: Any) -> Any:
        from marin.posttrain.reinforcement.policy import PolicyObjective

        return PolicyObjective.of(reference, self.beta)

    def slots(self, run: TuneSpec, devices: int) -> int:
        """How many rollouts each device writes at once."""
        return max(1, min(run.batch // devices, _CACHED_TOKENS // run.model.context))

    def held_bytes(self, run: TuneSpec) -> int:
        """The sampler's cache and logits. Its copy of the weights fits where an update has its gradients."""
        shape = run.model
        if isinstance(shape, ModelConfig):
            keys = shape.local_kv_heads * shape.head_size
        else:
            head_size = shape.fields.get("head_dim") or shape.width // shape.counts.heads
            keys = (shape.fields.get("num_kv_heads") or shape.counts.heads) * head_size
        number = 4 if run.operation.kernels.compute_dtype == "float32" else 2
        each = 2 * shape.layers * shape.context * keys * number + _COPIES_OF_LOGITS * 4 * shape.vocab_size
        return self.slots(run, run.operation.devices) * each

    def trial_batches(self, run: TuneSpec) -> Any:
        from marin.posttrain.reinforcement.feed import trial_batches

        return trial_batches(run, self.slots(run, run.operation.devices), self.max_tokens)


@dataclass(frozen=True, kw_only=True)
class PromptLessons(Lessons):
    examples: Input
    reward: Reward
    max_tokens: int
    reward_timeout: float = unhashed(60.0)

    def longest(self) -> int:
        from marin.posttrain.examples import read_examples

        examples = read_examples(self.examples)
        prompt = max(split.lengths.max(initial=0) for split in (examples.train, examples.held_out))
        return int(prompt) + self.max_tokens

    def open(self, config: TuneConfig, ctx: Context, saved: UPath | None) -> Any:
        from marin.posttrain.reinforcement.feed import RolloutFeed, RolloutSettings

        method = config.method
        assert isinstance(method, GroupRelative)
        settings = RolloutSettings(
            examples=self.examples,
            reward=self.reward,
            reward_timeout=self.reward_timeout,
            group=method.group,
            max_tokens=method.max_tokens,
            longest=self.longest(),
            slots=functools.partial(method.slots, config),
        )
        return RolloutFeed(config, ctx, saved, settings)


def rl(
    name: str,
    model: ModelLike,
    prompts: Prompts,
    *,
    reward: Reward | str,
    steps: int,
    batch: int,
    group: int = 8,
    lr: float | None = None,
    beta: float = 0.0,
    max_tokens: int | None = None,
    context: int | None = None,
    reward_timeout: float = 60.0,
    optimizer: Optimizer | None = None,
    schedule: Schedule | None = None,
    seed: int = 0,
    operation: Operation | None = None,
    after: Iterable[ExecutorStep] = (),
) -> ExecutorStep:
    """A step that trains any model on its own answers to `prompts`. The step is a model itself.

    Each update samples `group` answers to each of `batch` prompts, and favours those with the higher rewards of their
    group. `reward(record, answer)` gives a number within `reward_timeout` seconds. "exact" and "numeric" compare the
    answer with the record's. `beta` weighs the KL divergence from `model`. A prompt must leave room in `context` for
    `max_tokens`. Without that, an answer may have 256, and a prompt must leave those or a quarter of the context.
    """
    ready = model_of(chat_ready(f"{name}/ready", model))
    context = context_for(name, ready, context)
    rules = {
        "batch": (batch, is_count(batch), "a whole number of prompts above 0"),
        "group": (group, is_count(group, 2), "2 or more, since an answer is judged against the others of its group"),
        "beta": (beta, is_number(beta) and 0 <= beta < 1e30, "a number, 0 or more"),
        "max_tokens": (
            max_tokens,
            max_tokens is None or (is_count(max_tokens) and max_tokens < context),
            f"a whole number below the context of {context:,} tokens, or raise context",
        ),
        "reward_timeout": (
            reward_timeout,
            is_number(reward_timeout) and 0.001 <= reward_timeout <= _MOST_SECONDS,
            f"a number of seconds from 0.001 to {_MOST_SECONDS:,}",
        ),
    }
    for setting, (value, holds, wanted) in rules.items():
        if not holds:
            raise MarinError(f"{name}: {setting} is {value!r}. Make it {wanted}.")
    if isinstance(operation, Operation) and batch * group % operation.devices:
        raise MarinError(
            f"{name}: batch times group is {batch * group:,} rollouts, which {operation.devices:,} devices cannot "
            "share evenly. Change either, or use fewer devices."
        )
    room = max_tokens or min(USUAL_MAX_TOKENS, -(-context // 4))
    max_tokens = max_tokens or min(USUAL_MAX_TOKENS, context - 1)
    lessons = PromptLessons(
        reward=_checked_reward(name, reward),
        examples=tokenized(f"{name}/data", prompts, ready, context - room, kind=Prompts),
        max_tokens=max_tokens,
        reward_timeout=reward_timeout,
    )
    return tuning_step(
        name,
        ready,
        GroupRelative(group=group, max_tokens=max_tokens, beta=beta),
        lessons,
        steps=steps,
        batch=batch * group,
        context=context,
        lr=lr,
        optimizer=optimizer,
        schedule=schedule,
        seed=seed,
        operation=operation,
        after=after,
    )


def _checked_reward(name: str, reward: Any) -> Reward:
    if isinstance(reward, str):
        return Match(reward)
    try:
        inspect.signature(reward).bind({}, "")
    except TypeError as error:
        raise MarinError(
            f'{name}: the reward cannot be called as reward(record, answer): {error}. Give such a function, "exact" '
            'or "numeric".'
        ) from None
    except ValueError:  # a compiled function need not state its arguments
        pass
    if inspect.iscoroutinefunction(reward):
        raise MarinError(f"{name}: the reward is an async function. Give a plain one that calls asyncio.run on it.")
    return reward
