"""A damaged, collected or rebuilt part of a store costs a page that part only, and never shows another's figures."""

import dataclasses
import io
import shutil
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from data_browser import store
from marin import ExecutorStep
from marin.train import Run
from marin.train.records.history import Evaluation, Metric, write_history
from tests.browser.outputs import launch, stored, writing
from tests.browser.serving import serving


@dataclasses.dataclass(frozen=True)
class Training:
    loss_file: str  # read outside the key, so that one key can give several results
    stop_step: int = 1


def train(config, ctx):
    loss = float(Path(config.loss_file).read_text())
    rows = {"evaluations": [Evaluation(1, 8, 1.0, loss, {"web": loss})], "metrics": [Metric(1, 8, loss, 1, 1, 0, 1)]}
    write_history(Run(10, 10, 60, 1, 8, **rows), ctx.output)


def trained(site, loss, **flags):
    file = Path(site.store.prefix).with_name("loss.txt")
    file.write_text(loss)
    step = ExecutorStep("run", train, Training(str(file)), facts={"active_params": 10, "tokens": 8}, retries=0)
    return launch(site, step, **flags)


def test_an_earlier_launch_keeps_its_own_run(site):
    ran, cached, rerun = trained(site, "3"), trained(site, "3"), trained(site, "2", rerun="run")
    for launch_id, loss in [(ran, 3), (cached, 3), (rerun, 2)]:
        assert f"Final loss {loss}.0000" in site.text("voyage", launch=launch_id)


def test_a_store_that_is_built_anew_under_the_server_is_read_anew(site):
    trained(site, "3")
    assert "Final loss 3.0000" in site.text("voyage")
    shutil.rmtree(site.store.prefix)
    trained(site, "2")
    assert "Final loss 2.0000" in site.text("voyage")


def test_a_failed_and_a_diverged_run_have_a_voyage(site):
    trained(site, "no number")
    assert "is not training: its state is failed" in site.text("voyage")
    trained(site, "nan")
    assert "Final loss nan" in site.text("voyage")


def test_a_damaged_record_of_a_run_is_named(site):
    trained(site, "3")
    Path(f"{site.store.current('run').result.url}.end.json").write_text("{")
    for view in ("voyage", "overlay"):
        assert "run cannot be read" in site.text(view)


def test_a_damaged_launch_hides_no_other(site):
    damaged, sound = launch(site, writing("a")), launch(site, writing("b"))
    Path(site.store.prefix, "_runs", f"{damaged}.json").write_text("{")
    store._launch.cache_clear()  # as in a server that starts now
    assert sound in site.html()
    assert "A launch is left out" in site.text()
    assert "It is new" in site.text("step", name="b", key=site.store.keys("b")[0])


def test_a_value_that_python_cannot_hold_leaves_the_file_to_download(site):
    file = io.BytesIO()
    pq.write_table(pa.table({"when": pa.array([2**62], pa.timestamp("ms"))}), file)
    assert "OverflowError" in site.text("files", path=stored(site, "a.parquet", file.getvalue()))


@pytest.mark.slow
def test_a_voyage_and_its_corpus_outlast_damaged_files(smoke, tmp_path):
    shutil.copytree(smoke.prefix, tmp_path / "store")
    with serving(tmp_path / "store") as site:
        Path(site.store.prefix, site.path("smoke/rung1/midtrain", "/metrics.jsonl")).write_text("{")
        Path(site.store.prefix, site.path("smoke/forecast", "/forecast.json")).unlink()
        Path(site.store.prefix, site.path("smoke/composition", "/composition.json")).write_text("")
        page = site.text("voyage")
        assert "Verdict at the end" in page
        assert "the run's own copy of the forecast" in page
        assert "smoke/rung1 cannot be read" in site.text("overlay")
        page = site.text("composition")
        assert "`marin verify` finds damage" in page
        assert "Weights and epochs" in page
        site.store.current("smoke/composition").mark_gone(1)
        assert "smoke/composition was collected" in site.text("composition")
