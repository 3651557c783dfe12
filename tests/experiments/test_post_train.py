"""post_train.py: its generated problems, its whole course at `smoke`, and its plans for the larger scales."""

import dataclasses
import json
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from marin import MarinError, run_steps
from marin.data.tokens.chat import load_chat_template
from marin.evaluate import read_scores
from marin.posttrain import read_rollouts
from marin.report import read_report
from marin.train import pretrain, read_run
from marin.train.sizing.formula import fitted, footprint
from tests.data.tokens.chat_tokenizers import write_tokenizer
from tests.experiments.voyage import Voyage, imported
from tests.model.open_folders import write_model

# What XLA's GPU compiler gave as the peaks of sft, dpo and rl. `--preflight` asks it again, in minutes.
COMPILED_GB = {"gpu": (22.9, 22.8, 24.2), "node": (42.0, 42.0, 43.4), "full": (107.9, 107.2, 120.0)}


def test_no_stage_of_any_seed_sees_the_answer_to_a_held_out_problem(tmp_path):
    puzzles, seen, held_out = imported("puzzles"), set(), set()
    for seed in range(3):
        config = dataclasses.replace(imported("post_train").PLANS["local"].puzzles, seed=seed)
        puzzles.write_puzzles(config, SimpleNamespace(output=tmp_path))
        for name, field in (
            ("chats", "completion"),
            ("pairs", "chosen"),
            ("prompts", "answer"),
            ("held_out", "answer"),
        ):
            records = [json.loads(line) for line in (tmp_path / f"{name}.jsonl").read_text().splitlines()]
            assert len({record[field] for record in records}) == len(records) >= getattr(config, name)
            assert all(list(record[field]) == sorted(record["prompt"].removeprefix("sort:")) for record in records)
            assert all(record.get("rejected") != record[field] for record in records)
            (held_out if name == "held_out" else seen).update(record[field] for record in records)
    assert not seen & held_out


@pytest.mark.slow
def test_it_goes_on_from_the_cached_hero_to_a_report_and_a_model_that_chats(smoke, tmp_path, capfd):
    voyage = dataclasses.replace(smoke, prefix=tmp_path / "store")
    shutil.copytree(smoke.prefix, voyage.prefix)
    outcome = voyage.run_here("--scale", "smoke", script="post_train.py")
    printed = capfd.readouterr()
    done = [line.split()[1] for line in (printed.out + printed.err).splitlines() if line.startswith("done ")]
    assert {name.split("/")[1] for name in done} == {"post"}

    stages = read_report("smoke/post/report", prefix=voyage.prefix)["stages"]
    scores = read_scores("smoke/post/evaluate", prefix=voyage.prefix)
    assert [stage["name"] for stage in stages] == ["base", "sft", "dpo", "rl"]
    for stage in stages:
        tasks = scores[stage["name"]].tasks
        assert (stage["accuracy"], stage["sampled_accuracy"]) == (tasks["greedy"].accuracy, tasks["sampled"].accuracy)
        assert (tasks["greedy"].written.temperature, tasks["sampled"].written.temperature) == (0, 1)
    assert stages[1]["language_cost"] == scores["sft"].loss - scores["base"].loss != 0

    results = {step.name: outcome[step].path for step in outcome.steps if step.name.endswith(("report", "export"))}
    page, last = (
        (results["smoke/post/report"] / "report.html").read_text(),
        read_rollouts("smoke/post/rl", prefix=voyage.prefix)[-1],
    )
    assert last.prompt.replace("<", "&lt;").replace(">", "&gt;") in page
    assert load_chat_template(results["smoke/post/export"]) is not None
    assert "Language loss" in printed.out


def test_an_open_model_takes_the_heros_place(tmp_path):
    script = imported("post_train")
    write_tokenizer(write_model(tmp_path / "llama", "llama"))
    report, _ = script.build(script.Options(scale="smoke", model=str(tmp_path / "llama")))
    assert [run.label for run in report.config.runs] == ["sft", "dpo", "rl"]
    assert report.config.runs[0].run.step.config.open_weights.producer == "open/llama/fetch"
    with pytest.raises(MarinError, match="no hero to size"):
        script.build(script.Options(scale="smoke", model=str(tmp_path / "llama"), hero_flops=1e12))


@pytest.mark.parametrize("scale", ["gpu", "node", "full"])
def test_the_larger_scales_are_planned_offline_with_public_data(scale, tmp_path, capfd):
    Voyage(tmp_path, tmp_path).run_here("--scale", scale, "--dry_run", "--json", script="post_train.py")
    names = {step["name"] for step in json.loads(capfd.readouterr().out)["steps"]}
    assert {f"{scale}/post/{name}" for name in ("sft", "dpo", "rl", "rl/data/decontaminate/index", "report")} <= names
    assert f"{scale}/post/puzzles" not in names


@pytest.mark.slow
@pytest.mark.parametrize("scale", COMPILED_GB)
def test_every_stage_fits_by_a_formula_that_is_above_the_compilers_figure(scale):
    script = imported("post_train")
    report, _ = script.build(script.Options(scale=scale))
    for each, compiled in zip(report.config.runs[1:], COMPILED_GB[scale], strict=True):
        run = each.run.step.config
        sizes = footprint(run)
        assert compiled * 1e9 < sizes.peak(fitted(run, sizes=sizes)) < run.operation.usable_bytes, each.label


@pytest.mark.slow
def test_adafactor_learns_and_keeps_almost_no_state(tiny):
    adafactor, weights = imported("post_train").Adafactor(lr=0.01), {"matrix": np.zeros((256, 512), np.float32)}
    assert sum(leaf.size for leaf in jax.tree.leaves(adafactor.build(lambda count: 1.0, {}).init(weights))) < 1000
    step = pretrain("adafactor", tiny.changed(optimizer=adafactor), tiny.even, tiny.corpus.eval)
    run = read_run(run_steps([step], prefix=tiny.prefix, backend="inline")[step])
    assert run.evaluations[-1].loss < run.metrics[0].loss - 0.5
