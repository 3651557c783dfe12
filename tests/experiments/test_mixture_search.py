import dataclasses
import json
import shutil

import pytest

from marin.cli import main
from marin.data import read_mixture
from marin.evaluate import read_scores
from marin.executor import Store
from marin.report import read_report
from marin.train import read_run
from tests.experiments.voyage import imported

pytestmark = pytest.mark.slow

SEARCH = {"script": "mixture_search.py"}


@pytest.fixture(scope="module")
def searched(smoke, tmp_path_factory):
    """A copy of the smoke store after a search that favours two of the sets."""
    voyage = dataclasses.replace(smoke, prefix=tmp_path_factory.mktemp("search") / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    voyage.run_here("--scale", "smoke", "--runs", "10", "--objective", "{headers: 3, code: 1}", **SEARCH)
    return voyage.prefix


def plan(voyage, *flags):
    return {
        step["name"]: step for step in json.loads(voyage.run("--dry_run", "--json", *flags, **SEARCH).stdout)["steps"]
    }


def test_the_chosen_weights_reach_the_ladder_and_the_command_chooses_the_same(searched, capsys):
    chosen = read_report("smoke/mixture/report", prefix=searched)["weights"]
    assert chosen["headers"] > 0.3  # it is 14% of the corpus
    assert read_run("smoke/mixture/chosen/rung4", prefix=searched).state == "finished"
    mixed = read_mixture("smoke/mixture/chosen/mix/pretrain", prefix=searched)["sources"]
    assert {row["name"]: row["share"] for row in mixed} == pytest.approx(chosen, abs=0.01)

    table = Store(searched).current("smoke/mixture/swarm").result.content.path / "swarm.csv"
    capsys.readouterr()
    assert main(["mixture", str(table), "--objective", "headers=3,code", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["best"]["weights"] == pytest.approx(chosen, abs=0.001)


def test_the_verdict_weighs_the_objectives_sets_on_the_half_that_the_search_did_not_see(searched):
    store = Store(searched)
    halves = store.current("smoke/mixture/held_out").result.content.path
    scores = read_scores("smoke/mixture/compare/scores4", prefix=searched)["chosen, seed 0"].sets
    assert {name: score.bytes for name, score in scores.items()} == {
        name: json.loads((halves / "second" / name / "stats.json").read_text())["bytes"] for name in ("code", "headers")
    }
    seen = store.current("smoke/mixture/eval_tokens").attempts[-1].start.inputs.values()
    assert sum("first/" in json.dumps(each) for each in seen) == 4

    report = read_report("smoke/mixture/report", prefix=searched)
    variant = report["comparison"]["variants"]["chosen"]
    weighed = 0.75 * scores["headers"].bits_per_byte + 0.25 * scores["code"].bits_per_byte
    assert variant["rungs"]["rung4"]["variant"]["losses"] == [pytest.approx(weighed)]
    assert variant["ladder"]["worth"]["value"] > 1
    page = (store.current("smoke/mixture/report").result.content.path / "report.html").read_text()
    assert report["summary"] in page
    assert "that the search did not see" in page
    assert page.count("<svg") == 5


def test_for_midtraining_the_ladders_and_the_hero_keep_their_pretraining(smoke):
    steps = plan(smoke, "--scale", "smoke", "--phase", "midtrain", "--over", "cells", "--hero")
    assert [name for name, step in steps.items() if name.endswith("/pretrain") and step["state"] != "cached"] == [
        "smoke/mixture/base/pretrain"
    ]
    assert {"smoke/mixture/proxy24/midtrain", "smoke/mixture/chosen/hero/midtrain"} <= steps.keys()


def test_only_the_heros_own_midtraining_waits_for_the_forecast_on_the_chosen_weights():
    script = imported("mixture_search")
    *_, page, _ = script.build(script.Options(scale="smoke", phase="midtrain", hero=True))
    midtrained = page.config.hero.step
    assert [step.name for step in midtrained.after] == ["smoke/mixture/chosen/forecast"]
    assert [step.name for step in midtrained.config.start.step.after] == ["smoke/forecast"]


def test_at_full_scale_the_baseline_is_proportional_and_not_the_data_files_weights(smoke):
    steps = plan(smoke, "--scale", "full", "--hero")
    assert {"full/mixture/proportional/rung1/pretrain", "full/mixture/chosen/export"} <= steps.keys()
    assert not {"full/rung1/pretrain", "full/hero/pretrain"} & steps.keys()
