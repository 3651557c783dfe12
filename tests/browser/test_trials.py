"""The pages of comparisons and sweeps, in headless Chromium."""

import html
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from marin import run_steps
from marin.cli import main
from marin.scaling import compare, read_comparison
from marin.scaling.trials import sweeps
from tests.browser.outputs import HOSTILE
from tests.browser.serving import serving
from tests.scaling.rehearsed import DESIGN, EVAL_SETS, MIXTURE, TARGET, rehearsed, seeds

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    runs = {lr: DESIGN.changed(lr=lr).rung_runs[0] for lr in (0.05, 0.1, 0.2, 0.9)}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sweeps, "whole_run", lambda *given, real=sweeps.whole_run: rehearsed(real(*given)))
        swept = sweeps.sweep("sweep", "lr", runs, MIXTURE, MIXTURE, EVAL_SETS)
    ladders = {"moe": seeds("moe"), "dense": seeds("dense", dense=True), HOSTILE: seeds("theta", 1, rope_theta=500.0)}
    prefix = tmp_path_factory.mktemp("trials")
    outcome = run_steps([compare("compare", ladders, target=TARGET), swept.step], prefix=prefix)
    with serving(prefix) as site:
        yield site, read_comparison(outcome["compare"])


def follow(tab, name, charts=0):
    with tab.expect_navigation():
        tab.locator("main").get_by_role("link", name=name, exact=True).first.click()
    expect(tab.locator(".chart svg")).to_have_count(charts)


def test_a_comparison_shows_its_figures_and_saves_its_chart(trials, tab):
    site, found = trials
    tab.set_viewport_size({"width": 360, "height": 740})
    tab.goto(site.url("experiment", launch=site.store.last_launch().id))
    follow(tab, "Comparison compare", charts=2)
    shown = [row.locator("th, td").all_inner_texts() for row in tab.locator("#variant-1 tbody tr").all()]
    assert shown == found.cells("dense")
    expect(tab.locator("#variant-2 h2")).to_have_text(f"{HOSTILE} against moe")
    assert tab.evaluate("[window.hacked, document.documentElement.scrollWidth]") == [None, 360]
    with tab.expect_download() as download:
        tab.get_by_role("link", name="Download worth as PDF").click()
    assert download.value.suggested_filename == "worth.pdf"
    assert Path(download.value.path()).read_bytes().startswith(b"%PDF")
    follow(tab, "Step and runs")
    follow(tab, "See the comparison", charts=2)


def test_a_published_sweep_marks_its_best_and_its_diverged_point(trials, tab, tmp_path):
    assert main(["publish", str(tmp_path), "--prefix", trials[0].store.prefix]) == 0
    assert [page.name for page in tmp_path.glob("*.html") if 'id="problem"' in page.read_text()] == []
    assert "dense against moe" in next(tmp_path.glob("comparison-*.html")).read_text()
    tab.goto((tmp_path / "index.html").as_uri())
    follow(tab, "Sweep sweep/best", charts=2)
    expect(tab.locator(".note")).to_contain_text("is the lowest that was tried")
    expect(tab.locator("#points tbody tr").first).to_contain_text("best")
    expect(tab.locator("#points tbody tr").last).to_contain_text("diverged at step")
    follow(tab, "0.9")
    expect(tab.locator("h1")).to_have_text("sweep/lr=0.9")


def test_a_diverged_run_is_marked_and_a_collected_one_leaves_the_sweep_standing(trials):
    site = trials[0]
    page = site.text("voyage", run="sweep/lr=0.9")
    assert "so it has no final loss" in page
    assert "Final loss" not in page
    assert "% diverged" in site.text("overlay", run="sweep/lr=0.9")
    batch = re.search('href="([^"]*)">Read that update', site.html("voyage", run="sweep/lr=0.9"))[1]
    assert "The run diverged at this update" in site.request(f"/{html.unescape(batch)}")[2]
    assert "no finished sweep named 'compare'" in site.text("sweep", 404, name="compare")
    site.store.current("sweep/lr=0.1").mark_gone(1)
    assert "Best lr 0.05" in site.text("sweep", name="sweep/best")
