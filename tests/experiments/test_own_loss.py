import dataclasses
import json
import shutil

import pytest

from marin import run_steps
from marin.evaluate import export, load_export
from marin.train import read_run
from tests.experiments.test_own_model import to_run
from tests.experiments.voyage import EXPERIMENTS, imported

pytestmark = pytest.mark.slow

IDEAS = ("top_k", "multi_token", "sparse")


@pytest.fixture(scope="module")
def tried(smoke, tmp_path_factory):
    """A copy of the smoke store after the script has run."""
    voyage = dataclasses.replace(smoke, prefix=tmp_path_factory.mktemp("own_loss") / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    voyage.run_here("--scale", "smoke", script="own_loss.py")
    return voyage


def test_each_idea_learns_and_records_its_figures(tried):
    recipe = read_run("smoke/rung1", prefix=tried.prefix)
    top_k, multi_token, sparse = runs = [read_run(f"smoke/own/{idea}", prefix=tried.prefix) for idea in IDEAS]
    assert all(run.final_loss < run.evaluations[0].loss - 0.1 for run in runs)
    assert recipe.metrics[-1].figures == {}

    routing = top_k.metrics[-1]
    assert routing.expert_imbalance >= 1 and 0.9 < routing.figures["router/unevenness"] < 2
    layers = top_k.config["model.layers"]
    assert routing.figures["router/loss"] == pytest.approx(0.01 * layers * routing.figures["router/unevenness"], 1e-4)
    assert 0 < sparse.metrics[-1].figures["feed_forward/active"] < 1

    # The objective leaves the first weights and the meaning of the recorded loss alone, and its FLOPs count.
    first, last = multi_token.metrics[0], multi_token.metrics[-1]
    assert first.loss == pytest.approx(recipe.metrics[0].loss, rel=1e-5)
    assert last.figures["objective/second_token"] < first.figures["objective/second_token"] - 0.1
    assert multi_token.flops_per_token > recipe.flops_per_token and multi_token.params == recipe.params
    assert multi_token.config["objective"] == "MultiToken"


def test_an_export_needs_a_routers_class_and_not_an_objectives(tried):
    script = imported("own_loss")
    runs = script.runs_of(script.IDEAS, script.hero_535b.declare(script.hero_535b.Options(scale="smoke")))
    exports = {idea: export(f"export/{idea}", runs[idea]) for idea in ("top_k", "multi_token")}
    outcome = run_steps([*exports.values()], prefix=tried.prefix, backend="inline")
    load_export(outcome[exports["multi_token"]].path)
    load_export(outcome[exports["top_k"]].path, parts=[script.TopK])
    assert "own objective" in (outcome[exports["multi_token"]].path / "README.md").read_text()


def test_an_edit_reruns_the_runs_that_use_it_and_no_others(tried, tmp_path):
    script = shutil.copytree(EXPERIMENTS, tmp_path / "experiments") / "own_loss.py"
    edited = script.read_text().replace("head.ahead(2)", "head.ahead(3)").replace("softmax(scores)", "sigmoid(scores)")
    script.write_text(edited)
    assert to_run(tried, script) == {f"{idea}/{phase}" for idea in IDEAS[:2] for phase in ("pretrain", "midtrain")}


@pytest.mark.parametrize("scale", ["local", "gpu", "node", "full"])
def test_it_plans_at_every_scale_without_jax(smoke, scale):
    done = smoke.run("--scale", scale, "--dry_run", "--json", script="own_loss.py", python=("-X", "importtime"))
    assert {f"{scale}/own/{idea}/midtrain" for idea in IDEAS} < {s["name"] for s in json.loads(done.stdout)["steps"]}
    assert " jax\n" not in done.stderr
