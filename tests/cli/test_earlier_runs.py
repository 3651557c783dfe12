"""After a launch with other settings, the earlier results are still listed, and every reader takes their names."""

import json
from dataclasses import dataclass

import pytest

from marin import ExecutorStep, MarinError, executor_main
from marin.cli import main
from marin.cli.generate import _folder_named
from marin.executor import Store
from marin.executor.upkeep.catalog import find
from marin.executor.upkeep.garbage import preview
from marin.scaling import fit, forecast, read_forecast
from marin.train import read_run, read_runs
from tests.browser.serving import serving
from tests.experiments.voyage import imported
from tests.scaling.rehearsed import TARGET, ladder


@dataclass(frozen=True)
class Options:
    lr: float = 0.05
    label: str | None = None


def build(options: Options):
    return [forecast("moe/forecast", fit("moe/fit", ladder("moe", lr=options.lr)), TARGET)]


def launch(prefix, *flags):
    return executor_main(build, argv=["--prefix", str(prefix), "--backend", "inline", *flags])


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Launches at 0.01, at 0.05 (the baseline), at 0.1 with a label, and at 0.2 with another."""
    prefix = tmp_path_factory.mktemp("earlier")
    for flags in (["--lr", "0.01"], [], ["--lr", "0.1", "--label", "warm"], ["--lr", "0.2", "--label", "hot"]):
        launch(prefix, *flags)
    return prefix


@pytest.fixture
def marin(prefix, capsys):
    def run(*words):
        capsys.readouterr()
        assert main([*words, "--json", "--prefix", str(prefix)]) == 0
        printed = capsys.readouterr()
        return json.loads(printed.out), printed.err

    return run


def test_all_lists_every_result_once_by_a_name_that_reads_it(marin, prefix):
    rows, _ = marin("table", "rung1", "--all")
    assert [(row["optimizer.lr"], row["label"]) for row in rows] == [
        (0.01, None),
        (0.05, None),
        (0.1, "warm"),
        (0.2, "hot"),
    ]
    assert [row["run"] for row in rows] == [*(f"moe/rung1:{row['key']}" for row in rows[:3]), "moe/rung1"]
    for row in rows:
        name = f"moe/rung1:{row['key']}"
        assert read_run(name, prefix=prefix).final_loss == row["final_loss"]
        assert [run.final_loss for run in read_runs(name, prefix=prefix)] == [row["final_loss"]]
        assert marin("table", name)[0][0]["final_loss"] == row["final_loss"]
        assert marin("show", name)[0]["config"]["optimizer"]["lr"] == row["optimizer.lr"]
        assert [step["name"] for step in marin("ls", name)[0]] == ["moe/rung1/midtrain"]


def test_a_labelled_trial_stands_beside_its_baseline(marin):
    rows, note = marin("table", "(?:rung1)")
    assert [row["optimizer.lr"] for row in rows] == [0.05, 0.1, 0.2]
    assert "1 earlier result" in note


def test_a_ladder_is_of_one_launch(marin):
    for pattern, lr in {"rung": 0.2, "rung:warm": 0.1}.items():
        rows, _ = marin("table", pattern, "--ladder", "--columns", "run,optimizer.lr")
        assert {row["optimizer.lr"] for row in rows} == {lr} and len({row["run"] for row in rows}) == 4


def test_a_label_stands_for_a_key(marin, prefix):
    assert read_run("moe/rung2:warm", prefix=prefix).config["optimizer.lr"] == 0.1
    assert read_forecast("moe/forecast:warm", prefix=prefix) != read_forecast("moe/forecast", prefix=prefix)
    assert "0.1 -> 0.2" in str(marin("diff", "moe/rung1/pretrain:warm", "moe/rung1/pretrain:hot")[0]["causes"])
    for name, message in {"moe/rung1:cold": "no result of that label", "moe/fit:warm": "not a training run"}.items():
        with pytest.raises(MarinError, match=message):
            read_run(name, prefix=prefix)


def test_an_earlier_run_can_be_tracked(marin, prefix, tmp_path):
    assert main(["table", "rung[123]:warm", "--ladder", "-o", f"{tmp_path}/ladder.csv", "--prefix", str(prefix)]) == 0
    verdict, _ = marin("track", "moe/rung4:warm", "--ladder", f"{tmp_path}/ladder.csv")
    assert verdict["checkpoints"][-1]["loss"] == read_run("moe/rung4:warm", prefix=prefix).final_loss


def test_the_browser_takes_the_same_names(prefix):
    key = find(Store(prefix), "moe/rung1/midtrain:warm").key
    loss = f"{read_run('moe/rung1:warm', prefix=prefix).final_loss:.4f}"
    with serving(prefix) as site:
        for name in ("moe/rung1:warm", f"moe/rung1:{key[:6]}"):
            assert loss in site.text("voyage", run=name) and loss in site.text("overlay", run=name)
        assert key in site.html("step", name="moe/rung1/midtrain:warm")
        for name in ("moe/rung1:cold", "moe:warm", ":warm", "../moe/rung1:warm"):
            site.html("voyage", status=404, run=name)
            site.html("step", status=404, name=name)


def test_gc_keeps_the_baseline_beside_the_latest_trial(prefix):
    verdicts = [verdict for verdict in preview(Store(prefix), 0, []) if verdict.entry.name == "moe/rung1/midtrain"]
    kept = {each.entry.last.start.identity["config"]["optimizer"]["lr"] for each in verdicts if not each.through}
    assert kept == {0.05, 0.2}


@dataclass(frozen=True)
class FetchConfig:
    name: str


def write_nothing(config, ctx):
    (ctx.output / "config.json").write_text("{}")


def test_a_label_finds_an_open_model_by_the_name_that_it_was_declared_with(tmp_path):
    fetched = ExecutorStep("base/fetch", write_nothing, FetchConfig("a"))
    steps = [fetched, ExecutorStep("base/tokenizer", write_nothing, fetched.output)]

    def build(options: Options):
        return steps

    executor_main(build, argv=["--prefix", str(tmp_path), "--backend", "inline", "--label", "first"])
    assert _folder_named(Store(tmp_path), "base:first") == Store(tmp_path).current("base/fetch").result.url


def test_a_label_is_in_no_key(prefix):
    assert set(launch(prefix, "--label", "again", "--dry_run").states.values()) == {"cached"}


@pytest.mark.parametrize("label", ["two words", "a:b", "a/b", "x" * 65])
def test_the_hero_refuses_a_label_that_no_name_could_hold(label):
    with pytest.raises(MarinError, match="one word"):
        imported("hero_535b").Options(label=label)
