"""Learning-rate schedules: what share of the optimizer's peak rate each update of a run gets.

Every schedule rises in a straight line over the optimizer's `warmup`. Linear, WSD and Cosine end at its `final_ratio`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from marin.basics.numeric import is_number
from marin.errors import MarinError
from marin.model.optimizers.optimizer_config import Optimizer


@dataclass(frozen=True)
class Linear:
    """The recipe's schedule: a straight decay from the end of the warm-up to the end of the run."""


@dataclass(frozen=True)
class WSD:
    """Warm-up, stable, decay: the peak rate, and then a straight decay over the last `decay` of the run."""

    decay: float = 0.2

    def __post_init__(self) -> None:
        _require_share("WSD's decay", self.decay)


@dataclass(frozen=True)
class Cosine:
    """Half a cosine wave to the end of the run. It begins after the warm-up, or after the first `hold` of the run."""

    hold: float = 0.0

    def __post_init__(self) -> None:
        _require_share("Cosine's hold", self.hold)


@dataclass(frozen=True)
class Cooling:
    """The schedule of a `cooldown`: from the `share` of the peak that update `at` had, straight down to nothing."""

    at: int
    share: float


# A function is given the share of the run that is done once an update is made, and returns a share of the peak rate.
if TYPE_CHECKING:
    type Schedule = Linear | WSD | Cosine | Cooling | Callable[[float], float]
else:  # draccus decodes a `RunSpec` from its annotations, and knows neither `Callable` nor a `type` statement
    Schedule = Linear | WSD | Cosine | Cooling | Any


@dataclass(frozen=True)
class Course:
    """A schedule laid over a run. Every kind has this one form, so that they share a compiled training step."""

    steps: int
    warmup_steps: int
    decay_after: int  # updates
    height: float  # the share of the peak rate from which the decay starts
    depth: float  # by how much that share falls
    is_cosine: bool = False
    function: Callable[[float], float] | None = None  # it takes the place of the decay

    @classmethod
    def of(cls, schedule: Schedule, optimizer: Optimizer, steps: int) -> "Course":
        warmup, depth = max(1, round(optimizer.warmup * steps)), 1 - optimizer.final_ratio
        match schedule:
            case Linear():
                return cls(steps, warmup, warmup, 1, depth)
            case WSD(decay):
                return cls(steps, warmup, max(warmup, steps - max(decay > 0, round(decay * steps))), 1, depth)
            case Cosine(hold):
                return cls(steps, warmup, max(warmup, round(hold * steps)), 1, depth, is_cosine=True)
            case Cooling(at, share):
                return cls(steps, 1, at, share, share)
        return cls(steps, warmup, steps, 1, 0, function=schedule)

    @property
    def decay_steps(self) -> int:
        return max(1, self.steps - self.decay_after)

    def share(self, update: int) -> float:
        """The share of the peak rate that an update gets, counted from 1. `RunOptimizer.share` is its compiled twin."""
        decayed = min(1, max(0, (update - self.decay_after) / self.decay_steps))
        decayed = (1 - math.cos(math.pi * decayed)) / 2 if self.is_cosine else decayed
        share = min(update / self.warmup_steps, self.height - self.depth * decayed)
        return share * _share_from(self.function, update / self.steps) if self.function else share


def check_schedule(schedule: object) -> None:
    """Refuse what is no schedule. A function is tried at every 5% here, and at every update as training starts."""
    if isinstance(schedule, Linear | WSD | Cosine | Cooling):
        return
    if not callable(schedule) or isinstance(schedule, type):
        raise MarinError(
            f"The schedule is {schedule!r}. Make it Linear(), WSD(decay=0.2), Cosine(), "
            "or a function from the run's progress to a share of the peak rate."
        )
    for twentieth in range(1, 21):
        _share_from(schedule, twentieth / 20)


def _share_from(function: Callable[[float], float], progress: float) -> float:
    remedy = "It takes the run's progress, above 0 and up to 1, and returns a finite share of the peak rate, 0 or more."
    try:
        share = float(function(progress))
    except Exception as error:
        raise MarinError(f"The schedule's function fails at {progress:.6g} with {error!r}. {remedy}") from error
    if not 0 <= share < math.inf:
        raise MarinError(f"The schedule's function gives {share} at {progress:.6g}. {remedy}")
    return share


def _require_share(name: str, value: float) -> None:
    if not (is_number(value) and 0 <= value <= 1):
        raise MarinError(f"{name} is {value!r}. Make it a share of the run, from 0 to 1.")
