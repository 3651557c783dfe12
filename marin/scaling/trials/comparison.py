"""What a comparison of ladders found, as plain data and as text."""

from __future__ import annotations

import statistics
from dataclasses import dataclass

from marin.basics.formatting import printable, short_factor, short_flops, table, wrapped

BETTER, WORSE, WITHIN_NOISE, UNCERTAIN, NOISE_UNKNOWN = "better", "worse", "within noise", "uncertain", "noise unknown"
NATS, BITS_PER_BYTE = "nats a token", "bits per byte"
MOST_WORTH = 100  # a worth is clipped to this factor either way, since no ladder spans enough to tell more
HEADINGS = ("Rung", "Verdict", "Worth", "90% interval", "Loss difference", "Baseline", "Variant", "FLOPs")


@dataclass(frozen=True)
class Measured:
    """A figure and its 90% interval. Where the noise is unknown, it has none."""

    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class Seeds:
    """The final losses of one rung of one ladder, with the seed of each. `params`, `tokens` and `flops` are a run's."""

    params: float
    tokens: float
    flops: float
    seeds: list[int]
    losses: list[float]

    @property
    def loss(self) -> float:
        return statistics.fmean(self.losses)

    @property
    def spread(self) -> float | None:
        """The standard deviation over the seeds."""
        return statistics.stdev(self.losses) if len(self.losses) > 1 else None

    def __str__(self) -> str:
        return f"{self.loss:.4f}" + ("" if self.spread is None else f" \u00b1 {self.spread:.4f}")


@dataclass(frozen=True)
class Effect:
    """`difference` is the variant's loss less the baseline's.

    A `worth` of 1.2 says that the baseline needs 20% more compute than the variant to reach the variant's loss.
    """

    difference: Measured
    worth: Measured
    verdict: str


@dataclass(frozen=True)
class RungEffect(Effect):
    baseline: Seeds
    variant: Seeds


@dataclass(frozen=True)
class Variant:
    """How one ladder compares with the baseline.

    `ladder` is the mean over the rungs, `hero` is the effect at the target's FLOPs, and `noise` says in words how the
    noise was estimated.
    """

    rungs: dict[str, RungEffect]
    ladder: Effect
    hero: Effect
    noise: str


@dataclass(frozen=True)
class Comparison:
    """Every variant against the baseline.

    `hero_loss` is the baseline's forecast for the hero, and `extrapolation` is the hero's FLOPs over those of its
    largest rung. `unit` is that of every loss: bits per byte where the runs were scored on a common text.
    """

    baseline: str
    variants: dict[str, Variant]
    hero_flops: float
    hero_loss: float
    extrapolation: float
    notes: list[str]
    unit: str = NATS

    def cells(self, name: str) -> list[list[str]]:
        """A variant's rows under `HEADINGS`."""
        variant = self.variants[name]
        rows = [
            [label, *_cells(at), str(at.baseline), str(at.variant), f"{at.variant.flops / at.baseline.flops:.2f}x"]
            for label, at in variant.rungs.items()
        ]
        losses = (f"{loss:.4f}" for loss in (self.hero_loss, self.hero_loss + variant.hero.difference.value))
        return [
            *rows,
            ["ladder", *_cells(variant.ladder), "", "", ""],
            ["hero", *_cells(variant.hero), *losses, "1.00x"],
        ]

    @property
    def legend(self) -> str:
        scored = f"in {self.unit} of the baseline's held-out text. They are " * (self.unit != NATS)
        return (
            f"Losses are {scored}means over the seeds, \u00b1 their standard deviation. "
            "A worth of 1.2x: the baseline needs 20% more compute than the variant to reach the variant's loss, "
            "so a variant's extra FLOPs count against it. "
            f"The hero's row is a forecast for {short_flops(self.hero_flops)} FLOPs, "
            f"{short_factor(self.extrapolation)} the largest rung's."
        )

    def table(self) -> str:
        """The whole comparison as text for a terminal."""
        blocks = []
        for name, variant in self.variants.items():
            rows = table([HEADINGS, *([*map(printable, row)] for row in self.cells(name))], range(2, 8))
            blocks.append(f"{printable(name)} against {printable(self.baseline)}\n{rows}\n{wrapped(variant.noise)}")
        remarks = [self.legend, *(f"Warning: {note}" for note in self.notes)]
        return "\n\n".join([*blocks, "\n".join(map(wrapped, remarks))])


def times(worth: float) -> str:
    if not 1 / MOST_WORTH < worth < MOST_WORTH:
        return f">{MOST_WORTH}x" if worth > 1 else f"<{1 / MOST_WORTH}x"
    return f"{worth:.2f}x"


def _cells(effect: Effect) -> list[str]:
    low, high = effect.worth.low, effect.worth.high
    interval = "" if low is None or high is None else f"{times(low)} to {times(high)}"
    return [effect.verdict, times(effect.worth.value), interval, f"{effect.difference.value:+z.4f}"]
