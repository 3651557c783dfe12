import json
import shutil
from pathlib import Path

import pytest

from marin.executor.store.storage import storage_for
from tests.experiments.voyage import Voyage, imported
from tests.train.tiny import write_data

SMOKE = ("--scale", "smoke")
RUNS = ["rung1", "rung2", "rung3", "rung4", "hero"]
# Active and total parameters, and GPUs, of the Marin team's runs.
PUBLISHED = [
    (60_555_264, 1_591_848_448, 64),
    (162_004_992, 3_980_116_480, 128),
    (481_296_384, 11_534_398_464, 384),
    (1_170_735_104, 27_742_902_528, 704),
    (22_762_487_808, 535_477_106_688, 704),
]


@pytest.fixture
def empty(tmp_path):
    return Voyage(tmp_path / "store", tmp_path)


@pytest.fixture
def copied(smoke, empty):
    shutil.copytree(smoke.prefix, empty.prefix)
    return empty


def report_of(voyage):
    return json.loads((Path(voyage.plan(*SMOKE)["smoke/report"]["path"]) / "report.json").read_text())


def pending(plan):
    return {name for name, step in plan.items() if step["state"] != "cached"}


def test_the_full_plan_is_the_published_one_and_needs_no_network(empty):
    plan = empty.plan("--scale", "full")
    for run, (active, total, gpus) in zip(RUNS, PUBLISHED, strict=True):
        facts = plan[f"full/{run}/pretrain"]["facts"]
        assert (facts["active_params"], facts["total_params"], facts["gpus"]) == (active, total, gpus)
    first, second = (plan[f"full/hero/{phase}"]["facts"] for phase in ("pretrain", "midtrain"))
    assert (first["tokens"], second["tokens"]) == pytest.approx((15e12, 3.75e12), rel=1e-5)
    assert first["flops"] + second["flops"] == pytest.approx(2.81e24, rel=2e-3)
    share = imported("scales").UTILISATION["full"]
    assert first["days"] + second["days"] == pytest.approx(2.81e24 / (704 * 2.5e15 * share) / 86400, rel=0.01)
    assert empty.outside_calls == []
    assert not empty.prefix.exists()


def test_every_scale_has_the_same_steps_and_a_hero_well_beyond_its_ladder(empty):
    stages = []
    for scale in ("smoke", "local", "gpu", "node"):
        plan = empty.plan("--scale", scale)
        stages.append({name.removeprefix(scale) for name in plan if name.startswith(scale)})
        flops = [plan[f"{scale}/{run}/pretrain"]["facts"]["flops"] for run in RUNS]
        assert flops == sorted(flops)
        assert flops[-1] >= (4 if scale == "smoke" else 8) * flops[-2]
    assert all(found == stages[0] for found in stages)


@pytest.mark.parametrize(
    ("flags", "flops"),
    [
        (["--hero_flops", "1e21"], 1e21),
        (["--hero_flops", "1e16"], 1e16),
        (["--hero-flops", "1e21", "--tokens_per_param", "30"], 1e21),
        (["--gpus", "64", "--days", "30"], 64 * 30 * 86400 * 989e12 * 0.241),
    ],
)
def test_a_budget_sizes_the_hero(empty, flags, flops):
    hero = [step["facts"]["flops"] for name, step in empty.plan(*flags).items() if "/hero/" in name]
    assert sum(hero) == pytest.approx(flops, rel=1e-3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scale", "huge"], "smoke, local, gpu, node, full"),
        (["--sead", "1"], "--seed"),
        (["--days", "3"], "--gpus with --days"),
        (["--data", "nowhere.yaml"], "nowhere.yaml"),
        (["--midtrain_mixture", "{poems: 1}"], "poems"),
        (["--seed", "9" * 5000], "at most 100"),
        (["--run_only", "a{99999999999999999999}"], "not a regular expression"),
        (["--lr_scale", "-1"], "above 0"),
        (["--eval_context", "17"], "reads at most 16 tokens"),
    ],
)
def test_a_mistake_is_refused_with_its_remedy(empty, flags, message):
    done = empty.launch(*flags)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert message in done.stderr
    assert not empty.prefix.exists()


def test_own_data_replaces_the_default_corpus(empty, tmp_path):
    write_data(tmp_path)
    plan = empty.plan(*SMOKE, "--data", tmp_path / "data.yaml")
    assert {name for name in plan if name.endswith("/read")} == {"data/prose/read", "data/code/read"}


def test_hello(empty):
    assert empty.run("--backend", "inline", script="hello.py").stdout.endswith("the 4\nladder 2\nhero 2\n")


@pytest.mark.slow
def test_a_laptop_says_what_the_full_run_is_missing(empty):
    done = empty.launch("--scale", "full")
    assert done.returncode == 2
    assert "GB200" in done.stderr
    assert not list(empty.prefix.glob("data/*"))


@pytest.mark.slow
def test_the_voyage_ends_in_an_honest_report(smoke):
    report = report_of(smoke)
    losses = [*report["rung_losses"], report["final_loss"]]
    assert len(losses) == 5
    assert losses == sorted(losses, reverse=True)
    assert report["forecast"]["low"] < report["forecast"]["loss"] < report["forecast"]["high"]
    assert smoke.outside_calls == []

    plan = smoke.plan(*SMOKE)
    hero = json.loads((Path(plan["smoke/hero/midtrain"]["path"]) / "run.json").read_text())
    assert report["final_loss"] == hero["evaluations"][-1]["loss"]
    assert report["forecast"]["loss"] == hero["forecast"]["final"]["loss"]
    assert report["evaluation"]["midtrain"]["macro"]["loss"] < report["evaluation"]["pretrain"]["macro"]["loss"]
    assert any(sample["completion"] for sample in report["completions"])
    printed = (smoke.notes / "smoke.txt").read_text()
    assert f"{report['final_loss']:.3f}"[:4] in printed
    assert "report.html" in printed


@pytest.mark.slow
def test_a_second_run_has_nothing_to_do_and_loads_no_training_stack(copied):
    assert pending(copied.plan(*SMOKE)) == set()
    done = copied.run(*SMOKE, python=["-X", "importtime"])
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines() if line.startswith("import time")}
    assert "marin.train" in imported
    assert not imported & {"jax", "levanter", "ray", "wandb", "scipy", "transformers", "numpy"}
    assert "report.html" in done.stdout


@pytest.mark.slow
def test_a_new_midtraining_mixture_reruns_no_tokenizing_and_no_pretraining(smoke):
    midtraining = {f"smoke/{run}/midtrain" for run in [*RUNS, "mix"]}
    following = {f"smoke/{name}" for name in ("fit", "forecast", "evaluate", "samples", "report", "export")}
    assert pending(smoke.plan(*SMOKE, "--midtrain_mixture", "{code: 1, manuals: 5}")) == midtraining | following


@pytest.mark.slow
def test_a_new_fit_retrains_nothing_and_does_not_replace_the_forecast_on_record(copied):
    before = report_of(copied)
    flags = (*SMOKE, "--fit.name", "fixed-floor", "--fit.floor", "1.5", "--backend", "inline")
    assert pending(copied.plan(*flags)) == {"smoke/fit", "smoke/forecast", "smoke/report"}
    copied.run(*flags)
    after = json.loads((Path(copied.plan(*flags)["smoke/report"]["path"]) / "report.json").read_text())
    assert after["forecast"] == before["forecast"]
    assert after["refit"]["loss"] != before["forecast"]["loss"]


@pytest.mark.slow
def test_a_bucket_gives_the_same_voyage(smoke, gcs_prefix, tmp_path):
    """Every kind of step runs there. The larger runs' results are copied in, as they would only repeat the first."""
    bucket, storage = Voyage(gcs_prefix, tmp_path), storage_for(gcs_prefix)
    copied = [f"smoke/rung{rung}/{phase}" for rung in (2, 3, 4) for phase in ("pretrain", "midtrain")]
    for file in (file for step in copied for file in (smoke.prefix / step).rglob("*") if file.is_file()):
        storage.write(f"{gcs_prefix}/{file.relative_to(smoke.prefix)}", file.read_bytes())
    steps = json.loads(bucket.run(*SMOKE, "--json").stdout)["steps"]
    assert [step["name"] for step in steps if step["state"] != "done"] == copied
    plan = bucket.plan(*SMOKE)
    assert pending(plan) == set()
    report = json.loads(storage.read(plan["smoke/report"]["path"] + "/report.json"))
    on_disk = report_of(smoke)
    assert report["rung_losses"] == pytest.approx(on_disk["rung_losses"], rel=1e-6)
    assert report["final_loss"] == pytest.approx(on_disk["final_loss"], rel=1e-6)
    assert bucket.outside_calls == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "scale",
    [
        pytest.param("full", marks=pytest.mark.compiler),  # by the formula, beside the tests that ask the compiler
        *(pytest.param(scale, marks=pytest.mark.optional) for scale in ("smoke", "local", "gpu", "node")),
    ],
)
def test_preflight_passes_and_runs_nothing(empty, scale):
    printed = empty.run("--scale", scale, "--preflight").stdout
    assert all(f"{scale}/{run}/{phase}" in printed for run in RUNS for phase in ("pretrain", "midtrain"))
    assert "none is too large for its card" in printed
    assert not empty.prefix.exists()
