"""What each stage costs at two sizes ten times apart, and so what it would cost at the real run's size.

python benchmarks/full_size.py [pattern]

Each module of full_size_stages/ lists its `SCENARIOS`. The pattern chooses among them by `module.function`. The status
is 1 if a stage misses a target. Peak memory is read from /proc, so this needs Linux.
"""

import argparse
import compileall
import contextlib
import importlib
import multiprocessing
import os
import pkgutil
import re
import sys
import tempfile
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import full_size_stages
from full_size_stages import Cost, Meter, Scenario
from support.slow_bucket import BUCKET, slow_bucket

import marin

LARGEST_GROWTH = 1.3  # of any cost for each unit, from the small size to the large
LARGEST_OVERREAD = 2.0  # bytes moved over bytes needed
_TIMED_FROM_SECONDS = 0.05  # the growth of a shorter time is noise


def scenarios(pattern: str) -> Iterator[Scenario]:
    for module in pkgutil.iter_modules(full_size_stages.__path__):
        for scenario in importlib.import_module(f"full_size_stages.{module.name}").SCENARIOS:
            if re.search(pattern, f"{module.name}.{scenario.run.__name__}"):
                yield scenario


def measure(scenario: Scenario, size: int) -> list[Cost]:
    """In a new process and an empty store. This process serves the bucket's proxy, and tells the other its counts."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="marin-full-size-"))
        proxy = stack.enter_context(slow_bucket()) if scenario.on_bucket else None
        ours, theirs = multiprocessing.Pipe()
        arguments = scenario, size, folder, proxy and proxy.url, theirs
        process = multiprocessing.get_context("spawn").Process(target=_run, args=arguments)
        process.start()
        theirs.close()
        while (costs := ours.recv()) is None:
            ours.send((len(proxy.requests), sum(proxy.sizes)))
        process.join()
    return costs


def _run(scenario: Scenario, size: int, folder: str, emulator: str | None, parent: Connection) -> None:
    def bucket_traffic() -> tuple[int, int]:
        parent.send(None)
        return parent.recv()

    if emulator:
        os.environ["STORAGE_EMULATOR_HOST"] = os.environ["TENSORSTORE_GCS_HTTP_URL"] = emulator
    prefix = f"gs://{BUCKET}/store" if emulator else f"{folder}/store"
    meter = Meter(Path(folder), prefix, bucket_traffic if emulator else None)
    with open(os.devnull, "w") as nowhere, contextlib.redirect_stdout(nowhere):
        scenario.run(size, meter)
    parent.send(meter.costs)


def projected(small: Cost, large: Cost, figure: str) -> float:
    """On the line through both measurements, which leaves out what a stage pays only once."""
    low, high = getattr(small, figure), getattr(large, figure)
    real = large.real_at_once if figure == "memory" else large.real
    return high + max(high - low, 0) / (large.units - small.units) * max(real - large.units, 0)


def growth(small: Cost, large: Cost) -> float:
    """Of the cost for each unit that grows most."""
    floors = {"requests": 1, "bytes": 1, "seconds": _TIMED_FROM_SECONDS, "memory": 1}
    ratios = (getattr(large, figure) / max(getattr(small, figure), floor) for figure, floor in floors.items())
    return max(ratios) * small.units / large.units


def misses(small: Cost, large: Cost) -> Iterator[str]:
    if growth(small, large) > LARGEST_GROWTH:
        yield f"a cost for each unit grows {growth(small, large):.2f} times"
    for figure, limit in large.limits.items():
        if projected(small, large, figure) > limit:
            yield f"{figure} would be {_short(projected(small, large, figure))}, over {_short(limit)}"
    for cost in (small, large):
        if cost.needed_bytes and cost.bytes > LARGEST_OVERREAD * cost.needed_bytes:
            yield f"it moves {cost.bytes / cost.needed_bytes:.2f} times the bytes that it needs"


def row(small: Cost, large: Cost) -> list[str]:
    def figures(figure: str, spell: Callable[[float], str] = _short) -> str:
        values = getattr(small, figure), getattr(large, figure), projected(small, large, figure)
        return "{}, {} → {}".format(*map(spell, values))

    overread = f" ({large.bytes / large.needed_bytes:.2f} of the need)" if large.needed_bytes else ""
    return [
        large.stage,
        f"{_short(small.units)}, {_short(large.units)} → {_short(large.real)} {large.unit}",
        figures("requests"),
        figures("bytes") + overread,
        figures("seconds", _duration),
        figures("memory"),
        f"{growth(small, large):.2f}",
    ]


def _short(value: float) -> str:
    power = sum(value >= 999.5 * 1000**step for step in range(5))
    return f"{value / 1000**power:.3g}{' kMGTP'[power]}".strip()


def _duration(seconds: float) -> str:
    return f"{seconds:.2g}s" if seconds < 10 else f"{seconds:.0f}s" if seconds < 3600 else f"{seconds / 3600:,.0f}h"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="")
    if not (chosen := list(scenarios(parser.parse_args().pattern))):
        parser.error("No scenario matches the pattern. They are named in full_size_stages/, as finished_run is.")
    compileall.compile_dir(marin.__path__[0], quiet=1)  # as installing it would
    missed = []
    print("| Stage | Size | Requests | Bytes | CPU time | Peak memory | Growth |\n" + "|---" * 7 + "|")
    for scenario in chosen:
        for small, large in zip(measure(scenario, scenario.size), measure(scenario, 10 * scenario.size), strict=True):
            print(f"| {' | '.join(row(small, large))} |", flush=True)
            missed += [f"{large.stage}: {miss}." for miss in misses(small, large)]
    print("", *missed or ["Every target is met."], sep="\n")
    sys.exit(bool(missed))


if __name__ == "__main__":
    main()
