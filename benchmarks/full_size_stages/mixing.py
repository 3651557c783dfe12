"""A mixture with a key for every pool."""

from full_size_stages import CELLS, SOURCES, Meter, Scenario
from marin.data import DataSpec, Source


def mixture_keys(sources: int, meter: Meter) -> None:
    names = [f"s{number}" for number in range(sources)]
    weights = {f"{name} topic={cell // 5 + 1} quality={cell % 5 + 1}": 1 for name in names for cell in range(CELLS)}
    with meter.stage("Check a mixture's keys", len(weights), "keys", real=SOURCES * CELLS):
        DataSpec({name: Source(f"{name}.jsonl") for name in names}, mixture={"pretrain": weights})


SCENARIOS = [Scenario(mixture_keys, 29)]
