import itertools
import json
import random
import re
import shutil
from pathlib import Path

import pytest

from data_browser import layout
from data_browser.charts import MOST_POINTS, lines_chart
from marin.executor.store.storage import storage_for
from marin.train import read_run
from tests.browser.outputs import launch, writing
from tests.browser.serving import serving


def states(site, launch_id, **query):
    page = site.html("experiment", launch=launch_id, **query)
    return dict(re.findall(r'data-step="([^"]*)" data-state="([^"]*)"', page))


def chain(first="1", fail=False):
    a = writing("data/a", {"n.txt": first})
    b = writing("data/b", {"m.txt": "2"}, reads=(a.output,), fail=fail, say="no luck")
    return writing("c", reads=(b.output,))


def test_each_launch_keeps_its_own_states(site):
    failed, mended = launch(site, chain(fail=True)), launch(site, chain())
    assert states(site, failed) == {"data/a": "done", "data/b": "failed", "c": "blocked"}
    assert states(site, mended) == {"data/a": "cached", "data/b": "done", "c": "done"}
    assert states(site, mended, q="DATA/", state="done") == {"data/b": "done"}
    assert "No step matches" in site.text("experiment", launch=mended, q="nothing")
    assert "no luck" in site.text("experiment", launch=failed)
    assert "A step that it needs has failed. data/b failed" in site.text("step", name="c", launch=failed)
    assert "1 earlier launch" in site.text()


def test_a_step_says_why_it_ran(site):
    launch(site, chain())
    assert "It is new" in site.text("step", name="data/a")
    launch(site, chain("3"))
    page = site.text("step", name="data/a")
    assert '"31" -> "33"' in page
    assert "changed n.txt" in page
    assert "Consumers data/b" in page
    page = site.text("step", name="data/b")
    assert "input data/a changed" in page
    assert "The files are identical" in page
    launch(site, chain("3"), rerun="^c$")
    assert "asked for with --rerun" in site.text("step", name="c")


def test_a_collected_output_says_so(site):
    launch_id = launch(site, chain())
    path = site.path("data/a", "/n.txt")
    assert states(site, launch_id)["data/a"] == "done"
    site.store.current("data/a").mark_gone(1)
    assert states(site, launch_id)["data/a"] == "collected"
    assert "collected by marin gc" in site.text("step", name="data/a")
    assert "This output was collected" in site.text("files", path=path)


def test_a_long_log_shows_its_end(site):
    launch(site, writing("loud", say="\x1b[31mline\n" * 20_000 + "the last word"))
    log = re.search('<pre class="log"[^>]*>(.*?)</pre>', site.html("step", name="loud"), re.DOTALL)[1]
    assert log.endswith("line\nline\nthe last word\n")
    assert len(log) < 100_000


def test_empty_and_mistaken_addresses_are_explained(site):
    for view, shown in [("voyage", "No voyage yet"), ("overlay", "No runs yet"), ("composition", "not been counted")]:
        assert shown in site.text(view)
    assert "It is empty" in site.text("files")
    assert "no launch 'x'" in site.text("experiment", 404, launch="x")
    assert "whole number" in site.text("files", 404, start="-1")
    assert "32 hex digits" in site.text("step", 404, name="a", key="b")
    assert "no record of ''" in site.text("step", 404)


@pytest.mark.slow
def test_the_voyage_before_the_hero_starts_and_after_its_forks(smoke, tmp_path):
    shutil.copytree(smoke.prefix, tmp_path / "store")
    with serving(tmp_path / "store") as site:
        store, run = site.store, read_run("smoke/hero", prefix=site.store.prefix)
        launched = store.last_launch()
        hero = launched.steps["smoke/hero/midtrain"]
        fork = hero | {"key": None, "parts": {"smoke/hero/pretrain": ["step-7"]}, "facts": hero["facts"] | {"flops": 1}}
        later = vars(launched) | {"format": 1, "id": "2999" + launched.id[4:]}
        later["steps"] = launched.steps | {"smoke/cooler": fork}
        Path(store.prefix, "_runs", f"{later['id']}.json").write_text(json.dumps(later))
        assert f"Fork 7 {7 / run.total_steps:.1%} smoke/cooler branches off" in site.text("voyage")
        assert "smoke/cooler has not started" in site.text("voyage", run="smoke/cooler")
        assert "did not start after a forecast" in site.text("voyage", run="smoke/rung1")

        store.current("smoke/rung1/midtrain").mark_gone(1)
        assert "smoke/rung1/midtrain was collected" in site.text("voyage", run="smoke/rung1")
        shutil.rmtree(f"{store.prefix}/smoke/hero")
        page = site.text("voyage")
        assert "smoke/hero has not started" in page
        assert f"Forecast loss {run.forecast['final']['loss']:.4f}" in page


@pytest.mark.parametrize("size", [1, 30, 1000])
def test_a_drawing_has_no_overlap_and_flows_one_way(size):
    rng = random.Random(size)
    graph = {f"s{i}": [f"s{rng.randrange(max(0, i - 20), i)}" for _ in range(min(i, 3))] for i in range(size)}
    reduced = layout.without_shortcuts(graph, set(graph))
    drawing = layout.draw(reduced)
    style, flow = drawing.style, 0 if drawing.style.tiles else 1
    assert all(drawing.corners[a][flow] < drawing.corners[b][flow] for b in graph for a in graph[b])
    assert all(0 <= x < drawing.width and 0 <= y < drawing.height for x, y in drawing.corners.values())
    spots = sorted((corner[flow], corner[1 - flow]) for corner in drawing.corners.values())
    assert all(b[0] - a[0] >= style.along or b[1] - a[1] >= style.across for a, b in itertools.pairwise(spots))


def test_edges_are_those_that_no_longer_path_implies():
    graph = {"a": [], "b": ["a"], "c": ["a", "b"], "d": ["a"], "e": ["a", "c", "d"]}
    assert layout.without_shortcuts(graph, set(graph)) == {"a": [], "b": ["a"], "c": ["b"], "d": ["a"], "e": ["d", "c"]}
    assert layout.without_shortcuts(graph, {"a", "b", "e"}) == {"a": [], "b": ["a"], "e": ["b"]}


def test_a_thinned_curve_keeps_its_spike():
    line = [(step, 9.0 if step == 54_321 else 3.0) for step in range(100_000)]
    rows = lines_chart({"loss": line}, "position", "Loss")["data"]["values"]
    assert len(rows) <= MOST_POINTS + 1
    assert {"series": "loss", "x": 54_321, "y": 9.0} in rows


@pytest.mark.slow
def test_a_voyage_and_its_tokens_are_read_from_a_bucket(smoke, gcs_prefix):
    bucket, root = storage_for(gcs_prefix), Path(smoke.prefix)
    wanted = ("_runs", "smoke/hero", "smoke/forecast", "data/code/sort", "data/code/tokenize", "data/corpus/tokenizer")
    files = [file for folder in wanted for file in (root / folder).rglob("*") if file.is_file()]
    bucket.map(lambda file: bucket.write(f"{gcs_prefix}/{file.relative_to(root)}", file.read_bytes()), files)
    with serving(gcs_prefix) as site:
        assert f"Final loss {read_run('smoke/hero', prefix=site.store.prefix).final_loss:.4f}" in site.text("voyage")
        assert "<|bos|>" in site.text("files", path=site.path("data/code/sort", ".parts/shard-000000"))
