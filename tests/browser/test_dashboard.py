"""The charts and the table of runs, in headless Chromium, on runs whose figures are made up."""

import dataclasses
import json
import re

import numpy as np
import pytest
from playwright.sync_api import expect

from data_browser import curves
from marin import ExecutorStep, run_steps
from marin.cli import main
from marin.train import read_run
from marin.train.records.columns import MetricColumns, read_columns
from marin.train.records.history import Metric, Run, read_history, write_history
from tests.browser.dashboard import LOSS, drag, lines, painted, peak, place, titles
from tests.browser.long_run import BATCH_TOKENS, PARAMS, SPIKE_LOSS, made_up
from tests.browser.outputs import HOSTILE, launch, writing
from tests.browser.serving import serving

UPDATES, SPIKE = 60_000, 30_001


@pytest.fixture(scope="module")
def long(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("long")
    run_steps([made_up("long", UPDATES, SPIKE)], prefix=prefix)
    with serving(prefix) as site:
        yield site


def ladder(lr=0.1):
    return [made_up(f"rung{number}", 40 * number, lr=lr * number) for number in (1, 2, 3)]


def set_axis(tab, axis):
    tab.get_by_role("combobox", name="Axis").select_option(axis)


def drawn_runs(tab):
    """Each line's colour by its run's title."""
    colors = [line["color"] for line in lines(tab)]
    return dict(zip(tab.locator(f"{LOSS} .legend > span > span").all_inner_texts(), colors, strict=True))


def listed(tab):
    return [text.strip() for text in tab.locator("#table tbody tr:visible th").all_inner_texts()]


@pytest.mark.slow
@pytest.mark.parametrize("is_published", [False, True])
def test_a_spike_of_one_update_shows_at_every_zoom_and_smoothing(long, tab, tmp_path, is_published):
    if is_published:
        assert main(["publish", str(tmp_path), "--prefix", long.store.prefix]) == 0
        assert 1 <= len(list(tmp_path.glob("batch-*"))) <= curves.MOST_PUBLISHED_SPIKES
    tab.goto((tmp_path / "voyage.html").as_uri() if is_published else long.url("voyage"))
    ring = tab.get_by_role("link", name=f"The batch behind the spike at update {SPIKE:,} of long")
    assert peak(tab) == SPIKE_LOSS
    assert len(lines(tab)[0]["values"]) < 600

    tab.get_by_label("Smoothing").fill("1")
    raw, mean = lines(tab)
    assert (max(raw["values"]), raw["opacity"] < mean["opacity"]) == (SPIKE_LOSS, True)
    assert np.std(np.diff(mean["values"][-50:])) < np.std(np.diff(raw["values"][-50:])) / 20
    for _ in range(3):
        drag(tab, 0.45, 0.55)
        assert peak(tab) == SPIKE_LOSS
        expect(ring).to_be_visible()

    shown = lines(tab)[0]["values"]  # about sixty updates, and so every one of them
    first = SPIKE - 1 - shown.index(SPIKE_LOSS)
    stored = read_run("long", prefix=long.store.prefix).metrics[first : first + len(shown)]
    assert len(shown) > 50
    assert shown == pytest.approx([row.loss for row in stored], rel=1e-5)
    set_axis(tab, "flops")
    tab.reload()
    assert lines(tab)[0]["values"] == shown
    assert len(lines(tab)) == 2
    tab.get_by_role("button", name="Reset zoom").click()
    assert lines(tab)[0]["values"][0] > 9


@pytest.mark.slow
def test_every_figure_has_a_chart_and_they_share_a_crosshair(long, tab):
    tab.goto(long.url("voyage", **{"from": 100, "to": 200}))
    assert titles(tab) == [
        *("Held-out loss", "Training loss", "Learning rate", "Gradient norm", "Expert imbalance", "Dropped tokens"),
        *("Throughput", "Utilisation", "Router/loss"),
    ]
    tab.mouse.move(*place(tab, 0.5))
    step = int(tab.locator(f"{LOSS} .readout p").first.inner_text().removeprefix("Update "))
    row = read_run("long", prefix=long.store.prefix).metrics[step - 1]
    assert abs(step - 150) <= 3
    assert float(tab.locator("[data-chart='train/grad_norm'] .legend b").inner_text()) == pytest.approx(
        row.grad_norm, rel=1e-4
    )
    offsets = tab.locator(".crosshair:visible").evaluate_all("all => all.map(each => each.offsetLeft)")
    assert (len(offsets), len(set(offsets))) == (9, 1)

    tab.locator(f"{LOSS} figure").focus()
    tab.keyboard.press("ArrowRight")
    link = tab.get_by_role("link", name="Open this update's batch")
    expect(link).to_have_attribute("href", re.compile(f"^batch.*step={step + 1}$"))
    tab.keyboard.press("+")
    painted(tab)
    assert 45 < len(lines(tab)[0]["values"]) < 58


@pytest.mark.slow
def test_a_tap_on_a_phone_leads_to_a_batch(long, chromium):
    with chromium.new_context(viewport={"width": 390, "height": 800}, has_touch=True) as phone:
        tab = phone.new_page()
        tab.goto(long.url("voyage"))
        painted(tab)
        tab.touchscreen.tap(*place(tab, 0.25))
        link = tab.get_by_role("link", name="Open this update's batch")
        assert int(link.get_attribute("href").rpartition("=")[2]) == pytest.approx(UPDATES / 4, rel=0.1)
        box = link.bounding_box()
        assert 0 <= box["x"] < box["x"] + box["width"] <= 390


def test_each_axis_places_the_updates(long):
    script = long.html("curves", name="long")
    axes = json.loads(script.partition(" = ")[2].rstrip(";\n"))["axes"]
    tokens = UPDATES * BATCH_TOKENS
    ends = {"steps": UPDATES, "tokens": tokens, "flops": 6 * PARAMS * tokens, "time": UPDATES / 2, "progress": 1}
    assert {name: places[-1] for name, (_, places) in axes.items()} == pytest.approx(ends)
    assert len(script) < 400_000
    assert "no axis 'moons'" in long.text("voyage", 404, x="moons")
    assert "no tile 99" in long.text("curves", 404, name="long", tile=99)
    assert "no attempt 7" in long.text("curves", 404, name="long", attempt=7)
    assert "no training step named 'short'" in long.text("batch", 404, name="short", step=1)
    assert "no update 0" in long.text("batch", 404, name="long")


@pytest.mark.parametrize("length", [1, 2000, 2001, 400_000])
def test_an_outline_keeps_both_ends_of_every_jump(length):
    values = np.ones(length)
    values[:: length // 7 or 1], values[length // 3] = 5, -5
    kept = curves.outline(np.arange(1, length + 1), values)
    assert set(np.flatnonzero(values != 1) + 1) | {length} <= set(kept["steps"])
    assert len(kept["steps"]) <= 2500


def test_columns_hold_what_rows_do(tmp_path):
    rows = [
        Metric(step, 10**13 * step, 3.0, 1, None, None, 0.1, {"a.b": 0.5} if step > 1 else {}) for step in (1, 2, 3)
    ]
    run = Run(1, 1, 6, 3, 3 * 10**13, metrics=rows)
    write_history(run, tmp_path)
    whole = read_columns(tmp_path)
    assert whole.metrics[-1] == read_history(tmp_path).metrics[-1]
    for name in ("step", "tokens", "loss", "dropped"):
        assert whole.column(name) == run.column(name)
    assert list(MetricColumns.of(rows[:1]) + rows[1:]) == list(whole.metrics)
    write_history(dataclasses.replace(run, metrics=[dataclasses.replace(rows[0], dropped=np.nan)]), tmp_path)
    assert read_columns(tmp_path).column("dropped") == [None]
    write_history(dataclasses.replace(run, metrics=[]), tmp_path)
    assert read_columns(tmp_path).step == 0


@pytest.mark.slow
def test_a_choice_of_runs_outlasts_another_axis_and_a_later_launch(site, tab):
    launch(site, *ladder())
    tab.goto(site.url("overlay"))
    colors, losses, untouched = drawn_runs(tab), lines(tab), tab.url
    assert len(set(colors.values())) == 3
    tab.get_by_role("checkbox", name="rung1").uncheck()
    set_axis(tab, "time")
    del colors["rung1"]
    assert drawn_runs(tab) == colors
    chosen, shared = lines(tab), tab.url

    launch(site, *ladder(lr=0.2))
    for url, before in [(untouched, losses), (shared, chosen)]:
        tab.goto(url)
        assert lines(tab) == before
    assert [title.partition(":")[::2] for title in drawn_runs(tab)] == [
        (step.name, site.store.entries(step.name)[0].key[:8]) for step in ladder()[1:]
    ]
    tab.get_by_role("button", name="Tick none").click()
    tab.reload()
    expect(tab.locator("#dashboard")).to_contain_text("Nothing to draw")
    tab.goto(site.url("overlay", run="rung1"))
    assert lines(tab)[0]["values"] != losses[0]["values"]


@pytest.mark.slow
def test_the_table_sorts_by_any_column_and_shows_only_settings_that_differ(site, tab):
    launch(site, *ladder(), made_up("rung10", 40, lr=0.05))
    tab.set_viewport_size({"width": 390, "height": 800})
    tab.goto(site.url("overlay"))
    assert tab.locator("th.setting").all_inner_texts() == ["lr"]
    loss = tab.locator("#table tbody td").first.bounding_box()
    assert loss["x"] + loss["width"] <= 390 == tab.evaluate("document.documentElement.scrollWidth")
    for column, order in [("lr", [10, 1, 2, 3]), ("lr", [3, 2, 1, 10]), ("Run", [1, 2, 3, 10])]:
        tab.get_by_role("button", name=re.compile(rf"^{column}\b")).click()
        assert listed(tab) == [f"rung{number}" for number in order]
    tab.get_by_role("button", name="Held-out loss").click()
    tab.get_by_role("checkbox", name="rung2").uncheck()
    tab.get_by_role("checkbox", name="Only the ticked").check()
    tab.reload()
    assert listed(tab) == ["rung3", "rung10", "rung1"]


@dataclasses.dataclass(frozen=True)
class Doomed:
    stop_step: int = 10
    note: str = HOSTILE
    hf_token: str = "a-secret"


def fail_at_once(config, ctx):
    raise FileNotFoundError("no such shard")


def test_a_run_that_fails_at_its_start_says_why_on_every_page(site, tmp_path):
    facts = {"active_params": 1, "tokens": 1}
    rung = ExecutorStep("rung", fail_at_once, Doomed(), facts=facts, retries=0)
    launch(site, made_up("sound", 40), dataclasses.replace(made_up("hero", 80), after=[rung]))
    for view, query in [("", {}), ("voyage", {}), ("voyage", {"run": "rung"}), ("overlay", {})]:
        page = site.text(view, **query)
        assert re.search("rung [^.]*failed.? It failed. FileNotFoundError: no such shard", page)
        assert "Try again" not in page
    assert HOSTILE not in site.html("overlay")

    assert main(["publish", str(tmp_path / "site"), "--prefix", site.store.prefix]) == 0
    pages = "".join(page.read_text() for page in (tmp_path / "site").glob("*.html"))
    assert "It failed." in (tmp_path / "site" / "index.html").read_text()
    assert [private for private in ("no such shard", "a-secret") if private in pages] == []


def test_the_voyage_stays_the_heros_after_a_launch_that_only_finds_a_rung(site):
    whole = launch(site, *ladder())
    partial = launch(site, *ladder(), run_only="rung1")
    assert "<h1>rung3</h1>" in site.html("voyage")
    assert re.findall(r'"voyage\?launch=([^"]*)', site.html()) == [whole, whole]
    assert "See the whole experiment's voyage" in site.text("voyage", launch=partial)
    changed = launch(site, *ladder(lr=0.2), run_only="rung1")
    assert "<h1>rung1</h1>" in site.html("voyage")  # this one is new

    launch(site, made_up("another", 40))
    for each, voyages in [(partial, [whole, partial]), (changed, [changed, changed])]:
        assert re.findall(r'"voyage\?launch=([^"]*)', site.html("experiment", launch=each)) == voyages


def test_the_front_page_gives_the_best_of_a_sweep(site):
    launch(site, *(made_up(f"lr={lr}", 40, lr=lr) for lr in (0.3, 0.1, 0.2)))
    loss = read_run("lr=0.1", prefix=site.store.prefix).final_loss
    assert f"Final loss {loss:.4f} lr=0.1, best of 3" in site.text()


def test_a_users_own_page_is_never_taken_for_a_report(site, tmp_path):
    launch(site, writing("mine", {"report.html": "private words", "report.json": "{}"}))
    assert "no finished report" in site.text("report", 404, name="mine")
    assert main(["publish", str(tmp_path / "site"), "--prefix", site.store.prefix]) == 0
    assert list((tmp_path / "site").glob("report-*")) == []
