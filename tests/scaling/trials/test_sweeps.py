from dataclasses import replace

import pytest

from marin import MarinError
from marin.scaling import sweep
from marin.scaling.trials.sweeps import SweepPoint, judge_sweep


def points(losses, flops=()):
    return [
        SweepPoint(value, str(value), loss, 7 if loss is None else None, dict(flops).get(value, 1e9))
        for value, loss in losses.items()
    ]


def test_the_lowest_loss_wins_and_a_diverged_point_still_brackets_it():
    result = judge_sweep("lr", points({10: None, 2: 3.1, 0.5: 3.3}))
    assert (result.best, result.warnings) == (2, [])
    assert [line.split() for line in result.table().splitlines()] == [
        ["lr", "loss"],
        ["0.5", "3.3000", "+0.2000"],
        ["2", "3.1000", "best"],
        ["10", "diverged", "at", "step", "7"],
    ]


@pytest.mark.parametrize(
    ("losses", "advice"), [({1: 3.0, 2: 3.1, 10: 3.2}, "below"), ({1: 3.2, 2: 3.1, 10: 3.0}, "above")]
)
def test_a_best_point_at_the_edge_is_flagged(losses, advice):
    (warning,) = judge_sweep("lr", points(losses)).warnings
    assert warning.endswith(f"Add a value {advice} it.")


def test_a_tie_is_no_win():
    (warning,) = judge_sweep("window", points({8: 3.0, 16: 3.0, 32: 3.1})).warnings
    assert warning.startswith("8 and 16 gave the very same loss")


def test_points_must_differ_and_be_scored_alike(tiny):
    for change, problem in [({}, "give the same run"), ({"eval_tokens": 7}, "scored on different text")]:
        with pytest.raises(MarinError, match=problem):
            sweep("s", "x", {1: tiny.spec, 2: replace(tiny.spec, **change)}, tiny.even, tiny.even, tiny.corpus.eval)


def test_words_have_no_edge():
    assert judge_sweep("norm", points({"layer": 3.0, "rms": 3.1})).warnings == []


def test_a_winner_that_was_given_more_compute_is_flagged():
    (warning,) = judge_sweep("layers", points({1: 3.2, 2: 3.0, 3: 3.1}, {2: 2e9})).warnings
    assert "2.00 times the FLOPs" in warning


def test_there_is_no_choice_if_all_diverged():
    with pytest.raises(MarinError, match=r"Every value of lr diverged \(1 at step 7, 2 at step 7\)"):
        judge_sweep("lr", points({1: None, 2: None}))


def test_a_point_has_one_name_however_its_number_is_written(tiny):
    def names(*values):
        runs = {value: replace(tiny.spec, seed=seed) for seed, value in enumerate(values)}
        trial = sweep("s", "lr", runs, tiny.even, tiny.even, tiny.corpus.eval)
        return [point.producer for point in trial.step.config.points.values()]

    assert names(2, 1e-5, -0.5) == names(2.0, 0.00001, -0.5) == ["s/lr=2", "s/lr=1e-05", "s/lr=-0.5"]
    for values, problem in {(1,): "at least 2", (1, "1"): "all different", ((1, 2), 3): "Give .* a name"}.items():
        with pytest.raises(MarinError, match=problem):
            names(*values)
