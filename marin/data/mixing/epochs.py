"""How often a run really repeats its data.

A mix step plans for the `tokens` that it is told, but any run can take its plan, for any length. So a training step
checks its own length against `max_epochs` before the first update, and records its own account.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from marin import Input
from marin.data.mixing.apportion import Pool, Stock, account, draw
from marin.data.mixing.mixture import ACCOUNT, Mixture, pool_sizes, repetition_warnings
from marin.data.selection import topic_and_quality
from marin.data.stored.shards import Json, read_json
from marin.errors import MarinError

# A later phase is planned from the hero's exact draws, which differ from a rung's by a few sequences in each pool.
_SPARE_SEQUENCES = 4
_ROUNDING = 2e-5  # a phase's portion of the cap and a rung's share of the data both have six digits


@dataclass(frozen=True)
class Reading:
    """`updates` batches that a run takes from one mixture, from its sequence number `first` on."""

    mixture: Mixture
    first: int
    updates: int
    batch: int
    context: int
    capped: bool  # whether the mixture's `max_epochs` applies


class Epochs:
    """Counts the epochs of a run that draws on `share` of each pool. An epoch is one pass over that share."""

    def __init__(self, readings: Sequence[Reading], share: float) -> None:
        self._readings = readings
        self._share = share
        mixtures = {reading.mixture.plan.label: reading.mixture for reading in readings}
        self._plans = {label: _Plan(mixture) for label, mixture in mixtures.items()}

    def require_within_cap(self) -> None:
        epochs: dict[Pool, float] = defaultdict(float)
        for number, reading in enumerate(self._readings):
            plan = self._plan_of(reading)
            # A rung's phases end at whole updates, so one of them may be up to an update longer than its share.
            tokens = (reading.updates - (self._share < 1)) * reading.batch * reading.context
            held, excess = self._held(reading), {}
            for pool, weight in plan.shares.items():
                place = reading.mixture.place_of(pool)
                epochs[place] += tokens * weight / held[pool]
                excess[pool] = epochs[place] - bool(number) * _SPARE_SEQUENCES * reading.context / held[pool]
            worst, cap = max(excess, key=excess.__getitem__), plan.planned.get("max_epochs")
            if reading.capped and cap and excess[worst] > cap * (1 + _ROUNDING):
                raise MarinError(self._refusal(reading, worst, epochs[reading.mixture.place_of(worst)]))

    def accounts(self) -> Iterator[Json]:
        """An account like `read_mixture`'s for each mixture in turn.

        A fork that keeps the mixture adds to its account.
        """
        used: Counter[Pool] = Counter()
        for plan, readings in itertools.groupby(self._readings, self._plan_of):
            drawn: Counter[Pool] = Counter()
            for reading in readings:
                drawn.update(draw(plan.groups, reading.first, reading.updates * reading.batch, reading.context))
            requested = {row["name"]: row["requested"] for row in plan.planned.get("weights", ())}
            shares = {key: sum(group.values()) for key, group in zip(requested, plan.groups, strict=False)}
            held, place_of = self._held(reading), reading.mixture.place_of
            figures = account(requested, Stock(held, {pool: used[place_of(pool)] for pool in held}), drawn, shares)
            yield {"phase": plan.planned.get("phase", "pretrain"), **figures}
            used.update({place_of(pool): tokens for pool, tokens in drawn.items()})

    def warnings(self, last_account: Json) -> list[str]:
        """Warnings that uncapped data is repeated often, unless the mix step foresaw that and has warned already."""
        planned = self._plan_of(self._readings[-1]).planned
        if not planned or planned["max_epochs"] or planned["warnings"]:
            return []
        return repetition_warnings(last_account, planned["phase"])

    def _plan_of(self, reading: Reading) -> "_Plan":
        return self._plans[reading.mixture.plan.label]

    def _held(self, reading: Reading) -> dict[Pool, int]:
        """The tokens that the run keeps of each pool: whole windows, as `shuffled_windows` counts them."""
        return {
            pool: min(size, math.ceil(math.ceil(size / reading.context) * self._share) * reading.context)
            for pool, size in self._plan_of(reading).sizes.items()
        }

    def _refusal(self, reading: Reading, pool: Pool, epochs: float) -> str:
        planned, (topic, quality) = self._plan_of(reading).planned, topic_and_quality(pool[1])
        tokens = reading.updates * reading.batch * reading.context
        share = f" from {self._share:g} of the data" if self._share < 1 else ""
        return (
            f"The run would repeat `{pool[0]} topic={topic} quality={quality}` {epochs:,.3g} times, and `max_epochs` "
            f"is {planned['max_epochs']:g}. It takes {tokens:,} tokens{share} from {reading.mixture.plan.producer}, "
            f"which was planned for {planned['tokens']:,}. Give `mix` the run's own `tokens`, with `run_tokens` and "
            "`previous` if it has two phases; or shorten the run, add data, or raise `max_epochs`."
        )


class _Plan:
    """What a mix step decided. A plan that a step of the user's wrote has no account beside it, and so no cap."""

    def __init__(self, mixture: Mixture) -> None:
        groups = read_json(mixture.plan.path)["groups"]
        self.groups = [{(source, cell): weight for source, cell, weight in group} for group in groups]
        total = math.fsum(weight for group in self.groups for weight in group.values())
        self.shares = {pool: weight / total for group in self.groups for pool, weight in group.items()}
        self.sizes = pool_sizes(mixture.sources)
        self.planned = _account_beside(mixture.plan)


def _account_beside(plan: Input) -> Json:
    file = plan.path.parent / ACCOUNT
    return read_json(file) if file.exists() else {}
