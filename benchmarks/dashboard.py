"""How soon the dashboard draws a long run, zooms and smooths it, and whether its one spike survives each.

python benchmarks/dashboard.py [--updates 400000]

The peer is what a notebook would do: `read_run`, and then all the run's losses in one Vega-Lite chart.
"""

import argparse
import contextlib
import io
import json
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from playwright.sync_api import Page
from support.browsing import fetch, fresh_server, peak_bytes, seconds_for

from marin import run_steps
from marin.basics.formatting import table
from marin.train import read_run

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
from tests.browser.chromium import find_chromium, launched
from tests.browser.dashboard import LOSS, drag, painted, peak
from tests.browser.long_run import SPIKE_LOSS, made_up

_PEER = """async (rows) => {
    const axes = {x: {field: "step", type: "quantitative"}, y: {field: "loss", type: "quantitative"}};
    const spec = {width: 500, data: {values: JSON.parse(rows)}, mark: "line", encoding: axes};
    await vegaEmbed(document.querySelector("footer"), spec, {...EMBEDDING, mode: "vega-lite"});
    await new Promise(done => requestAnimationFrame(() => setTimeout(done)));
}"""


def peer_seconds(tab: Page, prefix: str) -> float:
    began = time.perf_counter()
    rows = [{"step": row.step, "loss": row.loss} for row in read_run("long", prefix=prefix).metrics]
    tab.evaluate(_PEER, json.dumps(rows))
    return time.perf_counter() - began


def timed(tab: Page, spike: int, action: Callable[[], object]) -> float:
    """The seconds until every chart is painted after an action."""
    seconds = seconds_for(lambda: (action(), painted(tab)))
    if peak(tab) != SPIKE_LOSS or not tab.locator(f"{LOSS} a.spike[href$='step={spike}']").count():
        raise SystemExit("The spike was lost.")
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--updates", type=int, default=400_000)
    updates = parser.parse_args().updates
    spike = updates // 2 + 1
    if not (executable := find_chromium()):
        raise SystemExit("Chromium is not on PATH. Install it, or set CHROMIUM to its path.")
    with tempfile.TemporaryDirectory() as prefix:
        with contextlib.redirect_stdout(io.StringIO()):
            run_steps([made_up("long", updates, spike)], prefix=prefix)
        with launched(executable) as browser, fresh_server(prefix) as (url, pid):
            fetch(f"{url}static/vega.js")  # which a server bundles once
            tab = browser.new_page(viewport={"width": 1240, "height": 1000})
            actions: dict[str, Callable[[], object]] = {
                "First visit, read from disk": lambda: tab.goto(f"{url}voyage"),
                "Second visit": lambda: tab.goto(f"{url}voyage"),
                "Smoothing": lambda: tab.get_by_label("Smoothing").fill("0.8"),
                "Another axis": lambda: tab.get_by_role("combobox", name="Axis").select_option("time"),
                "Zoom to 40%, from the outline": lambda: drag(tab, 0.3, 0.7),
                "Zoom to 8%, loading every update": lambda: drag(tab, 0.4, 0.6),
                "Zoom to 0.3%": lambda: drag(tab, 0.48, 0.52),
            }
            seconds = {name: timed(tab, spike, action) for name, action in actions.items()}
            charts, memory, peer = tab.locator(".curve").count(), peak_bytes(pid), peer_seconds(tab, prefix)
    rows = [[name, f"{each:.2f}", f"{each / peer:.2f}"] for name, each in seconds.items()]
    print(table([[f"{charts} charts of {updates:,} updates", "Seconds", "Ratio to the peer"], *rows], range(1, 3)))
    print(f"The peer took {peer:.2f} s for one chart. The server held {memory / 1e6:.0f} MB at most.")
    print("The spike was drawn at its full height in every view.")


if __name__ == "__main__":
    main()
