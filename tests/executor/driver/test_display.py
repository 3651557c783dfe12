"""What a launch shows: a plan whose surprises stand out, and a time left that can be believed."""

from types import SimpleNamespace

import pytest

from marin import run_steps
from marin.executor.worker import progress


def test_a_plan_folds_the_steps_that_hold_no_surprise(tmp_path, stage, capfd):
    def plan(text, **flags):
        steps = [stage.step(f"data/{number}") for number in range(9)]
        steps += [stage.step("data/edited", text=text), stage.step("data/dear", facts={"gpu_hours": 9})]
        run_steps(steps, prefix=tmp_path / "store", **flags)
        return [" ".join(line.split()) for line in capfd.readouterr().out.partition("\n\n")[0].splitlines()[1:]]

    assert len(plan("a", dry_run=True)) == 11
    assert plan("a") == [
        "data/* run 10 new steps (see --dry_run)",
        "data/dear run new; about 9 GPU-hours (gpu_hours 9)",
    ]
    assert plan("b", dry_run=True) == ["data/* cached 10 steps", 'data/edited run text: "a" -> "b"']


@pytest.mark.parametrize(("compiles", "left"), [(True, 97), (False, 97 * 32 / 3)])
def test_the_time_left_leaves_out_a_start_that_asked_for_patience(monkeypatch, compiles, left):
    now = 0
    monkeypatch.setattr(progress, "time", SimpleNamespace(monotonic=lambda: now))
    shown = progress.Progress()
    shown.report(0, 100, {})
    for done in (1, 2, 3):
        if compiles:
            shown.allow(3600)
        now = 29 + done
        shown.report(done, 100, {})
    assert shown.beat_fields()["seconds_left"] == pytest.approx(left)
