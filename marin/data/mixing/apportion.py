"""Turning a mixture's weights into a weight for each pool, within `max_epochs`, and accounting for the result."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from marin.data.mixing.schedule import Interleaving
from marin.data.selection import QUALITY_LEVELS, parse_selector, topic_and_quality
from marin.data.stored.shards import Json
from marin.errors import MarinError

type Pool = tuple[str, int]  # a source and a cell


@dataclass(frozen=True)
class Stock:
    """The tokens that each pool holds, and those that earlier phases drew from it."""

    available: Mapping[Pool, int]
    used: Mapping[Pool, int]

    def named_by(self, key: str) -> list[Pool]:
        """The pools that a mixture's key names, in the order of `available`."""
        selector, (sources, topic_count) = parse_selector(key), self._extent
        topics = selector.topics or range(1, topic_count + 1)
        levels = selector.quality or range(1, QUALITY_LEVELS + 1)
        cells = [(topic - 1) * QUALITY_LEVELS + level - 1 for topic in topics for level in levels]
        named = itertools.product([selector.source] if selector.source else sources, cells)
        return [pool for pool in named if pool in self.available]

    def select(self, key: str) -> list[Pool]:
        """Like `named_by`, for a key that must have some."""
        if not (pools := self.named_by(key)):
            raise MarinError(
                f"The mixture gives weight to {key!r}, but no document of that kind is left after curation. "
                "Remove the weight, or see `removed` in the stats.json of data/<source>/screen."
            )
        return pools

    @functools.cached_property
    def _extent(self) -> tuple[list[str], int]:
        """The sources, and the highest topic."""
        last_cell = max((cell for _, cell in self.available), default=0)
        return list(dict.fromkeys(source for source, _ in self.available)), topic_and_quality(last_cell)[0]


def weigh_pools(weights: Mapping[str, float], stock: Stock, tokens: int, epochs: float) -> dict[str, dict[Pool, float]]:
    """Share each weight among its pools by size. What would take a pool beyond `epochs` goes to the others."""
    groups = {key: stock.select(key) for key in weights}
    sizes = [np.array([stock.available[pool] for pool in pools], np.float64) for pools in groups.values()]
    used = [np.array([stock.used.get(pool, 0) for pool in pools]) for pools in groups.values()]
    room = [np.maximum(epochs * size - spent, 0) / tokens for size, spent in zip(sizes, used, strict=True)]
    if (total_room := sum(map(np.sum, room))) < 1:
        needed = (tokens + sum(map(np.sum, used))) / sum(map(np.sum, sizes)) / epochs
        raise MarinError(
            f"The phase needs {tokens:,} tokens, but within `max_epochs` its mixture has {total_room * tokens:,.0f}. "
            f"Add data, or multiply `max_epochs` by {math.ceil(needed * 10) / 10:g} or more."
        )
    shares = _fill(np.array(list(weights.values()), np.float64), np.array(list(map(np.sum, room))), 1.0)
    return {
        key: {
            pool: weight for pool, weight in zip(pools, _fill(size, limit, share).tolist(), strict=True) if weight > 0
        }
        for (key, pools), size, limit, share in zip(groups.items(), sizes, room, shares, strict=True)
    }


def _fill(weights: np.ndarray, limits: np.ndarray, total: float) -> np.ndarray:
    """Divide `total` in proportion to the weights, with no part above its limit."""
    full = np.zeros(len(weights), bool)
    while not full.all():
        # fsum, because NumPy's order of additions depends on the processor, and these weights decide the data order.
        parts = np.where(full, limits, weights * (total - math.fsum(limits[full])) / math.fsum(weights[~full]))
        if not (parts > limits).any():
            return parts
        full |= parts > limits
    return limits


def draw(groups: Sequence[Mapping[Pool, float]], first: int, sequences: int, context: int) -> dict[Pool, int]:
    """The tokens that each pool gives to these sequences, exactly as training will take them."""
    interleaving = Interleaving([list(group.values()) for group in groups if group])
    counts = interleaving.counts(first, first + sequences) * context
    return dict(zip((pool for group in groups for pool in group), counts.tolist(), strict=True))


def account(
    weights: Mapping[str, float], stock: Stock, drawn: Mapping[Pool, int], planned: Mapping[str, float]
) -> Json:
    """Tokens and epochs by requested weight, by source, by topic and by quality level."""
    total = sum(drawn.values())

    def row(name: object, pools: Sequence[Pool]) -> Json:
        available, tokens = sum(stock.available[pool] for pool in pools), sum(drawn.get(pool, 0) for pool in pools)
        earlier = sum(stock.used.get(pool, 0) for pool in pools)
        figures = {"epochs": tokens / available, "total_epochs": (tokens + earlier) / available}
        return {"name": name, "available": available, "tokens": tokens, "share": tokens / total, **figures}

    def rows(label: Callable[[Pool], str | int]) -> list[Json]:
        members = defaultdict(list)
        for pool in stock.available:
            members[label(pool)].append(pool)
        return [row(name, members[name]) for name in sorted(members)]

    by_weight, total_weight = [], sum(weights.values())
    for key, weight in weights.items():
        requested, figures = weight / total_weight, row(key, stock.select(key))
        capped = planned[key] < requested * (1 - 1e-9)
        by_weight.append({**figures, "requested": requested, "realised": figures["share"], "capped": capped})
    return {
        "tokens": total,
        "weights": by_weight,
        "sources": rows(lambda pool: pool[0]),
        "topics": rows(lambda pool: topic_and_quality(pool[1])[0]),
        "quality": rows(lambda pool: topic_and_quality(pool[1])[1]),
    }
