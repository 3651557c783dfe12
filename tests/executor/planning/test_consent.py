"""Costly work needs consent. Inline steps declare enough GPUs to be costly within a millisecond."""

import os
import pty

import pytest

from marin import MarinError, Resources, run_steps
from tests.executor.stories import text_of, train, write

COSTLY = Resources(gpu=10**8)


@pytest.fixture
def launch(tmp_path, stage):
    def run(text="a", data="x", name="hero", salt=0, **flags):
        read = stage.step("data", text=data, count=salt)
        hero = stage.step(name, train, read.output, text=text, count=2, resources=COSTLY)
        return run_steps([stage.step("report", write, hero.output / "out.txt")], prefix=tmp_path / "store", **flags)

    return run


def test_a_change_to_a_costly_run_is_refused_with_the_difference_and_the_price(launch, stage):
    launch()
    with pytest.raises(MarinError, match=r"(?s)hero would start afresh.*GPU-hours.*text: .a. -> .b.*--restart.*--keep"):
        launch(text="b", data="y")
    assert len(stage.notes("data")) == 1
    assert launch(text="b", dry_run=True).states["hero"] == "run"
    assert text_of(launch(text="b", restart="hero")["report"]) == "xb"
    assert launch().ran == []


@pytest.mark.parametrize("change", [{"name": "renamed"}, {"rerun": "hero"}])
def test_a_new_name_or_a_rerun_needs_consent_too(launch, change):
    launch()
    with pytest.raises(MarinError, match="would start afresh"):
        launch(**change)


def test_a_cheap_run_needs_none(stage, tmp_path):
    for text in "ab":
        assert run_steps([stage.step("small", text=text, resources=Resources(gpu=1))], prefix=tmp_path).ran == ["small"]


def test_a_changed_input_is_only_a_question_once_its_bytes_differ(launch):
    launch()
    assert launch(salt=1).ran == ["data"]
    assert "needs --restart or --keep unless" in launch(data="y", dry_run=True).reasons["hero"]
    outcome = launch(data="y", check=False)
    assert (outcome.states, outcome.exit_status) == ({"data": "done", "hero": "refused", "report": "blocked"}, 2)
    assert "input data changed" in outcome.reasons["hero"]


def test_keep_binds_for_good_and_shows_the_drift_until_a_restart(launch):
    launch()
    assert launch(text="b", keep="hero").ran == []
    later = launch(text="b", data="y")
    assert later.ran == ["data"]
    assert "drifted" in later.reasons["hero"] and "text: " in later.reasons["hero"]
    assert text_of(later["report"]) == "xa"
    launch(text="b", data="y", restart="hero")
    assert text_of(launch(text="b", data="y")["report"]) == "yb"


def test_keep_follows_a_new_name(launch):
    launch()
    assert launch(name="renamed", keep="renamed").ran == []
    assert launch(name="renamed").ran == []


def test_an_unfinished_run_resumes_freely_and_a_kept_one_as_it_was_recorded(launch, stage):
    stage.cue("break 1")
    stage.cue("break 2")
    launch(check=False)
    assert launch(check=False).states["hero"] == "failed"
    with pytest.raises(MarinError, match="unfinished run"):
        launch(text="b", data="y")
    assert text_of(launch(text="b", data="y", keep="hero")["report"]) == "xa"
    assert stage.notes("hero")[-1]["parts"] == ["step-2"]


def test_a_run_that_other_code_finished_says_so_for_good(stage, tmp_path):
    original = stage.step("hero", train, count=2, resources=COSTLY)
    stage.cue("break 1")
    run_steps([original], prefix=tmp_path, check=False)
    run_steps([stage.step("hero", write, count=2, resources=COSTLY)], prefix=tmp_path, keep="hero")
    assert "other code finished it under --keep (code: " in run_steps([original], prefix=tmp_path).reasons["hero"]


def test_a_restart_that_fails_is_not_asked_about_again(stage, tmp_path):
    run_steps([stage.step("hero", text="a", resources=COSTLY)], prefix=tmp_path)
    second = stage.step("hero", text="b", resources=Resources(gpu=1))
    stage.cue("break hero")
    run_steps([second], prefix=tmp_path, restart="hero", check=False)
    stage.uncue("break hero")
    assert run_steps([second], prefix=tmp_path).ran == ["hero"]


@pytest.mark.parametrize(("answer", "status", "runs"), [("r", 0, 2), ("k", 0, 1), ("", 2, 1)])
@pytest.mark.parametrize("change", ["text='b'", "stage.step('data', text='y').output"], ids=["at once", "on the way"])
def test_a_terminal_is_asked(stage, drivers, tmp_path, change, answer, status, runs):
    data = stage.step("data", text="x")
    run_steps([stage.step("hero", write, data.output, resources=COSTLY)], prefix=tmp_path / "store")
    script = drivers.script(f"[stage.step('hero', write, {change})]")
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{answer}\n".encode())
    assert drivers.start(script, "--backend", "inline", stdin=terminal, stderr=terminal).wait() == status
    assert b"[r]estart, [k]eep" in os.read(keyboard, 1 << 16)
    assert len(stage.notes("hero")) == runs
    os.close(keyboard)
    os.close(terminal)
