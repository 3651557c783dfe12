"""Steps whose settings another step chooses."""

import pytest

from marin import ExecutorStep, MarinError, Resources, run_steps, source
from marin.executor import Store
from marin.executor.backends.backend import InlineBackend
from marin.executor.planning.choices import CHOICE_FILE, choose
from tests.executor.stories import begin, text_of, train, write


@pytest.fixture
def prefix(tmp_path):
    return tmp_path / "store"


def pick(config, ctx):
    stage = begin(config, ctx)
    if stage.cued(f"break {ctx.name}"):
        raise ValueError("it broke")
    (ctx.output / CHOICE_FILE).write_text(config.text)
    (ctx.output / "evidence.txt").write_text(str(config.count))


def pipeline(stage, setting):
    data = stage.step("data", text="data ")
    model = stage.step("model", write, data.output, text=setting, facts={"gpu_hours": len(setting)})
    return [stage.step("report", write, model.output, text="!")]


def chosen(stage, answer, evidence=0, labels=("a", "bb", "c")):
    chooser = stage.step("pick", pick, text=answer, count=evidence)
    return choose(chooser, {label: pipeline(stage, label) for label in labels})


def test_the_chosen_option_runs_under_the_key_that_it_would_have_if_typed(prefix, stage):
    plan = run_steps(chosen(stage, "c"), prefix=prefix, dry_run=True)
    assert plan.states == {"pick": "run", "data": "run", "model": "waits", "report": "waits"}
    assert plan.reasons["model"] == "its settings wait for the choice of pick; about 2 GPU-hours"

    outcome = run_steps(chosen(stage, "c"), prefix=prefix)
    assert text_of(outcome["report"]) == "data c!"
    assert len(stage.notes("model")) == 1
    assert list(outcome["model"].after) == ["pick"]
    launched = Store(prefix).launches()[-1].steps["model"]
    assert (launched["facts"], launched["after"]) == ({"gpu_hours": 1}, ["pick"])
    assert run_steps(pipeline(stage, "c"), prefix=prefix).ran == []


def test_only_another_choice_reruns_what_follows(prefix, stage):
    run_steps(chosen(stage, "a"), prefix=prefix)
    assert set(run_steps(chosen(stage, "a"), prefix=prefix, dry_run=True).states.values()) == {"cached"}
    assert run_steps(chosen(stage, "a", evidence=1, labels=("a", "bb", "c", "d")), prefix=prefix).ran == ["pick"]
    outcome = run_steps(chosen(stage, "bb"), prefix=prefix)
    assert (outcome.ran, text_of(outcome["report"])) == (["pick", "model", "report"], "data bb!")


def test_a_step_outside_the_choice_may_read_a_chosen_one(prefix, stage):
    (report,) = chosen(stage, "c")
    last = stage.step("last", write, report.output, text="?")
    assert text_of(run_steps([last], prefix=prefix)[last]) == "data c!?"


def test_nothing_runs_on_a_guess_when_the_chooser_fails(prefix, stage):
    stage.cue("break pick")
    outcome = run_steps(chosen(stage, "a"), prefix=prefix, check=False)
    assert outcome.states == {"pick": "failed", "data": "done", "model": "blocked", "report": "blocked"}
    assert outcome.reasons["model"] == "needs pick"


def test_a_choice_outlives_its_file(prefix, stage):
    (run_steps(chosen(stage, "c"), prefix=prefix)["pick"].path / CHOICE_FILE).unlink()
    assert text_of(run_steps(chosen(stage, "c"), prefix=prefix)["report"]) == "data c!"
    assert len(stage.notes("model")) == 1


def test_choices_nest(prefix, stage):
    def inner(first):
        base = stage.step("base", text=first)
        chooser = stage.step("second", pick, base.output, text="y" if first == "b" else "x")
        return choose(chooser, {label: [stage.step("model", write, base.output, text=label)] for label in "xy"})

    steps = choose(stage.step("first", pick, text="b"), {label: inner(label) for label in "ab"})
    assert text_of(run_steps(steps, prefix=prefix)["model"]) == "by"


def test_options_may_read_different_parts(prefix, stage):
    def option(count):
        run = stage.step("run", train, count=count)
        return [stage.step("next", write, run.part(f"step-{count}"))]

    steps = choose(stage.step("pick", pick, text="3"), {str(count): option(count) for count in (2, 3, 4)})
    assert text_of(run_steps(steps, prefix=prefix)["next"]) == "3"
    assert Store(prefix).launches()[-1].steps["next"]["parts"] == {"run": ["step-3"]}
    assert run_steps(steps, prefix=prefix).ran == []


def test_a_new_choice_needs_consent_to_replace_a_costly_run(prefix, stage):
    def steps(answer, evidence):
        costly = Resources(gpu=10**9)
        options = {label: [stage.step("model", text=label, resources=costly)] for label in "ab"}
        return choose(stage.step("pick", pick, text=answer, count=evidence), options)

    run_steps(steps("b", 0), prefix=prefix)
    assert run_steps(steps("b", 1), prefix=prefix).ran == ["pick"]
    outcome = run_steps(steps("a", 2), prefix=prefix, check=False)
    assert outcome.states == {"pick": "done", "model": "refused"}
    assert text_of(run_steps(steps("a", 3), prefix=prefix, keep="model")["model"]) == "b"


def test_a_cluster_too_small_for_every_option_is_refused_before_the_choice(prefix, stage, monkeypatch):
    monkeypatch.setattr(InlineBackend, "shortfall", lambda self, needs: "needs GPUs" if needs.gpu else None)

    def steps(*gpus):
        options = {str(n): [stage.step("model", text=str(n), resources=Resources(gpu=n))] for n in gpus}
        return choose(stage.step("pick", pick, text="0"), options)

    with pytest.raises(MarinError, match="model needs GPUs"):
        run_steps(steps(4, 8), prefix=prefix)
    assert not stage.notes("pick")
    assert run_steps(steps(8, 0), prefix=prefix).ran == ["pick", "model"]


def test_every_option_is_checked_before_anything_runs(prefix, stage):
    chooser, data = stage.step("pick", pick, text="a"), stage.step("data")
    model = stage.step("model")
    refusals = {
        "differ in more than their settings: model is declared for only one": [stage.step("other")],
        "model needs data for only some": [stage.step("model", write, data.output)],
        "absent.txt": [stage.step("model", write, source(prefix.parent / "absent.txt"))],
        "Step model: .*cannot be": [ExecutorStep("model", write, {"odd": object()})],
    }
    for problem, steps in refusals.items():
        with pytest.raises(MarinError, match=problem):
            run_steps(choose(chooser, {"a": [model], "b": steps}), prefix=prefix)
    with pytest.raises(MarinError, match="named model: one only if pick chooses b, and one that is needed"):
        run_steps([*choose(chooser, {"a": [model], "b": [stage.step("model", text="b")]}), model], prefix=prefix)
    assert not stage.notes("pick")


def test_a_choice_that_is_no_option_fails_the_step(prefix, stage):
    with pytest.raises(MarinError, match="must name exactly one of its options: a, bb, c"):
        run_steps(chosen(stage, "z"), prefix=prefix)
