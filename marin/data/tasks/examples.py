"""Choosing the solved examples that are shown before an item."""

import itertools
import random
from collections import defaultdict

from marin.data.tasks.items import Item
from marin.data.tasks.shapes import Draw
from marin.errors import MarinError

HARNESS_SEED = 1234  # lm-evaluation-harness's default for examples


class Examples:
    """Gives each item `shots` examples from `pool`, and never the item itself. Ask for the items in their order."""

    def __init__(self, pool: list[Item], draw: Draw, shots: int, seed: int, label: str) -> None:
        self._draw, self._shots, self._seed, self._label = draw, shots, seed, label
        if draw == "own" and shots:
            # One for each wording, so that a copy of an item cannot give its answer away.
            pool = list({_wording(item): item for item in sorted(pool, key=repr)}.values())
        self._pool = pool
        self._by_subject: dict[str, list[Item]] = defaultdict(list)
        for item in pool:
            self._by_subject[item.subject].append(item)
        self._harness_random = random.Random(HARNESS_SEED + seed)

    def before(self, item: Item) -> list[Item]:
        """The examples to show before an item. They are of its own subject, if that has enough."""
        if not self._shots:
            return []
        for pool in (self._by_subject[item.subject], self._pool):
            others = self._own_draw(item, pool) if self._draw == "own" else self._harness_draw(item, pool)
            if len(others) == self._shots:
                return others
        raise MarinError(
            f"`shots` is {self._shots}, but {self._label} has only {len(others)} other items to show before one. "
            "Lower it, or name a larger file as `examples`."
        )

    def _own_draw(self, item: Item, pool: list[Item]) -> list[Item]:
        """Marin's draw of examples.

        It depends on the seed, the item's text and the set of examples, but on no file's order.
        """
        wording = _wording(item)
        drawn = random.Random(f"{self._seed} {wording}").sample(pool, min(self._shots + 1, len(pool)))
        return [example for example in drawn if _wording(example) != wording][: self._shots]

    def _harness_draw(self, item: Item, pool: list[Item]) -> list[Item]:
        """The draw of lm-evaluation-harness.

        That can pick the item itself, which would give its answer away, so the first unused example then replaces it.
        """
        count = 0 if self._draw == "first" else min(self._shots + (self._draw == "spare"), len(pool))
        drawn = self._harness_random.sample(pool, count)
        candidates = itertools.chain(drawn, (example for example in pool if example not in drawn))
        return list(itertools.islice((example for example in candidates if example != item), self._shots))


def _wording(item: Item) -> str:
    return " ".join(f"{item.asked} {item.ending}".casefold().split())
