"""What goes into a forecast and what comes out, as plain data."""

from __future__ import annotations

import math
from dataclasses import KW_ONLY, asdict, astuple, dataclass, field
from typing import Any

from marin.basics.formatting import short_factor
from marin.basics.stored import FORMAT, from_plain, without_format
from marin.errors import MarinError
from marin.scaling.curves import Curve, interpolate

Z_90 = 1.645  # standard deviations to each end of a 90% interval
_POOR_BACKTEST = 0.02  # A backtest that misses by more is a caveat, even inside its interval.

DEFAULT_REVISION = 2  # of the default method. Every other method has only a first.
METHODS = {
    "default": "a scaling law with priors, anchored at the largest rungs",
    "fixed-floor": "L = floor + A C^-a, with the floor given",
    "free-floor": "L = E + A C^-a, with E fitted",
    "chinchilla": "L = E + A/N^a + B/D^b (free-floor below 6 runs)",
    "first": "the default method's first revision, which forecasts too high from dense sweeps",
}


@dataclass(frozen=True)
class Method:
    """How the ladder is fitted. Only "fixed-floor" takes a `floor`, and it needs one."""

    name: str = "default"  # how the ladder is fitted: default, first, fixed-floor, free-floor or chinchilla
    _: KW_ONLY
    floor: float | None = None  # the loss that fixed-floor takes for the lowest possible

    def __post_init__(self) -> None:
        if self.name not in METHODS:
            raise MarinError(f"{self.name!r} is not a forecasting method. Choose from {', '.join(METHODS)}.")
        if self.name == "fixed-floor" and not (self.floor is not None and 0 <= self.floor < math.inf):
            raise MarinError("The method fixed-floor needs a floor of 0 or more, such as --floor 1.5.")
        if self.name != "fixed-floor" and self.floor is not None:
            raise MarinError(f"The method {self.name} finds its own floor. Drop the floor, or use fixed-floor.")

    @property
    def is_standard(self) -> bool:
        """Whether it is one of the published methods, and not Marin's own."""
        return self.name not in ("default", "first")

    def __str__(self) -> str:
        return self.name if self.floor is None else f"{self.name} {self.floor:g}"


@dataclass(frozen=True)
class Target:
    """The run to forecast. `params` are those used per token, and `flops` are counted as the ladder counts them."""

    params: float
    tokens: float
    _: KW_ONLY
    flops: float | None = None

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value is not None and not 0 < value < math.inf:
                raise MarinError(f"The target's {name} must be a positive number, not {value}.")


@dataclass(frozen=True)
class Estimate:
    """A loss and its 90% interval."""

    loss: float
    low: float
    high: float


@dataclass(frozen=True)
class TaskEstimate:
    """An accuracy and its 90% interval. `at_chance` says that no rung did better than guessing."""

    accuracy: float
    low: float
    high: float
    at_chance: bool


@dataclass(frozen=True)
class Checkpoint(Estimate):
    progress: float


@dataclass(frozen=True)
class TrendPoint(Estimate):
    """The final loss of a run on the way from the ladder to the target."""

    flops: float


@dataclass(frozen=True)
class Rung:
    """A run of the ladder, and what the fit made of it."""

    curve: Curve
    final_loss: float | None  # completed from another rung's curve if it stopped early; None if too early
    off_trend: float | None  # if it is off trend, by what share its loss exceeds the other rungs' prediction
    fitted: bool


@dataclass(frozen=True)
class Backtest:
    """The largest rung, forecast from the smaller ones, at the last checkpoint that it reached."""

    run: str
    progress: float
    extrapolation: float
    forecast: Estimate
    loss: float

    @property
    def error(self) -> float:
        return forecast_error(self.forecast.loss, self.loss)

    @property
    def summary(self) -> str:
        where = "" if self.progress == 1 else f" at {self.progress:.0%}"
        return (
            f"The smaller rungs forecast {self.forecast.loss:.4f} for {self.run}{where}, from "
            f"{short_factor(self.extrapolation)} below. It reached {self.loss:.4f}: error {error_text(self.error)}."
        )


@dataclass(frozen=True)
class Fit:
    """A ladder that has been checked and backtested, and is ready for any target. Rungs are in order of FLOPs."""

    method: Method
    rungs: list[Rung]
    backtest: Backtest | None
    notes: list[str]
    revision: int = 1  # of the method. The first release recorded none.

    @property
    def method_text(self) -> str:
        outdated = self.method.name == "default" and self.revision < DEFAULT_REVISION
        return f"{self.method} (revision {self.revision})" if outdated else str(self.method)

    @property
    def caveats(self) -> list[str]:
        """The reasons to doubt a forecast from this ladder: a poor backtest, and the notes."""
        if not (test := self.backtest):
            return ["The ladder has too few rungs to backtest itself.", *self.notes]
        if abs(test.error) > _POOR_BACKTEST or not test.forecast.low <= test.loss <= test.forecast.high:
            return [f"The ladder's backtest is poor. {test.summary}", *self.notes]
        return list(self.notes)

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        if self.backtest:
            fields["backtest"]["error"] = self.backtest.error
        return {"format": FORMAT, **fields}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Fit:
        return from_plain(Fit, without_format(data, "This forecast"))


@dataclass(frozen=True)
class Forecast:
    """A target's forecast loss. `curve` has a point at every 5%, or none if the ladder has only final losses.

    `sets` has the final loss on each set that the rungs were scored on, and `tasks` the accuracy on each task.
    """

    final: Estimate
    curve: list[Checkpoint]
    target: Target
    extrapolation: float  # the target's FLOPs over the largest rung's
    trend: list[TrendPoint]
    fit: Fit
    sets: dict[str, Estimate] = field(default_factory=dict)
    tasks: dict[str, TaskEstimate] = field(default_factory=dict)

    def revises(self, earlier: Forecast) -> bool:
        """Whether it forecasts another final loss than `earlier`, beyond rounding, or by another method."""
        pairs = zip(astuple(self.final), astuple(earlier.final), strict=True)
        return self.fit.method != earlier.fit.method or not all(math.isclose(*pair, rel_tol=1e-7) for pair in pairs)

    def at(self, progress: float) -> Estimate:
        """The forecast between the points of its curve."""
        curve = self.curve or [Checkpoint(**asdict(self.final), progress=1)]
        lines = ([(point.progress, getattr(point, edge)) for point in curve] for edge in ("loss", "low", "high"))
        return Estimate(*(interpolate(line, progress) for line in lines))

    def to_json(self) -> dict[str, Any]:
        fields = asdict(self)
        del fields["fit"]
        return fields | self.fit.to_json()

    @staticmethod
    def from_json(data: dict[str, Any]) -> Forecast:
        return from_plain(Forecast, without_format(data, "This forecast") | {"fit": data})


def forecast_error(forecast: float, outcome: float) -> float:
    """The forecast's error as a share of the outcome. It is positive if the forecast loss was too high.

    Every page, command and file measures a miss with this, so that it has one sign and one size in all of them.
    """
    return forecast / outcome - 1


def error_text(error: float) -> str:
    return f"{error:+z.2%}"
