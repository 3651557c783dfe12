import json
import math
import random
from dataclasses import replace

import numpy as np
import pytest

from marin import MarinError
from marin.cli import main
from marin.scaling import Estimate, Forecast
from marin.scaling.forecaster import predict
from marin.scaling.ladder_table import TableOptions, read_table
from marin.scaling.scores.accuracy import Scored, TaskPriors, flat_accuracy
from tests.scaling.ladders import HERO, HERO_FLAGS, fixed_ratio, hero_curve, save, true_loss

FINAL = true_loss(HERO.params, HERO.tokens)


def code_loss(general):
    return 0.4 + 0.15 * general**2


def quiz_accuracy(general):
    return 0.25 + 0.7 / (1 + (general / 2.3) ** 9)


def scored(curve, **columns):
    """The curve with columns, each a function of the general loss. `loss_code` is the column loss.code."""

    def scores(loss):
        return {name.replace("_", ".", 1): column(loss) for name, column in columns.items()}

    return replace(curve, points=tuple(replace(at, scores=scores(at.loss)) for at in curve.points))


def finals(**columns):
    return [scored(curve, **columns) for curve in fixed_ratio(final_only=True)]


@pytest.mark.parametrize("final_only", [False, True])
def test_a_set_and_a_task_are_forecast_from_the_general_loss(final_only):
    ladder = [
        scored(run, loss_code=code_loss, accuracy_quiz=quiz_accuracy) for run in fixed_ratio(final_only=final_only)
    ]

    result = predict(ladder, HERO)

    code, quiz = result.sets["code"], result.tasks["quiz"]
    assert code.loss == pytest.approx(code_loss(FINAL), rel=0.02)
    assert code.low < code_loss(FINAL) < code.high < 1.15 * code.low
    assert quiz.accuracy == pytest.approx(quiz_accuracy(FINAL), abs=0.03)
    assert quiz.low < quiz_accuracy(FINAL) < quiz.high < quiz.low + 0.2
    assert not quiz.at_chance and result.fit.notes == []
    assert Forecast.from_json(json.loads(json.dumps(result.to_json(), allow_nan=False))) == result


@pytest.mark.parametrize("chance", [0, 0.25, 0.5])
def test_a_task_at_chance_is_said_to_be_so_and_may_yet_take_off(chance):
    noise = random.Random(0)
    result = predict(finals(accuracy_hard=lambda _: chance and noise.gauss(chance, 0.008)), HERO)

    hard = result.tasks["hard"]
    assert hard.at_chance and "still at chance on hard" in result.fit.notes[0]
    assert "is taken for chance" in result.fit.notes[0]
    assert hard.accuracy == pytest.approx(chance, abs=0.01)
    assert chance - 0.05 < hard.low <= chance < chance + 0.15 < hard.high


def test_luck_on_a_small_task_seldom_passes_for_progress_on_a_long_ladder():
    general, final = np.linspace(3.6, 2.7, 16), Estimate(2.2, 2.1, 2.3)
    guesses = np.random.default_rng(0).binomial(100, 0.25, (200, 16)) / 100

    said = [flat_accuracy(Scored(general, accuracy, None, None), final, TaskPriors()) for accuracy in guesses]

    assert said.count(None) < 20


def test_a_rise_that_so_few_items_cannot_show_is_chance():
    def lucky(items):
        columns = {"accuracy_quiz": lambda loss: 0.25 + 0.15 * (3.2 - loss), "chance_quiz": lambda _: 0.25}
        return predict(finals(**columns, items_quiz=lambda _: items), HERO).tasks["quiz"]

    assert lucky(50).at_chance and not lucky(10_000).at_chance


def test_a_task_that_only_the_largest_rung_can_do_is_rising():
    task = predict(finals(accuracy_late=lambda loss: 0.34 if loss < 2.5 else 0.25), HERO).tasks["late"]

    assert not task.at_chance and task.accuracy > 0.45


def test_what_does_not_improve_is_forecast_with_a_doubt_and_what_is_missing_is_named():
    ladder = finals(loss_noise=lambda _: 5.0, accuracy_easy=lambda _: 0.9)
    ladder[0] = scored(ladder[0], loss_noise=lambda _: 5.0, accuracy_easy=lambda _: 0.9, loss_rare=code_loss)

    result = predict(ladder, HERO)

    assert result.sets.keys() == {"noise"} and result.sets["noise"].loss == pytest.approx(5.0)
    assert result.tasks["easy"].accuracy == pytest.approx(0.9) and not result.tasks["easy"].at_chance
    for doubt in ("noise does not fall", "easy does not rise", "no forecast of loss.rare"):
        assert any(doubt in note for note in result.fit.notes)


def test_one_wild_loss_on_a_set_gets_a_note():
    ladder = finals(loss_code=code_loss)
    ladder[1] = scored(ladder[1], loss_code=lambda _: 9.0)

    assert "code follows no clear trend" in predict(ladder, HERO).fit.notes[0]


@pytest.mark.filterwarnings("error")
def test_any_scores_get_an_ordered_finite_forecast():
    draw = random.Random(0)
    columns = {f"loss_{at}": lambda _, at=at: draw.lognormvariate(0, 0.01 * 5 ** (at % 4)) for at in range(8)}
    columns |= {f"accuracy_{at}": lambda _: draw.choice([0, 1, draw.random()]) for at in range(8)}

    result = predict(finals(**columns), HERO)

    assert all(0 < at.low < at.loss < at.high < math.inf for at in result.sets.values())
    assert all(0 <= at.low <= at.accuracy <= at.high <= 1 for at in result.tasks.values())
    assert len(result.sets) == len(result.tasks) == 8


HEADER = "run,params,tokens,loss,"


@pytest.mark.parametrize(
    ("table", "columns"),
    [
        (HEADER + "loss.wiki,accuracy.quiz\na,1M,2M,3,2.5,0.5", {}),
        (HEADER + " Loss . wiki,ACCURACY.quiz,loss.kind,loss.z\na,1M,2M,3,2.5,50%,plain,0", {}),
        (HEADER + "loss.wiki,accuracy.quiz\na,1M,2M,3,2.5,50", {}),
        (HEADER + "loss.wiki,accuracy.quiz\na,1M,2M,3,2.5,NA\na,,2M,,,0.5", {}),
        ("run;params;tokens;loss;loss.wiki;accuracy.quiz\na;1M;2M;3,0;2,500;0,500", {}),
        (HEADER + "eval/wiki,eval/acc\na,1M,2M,3,2.5,0.5", {"loss.wiki": "eval/wiki", "accuracy.quiz": "eval/acc"}),
    ],
)
def test_the_columns_read_the_same_however_they_were_saved(tmp_path, table, columns):
    (tmp_path / "ladder.csv").write_text(table)

    (curve,) = read_table(str(tmp_path / "ladder.csv"), TableOptions(columns)).curves

    assert curve.points[0].scores == {"loss.wiki": 2.5, "accuracy.quiz": 0.5}


@pytest.mark.parametrize(
    ("hard", "read"),
    [
        (["0", "0.5", "2"], [0, 0.005, 0.02]),
        (["0.5%", "2", "4"], [0.005, 0.02, 0.04]),
        (["0", "0", "0"], [0, 0, 0]),
        (["0.2", "0.5", "0.9"], [None] * 3),
    ],
)
def test_among_percentages_a_hard_task_is_never_read_as_shares(tmp_path, hard, read):
    rows = [f"a,1M,{at}M,3,30,60,{cell}" for at, cell in enumerate(hard, 1)]
    (tmp_path / "ladder.csv").write_text("\n".join([f"{HEADER}accuracy.quiz,accuracy.easy,accuracy.hard", *rows]))

    table = read_table(str(tmp_path / "ladder.csv"))

    assert [point.scores.get("accuracy.hard") for point in table.curves[0].points] == read
    assert any("Skipped accuracy.hard" in note for note in table.notes) == (None in read)


@pytest.mark.parametrize(
    ("row", "problem"),
    [
        ("a,1M,4M,2,2.5,1.5", "row 3, column 'accuracy.quiz': '1.5' is not an accuracy"),
        ("a,1M,4M,2,2.5,-0.1", "is not an accuracy"),
        ("a,1M,4M,2,0,0.5", "column 'loss.wiki': '0' is not a loss"),
        ("a,1M,4M,2,low,0.5", "'low' is not a number"),
        ("a,1M,2M,3,2.5,0.6", "differs from a row of the same run and tokens"),
    ],
)
def test_a_wrong_score_is_named(tmp_path, row, problem):
    (tmp_path / "ladder.csv").write_text(f"{HEADER}loss.wiki,accuracy.quiz\na,1M,2M,3,2.5,0.5\n{row}")

    with pytest.raises(MarinError, match=problem):
        read_table(str(tmp_path / "ladder.csv"))


def test_track_shows_the_saved_forecast_against_the_run_so_far_and_at_its_end(tmp_path, capsys):
    columns = {"loss_code": code_loss, "accuracy_quiz": quiz_accuracy}
    assert main(["forecast", save(tmp_path / "ladder.csv", finals(**columns)), *HERO_FLAGS, "--json"]) == 0
    (tmp_path / "forecast.json").write_text(said := capsys.readouterr().out)
    quiz = json.loads(said)["tasks"]["quiz"]

    def track(run, *flags):
        main(["track", save(tmp_path / "run.csv", [run]), "--forecast", str(tmp_path / "forecast.json"), *flags])
        return capsys.readouterr().out

    early = json.loads(track(scored(hero_curve(until=0.5), **columns), "--json"))["tasks"]["quiz"]
    assert early["outcome"] is None and 0.25 < early["latest"] < quiz["accuracy"]
    poor = scored(hero_curve(), loss_code=code_loss, accuracy_Quiz=lambda _: 0.4)
    ended = json.loads(track(poor, "--json"))
    judged = {"latest": 0.4, "outcome": 0.4, "error": quiz["accuracy"] - 0.4, "inside_interval": False}
    assert ended["tasks"]["quiz"] == quiz | judged and ended["sets"]["code"]["inside_interval"]
    assert f"40.0%    {100 * judged['error']:+.1f} points  OUTSIDE" in track(poor)
