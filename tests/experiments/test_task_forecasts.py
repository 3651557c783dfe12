"""The hero experiment with a task in its data."""

import json
import shutil
from dataclasses import replace

import pytest

from marin import MarinError, run_steps
from marin.cli import main
from marin.data import Task
from marin.evaluate import evaluate, read_scores
from marin.report import closing_table, read_report
from marin.scaling import forecast_tasks, read_forecast
from tests.experiments.voyage import imported


@pytest.fixture
def declare(tmp_path, monkeypatch):
    items = ({"question": f"def f{at}(", "choices": ["self", "zqxj", "):"], "answer": at % 3} for at in range(30))
    (tmp_path / "quiz.jsonl").write_text("\n".join(map(json.dumps, items)))
    hero_535b = imported("hero_535b")
    plain = hero_535b.sources_of
    quiz = {"quiz": Task(str(tmp_path / "quiz.jsonl"))}
    monkeypatch.setattr(hero_535b, "sources_of", lambda options: replace(plain(options), extra_eval=quiz))
    return lambda **options: hero_535b.declare(hero_535b.Options(scale="smoke", **options))


def test_the_hero_waits_for_the_forecast_of_its_tasks(declare):
    voyage = declare()

    assert [step.name for step in voyage.hero.config.start.step.after] == ["smoke/task_forecast"]
    assert declare(forecast_tasks=False).forecast.name == "smoke/forecast"
    swapped = dict(zip(voyage.rungs, reversed(voyage.rungs.values()), strict=True))
    with pytest.raises(MarinError, match="same rungs as `fit`"):
        forecast_tasks(
            "odd", voyage.forecast.config.forecast.step, evaluate("scores", swapped, voyage.corpus.extra_eval)
        )


@pytest.mark.slow
def test_a_task_that_is_added_later_is_forecast_and_judged_and_retrains_nothing(declare, smoke, tmp_path, capsys):
    store, voyage = shutil.copytree(smoke.prefix, tmp_path / "store"), declare()

    outcome = run_steps([voyage.report], prefix=store, backend="inline")

    ran = {name for name in outcome.ran if not name.startswith("data/")}
    assert ran == {f"smoke/{name}" for name in ("ladder_scores", "task_forecast", "evaluate", "report")}
    said, data = read_forecast(outcome[voyage.forecast]), read_report(outcome[voyage.report])
    scored = read_scores("smoke/evaluate", prefix=store)["midtrain"].tasks["quiz"]
    quiz = data["tasks"]["quiz"]
    assert (quiz["accuracy"], quiz["outcome"]) == (said.tasks["quiz"].accuracy, scored.accuracy)
    assert quiz["at_chance"] and not quiz["on_record"] and data["refit"] is None
    assert data["sets"]["quiz"]["outcome"] == scored.bits_per_byte
    assert "1 at chance on every rung; 1 not on record" in closing_table(outcome[voyage.report])

    capsys.readouterr()
    saved = str(outcome[voyage.forecast].path / "forecast.json")
    main(["track", "smoke/hero", "--prefix", str(store), "--forecast", saved, "--json"])
    tracked = json.loads(capsys.readouterr().out)
    assert tracked["tasks"]["quiz"] | {"on_record": False} == quiz
    assert tracked["scored_by"].startswith("smoke/evaluate:")
