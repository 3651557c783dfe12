"""Coming back to a finished hero: a launch with nothing to do, the browser's pages, and the commands.

Shards, launches and updates all grow with the sources, in the real run's proportions.
"""

import contextlib
import subprocess
import sys
from pathlib import Path

from full_size_stages import LAUNCHES, SHARDS, SOURCES, UPDATES, Meter, Scenario

BENCHMARKS = Path(__file__).resolve().parents[1]


def finished_run(sources: int, meter: Meter) -> None:
    shards, launches, updates = (real * sources // SOURCES for real in (SHARDS, LAUNCHES, UPDATES))
    sizes = map(str, (sources, shards, launches, updates))
    subprocess.run([sys.executable, BENCHMARKS / "support/finished_store.py", meter.folder, *sizes], check=True)
    sys.path.insert(0, str(BENCHMARKS.parent / "experiments"))

    # Each stage imports what it uses while it is measured, as its command would.
    with meter.stage("A launch with nothing to do", shards, "shards", real=SHARDS, limits=dict(seconds=5, memory=5e8)):
        import hero_535b

        from marin import executor_main

        flags = ["--scale", "full", "--data", str(meter.folder / "data.yaml"), "--prefix", meter.prefix]
        with contextlib.redirect_stderr(sys.stdout):
            outcome = executor_main(hero_535b.build, argv=flags)
    assert set(outcome.states.values()) == {"cached"}
    del outcome

    with meter.stage("The browser's front page", launches, "launches", real=LAUNCHES):
        show(meter.prefix, "index")
    with meter.stage("The browser's page of a step", launches, "launches", real=LAUNCHES):
        show(meter.prefix, "step", name="data/s0/tokenize")
    with meter.stage("`marin track`", updates, "updates", real=UPDATES):
        from marin.cli import main

        assert main(["track", "full/hero", "--prefix", meter.prefix]) == 0
    with meter.stage("The browser's voyage", updates, "updates", real=UPDATES):
        assert b"On track" in show(meter.prefix, "voyage")
    with meter.stage("`marin ls`", shards, "shards", real=SHARDS):
        assert main(["ls", "--prefix", meter.prefix]) == 0
    # It must read every launch, and each lists the steps of every source.
    with meter.stage("`marin gc`", launches * sources, "sources in launches", real=LAUNCHES * SOURCES):
        assert main(["gc", "--prefix", meter.prefix]) == 0


def show(prefix: str, view: str, **query: str) -> bytes:
    from starlette.datastructures import QueryParams

    from data_browser.pages import render
    from data_browser.store import ConfinedStore
    from data_browser.visit import Audience, Visit

    status, page = render(view, Visit(ConfinedStore(prefix), QueryParams(query), Audience(), lambda view, _: view))
    assert status == 200
    return page


SCENARIOS = [Scenario(finished_run, 8)]
