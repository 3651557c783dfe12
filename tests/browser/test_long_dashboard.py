"""The dashboard in headless Chromium, with the real trainer: inline, under Ray, in post-training, and on a bucket."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from marin import run_steps
from marin.cli import main
from marin.executor.store.storage import to_path
from marin.posttrain import read_rollouts
from marin.train import read_run
from tests.browser import trainee
from tests.browser.dashboard import LOSS, drag, lines, painted, peak, titles
from tests.browser.long_run import SPIKE_LOSS, made_up
from tests.browser.serving import serving
from tests.train.tiny import Tiny, write_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trainee")
    write_data(folder)
    tiny = Tiny(folder)
    run_steps([tiny.even.step, *(each.step for each in tiny.corpus.eval.values())], prefix=tiny.prefix)
    return tiny


@contextlib.contextmanager
def training(tiny, name, backend):
    """A driver, in a process of its own: the trainer needs an event loop, and Playwright has this one's."""
    arguments = [tiny.folder, name, "--prefix", tiny.prefix, "--backend", backend]
    command = [sys.executable, trainee.__file__, *map(str, arguments)]
    with subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[2])}) as driver:
        try:
            yield driver
        finally:
            driver.send_signal(signal.SIGINT)


def test_a_first_run_shows_at_once_and_is_dead_once_killed(tiny, tab):
    with serving(tiny.prefix) as site, training(tiny, "inline", "inline") as driver:
        tab.goto(site.url("overlay"))
        expect(tab.locator("#table")).to_contain_text("inline")
        expect(tab.locator(f"{LOSS} .mark-line path")).to_have_count(1)
        tab.goto(site.url("voyage"))
        expect(tab.locator(".figures")).to_contain_text("at this speed")
        driver.kill()
        driver.wait()
        expect(tab.locator("#heading")).to_contain_text("died without recording an end")
        expect(tab.locator("#heading")).not_to_contain_text("Time left")
        assert lines(tab)[0]["values"]
        for view in ("", "overlay"):
            assert "inline lost Its process died" in site.text(view)


def test_pages_follow_a_run_under_ray_and_keep_the_readers_settings(tiny, tab):
    with serving(tiny.prefix) as site, training(tiny, "on_ray", "ray"):
        tab.goto(site.url())
        expect(tab.locator(".figures").first).to_contain_text("on_ray, at")
        tab.get_by_role("link", name="Runs").click()
        tab.get_by_role("button", name="Tick none").click()
        box = tab.get_by_role("checkbox", name="on_ray")
        box.check()
        tab.get_by_label("Smoothing").fill("0.5")
        box.focus()
        before = lines(tab)[0]["values"]
        expect(tab.locator(f"{LOSS} .legend b")).not_to_have_text(tab.locator(f"{LOSS} .legend b").inner_text())
        assert lines(tab)[0]["values"] != before
        assert len(lines(tab)) == 2
        expect(box).to_be_focused()
        expect(tab.locator("#table input[name=run]:checked")).to_have_count(1)

        tab.locator(f"{LOSS} figure").click()
        tab.get_by_role("link", name="Open this update's batch").click()
        expect(tab.locator("#sources")).to_contain_text("prose")
        expect(tab.locator("#rows h3")).to_have_count(tiny.spec.batch)


def test_post_training_has_its_own_curves_and_batches(tiny, tab, capsys):
    with training(tiny, "tuned", "inline") as driver:
        assert driver.wait() == 0
    steps = trainee.tuned(tiny)
    with serving(tiny.prefix) as site:
        for step, leading in zip(steps, ["Held-out loss", "Reward"], strict=True):
            run = read_run(step.name, prefix=tiny.prefix)
            tab.goto(site.url("voyage", run=step.name))
            assert titles(tab)[0] == leading
            for name in run.metrics[0].figures:
                recorded = [row.figures[name] for row in run.metrics]
                assert lines(tab, f"[data-chart='train/{name}']")[0]["values"] == pytest.approx(recorded, rel=1e-5)
            for name in run.evaluations[0].figures:
                expect(tab.locator(f"[data-chart='held_out/{name}'] svg")).to_be_visible()

        assert main(["batch", "sft", "2", "--json", "--prefix", str(tiny.prefix)]) == 0
        rows = json.loads(capsys.readouterr().out)["sequences"]
        pieces = [piece for row in rows for chat in row["conversations"] for piece in chat["pieces"]]
        tab.goto(site.url("batch", name="sft", step=2))
        trained = tab.locator(".excerpt .trained").all_text_contents()
        assert trained == [piece["text"] for piece in pieces if piece["trained"]] != []
        tab.goto(site.url("batch", name="rl", step=1))
        kept = [each for each in read_rollouts("rl", prefix=tiny.prefix) if each.step == 1]
        expect(tab.locator(".excerpt .trained")).to_have_count(len(kept))
        assert f"Final loss {run.final_loss:.4f} rl" in site.text()
        for view in ("overlay", "voyage"):  # in a table of runs, a method's own loss says whose it is
            assert f"rl rl {run.final_loss:.4f}" in site.text(view)


def test_a_site_in_a_bucket_is_served_from_there_and_zooms(gcs_prefix, gcs_emulator, tab):
    store, out = f"{gcs_prefix}/store", f"{gcs_prefix}/site"
    run_steps([made_up("long", 20_000, spike=10_001)], prefix=store)
    assert main(["publish", out, "--prefix", store]) == 0
    tab.goto(f"{gcs_emulator}/{out.removeprefix('gs://')}/index.html")
    expect(tab.locator("#about")).to_contain_text("What this is")
    expect(tab.locator(".figures")).to_contain_text(f"{read_run('long', prefix=store).final_loss:.4f}")
    tab.get_by_role("link", name="Runs").click()
    tab.get_by_label("Log x").uncheck()
    painted(tab)
    drag(tab, 0.49, 0.51)
    assert peak(tab) == SPIKE_LOSS
    assert len(lines(tab)[0]["values"]) > 300  # more than the outline has there

    earlier = {file.name for file in to_path(out).glob("curves-*")}
    run_steps([made_up("short", 40)], prefix=f"{gcs_prefix}/other")
    assert main(["publish", out, "--prefix", f"{gcs_prefix}/other"]) == 0
    to_path(out).fs.invalidate_cache()
    assert len(earlier) == 4
    assert earlier.isdisjoint(file.name for file in to_path(out).glob("curves-*"))
