"""The steps that draw a swarm's mixtures, among those that the hero could train on."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from marin import Context, Input, MarinError
from marin.basics.formatting import first_few
from marin.basics.numeric import six_digits
from marin.basics.stored import from_plain, read_stored, write_stored
from marin.data.mixing.mixture import MixConfig, stock_of
from marin.data.stored.shards import write_json

WEIGHTS_FILE = "weights.json"

_ROOM_FILE = "room.json"
_LEAST_SEQUENCES = 2.01  # `mix` refuses a weight that comes to under two
_MARGIN = 0.9999  # of a cap, so that rounding never takes a weight beyond it
# The range of Dirichlet's concentration for an average key: from mixtures that all but drop some keys, which show what
# each is worth, to mixtures near the centre, where the best one usually is.
_CONCENTRATIONS = (0.5, 4.0)


@dataclass(frozen=True)
class RoomConfig:
    whole: MixConfig  # of the hero's phase, on all the data
    keys: tuple[str, ...]
    sequences: int  # in that phase of the shortest run


@dataclass(frozen=True)
class Room:
    """The hero's `tokens` in the phase, each key's tokens, and the largest and the least share that a key can have."""

    tokens: int
    sizes: dict[str, int]
    caps: dict[str, float]
    least: float

    def trainable(self, weights: Mapping[str, float]) -> dict[str, float]:
        """Shares like `weights`, within the caps, and without those that are too small to get a sequence."""
        import numpy as np

        from marin.scaling.mixtures.proposal import within

        wanted, low = np.array([weights[key] for key in self.caps], float), np.zeros(len(self.caps))
        high = np.array(list(self.caps.values()))
        while True:
            shares = within(wanted, low, high)
            smallest = np.where(high > 0, shares, 1).argmin()
            if shares[smallest] >= self.least:
                return {key: six_digits(share) for key, share in zip(self.caps, shares, strict=True) if share}
            if high.sum() - high[smallest] >= 1:
                high[smallest] = 0
            else:  # the others have no room for all of it
                low[smallest] = self.least


@dataclass(frozen=True)
class DrawConfig:
    room: Input
    seed: int
    number: int


def measure_room(config: RoomConfig, ctx: Context) -> None:
    stock, phase, least = stock_of(config.whole), config.whole, _LEAST_SEQUENCES / config.sequences
    sizes, caps = {}, {}
    for key in config.keys:
        pools = stock.named_by(key)
        spare = math.fsum(max(phase.epochs * stock.available[pool] - stock.used[pool], 0) for pool in pools)
        if (cap := min(1.0, six_digits(_MARGIN * spare / phase.tokens))) >= least:
            sizes[key], caps[key] = sum(stock.available[pool] for pool in pools), cap
    if empty := [key for key in config.keys if key not in caps]:
        ctx.warn(f"The search leaves out what has too little text for a run's sequences: {first_few(empty, 10)}.")
    if len(caps) < 2 or sum(caps.values()) <= 1:
        raise MarinError(
            f"There is no mixture to choose: within `max_epochs`, {len(caps)} of the search's weights have text, and "
            f"can give {sum(caps.values()):.0%} of the phase. Add data, raise `max_epochs`, or search over other keys."
        )
    write_stored(ctx.output / _ROOM_FILE, asdict(Room(phase.tokens, sizes, caps, least)))


def read_room(result: Input) -> Room:
    return from_plain(Room, read_stored(result.path / _ROOM_FILE))


def draw_weights(config: DrawConfig, ctx: Context) -> None:
    """The first proxy has proportional weights. The others' centre lies halfway from those to equal weights."""
    import numpy as np

    room = read_room(config.room)
    weights = np.array(list(room.sizes.values())) / sum(room.sizes.values())
    if config.number > 1:
        generator = np.random.default_rng([config.seed, config.number])
        concentration = math.exp(generator.uniform(*np.log(_CONCENTRATIONS)))
        weights = generator.dirichlet(concentration * (len(weights) * weights + 1) / 2)
    write_json(ctx.output / WEIGHTS_FILE, room.trainable(dict(zip(room.sizes, weights, strict=True))))
