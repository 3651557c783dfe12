"""What a fit minimises, and how large a swarm may be. A search checks both as it is declared, and the fit again."""

import math
from collections.abc import Collection, Mapping

from marin.basics.formatting import first_few, printable
from marin.basics.numeric import is_number
from marin.errors import MarinError

MOST_RUNS, MOST_SOURCES, MOST_SETS = 10_000, 500, 200

FEWEST_RUNS = 8  # with fewer, even a perfect ranking could be luck


def listed(names: Collection[str]) -> str:
    """Names from a user's table, for an error message."""
    return printable(first_few(list(names), 30))


def fewest_runs(sources: int) -> int:
    """The different mixtures that a fit needs: as many as a plane through their losses would, and one to check it."""
    return max(FEWEST_RUNS, sources + 1)


def objective_shares(objective: Mapping[str, float] | None, sets: Collection[str]) -> dict[str, float]:
    """The share of the objective that each set has, without those that have none. By default all have the same."""
    objective = dict.fromkeys(sets, 1.0) if objective is None else objective
    if not isinstance(objective, Mapping):
        raise MarinError(f"The objective is {objective!r}. Give each set's weight, as {{'wiki': 2, 'code': 1}}.")
    for name, weight in objective.items():
        if name not in sets:
            raise MarinError(f"The objective names {name!r}, but the sets are {listed(sets)}.")
        if not is_number(weight) or not 0 <= weight < math.inf:
            raise MarinError(f"The objective's weight of {name!r} is {weight!r}. Give a number that is 0 or more.")
    if not 0 < (total := sum(objective.values())) < math.inf:
        raise MarinError("The objective needs a set with a weight above 0, and weights that add up to a finite number.")
    return {name: objective[name] / total for name in sorted(objective) if objective[name]}
