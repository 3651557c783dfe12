"""A store of the second release opens whole and stays cached. If this fails, mend the code or add a migration.

The figures are as that release read them. Those that are worked out again may differ in their last digits.
"""

import json
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest

from marin import run_steps
from marin.cli import main
from marin.data import read_epochs, read_stats, read_tokenizer
from marin.evaluate import export, load_export, read_answers, read_scores
from marin.executor import Store
from marin.posttrain import read_rollouts
from marin.posttrain.reference import read_reference
from marin.report import read_report, stage_table
from marin.scaling import read_comparison, read_forecast, read_mixture_fit
from marin.train import Join, Speed, fork, read_run, train
from tests.browser.serving import serving
from tests.compatibility import release_2
from tests.compatibility.routes import SAMPLE

FINAL_LOSSES = {
    "toy/base": 3.0741515215705424,
    "toy/cooled": 3.8780187849904975,
    "toy/phase": 2.3955545201021082,
    "toy/own": 4.037611956689872,
    "toy/sft": 4.124045103788376,
    "toy/dpo": 0.5798184207945551,
    "toy/rl": 3.5931502282619476,
}
LOSS_OF_THE_MEAN, CHOSEN_WEIGHT = 3.2041531618903667, 0.699185562496
LOGITS = {"toy/ready": [-3.3125, 0.6329, -3.7139], "toy/export": [-3.5319, 0.4853, -3.9409]}


def unpacked(folder):
    with tarfile.open(SAMPLE) as archive:
        archive.extractall(folder, filter="tar")
    return folder


@pytest.fixture(scope="module")
def lab(tmp_path_factory):
    return unpacked(tmp_path_factory.mktemp("lab"))


@pytest.fixture
def steps(lab, monkeypatch):
    """The script's steps, for a test that only reads. The store is in the current folder, where readers look."""
    monkeypatch.chdir(lab)
    return release_2.voyage(lab)


@pytest.fixture
def own_steps(tmp_path, monkeypatch):
    """The same, with a store of the test's own."""
    monkeypatch.chdir(unpacked(tmp_path))
    return release_2.voyage(tmp_path)


def losses(run):
    return [row.loss for row in (*run.metrics, *run.evaluations)]


def test_every_result_stays_cached_and_sound(steps):
    outcome = run_steps([*steps.values(), release_2.joining("done")], dry_run=True)
    assert [name for name, state in outcome.states.items() if state != "cached"] == ["toy/stopped"]
    assert outcome.reasons["toy/stopped"].endswith("resumes from 1 part")
    assert set(Store().names()) - set(outcome.states) == {"own/failed"}
    assert main(["verify"]) == 0


def test_every_record_opens(steps, capsys):
    *_, failed, labelled = Store().launches()
    assert "own/done/missing" in failed.steps["own/unstarted"]["error"]
    assert (failed.label, labelled.label) == (None, "second")
    assert read_run("toy/base:second").final_loss == FINAL_LOSSES["toy/base"]
    for name in [*steps, "own/done", "own/failed"]:
        assert main(["show", name, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["name"] == name
    for command in (["ls", "--all"], ["gc"], ["lineage", "toy/export"], ["table"], ["batch", "toy/phase", "3"]):
        assert main(command) == 0


def test_an_unfinished_run_keeps_the_files_that_its_pinned_source_had(own_steps):
    Path("notes/3.txt").write_text(", latecomer")
    step = release_2.joining("failed")
    assert (run_steps([step])[step].path / "text").read_text() == "ahoy there"


def test_every_kind_of_run_gives_its_history(steps):
    runs = {name: read_run(name) for name in FINAL_LOSSES}
    assert {name: run.final_loss for name, run in runs.items()} == FINAL_LOSSES
    assert runs["toy/base"].speeds[-1] == Speed(20, 3765.732044350404, None)
    assert runs["toy/cooled"].joins == [Join(10, 1280, "cooldown")]
    assert (runs["toy/phase"].joins, runs["toy/phase"].initial.loss) == ([Join(4, 256, "ramp")], LOSS_OF_THE_MEAN)
    own = runs["toy/own"].metrics[-1].figures
    assert (own["objective/second"], own["router/gate"]) == (3.7135157585144043, 0.3549700975418091)
    assert runs["toy/sft"].metrics[-1].figures["trained_tokens"] == 16
    assert runs["toy/dpo"].evaluations[-1].figures["margin"] == 0.24117653369903563
    assert runs["toy/rl"].metrics[-1].figures["reward"] == 5.5
    (account,) = read_epochs("toy/cooled")
    assert {row["name"]: row["tokens"] for row in account["sources"]} == {"code": 976, "prose": 816}


def test_an_interrupted_run_has_its_live_rows_beyond_its_checkpoint(steps):
    run = read_run("toy/stopped")
    assert list(Store().current("toy/stopped").last.parts) == ["step-15"]
    assert [row.step for row in run.metrics] == list(range(1, 19))
    assert (run.metrics[-1].loss, run.speeds[-1]) == (3.2711689472198486, Speed(18, 17082.713028235503, None))


def test_post_training_gives_its_examples_references_and_rollouts(steps, capsys):
    assert read_tokenizer("toy/ready/tokenizer").vocab_size == 320
    assert read_stats("toy/sft/data/tokenize")["sources"][0]["trained_tokens"] == 64
    assert main(["batch", "toy/sft", "1"]) == main(["batch", "toy/dpo", "1"]) == 0
    printed = capsys.readouterr().out
    assert "line 12: 4 of 11 tokens trained\n   masked | <|bos|><|user|>11?<|end|><|assistant|>\n" in printed
    assert "rejected, preferences, lessons.jsonl, line 6" in printed and "trained | if<|end|>" in printed
    outcome = run_steps([steps["toy/rl"]], dry_run=True)
    reference = read_reference(outcome["toy/dpo/reference"], "train")
    assert reference.shape == (16, 2) and reference[0].tolist() == [-16.615707397460938, -14.806352615356445]
    first, *others = read_rollouts("toy/rl")
    assert (first.where, first.answer, first.reward, len(others)) == ("lessons.jsonl, line 12", "t on ", 5, 7)
    saved = {"step": "toy/rl", "key": Store().current("toy/rl").key, "attempt": 1, "part": "step-2"}
    assert read_rollouts(Store().resolve(saved)) == [first, *others]


def test_scores_forecasts_searches_and_reports_give_what_was_stored(steps):
    scores = read_scores("toy/evaluate")["rl"]
    assert (scores.by_position[-1].first, scores.by_position[-1].loss) == (9, 3.4362344120939574)
    task = scores.tasks["sampled"]
    assert (list(task.metrics), task.written.samples, task.written.cut_off) == (["pass@1", "pass@2"], 2, 4)
    first, *others = read_answers("toy/evaluate", "rl", "sampled")
    assert (first.text, first.references, first.finish, len(others)) == ("n fo\x14", ["hero"], "length", 5)
    assert read_report("toy/report")["stages"][-1]["language_cost"] == 0.053316987524128834
    assert "3.3610  +0.0533" in stage_table("toy/report")

    outlook = read_forecast("toy/tasks")
    assert (outlook.fit.revision, outlook.sets["code"].loss) == (2, 1.4175207296469394)
    assert (outlook.tasks["quiz"].accuracy, outlook.tasks["quiz"].at_chance) == (1 / 9, True)

    fit, comparison = read_mixture_fit("toy/search/best"), read_comparison("toy/search/compare")
    assert (fit.best.weights["code"], len(fit.runs), fit.validation.error) == (CHOSEN_WEIGHT, 8, 0.00661248)
    assert (comparison.unit, comparison.variants["chosen"].ladder.worth.value) == ("bits per byte", 1.09624)
    assert read_report("toy/search/report")["weights"] == {"code": 0.699186, "prose": 0.300814}


def test_the_browser_shows_it(steps):
    with serving("store") as site:
        for name in steps:
            assert name in site.text("step", name=name)
        for name in FINAL_LOSSES:
            assert f"{FINAL_LOSSES[name]:.3f}"[:-1] in site.html("curves", name=name)
        for view, query, shown in [
            ("", {}, "make_release_2"),
            ("overlay", {}, "toy/stopped"),
            ("voyage", {"run": "toy/rl"}, "toy/rl"),
            ("scores", {}, "sampled"),
            ("batch", {"name": "toy/sft", "step": 1}, "11?"),
            ("batch", {"name": "toy/rl", "step": 1}, "t on"),
            ("report", {"name": "toy/report"}, "toy: post-training"),
            ("report", {"name": "toy/search/report"}, "worth 1.10x the compute"),
            ("comparison", {"name": "toy/search/compare"}, "bits per byte"),
            ("source", {"name": "toy/dpo/data/tokenize"}, "lessons.jsonl"),
            ("files", {"path": site.path("toy/base", ".parts/step-20")}, "opt_state"),
        ]:
            assert shown in site.text(view, **query), view


@pytest.mark.slow
def test_training_goes_on_from_checkpoints_in_shares_and_from_an_average(own_steps):
    base, phase = own_steps["toy/base"], own_steps["toy/phase"].config
    forked = fork("toy/forked", base, 10, operation=release_2.HERE)
    anew = train(
        "toy/anew", replace(phase, batch_ramp=None), phase.legs[0].mixture, phase.eval_sets, start=own_steps["toy/mean"]
    )
    outcome = run_steps([forked, own_steps["toy/stopped"], anew])
    assert set(outcome.ran) == {"toy/forked", "toy/stopped", "toy/anew"}
    assert {path.name for path in outcome[base].parts["step-10"].glob("rank-*")} == {"rank-0", "rank-1"}
    for name in ("toy/forked", "toy/stopped"):
        assert losses(read_run(name)) == pytest.approx(losses(read_run("toy/base")), rel=1e-3)
    assert read_run("toy/anew").initial.loss == pytest.approx(LOSS_OF_THE_MEAN, rel=1e-4)


@pytest.mark.slow
def test_later_steps_read_the_stored_weights_answers_and_swarm(own_steps):
    stored = read_scores("toy/evaluate")["rl"]
    copy = export("toy/copy", own_steps["toy/rl"])
    outcome = run_steps(
        [copy, own_steps["toy/evaluate"], own_steps["toy/search/best"]], rerun="^toy/(evaluate|search/best)$"
    )
    assert set(outcome.ran) == {"toy/copy", "toy/evaluate", "toy/search/best"}
    scores = read_scores("toy/evaluate")["rl"]
    assert scores.tasks == stored.tasks and scores.loss == pytest.approx(stored.loss, rel=1e-4)
    assert read_mixture_fit("toy/search/best").best.weights["code"] == pytest.approx(CHOSEN_WEIGHT, abs=0.02)

    folders = {name: Store().current(name).result.content.path for name in ("toy/ready", "toy/export", "toy/copy")}
    assert len([*folders["toy/export"].glob("*.safetensors")]) == 2
    for name, logits in (LOGITS | {"toy/copy": LOGITS["toy/export"]}).items():
        model = load_export(folders[name])
        assert model.logits(model.encode("the ladder"))[-1, :3].tolist() == pytest.approx(logits, abs=1e-3)
        assert model.tokenizer.token_to_id("<|end|>") in model.end_ids
