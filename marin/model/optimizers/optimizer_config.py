"""Optimizers' settings: the base of the user's own, AdamW, and the recipe's with its rules."""

import dataclasses
import math
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Self

from marin.basics.numeric import six_digits
from marin.errors import MarinError
from marin.model.config import check_overrides
from marin.model.parts import require_comparable

_MAX_RATE = 0.05


@dataclass(frozen=True, kw_only=True)
class Optimizer:
    """Subclass it as a frozen dataclass, and define `build`. Marin clips the gradients and makes the schedule."""

    lr: float  # the peak rate
    warmup: float = 0.01  # as a share of the run
    final_ratio: float = 0.05  # the last rate as a share of the peak
    max_grad_norm: float | None = 1.0  # None: no clipping

    def __post_init__(self) -> None:
        if type(self).build is Optimizer.build and not isinstance(self, OptimizerConfig):
            raise MarinError(f"{type(self).__name__} has no method build(self, schedule, groups). Define it.")
        require_comparable(self)
        self._require_positive("lr")
        self._require_share("warmup")
        self._require("final_ratio", lambda ratio: 0 <= ratio <= 1, "between 0 and 1")
        if self.max_grad_norm is not None:
            wanted = "a finite number above 0, or None for no clipping"
            self._require("max_grad_norm", lambda norm: 0 < norm < math.inf, wanted)

    def build(self, schedule: Callable[[Any], Any], groups: dict[str, str]) -> Any:
        """An `optax.GradientTransformation` over a dictionary of weights, whose names are those of `groups`.

        `schedule(count)` is the learning rate after `count` updates. A group is "muonh", "adamh" or "adam".
        """
        raise NotImplementedError

    def for_run(self, *, tokens: int, batch_tokens: int, width: int) -> Self:
        """The settings for one run of a `Design`. Override it to make them follow the run's size."""
        return self

    def _require(self, name: str, holds: Callable[[float], bool], wanted: str) -> None:
        value = getattr(self, name)
        if isinstance(value, bool) or not isinstance(value, numbers.Real) or not holds(float(value)):
            raise MarinError(f"The optimizer's {name} is {value!r}. Make it {wanted}.")

    def _require_positive(self, *names: str) -> None:
        for name in names:
            self._require(name, lambda value: 0 < value < math.inf, "a finite number above 0")

    def _require_share(self, *names: str) -> None:
        for name in names:
            self._require(name, lambda value: 0 <= value < 1, "at least 0 and below 1")


@dataclass(frozen=True, kw_only=True)
class AdamW(Optimizer):
    """For any model. Matrices and the output head decay; embeddings, gains and biases do not."""

    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-8
    weight_decay: float = 0.1

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_positive("eps")
        self._require_share("beta1", "beta2")
        self._require("weight_decay", lambda decay: 0 <= decay < math.inf, "a finite number, 0 or more")

    def build(self, schedule: Callable[[Any], Any], groups: dict[str, str]) -> Any:
        import optax

        decays = {name: group != "adam" for name, group in groups.items()}
        return optax.adamw(schedule, self.beta1, self.beta2, self.eps, weight_decay=self.weight_decay, mask=decays)


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig(Optimizer):
    """The recipe's: MuonH for matrices, AdamH for the output head and Adam for the rest, on one schedule.

    `lr` is the peak rate of MuonH and AdamH: the step's size as a share of the weight's norm.
    """

    adam_lr: float
    beta1: float = 0.9
    beta2: float = 0.95
    eps: float = 1e-15
    momentum: float = 0.95
    newton_schulz_steps: int = 5

    def __post_init__(self) -> None:
        super().__post_init__()
        if type(self).build is not Optimizer.build:
            raise MarinError(f"{type(self).__name__}.build would not be used. Subclass Optimizer, not OptimizerConfig.")
        self._require_positive("adam_lr", "eps")
        self._require_share("beta1", "beta2", "momentum")
        self._require("newton_schulz_steps", lambda steps: steps >= 1 and steps.is_integer(), "1 or more, and whole")


def sized_optimizer(
    optimizer: Optimizer | None,
    *,
    tokens: int,
    batch_tokens: int,
    width: int,
    lr_scale: float = 1.0,
    overrides: Mapping[str, Any] | None = None,
) -> Optimizer:
    """A design's optimizer (None: the recipe's), with `overrides` of its fields, for one of the design's runs."""
    if optimizer is None:
        optimizer = recipe_optimizer(tokens, batch_tokens, width, **overrides or {})
    elif not isinstance(optimizer, Optimizer):
        raise MarinError(f"The optimizer is {optimizer!r}. Make it an instance of a subclass of marin.model.Optimizer.")
    elif overrides:
        check_overrides(type(optimizer), dict(overrides))
        optimizer = dataclasses.replace(optimizer, **overrides)
    sized = optimizer.for_run(tokens=tokens, batch_tokens=batch_tokens, width=width)
    if not isinstance(sized, Optimizer):
        raise MarinError(f"{type(optimizer).__name__}.for_run returned {sized!r}. Return the changed optimizer.")
    # Derived floats differ in their last bit between machines, and these are hashed.
    changes: dict[str, Any] = {
        field.name: six_digits(value)
        for field in dataclasses.fields(sized)
        if isinstance(value := getattr(sized, field.name), float) and value != getattr(optimizer, field.name, None)
    }
    for name in ("lr", "adam_lr") if isinstance(sized, OptimizerConfig) else ("lr",):
        changes[name] = six_digits(lr_scale * getattr(sized, name))
    return dataclasses.replace(sized, **changes)


def recipe_optimizer(tokens: float, batch_tokens: int, width: int, **overrides: Any) -> OptimizerConfig:
    """The recipe's settings for a run of `tokens` in all and `batch_tokens` a step.

    The Marin team fitted these power laws on widths 512 to 2048.
    """
    check_overrides(OptimizerConfig, overrides)
    for name, value in (("tokens", tokens), ("batch_tokens", batch_tokens), ("width", width)):
        if not 0 < value < math.inf:
            raise MarinError(f"The optimizer's rules need {name} above 0, and got {value!r}.")
    adam_lr = 0.087571 * tokens**-0.3461 * width**-0.3448 * math.sqrt(batch_tokens)
    recipe = {
        "lr": min(13 / 3 * adam_lr, _MAX_RATE),
        "adam_lr": min(adam_lr, _MAX_RATE),
        "beta2": min(max(0.999 ** (batch_tokens / 131_072), 0.95), 0.9999),
        "eps": 9.676e-18 * math.sqrt(tokens / batch_tokens),
    }
    rounded: dict[str, Any] = {name: six_digits(value) for name, value in recipe.items()}
    return OptimizerConfig(**rounded | overrides)
