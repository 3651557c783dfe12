"""Cooldowns, batch ramps and new phases from any model, really trained on the tiny run's compiled shapes."""

import dataclasses
import json

import numpy as np
import pytest
from safetensors.numpy import load_file

from marin import MarinError, Resources, run_steps
from marin.cli import main
from marin.data import load_data_file, mix, prepare
from marin.evaluate import evaluate, export, read_samples, read_scores, sample
from marin.executor import Store
from marin.model import AdamW
from marin.report.setup import describe_setup
from marin.scaling import Design, Size, ladder
from marin.train import (
    WSD,
    BatchRamp,
    Checkpoints,
    Cosine,
    average,
    checkpoint,
    cooldown,
    fork,
    midtrain,
    open_model,
    preflight,
    pretrain,
    read_run,
    train,
)
from marin.train.config import sequences_of
from marin.train.monitoring.monitor import Monitor
from marin.train.records.runs import training_record
from tests.model.open_folders import random_tensors, write_model

slow = pytest.mark.slow


def result(tiny, step, *others):
    return run_steps([step, *others], prefix=tiny.prefix, backend="inline")[step]


def command(tiny, capfd, *words):
    capfd.readouterr()
    assert main([*map(str, words), "--prefix", str(tiny.prefix), "--json"]) == 0
    return json.loads(capfd.readouterr().out)


def setup_of(tiny, name):
    return describe_setup(read_run(name, prefix=tiny.prefix), training_record(Store(tiny.prefix), name))


def tensors(folder):
    return {name: values for file in folder.glob("*.safetensors") for name, values in load_file(file).items()}


def interrupted_after(tiny, step, update, monkeypatch):
    """The step's history, when its first attempt dies after `update` and a second goes on from the last checkpoint."""
    stepped = Monitor.stepped
    with monkeypatch.context() as patch:
        patch.setattr(Monitor, "stepped", lambda self: 1 / 0 if self._run.step == update else stepped(self))
        with pytest.raises(MarinError, match="ZeroDivisionError"):
            result(tiny, step)
    history = read_run(result(tiny, step))
    assert Store(tiny.prefix).current(step.name).result.start.adopted
    return history


@pytest.fixture(scope="module")
def keeping(tiny):
    return tiny.operated(checkpoints=Checkpoints(keep_every=5))


@pytest.fixture(scope="module")
def trunk(tiny, keeping):
    return train("phases/trunk", dataclasses.replace(keeping, schedule=WSD(decay=0.5)), tiny.even, tiny.corpus.eval)


@pytest.fixture(scope="module")
def soup(trunk):
    return average("phases/soup", [checkpoint(trunk, 30), checkpoint(trunk, 35), trunk], weights=[1, 1, 2])


@slow
@pytest.mark.parametrize(("at", "share"), [(5, 1), (30, 0.525)])
def test_a_cooldown_goes_on_from_its_parents_rate_and_history_down_to_nothing(tiny, trunk, at, share, monkeypatch):
    parent = read_run(result(tiny, trunk))
    cooled = interrupted_after(tiny, cooldown(f"phases/cooled{at}", trunk, at=at, steps=10), at + 7, monkeypatch)
    assert cooled.metrics[:at] == parent.metrics[:at]
    assert cooled.metrics[at].loss == parent.metrics[at].loss, "it reads on where its parent was"
    rates = [row.lr for row in cooled.metrics[at - 1 :]]
    assert rates == pytest.approx(np.linspace(0.03 * share, 0, 11), abs=1e-7)
    assert (cooled.state, cooled.total_steps, cooled.total_tokens) == ("finished", at + 10, (at + 10) * 128)
    assert [(join.kind, join.step) for join in cooled.joins] == [("cooldown", at)]
    assert read_run(f"phases/cooled{at}", prefix=tiny.prefix) == cooled
    assert read_run("phases/trunk", prefix=tiny.prefix) == parent
    before, after = setup_of(tiny, f"phases/cooled{at}")["Learning rates"].split("; then ")
    assert "schedule WSD, decay 0.5" in before and "warmup" in before and "warmup" not in after
    assert after.startswith(f"from update {at + 1}, ") and f"a cooldown from {share} of that to nothing" in after


def test_a_cooldown_keeps_the_mixture_of_its_update_and_a_fork_of_it_keeps_cooling(tiny):
    first = pretrain("first", tiny.changed(schedule=Cosine()), tiny.even, tiny.corpus.eval)
    second = midtrain("second", first, tiny.mostly_code)
    assert cooldown("a", second, 32, 20).config == cooldown("a", first, 32, 20).config
    assert cooldown("a", second, 32, 20).config.legs[-1].mixture == tiny.even
    assert cooldown("a", second, 33, 20).config.legs[-1].mixture == tiny.mostly_code
    cooled = cooldown("a", first, 10, 20, mixture=tiny.mostly_code)
    assert cooled.config.legs[-1].mixture == tiny.mostly_code
    assert fork("b", cooled, 15).config.schedule == cooled.config.schedule
    assert cooldown("c", cooled, 20, 5).config.schedule.share == pytest.approx(cooled.config.schedule.share / 2, 1e-5)


@slow
def test_a_ramp_reads_every_sequence_once_and_resumes_in_either_batch(tiny, keeping, monkeypatch, capfd):
    spec = dataclasses.replace(keeping, batch_ramp=BatchRamp(start=4, share=0.3))
    whole = train("ramp/whole", spec, tiny.even, tiny.corpus.eval)
    history = read_run(result(tiny, whole))
    assert np.diff([0, *(row.tokens for row in history.metrics)]).tolist() == [64] * 12 + [128] * 28
    assert history.total_tokens == spec.total_tokens == whole.facts["tokens"] == 12 * 64 + 28 * 128
    assert [index for step in range(1, 41) for index in sequences_of(whole.config.legs, step)] == [*range(272)]
    assert [len(command(tiny, capfd, "batch", "ramp/whole", step)["sequences"]) for step in (12, 13)] == [4, 8]

    broken = interrupted_after(tiny, train("ramp/broken", spec, tiny.even, tiny.corpus.eval), 8, monkeypatch)
    assert broken.metrics == history.metrics
    assert read_run(result(tiny, fork("ramp/forked", whole, at=10))).metrics == history.metrics
    card = (result(tiny, export("ramp/export", whole)).path / "README.md").read_text()
    assert "| Larger batch | 13 to 40 | 8 x 16 | 3,584 |" in card
    for batch, words in ((4, "the batch grew no further"), (8, "batch 4 became 8")):
        held = export(f"ramp/export{batch}", fork(f"ramp/held{batch}", whole, at=10, batch=batch))
        assert f"forked after update 10: {words}." in (result(tiny, held).path / "README.md").read_text()


def test_a_ramp_doubles_and_later_steps_know_where_it_stands(tiny):
    spec = tiny.changed(batch=12, batch_ramp=BatchRamp(start=2, share=0.3))
    assert spec.batches == [(0, 2), (4, 4), (8, 8), (12, 12)]
    first = pretrain("first", spec, tiny.even, tiny.corpus.eval)
    second = midtrain("second", first, tiny.mostly_code)
    assert second.config.stages(32) == [(range(33, 41), 12)]
    assert second.config.total_tokens == spec.total_tokens
    assert first.config.kept_steps == {32}
    assert fork("a", second, at=5).config.stages(5) == [(range(6, 9), 4), (range(9, 13), 8), (range(13, 41), 12)]
    assert fork("a", second, at=5, batch=6).config.stages(5) == [(range(6, 41), 6)]
    assert cooldown("a", second, 8, 10).config.stages(8) == [(range(9, 19), 4)]


@slow
def test_preflight_checks_each_batch_of_a_ramp(tiny, monkeypatch):
    from marin.train.sizing import needs

    lowered = []
    monkeypatch.setattr(needs, "lower", lambda program, run, mesh: lowered.append(run.batch))
    preflight([train("a", tiny.changed(batch_ramp=BatchRamp(start=2)), tiny.even, tiny.corpus.eval)])
    assert sorted(lowered) == [2, 4, 8]


def test_what_cannot_be_trained_is_refused_when_it_is_declared(tiny, trunk, soup):
    def phase(start=trunk, **changes):
        spec = tiny.changed(model=dataclasses.replace(tiny.spec.model, **changes))
        return train("a", start=start, run=spec, mixture=tiny.even, eval_sets=tiny.corpus.eval)

    phase(context=64, window=32, rope_theta=1e6)
    four_gpus = dataclasses.replace(tiny.spec.operation, resources=Resources(gpu=4))
    ramped = train("b", tiny.changed(batch_ramp=BatchRamp(start=2, share=0.5)), tiny.even, tiny.corpus.eval)
    refusals = {
        "layers is 2 and not 3": lambda: phase(layers=3),
        "is not a model": lambda: phase(start=tiny.corpus.tokenizer),
        "no checkpoint 41": lambda: cooldown("a", trunk, 41, 5),
        "whole numbers above 0": lambda: cooldown("a", trunk, 10, 0),
        "mixture has the type ExecutorStep": lambda: cooldown("a", trunk, 10, 5, mixture=tiny.even.step),
        "mixture has the type dict": lambda: fork("a", trunk, 10, mixture={"code": 1}),
        "Make it an Operation": lambda: cooldown("a", trunk, 10, 5, operation=Resources(gpu=4)),
        "is not a training step": lambda: cooldown("a", soup, 10, 5),
        "Only a training step has checkpoints": lambda: export("a", soup, step=5),
        r"train\(start=\)": lambda: midtrain("a", trunk, tiny.even),
        "schedule of a cooldown": lambda: train("a", cooldown("c", trunk, 5, 5).config, tiny.even, tiny.corpus.eval),
        "batch_ramp.start is 8": lambda: tiny.changed(batch_ramp=BatchRamp(start=8)),
        "multiple of its 4 devices, below": lambda: tiny.changed(batch_ramp=BatchRamp(start=2), operation=four_gpus),
        "batch is 2": lambda: fork("a", ramped, at=5, operation=four_gpus),
        "below pretrain_share": lambda: tiny.changed(batch_ramp=BatchRamp(start=4, share=0.9)),
        "3 batch sizes an update": lambda: tiny.changed(batch_ramp=BatchRamp(start=1, share=0.01)),
        "list of 1 to": lambda: average("a", trunk),
        "above 0 for each": lambda: average("a", [trunk, soup], weights=[1]),
        "cannot be averaged: layers": lambda: average("a", [trunk, phase(start=None, layers=3)]),
    }
    for message, declare in refusals.items():
        with pytest.raises(MarinError, match=message):
            declare()


def test_a_design_gives_its_schedule_and_its_share_to_every_run(tiny):
    design = Design(rungs=(Size(128), Size(256)), hero=Size(512)).changed(schedule=WSD(), pretrain_share=1.0)
    assert {(run.schedule, run.pretrain_share) for run in (design.hero_run, *design.rung_runs)} == {(WSD(), 1)}
    assert design.demand("pretrain")["tokens"] == design.hero_run.total_tokens
    rungs = ladder("a", design.rung_runs, tiny.even, tiny.even, tiny.corpus.eval)
    assert [step.name for step in rungs.values()] == ["a/rung1/pretrain", "a/rung2/pretrain"]


@slow
def test_an_average_is_the_mean_and_may_be_made_of_exports(tiny, trunk, soup):
    exports = [export(f"phases/export{step}", trunk, step=step) for step in (30, 35, 40)]
    first, second, third = (tensors(result(tiny, step).path) for step in exports)
    mean = tensors(result(tiny, soup).path)
    assert mean.keys() == first.keys()
    for name, values in mean.items():
        np.testing.assert_array_equal(
            values, np.float32((np.float64(first[name]) + second[name]) / 4 + third[name] / 2)
        )
    again = average("phases/of_exports", exports, weights=[1, 1, 2])
    np.testing.assert_equal(tensors(result(tiny, again).path), mean)
    exported = result(tiny, export("phases/soup_export", soup)).path
    np.testing.assert_equal(tensors(exported), mean)
    assert "the mean of phases/trunk after update 30" in (exported / "README.md").read_text()


@slow
def test_a_new_phase_starts_from_the_same_weights_whatever_holds_them(tiny, trunk, keeping, monkeypatch, capfd):
    spec = dataclasses.replace(keeping, steps=20, optimizer=dataclasses.replace(keeping.optimizer, warmup=0.2))
    starts = {"run": trunk, "export": export("phases/export40", trunk), "mean": average("phases/one", [trunk, trunk])}
    steps = [train(f"next/{name}", spec, tiny.even, tiny.corpus.eval, start=start) for name, start in starts.items()]
    first, *others = [
        interrupted_after(tiny, steps[0], 8, monkeypatch),
        *(read_run(result(tiny, s)) for s in steps[1:]),
    ]
    assert others == [first, first]
    assert first.initial.losses == read_run(result(tiny, trunk)).evaluations[-1].losses
    assert [row.lr for row in first.metrics[:4]] == pytest.approx([0.0075, 0.015, 0.0225, 0.03])

    batches = [command(tiny, capfd, "batch", name, 1)["sequences"] for name in ("phases/trunk", "next/run")]
    assert batches[0] != batches[1], "it does not begin with its parent's first batch"
    assert train("third", spec, tiny.even, tiny.corpus.eval, start=steps[1]).config.phase == 2
    card = (result(tiny, export("next/card", steps[0])).path / "README.md").read_text()
    assert "| Started from | phases/trunk after update 40. Its own training is not counted here |" in card
    started_from = setup_of(tiny, "next/run")["Started from"]
    assert started_from.startswith("phases/trunk:") and "after update 40" in started_from
    assert "Started from" not in setup_of(tiny, "phases/trunk")


@slow
def test_whatever_takes_a_model_takes_them_all(tiny, trunk, soup, capfd):
    exported = export("phases/soup_export", soup)
    opened = open_model("phases/opened", str(result(tiny, exported).path))
    models = {"average": soup, "export": exported, "open": opened, "again": export("phases/again", opened)}
    scores = read_scores(result(tiny, evaluate("phases/scores", models | {"run": trunk}, tiny.corpus.eval)))
    assert len({scores[label].loss for label in models}) == 1
    assert scores["average"].loss != scores["run"].loss
    assert scores["average"].by_position == []

    steps = [sample(f"phases/said/{label}", model, prompts=["def"], max_tokens=8) for label, model in models.items()]
    (said,) = {read_samples(result(tiny, step))[0].completion for step in steps}
    for name in ("phases/soup", "phases/soup_export", "phases/opened"):
        assert command(tiny, capfd, "generate", name, "def", "--max_tokens", 8)["completion"] == said

    corpus = prepare(load_data_file(tiny.folder / "data.yaml"), topics=2, tokenizer=opened.tokenizer)
    text = mix("phases/opened/mix", corpus, tokens=4096, context=16)
    onward = train(
        "phases/onward", tiny.changed(model=opened.at_context(16), steps=20), text, corpus.eval, start=opened
    )
    began = read_run(run_steps([onward], prefix=tiny.folder / "elsewhere", backend="inline")[onward]).initial
    assert began.loss == pytest.approx(read_run(result(tiny, trunk)).final_loss, rel=0.05)


@slow
def test_open_models_are_averaged_and_exported_in_their_own_layout(tiny, tmp_path, capfd):
    drawn = [random_tensors("gpt2", seed=seed) for seed in (0, 1)]
    first, second = (open_model(f"gpt{n}", write_model(tmp_path / str(n), "gpt2", drawn[n])) for n in (0, 1))
    with pytest.raises(MarinError, match="have different tokens"):
        result(tiny, average("gpt/mean", [first, dataclasses.replace(second, tokenizer=tiny.corpus.tokenizer)]))
    mean = average("gpt/mean", [first, second])
    for name, values in tensors(result(tiny, export("gpt/export", mean)).path).items():
        name = name.removeprefix("transformer.")
        np.testing.assert_allclose(values, (drawn[0][name] + drawn[1][name]) / 2, atol=1e-7)
    said = [command(tiny, capfd, "generate", name, "a", "--max_tokens", 3) for name in ("gpt0", tmp_path / "0")]
    assert said[0] == said[1]
    longer = tiny.changed(model=first.at_context(128, max_seq_len=128), optimizer=AdamW(lr=1e-3))
    with pytest.raises(MarinError, match="weights for each position"):
        train("a", longer, tiny.even, tiny.corpus.eval, start=mean)
